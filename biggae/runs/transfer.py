"""A run's weights, carried over by id to another graph."""

import numpy as np
import torch
from torch import Tensor

from biggae.config import EdgeSet
from biggae.console import log
from biggae.errors import UserError
from biggae.graph import Adjacency, Graph, find_ids
from biggae.kernels import Csr, spilling_matrix, take
from biggae.runs.checkpoints import Tensors
from biggae.runs.folder import Run


def check_compatible(run: Run, graph: Graph) -> None:
    for name in ("bipartite", "directed", "relations"):
        flag = name.removesuffix("s")
        if bool(getattr(run.schema, name)) != bool(getattr(graph.schema, name)):
            raise UserError(
                f"only one of {run.path} and {graph.path} has --{flag}; prepare both alike"
            )
    for side, columns in (run.transform or {"sides": {}})["sides"].items():
        present = {c["name"]: c for c in (graph.transform or {"sides": {}})["sides"].get(side, [])}
        for column in columns:
            found = present.get(column["name"], {})
            same_width = bool(column["categories"]) or found.get("width") == column["width"]
            if found.get("kind") != column["kind"] or not same_width:
                raise UserError(
                    f"{run.path} needs the feature column {column['name']!r} (a {column['kind']}, "
                    f"{column['width']} wide), which {graph.path} lacks; prepare it with the same "
                    "columns, named by --features, --tags or --text"
                )


def transferred_weights(run: Run, graph: Graph, edges: EdgeSet, name: str | None = None) -> Tensors:
    """`run.weights(name)`. A new node's table row is the mean of its neighbours' over `edges`."""
    weights = run.weights(name)
    old_rows = np.empty(graph.num_nodes, np.int64)
    for old, new in zip(run.schema.node_types, graph.node_types, strict=True):
        found = find_ids(graph.ids(new), run.ids(old.name))
        old_rows[new.start : new.stop] = np.where(found < 0, -1, found + old.start)
    known = old_rows >= 0
    tell = name in (None, str(run.progress.kept_step))
    if tell:
        new_nodes = (~known).sum()
        log.info(f"{graph.path}: {known.sum():,} nodes are known to {run.path}, {new_nodes:,} new")
    if "table" in weights:
        if not known.any() and not run.preset.feature_width:
            raise UserError(
                f"{graph.path} shares no id with {run.path}, which has no features to go by"
            )
        stored, rows = weights["table"], torch.from_numpy(old_rows.clip(min=0))
        table = spilling_matrix(len(rows), stored.shape[1], run.checkpoints.scratch, stored.dtype)
        torch.index_select(stored, 0, rows, out=table)
        table[torch.from_numpy(~known)] = 0
        if (stranded := _spread(table, known, graph.adjacency(edges))) and tell:
            log.info(f"{stranded:,} new nodes have no path to a known one; their rows are zero")
        weights["table"] = table
    if graph.schema.relations:  # a new one starts as the mean of the known
        places = {str(name): place for place, name in enumerate(run.schema.relations)}
        rows = torch.tensor([places.get(str(name), -1) for name in graph.schema.relations])
        for key in [key for key in weights if key.startswith("relation_")]:
            weights[key] = torch.cat([weights[key], weights[key].mean(dim=0, keepdim=True)])[rows]
    return weights


def _spread(table: Tensor, known: np.ndarray, adjacency: Adjacency) -> int:
    """Fill unknown rows outwards from the known ones. Returns how many stay out of reach."""
    frontier = np.flatnonzero(~known)
    while len(frontier):
        rows, neighbours = adjacency.neighbours(frontier)
        informed = known[neighbours]
        counts = np.bincount(rows[informed], minlength=len(frontier))
        shares = (1 / counts[rows[informed]]).astype(np.float32)
        parts = np.append(0, counts.cumsum()), neighbours[informed], shares
        reached = torch.from_numpy(np.flatnonzero(counts))
        means = take(Csr(*map(torch.from_numpy, parts)) @ table, reached)
        table[torch.from_numpy(frontier[counts > 0])] = means.to(table.dtype)
        known[frontier[counts > 0]] = True
        frontier = np.unique(neighbours[(counts[rows] > 0) & ~known[neighbours]])
    return int((~known).sum())
