import tempfile
from collections import Counter
from datetime import date, timedelta
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import biggae
from biggae.graph.folder import Graph
from biggae.io import spill
from tests.helpers import cli, communities, id_pairs, prepared, refusal

NODE = st.integers(0, 25)


@given(st.lists(st.tuples(NODE, NODE, st.integers(1, 5)), max_size=150), st.sampled_from([7, 999]))
def test_splits_partition_the_distinct_pairs(rows, run_length):
    rows = [*rows, (0, 1, 1), (1, 2, 1), (2, 3, 1)]
    weights = Counter()
    for u, v, weight in rows:
        weights[frozenset((u, v))] += weight
    weights = {pair: weight for pair, weight in weights.items() if len(pair) == 2}
    edges = dict(zip(("src", "dst", "w"), map(list, zip(*rows, strict=True)), strict=True))
    with tempfile.TemporaryDirectory() as folder, patch.object(spill, "RUN_LENGTH", run_length):
        graph = prepared(Path(folder, "g"), edges, weight="w", val=0.2, test=0.2)
        ids = np.array(graph.ids(graph.sides[0]))
        stored = [
            (frozenset(ids[[row["src"], row["dst"]]]), row["weight"])
            for split in ("train", "val", "test")
            for row in graph.table(split).to_pylist()
        ]
        assert len(stored) == len(weights) and dict(stored) == weights
        negatives = id_pairs(graph, "val_negatives", "test_negatives")
        summary, adjacency = graph.summary, graph.adjacency("all")
        assert len(negatives) == summary["val_negatives"] + summary["test_negatives"]
        assert all(len(pair) == 2 and pair not in weights for pair in negatives)
        dropped = summary["self_loops"] + summary["duplicates"] + summary["reciprocal"]
        assert summary["edges"] + dropped == len(rows)
        src, dst = np.indices((len(ids), len(ids))).reshape(2, -1)
        expected = [frozenset(pair) in weights for pair in zip(ids[src], ids[dst], strict=True)]
        assert adjacency.contains(src, dst).tolist() == expected


def test_the_split_follows_the_seed_and_not_the_rows(tmp_path):
    edges = communities()[0].select(["src", "dst"])
    turned = edges.take(np.arange(len(edges))[::-1]).rename_columns(["dst", "src"])
    first = prepared(tmp_path / "a", edges)
    assert prepared(tmp_path / "b", turned).hash == first.hash
    other = prepared(tmp_path / "c", edges, split_seed=1)
    assert len(id_pairs(other, "test") & id_pairs(first, "test")) < 30


def test_test_edges_stay_out_of_training_as_the_graph_grows(tmp_path):
    edges = communities()[0]
    before, after = prepared(tmp_path / "a", edges[:900]), prepared(tmp_path / "b", edges)
    assert not id_pairs(before, "test") & id_pairs(after, "train")


def test_default_shares_are_capped_and_given_ones_are_not(tmp_path):
    star = np.stack([np.zeros(450_000, int), np.arange(1, 450_001)])
    summary = biggae.prepare(star, tmp_path / "a", test=0.5)
    assert (summary["val_edges"], summary["test_edges"]) == (20_000, 225_000)


def test_a_random_graph_cannot_be_predicted(tmp_path):
    rng = np.random.default_rng(1)  # 0 is the split's seed, whose non-edges would echo these edges
    pairs = rng.integers(1000, size=(2, 6000))
    both_ways, noise = np.hstack([pairs, pairs[::-1], pairs]), rng.standard_normal((1000, 8))
    for preset in ("default", "paper"):
        found = biggae.fit(
            both_ways, tmp_path / preset, nodes=noise, test=0.3, preset=preset, dim=16, steps=60
        )
        assert found["test"]["auc"] == pytest.approx(0.5, abs=0.035)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("nodes", [2, 3, 13])
def test_tiny_and_complete_graphs_train(tmp_path, nodes, preset):
    complete = list(combinations(range(nodes), 2))
    found = biggae.fit(complete, tmp_path / "z.parquet", preset=preset, steps=3)
    assert (found["nodes"], found["edges"], found["steps"]) == (nodes, len(complete), 3)


def test_min_weight_drops_rows_and_keeps_their_nodes(tmp_path):
    edges = {"src": [1, 2, 3], "dst": [2, 3, 4], "w": [5, 2, 0.5]}
    graph = prepared(tmp_path / "g", edges, weight="w", min_weight=2)
    assert (graph.num_nodes, graph.summary["edges"], graph.summary["light_rows"]) == (4, 2, 1)


@pytest.mark.parametrize(
    "written", [int, lambda n: date(2024, 1, 1) + timedelta(n), "2024-01-{:02}".format]
)
def test_time_holds_out_the_pairs_that_began_last(tmp_path, written):
    days = [*range(1, 11), 20]  # the last row repeats the oldest pair
    edges = {"src": [*range(10), 0], "dst": [*range(1, 11), 1], "at": list(map(written, days))}
    graph = prepared(tmp_path / "g", edges, time="at", val=0.1, test=0.2)
    assert id_pairs(graph, "test") == {frozenset((8, 9)), frozenset((9, 10))}
    assert id_pairs(graph, "val") == {frozenset((7, 8))}


def test_own_splits_are_stored_as_given_and_overlap_is_counted(tmp_path):
    (tmp_path / "test.csv").write_text("src,dst\n3,2\n0,4\n0,4\n")
    graph = prepared(
        tmp_path / "g",
        [(0, 1), (1, 2), (2, 3), (3, 4)],
        test_edges=tmp_path / "test.csv",
        test_negatives=[(4, 1), (1, 0)],
        val_edges=[(1, 3)],
    )
    assert graph.pairs("test").T.tolist() == [[3, 2], [0, 4], [0, 4]]
    assert graph.pairs("test_negatives").T.tolist() == [[4, 1], [1, 0]]
    assert graph.pairs("train").T.tolist() == [[0, 1], [1, 2], [3, 4]]
    summary = graph.summary
    assert (summary["overlap_with_training"], summary["test_negatives_that_are_edges"]) == (1, 1)


def test_two_sided_negatives_join_the_sides(graphs):
    graph = graphs["two-sided"]
    src, dst = np.hstack([graph.pairs("val_negatives"), graph.pairs("test_negatives")])
    assert src.max() < graph.sides[0].stop <= min(dst.min(), graph.candidates().min())


@pytest.mark.parametrize("bipartite", [False, True])
def test_each_source_gives_its_share_of_its_newest_edges(tmp_path, bipartite):
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(1000, 1060), np.arange(1, 61))  # later users come later
    items = np.concatenate([rng.permutation(200)[:count] for count in range(1, 61)])
    edges = pd.DataFrame(
        {"src": users, "dst": items, "at": users + rng.random(len(users)), "w": 1.0}
    )
    flags = {"time": "at", "weight": "w", "val": 0.1, "test": 0.2, "bipartite": bipartite}
    graph = prepared(tmp_path / "g", edges, split_by="source", **flags)
    train, val, test = (graph.table(split).to_pandas().time for split in ("train", "val", "test"))
    train, val, test = (times.groupby(times.astype(int)) for times in (train, val, test))
    assert len(train) == 60 and graph.summary["test_edges"] == round(0.2 * len(edges))
    assert (test.size() - 0.2 * (test.size().index - 999)).abs().max() <= 1.1
    assert not (train.max() - val.min() > 0).any() and not (val.max() - test.min() > 0).any()
    assert (
        prepared(tmp_path / "shuffled", edges[::-1], split_by="source", **flags).hash == graph.hash
    )


def test_a_split_in_time_that_leaves_users_cold_is_called_out(tmp_path):
    rng = np.random.default_rng(0)
    users, items = np.arange(3000) // 15, (100 * rng.random(3000) ** 3).astype(int)
    flags = {"bipartite": True, "time": "at", "dim": 4, "steps": 1}
    found = biggae.fit({"src": users, "dst": items, "at": users}, tmp_path / "z", **flags)
    assert "--split-by source" in cli("evaluate", tmp_path / "z.run").stdout
    graph = Graph.open(tmp_path / "z.run/graph")
    popular = np.argsort(-np.bincount(graph.pairs("train")[1]), kind="stable")[:10]
    test = graph.table("test").to_pandas()
    expected = test.dst.isin(popular).groupby(test.src).mean().mean()
    cold = found["baselines"]["preferential_attachment"]["cold"]
    assert cold["recall@10_all"] == pytest.approx(expected, abs=0.05) and expected > 0.25


def test_equal_times_and_sources_with_one_edge_get_a_message(tmp_path):
    (path := tmp_path / "edges.csv").write_text(
        "src,dst,at\n" + "".join(f"{n},0,5\n" for n in range(1, 40))
    )
    assert "are equal" in cli("prepare", path, "-o", tmp_path / "a", "--time=at").stderr
    assert "only 0 of the 39" in refusal("prepare", path, "-o", tmp_path / "b", "--split-by=source")
