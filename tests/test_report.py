import os
import re
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pytest

import biggae
from biggae.graph.folder import Graph
from tests.helpers import communities, read_embeddings

HOSTILE = "<script>document.title='ran'</script>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    edges, nodes = communities()
    ids = pa.array([f"{HOSTILE}{number:03}" for number in range(200)])
    edges = {end: ids.take(edges[end]) for end in ("src", "dst")}
    labels = [f"$\\bad{{{label}$ {HOSTILE}" for label in nodes["label"].to_pylist()]
    nodes = {"id": ids, "features": nodes["features"], "label": labels}
    biggae.fit(edges, folder / "z", nodes=nodes, dim=16, steps=12)
    return folder, biggae.report(folder / "z.run", folder / "report.html")


def test_the_headline_equals_brute_force(folder):
    folder, summary = folder
    graph = Graph.open(folder / "z.run/graph")
    biggae.embed(folder / "z.run", folder / "train.parquet", edges="train")
    z = read_embeddings(folder / "train.parquet")[1]
    scores = np.where(np.tri(200, dtype=bool), -np.inf, z @ z.T)
    scores[*graph.pairs("train")] = scores[*graph.pairs("val")] = -np.inf
    hits = (scores[*graph.pairs("test")] >= np.sort(scores, axis=None)[-100]).sum()
    assert summary["top_predictions"]["model"] == hits > 0


def test_the_page_needs_no_other_file(folder):
    page = (folder[0] / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert page.count("<img") == 4


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_ids_stay_text_in_a_browser(folder, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--dump-dom"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}",
        (folder[0] / "report.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "&lt;script&gt;document.title" in dom
    assert "<script" not in dom and "<title>ran" not in dom


def test_graphs_with_two_sides_or_no_held_out_edges_get_a_page(runs, tmp_path):
    assert biggae.report(runs["two-sided"], tmp_path / "a.html")["top_predictions"]["of"] == 100
    biggae.fit([(1, 2), (2, 3)], tmp_path / "z", steps=1)
    assert biggae.report(tmp_path / "z.run", tmp_path / "b.html")["top_predictions"] is None
