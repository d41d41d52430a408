"""What shared storage, schedulers and several machines do to a job, imitated on one."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

import biggae
from biggae import process as limits
from biggae.runs.folder import Run
from biggae.training import start as starting
from tests.helpers import ROOT, cli, communities, embedded_bytes, finish, start, torchrun


@pytest.fixture
def nfs(monkeypatch):
    """A file that is removed while it is mapped lingers as .nfs…, and holds its folder."""
    unlink = os.unlink

    def lingering(path, *, dir_fd=None):
        inode = os.lstat(path, dir_fd=dir_fd).st_ino
        maps = Path("/proc/self/maps").read_text().splitlines()
        if str(inode) not in (line.split()[4] for line in maps):
            return unlink(path, dir_fd=dir_fd)
        hidden = Path(path).with_name(f".nfs{inode}")
        return os.rename(path, hidden, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", lingering)


def test_mapped_files_on_nfs_do_not_stop_a_job(tmp_path, nfs, monkeypatch):
    monkeypatch.setattr("biggae.kernels.memory.SPILL_BYTES", 0)
    edges, nodes = communities()
    readers = []
    for seed in range(3):
        biggae.fit(
            edges, tmp_path / "z", nodes=nodes, split_seed=seed, steps=1, dim=4, overwrite=True
        )
        readers.append(Run.open(tmp_path / "z.run").graph.adjacency("all"))
    assert any(tmp_path.rglob(".nfs*"))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job/step",
            {
                "slurm/job/step/memory.max": "max",
                "slurm/job/memory.max": "5000",
                "slurm/job/memory.stat": "anon 1000\nfile 3000",
                "slurm/job/step/cpu.max": "max 100000",
                "slurm/cpu.max": "250000 100000",
            },
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "5000",
                "memory/job/memory.stat": "total_cache 3000\ntotal_rss 1000",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_the_limits_are_those_of_the_jobs_own_cgroup(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "HIERARCHY", tmp_path)
    assert (limits.available_bytes(), limits.processor_quota()) == (4000, 3)


def test_the_slurm_script_passes_its_processors_on_and_waits_for_a_checkpoint(tmp_path):
    stubs = {"scontrol": "echo head", "srun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT $*"'}
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "a", "CPUS_PER_TASK": "6", "NNODES": "2", "JOB_ID": "7"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    grace, *command = subprocess.check_output(
        ["bash", ROOT / "jobs/train.sbatch"], env=env, text=True
    ).split()
    assert int(grace) > 120 and command[:3] == ["--cpus-per-task", "6", "torchrun"]


def test_a_signal_during_the_tables_start_loses_no_round(graphs, tmp_path, monkeypatch):
    command = "train", graphs["bare"].path, "--dim=8", "--steps=3", "-o"
    cli(*command, tmp_path / "whole")
    inner, rounds = starting.Smoother.round, []

    def interrupted(smoother):
        rounds.append(inner(smoother))
        if len(rounds) == 5:  # between two mixtures, so that both tables are needed
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(starting.Smoother, "round", interrupted)
        assert cli(*command, tmp_path / "parts").status == 128 + signal.SIGTERM
    assert "from round 5" in cli(*command, tmp_path / "parts").stderr
    assert embedded_bytes(tmp_path / "parts") == embedded_bytes(tmp_path / "whole")


def test_overwrite_starts_a_job_again_but_not_its_restarted_ranks(graphs, tmp_path, monkeypatch):
    """This process is the agent. A change of members leaves the count of restarts at 0."""
    command = "train", graphs["bare"].path, "-o", tmp_path, "--dim=4", "--steps=2"
    cli(*command)
    resumed = []
    for job in ("first", "first", "second"):
        env = os.environ | {"TORCHELASTIC_RUN_ID": job, "TORCHELASTIC_RESTART_COUNT": "0"}
        said = finish(start("-m", "biggae", *command, "--sampler=torch", "--overwrite", env=env))
        resumed.append("already finished" in said.stderr)
    assert resumed == [False, True, False]


def test_embed_joins_a_group_that_refuses_the_hosts_tensors(runs, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, torch.distributed as dist, biggae\n"
        "dist.init_process_group('cuda:gloo')\n"  # as NCCL, which a CPU build lacks
        "biggae.embed(*sys.argv[1:])\n"
    )
    finish(torchrun(2, script, runs["bare"], tmp_path / "parts"))
    assert len(list((tmp_path / "parts").iterdir())) == 2


def test_a_failed_rank_does_not_wait_to_leave_its_group(tmp_path):
    script = (
        "import torch.distributed as dist\n"
        "from biggae.training.ranks import join_ranks\n"
        "dist.destroy_process_group = lambda: print('left')\n"
        "with join_ranks('cpu'): print('joined'); raise SystemExit(3)\n"
    )
    world = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    assert finish(start("-c", script, env=os.environ | world), 3).stdout == "joined\n"
