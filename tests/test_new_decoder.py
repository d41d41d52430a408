"""A decoder whose score is no inner product, added as docs/architecture.md says."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.functional import softplus

import biggae
from biggae.models.decoders.base import Decoder
from biggae.models.presets.paper import Paper
from biggae.runs.folder import Run
from biggae.scoring import EmbeddingScorer
from tests.helpers import id_pairs


class Distance(Decoder):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.ones(()))

    def loss(self, z, edges, negatives, mu):
        positive, negative = (
            self.bias - (z[src] - z[dst]).square().sum(1) for src, dst in (edges, negatives)
        )
        return softplus(-positive).mean() + softplus(negative).mean()

    def scorer(self, z, graph, split, nodes=None):
        return DistanceScorer(z, bias=self.bias.detach().cpu().numpy())


class DistanceScorer(EmbeddingScorer):
    def pairs(self, src, dst, etypes=0):
        gaps = self.query_vectors(src) - self.z.numpy()[dst]
        return self.weights["bias"] - np.square(gaps).sum(1)


def test_every_command_gives_its_scores(learnable, tmp_path, monkeypatch):
    monkeypatch.setattr(Paper, "build_decoder", lambda *_: Distance())
    monkeypatch.setattr("biggae.serving.links.EXACT_TO_SCORES", 0)  # FAISS must not be tried
    graph, run = learnable["dense"], tmp_path / "run"
    biggae.train(graph.path, run, preset="paper", steps=60)
    found = biggae.evaluate(run)
    assert found["test"]["mrr"] > found["baselines"]["untrained"]["mrr"] + 0.02
    biggae.export(run, tmp_path / "model")

    z = np.array(biggae.load(run).embeddings()["embedding"].to_pylist())
    bias = Run.open(run).weights()["bias"].item()
    scores = bias - np.square(z[:, None] - z).sum(2)
    assert bias != 1
    for src, dst in [*id_pairs(graph), *enumerate(range(len(z)))]:
        scores[src, dst] = scores[dst, src] = -np.inf
    for model in map(biggae.load, (run, tmp_path / "model")):
        for links in (model.recommend([5]), model.recommend().slice(50, 10)):
            assert links["dst"].to_pylist() == np.argsort(-scores[5])[:10].tolist()
            assert links["score"].to_numpy() == approx(np.sort(scores[5])[:-11:-1], abs=1e-4)
        assert model.recommend(overall=1)["score"][0].as_py() == approx(scores.max(), abs=1e-4)


def test_its_weights_may_not_take_the_encoders_names(graphs, tmp_path, monkeypatch):
    decoder = Distance()
    decoder.mu = nn.Parameter(torch.ones(()))
    monkeypatch.setattr(Paper, "build_decoder", lambda *_: decoder)
    with pytest.raises(ValueError, match=r"decoder's \['mu'\]"):
        biggae.train(graphs["dense"].path, tmp_path / "run", preset="paper")
