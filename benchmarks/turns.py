"""Commands that take short turns on the machine, so that a change in its speed meets all alike."""

import time
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import psutil

from benchmarks.commands import environment
from benchmarks.harness import ROOT, Row

TURN_SECONDS = 0.8  # on one core


def with_threads(count: int) -> Row:
    return {"OMP_NUM_THREADS": str(count)}


class Runner:
    """Commands that run at once, on so many cores in all. They begin with their first turn."""

    def __init__(
        self, *commands: list[str], cores: int = 1, env: Row | None = None, tree: Path = ROOT
    ) -> None:
        self._out, self._err = TemporaryFile("w+"), TemporaryFile("w+")  # noqa: SIM115
        env = environment(tree) | (env or {})
        self._processes = [
            psutil.Popen(command, cwd=tree, env=env, stdout=self._out, stderr=self._err)
            for command in commands
        ]
        self._turn_seconds, self._turns = TURN_SECONDS / cores, list[tuple[float, float]]()
        self.signal(SIGSTOP)

    @property
    def is_running(self) -> bool:
        return any(process.poll() is None for process in self._processes)

    def take_turn(self) -> None:
        self.signal(SIGCONT)
        began = time.monotonic()
        psutil.wait_procs(self._processes, self._turn_seconds)
        self.signal(SIGSTOP)
        self._turns.append((began, time.monotonic()))

    def own_time(self, moments: Any = np.inf) -> np.ndarray:
        """How long it had run by each reading of `time.monotonic`, or in all."""
        lengths = np.diff(self._turns).ravel()
        so_far = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()])
        return np.interp(moments, np.ravel(self._turns), so_far.ravel())

    def output(self) -> str:
        self._out.seek(0)
        self._err.seek(0)
        if any(process.returncode for process in self._processes):
            raise RuntimeError(f"{self._processes[0].args} failed:\n{self._err.read()[-3000:]}")
        return self._out.read()

    def signal(self, number: Signals) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                for member in (process, *process.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        member.send_signal(number)


def by_turns(runners: list[Runner]) -> list[str]:
    """The output of each, when all have ended."""
    try:
        while running := [runner for runner in runners if runner.is_running]:
            for runner in running:
                runner.take_turn()
    finally:
        for runner in runners:  # after Ctrl-C they would stay stopped for ever
            runner.signal(SIGKILL)
    return [runner.output() for runner in runners]
