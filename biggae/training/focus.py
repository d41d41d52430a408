"""Training on some edges that the weights have not met, at a cost that follows their number."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from biggae.graph import Graph, locate, mix, sorted_set, ticks_of
from biggae.models.presets.base import Preset

REPLAYED = 1  # other edges for each, so that what is known is not forgotten
LEAST_STEPS = 4

P = TypeVar("P", bound=Preset)


def focused(preset: P, edges: int, ranks: int) -> P:
    """With the steps for one pass over so many. A second gains nothing."""
    epoch = (1 + REPLAYED) * edges
    batch_size = min(preset.batch_size, math.ceil(epoch / (LEAST_STEPS * ranks)) or 2**30)
    steps = math.ceil(epoch / (batch_size * ranks))
    return replace(preset, batch_size=batch_size, step_budget=steps, focus=edges)


def places_of(graph: Graph, edges: dict[str, np.ndarray], seed: int) -> np.ndarray:
    """For `BatchSampler.focus_on`: of these training edges as stored, and of those to replay."""
    train, schema = graph.adjacency("train"), graph.schema
    src, dst, etypes = schema.loaded([edges[name] for name in schema.columns])
    places, count = train.find(src, dst, etypes), len(train.indices)
    if graph.recency.gains:
        events = graph.events("train")
        wanted = sorted_set(_names(places, ticks_of(graph.order_of(edges))))
        places, count = events.places(sorted_set(src))[1], len(events.eids)
        places = places[locate(wanted, _names(events.eids[places], events.ticks[places])) >= 0]
    return np.append(
        places, np.random.default_rng(seed).integers(count, size=REPLAYED * len(places))
    )


def _names(eids: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    return mix(eids.view(np.uint64)) ^ ticks.view(np.uint64)
