"""Exact embeddings from a run, layer by layer and in bounded memory."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from biggae.config import EdgeSet
from biggae.graph import Graph
from biggae.graph.views import BeforeTest
from biggae.io.spill import chunks
from biggae.kernels import CPU, AHat, Csr, FeatureStore, WholeGraph, fitting_device, spilling_matrix
from biggae.metrics.calibration import Calibration
from biggae.metrics.heldout import HeldOut
from biggae.metrics.team import ALONE, Team
from biggae.models.encoders.custom import device_with
from biggae.models.layerwise import Layerwise, Reader
from biggae.rerank.fitting import MOST_NODES
from biggae.rerank.past import Past
from biggae.rerank.paths import Paths, SomePaths
from biggae.rerank.scorer import Evidence, PairScorer
from biggae.rerank.words import Words
from biggae.runs.checkpoints import Tensors
from biggae.runs.folder import Run
from biggae.runs.transfer import check_compatible, transferred_weights
from biggae.scoring import EmbeddingScorer, ModelScorer


def device_for(name: str, run: Run, graph: Graph) -> torch.device:
    """Room for the edges, the features, the table, and a layer's input and output."""
    preset, features = run.preset, graph.summary["feature_nonzeros"]
    width = preset.table_width + 3 * max(preset.dim, preset.hidden)
    width += preset.feature_width * (not preset.sparse_features)
    needed = 4 * graph.num_nodes * width + 32 * graph.summary["edges"] + 12 * features
    return fitting_device(device_with(run.encoder, name), needed)


class Embeddings(Layerwise):
    """Of the weights that answer with these edges, or with a `name` of other stored ones."""

    def __init__(
        self,
        run: Run,
        edges: EdgeSet,
        other: Graph | None = None,
        name: str | None = None,
        device: torch.device = CPU,
        shared: tuple[Tensors, Reader | None] | None = None,
    ) -> None:
        """`shared` are the weights, and the way to a table that lies with several ranks."""
        graph = self._graph = (other or run.graph).seen_with(run.preset.recency)
        self._edges, self.in_order = edges, bool(graph.recency.gains)
        if isinstance(other, BeforeTest):  # whose nodes are the run's own
            other = None
        if other:
            check_compatible(run, other)
        name = name or run.answering(edges)
        if shared:
            tensors, reader = shared
        else:
            tensors = transferred_weights(run, other, edges, name) if other else run.weights(name)
            table = tensors.get("table")
            reader = None if table is None else partial(Csr.times, dense=table.to(device))
        x = FeatureStore(graph.features(run.transform), device) if run.transform else None
        whole = WholeGraph(
            AHat(graph.adjacency(edges).propagating(), device), run.checkpoints.scratch
        )
        super().__init__(run.model(graph, tensors).to(device), whole, x, reader)

    def matrix_by(self, team: Team) -> Tensor:
        """Its members take the chunks by turns, and each gets the whole."""
        if team.world == 1:
            return self.matrix()
        none = self.embeddings(slice(0, 1))[:0]
        z = spilling_matrix(self.graph.num_nodes, none.shape[1], self.graph.scratch)
        for turn in map(self.chunks.__getitem__, chunks(len(self.chunks), team.world)):
            own = torch.cat([none, *map(self.embeddings, turn[team.share(len(turn))])])
            z[turn[0].start : turn[-1].stop] = torch.from_numpy(team.joined(own.numpy()))
        return z

    def scorer(self, z: Tensor, nodes: np.ndarray | None = None) -> EmbeddingScorer:
        """`z` has the embeddings of these nodes, or of all."""
        return self.decoder.scorer(z, self._graph, self._edges, nodes)


class EmbeddingCache:
    """A run's scorers for one command, each computed once. `other` is a later graph."""

    def __init__(
        self, run: Run, other: Graph | None = None, device: str = "cpu", team: Team = ALONE
    ) -> None:
        self.team, self._device_name = team, device
        self.run, self._other = run, other
        self.graph = (other or run.graph).seen_with(run.preset.recency)
        self.device = device_for(device, run, self.graph)
        self._first_stages: dict[tuple[EdgeSet, str], EmbeddingScorer] = {}
        self._scorers: dict[tuple[EdgeSet, str], ModelScorer] = {}
        self._latest: dict[tuple[EdgeSet, str], Embeddings] = {}  # one, since it holds a table
        self._before_test: EmbeddingCache | None = None

    def on_own_graph(self) -> "EmbeddingCache":
        """The one that the run was trained on."""
        return EmbeddingCache(self.run) if self._other else self

    def before_test(self) -> "EmbeddingCache":
        """The one whose "train" edges are those that test edges are predicted from."""
        if not (self.run.preset.timed and self.graph.summary["val_edges"]):
            return self
        if self._before_test is None:
            earlier = BeforeTest(self.run.graph)
            self._before_test = EmbeddingCache(self.run, earlier, self._device_name, self.team)
            self._first_stages, self._scorers, self._latest = {}, {}, {}  # to make room
        return self._before_test

    def first_stage(self, edges: EdgeSet, weights: str | None = None) -> EmbeddingScorer:
        """By the embeddings alone. `weights` names another stored model than the kept one."""
        if (key := self._key(edges, weights)) not in self._first_stages:
            layers = self.layers(edges, weights)
            self._first_stages[key] = layers.scorer(layers.matrix_by(self.team))
        return self._first_stages[key]

    def layers(self, edges: EdgeSet, weights: str | None = None) -> Embeddings:
        if (key := self._key(edges, weights)) not in self._latest:
            self._latest.clear()
            self._latest[key] = Embeddings(self.run, key[0], self._other, key[1], self.device)
        return self._latest[key]

    def scorer(self, edges: EdgeSet) -> ModelScorer:
        """The run's decoder."""
        if (key := self._key(edges, None)) not in self._scorers:
            pair = self.run.preset.decoder == "pair"
            found = self.pair_scorer(edges, self.run.ranker()) if pair else self.first_stage(edges)
            self._scorers[key] = found.on(self.device)
        return self._scorers[key]

    def pair_scorer(self, edges: EdgeSet, weights: Tensors | None) -> PairScorer:
        """Without `weights` it is one to train."""
        graph, transform = self.graph, self.run.transform
        first, layers = self.first_stage(edges), self.layers(edges)
        untyped = graph.adjacency(edges).untyped
        paths = Paths.of(graph, edges) if weights else SomePaths(untyped(), MOST_NODES)
        words = Words.of(graph, transform, edges) if transform and transform["sparse"] else None
        past = Past.of(graph, edges) if graph.recency.gains else None
        evidence = paths.nodes, words, first.etype_degrees, first, past.nodes if past else None
        nodes = Evidence(layers.parts(), *evidence)
        return PairScorer(graph.schema, nodes, layers.widths, paths, weights, past)

    def calibration(self) -> Calibration | None:
        """From the run's validation edges, or else as --init-from carried it over."""
        run = self.run
        held = run.graph.summary["val_edges"] and HeldOut.of(run.graph, "val", run.inherited).warm
        if held:
            return Calibration.fit(held, self.scorer("train"), run.schema)
        carried = run.manifest.get("calibration")
        return Calibration(**carried) if carried else None

    def _key(self, edges: EdgeSet, weights: str | None) -> tuple[EdgeSet, str]:
        return self.graph.distinct(edges), weights or self.run.answering(edges)
