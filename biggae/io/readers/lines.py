"""The field's line formats: adjacency lists, NetworkX's, METIS, DIMACS, OpenKE, Pajek and SIF."""

import re
from ast import literal_eval
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.errors import UserError
from biggae.io.readers.base import File, numbered_nodes
from biggae.io.readers.tables import delimited
from biggae.io.source import Source, table_source
from biggae.io.text import BLOCK, text_blocks

COUNT = r"\d{1,18}"
HEADER_WORD = r"(?i)(interaction|relation(ship)?|edge|type|neighbou?rs)[ _]?(type)?$"
_NUMPY_SCALAR = re.compile(r"(?<=: )np\.\w+\(([^()]*)\)")
SPACES = r"\s+"


@dataclass(frozen=True)
class Lines:
    name: str
    text: pa.Array  # trimmed
    numbers: np.ndarray  # in the file, from 1

    @classmethod
    def of(cls, file: File, comment: str, keep_blank: bool = False) -> "Lines":
        blocks = (b for _, b in text_blocks(file.path, file.name, file.settings.encoding, BLOCK))
        whole = pa.array([block.removesuffix("\n") for block in blocks], pa.large_string())
        text = pc.utf8_trim_whitespace(pc.split_pattern(whole, "\n").flatten())
        lines = cls(file.name, text, np.arange(len(text)) + 1)
        lines = lines.at(~lines.match(comment if keep_blank else f"{comment}|^$"))
        if not len(lines.text):
            raise UserError(f"{file.name} has no rows")
        return lines

    def at(self, rows: np.ndarray | slice) -> "Lines":
        text = self.text[rows] if isinstance(rows, slice) else self.text.filter(rows)
        return Lines(self.name, text, self.numbers[rows])

    def match(self, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(self.text, pattern).to_numpy(zero_copy_only=False)

    def fields(self, separator: str = SPACES) -> pa.Array:
        return pc.split_pattern_regex(self.text, separator)

    def require(self, pattern: str, form: str) -> None:
        self.refuse(~self.match(f"^({pattern})$"), f"is not {form}")

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            self.fail(int(wrong.argmax()), problem)

    def fail(self, row: int, problem: str) -> NoReturn:
        shown = self.text[row].as_py()[:80]
        raise UserError(f"{self.name}, line {self.numbers[row]}: {shown!r} {problem}")


def adjacency_list(file: File) -> Source:
    """A node, then its neighbours: NetworkX's form, and LightGCN's user and items."""
    lines = Lines.of(file, r"^(#|%(\s|$)|[,;]+$)")
    text = pc.replace_substring_regex(lines.text, r"\s+#\s.*|[\s,;:]+$", "")
    lines, separator = replace(lines, text=text), r":?[\s,;]+"
    if file.settings.sep not in (None, " "):
        separator = rf"(\s*\Q{file.settings.sep}\E\s*)+"
    elif lines.match(r"[\t,;]").mean() > 0.5 and lines.match(r"\pL").any():  # names may hold spaces
        separator = r"(:\s)? *([\t,;]\s*)+|:\s+"
    lines = lines.at(slice(_has_header(file, lines, separator), None))
    lines.refuse(lines.match(r'(^|[\s,;])"'), "has quotes; drop them, and split the names by tabs")
    fields = lines.fields(separator)
    if not lines.match(r"^[-+]?\d*\.\d").any():
        problem = "has weights, which an adjacency list cannot; for an edge list give --format text"
        lines.refuse(lines.match(r"[\s,;][-+]?\d*\.\d+([\s,;]|$)|\{.*\}"), problem)
    nodes, targets = pc.list_element(fields, 0), pc.list_slice(fields, 1)
    return _from_lists(file, "an adjacency list", nodes, targets)


def networkx_edges(file: File) -> Source:
    """`write_edgelist`'s default: two nodes, and a dictionary whose keys become columns.

    NetworkX's own reader cuts a line at any `#`, and fails on the NumPy scalars that it writes.
    """
    lines = Lines.of(file, r"^#(\s|$|[^{]*$)")
    form = "two nodes and a dictionary; split names with spaces by tabs, or give --format text"
    lines.require(r"[^{]*[^{\w]\{.*\}", form)
    separator = re.escape(lines.text[0].as_py().partition("{")[0][-1])
    pattern = (
        f"(?P<src>[^{separator}]+){separator}+(?P<dst>[^{separator}]+){separator}+(?P<data>\\{{.*)"
    )
    lines.require(pattern, form)
    src, dst, written = pc.extract_regex(lines.text, pattern).flatten()
    written, records = written.dictionary_encode(), []
    for text in written.dictionary.to_pylist():
        try:
            record = literal_eval(_NUMPY_SCALAR.sub(r"\1", text).replace("': nan", "': None"))
            records.append({str(key): str(v) for key, v in record.items() if v is not None})
        except (ValueError, SyntaxError, TypeError, AttributeError, MemoryError, RecursionError):
            row = pc.index(written.indices, len(records)).as_py()
            lines.fail(row, "has no dictionary of plain values; write it with data=['weight']")
    keys = dict.fromkeys(key for record in records for key in record if key not in ("src", "dst"))
    columns = {
        key: pa.array([record.get(key) for record in records]).take(written.indices) for key in keys
    }
    table = pa.table({"src": src, "dst": dst} | columns)
    return replace(table_source(table, file.name, "NetworkX's edge list"), untyped=True)


def sif(file: File) -> Source:
    """Cytoscape's format: a node, an interaction type, then any number of targets."""
    lines = Lines.of(file, r"^[#%](\s|$)")
    separator = r" *\t\s*" if lines.match("\t").any() else " +"  # with tabs, names may hold spaces
    header = _has_header(file, lines, separator)
    if header and len(lines.fields(separator)[0]) > 3:  # the further columns are no targets
        return delimited(replace(file, settings=replace(file.settings, header=True)))
    lines = lines.at(slice(header, None))
    fields = lines.fields(separator)
    lines.refuse(pc.list_value_length(fields).to_numpy() == 2, "has no target; write A pp B")
    relations = pc.list_element(fields, 1) if getattr(file.settings, "relation", None) else None
    ends = pc.list_element(fields, 0), pc.list_slice(fields, 2)
    return _from_lists(file, "Cytoscape SIF", *ends, relations)


def _has_header(file: File, lines: Lines, separator: str) -> bool:
    if file.settings.header is not None:
        return file.settings.header
    first = lines.at(slice(1)).fields(separator)[0].as_py()
    return file.known(first) or any(re.match(HEADER_WORD, field) for field in first[1:2])


def _from_lists(
    file: File, layout: str, nodes: pa.Array, targets: pa.Array, relations: pa.Array | None = None
) -> Source:
    rows = pc.list_parent_indices(targets)
    between = {} if relations is None else {"interaction": relations.take(rows)}
    table = pa.table({"src": nodes.take(rows), **between, "dst": targets.flatten()})
    lone = nodes.filter(pc.not_equal(nodes, ""))
    return replace(table_source(table, file.name, layout), untyped=True, lone_ids=(lone, lone[:0]))


def metis(file: File) -> Source:
    """Counts and flags, then line k with node k's neighbours. The flags announce weights."""
    lines = Lines.of(file, "^%", keep_blank=True)
    lines.at(slice(1)).require(
        rf"{COUNT}\s+{COUNT}(\s+[01]{{1,3}}(\s+\d{{1,3}})?)?", "METIS's counts"
    )
    nodes, edges, flags, constraints = [*map(int, lines.text[0].as_py().split()), 0, 0][:4]
    skipped, stride = flags // 100 + flags // 10 % 10 * max(1, constraints), 1 + flags % 10
    numbers, lines = lines.numbers, lines.at(slice(1, None))  # a node's line is its place in these
    lines.at(slice(nodes, None)).require("", f"for one of the {nodes:,} nodes")
    lines.require(rf"({COUNT}(\s+{COUNT})*)?", "a list of whole numbers")
    lines = lines.at(~lines.match("^$"))
    lists = pc.list_slice(lines.fields(), skipped)
    lines.refuse(pc.list_value_length(lists).to_numpy() % stride > 0, "lacks an edge's weight")
    values = lists.flatten().cast(pa.int64()).to_numpy().reshape(-1, stride)
    rows = pc.list_parent_indices(lists).to_numpy()[::stride]
    src, dst = numbers.searchsorted(lines.numbers)[rows], values[:, 0]
    if len(dst) != 2 * edges:
        raise UserError(
            f"{file.name} declares {edges:,} edges, and lists {len(dst) / 2:,g}; is it whole?"
        )
    _check_range(lines, rows, dst, nodes)
    table = pa.table({"src": src, "dst": dst} | ({"weight": values[:, 1]} if stride == 2 else {}))
    once = table.filter(src < dst)
    return _counted(file, "METIS, ids from 1", once, nodes, undirected=True)


def dimacs(file: File) -> Source:
    """`p sp NODES EDGES`, then `a U V WEIGHT`, `e U V`, or as PACE has it `U V`."""
    lines = Lines.of(file, r"^(c|[nv]\s)")
    lines.at(slice(1)).require(rf"p\s+\S+\s+{COUNT}\s+{COUNT}", "DIMACS's line of counts")
    nodes, edges = map(int, lines.text[0].as_py().split()[2:])
    table = _edge_lines(lines.at(slice(1, None)), r"(?:[ae]\s+)?", nodes)
    if edges not in (len(table), len(table) / 2):  # some list both directions
        raise UserError(
            f"{file.name} declares {edges:,} edges, and lists {len(table):,}; is it whole?"
        )
    return _counted(file, "DIMACS, ids from 1", table, nodes, not lines.match(r"^a\s").any())


def openke(file: File) -> Source:
    """A count, then head, tail and relation."""
    lines = Lines.of(file, "^#")
    lines.at(slice(1)).require(COUNT, "OpenKE's count of triples")
    triples = lines.at(slice(1, None))
    triples.require(rf"{COUNT}\s+{COUNT}\s+{COUNT}", "a head, a tail and a relation")
    if int(lines.text[0].as_py()) != len(triples.text):
        lines.fail(0, f"is not the number of triples, {len(triples.text):,}; is it whole?")
    columns = triples.fields().flatten().cast(pa.int64()).to_numpy().reshape(-1, 3).T
    return table_source(pa.table(list(columns), ["head", "tail", "relation"]), file.name, "OpenKE")


def pajek(file: File) -> Source:
    """Ids are the vertices' labels if each has its own, and else their numbers."""
    lines = Lines.of(file, r"(?i)^(%|\*network)")
    lines.at(slice(1)).require(rf"(?i)\*vertices\s+{COUNT}(\s+{COUNT})?", "Pajek's *Vertices")
    nodes, first_side = [*map(int, lines.text[0].as_py().split()[1:]), 0][:2]
    attributes = np.flatnonzero(lines.match(r"(?i)^\*(partition|vector)"))  # of the vertices
    if len(attributes):
        later = lines.at(slice(attributes[0], None))
        later.refuse(later.match(r"(?i)^\*(edges|arcs)"), "is of a further network; save one alone")
        lines = lines.at(slice(attributes[0]))
    starts = np.flatnonzero(lines.match(r"^\*")).tolist()
    vertices, *sections = (lines.at(slice(a, b)) for a, b in pairwise([*starts, len(lines.text)]))
    tables = [_pajek_edges(section, nodes) for section in sections or [lines.at(slice(0))]]
    arcs = [section.match(r"(?i)^\*arcs")[0] for section in sections]
    undirected = not any(len(table) for table, arc in zip(tables, arcs, strict=False) if arc)
    if file.directed:  # among arcs, an edge runs both ways
        reverses = (table.rename_columns(["dst", "src", "weight"]) for table in tables)
        tables += [table for table, directed in zip(reverses, arcs, strict=False) if not directed]
    table = pa.concat_tables(tables, promote_options="default")
    ids = numbered_nodes(nodes, 1, len(table), file.name)
    labelled = pc.extract_regex(
        vertices.text[1:], rf'^(?P<n>{COUNT})\s+(?P<label>"[^"]+"|[^"\s]+)'
    ).drop_null()
    labels = pc.utf8_trim(labelled.field("label"), '"')
    if labelled.field("n").cast(pa.int64()).equals(ids) and len(pc.unique(labels)) == nodes:
        ids = labels
    src, dst = table["src"].to_numpy(), table["dst"].to_numpy()
    turned = len(np.unique(src > first_side)) > 1
    if first_side:
        src, dst = np.minimum(src, dst), np.maximum(src, dst)
        if ((src > first_side) | (dst <= first_side)).any():
            raise UserError(f"{file.name} declares two modes, and has an edge within one")
    table = table.set_column(0, "src", ids.take(src - 1)).set_column(1, "dst", ids.take(dst - 1))
    sides = (ids[:first_side], ids[first_side:]) if first_side else _lone(file, ids)
    source = table_source(table, file.name, "Pajek")
    source.two_sided, source.undirected, source.turned = bool(first_side), undirected, turned
    return replace(source, untyped=True, lone_ids=sides)


def _pajek_edges(section: Lines, nodes: int) -> pa.Table:
    title, body = section.at(slice(1)), section.at(slice(1, None))
    title.require(r"(?i)\*(edges|arcs)(list)?(\s.*)?", "*Edges, *Arcs, *Edgeslist or *Arcslist")
    if not title.match(r"(?i)^\*\w+list").any():
        return _edge_lines(body, "", nodes)
    body.require(rf"{COUNT}(\s+{COUNT})*", "a list of vertices")
    fields = body.fields().cast(pa.list_(pa.int64()))
    targets = pc.list_slice(fields, 1)
    rows = pc.list_parent_indices(targets).to_numpy()
    src, dst = pc.list_element(fields, 0).to_numpy()[rows], targets.flatten().to_numpy()
    _check_range(body, np.tile(rows, 2), np.append(src, dst), nodes)
    return pa.table(
        {"src": src, "dst": dst, "weight": pa.repeat(pa.scalar("1", pa.large_string()), len(src))}
    )


def _edge_lines(lines: Lines, prefix: str, nodes: int) -> pa.Table:
    """Two node numbers, and a weight that is 1 unless it is given."""
    pattern = rf"^{prefix}(?P<src>{COUNT})\s+(?P<dst>{COUNT})(?:\s+(?P<weight>[-+.\d]\S*)|\s|$)"
    lines.refuse(~lines.match(pattern), "is not an edge")
    src, dst, weight = pc.extract_regex(lines.text, pattern).flatten()
    src, dst = (end.cast(pa.int64()).to_numpy() for end in (src, dst))
    _check_range(lines, np.tile(np.arange(len(src)), 2), np.append(src, dst), nodes)
    weight = pc.replace_substring_regex(weight, "^$", "1")
    return pa.table({"src": src, "dst": dst, "weight": weight})


def _check_range(lines: Lines, rows: np.ndarray, numbers: np.ndarray, nodes: int) -> None:
    if (outside := (numbers < 1) | (numbers > nodes)).any():
        lines.fail(int(rows[outside.argmax()]), f"names a node outside 1 to {nodes:,}")


def _lone(file: File, ids: pa.Array) -> tuple[pa.Array, pa.Array]:
    """With two sides, there is no telling which one a node without an edge is on."""
    return ids[:0] if file.bipartite else ids, ids[:0]


def _counted(file: File, layout: str, table: pa.Table, nodes: int, undirected: bool) -> Source:
    ids = numbered_nodes(nodes, 1, len(table), file.name)
    return replace(
        table_source(table, file.name, layout), lone_ids=_lone(file, ids), undirected=undirected
    )
