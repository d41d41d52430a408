"""Anyone's vectors, joined to a graph's nodes by id."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from biggae.console import log
from biggae.errors import UserError
from biggae.files import PathLike
from biggae.graph import Graph, find_ids
from biggae.io.columns import id_column
from biggae.io.inputs import is_path, open_nodes
from biggae.io.outputs import notes_of
from biggae.io.parts import list_files
from biggae.io.remote import is_remote
from biggae.io.source import Batch
from biggae.io.vectors import is_vector, read_vectors
from biggae.scoring import DotScorer, Operators, RelationalScorer


def foreign_scorer(given: Any, graph: Graph) -> DotScorer:
    if graph.schema.has_ntypes:
        return DotScorer(read_embeddings(given, graph))
    if graph.schema.relations:
        raise UserError(
            "--embeddings have one score per pair, so they take no graph with --relation"
        )
    if not graph.schema.directed:
        return DotScorer(read_embeddings(given, graph))
    # A node's src and dst vectors lie side by side, and each operator moves one onto the other.
    z = torch.cat([read_embeddings(given, graph, end) for end in ("src", "dst")], dim=1)
    columns, half = torch.arange(z.shape[1]), z.shape[1] // 2
    cross = torch.stack([columns >= half, columns < half]).float()
    return RelationalScorer(z, Operators(torch.zeros_like(cross), cross, columns.roll(half)), None)


def read_embeddings(given: Any, graph: Graph, end: str | None = None) -> Tensor:
    """A table of `id` and a list column or numeric columns; perhaps `side` or `type`.

    For a directed graph, `end` picks the rows of that `side`, if the table has one.
    """
    with TemporaryDirectory() as scratch:
        source = open_nodes(given, "utf-8", [], Path(scratch))
        id_name = id_column(source)
        apart = "type" if graph.schema.has_ntypes else "side"
        if graph.node_types[1:] and apart not in source.columns:
            names = " or ".join(ntype.name for ntype in graph.node_types[:8])
            raise UserError(f"{source.name} needs a column {apart!r}, holding {names}")
        sided = bool(graph.node_types[1:] or (end and "side" in source.columns))
        rest = [
            name for name in source.columns if name not in (id_name, apart, "side", "name", "label")
        ]
        rest = [name for name in rest if not re.fullmatch(r"sigma(_\d+)?", name)]
        lists = [n for n in rest if n == "embedding" or is_vector(source.head.column(n).type)]
        if not rest or not len(source.head):
            raise UserError(f"{source.name} holds no vectors; it needs rows of id and embedding")
        width = read_vectors(source.head, lists[0]).shape[1] if lists else len(rest)

        def vectors(batch: Batch) -> np.ndarray:
            if not lists:
                return np.column_stack([batch.numbers(name) for name in rest])
            matrix = read_vectors(batch, lists[0], width)
            return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()

        ids, sides, parts = [], [], []
        for batch in source.read([id_name, *(lists[:1] or rest), *[apart] * sided]):
            parts.append(vectors(batch).astype(np.float32))
            batch.refuse(
                ~np.isfinite(parts[-1]).all(axis=1), id_name, "has a vector that is not finite"
            )
            ids.append(batch.ids(id_name))
            sides.append(
                batch.column(apart) if sided else pa.repeat(graph.node_types[0].name, len(batch))
            )

    nodes = np.full(sum(map(len, parts)), -1)
    for ntype in graph.node_types:
        found = find_ids(pa.chunked_array(ids), graph.ids(ntype))
        wanted = pa.chunked_array([[(sided and end) or ntype.name]])
        chosen = (found >= 0) & (find_ids(pa.chunked_array(sides), wanted) == 0)
        nodes[chosen] = found[chosen] + ntype.start
    rows = np.bincount(nodes[nodes >= 0], minlength=graph.num_nodes)
    if rows.max() != 1:
        problem = "has two rows for one id" if rows.any() else f"shares no id with {graph.path}"
        raise UserError(f"{source.name} {problem}; it needs one row per node")
    if absent := int((rows == 0).sum()):
        log.warning(f"{source.name} has no vector for {absent:,} nodes; they get zeros")
    if is_path(given) and not is_remote(given) and graph.summary["test_edges"] and end != "dst":
        _warn_of_leaks(given, "embedding_0" in rest)
    z, start = np.zeros((graph.num_nodes + 1, width), np.float32), 0
    for part in parts:
        z[nodes[start : start + len(part)]] = part  # rows of unknown ids go to the spare last one
        start += len(part)
    return torch.from_numpy(z[:-1])


def _warn_of_leaks(given: PathLike, looks_ours: bool) -> None:
    propagated = {notes_of(path).get("edges") for path in list_files(given)}
    if "all" in propagated:
        log.warning(f"{given} has seen the test edges, which flatters it; embed with --edges train")
    elif None in propagated and looks_ours:
        log.warning(
            f"unless {given} was embedded with --edges train, it has seen the test edges, "
            "which flatters it"
        )
