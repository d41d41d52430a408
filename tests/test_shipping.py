"""Filters, similar nodes, histories and reasons."""

import csv
import json
import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.metrics.pairwise import cosine_similarity

import biggae
from biggae.config import RecommendSettings, TrainSettings
from biggae.runs.folder import Run
from biggae.scoring.dot import DotScorer
from biggae.serving import links
from biggae.serving.history import History
from biggae.training.train import train_run
from tests.helpers import ROOT, a_hat, all_ids, cli, communities, feature_matrix, prepared, refusal

KINDS = ["weighted", "two-sided", "weighted pair", "two-sided pair"]
IDS = st.integers(0, 150)


@pytest.fixture(scope="module")
def models(runs):
    return {kind: biggae.load(runs[kind]) for kind in KINDS}


def pairs_of(table):
    return list(zip(table["src"].to_pylist(), table["dst"].to_pylist(), strict=True))


@pytest.mark.parametrize("kind", KINDS)
@given(
    query=st.integers(0, 60),
    candidates=st.none() | st.sets(IDS, min_size=60),
    labels=st.sets(st.integers(0, 7)),
    excluded=st.sets(IDS, max_size=40),
    top=st.integers(1, 30),
)
def test_a_filter_equals_filtering_the_whole_ranking(
    models, kind, query, candidates, labels, excluded, top
):
    model, exclude = models[kind], [(query, node) for node in excluded]
    nodes = model.directory.require(pa.array([query]), model.directory.sides(None))[1]
    known = model.directory.labels(model.known.neighbours(nodes)[1], model.schema.dst)
    allowed = [
        node
        for node in (range(200) if candidates is None else candidates)
        if node not in excluded | set(known.ids.to_pylist())
        and (node % 8 in labels or not labels)
        and (node != query or model.schema.bipartite)
    ]
    scores = model.score([(query, node) for node in [0, *allowed]])["score"].to_pylist()[1:]
    where, listed = [f"label={label}" for label in labels], candidates and list(candidates)
    found = model.recommend(
        [query], top=top, candidates=listed, where=where, exclude=exclude or None
    )
    assert set(found["dst"].to_pylist()) <= set(allowed)
    assert found["score"].to_pylist() == approx(sorted(scores, reverse=True)[:top], abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_approximate_search_filters_before_the_cut(models, kind, monkeypatch):
    model = models[kind]
    flags = {
        "where": {"label": [1, 2, 3]},
        "exclude": pairs_of(model.recommend(top=2)),
        "popularity": 0.5,
    }
    exact = model.recommend(**flags)
    monkeypatch.setattr(links, "EXACT_TO_SCORES", 0)
    found = model.recommend(**flags)
    assert len(found) == len(exact) and set(found["dst"].to_numpy() % 8) == {1, 2, 3}
    assert not set(pairs_of(found)) & set(flags["exclude"])
    assert len(set(pairs_of(found)) & set(pairs_of(exact))) > 0.9 * len(exact)
    histories = [(1000 + n, item) for n in range(50) for item in (n, n + 8)]
    assert len(model.recommend(history=histories)) == 500 and len(model.similar(top=2)) > 300


def test_the_best_pairs_overall_are_filtered_too(models):
    model = models["weighted"]
    everything = model.recommend(where="label=3", top=200).to_pandas()
    everything = everything[(everything.src % 8 != 3) | (everything.src < everything.dst)]
    found = model.recommend(where="label=3", overall=30)
    assert set(found["dst"].to_numpy() % 8) == {3}
    assert found["score"].to_pylist() == approx(everything.score.nlargest(30).tolist())


def test_where_reads_any_column_of_the_node_table(tmp_path):
    numbers = np.arange(200)
    nodes = {"id": numbers[::-1], "year": 2000 + numbers[::-1] % 3, "stock": numbers[::-1] < 50}
    nodes |= {
        "sku": [f"s{n}" for n in numbers[::-1]],
        "tags": [["a", f"t{n % 5}"] for n in numbers[::-1]],
    }
    biggae.fit(communities()[0], tmp_path / "z", nodes=nodes, features="year", dim=8, steps=1)
    model = biggae.load(biggae.export(tmp_path / "z.run", tmp_path / "model")["output"])
    for where, expected in (
        ("sku=s7", {7}),
        (["stock=true", "year=2001"], {n for n in range(50) if n % 3 == 1}),
        ({"tags": "t2", "stock": False}, set(range(52, 200, 5))),
    ):
        assert set(model.similar([0], top=200, where=where)["dst"].to_pylist()) == expected
    command = "recommend", tmp_path / "z.run", "-o", tmp_path / "links", "--where"
    assert "'colour'" in refusal(*command, "colour=red")
    assert "'s7x'" in (message := refusal(*command, "sku=s7x")) and "'s7'" in message
    assert "'soon'" in refusal(*command, "year=soon") and "COL=VALUE" in refusal(*command, "year")
    assert "no node is left" in refusal(*command, "sku=s70", "--where", "stock=true")


def test_unknown_ids_are_named(runs, tmp_path):
    (ids := tmp_path / "ids.txt").write_text("5\nghost\n")
    (pairs := tmp_path / "pairs.csv").write_text("src,dst\n5,6\n5,ghost\n")
    command = "recommend", runs["bare"], "-o", tmp_path / "links"
    assert "'ghost'" in refusal(*command, "--candidates", ids)
    assert "'ghost'" in refusal(*command, "--history", pairs)
    found = cli(*command, "--exclude", pairs)
    assert found.status == 0 and "'ghost'" in found.stderr
    assert "an input" in refusal(*command, "--exclude", tmp_path / "links")


def test_dropped_rows_are_mentioned_until_they_are_excluded(tmp_path):
    pq.write_table(communities()[0], edges := tmp_path / "edges.parquet")
    biggae.fit(edges, tmp_path / "z", weight="strength", min_weight=1, dim=8, steps=1)
    command, rows = (
        ("recommend", tmp_path / "z.run", "-o", tmp_path / "links"),
        set(pairs_of(pq.read_table(edges))),
    )
    assert "--exclude" in cli(*command).stderr and rows & set(
        pairs_of(pq.read_table(tmp_path / "links"))
    )
    assert "may come back" not in cli(*command, "--exclude", edges).stderr
    assert not (rows | {pair[::-1] for pair in rows}) & set(
        pairs_of(pq.read_table(tmp_path / "links"))
    )


@pytest.mark.parametrize(("kind", "side"), [("weighted", None), ("two-sided pair", "dst")])
def test_similar_is_the_cosine_without_popularity(models, kind, side):
    z = np.array(models[kind].embeddings(side=side)["embedding"].to_pylist())
    cosines = cosine_similarity(z[:, :-1]) - 9 * np.eye(len(z))
    found = models[kind].similar([4], side=side, top=5)
    assert found.column_names == ["src", "dst", "score", "rank"]
    assert found["dst"].to_pylist() == np.argsort(-cosines[4])[:5].tolist()
    assert found["score"].to_pylist() == approx(np.sort(cosines[4])[:-6:-1], abs=1e-5)


@pytest.mark.parametrize("popularity", [0, 0.5, 3])
def test_popularity_scales_the_last_coordinates_product(models, popularity):
    z = models["weighted"].z.numpy()
    for flags in ({"top": 3}, {"overall": 10}, {"ids": [5]}):
        found = models["weighted"].recommend(popularity=popularity, **flags)
        products = z[found["src"].to_numpy()] * z[found["dst"].to_numpy()]
        assert found["score"].to_numpy() == approx(
            products[:, :-1].sum(1) + popularity * products[:, -1], abs=1e-4
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("query", ["new", 9999])
def test_a_new_node_gets_what_is_like_its_history(models, kind, query):
    history = [3, 11, 19, 27, 35]
    found = models[kind].recommend(history=[(query, node) for node in history], explain=True)
    assert found["src"].to_pylist() == [query] * 10 and not set(history) & set(
        found["dst"].to_pylist()
    )
    assert np.mean(found["dst"].to_numpy() % 8 == 3) >= 0.7
    assert {node for nodes in found["because"].to_pylist() for node in nodes} <= set(history)
    again = models[kind].recommend(
        history=[(query, n) for n in history], exclude=pairs_of(found)[:4]
    )
    assert pairs_of(again)[:6] == pairs_of(found)[4:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_known_node_keeps_its_edges_and_gains_those_of_its_history(models, kind):
    model, usual = models[kind], models[kind].recommend([5], explain=True)
    same = model.recommend(history=[(5, usual["because"][0][0].as_py())])
    assert pairs_of(same) == pairs_of(usual)
    assert same["score"].to_numpy() == approx(usual["score"].to_numpy(), abs=1e-4)
    moved = model.recommend(history=[(149, node) for node in range(2, 120, 8)])
    before, after = (sum(own["dst"].to_numpy() % 8 == 2) for own in (model.recommend([149]), moved))
    assert after >= before + 3


@pytest.mark.parametrize(
    ("kind", "query", "hops"),
    [("bare", 149, 1), ("bare", 999, 1), ("dense", 149, 1), ("dense", 149, 2)],
)
def test_a_history_is_the_last_layer_with_its_own_row(
    graphs, tmp_path, monkeypatch, kind, query, hops
):
    """Against dense maths, in which the query's degree changes and no other node does."""
    monkeypatch.setattr("biggae.models.decoders.cosine.TABLE_SHARES", (0.5,))
    graph, history = graphs[kind], [2, 10, 18]
    train_run(
        graph, tmp_path / "run", TrainSettings(dim=17, steps=4), changes={"fanouts": (5,) * hops}
    )
    run, a = Run.open(tmp_path / "run"), a_hat(graph).numpy()
    table, row = run.weights()["table"].numpy(), np.zeros(200)
    row[history] = 1
    if query < 200:
        row += (a[query] > 0) * (np.arange(200) != query)
    degree = row.sum() + 1
    row *= np.sqrt(a.diagonal() / degree)
    own = table[query] if query < 200 else table[history].mean(axis=0)
    parts = [row @ table + own * (1 / degree + run.preset.self_weight)]
    if kind == "dense":
        encoder = run.model(graph, run.weights()).encoder
        mapped = encoder.features(torch.tensor(feature_matrix(graph))).detach().numpy()
        h = mapped + a @ mapped if hops == 2 else mapped
        parts.insert(0, row @ h + h[query] / degree + mapped[query])
    model = biggae.load(run.path, edges="train")
    found = History(model, RecommendSettings(history=[(query, n) for n in history]), 0).folded.parts
    assert found[0].numpy() == approx(np.hstack([p / np.linalg.norm(p) for p in parts]), abs=1e-5)


def test_the_papers_visitor_is_its_last_layer_over_the_history(graphs, tmp_path):
    biggae.train(graphs["dense"].path, tmp_path, preset="paper", steps=5)
    model = biggae.load(tmp_path)
    own, z = model.known.neighbours(np.array([9]))[1], model.z.numpy()
    found = model.recommend(history=[("new", node) for node in own])
    without_loop = z[9] - model.sums.messages[9] / (len(own) + 1)
    assert found["score"].to_numpy() == approx(z[found["dst"].to_numpy()] @ without_loop, abs=1e-5)
    assert "has none" in refusal("recommend", tmp_path, "-o", tmp_path / "links", "--popularity=0")


@pytest.mark.parametrize("kind", ["two-sided", "two-sided pair"])
def test_without_its_reasons_an_answers_score_falls(runs, graphs, models, tmp_path, kind):
    """Beside the fall without as many other edges, since any removal moves a score."""
    graph, model = graphs["two-sided"], models[kind]
    users = {"id": graph.ids(graph.sides[0])}
    ends = np.hstack([graph.pairs(split) for split in ("train", "val", "test")])
    edges = {
        (graph.ids(graph.sides[0])[u].as_py(), v - graph.sides[1].start) for u, v in ends.T.tolist()
    }
    answers = model.recommend(list(range(60)), top=1, explain=True)
    reasons = {(row["src"], node) for row in answers.to_pylist() for node in row["because"]}
    assert len(reasons) > 50 and reasons <= edges
    others = {e for u in range(60) for e in sorted(e for e in edges - reasons if e[0] == u)[:3]}

    def scores(own):
        found = (own.recommend([u], candidates=[v], popularity=0) for u, v in pairs_of(answers))
        return pa.concat_tables(found)["score"].to_numpy()

    falls, tables = [], {"src_nodes": users, "dst_nodes": communities()[1]}
    for name, removed in {"reasons": reasons, "others": others}.items():
        other = prepared(tmp_path / name, sorted(edges - removed), bipartite=True, **tables)
        falls.append(scores(model) - scores(biggae.load(runs[kind], graph=other.path)))
    assert np.mean(falls[0] > 0) >= 0.75 and falls[0].mean() > 1.3 * max(0, falls[1].mean())


def test_a_new_item_with_features_alone_is_recommended(runs, tmp_path):
    edges, nodes = communities()
    centre = np.mean(nodes["features"].to_pylist()[3::8], axis=0)
    nodes = pa.concat_tables([nodes, pa.table({"id": [200], "features": [centre], "label": [8]})])
    today = prepared(tmp_path / "today", edges, bipartite=True, dst_nodes=nodes)
    found = biggae.load(runs["two-sided"], graph=today.path).recommend(where="label=8").to_pandas()
    assert set(found.dst) == {200} and found.groupby(found.src % 8).score.mean().idxmax() == 3


def test_the_prior_moves_the_odds(models):
    usual, rare = (
        models["weighted"].score([(1, 9)], prior=p)["probability"][0].as_py() for p in (None, 0.01)
    )
    assert rare / (1 - rare) == approx(usual / (1 - usual) / 99)


def test_the_guides_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges, rng = communities(rows=4000)[0], np.random.default_rng(0)
    ratings = {"userId": edges["src"], "movieId": edges["dst"], "rating": rng.integers(1, 6, 4000)}
    pa.csv.write_csv(pa.table(ratings | {"timestamp": rng.permutation(4000)}), "ratings.csv")
    movies = {"movieId": range(200), "title": [f"=Film, {n}" for n in range(200)]}
    movies |= {"genre": ["Horror", "Drama"] * 100, "in_stock": ["yes", "yes", "no", "yes"] * 50}
    pa.csv.write_csv(pa.table(movies), "movies.csv")
    for language, block in re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.S
    ):
        if language == "python":
            exec(block, scope := {})
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else []:
            found = cli(*shlex.split(line, comments=True)[1:])
            assert found.status == 0, found.stderr
    with open("links.csv", encoding="utf-8-sig") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    assert rows and all(int(row["dst"]) % 4 != 2 for row in rows)
    assert json.loads(rows[0]["because_names"])[0].startswith("=Film, ")
    assert set(scope["answers"]["dst"].to_numpy() % 4) == {0}


def test_later_files_are_read_as_the_graphs_own_were(tmp_path):
    edges = communities()[0].rename_columns(["reviewer", "asin", "stars"])
    pa.csv.write_csv(edges.select(["stars", "asin", "reviewer"]), path := tmp_path / "all.csv")
    flags = {"src": "reviewer", "dst": "asin", "weight": "stars", "min_weight": 1}
    biggae.fit(path, tmp_path / "z", bipartite=True, dim=8, steps=1, **flags)
    model = biggae.load(biggae.export(tmp_path / "z.run", tmp_path / "model")["output"])
    rows = set(zip(edges["reviewer"].to_pylist(), edges["asin"].to_pylist(), strict=True))
    assert not rows & set(pairs_of(model.recommend(exclude=path)))
    history = {"asin": [8, 16], "reviewer": [900, 900], "stars": [0.5, 2.0]}
    found = model.recommend(history=history, top=500, explain=True)
    assert not {8, 16} & set(found["dst"].to_pylist())
    assert {node for nodes in found["because"].to_pylist() for node in nodes} == {16}
    (tmp_path / "stock.csv").write_text("asin,price\n3,9\n4,9\n")
    for stock in (tmp_path / "stock.csv", {3, 4}):
        assert set(
            model.recommend(history=[("v", 8), (0, 9)], candidates=stock)["dst"].to_pylist()
        ) == {3, 4}


def test_an_unknown_user_is_not_taken_for_an_item(tmp_path):
    biggae.fit([(n % 20, n) for n in range(90)], tmp_path / "z", bipartite=True, dim=4, steps=1)
    with pytest.raises(biggae.UserError, match="'70' is not a src node"):
        biggae.load(tmp_path / "z.run").recommend([70])
    command = "recommend", tmp_path / "z.run", "-o", tmp_path / "links", "--id=70"
    assert "answering for the dst side" in cli(*command).stderr
    assert "--side dst" in refusal(*command, "--id=5")


def test_with_pair_less_popularity_gives_rarer_answers(models):
    model = models["weighted pair"]
    degrees = [
        model.known.degrees[model.recommend(popularity=x)["dst"].to_numpy()].mean()
        for x in (0, 1, 3)
    ]
    assert degrees[0] < degrees[1] < degrees[2]
    assert model.recommend(history=[(-1, 3)]).equals(
        model.recommend(history=[(-1, 3)], popularity=1)
    )


def test_a_heavy_degree_term_does_not_drown_a_short_history(graphs, tmp_path, monkeypatch):
    monkeypatch.setattr("biggae.models.decoders.cosine.POPULARITY_WEIGHTS", (4.0,))
    history, shares = [(-1, node) for node in (99, 107, 115)], []
    for seed in range(4):
        biggae.train(graphs["dense"].path, tmp_path / str(seed), dim=17, steps=12, seed=seed)
        model = biggae.load(tmp_path / str(seed))
        lists = (model.recommend(history=history, popularity=x) for x in (None, 1))
        shares.append([np.mean(own["dst"].to_numpy() % 8 == 3) for own in lists])
    usual, trained = np.mean(shares, axis=0)
    assert usual >= 0.8 and trained <= 0.4


@pytest.mark.parametrize("kind", ["bare", "two-sided pair"])
def test_with_edges_train_held_out_links_are_answers(runs, tmp_path, kind):
    graph = Run.open(runs[kind]).graph
    ids = all_ids(graph)
    train, val, test = (
        {(ids[u], ids[v]) for u, v in graph.pairs(s).T} for s in ("train", "val", "test")
    )
    for edges, expected in (("train", val | test), ("all", set())):
        biggae.recommend(runs[kind], tmp_path / "links", edges=edges, top=200)
        assert set(pairs_of(pq.read_table(tmp_path / "links"))) & (train | val | test) == expected


def test_a_history_far_heavier_than_the_graph_is_refused(models):
    history = {"src": [999], "dst": [3], "strength": [1e40]}
    with pytest.raises(biggae.UserError, match="times the graph's mean weight"):
        models["weighted"].recommend(history=history)


def test_a_historys_weights_are_on_the_graphs_scale(models):
    """A row of the graph's mean weight counts as one without a weight does."""
    model, rows = models["weighted"], {"src": [149, 149], "dst": [2, 10]}
    mean = model.directory.reading.mean_weight
    bare, usual, heavy = (
        model.recommend(history=rows | more)["score"].to_pylist()
        for more in ({}, {"strength": [mean] * 2}, {"strength": [3 * mean] * 2})
    )
    assert usual == approx(bare) and heavy != approx(bare)


def test_a_neighbour_that_counts_against_an_answer_is_no_reason(models):
    """Where no path leads there. With one neighbour, its term is the whole score."""
    found = models["weighted"].recommend(history=[(-1, 3)], top=200, popularity=0, explain=True)
    apart = [row for row in found.to_pylist() if not row["path"]]
    assert {(row["score"] > 0, tuple(row["because"])) for row in apart} == {
        (True, (3,)),
        (False, ()),
    }


@given(st.integers(0, 999), st.sampled_from([0, 0.5, 1, 3]))
def test_no_score_exceeds_the_bound_that_overall_prunes_by(seed, popularity):
    z = torch.randn(30, 3, generator=torch.Generator().manual_seed(seed))
    scorer, nodes = DotScorer(z).adjusted(0, popularity, None), np.arange(30)
    scores, bounds = scorer.matrix(nodes, nodes).numpy(), scorer.bounds()
    assert (scores <= np.outer(bounds, bounds) + 1e-4).all()
    assert scores.diagonal() == approx(bounds**2, abs=1e-4)
