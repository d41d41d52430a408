"""Nothing that is held out may reach the model, and no figure may flatter it."""

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

import biggae
from biggae.metrics import top
from biggae.metrics.heldout import HeldOut
from tests.helpers import cli, communities, id_pairs, prepared, read_embeddings


@pytest.mark.parametrize("table", [None, "of the linked ids", "of more ids"])
@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize("ids", [2000, 30_000])
def test_a_random_graph_scores_a_half(tmp_path, ids, bipartite, table, monkeypatch):
    for name, value in {"ALL_CANDIDATES_TO": 5000, "HUBS": 200, "UNIFORM": 1000}.items():
        monkeypatch.setattr(top, name, value)  # so that the larger is validated as a large graph
    rng = np.random.default_rng(7)  # the split's own seed would draw its negatives like the edges
    edges, flags = rng.integers(ids, size=(2, 30_000)), {"val": 0.1, "test": 0.2}
    if table:
        linked = np.unique(edges[1] if bipartite else edges)
        listed = np.arange(2 * ids) if table == "of more ids" else linked
        features = list(rng.standard_normal((len(listed), 4)))
        flags["dst_nodes" if bipartite else "nodes"] = {"id": listed, "features": features}
    found = biggae.fit(edges, tmp_path / "z", bipartite=bipartite, dim=8, steps=4, **flags)
    for figures in (found["validation"], found["val"], found["test"]):
        assert figures["auc"] == approx(0.5, abs=0.04)
    assert found["test"]["auc"] == approx(0.5, abs=0.03) == found["test"]["ap"]
    assert found["test"]["edges"] + found["test"]["cold"]["edges"] == found["test_edges"]
    if ids > 2000:
        assert found["test"]["cold"]["auc"] == approx(0.5, abs=0.03)
        assert found["validation"]["ndcg"] < 0.01


def test_drawn_negatives_are_warm_distinct_non_edges(tmp_path):
    graph = prepared(tmp_path / "g", communities()[0], nodes={"id": list(range(900))})
    val, test = (HeldOut.of(graph, split) for split in ("val", "test"))
    negatives = np.hstack([val.warm.negatives, test.warm.negatives])[:2]
    pairs = set(map(frozenset, negatives.T.tolist()))
    assert len(pairs) == len(val.warm.edges.T) + len(test.warm.edges.T) and set(
        map(len, pairs)
    ) == {2}
    assert negatives.max() < 200 > test.candidates.max()
    assert not pairs & id_pairs(graph)


def test_a_split_with_only_cold_edges_is_reported_as_that(tmp_path):
    matching = np.arange(400).reshape(2, -1)
    found = biggae.fit(matching, tmp_path / "z", dim=4, steps=1)
    assert (found["test"]["auc"], found["test"]["cold"]["edges"]) == (None, 20)
    assert "20 more test edges" in cli("evaluate", tmp_path / "z.run").stdout
    assert biggae.report(tmp_path / "z.run", tmp_path / "report.html")


def test_rows_from_the_held_out_period_add_no_training_weight(tmp_path):
    rows = [(n, n + 1, 1.0, n) for n in range(20)] + [(0, 1, 2.0, 5), (1, 0, 50.0, 19)]
    edges = pa.table(list(zip(*rows, strict=True)), ["src", "dst", "w", "at"])
    flags = {"weight": "w", "time": "at", "val": 0.1, "test": 0.1}
    graph = prepared(tmp_path / "g", edges, **flags)
    assert graph.table("train")["weight"].to_pylist() == [3] + [1] * 15
    assert graph.hash == prepared(tmp_path / "past", edges[:-1], **flags).hash
    served = graph.adjacency("all").weights
    assert served[0] / served[-1] == approx(53)


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    folder, edges = tmp_path_factory.mktemp("updated"), communities(rows=2000)[0]
    old = prepared(folder / "old", edges[:1200])
    new = prepared(folder / "new", edges, split_seed=1)
    biggae.train(old.path, folder / "first", preset="paper", steps=60)
    biggae.train(new.path, folder / "second", init_from=folder / "first", steps=1)
    return biggae.evaluate(folder / "second")


def test_inherited_edges_take_their_negatives_with_them(updated):
    assert updated["test_edges_left_out"] > 20
    assert updated["test"]["negatives"]["auc"].startswith(f"{updated['test']['edges']} uniform")


def test_carried_weights_are_not_called_untrained(updated):
    untrained, carried = (updated["baselines"][name]["auc"] for name in ("untrained", "carried"))
    assert untrained + 0.02 < carried == approx(updated["test"]["auc"], abs=0.02)


@pytest.mark.parametrize("form", ["z.csv", "parts/part-0.parquet", "copied.csv"])
@pytest.mark.parametrize("edges", ["all", "train"])
def test_every_form_of_embeddings_gets_the_leak_warning(runs, tmp_path, form, edges):
    path = tmp_path / form
    biggae.embed(runs["bare"], path, edges=edges)
    if form == "copied.csv":  # with nothing to say which edges it saw
        path = path.rename(tmp_path / "elsewhere.csv")
    given = path.parent if "/" in form else path
    found = cli("evaluate", runs["bare"], "--embeddings", given)
    assert found.status == 0
    assert ("flatters" in found.stderr) == (edges == "all" or form == "copied.csv")


def test_a_difference_inside_the_noise_is_no_loss(runs, tmp_path):
    biggae.embed(runs["bare"], tmp_path / "z.parquet", edges="train")
    z = read_embeddings(tmp_path / "z.parquet")[1]
    jittered = z + 0.05 * np.random.default_rng(0).standard_normal(z.shape)
    found = biggae.evaluate(runs["bare"], embeddings=jittered)
    model, untrained = found["test"], found["baselines"]["untrained"]
    assert any(untrained[key] > model[key] for key in model["ci95"])
    assert "untrained" not in found["loses_to"]
