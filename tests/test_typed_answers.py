"""Answers for edges with types, held to the vectors that `embed` writes."""

import pickle
import shutil

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import rustworkx
from pytest import approx

import biggae
from biggae.runs.folder import Run
from biggae.serving import matching
from tests.helpers import cli, finish, read_embeddings, refusal, torchrun, triples
from tests.test_formats import FIXTURES
from tests.test_typed import KINDS, stored


def relation_of(kind):
    return None if kind == "directed" else "treats"


def vectors(run, folder, relation):
    """Each side's, by id."""
    biggae.embed(run, folder / "z.parquet", relation=relation)
    rows = pq.read_table(folder / "z.parquet").to_pylist()
    return [
        {row["id"]: np.array(row["embedding"]) for row in rows if row.get("side", side) == side}
        for side in ("src", "dst")
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_score_is_the_inner_product_of_the_written_vectors(typed_runs, tmp_path, kind):
    run, pairs = typed_runs[kind], triples(alike=kind == "symmetric")[0].slice(0, 60)
    pa.csv.write_csv(pairs, tmp_path / "pairs.csv")
    biggae.score(run, tmp_path / "pairs.csv", tmp_path / "scores.parquet")
    rows = pq.read_table(tmp_path / "scores.parquet").to_pylist()
    for relation in {row.get("relation") for row in rows}:
        src, dst = vectors(run, tmp_path, relation)
        own = [row for row in rows if row.get("relation") == relation]
        assert [row["score"] for row in own] == approx(
            [src[row["src"]] @ dst[row["dst"]] for row in own], abs=1e-3
        )
    assert kind == "directed" or [row["relation"] for row in rows] == pairs["kind"].to_pylist()
    shuffled = pairs.set_column(1, "dst", pairs["dst"][::-1])
    of_others = biggae.load(run).score(shuffled)["probability"].to_numpy()
    assert np.mean([row["probability"] for row in rows]) > of_others.mean() + 0.1
    if kind != "two-sided":
        there, back = (
            biggae.load(run)
            .score([(2, 4), (4, 2)], relation=relation_of(kind))["score"]
            .to_pylist()
        )
        assert (there == approx(back, abs=1e-4)) == (kind == "symmetric")


@pytest.mark.parametrize(
    ("kind", "end"), [(k, e) for k in KINDS for e in (0, 1) if (k, e) != ("symmetric", 1)]
)
def test_lists_equal_brute_force_with_filters(typed_runs, tmp_path, kind, end):
    run, relation, query = typed_runs[kind], relation_of(kind), 12
    sides, side = vectors(run, tmp_path, relation), "dst" if end else None
    known = {edge[:2] for edge in stored(Run.open(run).graph) if edge[2] == relation}
    known |= {pair[::-1] for pair in known} if kind == "symmetric" else set()
    allowed = [n for n in sides[1 - end] if (query, n)[:: 1 - 2 * end] not in known and n % 3 != 1]
    allowed = [n for n in allowed if n != query or kind == "two-sided"]
    best = sorted(allowed, key=lambda n: -sides[end][query] @ sides[1 - end][n])
    # Only the first of these rows is of this relation and this direction.
    rows = [((query, best[0])[:: 1 - 2 * end], "treats")] + [
        ((query, best[1])[:: 1 - 2 * end], "causes")
    ] * bool(relation)
    rows += [((best[2], query)[:: 1 - 2 * end], "treats")] * (kind in ("directed", "triples"))
    exclude = pa.table(
        list(zip(*[(*pair, name) for pair, name in rows], strict=True)), ["src", "dst", "kind"]
    )
    flags = {"relation": relation, "side": side, "top": 500, "exclude": exclude, "explain": True}
    flags["candidates"] = [n for n in sides[1 - end] if n % 3 != 1]
    found = biggae.load(run).recommend([query], **flags)
    assert found["dst"].to_pylist()[:10] == best[1:11] and len(found) == len(best) - 1
    neighbours = {n for *pair, _ in stored(Run.open(run).graph) if query in pair for n in pair}
    assert set() < {n for why in found["because"].to_pylist() for n in why} <= neighbours

    biggae.export(run, tmp_path / "model")
    assert biggae.load(tmp_path / "model").recommend([query], **flags).equals(found)
    assert vectors(tmp_path / "model", tmp_path, relation)[end][query] == approx(sides[end][query])
    again, before = (biggae.load(own).score(exclude) for own in (tmp_path / "model", run))
    assert again.equals(before)


def test_the_first_reason_counts_most(typed_runs):
    model, history = biggae.load(typed_runs["directed"]), [10, 18, 26, 5, 7, 33]

    def answers(nodes, **flags):
        return model.recommend(history=[("new", n) for n in nodes], popularity=0, **flags)

    (best,) = answers(history, top=1, explain=True).to_pylist()
    without = {
        n: answers(set(history) - {n}, candidates=[best["dst"]])["score"][0].as_py()
        for n in history
    }
    assert without[best["because"][0]] < min(best["score"], np.median(list(without.values())))


@pytest.mark.parametrize("kind", KINDS)
def test_a_history_gives_a_known_node_its_list_and_a_new_one_a_like_list(typed_runs, kind):
    model, relation = biggae.load(typed_runs[kind]), relation_of(kind)
    edges = [edge for edge in stored(Run.open(typed_runs[kind]).graph) if edge[0] == 12]
    _, dst, kinds = map(list, zip(*edges, strict=True))

    def lists(query):
        history = pa.table({"src": [query] * len(dst), "dst": dst, "kind": kinds})
        return model.recommend(history=history, relation=relation, explain=True)

    usual, known, new = model.recommend([12], relation=relation), lists(12), lists(999)
    assert known["dst"].equals(usual["dst"])
    assert known["score"].to_numpy() == approx(usual["score"].to_numpy(), abs=1e-3)
    assert len(new) == 10 and not {(999, n, relation) for n in new["dst"].to_pylist()} & {
        (999, *e[1:]) for e in edges
    }
    assert set(new["because"][0].as_py()) <= set(dst)


@pytest.mark.parametrize("kind", KINDS)
def test_the_other_commands(typed_runs, tmp_path, kind):
    run, flags = typed_runs[kind], [] if kind == "directed" else ["--relation=treats"]
    said = cli("evaluate", run).stdout
    assert ("their reverses" in said, "treats" in said) == (kind in KINDS[:2], kind != "directed")
    assert cli("similar", run, "-o", tmp_path / "like").status == 0
    nodes, like = (pq.read_table(tmp_path / "like")[end].to_numpy() for end in ("src", "dst"))
    assert (nodes != like).all() and np.mean(nodes % 8 == like % 8) > 0.2  # chance is 0.12 ± 0.01
    assert cli("recommend", run, "-o", tmp_path / "best", "--overall=20", *flags).status == 0
    best = {
        (row["src"], row["dst"], relation_of(kind))
        for row in pq.read_table(tmp_path / "best").to_pylist()
    }
    assert len(best) == 20 and not best & set(stored(Run.open(run).graph))
    if kind in KINDS[:2]:
        biggae.report(run, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        headline = "heads and tails were in the top 10" if flags else "were held-out true links"
        assert headline in page and ("treats" in page) == bool(flags)


def test_pairs_without_a_known_relation_are_refused(typed_runs, tmp_path):
    command = "score", typed_runs["triples"], tmp_path / "pairs.csv", "-o", tmp_path / "out"
    command[2].write_text("src,dst,kind\n1,2,treats\n1,2,folows\n")
    said = refusal(*command)
    assert "line 3" in said and "'follows'" in said
    command[2].write_text("src,dst\n1,2\n")
    assert "need a column 'kind'" in refusal(*command)


def test_the_ranks_parts_of_a_sharded_table_equal_one_file(tmp_path):
    run = shutil.copytree(FIXTURES / "relations-2", tmp_path / "stored") / "run"
    finish(torchrun(3, "jobs/embed_ddp.py", run, "-o", tmp_path / "parts", "--relation=treats"))
    biggae.embed(run, tmp_path / "one", relation="treats")
    (ids, apart), (expected, one) = (read_embeddings(tmp_path / name) for name in ("parts", "one"))
    assert ids == expected and apart == approx(one, abs=1e-5)


def test_fit_and_the_estimator(tmp_path):
    edges = triples()[0]
    found = biggae.fit(edges, tmp_path / "z", directed=True, relation="kind", dim=8, steps=2)
    assert found["relations"] == 3 and pq.read_table(tmp_path / "z").num_rows == 160
    estimator = biggae.GraphAutoEncoder(directed=True, relation="kind", dim=16).fit(edges)
    copy = pickle.loads(pickle.dumps(estimator))
    assert copy.transform().shape == (160, 15) and copy.score(triples(seed=1)[0]) > 0.8


def test_the_estimator_needs_each_edges_relation(typed_runs):
    estimator, edges = biggae.GraphAutoEncoder.load(typed_runs["triples"]), triples(seed=1)[0]
    treats = edges.filter(pc.field("kind") == "treats")
    with pytest.raises(biggae.UserError, match="need a column 'kind'"):
        estimator.score(treats.drop_columns("kind"))
    assert estimator.score(treats.drop_columns("kind"), relation="treats") == estimator.score(
        treats
    )
    src, dst = (estimator.vectors([2, 4], side, "treats") for side in ("src", "dst"))
    scores = estimator.trained_.score([(2, 2), (4, 4)], relation="treats")["score"]
    assert (src * dst).sum(axis=1) == approx(scores.to_numpy(), abs=1e-3)


@pytest.mark.parametrize(
    "flags", [{"directed": True}, {"relation": "one"}, {"directed": True, "relation": "one"}]
)
def test_the_estimators_vectors_are_the_models(tmp_path, flags):
    edges = triples()[0].append_column("one", pa.repeat("only", 2400))
    estimator = biggae.GraphAutoEncoder(dim=8, steps=10, **flags).fit(edges)
    biggae.embed(estimator.run_, tmp_path / "z")
    (ids, z), written = read_embeddings(tmp_path / "z"), pq.read_table(tmp_path / "z").to_pydict()
    assert estimator.ids_.tolist() == ids and estimator.sides_.tolist() == written.get(
        "side", ["node"] * 160
    )
    assert estimator.transform() == approx(z) and estimator.transform(edges) == approx(z, abs=1e-5)
    src, dst = (
        estimator.vectors([n], side if "directed" in flags else None)[0]
        for n, side in ((2, "src"), (5, "dst"))
    )
    assert src @ dst == approx(estimator.trained_.score([(2, 5)])["score"][0].as_py(), abs=1e-3)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_shared_neighbours_count_any_edge_once(typed_runs, kind):
    graph = nx.Graph(edge[:2] for edge in stored(Run.open(typed_runs[kind]).graph))
    best = biggae.load(typed_runs[kind]).recommend(overall=30, relation=relation_of(kind))
    expected = [len(nx.common_neighbors(graph, row["src"], row["dst"])) for row in best.to_pylist()]
    assert best["shared_neighbours"].to_pylist() == expected and any(expected)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_with_edges_train_a_held_out_triple_is_an_answer(typed_runs, kind):
    graph, relation = Run.open(typed_runs[kind]).graph, relation_of(kind)
    found = biggae.load(typed_runs[kind], edges="train").recommend(top=200, relation=relation)
    found = {(row["src"], row["dst"], relation) for row in found.to_pylist()}
    held = {
        edge for edge in stored(graph, "val", "test") if edge[2] == relation and edge[0] != edge[1]
    }
    assert found & set(stored(graph)) == held != set()


def test_a_pair_whose_directions_tie_runs_from_its_first_node():
    scores = np.random.default_rng(0).random((40, 40))
    src, dst = matching._blossom(scores + scores.T)
    assert len(src) == 20 and (src < dst).all()


@pytest.mark.parametrize("kind", KINDS)
def test_matching_is_optimal_or_says_that_it_is_greedy(typed_runs, tmp_path, kind, monkeypatch):
    run, relation = typed_runs[kind], relation_of(kind)
    (src, dst), apart = vectors(run, tmp_path, relation), 1000 * (kind == "two-sided")
    known = {frozenset((u, v + apart)) for u, v, r in stored(Run.open(run).graph) if r == relation}
    scores = {(u, v + apart): src[u] @ dst[v] for u in src for v in dst if u != v + apart}
    allowed = {pair: score for pair, score in scores.items() if frozenset(pair) not in known}
    options = rustworkx.PyGraph(multigraph=False)  # the later of two ways stays
    options.extend_from_weighted_edge_list(
        sorted(((*pair, score) for pair, score in allowed.items()), key=lambda edge: edge[2])
    )
    best = rustworkx.max_weight_matching(options, weight_fn=lambda score: round(1e6 * score))
    optimum = sum(options.get_edge_data(*pair) for pair in best)
    for method, least in (("optimal", 0.9999), ("greedy", 0.9)):
        assert biggae.match(run, tmp_path / "m", relation=relation)["method"] == method
        rows = pq.read_table(tmp_path / "m").to_pylist()
        pairs = [(row["src"], row["dst"] + apart) for row in rows]
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
        assert [row["score"] for row in rows] == approx([allowed[p] for p in pairs], abs=1e-3)
        assert least * optimum < sum(allowed[pair] for pair in pairs) < 1.0001 * optimum
        monkeypatch.setattr(matching, "OPTIMAL_TO_NODES", 0)
        monkeypatch.setattr(matching, "OPTIMAL_TO_SCORES", 0)


def test_two_sides_already_have_a_direction(tmp_path):
    edges, flags = triples()[0], {"bipartite": True, "dim": 8, "steps": 4}
    for name, directed in {"plain": False, "directed": True}.items():
        biggae.fit(edges, tmp_path / name, directed=directed, **flags)
    assert pq.read_table(tmp_path / "directed").equals(pq.read_table(tmp_path / "plain"))
