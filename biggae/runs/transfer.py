"""A run's weights, carried over by id to another graph."""

from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from biggae.config import EdgeSet
from biggae.console import say
from biggae.errors import UserError
from biggae.graph.adjacency import Adjacency
from biggae.graph.folder import Graph
from biggae.graph.ids import find_ids
from biggae.ops.memory import spilling_matrix
from biggae.ops.sparse import Csr, take
from biggae.runs.checkpoints import Tensors
from biggae.runs.folder import Run


def check_compatible(run: Run, graph: Graph) -> None:
    if len(run.sides) != len(graph.sides):
        raise UserError(f"only one of {run.path} and {graph.path} is bipartite; prepare both alike")
    for flag, of in {
        "--directed": attrgetter("directed"),
        "--relation": attrgetter("relations"),
    }.items():
        if bool(of(run.types)) != bool(of(graph.types)):
            raise UserError(
                f"only one of {run.path} and {graph.path} has {flag}; prepare both alike"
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
    old_rows = np.concatenate(
        [
            np.where(
                (found := find_ids(graph.ids(new), run.ids(old.name))) < 0, -1, found + old.start
            )
            for old, new in zip(run.sides, graph.sides, strict=True)
        ]
    )
    known = old_rows >= 0
    tell = name in (None, str(run.progress.kept_step))
    if tell:
        say(f"{graph.path}: {known.sum():,} nodes are known to {run.path}, {(~known).sum():,} new")
    if "table" in weights:
        if not known.any() and not run.plan.feature_width:
            raise UserError(
                f"{graph.path} shares no id with {run.path}, which has no features to go by"
            )
        stored, rows = weights["table"], torch.from_numpy(old_rows.clip(min=0))
        table = spilling_matrix(len(rows), stored.shape[1], run.checkpoints.scratch, stored.dtype)
        torch.index_select(stored, 0, rows, out=table)
        table[torch.from_numpy(~known)] = 0
        if (stranded := _spread(table, known, graph.adjacency(edges))) and tell:
            say(f"{stranded:,} new nodes have no path to a known one; their table rows are zero")
        weights["table"] = table
    if graph.relations:  # a new one starts as the mean of the known
        places = {str(name): place for place, name in enumerate(run.manifest["relations"])}
        rows = torch.tensor([places.get(str(name), -1) for name in graph.relations])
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
