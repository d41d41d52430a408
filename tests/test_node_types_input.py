"""From files and objects with several kinds of node to a graph, and its split."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import biggae
from biggae.graph import Graph
from tests.helpers import (
    BUYS,
    HAS,
    KNOWS,
    cli,
    feature_matrix,
    named_edges,
    needs_dgl,
    prepared,
    refusal,
    shop,
    turned,
)

TOML = """
[nodes.user]
file = "user.parquet"

[nodes.item]
file = "item.csv"
names = "name"

[[edges]]
file = "buys.csv"
relation = "buys"
src-type = "user"
dst-type = "item"
target = true

[[edges]]
file = "knows.csv"
relation = "knows"
src-type = "user"
dst-type = "user"

[[edges]]
file = "has.csv"
relation = "has"
src-type = "item"
dst-type = "tag"
"""
EDGES = {key: table for key, table in shop().items() if isinstance(key, tuple)}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """In a folder other than the current one."""
    monkeypatch.chdir(tmp_path)
    (folder := Path("data")).mkdir()
    for key, table in EDGES.items():
        table.to_csv(folder / f"{key[1]}.csv", index=False)
    shop()["user"].to_parquet(folder / "user.parquet")
    shop()["item"].to_csv(folder / "item.csv", index=False)
    (folder / "graph.toml").write_text(TOML)
    return folder


def in_one_table(tables):
    return pd.concat(t.assign(a=a, how=how, b=b) for (a, how, b), t in tables.items())


def test_every_edge_keeps_its_types_though_the_ids_collide(shop_graph):
    expected = {
        (a, *((min(u, v), how, b, max(u, v)) if a == b else (u, how, b, v)))
        for (a, how, b), table in EDGES.items()
        for u, v in table.to_numpy().tolist()
        if (a, u) != (b, v)
    }
    assert named_edges(shop_graph) == expected
    assert {edge[2] for edge in named_edges(shop_graph, "val", "test")} == {"buys"}
    for split in ("val_negatives", "test_negatives"):
        assert not named_edges(shop_graph, split) & expected
        src, dst, _ = shop_graph.pairs(split)
        assert shop_graph.schema.src.holds(src).all() and shop_graph.schema.dst.holds(dst).all()


def test_each_type_has_its_own_columns_of_the_features(shop_graph):
    x, types = feature_matrix(shop_graph), shop_graph.node_types
    used = {ntype.name: (x[ntype.nodes] != 0).any(axis=0) for ntype in types}
    assert not used["tag"].any() and not (used["user"] & used["item"]).any()
    assert (used["user"].sum(), used["item"].sum()) == (10 + 3, 1 + 3)  # two regions and a constant


def test_a_toml_file_gives_the_graph_that_tables_do(files, shop_graph):
    assert prepared(Path("g"), files / "graph.toml", test=0.2).hash == shop_graph.hash
    assert "reusing" in cli("prepare", files / "graph.toml", "-o", "g", "--test=0.2").stderr
    EDGES[HAS][1:].to_csv(files / "has.csv", index=False)
    assert "other input" in refusal("prepare", files / "graph.toml", "-o", "g", "--test=0.2")


def test_one_table_with_type_columns_gives_it_too_in_any_order_and_direction(tmp_path):
    expected = prepared(tmp_path / "tables", EDGES)
    table = in_one_table(EDGES).sample(frac=1, random_state=0)
    some = turned(table[:200]).rename(columns={"a": "b", "b": "a"})
    columns = {"src_type": "a", "dst_type": "b", "relation": "how"}
    assert prepared(tmp_path / "g", pd.concat([table[200:], some]), **columns).hash == expected.hash


def test_one_node_table_serves_all_types(tmp_path):
    nodes = {"item": shop()["item"][["id", "price"]], "user": shop()["user"][["id", "features"]]}
    whole = pd.concat(table.assign(type=ntype) for ntype, table in nodes.items())
    assert (
        prepared(tmp_path / "a", EDGES, nodes=whole).hash
        == prepared(tmp_path / "b", EDGES | nodes).hash
    )


def hetero_data(edges, features):
    """What biggae asks of PyG's HeteroData, whose stores are mappings."""

    class Store(dict):
        num_nodes = property(lambda self: len(self["x"]))

    return SimpleNamespace(
        node_items=lambda: [(ntype, Store(x=x)) for ntype, x in features.items()],
        edge_items=lambda: [(key, Store(edge_index=ends)) for key, ends in edges.items()],
    )


def heterograph(edges, features):
    import dgl

    graph = dgl.heterograph({key: tuple(ends) for key, ends in edges.items()})
    graph.ndata["feat"] = features
    return graph


@pytest.mark.parametrize("make", [hetero_data, pytest.param(heterograph, marks=needs_dgl)])
def test_other_libraries_graphs_give_the_graph_that_tables_do(tmp_path, make):
    users, edges = shop()["user"][["id", "features"]], {key: EDGES[key] for key in (BUYS, KNOWS)}
    x = torch.tensor(np.stack(users["features"]), dtype=torch.float32)
    ends = {key: torch.tensor(table.to_numpy().T) for key, table in edges.items()}
    items = {"id": np.arange(150), "features": list(x[:150].numpy())}
    expected = prepared(tmp_path / "tables", edges | {"user": users, "item": pd.DataFrame(items)})
    found = prepared(tmp_path / "g", make(ends, {"user": x, "item": x[:150]}))
    assert named_edges(found, "train") == named_edges(expected, "train")
    np.testing.assert_allclose(feature_matrix(found), feature_matrix(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('src-type = "item"', 'scr-type = "item"', ["number 3", "'scr-type'", "write 'src-type'"]),
        ('dst-type = "tag"', "", ["number 3", "no dst-type"]),
        ('file = "has.csv"', "", ["number 3", "no file"]),
        ('file = "has.csv"', 'file = "had.csv"', ["number 3", "had.csv", "relative"]),
        ("target = true", 'target = "yes"', ["number 1", "target", "true or false"]),
        ("target = true", "test = 0.2", ["number 1", "'test'", "top of the file"]),
        ("target = true", 'weight = "stars"', ["number 1", "weight", "'stars'"]),
        ("[nodes.item]", "[nodes.items]", ["[nodes.items]", "'item'"]),
        ('names = "name"', 'names = "title"', ["[nodes.item]", "'title'"]),
        ('relation = "has"', "relation = has", ["TOML", "line 24"]),
        ("[nodes.user]", 'time = "when"\n[nodes.user]', ["time", "'when'"]),
        ("[[edges]]", "[[edge]]", ["[[edges]]"]),
    ],
)
def test_a_mistake_in_the_toml_file_is_told_with_its_place_and_mend(files, right, wrong, said):
    (files / "graph.toml").write_text(TOML.replace(right, wrong))
    message = refusal("prepare", files / "graph.toml", "-o", "g")
    assert all(part in message for part in ["graph.toml", *said]), message
    assert "--" not in message and not Path("g").exists()


def test_a_types_name_stays_text(tmp_path):
    name = "../<b>up"
    graph = prepared(tmp_path / "in/g", {("user", "x", name): EDGES[BUYS]})
    biggae.train(graph.path, tmp_path / "in/run", steps=1, dim=4)
    assert {path.name for path in (tmp_path / "in").iterdir()} == {"g", "run"}
    assert set(biggae.load(tmp_path / "in/run").embeddings()["type"].to_pylist()) == {"user", name}


@given(st.sampled_from([0.5, 1]), st.booleans(), st.integers(0, 9))
def test_no_held_out_pair_stays_in_training_as_a_reverse_or_a_copy(
    tmp_path_factory, share, is_reversed, seed
):
    copy = EDGES[BUYS][:400].sample(frac=share, random_state=seed)
    twin = ("item", "sold to", "user") if is_reversed else ("user", "rates", "item")
    copy = turned(copy) if is_reversed else copy
    tables, path = {BUYS: EDGES[BUYS][:400], twin: copy}, tmp_path_factory.mktemp("twins") / "g"
    graph = prepared(path, tables, target="buys", split_seed=seed)

    def pairs(*splits):
        return {frozenset([edge[:2], edge[3:]]) for edge in named_edges(graph, *splits)}

    assert pairs("val", "test") and not pairs("val", "test") & pairs("train")
    assert len(graph.adjacency("all").indices) == 2 * (400 + len(copy))


def test_a_reverse_edge_type_is_no_second_target(tmp_path):
    reverse = {("item", "rev_buys", "user"): turned(EDGES[BUYS])}
    schema = prepared(tmp_path / "g", EDGES | reverse).schema
    assert {schema.relations[place] for place in schema.targets} == {"buys", "knows", "has"}


def test_with_times_no_later_context_reaches_training(tmp_path):
    rng = np.random.default_rng(0)
    timed = {key: EDGES[key].assign(at=rng.random(len(EDGES[key]))) for key in (BUYS, KNOWS)}
    graph = prepared(tmp_path / "g", EDGES | timed, target="buys", time="at")
    first = min(graph.table(split)["time"].to_numpy().min() for split in ("val", "test"))
    assert graph.table("train")["time"].to_numpy().max() <= first
    assert sum(edge[2] == "has" for edge in named_edges(graph, "train")) == len(EDGES[HAS])


def test_an_entrys_own_test_edges_are_held_out(files):
    EDGES[BUYS][:50].to_csv(files / "test.csv", index=False)
    (files / "graph.toml").write_text(TOML.replace("true", 'true\ntest-edges = "test.csv"'))
    biggae.prepare(files / "graph.toml", "g")
    expected = {("user", u, "buys", "item", v) for u, v in EDGES[BUYS][:50].to_numpy()}
    assert named_edges(Graph.open("g"), "test") == expected
    assert not named_edges(Graph.open("g"), "train") & expected


def test_a_reverse_is_known_by_the_users_own_test_edges_too(tmp_path):
    tables = {BUYS: EDGES[BUYS][:400], ("item", "sold to", "user"): turned(EDGES[BUYS])}
    graph = prepared(tmp_path / "g", tables, target="buys", test_edges=EDGES[BUYS][400:], val=0)
    assert graph.summary["train_edges"] == 2 * 400


def test_times_in_another_unit_get_a_warning(tmp_path, capsys):
    timed = {BUYS: EDGES[BUYS].assign(at=range(2000)), HAS: EDGES[HAS].assign(at="2020-01-01")}
    prepared(tmp_path / "g", timed, target="buys", time="at")
    assert "no time of 'has'" in capsys.readouterr().err
