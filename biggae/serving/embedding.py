"""Exact embeddings from a run, layer by layer and in bounded memory."""

import os
from pathlib import Path

import torch
from torch import Tensor

from biggae.config import EdgeSet
from biggae.errors import BiggaeError
from biggae.graph.folder import Graph
from biggae.nn.autoencoder import Layerwise
from biggae.ops.features import FeatureStore
from biggae.ops.memory import tune_process
from biggae.ops.propagation import WholeGraph
from biggae.runs.folder import Run
from biggae.runs.transfer import check_compatible, transferred_weights


class Embeddings:
    """The kept model's, or with `weights` those of another stored one."""

    def __init__(
        self, run: Run, edges: EdgeSet, other: Graph | None = None, weights: str | None = None
    ) -> None:
        tune_process()
        graph = other or run.graph
        if other:
            check_compatible(run, other)
        tensors = transferred_weights(run, other, edges) if other else run.weights(weights)
        x = FeatureStore(graph.features(run.transform)) if run.transform else None
        scratch: Path | None = run.path if os.access(run.path, os.W_OK) else None
        self._whole = WholeGraph(graph.adjacency(edges), scratch)
        self._layers = Layerwise(run.model(graph, tensors), self._whole, x, tensors.get("table"))
        self.spans, self.sigmas = self._whole.spans, self._layers.sigmas

    def rows(self, span: slice) -> Tensor:
        z = self._layers.embeddings(span)
        if not z.sum(dtype=torch.float64).isfinite():
            raise BiggaeError("the embeddings overflow; rescale the features or lower --lr")
        return z

    def matrix(self) -> Tensor:
        return self._whole.fill(self.rows)


class EmbeddingCache:
    """A run's matrices for one command, each computed once."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._matrices: dict[tuple[EdgeSet, str], Tensor] = {}

    def __call__(self, edges: EdgeSet, weights: str | None = None) -> Tensor:
        key = self.run.graph.distinct(edges), weights or str(self.run.progress.kept_step)
        if key not in self._matrices:
            self._matrices[key] = Embeddings(self.run, key[0], weights=key[1]).matrix()
        return self._matrices[key]
