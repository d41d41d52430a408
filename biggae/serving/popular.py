"""`--unknown popular`: the answer for an id of which the model knows nothing."""

from typing import TYPE_CHECKING

import numpy as np

from biggae.graph import Adjacency, Nodes
from biggae.serving.links import Links, link_ranks

if TYPE_CHECKING:
    from biggae.serving.model import TrainedModel


def most_popular(
    model: "TrainedModel", etype: int | None, candidates: Nodes, excluded: Adjacency, k: int
) -> Links:
    """For each row of `excluded`, the candidates by their degree by `etype`, as it is of late."""
    by_etype, known = model.scorer.first_stage.etype_degrees, model.known
    degrees = known.degrees_of(candidates).astype(np.float32)
    degrees = degrees if by_etype is None or etype is None else by_etype(candidates, etype)
    degrees *= 1 if known.trends is None else np.exp(known.trends[candidates])
    most = min(len(candidates), k + excluded.degrees.max(initial=0))
    close = np.flatnonzero(degrees >= np.partition(degrees, -most)[-most])
    best = close[np.argsort(-degrees[close], kind="stable")[:most]]
    rows, best = np.arange(excluded.num_nodes).repeat(most), np.tile(best, excluded.num_nodes)
    links = Links(rows, candidates[best], degrees[best])
    links = links.at(~excluded.contains(links.src, links.dst))
    return links.at(link_ranks(links) <= k)
