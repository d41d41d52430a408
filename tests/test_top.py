"""Validation's estimate of the top of the ranking, against ranking every node."""

import networkx as nx
import numpy as np
import pytest
import torch
from pytest import approx
from sklearn.metrics import ndcg_score

from biggae.baselines import AdamicAdar, ResourceAllocation
from biggae.metrics import top
from biggae.metrics.heldout import HeldOut
from biggae.scoring import DotScorer
from tests.helpers import nearest_neighbours, prepared


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("top") / "graph", nearest_neighbours(2000)[0], val=0.04)


def exact_ndcg(graph, edges, scores):
    targets, scores = np.zeros(scores.shape, bool), scores.copy()
    targets[*edges[:2]] = targets[*edges[1::-1]] = True
    src, dst = graph.pairs("train")
    scores[src, dst] = scores[dst, src] = scores[np.diag_indices(len(scores))] = -1e9
    asking = targets.any(axis=1)
    return ndcg_score(targets[asking], scores[asking], k=top.TOP, ignore_ties=True)


@pytest.mark.parametrize(("large", "tolerance"), [(False, 2e-5), (True, 0.1)])
@pytest.mark.parametrize("noise", [0.05, 0.2, 0.4])
def test_it_follows_the_exact_ndcg(graph, monkeypatch, large, tolerance, noise):
    if large:
        for name, value in {"ALL_CANDIDATES_TO": 0, "HUBS": 20, "UNIFORM": 600}.items():
            monkeypatch.setattr(top, name, value)
    points = np.array(nearest_neighbours(2000)[1]["features"].to_pylist())[:, :5]
    z = points + noise * 5**0.5 * np.random.default_rng(1).standard_normal(points.shape)
    z = torch.nn.functional.normalize(torch.from_numpy(z).float())
    edges, scorer = HeldOut.of(graph, "val").warm.edges, DotScorer(z)
    estimate = top.TopOfRanking(graph, edges)
    pairs, ndcg = estimate.shortlists(scorer)
    assert bool(estimate.near.size) == large
    expected = exact_ndcg(graph, edges, (z @ z.T).numpy())
    assert ndcg(scorer.pairs(*pairs)) == approx(expected, rel=tolerance, abs=tolerance / 10)


@pytest.mark.parametrize(
    ("counter", "index"),
    [(AdamicAdar, nx.adamic_adar_index), (ResourceAllocation, nx.resource_allocation_index)],
)
def test_the_best_by_shared_neighbours_equal_networkx(graphs, counter, index):
    train, network = graphs["weighted"].adjacency("train"), nx.empty_graph(200)
    network.add_edges_from(graphs["weighted"].pairs("train").T.tolist())
    queries, candidates = np.arange(0, 200, 7), np.arange(0, 200, 2)
    found = counter(train).top(queries, candidates, train.neighbours, 12)
    for query, nodes, scores in zip(queries.tolist(), *found, strict=True):
        open_ = [(query, v) for v in candidates.tolist() if v not in (query, *network[query])]
        expected = {v: score for _, v, score in index(network, open_) if score}
        real = np.isfinite(scores)
        assert scores[real] == approx(sorted(expected.values(), reverse=True)[:12], abs=1e-5)
        assert scores[real] == approx([expected[v] for v in nodes[real]], abs=1e-5)
