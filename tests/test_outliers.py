"""`outliers`, on planted ones and against dense maths."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from scipy.stats import rankdata
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

import biggae
from biggae.scoring import outliers
from tests.helpers import communities, feature_matrix, prepared, refusal

SPAMMERS, IMPOSTORS = [301, 322, 343], [304, 325, 346]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Spammers link to anyone, and impostors have the features of another group."""
    rng, (edges, nodes) = np.random.default_rng(0), communities(nodes=400, rows=4000)
    spam = np.repeat(SPAMMERS, 25), rng.integers(400, size=75)
    groups = np.arange(400) % 8
    groups[IMPOSTORS] = (groups[IMPOSTORS] + 3) % 8
    x = 4 * np.eye(8)[groups] + rng.standard_normal((400, 8)) / 2
    edges = np.hstack([[edges["src"], edges["dst"]], spam])
    nodes = nodes.set_column(1, "features", pa.array(list(x)))
    return prepared(tmp_path_factory.mktemp("planted") / "graph", edges, nodes=nodes)


@pytest.mark.parametrize("preset", ["default", "nodes", "paper"])
def test_planted_ones_lead_and_the_shares_tell_why(planted, tmp_path, preset):
    biggae.train(planted.path, tmp_path, preset=preset, dim=16, steps=40)
    found = biggae.load(tmp_path).outliers().to_pandas().set_index("id")
    assert found["rank"][SPAMMERS + IMPOSTORS].max() <= 20
    assert (found["link_share"][SPAMMERS] > found["link_share"][IMPOSTORS].max()).all()
    assert (found["feature_share"][IMPOSTORS] > 0.5).all()


@pytest.mark.parametrize("value", [60, 1e4, 3e38])
def test_a_far_out_value_leads_and_hides_no_other(planted, value):
    x, edges = np.array(feature_matrix(planted)), planted.adjacency("all")
    z, x[77, 0] = torch.tensor(x), value
    found = outliers.surprisals(z, edges, planted.schema, x)
    assert found[:, 1].argmax() == 77 and 77 in np.argsort(-found.sum(axis=1))[:4]
    assert set(IMPOSTORS) < set(np.argsort(-found[:, 1])[:8])


def surprisal(errors):
    return -np.log(rankdata(-errors, "max") / len(errors))


@pytest.mark.parametrize("kind", ["weighted", "sparse", "two-sided"])
def test_the_score_equals_dense_maths(graphs, kind, monkeypatch):
    monkeypatch.setattr(outliers, "CHUNK_ROWS", 70)
    monkeypatch.setattr(outliers, "_excess", np.ones_like)  # which the test of far values is for
    monkeypatch.setattr(outliers, "NUMBERS_AT_ONCE", 300)
    graph, edges = graphs[kind], graphs[kind].adjacency("all")
    z = torch.randn(graph.num_nodes, 5, generator=torch.Generator().manual_seed(0)).cumsum(1)
    found = outliers.surprisals(z, edges, graph.schema, graph.features(graph.transform))

    a = np.zeros((len(z), len(z)))
    a[edges.neighbours(np.arange(len(z)))] = 1 if edges.weights is None else edges.weights
    u = np.vstack([normalize(z[t.nodes] - z[t.nodes].mean(0)) for t in graph.node_types])
    for nodes in (ntype.nodes for ntype in graph.node_types):
        m, x = normalize(a[nodes], "l1") @ u, feature_matrix(graph)[nodes].astype(float)
        links = (1 - (m * u[nodes]).sum(1)) * np.log1p((a[nodes] > 0).sum(1))
        assert found[nodes, 0] == approx(surprisal(links), abs=0.03)
        m, x = m - m.mean(0), x - x.mean(0)
        ridge = 0.1 * (m * m).sum() / 5
        distances = ((x - Ridge(ridge).fit(m, x).predict(m)) ** 2).sum(1)
        t = m @ np.linalg.cholesky(np.linalg.inv(m.T @ m + ridge * np.eye(5)))
        angles = 1 - (normalize(x @ x.T @ t) * normalize(t)).sum(1)
        angles[~a[nodes].any(1)] = angles.min()
        expected = surprisal(np.maximum(surprisal(distances), surprisal(angles)))
        assert np.exp(-found[nodes, 1]) == approx(np.exp(-expected), abs=0.011)  # two places


@pytest.mark.parametrize("name", ["dense", "bare", "two-sided pair"])
def test_the_command_a_loaded_run_and_an_export_agree(runs, tmp_path, name):
    expected = biggae.load(runs[name]).outliers()
    biggae.export(runs[name], tmp_path / "model")
    for given in (runs[name], tmp_path / "model"):
        assert biggae.outliers(given, tmp_path / "out")["nodes"] == len(expected)
        assert pq.read_table(tmp_path / "out").equals(expected)
    assert expected.column_names[:5] == ["id", "score", "rank", "link_share", "feature_share"]
    found = expected.to_pandas()
    assert found["score"].is_monotonic_decreasing and (found["rank"] == found.index + 1).all()
    assert found["feature_share"].any() == (name != "bare")


def test_filters_come_before_the_cut_and_change_no_score(runs, tmp_path):
    model = biggae.load(runs["two-sided"])  # whose dst side has the labels
    whole = model.outliers().to_pandas()
    wanted = whole[(whole["side"] == "dst") & (whole["id"] % 8 == 3)][:4]
    found = model.outliers(where="label=3", top=4).to_pandas()
    assert found[["id", "score"]].to_numpy().tolist() == wanted[["id", "score"]].to_numpy().tolist()
    assert found["rank"].tolist() == [1, 2, 3, 4]
    command = "outliers", runs["two-sided"], "-o", tmp_path / "out"
    assert "'99'" in refusal(*command, "--where=label=99")
    assert "'label'" in refusal(*command, "--where=label=3", "--side=src")


def test_each_side_gives_the_values_that_it_has(tmp_path):
    src, dst = ({"id": range(200), "land": ["NO", other] * 100} for other in ("SE", "DK"))
    flags = {"bipartite": True, "src_nodes": src, "dst_nodes": dst, "dim": 8, "steps": 1}
    biggae.fit(communities()[0], tmp_path / "z", **flags)
    found = biggae.load(tmp_path / "z.run").outliers(where={"land": ["NO", "SE"]})
    assert found["side"].to_pandas().value_counts().to_dict() == {"src": 200, "dst": 100}
