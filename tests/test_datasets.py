import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow.parquet as pq
import pytest

import biggae
from biggae.config import SyntheticSettings
from biggae.io import planetoid
from tests.helpers import cli, files_in, real


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of a copy of the Planetoid files, on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copytree(real("planetoid"), tmp_path / "site", copy_function=shutil.copyfile)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["cora", "citeseer"])
def test_the_download_is_the_known_graph(served, tmp_path, name):
    edges, nodes = planetoid.download(name, served)
    known = real(f"{name}/edges.parquet"), real(f"{name}/nodes.parquet")
    expected = biggae.prepare(known[0], tmp_path / "a", nodes=known[1])
    assert biggae.prepare(edges, tmp_path / "b", nodes=nodes)["hash"] == expected["hash"]


def test_a_changed_or_absent_file_is_refused(served, tmp_path):
    (tmp_path / "site/ind.cora.tx").write_bytes(b"other bytes")
    with pytest.raises(biggae.UserError, match="wrong checksum"):
        planetoid.download("cora", served)
    with pytest.raises(biggae.UserError, match="BIGGAE_DATA"):
        planetoid.download("pubmed", served)


def test_a_pickle_cannot_call_what_it_likes():
    with pytest.raises(biggae.UserError, match=r"builtins\.print"):
        planetoid.unpickle(pickle.dumps(print), "ind.pubmed.allx")


def test_a_copy_is_taken_from_biggae_data(tmp_path):
    expected = pq.read_table(real("cora/edges.parquet"))
    assert biggae.dataset("cora", tmp_path)["nodes"] == 2708
    assert pq.read_table(tmp_path / "edges.parquet").equals(expected)


def test_the_synthetic_graph_is_seeded_with_communities_and_hubs(tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        biggae.dataset("synthetic", tmp_path / name, nodes=5000, features=3, seed=seed)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b") != files_in(tmp_path / "c")
    edges = pq.read_table(tmp_path / "a/edges.parquet")
    labels = pq.read_table(tmp_path / "a/nodes.parquet").sort_by("id")["label"].to_numpy()
    assert 0.75 < np.mean(labels[edges["src"]] == labels[edges["dst"]]) < 0.9
    degrees = np.bincount(edges["src"])
    assert degrees.max() > 10 * np.median(degrees)


@pytest.mark.parametrize("name", sorted(SyntheticSettings.declared()))
def test_each_flag_shapes_the_synthetic_graph_as_its_keyword_does(tmp_path, name):
    found = cli("dataset", "synthetic", "-o", tmp_path / "flag", "--nodes", 200, f"--{name}", 50)
    assert found.status == 0, found.stderr
    biggae.dataset("synthetic", tmp_path / "keyword", **{"nodes": 200, name: 50})
    biggae.dataset("synthetic", tmp_path / "usual", nodes=200)
    flag, keyword, usual = (files_in(tmp_path / own) for own in ("flag", "keyword", "usual"))
    assert flag == keyword != usual
