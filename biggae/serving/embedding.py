"""Exact embeddings from a run, layer by layer and in bounded memory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

from biggae.config import EdgeSet
from biggae.console import progress
from biggae.errors import BiggaeError, UserError
from biggae.graph.folder import Graph, Side
from biggae.io.vectors import to_arrow
from biggae.nn.build import build_model
from biggae.ops.memory import tune_process
from biggae.ops.propagation import WholeGraph
from biggae.runs.folder import Run
from biggae.runs.transfer import check_compatible, transferred_weights
from biggae.sampling.features import FeatureStore


class Embeddings:
    """The kept model's, or with `weights` those of another stored one."""

    def __init__(
        self, run: Run, edges: EdgeSet, other: Graph | None = None, weights: str | None = None
    ) -> None:
        tune_process()
        self.graph = graph = other or run.graph
        self.dim = run.plan.dim
        if other:
            check_compatible(run, other)
            tensors = transferred_weights(run, other, edges)
        else:
            tensors = run.weights(weights)
        table = tensors.pop("table", None)
        model = build_model(run.plan, graph).requires_grad_(False)
        model.load_state_dict(tensors)
        x = FeatureStore(graph.features(run.transform)) if run.transform else None
        scratch: Path | None = run.path if os.access(run.path, os.W_OK) else None
        self._whole = WholeGraph(graph.adjacency(edges), scratch)
        self._rows = model.layerwise(self._whole, x, table)

    def rows(self, span: slice) -> Tensor:
        z = self._rows(span)
        if not z.sum(dtype=torch.float64).isfinite():
            raise BiggaeError("the embeddings overflow; rescale the features or lower --lr")
        return z

    def matrix(self) -> Tensor:
        return self._whole.fill(self.rows)

    def tables(self, side: str | None = None, part: int = 0, parts: int = 1) -> Iterator[pa.Table]:
        """The output's rows: all, or one of several equal parts."""
        sides = chosen_sides(self.graph, side)
        nodes = {side: self.graph.nodes(side) for side in sides}
        mixed = len({table["id"].type for table in nodes.values()}) > 1
        named = any("name" in table.column_names for table in nodes.values())
        spans = self._whole.spans
        spans = spans[len(spans) * part // parts : len(spans) * (part + 1) // parts]

        def table(side: Side, first: int, z: Tensor) -> pa.Table:
            own = nodes[side].slice(first - side.start, len(z))
            columns = {"id": own["id"].cast(pa.string()) if mixed else own["id"]}
            columns["embedding"] = to_arrow(z.numpy())
            if self.graph.bipartite:
                columns["side"] = pa.repeat(side.name, len(z))
            if named:
                has_names = "name" in own.column_names
                columns["name"] = own["name"] if has_names else pa.nulls(len(z), pa.string())
            return pa.table(columns)

        yield table(sides[0], sides[0].start, torch.empty(0, self.dim))  # a part may have no rows
        with progress("embed", sum(span.stop - span.start for span in spans), "nodes") as bar:
            for span in spans:
                for own in sides:
                    start, stop = max(span.start, own.start), min(span.stop, own.stop)
                    if start < stop:
                        yield table(
                            own, start, self.rows(span)[start - span.start : stop - span.start]
                        )
                bar.update(span.stop - span.start)


def chosen_sides(graph: Graph, side: str | None) -> Sequence[Side]:
    if side is None:
        return graph.sides
    if not graph.bipartite or side not in ("src", "dst"):
        raise UserError("--side takes src or dst, and needs a graph prepared with --bipartite")
    return [graph.sides[side == "dst"]]
