"""Presets: every setting of a run, resolved from what was asked and from the graph's shape."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from biggae.config import TrainSettings, flag
from biggae.errors import UserError
from biggae.graph.folder import Graph, Transform

MAX_DEFAULT_TABLE_NODES = 4_000_000  # past this, a graph with features gets no table beside them


@dataclass(frozen=True)
class Shape:
    """All that a preset may know of a graph."""

    nodes: int
    edges: int  # for training
    feature_width: int = 0
    sparse_features: bool = False

    @classmethod
    def of(cls, graph: Graph, transform: Transform | None) -> Self:
        columns = [c for side in transform["sides"].values() for c in side] if transform else []
        width = sum(column["width"] for column in columns)
        sparse = bool(transform and transform["sparse"])
        return cls(graph.num_nodes, graph.summary["train_edges"], width, sparse)

    @property
    def mean_degree(self) -> float:
        return 2 * self.edges / self.nodes


@dataclass(frozen=True)
class Plan:
    preset: str
    model: str
    seed: int
    bf16: bool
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

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), fanouts=tuple(stored["fanouts"]))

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
        return (
            f"{self.model.upper()}, {self.preset} preset: {' + '.join(inputs)}{hidden} → "
            f"{self.dim} dimensions; fan-out {','.join(map(str, self.fanouts))}"
            f"{' (innermost hop exact, computed once)' if self.precompute else ''}; "
            f"{self.batch_size:,} edges and pools of {self.negatives} negatives a step; "
            f"learning rate {self.lr:g}"
        )


def resolve(settings: TrainSettings, shape: Shape) -> Plan:
    if settings.no_features:
        shape = replace(shape, feature_width=0, sparse_features=False)
    if settings.no_table and not shape.feature_width:
        raise UserError("--no-table needs features, and this graph has none; prepare with --nodes")
    return paper(settings, shape) if settings.preset == "paper" else default(settings, shape)


def paper(settings: TrainSettings, shape: Shape) -> Plan:
    """Kipf and Welling's model. Their 200 epochs are 200 updates."""
    hidden, fanouts = settings.hidden or 32, _fanouts(settings, (10, 10))
    lr = 0.01 if settings.lr is None else settings.lr
    return Plan(
        **_common(settings, shape),
        dim=settings.dim or 16,
        hidden=hidden,
        table_width=0 if shape.feature_width else hidden,
        fanouts=fanouts,
        batch_size=settings.batch_size or _between(1, shape.edges // 4, 16_384),
        negatives=512,
        lr=lr,
        table_lr=lr,
        step_budget=200,
        validate_every=_between(20, shape.edges // 20_000, 1000),
        patience=0,
        run_length=4 if shape.mean_degree >= 8 and shape.edges >= 100_000 else 1,
        precompute=0 < shape.feature_width <= 256 and not shape.sparse_features,
    )


def default(settings: TrainSettings, shape: Shape) -> Plan:
    """Normalised linear propagation of features and of a table, and a term for the degree."""
    featured, small = shape.feature_width > 0, shape.edges <= 250_000
    dim = settings.dim or (256 if small and featured else 128 if shape.nodes <= 500_000 else 64)
    popularity = dim >= 4
    free = dim - popularity
    table = not featured or (
        not settings.no_table and shape.nodes <= MAX_DEFAULT_TABLE_NODES and free >= 2
    )
    batch_size = settings.batch_size or _between(1, shape.edges // 4, 4096)
    epoch = math.ceil(shape.edges / batch_size)
    lr = 0.01 if settings.lr is None else settings.lr
    hops = (10,) if not featured else (20, 10) if small else (10,) if table else (10, 5)
    return Plan(
        **_common(settings, shape),
        dim=dim,
        hidden=0,
        table_width=0 if not table else free // 2 if featured else free,
        fanouts=_fanouts(settings, hops),
        batch_size=batch_size,
        negatives=256,
        lr=lr,
        table_lr=40 * lr,
        step_budget=max(200, min(10 * epoch, max(2000, 2 * epoch)))
        if table
        else _between(200, epoch, 2000),
        validate_every=_between(4, epoch if table else epoch // 4, 500),
        patience=_between(2, 30 // epoch + 2, 6),
        hide_targets=True,
        popularity=popularity,
        temperature=0.1,
        smoothing=128 if table else 0,
    )


def continued(settings: TrainSettings, shape: Shape, earlier: Plan) -> Plan:
    """The plan of --init-from: the earlier encoder, with short steps that keep its vector space."""
    plain = TrainSettings()
    kept = {name: getattr(earlier, name) for name in ("preset", "model", "dim")}
    kept |= {"hidden": earlier.hidden or None, "no_features": not earlier.feature_width}
    kept |= {"no_table": not earlier.table_width}
    for name, value in kept.items():
        if getattr(settings, name) not in (value, getattr(plain, name)):
            raise UserError(f"{flag(name)} differs from the run in --init-from; leave it out")
    fanouts = _fanouts(settings, earlier.fanouts)
    if len(fanouts) != len(earlier.fanouts):
        raise UserError(f"--fanout must have the {len(earlier.fanouts)} hops of --init-from")
    fresh = resolve(replace(settings, **kept), shape)
    gentler = 0.25 if settings.lr is None else 1
    return replace(
        fresh,
        table_width=earlier.table_width,
        fanouts=fanouts,
        lr=gentler * fresh.lr,
        table_lr=gentler * fresh.table_lr,
        step_budget=fresh.step_budget // 4,
        patience=min(fresh.patience, 2),
        smoothing=0,
    )


def _common(settings: TrainSettings, shape: Shape) -> dict[str, Any]:
    asked = {name: getattr(settings, name) for name in ("preset", "model", "seed", "bf16")}
    return asked | {"feature_width": shape.feature_width, "sparse_features": shape.sparse_features}


def _fanouts(settings: TrainSettings, usual: tuple[int, ...]) -> tuple[int, ...]:
    if settings.fanout is None:
        return usual
    given = tuple(map(int, settings.fanout.split(",")))
    return given * len(usual) if len(given) == 1 else given


def _between(low: int, value: int, high: int) -> int:
    return max(low, min(value, high))
