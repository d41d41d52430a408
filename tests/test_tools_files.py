"""Files as pandas, R, NetworkX, Gephi, spreadsheets, Delta Lake and biggae itself write them."""

import csv
import json
import struct
import zlib
from datetime import UTC, datetime

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import biggae
from biggae.graph.folder import Graph
from biggae.graph.ids import find_ids, find_sorted
from biggae.io import text
from biggae.io.spelling import as_whole_numbers, escaped, unescaped
from tests.helpers import all_ids, cli, feature_matrix, id_pairs, real, refusal

PATH = {frozenset(pair) for pair in [(1, 2), (2, 3)]}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    with open(name, "w", encoding="utf-8") as file:  # noqa: PTH123
        file.write(content)
    return name


def read(edges, *flags):
    found = cli("prepare", edges, "-o", "g", "--overwrite", "--val=0", "--test=0", *flags)
    assert found.status == 0, found.stderr
    read.said = found.stderr
    return Graph.open("g")


def refused(edges, *flags):
    return refusal("prepare", edges, "-o", "refused", *flags)


def stored(graph, column):
    return graph.table("train")[column].to_pylist()


def test_the_shared_cases_give_their_counts():
    folder = real("../cases/tools")
    flags = {
        "trailing-features.csv": ["--bipartite", "--time=timestamp"],
        "typed-ends.csv": ["--bipartite"],
        "month-first.csv": ["--time=when"],
        "networkx-default.edgelist": ["--weight=weight"],
        "triples.nt": ["--relation=predicate"],
        "ring.csv": ["--nodes", folder / "ring-features-without-ids.txt", "--missing=zero"],
    }
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        found = read(folder / name, *flags.get(name, [])).summary
        assert (found["nodes"], found["edges"]) == (expected["nodes"], expected["edges"]), name
    assert "--bipartite" in refused(folder / "typed-ends.csv")


@pytest.mark.parametrize(
    "spelt", ["100000.0", "100000.00", "1e+05", "1E+05", "1.0E5", "1.000000000000000000e+05"]
)
def test_a_whole_number_is_one_id_however_it_is_spelt(spelt):
    nodes = write("n.csv", f"id,x\n{spelt},5\n7.0,6\n-2,7\n")
    graph = read(write("e.csv", f"src,dst\n7,{spelt}\n100000,-2.0\n"), "--nodes", nodes)
    assert id_pairs(graph) == {frozenset((7, 100000)), frozenset((100000, -2))}
    assert all_ids(graph) == [-2, 7, 100000] and np.all(np.diff(feature_matrix(graph).T) < 0)
    known = graph.ids(graph.sides[0]).chunk(0)
    for find in (find_ids, find_sorted):
        assert find(pa.array([spelt, "7.5", "-2", "8.0"]), known).tolist() == [2, -1, 0, -1]


@given(st.lists(st.integers(-(10**14), 10**14)), st.sampled_from(["{}.0", "{:.18e}", "{}"]))
def test_floats_give_their_integers_back(numbers, form):
    written = pa.array([form.format(number) for number in numbers], pa.string())
    assert as_whole_numbers(written).to_pylist() == list(map(str, numbers))


def test_floats_among_codes_stay_text_and_rounded_ones_are_refused():
    assert all_ids(read(write("e.csv", "src,dst\n250,250.0\n250.1,250\n"))) == [
        "250",
        "250.0",
        "250.1",
    ]
    assert "'250.0' and '250' are two nodes" in read.said
    pq.write_table(pa.table({"src": ["1.0"], "dst": ["2.0"]}), "versions.parquet")
    assert all_ids(read("versions.parquet")) == ["1.0", "2.0"]
    for rounded in ("1.23457E+11", "9007199254740992.0", "1.2345678901234568e+18"):
        assert "may have lost digits" in refused(write("e.csv", f"src,dst\n1,{rounded}\n"))


def test_a_run_that_kept_floats_as_text_knows_them_in_a_later_graph():
    floats = [(f"{n}.0", f"{n + 1}.0") for n in range(9)]
    biggae.fit(floats, "z", dim=4, steps=0, val=0, test=0)
    later = read(write("e.csv", "".join(f"{a},{b}\n" for a, b in floats)))
    assert "10 nodes are known" in cli("embed", "z.run", "-o", "z", "--graph", later.path).stderr


@pytest.mark.parametrize(
    "content",
    [
        '"a" "b"\n"7" 1 2\n"4" 2 3\n',
        '"a"\t"b"\t"w"\n"3"\t1\t2\t5\n"9"\t2\t3\t5\n'.replace('"a"\t"b"', '"from"\t"to"'),
        "src,dst,comma_separated_list_of_features\n1,2,0.5,7,8\n2,3,0.5,7,8\n",
        "src,dst\n1,2,\n2,3,\n",
    ],
)
def test_a_header_with_fewer_names_than_the_rows_have_fields(content):
    assert id_pairs(read(write("e.txt", content))) == PATH


@pytest.mark.parametrize(
    "content",
    [
        "src,dst,weight\n1,2,0,5\n2,3,1,5\n",
        "node,neighbours\n1,2,3\n2,3,4\n",
        '"src","dst"\n"a","b",1\n"b","c",2\n',
        "src dst\n1 2 1\n2 9 2\n",
    ],
)
def test_other_short_headers_are_refused(content):
    assert "fields where" in refused(write("e.csv", content), "--header")


@pytest.mark.parametrize(
    "form", ["%m/%d/%Y %H:%M", "%d.%m.%Y %H:%M:%S", "%-m/%-d/%Y %-I:%M %p", "%d-%m-%Y %I:%M:%S %p"]
)
def test_a_day_past_12_anywhere_settles_the_order(form, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 3)
    parts = [(1, 2, 0), (3, 4, 12), (5, 6, 9), (7, 8, 23), (11, 12, 10), (9, 13, 13)]
    moments = [datetime(2024, *own, 30, tzinfo=UTC) for own in parts]
    rows = [f"{n},{n + 1},{moment.strftime(form)}\n" for n, moment in enumerate(moments)]
    graph = read(write("e.csv", "src,dst,at\n" + "".join(rows)), "--time=at")
    assert stored(graph, "time") == [moment.timestamp() for moment in moments]
    unsettled = write("e.csv", "src,dst,at\n" + "".join(rows[:-1]))
    assert "whether the day or the month" in refused(unsettled, "--time=at")


@pytest.mark.parametrize("last", ["13/01/2024", "02/31/2024"])
def test_a_date_that_goes_against_the_order_is_named(last):
    content = f"src,dst,at\n1,2,01/13/2024\n2,3,{last}\n"
    assert "line 3" in refused(write("e.csv", content), "--time=at")


@pytest.mark.parametrize(("delimiter", "name"), [(" ", "é"), ("\t", "New York"), (",", "a b")])
def test_networkxs_dictionaries_are_columns(delimiter, name):
    data = {"weight": np.float64(2.5), "colour": "dark #f00, or {so}", "gap": np.nan}
    nx.write_edgelist(
        nx.Graph([(name, "b", data), ("b", "c", {"weight": 4})]), "e", delimiter=delimiter
    )
    graph = read("e", "--weight=weight")
    assert id_pairs(graph) == {frozenset((name, "b")), frozenset("bc")}
    assert sorted(stored(graph, "weight")) == [2.5, 4] and "unused: 'colour'" in read.said


@pytest.mark.parametrize(
    "edge", [("New York", "Oslo", {"w": 1, "v": 2}), ((0, 0), (0, 1), {"w": 1})]
)
def test_networkxs_names_with_spaces_are_refused(edge):
    nx.write_edgelist(nx.Graph([edge]), "e")
    assert "is not two nodes and a dictionary" in refused("e")


@pytest.mark.parametrize("key", ["links", "edges"])
@pytest.mark.parametrize("indent", [None, 2])
def test_node_link_json(key, indent):
    graph = nx.DiGraph([(2, 1, {"value": 3}), (2, 3, {"value": 4})])
    graph.add_node(9)
    write("g.json", json.dumps(nx.node_link_data(graph, edges=key), indent=indent) + "\n")
    found = read("g.json", "--directed", "--weight=value")
    assert all_ids(found) == [1, 2, 3, 9] and stored(found, "weight") == [3, 4]
    assert found.pairs("train")[:2].tolist() == [[1, 1], [0, 2]]


def test_d3s_links_by_place():
    links = [{"source": 1, "target": 2}, {"source": 2, "target": 3}]
    content = {"nodes": [{"name": name} for name in "abcd"], "links": links}
    assert id_pairs(read(write("g.json", json.dumps(content)))) == PATH
    content["nodes"] = [{"id": name} for name in "abcd"]
    assert "none of its nodes" in refused(write("g.json", json.dumps(content)))


def test_n_triples():
    lines = [
        "# note",
        "<u:a> <u:p> _:b .",
        '<u:a> <u:name> "A \\"b\\" c"@en .',
        "_:b <u:q> <u:c> .",
    ]
    graph = read(write("g.nt", "\n".join(lines)), "--directed", "--relation=predicate")
    assert (all_ids(graph), graph.relations) == (["<u:a>", "<u:c>", "_:b"], ["<u:p>", "<u:q>"])
    assert graph.pairs("train").T.tolist() == [[0, 2, 0], [2, 1, 1]]
    assert "1 triples of g.nt end in a literal" in read.said
    assert "line 2" in refused(write("g.nt", "<u:a> <u:p> <u:b> .\n<u:a> <u:p>"))


@pytest.mark.parametrize(
    "header",
    ["x_id,x_type,y_id,y_type", "source,source_type,target,target_type", "id1,type1,id2,type2"],
)
def test_ids_that_collide_across_types(header):
    ends = "--src=1", "--dst=3"
    write("e.csv", f"{header}\n1,drug,1,gene\n2,drug,1,gene\n")
    assert "'1' is of 'drug', 'gene'" in refused("e.csv", *ends)
    assert [read("e.csv", *ends, f).num_nodes for f in ("--bipartite", "--one-side")] == [3, 2]
    write("e.csv", f"{header}\n1,drug,5,gene\n1,ill,6,gene\n")
    assert read("e.csv", *ends, "--bipartite") and "--src-type" in read.said
    assert read(write("e.csv", f"{header}\n1,drug,2,gene\n2,gene,3,\n"), *ends).num_nodes == 3


@pytest.mark.parametrize("first", [[0.5, 0.25, 1, 2], [0, 1, 0, 0]])
@pytest.mark.parametrize("missing", ["error", "zero"])
def test_a_feature_matrix_without_ids(first, missing):
    x, flags = np.c_[first, [1, 0, 1, 1]], ("--nodes=x.txt", f"--missing={missing}")
    np.savetxt("x.txt", x)
    assert feature_matrix(read(write("e.txt", "0 1\n2 3\n"), *flags)).tolist() == x.tolist()
    for edges in ("1 2\n3 4\n", "src dst\na b\nc d\n", "0 1\n1 2\n"):
        assert "numpy.save" in refused(write("e.txt", edges), *flags)


def test_missing_zero_does_not_hide_ids_that_match_nothing():
    edges, rows = write("e.txt", "0 1\n2 3\n"), "310 1\n250 0\n120 1\n2 1\n"
    assert "numpy.save" in refused(edges, "--nodes", write("x.txt", rows), "--missing=zero")
    read(edges, "--nodes", write("x.txt", "id x\n" + rows), "--missing=zero")
    assert "only 1 of 4 ids" in read.said


@pytest.mark.parametrize(
    "content",
    [
        "id,x,note\n1,1,\n2,0,\n3,1,\n",
        "id,x,\n1,1,\n2,0,\n3,1,\n",
        "id,x\n1,1,\n2,0,\n3,1,\n",
        "id,,x,label\n1,,1,\n,,,\n2,,0,\n3,,1,\n",
        "1,1,\n2,0,\n3,1,\n",
    ],
)
def test_a_blank_column_of_a_node_table_is_unused(content):
    graph = read(write("e.txt", "1 2\n2 3\n"), "--nodes", write("n.csv", content))
    assert feature_matrix(graph).tolist() == [[1], [0], [1]]


def test_rows_without_ids_are_counted_or_refused_and_never_shift_others():
    assert id_pairs(read(write("e.csv", "src,dst,w\n1,2,1\n,,7\n2,3,1\n"), "--weight=w")) == PATH
    assert "1 rows of e.csv have no ids" in read.said
    assert "line 3" in refused("e.csv", "--nodes", write("n.csv", "id,x\n1,1\n,9\n2,0\n3,1\n"))
    read("e.csv", "--nodes", write("n.csv", "id\n1\n2\n3\n4\nTotal\n"))
    assert "all ids are numbers but 'Total'" in read.said
    assert "line 5" in refused(write("e.csv", "src,dst,w\n1,2,1\n,,7\n\n2,,1\n"))


def workbook(sheets, hidden=()):
    book = pytest.importorskip("openpyxl").Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


NETWORK, OLD = [["src", "dst"], [1, 2], [2, 3]], [["src", "dst"], [7, 8]]


@pytest.mark.parametrize(
    ("sheets", "hidden"),
    [
        ({"Old edges": OLD, "Network": NETWORK}, ["Old edges"]),
        ({"Acknowledgements": [["Ann", "Bo"], ["Cy", "Di"]], "Network": NETWORK}, []),
        ({"Old edges": OLD, "Edges": NETWORK}, []),
        ({"Ledger": [[7, 8]], "My edges": NETWORK[1:]}, []),
        ({"Travel": [["from", "to"], [7, 8]], "AllEdges 2024": [["p", "q"], *NETWORK[1:]]}, []),
    ],
)
def test_which_sheet(sheets, hidden):
    assert id_pairs(read(workbook(sheets, hidden))) == PATH


def test_sheets_in_doubt_sheets_of_nodes_and_rows_of_errors():
    assert "'Old edges', 'Network'" in refused(workbook({"Old edges": OLD, "Network": NETWORK}))
    assert "call the right one" in refused(workbook({"Old edges": OLD, "Network": NETWORK[1:]}))
    people = [["id", "x"], [1, 1], [2, 0], [3, 1]]
    book = workbook({"Edges": [*NETWORK, *[["#N/A", "#REF!"]] * 2], "People": people})
    assert feature_matrix(read(book, "--nodes", book)).tolist() == [[1], [0], [1]]
    assert "skipping 2 rows of book.xlsx" in read.said


def graphml(body, keys=""):
    namespace = "http://graphml.graphdrawing.org/xmlns"
    return write("g.graphml", f'<graphml xmlns="{namespace}">{keys}{body}</graphml>')


@pytest.mark.parametrize("mark", ["", 'yfiles.foldertype="group"'])
def test_graphmls_nested_graphs_are_read_and_further_ones_refused(mark):
    inner = '<node id="8"><graph><node id="7"/><edge source="2" target="3"/></graph></node>'
    group = f'<node id="9" {mark}><graph>{inner}</graph></node>'
    body = f'<graph>{group}<edge source="1" target="2"/></graph>'
    graph = read(graphml(body))
    assert (id_pairs(graph), all_ids(graph)) == (PATH, [1, 2, 3, 7, 8, 9])
    assert "holds 2 graphs" in refused(graphml(body + body))


@pytest.mark.parametrize("scope", ['for="edge"', 'for="all"', ""])
def test_default_values(scope):
    key = f'<key id="w" {scope} attr.name="weight" attr.type="double"><default>4</default></key>'
    edges = '<edge source="1" target="2"/><edge source="2" target="3"><data key="w">2</data></edge>'
    assert stored(read(graphml(f"<graph>{edges}</graph>", key), "--weight=weight"), "weight") == [
        4,
        2,
    ]


def test_gephis_gexf_leaves_a_weight_of_one_unwritten():
    edges = '<edge id="0" source="1" target="2"/><edge id="1" source="2" target="3" weight="2"/>'
    root = f'<gexf xmlns="http://gexf.net/1.3"><graph><edges>{edges}</edges></graph></gexf>'
    assert stored(read(write("g.gexf", root), "--weight=weight"), "weight") == [1, 2]


@pytest.mark.parametrize(
    "ids", [["2024-01-01", "2024-01-01 09:30:00", "2024-02-03"], [1, 2**63 + 1, 2**64 - 1]]
)
def test_json_lines_keep_their_ids(ids):
    rows = [{"src": ids[0], "dst": ids[1], "w": 1e30}, {"src": ids[1], "dst": ids[2], "w": 0.5}]
    graph = read(write("e.jsonl", "\n".join(map(json.dumps, rows))), "--weight=w")
    assert (all_ids(graph), stored(graph, "weight")) == (ids, [1e30, 0.5])


UNDIRECTED = {
    "a.metis": "3 2\n2\n1 3\n2\n",
    "a.mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 2\n",
    "a.net": "*Vertices 3\n*Arcs\n*Edges\n1 2\n2 3\n",
    "a.col": "p edge 3 2\ne 1 2\ne 2 3\n",
    "out.a": "% sym unweighted\n1 2\n2 3\n",
    "snap.txt": "# Undirected graph: a.txt\n1\t2\n2\t3\n",
    "gephi.csv": "Source,Target,Type\n1,2,Undirected\n2,3,Undirected\n",
    "a.json": json.dumps(nx.node_link_data(nx.path_graph([1, 2, 3]), edges="links")),
    **{
        f"a.{form}": "\n".join(getattr(nx, f"generate_{form}")(nx.path_graph([1, 2, 3])))
        for form in ("graphml", "gexf", "gml")
    },
}


@pytest.mark.parametrize("name", UNDIRECTED)
def test_no_direction_is_invented(typed_runs, name):
    assert id_pairs(read(write(name, UNDIRECTED[name]))) == PATH
    assert "--directed" not in read.said
    assert "have no direction" in refused(name, "--directed")
    assert "have no direction" in refusal("score", typed_runs["directed"], name, "-o", "scores")


@pytest.mark.parametrize(
    ("content", "arcs"),
    [
        ("% asym unweighted\n2 1\n2 3\n", [[1, 0], [1, 2]]),
        ("p sp 3 2\na 2 1 1\na 2 3 1\n", [[1, 0], [1, 2]]),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n2 1\n2 3\n", [[1, 0], [1, 2]]),
        ("*Vertices 3\n*Arcs\n2 1\n*Edges\n2 3\n", [[1, 0], [1, 2], [2, 1]]),
    ],
)
def test_a_declared_direction_is_kept(content, arcs):
    assert read(write("e", content), "--directed").pairs("train")[:2].T.tolist() == arcs


def test_a_mix_of_directed_and_undirected_edges_is_refused():
    rows = "Source,Target,Type\n1,2,Directed\n2,3,Undirected\n"
    assert "have no direction" in refused(write("e.csv", rows), "--directed")
    inner = '<graph edgedefault="directed"><edge source="2" target="3"/></graph>'
    assert "mixes directed" in refused(graphml(f'<graph><node id="9">{inner}</node></graph>'))


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("e.txt", "1,2,7,{}\n2,3,7,{}\n", []),
        ("e.csv", "src;dst;w;note\n1;2;1.125;a 1,2\n2;3;1.250;b\n", ["--weight=w"]),
        (
            "e.jsonl",
            '{"graph": 1, "src": 1, "dst": 2, "at": "2020-01-01", "links": [{"a": 1}]}\n'
            '{"graph": 1, "src": 2, "dst": 3, "at": "2020-01-02T10:00:00Z", "links": []}\n',
            ["--time=at"],
        ),
    ],
)
def test_files_that_only_resemble_a_tools(name, content, flags):
    assert id_pairs(read(write(name, content), *flags)) == PATH


def test_repeated_ids_are_not_taken_for_a_feature():
    nodes = write("n.txt", "".join(f"{n // 2} {n}\n" for n in range(8)))
    assert "once each" in refused(write("e.txt", "0 1\n2 7\n"), "--nodes", nodes)


def test_two_declared_sides_are_not_merged_by_directed():
    assert read(write("out.a", "% bip\n1 1\n1 2\n"), "--directed").schema.sizes == [1, 2]


def test_edges_both_ways_between_two_sides_are_not_merged_by_directed():
    arcs = "*Vertices 3 1\n*Arcs\n1 2\n"
    assert read(write("one.net", arcs + "1 3\n"), "--directed").schema.sizes == [1, 2]
    assert "both directions" in refused(write("both.net", arcs + "3 1\n"), "--directed")


def test_a_folder_of_unlike_edge_lists(tmp_path):
    (tmp_path / "d").mkdir()
    write("d/part-0.csv", "src,dst\n1,2\n")
    write("d/part-1.csv", "dst,src\n2,3\n")
    assert id_pairs(read("d")) == PATH and "warning" not in read.said
    write("d/item_tags.csv", "src,dst\n1,2\n")
    assert read("d") and "an id that is in several of them becomes one node" in read.said
    write("d/item_tags.csv", "src,dst,rating\n1,2,5\n")
    assert "has no column 'rating'" in refused("d")
    assert id_pairs(read("d", "--src=src", "--dst=dst")) == PATH


def with_deletion_vector(folder, row):
    """As Spark deletes a row: the file stays, and the log points at a bitmap."""
    log = folder / "_delta_log"
    actions = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
    added = next(action["add"] for action in actions if "add" in action)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + struct.pack("<IIHHIH", 12346, 1, 0, 0, 16, row)
    sizes = struct.pack(">I", len(bitmap)), struct.pack(">I", zlib.crc32(bitmap))
    (path := folder / "deletion_vector.bin").write_bytes(b"\1" + bitmap.join(sizes))
    vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1, "cardinality": 1}
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 1}
    again = added | {"deletionVector": vector | {"sizeInBytes": len(bitmap)}}
    lines = map(json.dumps, [{"remove": removed}, {"add": again}])
    (log / f"{1:020}.json").write_text("\n".join(lines))


def test_delta_tables_with_deletion_vectors_or_column_mapping(tmp_path):
    deltalake, edges = pytest.importorskip("deltalake"), {"src": [1, 7, 2], "dst": [2, 8, 3]}
    features = {"delta.enableDeletionVectors": "true"}, {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake("edges", pa.table(edges), configuration=features[0])
    with_deletion_vector(tmp_path / "edges", 1)
    for node, x in ((3, 1), (2, 0), (1, 1)):
        row = pa.table({"id": [node], "x": [x]})
        deltalake.write_deltalake("nodes", row, mode="append", configuration=features[1])
    graph = read("edges", "--nodes=nodes")
    assert id_pairs(graph) == PATH and feature_matrix(graph).tolist() == [[1], [0], [1]]


@given(st.lists(st.text("'+-=@ a\t", max_size=4)))
def test_escaping_is_safe_and_can_be_undone(texts):
    safe = escaped(pa.array(texts, pa.string()))
    assert not any(own.lstrip().startswith(tuple("+-=@")) for own in safe.to_pylist())
    assert unescaped(safe).to_pylist() == texts


@pytest.mark.parametrize("resaved", [False, True])
def test_biggae_reads_its_own_csv(resaved):
    ids = [f"{mark}{n}" for n in range(6) for mark in "+-=@"] + ["'+0", "'+1"] * (not resaved)
    biggae.fit(
        list(zip(ids, ids[1:] + ids[:1], strict=True)), "z.csv", dim=4, steps=0, edges="train"
    )
    model = biggae.load("z.csv.run")
    biggae.recommend("z.csv.run", "links.csv", top=2)
    with open("links.csv", encoding="utf-8-sig") as file:  # noqa: PTH123
        assert all(row["src"][0] == row["dst"][0] == "'" for row in csv.DictReader(file))
    for name in ("links.csv", "z.csv") if resaved else ():
        pd.read_csv(name, dtype=str).to_csv(name, index=False)
    pairs, best = ["src", "dst"], model.recommend(top=4).to_pandas()
    assert (
        model.score("links.csv")
        .to_pandas()[pairs]
        .equals(best[best["rank"] <= 2][pairs].reset_index(drop=True))
    )
    first = best[best["rank"] <= 2][pairs]
    assert model.recommend(exclude="links.csv").equals(model.recommend(exclude=first))
    assert len(model.similar(top=1, candidates="z.csv")) == len(ids)
    assert "no vector" not in cli("evaluate", "z.csv.run", "--embeddings=z.csv").stderr
    assert resaved or all_ids(read("links.csv")) == sorted(ids)


@pytest.mark.parametrize("scale", [1e-320, 1e280])
def test_weights_of_any_scale_give_the_same_graph(scale):
    def weights(scale):
        rows = "".join(f"{n},{n + 1},{2**n * scale!r}\n" for n in range(4))
        return np.array(read(write("e.csv", rows), "--weight=3").adjacency("train").weights)

    assert weights(scale) == pytest.approx(weights(1))
    assert "line 2" in refused(write("e.csv", "1,2,1\n2,3,1e308\n"), "--weight=3")
