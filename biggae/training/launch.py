"""Whether torchrun has restarted these ranks, or a user has started a new job.

Restarted ranks get the same flags, and --overwrite must not begin their run again. torchrun's own
count of restarts misses those for a change of members, but some agent always outlives its ranks.
"""

import os
import socket
from pathlib import Path

import psutil

from biggae.files import read_json, write_json
from biggae.training.ranks import Ranks

RECORD = "launch.json"


class Launch:
    def __init__(self, ranks: Ranks) -> None:
        member = None
        if job := os.environ.get("TORCHELASTIC_RUN_ID"):
            member = [f"{job} {_identity(os.getppid())}", _identity(os.getpid())]
        self._members = [member for member in ranks.exchange(member) if member]

    def made(self, run: Path) -> bool:
        """Whether earlier ranks of one of these agents worked on that run."""
        before = (read_json(run / RECORD) or {}).get("members", [])
        agents = {agent for agent, _ in self._members}
        return any(member[0] in agents and member not in self._members for member in before)

    def record(self, run: Path) -> None:
        if self._members:
            write_json(run / RECORD, {"members": self._members})


def _identity(pid: int) -> str:
    return f"{socket.gethostname()} {pid} {psutil.Process(pid).create_time()}"
