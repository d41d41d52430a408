"""Every setting of a run, as a recipe resolved it from the flags and the graph's shape."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, Self

from biggae.graph.folder import Graph, Transform
from biggae.graph.types import EdgeTypes
from biggae.limits import available_bytes


@dataclass(frozen=True)
class Shape:
    """All that a preset may know of a graph."""

    nodes: int
    edges: int  # for training
    feature_width: int = 0
    sparse_features: bool = False
    ranks: int = 1  # that share the work
    types: EdgeTypes = EdgeTypes()  # noqa: RUF009
    room: float = math.inf  # bytes that they have for a table beside the features

    @classmethod
    def of(cls, graph: Graph, transform: Transform | None, ranks: int = 1) -> Self:
        columns = [c for side in transform["sides"].values() for c in side] if transform else []
        width = sum(column["width"] for column in columns)
        sparse = bool(transform and transform["sparse"])
        machines = max(1, ranks // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        room = machines * available_bytes() / 3  # a spare copy and the graph need the rest
        return cls(
            graph.num_nodes, graph.summary["train_edges"], width, sparse, ranks, graph.types, room
        )

    @property
    def mean_degree(self) -> float:
        return 2 * self.edges / self.nodes


@dataclass(frozen=True)
class Plan:
    """Stored in `run.json`. A new field's default must be what runs did before it existed."""

    preset: str
    model: str
    seed: int
    bf16: bool | None  # None leaves it to the hardware
    dim: int
    hidden: int  # 0 without a hidden layer
    feature_width: int  # 0 without features
    sparse_features: bool
    table_width: int  # 0 without a table
    fanouts: tuple[int, ...]  # one per hop, from the output inwards
    batch_size: int
    negatives: int  # nodes per pool
    lr: float
    table_lr: float
    step_budget: int
    validate_every: int
    patience: int  # validations without a gain before an early stop; 0 keeps the last step
    run_length: int = 1
    precompute: bool = False  # the innermost hop is ÂX, computed once
    hide_targets: bool = False
    popularity: bool = False  # the last coordinate follows the degree
    temperature: float = 1.0
    smoothing: int = 0  # most propagations of the noise that a table starts from
    encoder: str | None = None  # the name of the user's own class
    decoder: str = "dot"
    table_temperature: float = 0.0  # in the table's loss, if not `temperature`
    own_weight: float = 0.0  # outside training, the table is read by Â + own_weight·I
    hub_negatives: int = 0  # further nodes per pool, drawn by degree
    half_table: bool = False
    typed: bool = False  # for a graph with direction or relations
    role_negatives: int = 0  # further nodes per pool, that some relation can take
    trained_own_weight: float = 0.0  # `own_weight` in training
    relation_lr: float = 0.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), fanouts=tuple(stored["fanouts"]))

    @property
    def variational(self) -> bool:
        return self.model == "vgae"

    @property
    def encoder_widths(self) -> tuple[int, int]:
        """`in_dim` and `out_dim` of a user's class."""
        return self.hidden or self.feature_width, self.dim - self.popularity

    @property
    def sampled_fanouts(self) -> tuple[int, ...]:
        return self.fanouts[:-1] if self.precompute else self.fanouts

    def validates_at(self, step: int) -> bool:
        """At every interval, at the budget's end, and early on, when the model changes fastest.

        --steps has no say, so that a run which is taken further equals one long run.
        """
        every = self.validate_every
        return step % every == 0 or step in (every // 8, every // 4, every // 2, self.step_budget)

    def describe(self) -> str:
        inputs = [f"{self.feature_width:,} features"] if self.feature_width else []
        inputs += [f"a table of width {self.table_width}"] if self.table_width else []
        inputs += ["degrees"] if self.popularity else []
        hidden = f" → {self.hidden}" if self.hidden else ""
        hidden += f" → {self.encoder}" if self.encoder else ""
        return (
            f"{self.model.upper()}, {self.preset} preset: {' + '.join(inputs)}{hidden} → "
            f"{self.dim} dimensions; fan-out {','.join(map(str, self.fanouts))}"
            f"{' (innermost hop exact, computed once)' if self.precompute else ''}; "
            f"{self.batch_size:,} edges and pools of "
            f"{self.negatives + self.hub_negatives + self.role_negatives} negatives a step; "
            f"learning rate {self.lr:g}{'; pair decoder' * (self.decoder == 'pair')}"
        )
