"""Exact embeddings from a run, layer by layer and in bounded memory."""

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from biggae.config import EdgeSet
from biggae.errors import BiggaeError
from biggae.graph.folder import Graph
from biggae.graph.roles import Roles
from biggae.nn.autoencoder import Layerwise, Reader
from biggae.nn.decoders.relational import RelationalDecoder
from biggae.ops.a_hat import AHat
from biggae.ops.devices import CPU, fitting_device
from biggae.ops.features import FeatureStore
from biggae.ops.memory import tune_process
from biggae.ops.propagation import BySpan, WholeGraph
from biggae.ops.search import InnerProduct, Searchable
from biggae.ops.sparse import Csr
from biggae.ops.triples import TripleScorer
from biggae.runs.checkpoints import Tensors
from biggae.runs.folder import Run
from biggae.runs.transfer import check_compatible, transferred_weights

if TYPE_CHECKING:
    from biggae.nn.decoders.pair import PairDecoder


def device_for(name: str, run: Run, graph: Graph) -> torch.device:
    """Room for the edges, the features, the table, and a layer's input and output."""
    plan, features = run.plan, graph.summary["feature_nonzeros"]
    width = (
        plan.table_width
        + 3 * max(plan.dim, plan.hidden)
        + plan.feature_width * (not plan.sparse_features)
    )
    return fitting_device(
        name, 4 * graph.num_nodes * width + 32 * graph.summary["edges"] + 12 * features
    )


class Embeddings:
    """The kept model's, or with `weights` those of another stored one. They come to the host."""

    def __init__(
        self,
        run: Run,
        edges: EdgeSet,
        other: Graph | None = None,
        weights: str | None = None,
        device: torch.device = CPU,
        shared: tuple[Tensors, Reader | None] | None = None,
    ) -> None:
        """`shared` are the weights, and the way to a table that lies with several ranks."""
        tune_process()
        graph = self._graph = other or run.graph
        self._edges = edges
        if other:
            check_compatible(run, other)
        if shared:
            tensors, reader = shared
        else:
            tensors = (
                transferred_weights(run, other, edges, weights) if other else run.weights(weights)
            )
            reader = (
                partial(Csr.times, dense=tensors["table"].to(device))
                if "table" in tensors
                else None
            )
        x = FeatureStore(graph.features(run.transform), device) if run.transform else None
        self._whole = WholeGraph(AHat(graph.adjacency(edges), device), run.checkpoints.scratch)
        self.model = run.model(graph, tensors).to(device)
        self._layers = Layerwise(self.model, self._whole, x, reader)
        self.has_table = reader is not None
        self.decoder, self.spans = self.model.decoder, self._whole.spans

    def sigmas(self, span: slice) -> Tensor:
        return self._layers.sigmas(span).cpu()

    @cached_property
    def widths(self) -> list[int]:
        """Of the encoder's parts."""
        return [part.shape[1] for part in self._layers.means(slice(0, 1))]

    def rows(self, span: slice) -> Tensor:
        z = self._layers.embeddings(span).cpu()
        if not (z.sum().isfinite() or z.isfinite().all()):
            raise BiggaeError("the embeddings overflow; rescale the features or lower --lr")
        return z

    def matrix(self) -> Tensor:
        return self._whole.fill(self.rows)

    def triples(self, z: Tensor, nodes: np.ndarray | None = None) -> TripleScorer:
        """For a graph with types. `z` has the embeddings of these sorted nodes, or of all."""
        assert isinstance(self.decoder, RelationalDecoder)
        return replace(self.decoder.scorer(z, *self._counts), nodes=nodes)

    @cached_property
    def _counts(self) -> tuple[Roles, np.ndarray]:
        return self._graph.roles(self._edges), self._whole.a_hat.adjacency.degrees

    def parts(self) -> Tensor:
        """The encoder's parts, side by side and unweighted."""
        return self._whole.fill(lambda rows: torch.cat(self._layers.means(rows), dim=1))

    def messages(self) -> Tensor:
        """What each node adds to its neighbours' parts."""
        return self._whole.fill(lambda rows: torch.cat(self._layers.messages(rows), dim=1))

    def lengths(self) -> np.ndarray | None:
        """Of each node's parts before they were scaled, if the encoder tells."""
        if self._layers.lengths(slice(0, 1)) is None:
            return None
        return self._whole.fill(cast(BySpan, self._layers.lengths)).numpy()


class EmbeddingCache:
    """A run's matrices for one command, each computed once. `other` is a later graph."""

    def __init__(self, run: Run, other: Graph | None = None, device: str = "cpu") -> None:
        self.run, self.graph, self._other = run, other or run.graph, other
        self.device = device_for(device, run, self.graph)
        self._matrices: dict[tuple[EdgeSet, str], Tensor] = {}
        self._scorers: dict[EdgeSet, Searchable] = {}
        self._latest: dict[tuple[EdgeSet, str], Embeddings] = {}  # one, since it holds a table

    def __call__(self, edges: EdgeSet, weights: str | None = None) -> Tensor:
        if (key := self._key(edges, weights)) not in self._matrices:
            self._matrices[key] = self.layers(edges, weights).matrix()
        return self._matrices[key]

    def layers(self, edges: EdgeSet, weights: str | None = None) -> Embeddings:
        if (key := self._key(edges, weights)) not in self._latest:
            self._latest.clear()
            self._latest[key] = Embeddings(self.run, key[0], self._other, key[1], self.device)
        return self._latest[key]

    def scorer(self, edges: EdgeSet) -> Searchable:
        """The run's decoder."""
        if (edges := self.graph.distinct(edges)) not in self._scorers:
            pair = self.run.plan.decoder == "pair"
            found = (
                self.pair_decoder(edges, self.run.ranker()) if pair else InnerProduct(self(edges))
            )
            self._scorers[edges] = found.on(self.device)
        return self._scorers[edges]

    def triples(self, edges: EdgeSet, weights: str | None = None) -> TripleScorer:
        return self.layers(edges, weights).triples(self(edges, weights))

    def pair_decoder(self, edges: EdgeSet, weights: Tensors | None) -> "PairDecoder":
        from biggae.nn.decoders.pair import PairDecoder
        from biggae.ops.paths import Paths
        from biggae.ops.words import Words

        graph, transform = self.graph, self.run.transform
        z, layers, paths = self(edges), self.layers(edges), Paths.of(graph, edges)
        words = Words.of(graph, transform, edges) if transform and transform["sparse"] else None
        return PairDecoder(z, layers.parts(), layers.widths, paths, words, graph.sides, weights)

    def _key(self, edges: EdgeSet, weights: str | None) -> tuple[EdgeSet, str]:
        return self.graph.distinct(edges), weights or str(self.run.progress.kept_step)
