"""score, recommend and match against brute force on embed's output."""

import csv
from itertools import combinations, pairwise

import networkx as nx
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import biggae
from biggae.scoring import base as search
from biggae.scoring.approximate import ApproximateSearch
from biggae.scoring.dot import DotScorer
from biggae.serving import links, matching
from examples.introductions import introduce, invent_profiles
from tests.helpers import all_ids, cli, communities, prepared, read_embeddings, refusal


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.parquet"


def rows(path):
    return pq.read_table(path).to_pylist()


def brute_force(run, graph, out):
    """Scores of all pairs, whether each is an edge, and the scores of possible new links."""
    biggae.embed(run, out.with_name("z.parquet"))
    z = read_embeddings(out.with_name("z.parquet"))[1]
    known = np.zeros((len(z), len(z)), bool)
    for split in ("train", "val", "test"):
        known[*graph.pairs(split)] = True
    known |= known.T
    barred = known | np.eye(len(z), dtype=bool)
    for side in graph.sides if graph.bipartite else ():
        barred[side.start : side.stop, side.start : side.stop] = True
    return z @ z.T, known, np.where(barred, -np.inf, z @ z.T)


def numbers(graph, found, sides=(0, -1)):
    """The node numbers of an output's src and dst."""
    ids = all_ids(graph)
    return tuple(
        [ids.index(row[end], graph.sides[side].start) for row in found]
        for end, side in zip(("src", "dst"), sides, strict=True)
    )


@pytest.mark.parametrize("kind", ["dense", "two-sided"])
def test_scores_are_inner_products(graphs, runs, out, kind):
    graph, asked = graphs[kind], communities()[0].select(["src", "dst"])[:50]
    asked = {"src": asked["src"], "dst": asked["dst"][::-1]}
    scores, known, _ = brute_force(runs[kind], graph, out)
    summary = biggae.score(runs[kind], asked, out)
    found = rows(out)
    assert [row["dst"] for row in found] == asked["dst"].to_pylist()
    assert [row["score"] for row in found] == approx(scores[numbers(graph, found)], abs=1e-4)
    assert summary["propagated"] == known[numbers(graph, found)].sum()


def test_probabilities_are_calibrated_on_validation_pairs(graphs, runs, out):
    graph = graphs["dense"]
    pairs = np.hstack([graph.pairs("val"), graph.pairs("val_negatives")])
    summary = biggae.score(runs["dense"], pairs, out, edges="train")
    probabilities = pq.read_table(out)["probability"].to_numpy().reshape(2, -1)
    assert (summary["non_edge_share"], summary["propagated"]) == (0.5, 0)
    assert probabilities.mean() == approx(0.5, abs=0.01)
    assert probabilities[0].mean() > 0.6


def test_without_validation_there_is_no_probability_and_known_edges_get_a_warning(tmp_path, out):
    biggae.fit(communities()[0], tmp_path / "z", val=0, steps=1, dim=4)
    pq.write_table(communities()[0][:9], tmp_path / "pairs.parquet")
    said = cli("score", tmp_path / "z.run", tmp_path / "pairs.parquet", "-o", out).stderr
    assert "no probability" in said and "inflated" in said
    assert pq.read_schema(out).names == ["src", "dst", "score"]


@pytest.mark.parametrize(
    ("kind", "side"), [("dense", None), ("two-sided", "src"), ("two-sided", "dst")]
)
@pytest.mark.parametrize("top", [5, 500])
def test_recommendations_are_the_best_new_links(graphs, runs, out, kind, side, top):
    graph = graphs[kind]
    _, _, new = brute_force(runs[kind], graph, out)
    biggae.recommend(runs[kind], out, top=top, side=side)
    found, own = rows(out), graph.sides[side == "dst"]
    best = -np.sort(-new[own.start : own.stop])[:, :top]
    assert [row["score"] for row in found] == approx(best[best > -np.inf], abs=1e-4)
    assert [row["rank"] for row in found] == (np.nonzero(best > -np.inf)[1] + 1).tolist()
    places = numbers(graph, found, (1, 0) if side == "dst" else (0, -1))
    assert new[places] == approx(best[best > -np.inf], abs=1e-4)


@pytest.mark.parametrize("kind", ["dense", "two-sided"])
@pytest.mark.parametrize("count", [7, 3000])
def test_overall_gives_the_best_distinct_pairs(graphs, runs, out, kind, count):
    _, known, new = brute_force(runs[kind], graphs[kind], out)
    biggae.recommend(runs[kind], out, overall=count)
    found = rows(out)
    src, dst = numbers(graphs[kind], found)
    assert new[src, dst] == approx(-np.sort(-new[np.triu_indices(len(new))])[:count], abs=1e-4)
    assert len(set(map(frozenset, zip(src, dst, strict=True)))) == count
    assert [row["shared_neighbours"] for row in found] == (known[src] & known[dst]).sum(1).tolist()


@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([100, 1024]))
def test_blockwise_search_equals_a_full_sort(seed, k, block):
    rng = np.random.default_rng(seed)
    z, queries = torch.from_numpy(rng.standard_normal((2500, 3), np.float32)), rng.permutation(40)
    barred = rng.random((2500, 2500)) < 0.3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "CANDIDATES_AT_ONCE", block)
        patch.setattr(search.Scorer, "queries_at_once", 16)
        top = DotScorer(z).top(queries, np.arange(2500), lambda n, _: barred[n].nonzero(), k)
    scores = (z[queries] @ z.T).numpy()
    scores[barred[queries]] = scores[np.arange(40), queries] = -np.inf
    assert top.nodes.tolist() == np.argsort(-scores)[:, :k].tolist()


def test_faiss_reports_its_true_recall_and_skips_a_hubs_neighbours(tmp_path, out, monkeypatch):
    pytest.importorskip("faiss")
    edges = communities(3000, 15_000, 50)[0].select(["src", "dst"]).to_pydict()
    edges["src"] += [0] * 1500
    edges["dst"] += range(1500)
    graph = prepared(tmp_path / "g", edges, nodes={"id": list(range(3000))})
    biggae.train(graph.path, tmp_path / "run", dim=16, steps=0)
    _, _, new = brute_force(tmp_path / "run", graph, out)
    monkeypatch.setattr(links, "EXACT_TO_SCORES", 0)
    summary = biggae.recommend(tmp_path / "run", out, top=10)
    found = pq.read_table(out)
    scores = new[found["src"], found["dst"]]
    assert found["score"].to_numpy() == approx(scores, abs=1e-3)
    recall = (scores.reshape(3000, 10) >= np.sort(new)[:, [-10]] - 1e-5).mean()
    assert not summary["exact"] and 0.95 <= recall == approx(summary["recall"], abs=0.015)


def test_hubs_do_not_force_faiss_through_most_of_its_index():
    pytest.importorskip("faiss")
    rng, nodes = np.random.default_rng(0), np.arange(5000)
    z = rng.normal(size=(1000, 32))[nodes % 1000] + 0.1 * rng.normal(size=(5000, 32))
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    z = torch.tensor(np.c_[z, np.where(rng.random(5000) < 0.02, 1.6, 1)], dtype=torch.float32)
    search = ApproximateSearch(DotScorer(z), nodes, nodes, lambda *_: (nodes[:0], nodes[:0]), k=10)
    assert search.recall >= 0.95 and search.share_searched < 0.1


@pytest.mark.parametrize("bipartite", [False, True])
def test_matching_is_optimal_or_says_that_it_is_greedy(tmp_path, out, bipartite, monkeypatch):
    graph = prepared(tmp_path / "g", communities(31, 90, 3)[0], bipartite=bipartite)
    biggae.train(graph.path, tmp_path / "run", dim=8, steps=3)
    _, _, new = brute_force(tmp_path / "run", graph, out)
    options = nx.Graph()
    options.add_weighted_edges_from(
        (u, v, new[u, v]) for u, v in combinations(range(len(new)), 2) if new[u, v] > 0
    )
    optimum = sum(new[pair] for pair in nx.max_weight_matching(options))
    for method, floor in (("optimal", 1 - 1e-6), ("greedy", 0.5)):
        assert biggae.match(tmp_path / "run", out)["method"] == method
        src, dst = numbers(graph, rows(out))
        assert len({*src, *dst}) == 2 * len(src)
        assert new[src, dst].sum() >= floor * optimum
        monkeypatch.setattr(matching, "OPTIMAL_TO_NODES", 0)
        monkeypatch.setattr(matching, "OPTIMAL_TO_SCORES", 0)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    ids = ["=1+1", "@b", "007", "Doe, J", "-e", "f"]
    nodes = {"id": ids, "who": ["Ann", "+Bo", "Cy", "Di", "Twin", "Twin"]}
    edges = list(pairwise(ids))
    biggae.fit(edges, folder / "z", nodes=nodes, names="who", dim=4, steps=1)
    return folder / "z.run"


def test_names_appear_in_every_output_and_work_as_ids(named, out):
    assert cli("recommend", named, "-o", out, "--id=Ann", "--id=007", "--top=1").status == 0
    assert [(row["src"], row["src_name"]) for row in rows(out)] == [("=1+1", "Ann"), ("007", "Cy")]
    for write in (
        lambda: biggae.match(named, out),
        lambda: biggae.score(named, [("Cy", "f")], out),
    ):
        write()
        assert pq.read_schema(out).names[-2:] == ["src_name", "dst_name"]
    assert "name" in pq.read_schema(named.with_name("z")).names
    assert "several nodes have the name 'Twin'" in refusal(
        "recommend", named, "-o", out, "--id=Twin"
    )


@pytest.mark.parametrize(
    "content", ["Doe, J\n007\n", '\ufeffid\r\n"Doe, J"\r\n\r\n007', "ID;x\nDoe, J;1\n007;2\n"]
)
def test_files_of_ids(named, out, content):
    out.with_name("ids.txt").write_bytes(content.encode())
    biggae.recommend(named, out, ids=out.with_name("ids.txt"), top=1)
    assert [row["src"] for row in rows(out)] == ["Doe, J", "007"]


def test_an_unknown_id_is_named(named, out):
    pairs = out.with_name("pairs.csv")
    pairs.write_text("src,dst\nf,007\nf,7\n")
    assert "line 3, column 'dst': '7'" in refusal("score", named, pairs, "-o", out)
    assert "'ghost' is not a node" in refusal("recommend", named, "-o", out, "--id=ghost")
    assert not out.exists()


def test_csv_keeps_formulas_as_text(named, tmp_path):
    for _ in range(2):  # the second time replaces the first
        biggae.recommend(named, tmp_path / "links.csv")
    with (tmp_path / "links.csv").open(encoding="utf-8-sig") as file:
        found = list(csv.DictReader(file))
    assert {row["src"] for row in found} == {"'=1+1", "'@b", "007", "Doe, J", "'-e", "f"}
    assert "'+Bo" in {row["dst_name"] for row in found}


def test_one_side_is_embedded_in_its_own_id_type(tmp_path, out):
    edges = {"user": [7, 7, 8], "item": ["7", "x", "x"]}
    biggae.fit(edges, out, bipartite=True, steps=1, dim=4)
    sided = [(row["side"], row["id"]) for row in rows(out)]
    assert sided == [("src", "7"), ("src", "8"), ("dst", "7"), ("dst", "x")]
    biggae.embed(f"{out}.run", out, side="src")
    assert read_embeddings(out)[0] == [7, 8]


def test_the_example_introduces_like_minds_who_are_not_yet_linked(tmp_path):
    profiles = {name: set(own) for name, own in invent_profiles(60).items()}
    pairs = introduce(profiles, tmp_path).to_pylist()
    shared = [len(profiles[pair["src"]] & profiles[pair["dst"]]) for pair in pairs]
    anyone = [len(first & second) for first, second in combinations(profiles.values(), 2)]
    assert len(pairs) >= 28 and max(shared) < 3
    assert np.mean(shared) > np.mean([count for count in anyone if count < 3]) + 0.3
