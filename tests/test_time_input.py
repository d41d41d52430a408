"""`prepare` with --time, --repeats and --append-to."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import biggae
from biggae.graph import ticks_of
from biggae.graph.folder import Graph
from biggae.graph.views import BeforeTest
from tests.helpers import all_ids, cli, feature_matrix, prepared, refusal, shop, turned
from tests.logs import KINDS, catalogue, clicks

SIDES = {"bipartite": True, "time": "at"}


def events_of(graph, *splits):
    ids, tables = all_ids(graph), map(graph.table, splits)
    rows = (row for table in tables for row in table.to_pylist())
    return Counter((ids[row["src"]], ids[row["dst"]], row["time"]) for row in rows)


def listed(frame):
    return Counter(set(zip(frame.src, frame.dst, frame["at"], strict=True)))


def test_ticks_are_in_the_order_of_the_times():
    times = np.array([-np.inf, -1e300, -2.5, -1e-300, -0.0, 0.0, 1e-300, 3, 1.7e18, np.inf])
    assert np.array_equal(np.sign(np.diff(ticks_of(times) / 4)), times[1:] > times[:-1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_nodes_events_are_its_stored_edges_in_order(timed_graphs, kind):
    graph = timed_graphs[kind]
    events, train = graph.events("train"), graph.adjacency("train")
    (src, dst), ticks = graph.pairs("train")[:2], ticks_of(graph.times("train"))
    rows, places = events.places(np.arange(graph.num_nodes))
    found = Counter(zip(rows, train.indices[events.eids], events.ticks, strict=True))
    both = np.append(src, dst), np.append(dst, src), np.tile(ticks, 2)
    assert found == Counter(zip(*both, strict=True))
    later = (events.ticks[1:] > events.ticks[:-1])[rows[1:] == rows[:-1]]
    assert np.array_equal(np.diff(events.moments[places])[rows[1:] == rows[:-1]], later)
    assert len(set(events.eids)) == len(train.indices)


def test_events_are_the_same_when_they_are_sorted_in_many_runs(tmp_path, monkeypatch):
    flags = SIDES | {"repeats": True, "weight": "strength"}
    whole = prepared(tmp_path / "a", clicks(again=0.4), **flags)
    expected = whole.events("all")
    for module in ("io.spill", "graph.events", "graph.folder"):
        monkeypatch.setattr(f"biggae.{module}.RUN_LENGTH", 512)
    parts = prepared(tmp_path / "b", clicks(again=0.4), **flags)
    assert parts.hash == whole.hash
    for name in ("indptr", "eids", "ticks", "weights"):
        np.testing.assert_allclose(getattr(parts.events("all"), name), getattr(expected, name))


def test_with_repeats_the_newest_events_are_held_out_and_their_pairs_stay(tmp_path):
    log = pd.DataFrame(clicks(again=0.5))
    graph = prepared(tmp_path / "g", pd.concat([log, log[:50]]), repeats=True, **SIDES)
    assert events_of(graph, "train", "val", "test") == listed(log)
    assert graph.summary["duplicates"] >= 50
    times = [graph.times(split) for split in ("train", "val", "test")]
    assert times[0].max() <= times[1].min() and times[1].max() <= times[2].min()
    assert 0.3 < graph.adjacency("train").contains(*graph.pairs("val")).mean() < 0.8


def test_given_events_leave_by_their_time_alone(tmp_path):
    log = pd.DataFrame(clicks(again=0.5))
    last = log.groupby("src").tail(1)
    flags = SIDES | {"repeats": True, "val": 0}
    for name, edges in {"with": log, "without": log.drop(last.index)}.items():
        graph = prepared(tmp_path / name, edges, test_edges=last, **flags)
        assert events_of(graph, "test") == listed(last)
        assert events_of(graph, "train") == listed(log) - listed(last)
    with pytest.raises(biggae.UserError, match="--test-edges has none"):
        prepared(tmp_path / "g", log, test_edges=last[["src", "dst"]], **flags)


def test_given_edges_without_times_come_last(tmp_path):
    given = {"val_edges": [(0, 1000)], "test_edges": [(0, 1001)]}
    graph = prepared(tmp_path / "g", clicks(), **SIDES, **given)
    assert graph.times("train").max() < graph.times("val")[0] < graph.times("test")[0] < 100_001


@pytest.mark.parametrize("in_the_list", [True, False])
def test_context_from_after_the_users_own_test_edges_stays_out(tmp_path, in_the_list):
    buys = pd.DataFrame(clicks()).drop_duplicates(["src", "dst"])[["src", "dst", "at"]]
    tables = {("user", "buys", "item"): buys if in_the_list else buys[buys["at"] < 80_000]}
    tables["user", "views", "page"] = pd.DataFrame(clicks(seed=1))[["src", "dst", "at"]]
    late = buys[buys["at"] >= 80_000]
    graph = prepared(tmp_path / "g", tables, time="at", target="buys", val=0, test_edges=late)
    assert graph.times("train").max() <= late["at"].min() < graph.times("withheld").min()


@pytest.mark.parametrize("split_by", [None, "source"])
@pytest.mark.parametrize("columns", [["src", "dst"], ["src", "dst", "at"]])
def test_a_reverse_gives_no_event_away(tmp_path, columns, split_by):
    buys = pd.DataFrame(clicks(again=0.3))[["src", "dst", "at"]]
    tables = {("user", "buys", "item"): buys, ("item", "to", "user"): turned(buys[columns])}
    flags = {"time": "at", "repeats": True, "target": "buys", "split_by": split_by}
    graph = prepared(tmp_path / "g", tables, **flags)
    train, test = graph.table("train").to_pandas(), graph.table("test").to_pandas()
    copies = turned(train[train.relation == graph.schema.relations.index("to")])
    both = copies.merge(test, on=["src", "dst"])
    assert len(both) > 50 and (both.time_x < both.time_y).all() and copies.time.min() >= 0


def test_what_precedes_the_test_holds_none_of_it(tmp_path):
    log = pd.DataFrame(clicks())
    same = {"val_edges": log[4000:], "test_edges": log[4000:]}
    graph = prepared(tmp_path / "a", log[:4000], repeats=True, **SIDES, **same)
    assert BeforeTest(graph).events("train").ticks.max() < ticks_of(graph.times("test")).min()
    again = pd.concat([log, log[3600:3700].assign(at=200_000, strength=1000.0)])
    graph = prepared(tmp_path / "b", again, weight="strength", **SIDES)
    assert (
        BeforeTest(graph).adjacency("train").weights.max()
        < 10
        < graph.table("val")["weight"].to_numpy().max()
    )


def test_other_times_make_another_graph_but_an_older_hash_still_fits(tmp_path):
    log = clicks()
    first = prepared(tmp_path / "a", log, **SIDES)
    second = prepared(tmp_path / "b", log | {"at": log["at"] * 2}, **SIDES)
    assert not second.is_known_by(first.hash)
    assert second.is_known_by(first.manifest["hash_without_times"])


APPENDED = {
    "plain": {},
    "weights": {"weight": "strength", "min_weight": 0.7, "time": "at", "one_side": True},
    "repeats": SIDES | {"repeats": True, "weight": "strength"},
    "relations": {"directed": True, "relation": "kind", "time": "at", "repeats": True},
    "type columns": {"src_type": "a", "dst_type": "b", "relation": "kind", "time": "at"},
}


@pytest.mark.parametrize("flags", APPENDED.values(), ids=APPENDED)
def test_appending_gives_the_graph_of_all_the_rows(tmp_path, flags):
    log = pd.DataFrame(clicks(again=0.3)).assign(strength=lambda t: (4 * t.strength).round() / 4)
    log = log.assign(src=log.src.map("u{}".format), dst=log.dst.map("u{}".format))
    log = log.assign(a="user", b="item") if "src_type" in flags else log
    log.loc[len(log) - 1, "dst"] = "new"
    log[:3000].to_parquet(tmp_path / "0.parquet")
    biggae.prepare(tmp_path / "0.parquet", tmp_path / "0", **flags)
    for night, rows in enumerate([log[3000:3600], log[3600:]], 1):
        rows[rows.columns[::-1]].to_csv(day := tmp_path / f"{night}.csv", index=False)
        found = biggae.prepare(day, tmp_path / str(night), append_to=tmp_path / str(night - 1))
    assert found["appended_rows"] == len(log) - 3600
    assert found["hash"] == biggae.prepare(log, tmp_path / "all", val=0, test=0, **flags)["hash"]


def test_appending_keeps_the_node_tables_and_takes_a_new_one(tmp_path):
    log, items = pd.DataFrame(clicks()), pd.DataFrame(catalogue())
    log, items = log.rename(columns={"dst": "sku"}), items.rename(columns={"id": "sku"})
    items = items.assign(title=[f"thing {n % 9} of {n % 7}" for n in items.sku], tags="a|b")
    items = items.assign(vector=list(np.eye(3)[items.sku % 3]), label=items.sku % 2, note=items.sku)
    flags = SIDES | {"features": "x,vector", "text": "title", "tags": "tags", "names": "title"}
    flags |= {"non_edges": [(0, 299)], "src": "src", "dst": "sku"}
    before = prepared(tmp_path / "0", log[:4000], dst_nodes=items, **flags)
    after = prepared(tmp_path / "1", log[4000:], append_to=before.path)
    assert (
        after.hash == prepared(tmp_path / "all", log, dst_nodes=items, val=0, test=0, **flags).hash
    )
    columns = [graph.columns(graph.schema.dst).to_pydict() for graph in (before, after)]
    assert columns[0] == columns[1]

    stranger = prepared(tmp_path / "2", log[-1:].assign(sku=999), append_to=after.path)
    assert not feature_matrix(stranger)[-1].any() and feature_matrix(stranger)[-2].any()
    anew = prepared(
        tmp_path / "3", log[4000:], append_to=before.path, dst_nodes=items.assign(x=0.5)
    )
    assert anew.columns(anew.schema.dst)["x"].unique().to_pylist() == [0.5]


def test_with_node_types_a_plain_file_is_of_the_target(tmp_path):
    tables, buys = shop(), ("user", "buys", "item")
    flags, day = {"target": "buys", "within": "region"}, tables[buys][-100:]
    before = prepared(tmp_path / "0", tables | {buys: tables[buys][:-100]}, **flags)
    whole = prepared(tmp_path / "all", tables, val=0, test=0, **flags)
    assert prepared(tmp_path / "1", day, append_to=before.path).hash == whole.hash
    assert prepared(tmp_path / "2", {buys: day}, append_to=before.path).hash == whole.hash
    assert prepared(tmp_path / "4", day[:0], append_to=tmp_path / "1").hash == whole.hash
    with pytest.raises(biggae.UserError, match="no relation of the graph"):
        prepared(tmp_path / "3", {("user", "likes", "item"): day}, append_to=before.path)


def test_one_days_dates_are_read_in_the_order_of_the_graphs(tmp_path):
    (tmp_path / "0.csv").write_text("src,dst,at\na,b,30/03/2024\nb,c,31/03/2024\n")
    (tmp_path / "1.csv").write_text("src,dst,at\na,c,01/04/2024\n")
    biggae.prepare(tmp_path / "0.csv", tmp_path / "0", time="at", val=0, test=0)
    graph = prepared(tmp_path / "1", tmp_path / "1.csv", append_to=tmp_path / "0")
    assert np.diff(np.sort(graph.times("train"))).tolist() == [86_400, 86_400]


def test_mistakes_are_named_and_change_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = pd.DataFrame(clicks())
    for name, rows in {"0": log[:4000], "1": log[4000:], "bare": log[["src", "dst"]]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    assert "give --time" in refusal("prepare", "0.csv", "-o", "out", "--repeats")
    assert not cli("prepare", "0.csv", "-o", "g0", "--bipartite", "--time=at").status
    assert not cli("prepare", "1.csv", "-o", "g1", "--append-to=g0").status
    assert "reusing" in cli("prepare", "1.csv", "-o", "g1", "--append-to=g0").stderr
    before = Graph.open("g1").hash
    for file, flags, cause in [
        ("1.csv", "-o out --append-to=g1", "already holds"),
        ("0.csv", "-o out --append-to=g1", "already holds"),
        ("bare.csv", "-o out --append-to=g1", "no column 'at'"),
        ("1.csv", "-o out --append-to=g0 --repeats", "without --repeats"),
        ("1.csv", "-o out --append-to=g0 --weight=strength", "without --weight"),
        ("1.csv", "-o g1 --append-to=g1 --overwrite", "names the output"),
        ("1.csv", "-o out --append-to=nowhere", "does not exist"),
    ]:
        assert cause in refusal("prepare", file, *flags.split())
    log[:0].to_csv("empty.csv", index=False)
    log[:3].assign(at=1e12).to_csv("ms.csv", index=False)
    for night, file in enumerate(["empty.csv", "empty.csv", "ms.csv"], 1):
        found = cli("prepare", file, "-o", f"g{night + 1}", f"--append-to=g{night}")
        assert not found.status and ("share a unit" in found.stderr) == (file == "ms.csv")
    assert Graph.open("g1").hash == before and not (tmp_path / "out").exists()
