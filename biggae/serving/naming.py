"""Between node numbers and the ids and names that users know."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.console import listed
from biggae.errors import UserError
from biggae.files import local_path
from biggae.graph.folder import Graph, Side
from biggae.graph.ids import find_ids
from biggae.io.columns import id_column, known_id
from biggae.io.inputs import is_path, open_nodes
from biggae.io.text import BLOCK, text_blocks
from biggae.serving.links import Links


class Directory:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._nodes = {side: graph.nodes(side).combine_chunks() for side in graph.sides}

    def find(self, wanted: pa.Array, side: Side) -> np.ndarray:
        """Node numbers, by id or else by name, or -1."""
        nodes = self._nodes[side]
        found = find_ids(wanted, nodes["id"])
        if "name" in nodes.column_names and (unknown := found < 0).any():
            asked = wanted.filter(unknown).cast(pa.string())
            counts = nodes["name"].filter(pc.is_in(nodes["name"], asked)).value_counts()
            if shared := [entry["values"] for entry in counts.to_pylist() if entry["counts"] > 1]:
                raise UserError(f"several nodes have the name {listed(shared)}; give the id")
            found[unknown] = find_ids(asked, nodes["name"])
        return np.where(found < 0, -1, found + side.start)

    def unknown(self, side: Side) -> str:
        """What to say of an id that is not there."""
        kind = f"a {side.name} node" if self.graph.bipartite else "a node"
        example = listed(self._nodes[side]["id"][:2].to_pylist())
        return f"is not {kind} of {self.graph.path}, whose ids look like {example}"

    def table(self, links: Links, ends: Sequence[Side], **more: Any) -> pa.Table:
        """src, dst, score, the further columns, and names if the graph has them."""
        ids, names = {}, {}
        for column, nodes, side in zip(("src", "dst"), links, ends, strict=False):
            known = self._nodes[side]
            ids[column] = known["id"].take(nodes - side.start)
            if "name" in known.column_names:
                names[f"{column}_name"] = known["name"].take(nodes - side.start)
        return pa.table(ids | {"score": links.scores} | more | names)


def read_ids(given: Any, encoding: str, scratch: Path) -> pa.Array:
    """A table with a column of ids, a text file with one on each line, or a Python sequence."""
    if not is_path(given):
        return pa.array([str(value) for value in np.asarray(given, object).ravel()], pa.string())
    path = local_path(given)
    if path.is_file() and path.suffix.lower() not in (".parquet", ".pq"):
        text = "".join(block for _, block in text_blocks(path, str(given), encoding, BLOCK))
        lines = [line.strip() for line in text.split("\n") if line.strip(" \t,;")]
        lines = [line for line in lines if not line.startswith("# ")]
        header = lines[0].replace(";", ",").replace("\t", ",").split(",") if lines else []
        if len(header) == 1 or not known_id(header):
            # An id may hold spaces and commas, so a line is never split.
            ids = [next(csv.reader([line]))[0] if line[0] == '"' else line for line in lines]
            return pa.array(ids[bool(known_id(ids[:1])) :], pa.string())
    source = open_nodes(given, encoding, [], scratch)
    column = id_column(source)
    parts = [batch.ids(column).cast(pa.string()) for batch in source.read([column])]
    return pa.concat_arrays([pa.array([], pa.string()), *parts])
