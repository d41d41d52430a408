"""The pair decoder's network, trained on edges that none of its inputs has seen."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from biggae.errors import UserError
from biggae.graph.adjacency import Adjacency
from biggae.graph.pairs import locate, pack
from biggae.graph.split import sorted_set
from biggae.nn.decoders.pair import BY_EMBEDDING, PairDecoder, Ranker
from biggae.nn.optimisers import Adam
from biggae.ops.paths import WIDTH
from biggae.ops.walks import END
from biggae.training.folds import Fold

MOST_ASKERS = 12_000  # of one fold
NON_EDGES_PER_EDGE, LEAST_NON_EDGES = 4, 10_000
LISTS, EDGES, NON_EDGES = 64, 256, 1024  # of one step
STEPS, WARM_UP, LR = (100, 1500), 20, 0.01


class Examples(NamedTuple):
    lists: Tensor  # askers × candidates × features, as a search would meet them
    real: Tensor  # which places of the lists hold a candidate
    hits: Tensor  # and which a set-aside edge; each list has one
    edges: Tensor  # the features of all set-aside edges
    non_edges: Tensor  # and of uniform pairs


def collect(fold: Fold, decoder: PairDecoder, training: Adjacency, seed: list[int]) -> Examples:
    """`training` has all training edges. Validation and test edges are unknown here."""
    rng, edges, seen = np.random.default_rng(seed), fold.set_aside, fold.adjacency("train")
    src, dst = fold.sides[0], fold.sides[-1]
    both_ways = np.hstack([edges, edges[::-1]])
    targets = sorted_set(pack(*both_ways))
    askers = rng.permutation(sorted_set((edges if fold.bipartite else both_ways)[0]))[:MOST_ASKERS]
    candidates = np.arange(dst.start, dst.stop)
    found = decoder.retriever.top(askers, candidates, seen.neighbours, BY_EMBEDDING)
    nodes = decoder.with_proposals(askers, found, candidates, seen.neighbours)
    keys = pack(askers.repeat(nodes.shape[1]), nodes.ravel())
    hits = (locate(targets, keys) >= 0).reshape(nodes.shape)
    askers, nodes, hits = (array[hits.any(axis=1)] for array in (askers, nodes, hits))
    real = nodes != END
    lists = torch.zeros(*nodes.shape, len(decoder.ranker.scale))
    lists[torch.from_numpy(real)] = decoder.features(askers.repeat(real.sum(axis=1)), nodes[real])

    count = max(LEAST_NON_EDGES, NON_EDGES_PER_EDGE * edges.shape[1])
    drawn = np.stack([rng.integers(side.start, side.stop, count) for side in (src, dst)])
    non_edges = drawn[:, (drawn[0] != drawn[1]) & ~training.contains(*drawn)]
    features = decoder.features(*edges), decoder.features(*non_edges)
    return Examples(lists, torch.from_numpy(real), torch.from_numpy(hits), *features)


def fit(ranker: Ranker, folds: list[Examples], mean_degree: float) -> None:
    """Two losses that the true logit minimises alike: an asker must pick its edges out of its
    list, which orders the top, and edges must beat uniform pairs, which orders the rest.
    """
    examples = Examples(*map(torch.cat, zip(*folds, strict=True)))
    if not len(examples.non_edges):
        raise UserError("--decoder pair needs non-edges to learn from, and this graph has none")
    _fit_scales(ranker, examples)
    hits_per_list = examples.hits.sum() / max(1, len(examples.hits))
    # In a dense graph the best "negatives" are mostly edges yet to come, so it must lean on less.
    decay = float(np.clip(mean_degree / 100, 0.1, 3))
    optimiser, steps = (
        Adam(dict(ranker.named_parameters()), LR),
        int(np.clip(len(examples.edges) // 20, *STEPS)),
    )
    for step in range(steps):
        lists = _drawn(examples.lists, LISTS)
        edges = examples.edges[_drawn(examples.edges, EDGES)]
        non_edges = examples.non_edges[_drawn(examples.non_edges, NON_EDGES)]
        listed, positive, negative = (
            ranker(ranker.standardised(features))
            for features in (examples.lists[lists], edges, non_edges)
        )
        choices = listed.masked_fill(~examples.real[lists], -torch.inf).log_softmax(dim=1)
        loss = softplus(-positive).mean() + softplus(negative).mean()
        loss = loss - choices[examples.hits[lists]].sum() / (LISTS * hits_per_list).clamp(min=1)
        loss.backward()
        optimiser.lr = LR * min((step + 1) / WARM_UP, 1 - step / steps)
        optimiser.step()
        for name, parameter in ranker.named_parameters():
            parameter.data.mul_(1 - optimiser.lr * decay * name.endswith("weight"))


def _drawn(rows: Tensor, count: int) -> Tensor:
    return torch.randint(max(1, len(rows)), (count if len(rows) else 0,))


def _fit_scales(ranker: Ranker, examples: Examples) -> None:
    kinds = examples.lists[:200][examples.real[:200]], examples.edges, examples.non_edges
    sample = torch.cat([kind[_drawn(kind, 15_000)] for kind in kinds])
    sizes = sample.abs().masked_fill_(sample == 0, torch.nan)
    ranker.scale.copy_(sizes.nanquantile(0.25, dim=0).nan_to_num(1).clamp(min=1e-12))
    ranker.scale[WIDTH:] = 2  # inner products are near enough to linear as they are
    ranker.centre.zero_()
    squeezed = ranker.standardised(sample)
    ranker.centre.copy_(squeezed.mean(dim=0))
    ranker.spread.copy_(squeezed.std(dim=0).clamp(min=0.05))
