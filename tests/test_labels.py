"""The probe and k-means, against labels."""

import numpy as np
import pyarrow as pa
import pytest
from pytest import approx
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

import biggae
from biggae.evaluation.text import render
from biggae.metrics.labels import NodeLabels, Probe
from tests.helpers import cli, communities, feature_matrix, prepared

SEVERAL = [[n % 8, *[8 + n % 3] * (n % 5 < 2)] if n % 50 else [] for n in range(200)]


def test_it_knows_signal_from_noise(runs):
    exact = biggae.evaluate(runs["dense"], embeddings=np.eye(8)[np.arange(200) % 8])["labels"]
    assert (exact["probe_accuracy"], exact["kmeans_nmi"]) == (1, approx(1))
    noise = np.random.default_rng(0).standard_normal((200, 8))
    assert biggae.evaluate(runs["dense"], embeddings=noise)["labels"]["probe_accuracy"] < 0.3
    noise = np.random.default_rng(0).standard_normal((200, 400))  # wide enough to memorise
    found = biggae.evaluate(runs["dense"], embeddings=noise)
    assert found["labels"]["probe_accuracy"] < 0.25
    assert "loses to the raw features" in render(found)


def test_the_baselines_are_the_raw_features_and_step_0(graphs, tmp_path):
    graph = graphs["dense"]
    for steps in (0, 9):
        biggae.train(graph.path, tmp_path / str(steps), preset="paper", steps=steps)
    found, start = (biggae.evaluate(tmp_path / steps)["labels"] for steps in "90")
    raw = biggae.evaluate(tmp_path / "0", embeddings=feature_matrix(graph))["labels"]
    for key in ("probe_accuracy", "kmeans_nmi"):
        assert found["baselines"]["untrained"][key] == start[key] != found[key]
        assert found["baselines"]["features"][key] == raw[key]
    assert "raw features" in cli("evaluate", tmp_path / "9").stdout


def test_sparse_features_fare_as_dense_ones(graphs):
    rng, probe = np.random.default_rng(0), Probe.of(graphs["dense"])
    x = rng.random((200, 160)) < 0.05 + 0.15 * (np.arange(160) % 8 == np.arange(200)[:, None] % 8)
    found, expected = probe.judge(sparse.csr_array(x * 1.0)), probe.judge(normalize(x * 1.0))
    assert found["probe_accuracy"] == approx(expected["probe_accuracy"], abs=0.021)
    assert found["probe_accuracy"] > 0.4


@pytest.mark.parametrize(
    ("column", "spelt"),
    [
        ("labels", list),
        ("label", str),
        ("labels", lambda some: "|".join(map(str, some))),
        ("label", lambda some: [int(label in some) for label in range(11)]),
    ],
)
def test_several_labels_are_read_however_they_are_spelt(tmp_path, column, spelt):
    nodes = pa.table({"id": range(200), column: list(map(spelt, SEVERAL))})
    graph = prepared(tmp_path / "graph", communities()[0], nodes=nodes)
    nodes, classes, names = NodeLabels.of(graph)
    found = [(node, int(names[number])) for node, number in zip(nodes, classes, strict=True)]
    assert found == [(node, label) for node, some in enumerate(SEVERAL) for label in some]
    assert graph.transform is None


def test_commas_and_brackets_may_be_part_of_a_name(tmp_path):
    names = ["Arts, Music", "[deleted]", "[0, 10]", "Law"]
    graph = prepared(
        tmp_path / "g", communities()[0], nodes={"id": range(200), "label": names * 50}
    )
    assert NodeLabels.of(graph).names == names


def test_a_flag_still_makes_features_of_a_column_called_labels(tmp_path):
    nodes = pa.table({"id": range(200), "labels": [list(map(str, some)) for some in SEVERAL]})
    graph = prepared(tmp_path / "graph", communities()[0], nodes=nodes, tags="labels")
    assert feature_matrix(graph).shape == (200, 11) and Probe.of(graph) is None


def test_several_labels_give_scikit_learns_micro_f1(tmp_path):
    edges, nodes = communities()
    nodes = nodes.set_column(2, "label", pa.array(SEVERAL))
    probe = Probe.of(graph := prepared(tmp_path / "graph", edges, nodes=nodes))
    x, y, half = feature_matrix(graph)[probe.nodes], probe.y, len(probe.y) // 2
    assert y.sum(axis=1).tolist() == [len(SEVERAL[node]) for node in probe.nodes]
    x = 3 * (x - x.mean(axis=0)) / np.linalg.norm(x - x.mean(axis=0), axis=1).mean()
    scores = OneVsRestClassifier(LogisticRegression()).fit(x[:half], y[:half]).predict_proba(x)
    guessed = (-scores).argsort().argsort() < y.sum(axis=1, keepdims=True)
    found = probe.judge(feature_matrix(graph))
    assert found["probe_accuracy"] == approx(f1_score(y[half:], guessed[half:], average="micro"))
    assert probe.describe()["multilabel"] and found["kmeans_nmi"] > 0.4
