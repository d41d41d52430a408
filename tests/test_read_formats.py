"""The field's formats, doubtful columns, and numbers as people save them."""

import json
import sys
import tracemalloc
import uuid
from unicodedata import normalize

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import biggae
from biggae import config
from biggae.io.formats import FORMATS
from tests.helpers import all_ids, cli, id_pairs, prepared, real, refusal

WHOLE = {"val": 0, "test": 0}
EDGES = {frozenset(pair) for pair in [(1, 2), (1, 3), (2, 3), (3, 4)]}  # and 5 has none
OWN_PARSERS = {
    "a.adjlist": "# made by hand\n1 2 3\n2 3\n3 4\n5\n",
    "b.adjlist": "1,2,3\n2,3,\n3,4,\n5,,\n",
    "a.sif": "source\trelation\ttarget\n1\tpp\t2\t3\n2\tpd\t3\n3\tpp\t4\n5\n",
    "a.graph": "% note\n5 4\n2 3\n1 3\n% more\n1 2 4\n3\n\n",
    "a.metis": "5 4 011 2\n7 7 2 9 3 9\n7 7 1 9 3 9\n7 7 1 9 2 9 4 9\n7 7 3 9\n7 7\n",
    "a.gr": "c note\np sp 5 4\na 1 2 7\na 1 3 7\nc\na 2 3 7\na 3 4 7\n",
    "a.col": "p edge 5 4\ne 1 2\ne 1 3\ne 2 3\ne 3 4\n",
    "a.net": "*Network x\n*vertices 5\n*Arcs\n1 2 0.5 c Red\n*Edgeslist\n3 1 2 4\n",
    "a.csv": ",1,2,3,4,5\n1,0,1,1,0,0\n2,1,0,1,,0\n3,1,1,0,2.5,0\n4,0,0,2.5,0,0\n5,0,0,0,0,0\n",
    "a.mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n5 5 4\n2 1\n3 1\n3 2\n4 3\n",
    "train2id.txt": "5\n1 2 0\n1 3 0\n2 3 1\n3 4 0\n5 5 1\n",
    "a.edgelist": "1 2 {}\n1 3 {'w': 2, 'c': '#f00'}\n2 3 {'w': 1}\n3 4 {}\n5 5 {'c': 'a b'}\n",
    "a.dat": "1::2::a b\n1::3::c, d\n2::3::e\n3::4::f\n5::5::g\n",
    "a.txt": 'src;dst;w\n1;2;0,5\n1;3;"1"\n# note\n2;3;1\n3;4;1\n5;5;1\n',
}


def flags_for(name):
    return {"src": "1", "dst": "2"} if name == "a.dat" else {}


@pytest.mark.parametrize("name", OWN_PARSERS)
@pytest.mark.parametrize("saved", ["plain", "on Windows", "zst"])
def test_each_text_format_gives_the_same_graph(tmp_path, name, saved):
    text, path = OWN_PARSERS[name], tmp_path / (name + ".zst" * (saved == "zst"))
    with pa.output_stream(str(path)) as file:
        bom = "\ufeff" * (name != "a.mtx")
        file.write((bom + text.replace("\n", "\r\n") if saved == "on Windows" else text).encode())
    graph = prepared(tmp_path / "g", path, **flags_for(name), **WHOLE)
    assert (id_pairs(graph), all_ids(graph)) == (EDGES, [1, 2, 3, 4, 5])


@pytest.mark.parametrize("name", OWN_PARSERS)
@settings(max_examples=40)
@given(data=st.data())
def test_any_bytes_give_a_graph_or_a_message(tmp_path_factory, name, data):
    content, folder = bytearray(OWN_PARSERS[name].encode()), tmp_path_factory.mktemp("fuzz")
    pieces = st.binary(max_size=6) | st.sampled_from(
        [b"\n", b" ", b"*", b'"', b"0", b"-1", b"9" * 9, b"9" * 25, b"::", "é٣\u00a0".encode()]
    )
    for at, cut, piece in data.draw(
        st.lists(
            st.tuples(st.integers(0, len(content)), st.sampled_from([0, 1, 5, 99]), pieces),
            min_size=1,
            max_size=3,
        )
    ):
        content[at : at + cut] = piece
    (folder / name).write_bytes(content)
    tracemalloc.start()
    try:
        assert biggae.prepare(folder / name, folder / "g", **flags_for(name), **WHOLE)["edges"]
    except biggae.UserError as error:
        assert name in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**30


@pytest.mark.parametrize(
    "suffix", ["graphml", "gexf", "gml", "net", "adjlist", "jsonl", "feather", "arrows", "xlsx"]
)
def test_files_that_libraries_write(tmp_path, suffix):
    graph, path = (
        nx.relabel_nodes(nx.karate_club_graph(), lambda n: f"é{n}"),
        tmp_path / f"a.{suffix}",
    )
    frame = nx.to_pandas_edgelist(graph)
    if suffix == "arrows":
        with pa.ipc.new_stream(path, pa.table(frame).schema) as writer:
            writer.write(pa.table(frame))
    elif suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif suffix in ("feather", "xlsx"):
        {"feather": frame.to_feather, "xlsx": frame.to_excel}[suffix](path)
    else:
        getattr(nx, f"write_{suffix.replace('net', 'pajek')}")(graph, path)
    weight = None if suffix == "adjlist" else "weight"
    found = prepared(tmp_path / "g", path, weight=weight, **WHOLE)
    assert id_pairs(found) == set(map(frozenset, graph.edges))
    assert not weight or sum(found.table("train")["weight"].to_pylist()) == frame.weight.sum()
    path.write_bytes(path.read_bytes()[:-40] if suffix not in ("net", "adjlist") else b"\0")
    assert path.name in refusal("prepare", path, "-o", tmp_path / "cut")


def test_every_format_can_be_named():
    assert tuple(FORMATS) == config.FORMATS


@pytest.mark.parametrize(
    ("content", "flags", "sides"),
    [
        ("% bip unweighted\n1 1\n1 2\n2 1\n", [], [2, 2]),
        ("*Vertices 4 2\n*Edges\n1 3\n4 1\n2 3\n", [], [2, 2]),
        ("1 1 2\n2 1\n", ["--format=adjlist", "--bipartite"], [2, 2]),
        ("who,a,b\nx,1,1\ny,1,0\n", ["--format=matrix", "--bipartite"], [2, 2]),
        ("0 1 1\n1 0 1\n1 1 0\n", ["--format=matrix"], [3]),
        ("1,2,3\n0,1,1\n1,0,1\n1,1,0\n", ["--format=matrix"], [3]),
        ('"","V1","V2","V3"\n"1",0,1,1\n"2",1,0,1\n"3",1,1,0\n', ["--format=matrix"], [3]),
        ("from,to\nNew York\tRome\tOslo # two\nRome\tOslo\n", ["--format=adjlist"], [3]),
        ("1::2::3\n2::3\n", ["--format=adjlist", "--sep=::"], [3]),
        ("a\tinteraction\tb\nx\tpp\ty\tz\ny\tpp\tz\n", ["--format=sif"], [3]),
        (
            "*Vertices 4\n*Arcs\n1 3\n2 4\n1 4\n*Partition p\n*Vertices 4\n1\n",
            ["--bipartite"],
            [2, 2],
        ),
        ("1::1,2::2\n2::2,3::3\n1::1,3::3\n", [], [3]),
        ("id,parent_id,depth\n1,2,7\n2,3,8\n3,1,9\n", [], [3]),
        ("a,b,from,to\n1,2,1990,1999\n2,3,1991,1995\n3,1,1992,1996\n", [], [3]),
        ("home,away,score1,score2\n1,2,7,9\n2,3,8,6\n3,1,5,4\n", [], [3]),
        (
            "user_id:token\titem_id:token\tr:float\n1\t1\t5\n1\t2\t5\n2\t1\t5\n",
            ["--bipartite", "--weight=r"],
            [2, 2],
        ),
        ("userId,movieId\n1,2\n2,3\n1,3\n", ["--one-side"], [3]),
        ("Drug::1,Drug::2\nDrug::2,Drug::3\nDrug::1,Drug::3\n", [], [3]),
    ],
)
def test_sides(tmp_path, content, flags, sides):
    (tmp_path / "edges").write_text(content)
    found = cli("prepare", tmp_path / "edges", "-o", tmp_path / "g", "--json", *flags)
    assert json.loads(found.stdout)["edges"] == 3, found.stderr
    assert list(json.loads((tmp_path / "g/graph.json").read_text())["sides"].values()) == sides


def rows_of(*columns):
    return "".join(" ".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


RNG = np.random.default_rng(1)
U, V, FEW = RNG.integers(5000, size=3000), RNG.integers(5000, size=3000), RNG.integers(1, 11, 3000)
SMALL = RNG.integers(1, 200, (2, 3000))


@pytest.mark.parametrize(
    ("content", "mend"),
    [
        (rows_of(U, FEW, V), "--src 1 --dst 3"),
        (rows_of(np.sort(U), FEW, V), "--src 1 --dst 3"),
        (rows_of(U + 10**6, [f"_r{n}" for n in FEW], V + 2 * 10**6), "--src 1 --dst 3"),
        (rows_of(np.sort(U) + 1_600_000_000, U, V), "--src 2 --dst 3"),
        (rows_of(U + 1_600_000_000, U, V), "--src 2 --dst 3"),
        (rows_of(20 * np.sort(U), *SMALL), "--src 2 --dst 3"),
        ("0 1 1 0\n1 0 1 0\n1 1 0 1\n0 0 1 0\n", "--format matrix"),
        ("1 2 3\n2 3\n", "--format adjlist"),
        ("V1,V2,V3\n0,1,1\n1,0,0\n1,0,0\n", "--format matrix"),
        (rows_of(np.arange(3000) // 30 + 1, *SMALL), "--src 2 --dst 3"),
        (rows_of(U % 14, V % 55, SMALL[0] % 14), "--src 1 --dst 3"),
        ("5000 3000\n" + rows_of(U, V), "--header to skip it"),
        ("u,i,ts\n1,2,5\n2,3,6\n", "--bipartite"),
        ("customer_id,ProductID\n1,2\n2,3\n", "--bipartite"),
        ("p sp 2000000000 1\na 1 2 1\n", "declares 2,000,000,000 nodes"),
        ("p sp 3 3\na 1 2 1\n", "is it whole?"),
        ("*Vertices 3\n*Edges\n1 4\n", "line 3"),
    ],
    ids=lambda value: value[:16],
)
def test_a_doubtful_file_names_its_mend(tmp_path, content, mend):
    (tmp_path / "edges.txt").write_text(content)
    assert mend in refusal("prepare", tmp_path / "edges.txt", "-o", tmp_path / "g")


@pytest.mark.parametrize("order", [np.argsort(U), np.argsort(V), np.arange(3000)])
@pytest.mark.parametrize("more", [[FEW], [SMALL[0]], [FEW, U + 1_600_000_000], [FEW / 7]])
@pytest.mark.parametrize("ends", [(U, V), (U // 25, V // 25), (U, V // 100)])
def test_ids_before_a_weight_and_a_time_need_no_flag(tmp_path, order, more, ends):
    (tmp_path / "edges.txt").write_text(rows_of(*(column[order] for column in (*ends, *more))))
    try:
        found = id_pairs(prepared(tmp_path / "g", tmp_path / "edges.txt", **WHOLE))
    except biggae.UserError:
        assert len(set(more[0])) > 50  # weights that look like ids
    else:
        assert found == {frozenset(pair) for pair in zip(*ends, strict=True) if pair[0] != pair[1]}


@pytest.mark.parametrize(
    ("header", "doubted"),
    [
        ("userID,friendID", False),
        ("gene1,gene2", False),
        ("citing,cited", False),
        ("user_id,brand_id", True),
    ],
)
def test_only_two_unlike_names_get_a_warning(tmp_path, header, doubted):
    (tmp_path / "edges.csv").write_text(f"{header}\n1,2\n2,3\n")
    found = cli("prepare", tmp_path / "edges.csv", "-o", tmp_path / "g")
    assert (found.status, "--bipartite" in found.stderr) == (0, doubted)


def test_the_shared_cases_give_their_counts(tmp_path):
    mends = {"numeric-triples.txt": "--src 1 --dst 3", "time-first-contacts.dat": "--src 2 --dst 3"}
    mends |= {"baskets.txt": "--format adjlist --bipartite"}
    mends |= dict.fromkeys(
        ["ratings.csv", "headerless-ratings.data", "double-colon.dat", "typed-header.inter"],
        "--bipartite",
    )
    for name, expected in json.loads(real("../cases/expected.json").read_text()).items():
        command, mend = (
            ("prepare", real("../cases") / name, "--json", "-o"),
            mends.get(name, "").split(),
        )
        assert all(word in cli(*command, tmp_path / f"{name}-first").stderr for word in mend)
        found = json.loads(cli(*command, tmp_path / name, *mend).stdout)
        assert (found["nodes"], found["edges"]) == (expected["nodes"], expected["edges"]), name


@pytest.mark.parametrize(
    ("values", "ids"),
    [
        (
            pa.array([uuid.UUID(int=n).bytes for n in (1, 2)], pa.uuid()),
            [str(uuid.UUID(int=n)) for n in (1, 2)],
        ),
        (pa.array([b"\x00\xff", b"plain"]), ["0x00ff", "plain"]),
    ],
)
def test_uuid_and_binary_ids_become_text(tmp_path, values, ids):
    pq.write_table(pa.table({"src": values[:1], "dst": values[1:]}), tmp_path / "e.parquet")
    assert all_ids(prepared(tmp_path / "g", tmp_path / "e.parquet", nodes={"id": values})) == ids


def test_decimal_commas_and_slashed_dates_equal_the_clean_file(tmp_path):
    files = {
        "clean": "src,dst,w,at\n1,2,1000.5,2024-01-05 09:30\n2,3,0.25,2024-11-30\n"
        "3,4,12345.5,2023-02-01\n",
        "saved": "src;dst;w;at\n1;2;1 000,5;2024/1/5 9:30\n2;3;0,25;2024/11/30\n"
        "3;4;12.345,5;2023/02/01\n",
    }
    tables = []
    for name, content in files.items():
        (tmp_path / f"{name}.csv").write_text(content)
        tables.append(
            prepared(
                tmp_path / name, tmp_path / f"{name}.csv", weight="w", time="at", **WHOLE
            ).table("train")
        )
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("id;x\n1;1 000,5\n2;2 000,25\n3;3 000\n", None),
        ('id,x\n1,"1 000,5"\n2,"2 000,25"\n3,3 000\n', "is not a number"),
        ("id;x\n1;1,234\n2;7\n3;12,500\n", "decimal or a thousands comma"),
        ("id;x;y\n1;1.200;0,5\n2;7;1\n3;12;1\n", "decimal or a thousands point"),
        ("id;x\n1;1,5\n2;2.5\n3;1\n", "has a point"),
    ],
)
def test_a_column_of_local_numbers_is_read_or_refused(tmp_path, content, problem):
    (nodes := tmp_path / "nodes.csv").write_text(content)
    if problem:
        with pytest.raises(biggae.UserError, match=problem):
            prepared(tmp_path / "g", [(1, 2), (2, 3)], nodes=nodes)
    else:
        graph = prepared(tmp_path / "g", [(1, 2), (2, 3)], nodes=nodes)
        assert graph.columns(graph.sides[0])["x"].to_pylist() == [1000.5, 2000.25, 3000]


@pytest.mark.parametrize("twins", [("Zoë", normalize("NFD", "Zoë")), ("Ann Lee", "Ann\u00a0Lee")])
def test_ids_that_differ_in_normalisation_get_a_warning(tmp_path, twins):
    (tmp_path / "e.csv").write_text("src,dst\n{},a\n{},a\n".format(*twins))
    assert (
        "Unicode normalisation" in cli("prepare", tmp_path / "e.csv", "-o", tmp_path / "g").stderr
    )


def test_a_delta_table_is_what_its_log_says(tmp_path, monkeypatch):
    deltalake, table = pytest.importorskip("deltalake"), tmp_path / "table"
    deltalake.write_deltalake(
        table,
        pd.DataFrame({"src": [1, 2, 3], "dst": [2, 3, 4], "day": [1, 1, 2]}),
        partition_by="day",
    )
    assert len(id_pairs(prepared(tmp_path / "g", table))) == 3
    deltalake.DeltaTable(table).delete("src = 2")
    assert "other input" in refusal("prepare", table, "-o", tmp_path / "g")
    assert id_pairs(prepared(tmp_path / "h", table)) == {frozenset((1, 2)), frozenset((3, 4))}
    for inside in ("day=1", "*/*.parquet"):
        assert "name that folder" in refusal("prepare", table / inside, "-o", tmp_path / "i")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "delta extra" in refusal("prepare", table, "-o", tmp_path / "j")
