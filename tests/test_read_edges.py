"""Edge lists as people publish and save them."""

import gzip
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from biggae.graph.folder import Graph
from biggae.io import text
from tests.helpers import all_ids, cli, id_pairs, real, refusal

NUMBERS = {frozenset(pair) for pair in [(1, 2), (2, 3), (30, 1)]}
TABLE = pa.table({"src": [1, 2, 30], "dst": [2, 3, 1]})


@pytest.fixture
def read(tmp_path):
    def read(content, *flags, name="edges.txt"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = cli("prepare", tmp_path / name, "-o", tmp_path / "g", "--val=0", "--test=0", *flags)
        assert found.status == 0, found.stderr
        read.said = found.stderr
        return Graph.open(tmp_path / "g")

    return read


@pytest.mark.parametrize(
    "content",
    [
        "src,dst\n1,2\n2,3\n30,1\n",
        "1,2\n2,3\n30,1",
        "1;2\n2;3\n30;1\n",
        "1\t2\r\n2\t3\r\n30\t1\r\n",
        "1 2\r2 3\r30 1\r",
        "   1    2\n 2 \t 3  \n30 1\n",
        "\ufeffSOURCE,Target\n1,2\n\n2,3\n,\n30,1\n\n",
        "1, 2\n2, 3\n30, 1\n",
        '"from","to"\n"1","2"\n"2","3"\n"30","1"\n',
        "# Nodes: 4 Edges: 3\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n# later\n30\t1\n",
        "% sym weighted\n% 3 4 4\n1 2  0.5 99\n2 3  1 98\n30 1  2 97\n",
        ":TYPE,:END_ID,since,:START_ID\nKNOWS,2,2001,1\nKNOWS,3,2002,2\nKNOWS,1,2003,30\n",
        "#id\tweight\tsource\ttarget\n7\t1\t1\t2\n8\t1\t2\t3\n9\t1\t30\t1\n",
        "left,right\n1,2\n2,3\n30,1\n",
        ",src,dst\n0,1,2\n1,2,3\n2,30,1\n",
        "sep=;\nsrc;dst\n1;2\n2;3\n30;1\n",
        "Exported links\n\nsrc,dst\n1,2\n2,3\n30,1\n",
        "src,dst\n1,2\n\ufeffsrc,dst\n2,3\n30,1\n",
        'src,dst,note\n1,2,"two\nlines"\n2,3,\n30,1,"a ""b"", c"\n',
        "1 2 {}\n2 3 {}\n30 1 {}\n",
        "1,2,\n2,3,\n30,1,\n",
        ",0,1\n0,1,2\n1,2,3\n2,30,1\n",
    ],
)
@pytest.mark.parametrize("block", [3, text.BLOCK])
def test_layouts_give_one_graph(read, content, block, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", block)
    assert id_pairs(read(content)) == NUMBERS


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("a:b\n1:2\n2:3\n30:1\n", ["--sep", ":"]),
        ("0,1\n1,2\n2,3\n30,1\n", ["--header"]),
        ("a,b,c,d\n9,1,9,2\n8,2,8,3\n7,30,7,1\n", ["--src", "B", "--dst", "4"]),
        ("#ID A\tID B\tx\n1\t2\tp\n2\t3\tq\n30\t1\tr\n", ["--src", "ID A", "--dst", "ID B"]),
        ("src,dst\n1,2\n2,3\n30,1\n".encode("utf-16"), ["--encoding", "utf-16"]),
    ],
)
def test_flags_override(read, content, flags):
    assert id_pairs(read(content, *flags)) == NUMBERS


def test_gzip(read):
    assert id_pairs(read(gzip.compress(b"1 2\n2 3\n30 1\n"), name="e.txt.gz")) == NUMBERS


def test_zip(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "e.zip", "w") as archive:
        archive.writestr("data/README.txt", "words")
        archive.writestr("data/links.csv", "1,2\n2,3\n30,1\n")
    assert id_pairs(read(None, name="e.zip")) == NUMBERS


@pytest.mark.parametrize("name", ["parts", "parts/*/*.parquet"])
def test_hive_folders_and_globs(read, tmp_path, name):
    for day, rows in enumerate([TABLE[:2], TABLE[:0], TABLE[2:]], 1):
        (tmp_path / f"parts/day={day}").mkdir(parents=True)
        pq.write_table(rows, tmp_path / f"parts/day={day}/part.parquet")
    (tmp_path / "parts/_SUCCESS").touch()
    graph = read(None, "--weight", "day", name=name)
    assert id_pairs(graph) == NUMBERS
    assert sorted(graph.table("train")["weight"].to_pylist()) == [1, 1, 3]


def test_a_part_that_lacks_a_column_is_named(tmp_path):
    (tmp_path / "parts").mkdir()
    pq.write_table(TABLE, tmp_path / "parts/a.parquet")
    pq.write_table(TABLE.select(["src"]), tmp_path / "parts/b.parquet")
    assert "b.parquet has no column 'dst'" in refusal(
        "prepare", tmp_path / "parts", "-o", tmp_path / "g"
    )


def test_matrix_market_keeps_nodes_without_edges(read):
    header = "%%MatrixMarket matrix coordinate real symmetric\n% note\n"
    graph = read(header + "31 31 3\n2 1 1.5\n3 2 1\n30 1 1\n", "--weight=weight", name="m.mtx")
    assert (id_pairs(graph), graph.num_nodes) == (NUMBERS, 31)
    assert sorted(graph.table("train")["weight"].to_pylist()) == [1, 1, 1.5]


@pytest.mark.parametrize("content", ["1 pp 2 30\n2 pd 3\n4\n", "1\tbinds to\t2\t30\n2\tpd\t3\n4\n"])
def test_sif(read, content):
    graph = read(content, name="net.sif")
    assert (id_pairs(graph), all_ids(graph)) == (NUMBERS, [1, 2, 3, 4, 30])


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("src,dst\n007,7\n7,8\n", ["007", "7", "8"]),
        ("src,dst\nNA,null\nnan,NA\n", ["NA", "nan", "null"]),
        ("src,dst\n1e3,1000\n+5,5\n", ["+5", "1000", "1e3", "5"]),
        ("-1,18\n9007199254740993,18\n", [-1, 18, 9007199254740993]),
        ("18446744073709551615,1\n", [1, 2**64 - 1]),
        ('src,dst\n"Doe, ""J""",Zoë\n', ['Doe, "J"', "Zoë"]),
        ("ann\tbob lee\nbob lee\tcy\n", ["ann", "bob lee", "cy"]),
        ("src,dst\n#a,#b\nc,#a\n#b,c\n", ["#a", "#b", "c"]),
    ],
)
def test_ids_stay_as_written(read, content, ids):
    assert all_ids(read(content)) == ids


@pytest.mark.parametrize("kind", [pa.int16(), pa.uint64(), pa.string(), pa.large_string()])
def test_parquet_ids_keep_their_type(read, tmp_path, kind):
    pq.write_table(TABLE.cast(pa.schema({"src": kind, "dst": kind})), tmp_path / "e.parquet")
    graph = read(None, name="e.parquet")
    assert graph.ids(graph.sides[0]).type == kind


def test_it_says_what_it_assumed_and_dropped(read):
    read("Source;Target;Kind\na;-;x\nb;-;x\nc;-;x\n-;a;x\nb;-;x\nc;c;x\n")
    for words in (
        "split by semicolons, with a header",
        "unused: 'Kind'",
        "1 reversed and 1 repeated pairs merged, 1 self loops dropped",
        "largest hubs: '-' (3)",
        "looks like a placeholder",
    ):
        assert words in read.said


def test_two_kinds_of_column_get_a_hint(read):
    read("".join(f"u{n},i{n % 3}\n" for n in range(12)))
    assert "give --bipartite" in read.said


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,b,c,d\n1,2,3,4\n5,6,7,8\n", ["--src and --dst", "1 | 2 | 3 | 4"]),
        ("hero,comic\nthor,saga\nhulk,tale\n", ["--header or --no-header", "hero,comic"]),
        ("src,dst\n1,2\n\n3,4,5\n", ["line 4", "3 fields"]),
        ("src,dst\n1,2\n# note\n3,\n", ["line 4", "'dst'", "empty id"]),
        ('src,dst\na,b\nc,"d\ne,f\n', ["line 3", "quote"]),
        ("src,dst\na,b\n#c,d\n", ["line 3", "comment or a row"]),
        ("src,dst\n1,2\n#N/A,3\n", ["line 3", "comment or a row"]),
        (",2\n2,3\n3,4\n", ["line 1", "--header or --no-header"]),
        ("src,dst\nZoë,b\n".encode("cp1252"), ["--encoding"]),
        ("", ["no rows"]),
        ("src,dst\n", ["no edges"]),
        ("src,dst\n1,1\n", ["no edges", "1 of them self loops"]),
        pytest.param("src,dst\n" + "a" * 5000 + ",b\n", ["line 2", "4,096 bytes"], id="long id"),
        pytest.param("a" * 20_000_000, ["line 1", "8,388,608 characters"], id="long line"),
    ],
)
def test_what_is_wrong_or_ambiguous_gets_a_message(tmp_path, content, words):
    path = tmp_path / "edges.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    message = refusal("prepare", path, "-o", tmp_path / "g")
    assert all(word in message for word in ["edges.csv", *words]), message
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "name",
    [
        "p2p-Gnutella08.txt",
        "foodweb-baydry.konect",
        "USAir97.mtx",
        "marsden-edges.csv",
        "511145.protein.physical.links.v12.0.txt.gz",
        "cora.cites",
    ],
)
def test_published_files_have_their_known_counts(tmp_path, name):
    expected = json.loads(real("wild/expected.json").read_text())[name]
    path = real("wild") / name.replace("cora.cites", "cora.tgz")
    found = json.loads(cli("prepare", path, "-o", tmp_path / "g", "--json").stdout)
    found["undirected_edges"], found["form"] = found["edges"], expected["form"]
    assert {key: found[key] for key in expected} == expected
