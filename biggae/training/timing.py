"""Before training, validation edges choose how fast the past fades, or that it does not.

Each choice is of the likeliest of a few values under a simple model of the next event, which needs
no training. A value must beat "none" clearly, edge by edge, so that noise never brings time in.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from biggae.config import TrainSettings
from biggae.graph import Events, Graph, ticks_of
from biggae.graph.adjacency import ranges
from biggae.graph.recency import trends
from biggae.kernels import sum_over_common
from biggae.metrics.heldout import sample_of
from biggae.models.presets.base import Preset, Shape

DECAYS = 0.0, 0.5, 0.75, 1.0, 1.5
HALF_LIVES = 0.0, 1 / 4, 1 / 16, 1 / 64
STANDARD_ERRORS = 2.5
EXAMPLES, LEAST_EXAMPLES, LEAST_FIRST = 3000, 500, 200
HISTORY = 30  # events before an example
FITTING_ROUNDS = 30


class Timing(NamedTuple):
    decay: float
    half_life: float


class _Examples(NamedTuple):
    """Events to predict, each with the last few of its source before it."""

    sources: np.ndarray
    targets: np.ndarray
    rows: np.ndarray  # the example of each earlier event
    earlier: np.ndarray  # its other node
    ages: np.ndarray
    are_first: np.ndarray  # of each example, whether no other of its source is earlier


def choose_timing(graph: Graph) -> Timing:
    def choose(folder: Path, _: Path) -> None:
        held = _first_held_out(graph)
        chosen = _choose_decay(graph, held), _choose_half_life(graph, held[0][1])
        np.save(folder / "chosen.npy", chosen)

    return Timing(*graph.derived.get("timing", choose)["chosen"].tolist())


def with_timing(shape: Shape, graph: Graph, settings: TrainSettings) -> Shape:
    if not graph.timed or settings.preset != "default" or settings.encoder:
        return shape
    return replace(shape, **choose_timing(graph)._asdict())


def describe_timing(preset: Preset) -> str:
    if preset.name != "default" or preset.encoder:
        return "only the default preset's own encoder uses the times; here they order the split"
    decay, half_life = preset.recency.decay, preset.recency.half_life
    found = [f"a node's k-th latest event counts 1/k^{decay:g}"] * bool(decay)
    if half_life:
        found.append(f"popularity fades by half over 1/{1 / half_life:g} of the events")
    return f"time: {', and '.join(found) or 'validation found no use for the order of events'}"


def _first_held_out(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Validation edges and their ticks. Each source's first comes before any one's second."""
    edges, ticks = graph.edges("val"), ticks_of(graph.times("val"))
    by_source = np.lexsort([ticks, edges[0]])
    sources = edges[0, by_source]
    turns = np.arange(len(sources)) - sources.searchsorted(sources)
    shuffled = sample_of(len(turns), len(turns))
    chosen = by_source[shuffled[np.argsort(turns[shuffled], kind="stable")[:EXAMPLES]]]
    return edges[:, chosen], ticks[chosen]


def _latest_training_events(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Of a sample of the nodes that ask, for a graph with too few validation edges."""
    schema, train, events = graph.schema, graph.adjacency("train"), graph.events("train")
    ntypes = dict.fromkeys(schema.edge_types[place].src for place in schema.targets)
    nodes = np.hstack([ntype.nodes for ntype in ntypes])
    nodes = nodes[events.counts(nodes) > 2]
    nodes = nodes[sample_of(len(nodes), EXAMPLES)]
    rows, places = events.latest(nodes, -(-EXAMPLES // max(1, len(nodes))))
    return np.stack([nodes[rows], train.indices[events.eids[places]]]), events.ticks[places]


def _examples(graph: Graph, edges: np.ndarray, ticks: np.ndarray, held_out: bool) -> _Examples:
    """Those that have a past to weigh. A `held_out` one is also part of a later one's."""
    train, stored = graph.adjacency("train"), graph.events("train")
    sources, owners = np.unique(edges[0], return_inverse=True)
    rows, places = stored.latest(sources, HISTORY + np.bincount(owners).max(initial=0))
    columns = [rows, train.indices[stored.eids[places]], stored.ticks[places]]
    if held_out:
        columns = list(map(np.append, columns, (owners, edges[1], ticks)))
    past = Events.of(len(sources), columns[0], columns[1], columns[2], None)  # with nodes for ids
    rows, places = past.places(owners)
    counts = np.bincount(rows, past.ticks[places] < ticks[rows], len(owners)).astype(np.int64)
    usable = counts > 1
    stops, counts = (past.indptr[owners] + counts)[usable], counts[usable].clip(max=HISTORY)
    rows, places = ranges(stops - counts, counts)
    ages = past.moments[stops[rows] - 1] - past.moments[places]
    first = np.full(len(sources), ticks.max(initial=0))
    np.minimum.at(first, owners, ticks)
    are_first = (ticks == first[owners])[usable]
    return _Examples(edges[0, usable], edges[1, usable], rows, past.eids[places], ages, are_first)


def _choose_decay(graph: Graph, held: tuple[np.ndarray, np.ndarray]) -> float:
    """The next node is a popular one, or is no, one or two steps from a node of the history."""
    found, trained_on = _examples(graph, *held, held_out=True), False
    if len(found.targets) < LEAST_EXAMPLES:
        found, trained_on = _examples(graph, *_latest_training_events(graph), held_out=False), True
    if not len(found.targets):
        return 0.0
    sources, targets, rows, earlier, ages, are_first = found
    train = graph.adjacency("train").untyped()
    shares = 1 / train.degrees.clip(min=1)
    common = sum_over_common(train, shares, earlier, targets[rows])
    common = (common - trained_on * shares[sources[rows]]).clip(min=0)  # not by the edge itself
    steps = [train.contains(earlier, targets[rows]) * shares[earlier], common * shares[earlier]]
    steps.append(earlier == targets[rows])
    popular = (train.degrees_of(targets) + 1) / (len(train.indices) + graph.num_nodes)

    def likelihoods(decay: float) -> np.ndarray:
        weights = (1.0 + ages) ** -decay
        weights /= np.bincount(rows, weights)[rows]
        return _best_mixture(np.array([popular, *(np.bincount(rows, weights * s) for s in steps)]))

    # All examples tell whether order matters. Lists are for a node's next event, and later ones in
    # a burst would call for too steep a decay.
    deciding = are_first | (are_first.sum() < LEAST_FIRST)
    return _clearly_best(DECAYS, np.array(list(map(likelihoods, DECAYS))), deciding)


def _best_mixture(components: np.ndarray) -> np.ndarray:
    """Of the examples' likelihoods under each, with shares fitted by expectation-maximisation."""
    shares = np.full(len(components), 1 / len(components))
    for _ in range(FITTING_ROUNDS):
        shares *= (components / (shares @ components)).mean(axis=1)
    return shares @ components


def _choose_half_life(graph: Graph, targets: np.ndarray) -> float:
    """The next node is drawn by its degree, from those of its type."""
    train, schema = graph.adjacency("train"), graph.schema
    if not len(targets := targets[train.degrees_of(targets) > 0]):
        return 0.0
    found = trends(train, graph.events("train"), HALF_LIVES[1:])
    degrees = np.exp(np.vstack([0 * found[0], found])) * (train.degrees + 1) * (train.degrees > 0)
    totals = np.add.reduceat(degrees, schema.starts[:-1], axis=1)
    return _clearly_best(HALF_LIVES, degrees[:, targets] / totals[:, schema.ntypes_of(targets)])


def _clearly_best(
    options: tuple[float, ...], likelihoods: np.ndarray, deciding: np.ndarray | slice = slice(None)
) -> float:
    """A row per option, of which the first is "none". Of those that beat it, the best on the
    `deciding` examples.
    """
    gains = np.log(likelihoods / likelihoods[0])
    errors = gains.std(axis=1) / gains.shape[1] ** 0.5
    clear = (gains.mean(axis=1) > STANDARD_ERRORS * errors + 1e-6) & (gains.shape[1] >= 30)
    return options[np.argmax(np.where(clear, gains[:, deciding].mean(axis=1), -np.inf))]
