"""The pair decoder's network, trained on edges that none of its inputs has seen."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from biggae.errors import UserError
from biggae.graph import Adjacency, Candidates, Graph
from biggae.metrics.targets import Targets
from biggae.models.optimisers import Adam
from biggae.rerank.network import Ranker
from biggae.rerank.paths import WIDTH
from biggae.rerank.scorer import BY_EMBEDDING, PairScorer
from biggae.rerank.walks import END

QUERIES, SEARCHED_SCORES = (4000, 12_000), 10_000_000_000  # of one fold, in a graph large or small
NON_EDGES_PER_EDGE, NON_EDGES_DRAWN = 4, (10_000, 30_000)
MOST_NODES = 2_000_000  # more than those lists and pairs can hold
LISTS, EDGES, NON_EDGES = 64, 256, 1024  # of one step
STEPS, WARM_UP, LR = (100, 1500), 20, 0.01


class Examples(NamedTuple):
    lists: Tensor  # queries × candidates × features, as a search would meet them
    real: Tensor  # which places of the lists hold a candidate
    hits: Tensor  # and which a set-aside edge; each list has one
    edges: Tensor  # the features of all set-aside edges
    non_edges: Tensor  # and of uniform pairs


def collect(
    graph: Graph, edges: np.ndarray, scorer: PairScorer, training: Adjacency, seed: list[int]
) -> Examples:
    """The scorer knows the graph's training edges, but not `edges`. Non-edges avoid `training`."""
    rng = np.random.default_rng(seed)
    known = graph.not_offered("train").neighbours
    schema, targets = graph.schema, Targets(graph.schema, edges, src_asks=bool(scorer.past))
    candidates = Candidates(schema, np.arange(graph.num_nodes), graph.groups)
    each = candidates.counts(targets.nodes, targets.etypes).sum() // max(1, len(targets))
    affordable = np.clip(SEARCHED_SCORES // max(1, each), *QUERIES)
    chosen = targets.by_etype(rng.permutation(len(targets))[:affordable])
    queries, etypes = targets.nodes[chosen], targets.etypes[chosen]
    nodes = np.full((len(queries), scorer.most_listed), END)
    for at, own in candidates.blocks(queries, etypes):
        found = scorer.first_stage.top(queries[at], own, known, BY_EMBEDDING, etypes[at])
        listed = scorer.with_proposals(found, queries[at], own, known(queries[at], etypes[at]))
        nodes[at, : listed.shape[1]] = listed
    hits = targets.hits(chosen, nodes)
    queries, etypes, nodes, hits = (a[hits.any(axis=1)] for a in (queries, etypes, nodes, hits))
    rows = (real := nodes != END).nonzero()[0]
    lists = torch.zeros(*nodes.shape, len(scorer.ranker.scale))
    lists[torch.from_numpy(real)] = scorer.features(queries[rows], nodes[real], etypes[rows])

    count = np.clip(NON_EDGES_PER_EDGE * edges.shape[1], *NON_EDGES_DRAWN)
    drawn = np.resize(edges.T, (count if edges.size else 0, 3)).T.copy()
    drawn[0] = candidates.draw(drawn[1], schema.reverse(drawn[2]), rng)
    drawn[1] = candidates.draw(drawn[0], drawn[2], rng)
    if schema.relations:  # most uniform pairs are of nodes that the relation never joins
        degrees = graph.etype_degrees("train")
        plausible = degrees.non_edges(np.tile(edges, 2), training, rng, graph.groups)
        drawn = np.hstack([drawn, plausible])
    # So that an edge beats its opposite.
    drawn = np.hstack([drawn, edges[[1, 0, 2]][:, schema.is_directed(edges[2])]])
    if graph.summary.get("non_edges"):
        given = schema.loaded(schema.unpack(graph.non_edge_keys("train")))
        drawn = np.hstack([drawn, given[:, rng.permutation(given.shape[1])[: edges.shape[1]]]])
    non_edges = drawn[:, (drawn[0] != drawn[1]) & ~training.contains(*drawn)]
    features = scorer.features(*edges), scorer.features(*non_edges)
    return Examples(lists, torch.from_numpy(real), torch.from_numpy(hits), *features)


def fit(ranker: Ranker, folds: list[Examples], mean_degree: float) -> None:
    """Two losses that the true logit minimises alike: a query must pick its edges out of its
    list, which orders the top, and edges must beat uniform pairs, which orders the rest.
    """
    examples = Examples(*map(torch.cat, zip(*folds, strict=True)))
    if not len(examples.non_edges):
        raise UserError("--decoder pair needs non-edges to learn from, and this graph has none")
    _fit_scales(ranker, examples)
    hits_per_list = examples.hits.sum() / max(1, len(examples.hits))
    # In a dense graph the best "negatives" are mostly edges yet to come, so it must lean on less.
    decay = float(np.clip(mean_degree / 100, 0.1, 3))
    lr = LR
    optimiser = Adam(dict(ranker.named_parameters()), lambda _: lr)
    steps = int(np.clip(len(examples.edges) // 20, *STEPS))
    for step in range(steps):
        lists = _drawn(examples.lists, LISTS)
        edges = examples.edges[_drawn(examples.edges, EDGES)]
        non_edges = examples.non_edges[_drawn(examples.non_edges, NON_EDGES)]
        groups = examples.lists[lists], edges, non_edges
        listed, positive, negative = (ranker(ranker.standardised(group)) for group in groups)
        choices = listed.masked_fill(~examples.real[lists], -torch.inf).log_softmax(dim=1)
        loss = softplus(-positive).mean() + softplus(negative).mean()
        loss = loss - choices[examples.hits[lists]].sum() / (LISTS * hits_per_list).clamp(min=1)
        loss.backward()
        lr = LR * min((step + 1) / WARM_UP, 1 - step / steps)
        optimiser.step()
        for name, parameter in ranker.named_parameters():
            parameter.data.mul_(1 - lr * decay * name.endswith("weight"))


def _drawn(rows: Tensor, count: int) -> Tensor:
    return torch.randint(max(1, len(rows)), (count if len(rows) else 0,))


def _fit_scales(ranker: Ranker, examples: Examples) -> None:
    groups = examples.lists[:200][examples.real[:200]], examples.edges, examples.non_edges
    sample = torch.cat([group[_drawn(group, 15_000)] for group in groups])
    sizes = sample.abs().masked_fill_(sample == 0, torch.nan)
    ranker.scale.copy_(sizes.nanquantile(0.25, dim=0).nan_to_num(1).clamp(min=1e-12))
    ranker.scale[WIDTH:] = 2  # inner products are near enough to linear as they are
    ranker.centre.zero_()
    squeezed = ranker.standardised(sample)
    ranker.centre.copy_(squeezed.mean(dim=0))
    ranker.spread.copy_(squeezed.std(dim=0).clamp(min=0.05))
