"""Answers with times: histories, repeats, unknown ids, `evaluate`, and the nightly update."""

import json
import re
import shlex
import shutil
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pytest import approx

import biggae
from biggae.rerank.past import PER_WAY, Past
from biggae.runs.folder import Run
from biggae.training.focus import places_of
from tests.helpers import ROOT, cli, prepared, read_embeddings, refusal
from tests.logs import KINDS, clicks

SIDES = {"bipartite": True, "time": "at"}
PAIRED = ["two-sided pair", "directed, repeats pair"]


@pytest.fixture(scope="module")
def timed_runs(timed_graphs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed-runs")
    with patch("biggae.rerank.folds.WANTED_EDGES", 300):
        for kind in (*KINDS, *PAIRED):
            decoder = "pair" if kind in PAIRED else "dot"
            graph = timed_graphs[kind.removesuffix(" pair")]
            biggae.train(graph.path, folder / kind, steps=16, dim=34, patience=0, decoder=decoder)
            assert Run.open(folder / kind).preset.decay
    return {run.name: run for run in folder.iterdir()}


def asking(kind):
    return {"relation": "buy"} if kind.startswith("relations") else {}


def scores_of(table):
    return dict(zip(table["dst"].to_pylist(), table["score"].to_pylist(), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_the_score_is_the_inner_product_of_what_embed_writes(timed_runs, tmp_path, kind):
    sides = [{}, {}] if kind == "undirected" else [{"side": "src"}, {"side": "dst"}]
    for name, side in zip("ab", sides, strict=True):
        biggae.embed(timed_runs[kind], tmp_path / f"{name}.parquet", **side, **asking(kind))
    src, dst = (dict(zip(*read_embeddings(tmp_path / f"{n}.parquet"), strict=True)) for n in "ab")
    found = scores_of(biggae.load(timed_runs[kind]).recommend([9], **asking(kind)))
    assert found == approx({node: src[9] @ dst[node] for node in found}, abs=1e-3)


@pytest.mark.parametrize("kind", [*KINDS, *PAIRED])
def test_a_model_answers_as_its_run_and_a_known_event_changes_nothing(timed_runs, tmp_path, kind):
    biggae.export(timed_runs[kind], tmp_path / "model")
    of_run, model = biggae.load(timed_runs[kind]), biggae.load(tmp_path / "model")
    graph, ask = Run.open(timed_runs[kind]).graph, asking(kind) | {"explain": True}
    usual = of_run.recommend([9], **ask)
    assert model.recommend([9], **ask).equals(usual) and model.space == of_run.space
    log = pd.DataFrame(clicks(again=0.4 * graph.repeats))
    log["at"] //= 4000 if kind == "two-sided, repeats" else 1
    again = model.recommend(history=log[log.src == 9][:3].drop(columns="strength"), **ask)
    assert scores_of(again) == approx(scores_of(usual), abs=2e-3)
    fresh = [("new", 30, 5), ("new", 36, 7)]
    assert model.recommend(history=fresh, **ask).equals(of_run.recommend(history=fresh, **ask))


@pytest.mark.parametrize("kind", ["two-sided, repeats", "relations, repeats"])
def test_a_history_gives_the_list_of_a_graph_that_holds_it(timed_runs, tmp_path, kind):
    """Under --repeats an item's vector is its own row, so the history is all that moves."""
    run, ask = timed_runs[kind], asking(kind) | {"popularity": 0}
    rows = {"src": [9, 9, 9], "dst": [30, 31, 30], "at": [3, 99_999, 100_001]}
    rows |= {"kind": ["view", "buy", "view"], "strength": [1.2] * 3}
    later = prepared(tmp_path / "later", rows, append_to=Run.open(run).graph.path)
    biggae.export(run, tmp_path / "model", graph=later.path)
    expected = scores_of(biggae.load(tmp_path / "model").recommend([9], **ask))
    model = biggae.load(run)
    assert scores_of(model.recommend(history=rows, **ask)) == approx(expected, abs=0.02)
    assert scores_of(model.recommend([9], **ask)) != approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", ["two-sided", "two-sided pair", "directed, repeats"])
def test_a_list_follows_the_last_click(timed_runs, kind):
    model = biggae.load(timed_runs[kind])

    def near(history, item, **flags):
        found = model.recommend(history=history, top=6, **flags)["dst"].to_numpy()
        return (abs(found - item) < 20).mean()

    assert near([("new", 60), ("new", 180)], 180) > near([("new", 180), ("new", 60)], 180)
    by_time = {"user": ["new", "new"], "item": [180, 60], "when": ["2024-03-02", "2024-03-01"]}
    assert near(by_time, 180, time="when") == near([("new", 60), ("new", 180)], 180)
    assert near([("new", 180, 9), ("new", 60, 2)], 180) == near([("new", 60), ("new", 180)], 180)


@pytest.mark.parametrize("kind", [*KINDS, *PAIRED])
def test_a_known_neighbour_is_an_answer_only_with_repeats(timed_runs, kind):
    log = pd.DataFrame(clicks(again=0.4 * ("repeats" in kind)))
    lists = biggae.load(timed_runs[kind]).recommend(range(50), top=3, **asking(kind)).to_pandas()
    known = len(lists.merge(log[["src", "dst"]].drop_duplicates())) / len(lists)
    assert known > 0.2 if "repeats" in kind else known == 0


def test_evaluate_tells_repeats_from_new_links_as_counting_does(timed_runs):
    run = timed_runs["directed, repeats"]
    found, graph = biggae.evaluate(run), Run.open(run).graph
    past = pd.concat(graph.table(split).to_pandas() for split in ("train", "val"))
    test = graph.table("test").to_pandas().sort_values("time").drop_duplicates("src")
    pairs = past.groupby(["src", "dst"], as_index=False).time.agg(["max", "size"])
    repeated = len(test.merge(pairs))
    assert f" {repeated} queries" in found["test"]["negatives"]["repeated"]
    assert f" {len(test) - repeated} queries" in found["test"]["negatives"]["new"]
    for name, keys in {"most_recent": ["max"], "most_frequent": ["size", "max"]}.items():
        lists = pairs.sort_values(keys, ascending=False)
        ranks = lists.assign(rank=lists.groupby("src").cumcount() + 1).merge(test)["rank"]
        assert found["baselines"][name]["mrr@20_repeated"] == approx((1 / ranks).mean(), abs=0.005)
    model = found["test"]
    parts = repeated * model["mrr@20_repeated"] + (len(test) - repeated) * model["mrr@20_new"]
    assert model["mrr@20_next"] == approx(parts / len(test))
    assert model["mrr@20_new"] > 2 * found["baselines"]["most_recent"]["mrr@20_new"]
    said = cli("evaluate", run).stdout
    assert "most recent first" in said and "most frequent first" in said


@pytest.mark.parametrize("kind", ["typed, repeats", "two-sided pair"])
def test_the_other_commands_take_a_timed_run(timed_runs, tmp_path, kind):
    assert biggae.report(timed_runs[kind], tmp_path / "report.html")["top_predictions"]["of"]
    model = biggae.load(timed_runs[kind])
    assert len(model.match()) and len(model.outliers(top=3)) == 3
    assert len(model.recommend(history=[(3, "new item")], side="dst", top=4)) == 4


def test_the_pair_decoder_sees_counts_recency_and_what_follows(timed_graphs):
    graph = timed_graphs["two-sided, repeats"]
    past, events, log = Past.of(graph, "train"), graph.events("train"), graph.table("train")
    sequences = np.split(graph.adjacency("train").indices[events.eids], events.indptr[1:-1])[:300]
    items, own = graph.schema.dst.nodes, log.to_pandas().query("src == 9")
    asked = np.stack([items * 0 + 9, items * 0 + 9, items])
    found = past.describe(past.nodes, asked, asked[:2] * 0, items < 0)[:, :PER_WAY]
    assert np.expm1(found[:, 0]) == approx([(own.dst == item).sum() for item in items], abs=1e-4)
    ages = {
        item: own.time[own.time > last].nunique()
        for item, last in own.groupby("dst").time.max().items()
    }
    assert found[:, 1] == approx([1 / (1 + ages.get(item, np.inf)) for item in items])
    follows = np.zeros(graph.num_nodes)
    for sequence, gap in ((sequence, gap) for sequence in sequences for gap in (1, 2, 3)):
        np.add.at(follows, sequence[gap:][sequence[:-gap] == sequences[9][-1]], 1 / gap)
    assert np.expm1(found[:, 6]) == approx(follows[items], abs=1e-4) and follows.any()
    assert follows.argmax() in past.proposals(past.nodes, np.array([9]))


@pytest.mark.parametrize("kind", ["two-sided", "weighted pair"])
def test_unknown_items_may_be_skipped(runs, kind):
    model, history = biggae.load(runs[kind]), [("new", 3), ("new", 11)]
    for clean, dirty in [
        ({"history": history}, {"history": [*history, ("new", "gone"), ("other", "gone")]}),
        ({"ids": [4], "candidates": [7, 8]}, {"ids": [4, 999], "candidates": [7, "gone", 8]}),
    ]:
        with pytest.raises(biggae.UserError, match="is not a"):
            model.recommend(**dirty)
        assert model.recommend(**dirty, unknown="skip").equals(model.recommend(**clean))


def test_an_unknown_query_gets_the_most_popular(runs, tmp_path):
    model, graph = biggae.load(runs["two-sided"]), Run.open(runs["two-sided"]).graph
    degrees = pd.Series(
        graph.adjacency("all").degrees[graph.schema.dst.nodes], graph.ids(graph.schema.dst)
    )
    best = degrees.sort_values(ascending=False, kind="stable")
    found = model.recommend([4, "nobody"], unknown="popular", top=3, explain=True).to_pandas()
    assert found.src.tolist() == ["4"] * 3 + ["nobody"] * 3
    assert found.popular.tolist() == [False] * 3 + [True] * 3
    assert found.dst.tolist() == [*scores_of(model.recommend([4], top=3)), *best.index[:3]]

    odd = best[best.index % 8 == 1].index
    limits = {"where": "label=1", "exclude": [(900, odd[0])], "top": 2, "unknown": "popular"}
    found = model.recommend(history=[(900, 5000), (901, 5000)], **limits).to_pydict()
    assert (found["src"], found["dst"]) == ([900, 900, 901, 901], [*odd[1:3], *odd[:2]])
    out = tmp_path / "links.csv"
    assert not cli("similar", runs["bare"], "-o", out, "--id=x", "--unknown=popular").status
    assert set(pd.read_csv(out).src) == {"x"}
    assert "--history" in refusal("recommend", runs["bare"], "-o", out, "--time=at")


@pytest.mark.parametrize("flags", [SIDES | {"repeats": True}, {"directed": True}])
def test_an_update_trains_on_every_new_edge_at_a_cost_that_follows_them(tmp_path, flags):
    log, at = pd.DataFrame(clicks(again=0.3)), tmp_path.joinpath
    prepared(at("g0"), log[:3400], val=0, test=0, **flags)
    biggae.train(at("g0"), at("r0"), dim=16, steps=5)
    steps = []
    for stop in (3600, 4200):
        graph = prepared(at(f"g{stop}"), log[3400:stop], append_to=at("g0"))
        with patch("biggae.training.update.places_of", wraps=places_of) as focus:
            found = biggae.train(graph.path, at(f"r{stop}"), init_from=at("r0"), batch_size=50)
        new = graph.summary["edges"] - Run.open(at("r0")).graph.summary["edges"]
        assert found["settings"]["focus"] == new == len(focus.call_args.args[1]["src"])
        steps.append(found["steps"] * 50 / new)
    assert steps == approx([2, 2], abs=0.3)

    run = Run.open(at("r4200"))
    places, train = run.checkpoints.read("focus")[0]["places"].numpy(), graph.adjacency("train")
    eids = graph.events("train").eids[places] if graph.repeats else places
    day = graph.pairs("train")[:2, graph.times("train") >= log["at"][3400]] if graph.timed else None
    assert len(places) == 2 * new and (day is None or np.isin(train.find(*day), eids).all())
    assert not run.weights()["table"].equal(run.weights("0")["table"])


def test_an_update_keeps_the_score_weights_even_where_it_validates(timed_runs, tmp_path):
    earlier = Run.open(timed_runs["two-sided"])
    prepared(tmp_path / "g", clicks(seed=1), append_to=earlier.graph.path, val=0.1)
    with patch("biggae.training.validation.IN_ORDER_AUC_WEIGHT", -50):  # which prefers others
        found = biggae.train(tmp_path / "g", tmp_path / "run", init_from=earlier.path, steps=2)
    assert found["validation"]["blend"] == approx(earlier.weights("latest")["blend"].tolist())


def test_events_of_pairs_that_an_earlier_run_knew_are_not_judged(tmp_path):
    log = pd.DataFrame(clicks()).drop_duplicates(["src", "dst"])
    prepared(tmp_path / "g0", log, bipartite=True, val=0, test=0)
    biggae.train(tmp_path / "g0", tmp_path / "r0", dim=8, steps=0)
    graph = prepared(tmp_path / "g1", log, repeats=True, **SIDES)
    biggae.train(graph.path, tmp_path / "r1", init_from=tmp_path / "r0", steps=0)
    assert biggae.evaluate(tmp_path / "r1")["test_edges_left_out"] == graph.summary["test_edges"]


def test_a_later_graph_may_lack_times(timed_runs, tmp_path, capsys):
    run, graph = timed_runs["undirected"], prepared(tmp_path / "g", clicks(seed=1))
    assert len(biggae.load(run, graph=graph.path).recommend([9])) == 10
    assert "all edges count alike" in capsys.readouterr().err
    biggae.train(graph.path, tmp_path / "run", init_from=run, steps=4, patience=0)
    assert biggae.evaluate(tmp_path / "run")["test"]["auc"] > 0.6


def test_a_history_without_times_is_recent_whoever_else_asks(timed_runs):
    model, rows = biggae.load(timed_runs["two-sided pair"]), [(999, 12), (999, 14)]
    alone, together = (model.recommend(history=rows + more).to_pandas() for more in ([], [(3, 50)]))
    assert alone.score.tolist() == approx(together[together.src == 999].score.tolist(), abs=1e-4)
    days = [(*row, np.datetime64("2024-01-01") + n) for n, row in enumerate(rows)]
    assert model.recommend(history=days)["dst"].to_pylist() == alone.dst.tolist()
    with pytest.raises(biggae.UserError, match="only some rows"):
        model.recommend(history=[rows[0], days[1]])


def test_the_pair_decoder_learns_where_all_times_are_equal(tmp_path, monkeypatch):
    monkeypatch.setattr("biggae.rerank.folds.WANTED_EDGES", 300)
    prepared(tmp_path / "g", clicks() | {"at": np.zeros(4200)}, repeats=True, **SIDES)
    biggae.train(tmp_path / "g", tmp_path / "run", dim=8, steps=2, decoder="pair")
    assert biggae.evaluate(tmp_path / "run")["test"]["auc"] > 0.8


def test_the_nightly_guide_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log = pd.DataFrame(clicks(again=0.3))[["src", "dst", "at"]].set_axis(
        ["user", "item", "at"], axis=1
    )
    log.loc[len(log) - 1, ["user", "item"]] = 5000, 6000  # who have met nothing else
    for name, rows in {
        "clicks": log[:3800],
        "monday": log[3800:4000],
        "tuesday": log[4000:],
    }.items():
        rows.to_csv(f"{name}.csv", index=False)
    results = {}
    for language, block in re.findall(
        r"```(\w+)\n(.*?)```", (ROOT / "docs/nightly.md").read_text(), re.S
    ):
        if language == "python":
            exec(block, {})
        for line in filter(None, block.splitlines() if language == "sh" else []):
            found = cli(*shlex.split(line)[1:], "--json")
            assert found.status == 0, found.stderr
            results[line.split()[1], line.split()[2]] = json.loads(found.stdout)
    first, second = (results["train", f"graph-{night}"] for night in (0, 2))
    assert second["settings"]["focus"] == 200 and second["steps"] < first["steps"] / 5
    assert second["space"] == first["space"] in capsys.readouterr().out

    before, after = (biggae.load(f"run-{night}") for night in (1, 2))
    lists = [model.recommend(range(300)).to_pandas()[["src", "dst"]] for model in (before, after)]
    assert second["moved"]["kept"] == approx(len(pd.merge(*lists)) / 3000, abs=0.002)
    assert second["moved"]["coverage"] == approx(lists[1].dst.nunique() / 241, abs=0.005)
    assert after.calibration == biggae.load("run-0").calibration is not None
    for name in ("model", "untrained-model"):
        assert biggae.load(name).recommend([5000], top=1, popularity=0)["dst"][0].as_py() == 6000

    for name in ("run-0", "graph-0", "run-1", "graph-1"):
        shutil.rmtree(name)
    assert biggae.train("graph-2", "run-2", init_from="run-1")["moved"] == second["moved"]
    biggae.embed("run-2", "z.parquet")
    assert pq.read_schema("z.parquet").metadata[b"biggae.space"].decode() == first["space"]
    assert biggae.train("graph-2", "fresh", steps=0)["space"] != first["space"]
