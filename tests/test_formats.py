"""What a released version stored must open for ever. Add to `fixtures/`; never change it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pytest import approx

import biggae
from biggae.graph.folder import Graph
from biggae.metrics.heldout import HeldOut
from biggae.runs.folder import Run
from tests.helpers import auc_of, cli, id_pairs, needs_dgl, prepared, read_embeddings, refusal

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=sorted(str(p.relative_to(FIXTURES)) for p in FIXTURES.glob("format-*/*")))
def stored(request, tmp_path):
    """A folder with edges.csv, and the graph, run and embeddings.parquet made from it."""
    return shutil.copytree(FIXTURES / request.param, tmp_path / "stored")


def test_a_stored_run_gives_its_stored_embeddings(stored):
    biggae.embed(stored / "run", stored / "again.parquet")
    before, now = (pq.read_table(stored / f"{name}.parquet") for name in ("embeddings", "again"))
    assert now.drop_columns("embedding").equals(before.drop_columns("embedding"))
    np.testing.assert_allclose(
        read_embeddings(stored / "again.parquet")[1],
        read_embeddings(stored / "embeddings.parquet")[1],
        atol=1e-5,
    )


def test_a_stored_run_is_evaluated_and_trained_further(stored):
    expected = json.loads((stored / "expected.json").read_text())
    graph = Graph.open(stored / "graph")
    biggae.embed(stored / "run", stored / "z.parquet", edges="train")
    z = read_embeddings(stored / "z.parquet")[1]
    if not (stored / "run/inherited.parquet").exists():
        assert auc_of(z, *map(graph.pairs, ("test", "test_negatives"))) == approx(expected["auc"])
    held = HeldOut.of(graph, "test", Run.open(stored / "run").inherited)
    found = biggae.evaluate(stored / "run")["test"]["auc"]
    assert found == approx(auc_of(z, held.warm.edges[:2], held.warm.negatives[:2]))
    assert (
        biggae.train(stored / "graph", stored / "run", steps=14, **expected["train"])["steps"] == 14
    )
    assert biggae.train(stored / "graph", stored / "next", init_from=stored / "run", steps=1)


def test_the_same_file_is_split_as_it_was(stored):
    before = Graph.open(stored / "graph")
    now = prepared(stored / "again", stored / "edges.csv", bipartite=before.bipartite)
    for split in ("train", "val", "test"):
        assert id_pairs(now, split) == id_pairs(before, split)


@pytest.mark.parametrize("kind", ["graph", "run"])
def test_a_folder_from_a_newer_version_is_refused(stored, kind):
    path = stored / kind / f"{kind}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    assert "newer biggae" in refusal("evaluate", stored / "run")
    assert "newer biggae" in refusal("train", stored / "graph", "-o", stored / "run", "--overwrite")


@pytest.mark.parametrize("folder", ["run", "model"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_pair_decoder_gives_its_stored_answers(tmp_path, folder, version):
    stored = shutil.copytree(FIXTURES / f"model-{version}", tmp_path / "stored")
    model, expected = biggae.load(stored / folder), pq.read_table(stored / "links.parquet")
    found, columns = model.recommend(top=3, explain=True, where="kind=a"), ["src", "dst", "rank"]
    assert found.select(columns).to_pydict() == expected.select(columns).to_pydict()
    assert found["score"].to_numpy() == approx(expected["score"].to_numpy(), abs=1e-3)
    assert len(model.recommend(history=[(3, 40), (-1, 40)], top=3)) == 6


@needs_dgl
def test_a_stored_run_still_knows_its_encoder(tmp_path):
    from tests.encoders import Attention

    stored = shutil.copytree(FIXTURES / "encoder-3", tmp_path / "stored")
    biggae.embed(stored / "run", stored / "again.parquet", encoder=Attention)
    before, now = (
        read_embeddings(stored / f"{name}.parquet")[1] for name in ("embeddings", "again")
    )
    assert now == approx(before, abs=1e-5)
    assert biggae.train(stored / "run/graph", stored / "run", encoder=Attention, dim=4, steps=3)


@pytest.mark.parametrize("folder", ["run", "model"])
def test_stored_relations_and_a_sharded_table_give_their_stored_answers(tmp_path, folder):
    stored = shutil.copytree(FIXTURES / "relations-2", tmp_path / "stored")
    assert len(list(stored.glob("run/checkpoints/weights-00000020.rows-*"))) == 2
    found = biggae.load(stored / folder).recommend(top=2, relation="treats")
    expected = pq.read_table(stored / "links.parquet")
    assert found["dst"].equals(expected["dst"])
    assert found["score"].to_numpy() == approx(expected["score"].to_numpy(), abs=1e-3)
    flags = {"dim": 6, "steps": 22, "half_table": True}
    assert biggae.train(stored / "graph", stored / "run", **flags)["steps"] == 22


@pytest.fixture(
    params=sorted(
        str(p.relative_to(FIXTURES)) for p in FIXTURES.glob("*/*") if (p / "model").is_dir()
    )
)
def answered(request, tmp_path):
    """A graph, a run and a model, and in expected.json what they answered when written."""
    folder = shutil.copytree(FIXTURES / request.param, tmp_path / "stored")
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("stored_as", ["run", "model"])
def test_each_kind_of_run_answers_as_it_did(answered, stored_as):
    folder, expected = answered
    model, ask = biggae.load(folder / stored_as), expected["ask"]
    answers = {
        "embeddings": model.embeddings(**ask),
        "links": model.recommend(top=2, explain=True, **ask),
        "scores": model.score([(2, 5), (5, 2), (4, 9)], **ask),
        "similar": model.similar([2, 4], top=2, **ask),
    }
    for name, table in answers.items():
        assert table.column_names[: len(expected[name])] == list(expected[name])
        for column, found in table.select(list(expected[name])).to_pydict().items():
            if column in ("embedding", "score", "probability"):
                np.testing.assert_allclose(found, expected[name][column], atol=1e-3)
            elif column != "because" or "path" in expected[name]:  # which once followed no path
                assert found == expected[name][column], (name, column)


def test_each_kind_of_run_is_evaluated_as_it_was_and_trained_further(answered, monkeypatch):
    monkeypatch.setattr("biggae.rerank.folds.WANTED_EDGES", 1)
    folder, expected = answered
    found = biggae.evaluate(folder / "run")["test"]
    assert {name: found[name] for name in expected["test"]} == approx(expected["test"], abs=1e-3)
    flags = expected["train"] | {"steps": 25}
    assert biggae.train(folder / "graph", folder / "run", **flags)["steps"] == 25
    assert biggae.train(folder / "graph", folder / "next", init_from=folder / "run", steps=1)


def test_an_older_directed_run_compares_later_steps_by_todays_quality(tmp_path):
    folder = shutil.copytree(FIXTURES / "release-2e8ff5a/directed", tmp_path / "stored")
    before = Run.open(folder / "run").progress
    biggae.train(folder / "graph", folder / "run", dim=6, steps=21)  # which is not validated
    after = Run.open(folder / "run").progress
    assert after.kept_step == before.kept_step and after.kept["auc"] == before.kept["auc"]
    assert after.bar == after.kept["quality"] != before.kept["quality"]


def test_stored_outliers_stay_and_an_older_model_has_those_of_its_links():
    stored = FIXTURES / "run-7/nodes"
    expected = json.loads((stored / "expected.json").read_text())["outliers"]
    assert biggae.load(stored / "model").outliers(top=5).to_pydict() == expected
    older = biggae.load(FIXTURES / "run-6/dealt-shards/model").outliers()
    assert set(older["link_share"].to_pylist()) == {1} and older["score"][0].as_py() > 3


def test_a_model_from_a_newer_version_stays(runs, tmp_path):
    folder = shutil.copytree(FIXTURES / "model-2/model", tmp_path / "model")
    path = folder / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    assert "newer biggae" in refusal("export", runs["bare"], "-o", folder, "--overwrite")


def test_a_graph_from_before_the_readers_were_mended_is_reused_with_a_warning(tmp_path):
    stored = shutil.copytree(FIXTURES / "format-1/paper-table", tmp_path / "stored")
    said = cli("prepare", stored / "edges.csv", "-o", stored / "graph").stderr
    assert "reusing it" in said and "--overwrite reads them again" in said
