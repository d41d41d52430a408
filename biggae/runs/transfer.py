"""A run's weights, carried over by id to another graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from biggae.config import EdgeSet
from biggae.console import log
from biggae.errors import UserError
from biggae.graph import Adjacency, Graph, find_ids
from biggae.kernels import Csr, spilling_matrix, take
from biggae.kernels.draws import noise_of
from biggae.runs.checkpoints import LATEST, Tensors
from biggae.runs.folder import Run


def check_compatible(run: Run, graph: Graph) -> None:
    _check_types(run, graph)
    for name in ("bipartite", "directed", "relations"):
        flag = name.removesuffix("s")
        differs = bool(getattr(run.schema, name)) != bool(getattr(graph.schema, name))
        if differs and not graph.schema.has_ntypes:
            raise UserError(
                f"only one of {run.path} and {graph.path} has --{flag}; prepare both alike"
            )
    if run.preset.recency and not graph.timed:
        log.warning(f"{run.path} goes by times, and {graph.path} has none; all edges count alike")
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


def _check_types(run: Run, graph: Graph) -> None:
    """Node types and edge types may come and go, but one name must mean one thing."""
    before, now = run.schema, graph.schema
    if before.has_ntypes != now.has_ntypes:
        raise UserError(
            f"only one of {run.path} and {graph.path} has node types; prepare both alike. With "
            "one_side=True a DGL heterograph has none"
        )
    if not now.has_ntypes:
        return
    forms = [
        {e.relation: (e.src.name, e.dst.name, e.symmetric) for e in s.edge_types}
        for s in (before, now)
    ]
    if changed := [name for name, form in forms[1].items() if forms[0].get(name, form) != form]:
        raise UserError(
            f"the relation {changed[0]!r} has other ends or another direction in {graph.path} than "
            f"in {run.path}; prepare both alike"
        )
    if before.symmetric != now.symmetric:
        raise UserError(
            f"only one of {run.path} and {graph.path} has edges that run one way; train afresh"
        )


def earlier_nodes(run: Run, graph: Graph) -> np.ndarray:
    """For each of the graph's nodes, its number in the run, or -1."""
    nodes, old_types = np.full(graph.num_nodes, -1), {t.name: t for t in run.schema.node_types}
    for new in graph.node_types:
        if old := old_types.get(new.name):
            found = find_ids(graph.ids(new), run.ids(old))
            nodes[new.start : new.stop] = np.where(found < 0, -1, found + old.start)
    return nodes


def transferred_weights(run: Run, graph: Graph, edges: EdgeSet, name: str | None = None) -> Tensors:
    """`run.weights(name)`. A new node's table row is the mean of its neighbours' over `edges`."""
    weights, old_rows = run.weights(name), earlier_nodes(run, graph)
    known, new = old_rows >= 0, torch.from_numpy(np.flatnonzero(old_rows < 0))
    tell = name in (None, LATEST, str(run.progress.kept_step))
    if tell:
        log.info(f"{graph.path}: {known.sum():,} nodes are known to {run.path}, {len(new):,} new")
    if "table" in weights:
        if not known.any() and not run.preset.feature_width:
            raise UserError(
                f"{graph.path} shares no id with {run.path}, which has no features to go by"
            )
        stored, rows = weights["table"], torch.from_numpy(old_rows.clip(min=0))
        table = spilling_matrix(len(rows), stored.shape[1], run.checkpoints.scratch, stored.dtype)
        torch.index_select(stored, 0, rows, out=table)
        table[new] = 0
        if (stranded := _spread(table, known, graph.adjacency(edges))) and tell:
            log.info(f"{stranded:,} new nodes have no path to a known one; their rows are zero")
        if graph.repeats and run.preset.recency.gains:  # to be met again, it needs a row of its own
            size = float(stored[:: 1 + len(stored) // 1024].float().square().mean()) ** 0.5
            table[new] += noise_of(new, table.shape[1], run.preset.seed, size).to(table.dtype)
        weights["table"] = table
    for key in weights:
        if key.startswith("relation_") and graph.schema.relations:
            weights[key] = _by_name(weights[key], run.schema.relations, graph.schema.relations)
        elif key == "popularity.corrections" and graph.schema.has_ntypes:
            names = [ntype.name for ntype in graph.node_types]
            names += [""] * (2 - len(names))  # it has at least two rows
            weights[key] = _by_name(weights[key], [t.name for t in run.schema.node_types], names)
    return weights


def _by_name(rows: Tensor, before: list[Any], now: list[Any]) -> Tensor:
    """A new one starts as the mean of the known."""
    places = {str(name): place for place, name in enumerate(before)}
    chosen = torch.tensor([places.get(str(name), -1) for name in now])
    return torch.cat([rows, rows.mean(dim=0, keepdim=True)])[chosen]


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
