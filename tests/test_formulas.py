"""The default preset's encoder, degree terms and variational loss, against plain maths."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import normalize, softplus
from torch.testing import assert_close

from biggae.models.decoders.popularity import Popularity
from biggae.models.decoders.softmax import Softmax
from biggae.models.spherical import SphericalVGAE
from biggae.runs.embedding import Embeddings
from biggae.runs.folder import Run
from biggae.scoring.degrees import OFFSET
from tests.helpers import feature_matrix, trainer_for
from tests.test_typed import typed_adjacency

WEIGHTED_POOL = {"negatives": 20, "hub_negatives": 20, "smoothing": 0, "near_negatives": False}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_softmax_weighs_a_pool_that_favours_hubs(graphs):
    batch = trainer_for(graphs["bare"], WEIGHTED_POOL, dim=9, batch_size=30).sampler.batch(0)
    (pool,), (weights,), pairs = batch.negatives.rows, batch.negatives.weights, batch.edges
    z, prior = (
        normalize(torch.randn(len(batch.edges.seeds), 4)),
        torch.randn(len(batch.edges.seeds)),
    )
    logits = z @ z.T / 0.2 + prior
    each = [
        softplus((weights * logits[u, pool].exp())[pool != u].sum().log() - logits[u, v])
        for ends in zip(pairs.src, pairs.dst, strict=True)
        for u, v in (ends, ends[::-1])
    ]
    assert_close(Softmax(0.2)(z, prior, batch.edges, batch.negatives), torch.stack(each).mean())


@pytest.mark.parametrize("typed", [False, True])
def test_the_variational_loss_is_the_plain_one_of_a_draw_and_the_kl(graphs, typed_graphs, typed):
    graph = typed_graphs["triples"] if typed else graphs["bare"]
    pool = WEIGHTED_POOL | ({"etype_negatives": 20} if typed else {})
    trainer = trainer_for(graph, pool, dim=10, batch_size=30)
    batch, decoder = trainer.sampler.batch(0), trainer.model.decoder
    pairs = batch.edges, batch.negatives
    z = normalize(torch.randn(len(batch.edges.seeds), 9))
    posterior = Normal(3 * z, torch.rand_like(z) + 0.1)  # μ is as long as a draw from the prior
    noise = torch.randn(z.shape, generator=torch.Generator().manual_seed(batch.noise_seed))
    drawn = normalize(posterior.mean + posterior.stddev * noise)
    divergences = kl_divergence(posterior, Normal(0, 1)).sum(dim=1)[batch.negatives.rows[0]]
    kl = np.average(divergences, weights=batch.negatives.weights[0]) / graph.num_nodes
    model = SphericalVGAE(
        lambda *_: (z, posterior.stddev.log()), decoder, num_nodes=graph.num_nodes
    )
    torch.manual_seed(batch.noise_seed)
    found = model.loss([], None, *pairs) - decoder.loss(drawn, *pairs, None)
    assert found.item() == approx(kl, rel=1e-3)


def test_each_side_has_its_own_estimate_of_unseen_edges():
    """Robbins' (d + 1)·n_{d+1}/n_d, where each count has 20 added."""
    sides = [np.repeat([1, 2, 3], counts) for counts in ([80, 30, 5], [10, 40, 100])]
    popularity, degrees = Popularity(list(map(len, sides))), np.concatenate(sides)
    popularity.fit(degrees)
    expected = []
    for own in sides:
        counts = np.bincount(own, minlength=5) + 20
        logs = np.log((own + 1) * counts[own + 1] / counts[own])
        expected += list(logs - logs.mean())
    found = popularity(torch.arange(len(degrees)), torch.tensor(degrees))
    assert found.tolist() == approx(expected, abs=1e-5)


def test_the_contrast_scales_what_sets_an_edge_apart_from_its_reverse(typed_runs):
    run = Run.open(typed_runs["directed"])
    decoder, nodes = run.model(run.graph, run.weights()).decoder, np.arange(run.graph.num_nodes)
    last = decoder.scorer(torch.empty(0), run.graph, "train").degrees
    plain, sharp = (
        [
            (replace(last, weight=1, contrast=contrast).coordinate(nodes, end) - OFFSET) * OFFSET
            for end in (0, 1)
        ]
        for contrast in (1, 3)
    )
    assert np.subtract(*sharp) == approx(3 * np.subtract(*plain), abs=1e-3)
    assert np.add(*sharp) == approx(np.add(*plain), abs=1e-3)


def test_dense_features_are_centred_mapped_and_propagated_by_kind(typed_runs):
    run = Run.open(typed_runs["symmetric"])
    weights, a = run.weights(), typed_adjacency(run.graph)
    x = torch.tensor(feature_matrix(run.graph))
    x = (x - x.mean(dim=0)) / x.var(dim=0, correction=0).sum().sqrt()
    h = mapped = normalize(x @ weights["features.weight"] + weights["features.bias"])
    scale, width = (a.sum(dim=(0, 2)) + 1).rsqrt(), mapped.shape[1]
    for _ in run.preset.fanouts:
        messages = weights["relation_messages"][:, :, :width] * (scale[:, None] * a * scale @ h)
        h = messages.sum(dim=0) + scale[:, None] ** 2 * h + mapped
    assert_close(Embeddings(run, "train").parts()[:, :width], normalize(h))
