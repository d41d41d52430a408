import sys

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.metrics import average_precision_score, ndcg_score, roc_auc_score

import biggae
from biggae.baselines import AdamicAdar, ItemNeighbours
from biggae.evaluation.text import render
from biggae.metrics import estimates, protocols
from biggae.metrics.heldout import HeldOut
from tests.helpers import cli, communities, prepared, read_embeddings

SCORES = st.lists(st.integers(0, 9), min_size=1, max_size=40).map(np.array)


def network(graph, *splits):
    found = nx.empty_graph(graph.num_nodes)
    found.add_edges_from(edge for split in splits for edge in graph.pairs(split).T.tolist())
    return found


def scores_of(run, tmp_path):
    biggae.embed(run, tmp_path / "z.parquet", edges="train")
    z = read_embeddings(tmp_path / "z.parquet")[1]
    return z @ z.T


@given(SCORES, SCORES)
def test_auc_and_ap_equal_scikit_learns_with_ties(positive, negative):
    truth, scores = [1] * len(positive) + [0] * len(negative), np.r_[positive, negative]
    assert estimates.auc(positive, negative).value == approx(roc_auc_score(truth, scores))
    ap = estimates.average_precision(positive, negative)
    assert ap.value == approx(average_precision_score(truth, scores))
    assert ap.low <= ap.value <= ap.high


def test_the_auc_interval_covers_the_truth_19_times_in_20():
    draws = np.random.default_rng(0).standard_normal((600, 2, 150))
    found = [estimates.auc(positive + 2**0.5, negative) for positive, negative in draws]
    assert np.mean([low <= 0.8413 <= high for _, low, high in found]) == approx(0.95, abs=0.03)


@pytest.mark.parametrize("kind", ["dense", "two-sided"])
def test_evaluate_equals_brute_force_on_embeds_output(graphs, runs, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(protocols, "HARD_WALKS", 60_000)  # enough to reach every hard negative
    graph, scores = graphs[kind], scores_of(runs[kind], tmp_path)
    found = biggae.evaluate(runs[kind], k=10)["test"]
    held = HeldOut.of(graph, "test")
    count = held.warm.edges.shape[1]
    truth = np.arange(2 * count) < count
    pair_scores = scores[*np.hstack([held.warm.edges[:2], held.warm.negatives[:2]])]
    assert found["auc"] == approx(roc_auc_score(truth, pair_scores), abs=1e-3)
    assert found["ap"] == approx(average_precision_score(truth, pair_scores), abs=1e-3)

    whole, train = network(graph, "train", "val", "test"), network(graph, "train")
    side, hops = set(range(graph.sides[-1].start, graph.num_nodes)), 2 + graph.bipartite
    cold = set(nx.isolates(train))
    side -= cold
    uniform, hard = [], []
    for u, v in held.warm.edges[:2].T:
        strangers = side - {u, *whole[u]}
        uniform.append(1 + (scores[u, list(strangers)] > scores[u, v]).sum())
        if near := strangers & nx.descendants_at_distance(train, u, hops):
            hard.append(1 + (scores[u, list(near)] > scores[u, v]).sum())
    assert found["mrr"] == approx(np.mean(1 / np.array(uniform)), abs=2e-3)
    assert found["hits@10_uniform"] == approx(np.mean(np.array(uniform) <= 10))
    assert found["mrr_hard"] == approx(np.mean(1 / np.array(hard)), abs=2e-3)

    test, recalls, gains = network(graph, "test"), [], []
    test.remove_edges_from(list(test.edges(cold)))
    for u in (node for node in range(graph.sides[0].stop) if test[node]):
        open_ = np.array(sorted(side - {u, *whole[u]} | set(test[u])))
        wanted = np.isin(open_, list(test[u]))
        recalls.append(wanted[np.argsort(-scores[u, open_])[:10]].sum() / wanted.sum())
        nudged = (scores[u, open_] + nudge * wanted for nudge in (-1e-5, 1e-5))  # twins may tie
        gains.append([ndcg_score([wanted], [row], k=10) for row in nudged])
    assert found["recall@10_all"] == approx(np.mean(recalls))
    least, most = np.mean(gains, axis=0)
    assert least - 1e-9 < found["ndcg@10_all"] < most + 1e-9 < least + 0.005
    assert sum(band["edges"] for band in found["by_degree"]) == count


def test_baselines_equal_networkx(graphs, runs):
    graph, found = graphs["bare"], biggae.evaluate(runs["bare"])["baselines"]
    pairs = np.hstack([graph.pairs("test"), graph.pairs("test_negatives")]).T.tolist()
    truth, train = np.arange(len(pairs)) < len(pairs) // 2, network(graph, "train")
    for name, index in (
        ("adamic_adar", nx.adamic_adar_index),
        ("preferential_attachment", nx.preferential_attachment),
    ):
        expected = roc_auc_score(truth, [score for _, _, score in index(train, pairs)])
        assert found[name]["auc"] == approx(expected, abs=1e-4)
    scorer, (queries, others) = AdamicAdar(graph.adjacency("train")), np.split(np.arange(200), [20])
    expected = scorer.pairs(queries.repeat(180), np.tile(others, 20))
    assert scorer.matrix(queries, others).ravel().numpy() == approx(expected, abs=1e-5)


def test_a_gain_is_judged_query_by_query(runs):
    found, key = biggae.evaluate(runs["dense"], k=10), "ndcg@10_all"
    for name, gain in found["gains"].items():
        assert gain[key] == approx(found["test"][key] - found["baselines"][name][key])
    paired, alone = (np.ptp(of["ci95"][key]) for of in (found["gains"]["untrained"], found["test"]))
    assert paired < alone


def test_the_interval_of_a_difference_covers_the_truth_19_times_in_20():
    rng = np.random.default_rng(0)
    hardness, noise = rng.random((1000, 500)), rng.normal(0.02, 0.3, (1000, 500))
    found = map(estimates.difference, hardness + noise, hardness)
    assert np.mean([low < 0.02 < high for _, low, high in found]) == approx(0.95, abs=0.025)


def test_every_figure_is_printed_with_its_negatives_and_an_interval(graphs, runs):
    printed = cli("evaluate", runs["dense"]).stdout
    assert f"against {graphs['dense'].summary['test_negatives']} uniform non-edges" in printed
    for words in ("fixed uniform nodes", "two hops away", "NDCG@50", "±", "untrained", "k-means"):
        assert words in printed


def test_anyones_vectors_are_judged_on_the_same_pairs(runs, tmp_path):
    biggae.embed(runs["dense"], tmp_path / "z.parquet", edges="train")
    ids, z = read_embeddings(tmp_path / "z.parquet")
    shuffled = {"id": list(map(str, ids[::-1])), "vector": list(z[::-1])}
    assert biggae.evaluate(runs["dense"], embeddings=shuffled) == biggae.evaluate(runs["dense"])


def test_equal_vectors_tie_and_are_said_to_lose(runs):
    found = biggae.evaluate(runs["bare"], embeddings=np.ones((200, 3)))
    assert found["test"]["auc"] == 0.5 and found["test"]["mrr"] < 0.02
    assert "loses to the Adamic-Adar baseline in AUC" in render(found)


def test_vectors_that_saw_the_test_edges_get_a_warning(runs, tmp_path):
    biggae.embed(runs["bare"], tmp_path / "z.parquet")
    assert (
        "flatters" in cli("evaluate", runs["bare"], "--embeddings", tmp_path / "z.parquet").stderr
    )


@pytest.mark.parametrize("per_edge", [False, True])
def test_given_negatives_follow_the_open_graph_benchmark(tmp_path, monkeypatch, per_edge):
    monkeypatch.setitem(sys.modules, "outdated", None)  # else ogb looks online for an update
    evaluator = pytest.importorskip("ogb.linkproppred").Evaluator
    rng = np.random.default_rng(0)
    z = rng.integers(3, size=(200, 2)).astype(np.float32)  # so that ties abound
    edges = np.stack([rng.integers(100, size=60), rng.integers(100, 200, size=60)])
    queries = edges[0].repeat(30) if per_edge else rng.integers(200, size=100)
    negatives = np.stack([queries, rng.integers(200, size=len(queries))])
    given = {
        "test_edges": edges,
        "test_negatives": negatives,
        "nodes": pa.table({"id": range(200)}),
    }
    prepared(tmp_path / "g", communities()[0], **given)
    biggae.train(tmp_path / "g", tmp_path / "run", dim=4, steps=0)
    found = biggae.evaluate(tmp_path / "run", embeddings=z, k="3,10,50")["test"]

    positive, negative = (torch.tensor((z[u] * z[v]).sum(1)) for u, v in (edges, negatives))
    each = negative.view(60, 30) if per_edge else negative.expand(60, -1)
    ranked = evaluator("ogbl-citation2").eval({"y_pred_pos": positive, "y_pred_neg": each})
    assert found["mrr_given"] == approx(ranked["mrr_list"].mean().item())
    if per_edge:
        assert 0 < found["hits@10_given"] == approx(ranked["hits@10_list"].mean().item())
    else:
        pooled = evaluator("ogbl-collab").eval({"y_pred_pos": positive, "y_pred_neg": negative})
        assert 0 < found["hits@50_given"] == approx(pooled["hits@50"])


def test_item_neighbours_coverage_and_popularity_equal_dense_maths(graphs, runs):
    graph = graphs["two-sided"]
    train, (users, items) = (
        graph.adjacency("train"),
        (np.arange(s.start, s.stop) for s in graph.sides),
    )
    a = train.rows(users).toarray()[:, items]
    products = a.T / a.sum(axis=1).clip(min=1) ** 0.5 @ a
    lengths = products.diagonal().clip(min=1e-9) ** 0.5
    cosines = products / np.outer(lengths, lengths) * (1 - np.eye(len(items)))
    few = np.count_nonzero(cosines, axis=0) <= 32  # for these, no tie decides who is kept
    scorer, expected = ItemNeighbours(train, graph.sides[1]), (a @ cosines)[:, few]
    assert few.sum() > 50 and scorer.matrix(users, items[few]).numpy() == approx(expected, abs=1e-5)
    assert scorer.pairs(users.repeat(few.sum()), np.tile(items[few], len(users))) == approx(
        expected.ravel(), abs=1e-5
    )

    found = biggae.evaluate(runs["two-sided"], k=1)
    popular, degrees = found["baselines"]["preferential_attachment"], np.sort(a.sum(axis=0))
    assert degrees[-4] <= popular["popularity@1"] <= degrees[-1]
    assert popular["coverage@1"] <= 4 / len(items) < found["test"]["coverage@1"] / 3


def test_an_auc_below_chance_gets_a_warning(runs, tmp_path):
    biggae.embed(runs["two-sided"], path := tmp_path / "z.parquet", edges="train")
    table = pq.read_table(path).to_pandas()
    table["embedding"] *= np.where(table.side == "src", -1, 1)
    assert "below chance" in render(biggae.evaluate(runs["two-sided"], embeddings=table))
    assert "below chance" not in render(biggae.evaluate(runs["bare"]))


def test_the_lower_id_does_not_always_ask(graphs):
    queries, targets = HeldOut.of(graphs["bare"], "test").warm.edges[:2]
    assert np.mean(queries < targets) == approx(0.5, abs=0.05)


def test_an_edge_counts_in_the_band_of_its_lower_degree(graphs, runs):
    train, held = network(graphs["bare"], "train"), HeldOut.of(graphs["bare"], "test")
    lower = [min(train.degree[u], train.degree[v]) for u, v in held.warm.edges[:2].T]
    expected = np.histogram(lower, [1, 2, 4, 8, 16, 64, np.inf])[0]
    found = biggae.evaluate(runs["bare"])["test"]["by_degree"]
    assert [band["edges"] for band in found] == expected[expected > 0].tolist()
