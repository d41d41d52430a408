"""The job scripts under a real Slurm of one node. `make slurm-check` gives it a network of its own.

Its two GPUs are only names, so the two ranks that they bring train on the CPU.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from biggae.runs.folder import Run
from tests.helpers import ROOT, assert_learned, files_in, read_embeddings

CONFIG = """
ClusterName=check
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=localhost CPUs=2 RealMemory=70000 Gres=gpu:2
PartitionName=usual Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
"""
SMALL = "--nodes=1", "--cpus-per-task=2"
STEPS = 1500


def said(*command):
    return subprocess.check_output(list(map(str, command)), text=True, cwd=ROOT).strip()


def until(holds, seconds=180):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, said("scontrol", "show", "jobs")
        time.sleep(0.2)


@pytest.fixture(scope="module", autouse=True)
def slurm(tmp_path_factory):
    assert not said("ip", "link", "show", "up"), "this needs a new network; run make slurm-check"
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "key").write_bytes(os.urandom(128))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    said("hostname", "localhost")
    said("ip", "link", "set", "lo", "up")
    said("ip", "address", "add", "10.0.0.1/32", "dev", "lo")  # else no name is resolved
    files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge", *files]
    with ExitStack() as stack:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            until((folder / "munge").exists)
        until(lambda: said("sinfo", "-h", "-o%T") == "idle")
        yield
        said("scancel", "--me")


class Job:
    def __init__(self, folder, *arguments):
        self.id = said("sbatch", "--parsable", f"--output={folder}/%j.log", *arguments)
        self._log = folder / f"{self.id}.log"

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", said("scontrol", "show", "job", self.id))[1]

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def finish(self):
        until(lambda: self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING", "PREEMPTED"))
        assert self["JobState"] == "COMPLETED", self.log
        return self


def test_a_job_that_is_preempted_and_runs_out_of_time_ends_as_an_unbroken_one(learnable, tmp_path):
    def submit(script, *arguments):
        return Job(tmp_path, *SMALL, "--gres=gpu:2", ROOT / "jobs" / script, *arguments)

    def train(name):
        flags = f"--steps={STEPS}", "--dim=16", "--model=vgae", "--patience=0"
        return submit("train.sbatch", learnable["dense"].path, "-o", tmp_path / name, *flags)

    def trains_again(times):
        return job.log.count("training should take") == times

    assert "2 rank(s)" in train("whole").finish().log
    job = train("broken")
    until(lambda: trains_again(1))
    Job(tmp_path, "--partition=urgent", "--gres=gpu:1", "--mem=1", "--wrap=true").finish()
    until(lambda: trains_again(2))
    said("scancel", "--batch", "--signal=USR1", job.id)  # as Slurm does before the time limit
    assert job.finish()["Restarts"] == "2" and "DUE TO PREEMPTION" in job.log
    stops, resumptions = (
        [int(step.replace(",", "")) for step in re.findall(rf"{words} step ([\d,]*\d)", job.log)]
        for words in ("error: stopped at", "resuming from")
    )
    assert sorted(set(stops)) == resumptions and 0 < resumptions[0] < resumptions[1] < STEPS

    for name in ("whole", "broken"):
        submit("embed.sbatch", tmp_path / name, "-o", tmp_path / f"{name}-z").finish()
        assert Run.open(tmp_path / name).progress.kept_step == STEPS
    parts = files_in(tmp_path / "broken-z")
    assert len(parts) == 2 and parts == files_in(tmp_path / "whole-z")
    assert_learned(tmp_path / "broken")


@pytest.mark.parametrize(("flags", "gpus"), [((), True), (("--gres=none",), False)])
def test_a_script_asks_for_memory_and_a_gpu_unless_told_not_to(runs, tmp_path, flags, gpus):
    held = Job(tmp_path, "--hold", *SMALL, *flags, ROOT / "jobs/train.sbatch")
    output = tmp_path / "z.parquet"
    done = Job(tmp_path, *SMALL, *flags, ROOT / "jobs/embed.sbatch", runs["bare"], "-o", output)
    for job in (held, done):
        shown = said("scontrol", "show", "job", job.id)
        assert job["MinMemoryNode"] == "64G" and ("gpu:1" in shown) == gpus
    assert done.finish() and len(read_embeddings(output)[0]) > 150
