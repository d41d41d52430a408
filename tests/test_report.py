import re
import shutil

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
    nodes["title"] = [f"Film {number}" for number in range(200)]
    biggae.fit(edges, folder / "z", nodes=nodes, names="title", dim=16, steps=12)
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


def test_the_page_has_the_probe_and_the_top_outliers(folder):
    page, run = (folder[0] / "report.html").read_text(), folder[0] / "z.run"
    raw = biggae.evaluate(run)["labels"]["baselines"]["features"]["probe_accuracy"]
    assert "raw features" in page and f"{raw:.3f} ±" in page
    listed = re.findall(r"<td>(Film \d+)", page.split("most unusual")[1].split("</table>")[0])
    assert listed == biggae.load(run).outliers(top=10)["name"].to_pylist()


def test_the_page_needs_no_other_file(folder):
    page = (folder[0] / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert page.count("<img") == 3


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_in_a_browser_the_map_answers_and_ids_stay_text(folder):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            offline=True
        )
        page.goto((folder[0] / "report.html").as_uri())
        page.fill("#search", "</SCRIPT>19")
        assert page.locator("circle.found").count() == 10 == 200 - page.locator(".faded").count()
        assert "10 of the 200 nodes" in page.inner_text("#caption")
        page.locator("circle").last.hover()
        assert page.inner_text("#caption") == f"Film 199 ({HOSTILE}199)"
        assert "because of Film" in page.inner_text(".examples")
        assert page.locator("script").count() == 1 and page.title() != "ran"


def test_graphs_with_two_sides_or_no_held_out_edges_get_a_page(runs, tmp_path):
    assert biggae.report(runs["two-sided"], tmp_path / "a.html")["top_predictions"]["of"] == 100
    biggae.fit([(1, 2), (2, 3)], tmp_path / "z", steps=1)
    assert biggae.report(tmp_path / "z.run", tmp_path / "b.html")["top_predictions"] is None
