"""Embeddings as .npy and as .vec, read by the tools that they are for."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import biggae
from tests.helpers import communities, files_cut_at, files_in, read_embeddings, refusal


def keyed(path):
    return pytest.importorskip("gensim.models").KeyedVectors.load_word2vec_format(path)


def fitted(folder, names):
    edges = {end: pa.array(names).take(communities()[0][end]) for end in ("src", "dst")}
    biggae.fit(edges, folder / "z.parquet", dim=6, steps=1)
    return folder / "z.parquet.run"


@pytest.mark.parametrize("name", ["bare", "two-sided"])
def test_numpy_and_gensim_read_the_parquets_numbers(runs, tmp_path, name):
    for suffix in ("parquet", "npy", "vec", "npy", "vec"):  # it may replace its own
        biggae.embed(runs[name], tmp_path / f"z.{suffix}")
    table, (ids, z) = pq.read_table(tmp_path / "z.parquet"), read_embeddings(tmp_path / "z.parquet")
    matrix, vectors = np.load(tmp_path / "z.npy", mmap_mode="r"), keyed(tmp_path / "z.vec")
    assert matrix.dtype == np.float32 and (matrix == z).all() and (vectors.vectors == z).all()
    assert pq.read_table(tmp_path / "z.ids.parquet").equals(table.drop_columns("embedding"))
    sides = [f"{side}:" for side in table["side"]] if name == "two-sided" else [""] * len(ids)
    assert vectors.index_to_key == [f"{side}{id_}" for side, id_ in zip(sides, ids, strict=True)]


def test_awkward_ids_stay_apart_and_a_matrix_is_read_back_under_them(tmp_path):
    names = ["Zoë Smith", 'say "hi"', "a\nb", "no\xa0break", "=1", *map("n{}".format, range(195))]
    run = fitted(tmp_path, names)
    biggae.embed(run, tmp_path / "z.vec")
    ids, z = read_embeddings(tmp_path / "z.parquet")
    assert len(ids) == len(vectors := keyed(tmp_path / "z.vec"))
    for name in names[:5]:
        assert (vectors["_".join(name.split())] == z[ids.index(name)]).all()
    biggae.embed(run, tmp_path / "z.npy", edges="train")
    found = biggae.evaluate(run, embeddings=tmp_path / "z.npy")
    assert found["test"]["auc"] == biggae.evaluate(run)["test"]["auc"]


def test_ids_that_would_share_a_key_are_refused(tmp_path):
    run = fitted(tmp_path, ["a b", "a_b", *map("n{}".format, range(198))])
    assert "'a_b'" in refusal("embed", run, "-o", tmp_path / "z.vec")
    assert not (tmp_path / "z.vec").exists()


@pytest.mark.parametrize("theirs", ["z.npy", "z.ids.parquet", "z.vec"])
def test_a_users_file_stays(runs, tmp_path, theirs):
    (tmp_path / theirs).write_text("mine")
    output = tmp_path / theirs.replace("ids.parquet", "npy")
    assert f"{theirs} exists" in refusal("embed", runs["bare"], "-o", output, "--overwrite")
    assert list(files_in(tmp_path).values()) == [b"mine"]


def test_a_full_disk_leaves_the_earlier_pair(runs, tmp_path):
    biggae.embed(runs["two-sided"], tmp_path / "z.npy")
    before = files_in(tmp_path)
    with files_cut_at(4000), pytest.raises(OSError, match="too large"):
        biggae.embed(runs["bare"], tmp_path / "z.npy")
    assert files_in(tmp_path) == before


def test_what_they_cannot_hold_is_refused_before_any_work(tmp_path, monkeypatch):
    assert "--sigma" in refusal("fit", "absent.csv", "-o", tmp_path / "z.vec", "--sigma")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "run embed alone" in refusal("embed", "absent", "-o", tmp_path / "z.npy")


def test_sides_with_text_and_with_numbers_are_read_back(tmp_path):
    edges = communities()[0]
    edges = {"src": [f"user {n}" for n in edges["src"]], "dst": edges["dst"]}
    found = biggae.fit(edges, tmp_path / "z.npy", bipartite=True, dim=6, steps=1, edges="train")
    again = biggae.evaluate(tmp_path / "z.npy.run", embeddings=tmp_path / "z.npy")
    assert again["test"]["auc"] == found["test"]["auc"]
