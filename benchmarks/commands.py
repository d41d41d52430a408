"""biggae's commands as a user runs them, with their time and memory. Linux only."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import ROOT, WORK, Row

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def alone(*arguments: Any) -> list[str]:
    return [sys.executable, "-m", "biggae", *map(str, arguments)]


def torchrun(options: str, *arguments: Any) -> list[str]:
    launcher = f"-m torch.distributed.run --local-addr 127.0.0.1 {options}"
    return [sys.executable, *launcher.split(), *map(str, arguments)]


def two_agents(ranks_each: int, *arguments: Any) -> list[list[str]]:
    """Two machines' commands, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    options = (
        f"--nnodes 2 --nproc-per-node {ranks_each} --rdzv-backend c10d --rdzv-endpoint {endpoint}"
    )
    return [torchrun(options, *arguments)] * 2


def released(commit: str) -> Path:
    """A folder with that commit's package. Commands that run there use it."""
    if not (tree := WORK / commit).exists():
        tree.mkdir()
        archive = subprocess.check_output(["git", "archive", commit, "biggae"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


def environment(tree: Path = ROOT) -> dict[str, str]:
    return {**os.environ, **LOOPBACK, "PYTHONPATH": str(tree)}


def timed(
    command: list[str], env: dict[str, str] | None = None, cwd: Path = ROOT
) -> tuple[float, str]:
    started, env = time.perf_counter(), environment(cwd) | (env or {})
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - started, done.stdout


def watched(command: list[str], tree: Path = ROOT) -> Row:
    """Run a command with --json. Memory is that of its largest process, read every 50 ms."""
    peaks = {"VmHWM": 0, "RssAnon": 0}
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = psutil.Popen(
            [*command, "--json"], cwd=tree, env=os.environ | LOOPBACK, stdout=output
        )
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a process may end at any moment
                for member in (process, *process.children()):
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    for name in peaks:
                        peaks[name] = max(peaks[name], int(status.split(f"{name}:")[1].split()[0]))
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        memory = {"peak_gib": peaks["VmHWM"] / 2**20, "own_gib": peaks["RssAnon"] / 2**20}
        return {"seconds": seconds, **memory, "result": json.loads(output.read() or "null")}
