"""--preset nodes."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.decomposition import PCA
from torch.nn.functional import normalize
from torch.testing import assert_close

import biggae
from biggae.runs.folder import Run
from tests.helpers import (
    a_hat,
    assert_learned,
    communities,
    embedded_bytes,
    feature_matrix,
    prepared,
    real,
    refusal,
    trainer_for,
)

NODES = {"preset": "nodes", "dim": 17}


def test_its_embeddings_equal_dense_maths(graphs, tmp_path):
    biggae.train((graph := graphs["sparse"]).path, tmp_path, steps=5, patience=0, **NODES)
    run, a, x = Run.open(tmp_path), a_hat(graph), torch.tensor(feature_matrix(graph))
    stored, hops, power = run.weights(), run.preset.hops, torch.linalg.matrix_power
    w = (stored["features.start"] + stored["features.weight"]) * stored["features.rarity"]
    mapped, table = normalize(x @ w), a @ stored["table"] + 0.2 * stored["table"]
    parts = (
        0.1**0.5 * normalize(mapped[:, :4]),
        0.87**0.5 * normalize(sum(power(a, k) for k in range(hops + 1)) @ mapped),
        0.13**0.5 * normalize(power(a + torch.eye(200), hops - 1) @ table),
    )
    found = biggae.load(tmp_path, edges="train").z[:, :-1] * run.preset.temperature**0.5
    assert hops > len(run.preset.fanouts)
    assert_close(found, torch.cat(parts, dim=1), atol=1e-4, rtol=1e-3)


def test_its_start_is_the_features_principal_axes(graphs):
    x = feature_matrix(graphs["dense"])
    axes = PCA(3).fit(normalize(torch.tensor(x - x.mean(axis=0)))).components_
    start = trainer_for(graphs["dense"], **NODES).weights()["features.start"][:, :3]
    assert (abs(normalize(start.T).numpy() @ axes.T).diagonal() > 0.97).all()


@pytest.mark.parametrize(("kind", "model"), [("dense", "vgae"), ("bare", "gae")])
def test_it_learns(learnable, tmp_path, kind, model):
    biggae.train(learnable[kind].path, tmp_path, model=model, **NODES)
    assert_learned(tmp_path)


def test_few_edges_move_the_map_less_than_they_could(graphs):
    def moved(**changes):
        trainer = trainer_for(graphs["sparse"], changes, lr=0.03, **NODES)
        for _ in zip(range(40), trainer.steps(0), strict=False):
            pass
        return trainer.weights()["features.weight"].norm()

    assert 0 < moved() < moved(weight_decay=0) / 2


def test_labels_change_nothing(tmp_path):
    edges, nodes = communities()
    tables = {"with": nodes, "without": nodes.drop_columns("label")}
    for name, table in tables.items():
        graph = prepared(tmp_path / f"graph-{name}", edges, nodes=table)
        biggae.train(graph.path, tmp_path / name, steps=12, **NODES)
    assert embedded_bytes(tmp_path / "with") == embedded_bytes(tmp_path / "without")


def test_on_random_edges_it_predicts_no_link(tmp_path):
    rng, nodes = np.random.default_rng(0), communities(nodes=800)[1]
    edges = rng.integers(800, size=(2, 8000))
    found = biggae.fit(edges, tmp_path / "z", nodes=nodes, steps=25, patience=0, **NODES)
    assert abs(found["test"]["auc"] - 0.5) < 0.04


@pytest.mark.parametrize("kind", ["two-sided", "directed", "symmetric"])
def test_every_kind_of_graph_is_embedded_and_answered_for(graphs, typed_graphs, tmp_path, kind):
    graph, run = (typed_graphs | graphs)[kind], tmp_path / "run"
    biggae.train(graph.path, run, steps=4, **NODES)
    written, model = biggae.embed(run, tmp_path / "z.npy"), biggae.load(run)
    assert np.load(tmp_path / "z.npy").shape == (written["rows"], 17)
    ask = {"top": 3, "explain": True, "relation": "treats" if graph.schema.relations else None}
    known = model.recommend([4], **ask).to_pydict()
    again = [(4, known["because"][0][0])]
    if not graph.schema.has_etypes:  # where that edge need not be a new one
        assert model.recommend(history=again, **ask)["dst"].to_pylist() == known["dst"]
    assert len(model.recommend(history=[(999, 4)], **ask)) == len(known["dst"]) == 3


@pytest.mark.parametrize(
    "x", [np.ones((200, 1)), sparse.csr_array((200, 300)), sparse.eye_array(200).tocsr()]
)
def test_features_that_say_nothing_do_no_harm(tmp_path, x):
    biggae.fit(communities()[0], tmp_path / "z.npy", nodes=x, steps=3, **NODES)
    assert np.isfinite(np.load(tmp_path / "z.npy")).all()
    scores = biggae.load(tmp_path / "z.npy.run").outliers()["score"].to_numpy()
    assert np.isfinite(scores).all()


@pytest.mark.parametrize("flag", ["--hidden=8", "--encoder=tests.encoders:Convolution"])
def test_it_takes_no_other_encoder(graphs, tmp_path, flag):
    said = refusal("train", graphs["bare"].path, "-o", tmp_path, "--preset=nodes", flag)
    assert flag.partition("=")[0] in said


def test_on_cora_without_features_training_makes_the_vectors_better(tmp_path):
    edges, nodes = real("cora/edges.parquet"), real("cora/nodes.parquet")
    flags = {"preset": "nodes", "no_features": True, "test": 0}
    found = biggae.fit(edges, tmp_path / "z", nodes=nodes, **flags)["labels"]
    untrained, raw = found["baselines"]["untrained"], found["baselines"]["features"]
    assert found["kmeans_nmi"] > untrained["kmeans_nmi"] + 0.05
    assert found["probe_accuracy"] > raw["probe_accuracy"] + 0.03
