"""Checkpoints that all ranks write and read together, each its own rows of the table."""

from pathlib import Path
from typing import Any

from biggae.errors import UserError
from biggae.runs.checkpoints import Checkpoints, Damaged, Tensors, table_part
from biggae.training.ranks import Ranks


class JointCheckpoints:
    def __init__(self, run: Path, ranks: Ranks, num_nodes: int) -> None:
        self.files, self.ranks = Checkpoints(run / "checkpoints"), ranks
        self.run = run
        self.scratch, self._shard = self.files.scratch, ranks.shard(num_nodes)
        if not all(seen := ranks.exchange(run.is_dir())):
            raise UserError(f"rank {seen.index(False)} cannot see {run}; write to shared storage")

    def steps(self) -> list[int]:
        return self.ranks.exchange(self.files.steps())[0]

    def has(self, name: str) -> bool:
        return self.ranks.exchange(self.files.has(name))[0]

    def write(self, name: str, tensors: Tensors, facts: dict[str, Any]) -> None:
        own, parts = table_part(tensors), None
        if own and self.ranks.world > 1:
            parts = self.ranks.exchange(self.files.write_part(name, own, self._shard))
            tensors = {key: tensors[key] for key in tensors.keys() - own.keys()}
        if self.ranks.leads:
            self.files.write(name, tensors, facts, parts)

    def read(self, name: str) -> tuple[Tensors, dict[str, Any]]:
        """If one rank finds a file damaged, all do."""
        try:
            found, problem = self.files.read(name, self._shard), None
        except Damaged as damaged:
            problem = damaged.path.name
        if problems := list(filter(None, self.ranks.exchange(problem))):
            raise Damaged(self.files.folder / problems[0])
        return found
