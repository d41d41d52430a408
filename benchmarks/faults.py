"""Jobs that are killed."""

import os
import shutil
import subprocess
import time
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

import biggae
from benchmarks.commands import LOOPBACK, alone, torchrun
from benchmarks.harness import ROOT, WORK, Results, Row, markdown_table, run_parts
from biggae.runs.checkpoints import Checkpoints

RESULTS = Results("faults")
HANG_SECONDS = 300
KILLS = {  # (moment, ranks, threads): how many
    ("prepare", 1, 1): 4,
    ("embed", 1, 2): 4,
    **{
        (moment, ranks, threads): count
        for ranks, count in {1: 17, 2: 4, 3: 2}.items()
        for moment in ("step", "checkpoint")
        for threads in (1, 2)
    },
}
# Each stage's output, and the file that shows that its work has begun.
OUTPUTS = {"prepare": "graph", "train": "run", "embed": "z.parquet"}
BEGUN = {"prepare": ".graph.*.partial", "train": "run/run.json", "embed": ".z.parquet.*.partial"}
WRITING = "run/checkpoints/.*.partial"


class Job:
    """prepare, train and embed on a synthetic graph: once undisturbed, then with a kill."""

    def __init__(self, folder: Path, ranks: int, threads: int = 1, nodes: int = 4000) -> None:
        self.folder, self.ranks, self.threads, self.steps = folder, ranks, threads, 24
        biggae.dataset("synthetic", folder, nodes=nodes, features=8)
        self.spans: dict[str, float] = {}
        for stage, output in OUTPUTS.items():
            process = self._start(stage, folder / "whole")
            began = _wait_for(process, folder / "whole", BEGUN[stage])
            last = f"run/checkpoints/state-{self.steps:08}.*" if stage == "train" else output
            self.spans[stage] = _wait_for(process, folder / "whole", last) - began
            _finish(process)
        # Validation may keep any step, so the last step's own weights are compared too.
        self.weights, first = (self._weights("whole", step) for step in (self.steps, 0))
        assert all(self.weights[name] != first[name] for name in ("table", "features.weight"))

    def _weights(self, job: str, step: int) -> dict[str, bytes]:
        stored = Checkpoints(self.folder / job / "run/checkpoints").weights(step)
        return {name: tensor.numpy().tobytes() for name, tensor in stored.items()}

    def survives(self, moment: str, rng: np.random.Generator) -> bool:
        """Whether a SIGKILL at such a moment still ends in the undisturbed job's bytes."""
        stage, trial = moment if moment in OUTPUTS else "train", self.folder / "trial"
        stages = list(OUTPUTS)
        while True:  # a kill that misses its moment does not count
            shutil.rmtree(trial, ignore_errors=True)
            for done in stages[: stages.index(stage)]:
                shutil.copytree(self.folder / "whole" / OUTPUTS[done], trial / OUTPUTS[done])
            process = self._start(stage, trial)
            if self._kill(process, trial, stage, moment, rng):
                break
            _finish(process)
        if self.ranks > 1:
            _finish(process)  # torchrun starts the ranks again
        else:
            process.communicate()
        for left in stages[stages.index(stage) + (self.ranks > 1) :]:
            if left == "embed" != stage:
                biggae.embed(trial / "run", trial / "z.parquet")  # which saves a start-up
            else:
                _finish(self._start(left, trial))
        outputs = {(job / "z.parquet").read_bytes() for job in (trial, self.folder / "whole")}
        return len(outputs) == 1 and self._weights("trial", self.steps) == self.weights

    def _kill(
        self, process: psutil.Popen, trial: Path, stage: str, moment: str, rng: np.random.Generator
    ) -> bool:
        def unfinished() -> bool:
            if stage != "train":
                return any(trial.glob(BEGUN[stage]))
            last = any(trial.glob(f"run/checkpoints/state-{self.steps:08}.*"))
            return not last and any(trial.glob(WRITING)) == (moment == "checkpoint")

        _wait_for(process, trial, BEGUN[stage])
        members = [process] if self.ranks == 1 else process.children()
        time.sleep(rng.uniform(0, self.spans[stage]))
        if moment == "checkpoint":
            _wait_for(process, trial, WRITING)
        if not unfinished():
            return False
        for member in members:  # frozen, so that the moment can be checked before the kill
            member.suspend()
        if hit := unfinished():
            members.pop(rng.integers(len(members))).kill()
        for member in members:
            member.resume()
        return hit

    def _start(self, stage: str, folder: Path) -> psutil.Popen:
        data, run = self.folder, folder / "run"
        training = [
            folder / "graph",
            "--model=vgae",
            "--dim=64",
            "--batch-size=256",
            "--device=cpu",
        ]
        given: dict[str, list] = {
            "prepare": [data / "edges.parquet", "--nodes", data / "nodes.parquet"],
            "train": [*training, f"--steps={self.steps}", "--checkpoint-every=3"],
            "embed": [run],
        }
        arguments = [stage, *given[stage], "-o", folder / OUTPUTS[stage]]
        options = f"--standalone --nproc-per-node {self.ranks} --max-restarts 2 -m biggae"
        several = stage == "train" and self.ranks > 1
        return _launch(
            torchrun(options, *arguments) if several else alone(*arguments), self.threads
        )


def _launch(command: list[str], threads: int = 1) -> psutil.Popen:
    env = os.environ | LOOPBACK | {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
    return psutil.Popen(command, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True)


def _wait_for(process: psutil.Popen, folder: Path, pattern: str) -> float:
    deadline = time.monotonic() + HANG_SECONDS
    while process.poll() is None and not any(folder.glob(pattern)):
        if time.monotonic() > deadline:
            process.terminate()
            raise TimeoutError(f"{process.args} hangs")
        time.sleep(0.002)
    return time.monotonic()


def _finish(process: psutil.Popen) -> None:
    try:
        errors = process.communicate(timeout=HANG_SECONDS)[1]
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    if process.returncode:
        raise RuntimeError(f"{process.args} failed:\n{errors[-3000:]}")


def kills() -> str:
    """SIGKILL at seeded random moments."""
    lines = []
    with TemporaryDirectory(dir=WORK) as folder:

        @cache
        def job(ranks: int, threads: int) -> Job:
            return Job(Path(folder, f"{ranks}-{threads}"), ranks, threads)

        def trial(moment: str, ranks: int, threads: int, seed: list[int]) -> Row:
            return {"same_bytes": job(ranks, threads).survives(moment, np.random.default_rng(seed))}

        for number, (kind, count) in enumerate(KILLS.items()):
            key: Row = {"part": "kills", "kind": list(kind)}
            for seed in range(count):
                RESULTS.once(partial(trial, *kind, [number, seed]), **key, seed=seed)
            lines.append([*kind, count, sum(RESULTS.values("same_bytes", **key))])
    return markdown_table(["killed in", "ranks", "threads", "kills", "same bytes"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, kills)
