"""The default encoder where a node asks by its recent past, and answers as itself.

Each part is [unit(ÂM) | unit(M) reversed] / √2, where M is the table or the mapped features. The
relational decoder pairs each coordinate with its mirror image, so an operator can match one end's
past with the other end itself. That is what lets a score say "the one you have just written to".
"""

from typing import Any

from torch import Tensor

from biggae.kernels import in_two_roles, take
from biggae.models.encoders.base import Hop, LogStdHeads, State
from biggae.models.encoders.linear import PARTS, LinearEncoder


class TwoRoleEncoder(LinearEncoder):
    roles = 2

    def __init__(self, *arguments: Any, part_widths: list[int]) -> None:
        super().__init__(*arguments)
        self.part_widths = part_widths
        if self.logstd:
            self.logstd = LogStdHeads(part_widths)

    def layer(self, index: int, hop: Hop, h: State, table: Tensor | None) -> State:
        out = super().layer(index, hop, h, table)
        if table is not None and hop.segments:  # whose first is each node's self loop
            out["row"] = take(table, hop.segments.offsets[:-1])
        return out

    def means(self, h: State) -> list[Tensor]:
        parts = zip(PARTS, ("mapped", "row"), strict=True)
        both = [(h[past], h[own]) for past, own in parts if past in h]
        return [in_two_roles(*one, w) for one, w in zip(both, self.part_widths, strict=True)]
