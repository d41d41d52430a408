"""The table of formats, and which one a file has."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from biggae.errors import UserError
from biggae.io.objects import edge_object_source, node_object_source
from biggae.io.readers import lines, markup, matrices, rdf, tables
from biggae.io.readers.base import File
from biggae.io.source import Source


class Format(NamedTuple):
    read: Callable[[File], Source]
    names: str = ""  # a pattern for the end of the file's name
    start: bytes = b""  # and one for its first bytes, which has the first say
    holds_nodes: bool = False  # whether it can be a node table


def _array(file: File) -> Source:
    array = matrices.load_array(file)
    if file.holds == "nodes":
        return node_object_source(matrices.with_ids_beside(array, file), file.name)
    return edge_object_source(array, file.name, file.bipartite)


_NODE_LINK = (
    rb'(?![^\n]*\}\s*\n\{)(?=\s*\{\s*"(directed|multigraph|graph|nodes|links|edges)")'
    rb'(?s:.*)"(nodes|links|edges)"\s*:\s*\[\s*\{'
)
# While every dictionary is empty it is read as text, which takes less memory.
_WITH_DICTIONARY = rb"(#.*\n|\s|.*\{\}\n)*+[^{\n]*[ \t,;]\{'.*\} *\n"

FORMATS = {
    "text": Format(tables.delimited, holds_nodes=True),
    "parquet": Format(tables.parquet, r"\.(parquet|pq)", b"PAR1", True),
    "arrow": Format(tables.arrow, r"\.(arrows?|feather|ipc)", b"ARROW1|FEA1", True),
    "node-link": Format(markup.node_link, "", _NODE_LINK),
    "jsonl": Format(tables.json_lines, r"\.(jsonl|ndjson|json)", rb'\{\s*"[^\n]*\}\s*\n', True),
    "xlsx": Format(tables.spreadsheet, r"\.(xls[xmb]?|ods)", holds_nodes=True),
    "npy": Format(_array, r"\.np[yz]", holds_nodes=True),
    "mtx": Format(matrices.matrix_market, r"\.mtx", b"%%MatrixMarket matrix"),
    "matrix": Format(matrices.text_matrix),
    "adjlist": Format(lines.adjacency_list, r"\.adjlist"),
    "edgelist": Format(lines.networkx_edges, "", _WITH_DICTIONARY),
    "sif": Format(lines.sif, r"\.sif"),
    "pajek": Format(lines.pajek, r"\.paj", rb"(?i:(%.*\n|\s)*+\*(vertices|network)\b)"),
    "dimacs": Format(lines.dimacs, "", rb"(c\b.*\n|\s)*+p +[a-z]+\s+\d+\s+\d+\s*\n"),
    "metis": Format(lines.metis, r"\.metis"),
    "openke": Format(lines.openke, "", rb"\d+\s*\n\d+[ \t]+\d+[ \t]+\d+\s"),
    "graphml": Format(markup.graphml, r"\.graphml", rb"(<[?!][^>]*>|\s)*+<graphml"),
    "gexf": Format(markup.gexf, r"\.gexf"),
    "gml": Format(markup.gml, r"\.gml"),
    "ntriples": Format(rdf.n_triples, r"\.nt"),
}


def read_file(file: File) -> Source:
    if file.settings.format:
        return FORMATS[file.settings.format].read(file)
    name, start = re.sub(r"\.(gz|bz2|zst|lz4)$", "", file.path.name.lower()), _start(file)
    by_start = (f for f in FORMATS.values() if f.start and re.match(f.start, start))
    by_name = (f for f in FORMATS.values() if f.names and re.search(f"{f.names}$", name))
    if found := next(by_start, None) or next(by_name, None):
        if file.holds == "nodes" and not found.holds_nodes:
            raise UserError(f"{file.name} holds a graph, and a table of nodes is needed here")
        return found.read(file)
    if file.holds == "edges" and Path(name).suffix == ".graph":  # which edge lists are called too
        with suppress(UserError):
            return lines.metis(file)  # its counts must be right, so little else passes for it
    source = tables.delimited(file)
    asked = file.settings.src or file.settings.dst or file.holds == "nodes"
    is_matrix = not asked and matrices.is_labelled_square(source)
    return matrices.text_matrix(file) if is_matrix else source


def _start(file: File) -> bytes:
    file.path.open("rb").close()  # so that an unreadable file is not called a broken one
    with suppress(OSError, pa.ArrowException), file.stream() as stream:
        return stream.read(1 << 16).removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")
    return b""
