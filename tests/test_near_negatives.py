"""Each edge's own negatives, and the loss over them, against dense maths."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from biggae.graph.adjacency import Adjacency
from biggae.kernels import AHat
from biggae.kernels.hashing import random_bits
from biggae.kernels.walks import are_linked, walk
from biggae.models.decoders.softmax import Softmax
from tests.back_ends import plain_torch
from tests.helpers import a_hat, trainer_for
from tests.test_twins import with_gradients

KINDS = ["bare", "weighted", "two-sided"]


def batch_of(graph):
    changes = {"negatives": 20, "smoothing": 0}
    return trainer_for(graph, changes, dim=9, batch_size=40).sampler.batch(0)


def links_of(graph):
    return (a_hat(graph) > 0).fill_diagonal_(False)


def near_pairs(batch):
    """Rows × ends: the end, and its negative."""
    near, count = batch.negatives.near, len(batch.edges.src)
    return (rows[count:].view_as(near.usable) for rows in near.pairs)


@pytest.mark.parametrize("kind", KINDS)
def test_they_are_the_near_nodes_that_are_no_neighbours(graphs, kind):
    batch, links = batch_of(graphs[kind]), links_of(graphs[kind])
    ends, nodes = (batch.edges.seeds[rows] for rows in near_pairs(batch))
    walks = links.float().matrix_power(3 if kind == "two-sided" else 2)
    assert (walks[ends[0], nodes[0]] > 0).all()
    usable = batch.negatives.near.usable
    assert torch.equal(usable, ~links[ends, nodes] & (ends != nodes))
    assert len(usable) == (1 if kind == "two-sided" else 2) and usable[0].float().mean() > 0.8


def test_a_walk_is_uniform_and_turns_back_only_at_a_dead_end():
    src, dst = np.array([[0, 1, 1, 1, 4], [1, 2, 3, 4, 5]])
    graph = AHat(Adjacency.of(6, np.append(src, dst), np.append(dst, src)))
    bits = random_bits(torch.tensor(0), 6000)
    starts = torch.zeros(6000, dtype=torch.int64)
    for hops, shares in {2: [0, 0, 1, 1, 1, 0], 3: [0, 2, 0, 0, 0, 1]}.items():
        found = walk(starts, bits, graph.indptr, graph.indices, hops).bincount(minlength=6) / 6000
        assert_close(found, torch.tensor(shares) / 3, atol=0.02, rtol=0)


def test_links_are_found_on_any_device(graphs):
    graph, links = AHat(graphs["bare"].adjacency("train")), links_of(graphs["bare"])
    src, dst = torch.cartesian_prod(links.any(1).nonzero()[:, 0], torch.arange(len(links))).T
    adjacency = graph.indptr, graph.indices, None, graph.depth
    assert torch.equal(are_linked(src, src * 0, dst, *adjacency), links[src, dst])
    with plain_torch():
        assert torch.equal(are_linked(src, src * 0, dst, *adjacency), links[src, dst])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spread", [0.3, 100])
def test_the_loss_is_one_softmax_over_the_target_its_near_negatives_and_the_pool(
    graphs, kind, spread
):
    torch.manual_seed(0)
    batch = batch_of(graphs[kind])
    edges, usable, (ends, near) = batch.edges, batch.negatives.near.usable, near_pairs(batch)
    z, prior = (
        normalize(1 + spread * torch.randn(len(edges.seeds), 4)),
        torch.randn(len(edges.seeds)),
    )
    temperature = np.clip(float(1 - (z[ends] * z[near]).sum(2)[usable].median()) / 2, 0.02, 0.2)
    assert (temperature < 0.1) == (spread < 1)
    shares = (edges.degrees[ends[0]] + 2.0) ** -0.5
    shares = shares / shares.sum() * (1 if edges.weights is None else edges.weights.repeat(2))

    def dense_loss(z):
        logits, total = z @ z.T / temperature + 0.7 * prior, 0
        for at, (u, v) in enumerate(zip(ends[0], ends[0].roll(len(edges.src)), strict=True)):
            pool = batch.negatives.rows[-1 if edges.seeds[u] < graphs[kind].schema.src.stop else 0]
            choices = torch.cat([v[None], near[:, at][usable[:, at]], pool[pool != u]])
            total -= shares[at] * logits[u, choices].log_softmax(0)[0]
        return total

    loss = Softmax(0.2, least_temperature=0.02, prior_weight=0.7, degree_discount=0.5)
    found = with_gradients(lambda z: loss(z, prior, edges, batch.negatives), z)
    assert_close(found, with_gradients(dense_loss, z), atol=1e-4, rtol=1e-3)
