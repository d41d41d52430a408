"""The sampled and layer-wise paths against dense maths."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, softplus
from torch.testing import assert_close

from biggae.errors import UserError
from biggae.kernels.features import FeatureStore
from biggae.kernels.propagation import WholeGraph
from biggae.models import dense
from biggae.models.dense import DenseReference
from biggae.models.encoders.base import Inputs, as_parts
from biggae.models.layerwise import Layerwise
from biggae.sampling import Draws
from tests.helpers import SAMPLERS, a_hat, communities, feature_matrix, prepared, trainer_for

KINDS = ["dense", "sparse", "bare", "weighted"]


def twin_of(trainer):
    """The dense reference with a trainer's weights."""
    model = trainer.model.encoder
    twin = DenseReference(trainer.graph, model.logstd is not None)
    twin.first.data = trainer.table.rows if model.first is None else model.first.data
    twin.mu.data = model.mu.data
    if model.logstd is not None:
        twin.logstd.data = model.logstd.data
    return twin


def encoded(trainer, nodes, table):
    fanouts, draws = trainer.preset.sampled_fanouts, Draws(torch.tensor(0), 3)
    seen, model = trainer.sampler.subgraph(nodes, fanouts, draws), trainer.model
    read = table and table.product(model.encoder.table_entries(seen.blocks)[0]).requires_grad_()
    means = as_parts(model.encode(seen.blocks, Inputs(seen.features, read)))
    return model.decoder.parts(means, nodes, trainer.sampler.a_hat.degrees(nodes)), seen, read


def layerwise(trainer):
    graph = trainer.graph
    whole = WholeGraph(graph.adjacency("train"))
    x = FeatureStore(graph.features(graph.transform)) if trainer.preset.feature_width else None
    return whole.fill(
        Layerwise(trainer.model, whole, x, trainer.table and trainer.table.product).embeddings
    )


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("changes", [{}, {"precompute": False}])
def test_full_fanout_gives_the_dense_output_and_gradients(graphs, sampler, kind, changes):
    trainer = trainer_for(graphs[kind], changes, preset="paper", fanout="-1", sampler=sampler)
    twin, nodes = twin_of(trainer), torch.tensor([0, 3, 77, 150])
    (z,), seen, read = encoded(trainer, nodes, trainer.table)
    expected = twin.encode()[0][nodes]
    assert_close(z, expected)
    for output in (z, expected):
        output.sin().sum().backward()
    assert_close(trainer.model.encoder.mu.grad, twin.mu.grad)
    if read is None:
        assert_close(trainer.model.encoder.first.grad, twin.first.grad)
    else:
        rows, matrix, grad = trainer.table.ask(seen.blocks[0].entries).send_back(read.grad)()
        assert_close(matrix @ grad, twin.first.grad[rows])


@pytest.mark.parametrize("kind", KINDS)
def test_the_dense_reference_is_the_papers_formula(graphs, kind, monkeypatch):
    monkeypatch.setattr(dense, "BLOCK_SCORES", 1)
    graph = graphs[kind]
    reference, a = DenseReference(graph), a_hat(graph)
    x = torch.tensor(feature_matrix(graph)) if graph.transform else torch.eye(graph.num_nodes)
    z = a @ (a @ x @ reference.first).relu() @ reference.mu
    scores, n, m = z @ z.T, graph.num_nodes, 2 * graph.summary["train_edges"]
    weights = a / a.diag().sqrt().outer(a.diag().sqrt())
    expected = (weights * softplus(-scores)).sum() / (2 * m)
    expected = expected + softplus(scores)[a == 0].sum() / (2 * (n * n - m))
    assert_close(reference.loss(), expected)
    gradients = (
        torch.autograd.grad(loss, reference.first) for loss in (reference.loss(), expected)
    )
    assert_close(*gradients)


def test_the_dense_reference_refuses_a_large_graph(tmp_path):
    graph = prepared(tmp_path / "g", np.arange(60_000).reshape(2, -1), val=0, test=0)
    with pytest.raises(UserError, match="up to 50,000 nodes"):
        DenseReference(graph)


@pytest.mark.parametrize("model", ["gae", "vgae"])
@pytest.mark.parametrize("weight", [None, "strength"])
def test_the_mean_batch_loss_is_the_dense_loss(tmp_path, model, weight):
    edges, nodes = communities(nodes=16, rows=30, groups=2)
    graph = prepared(tmp_path / "g", edges, nodes=nodes, weight=weight, val=0, test=0)
    trainer = trainer_for(graph, {"negatives": 8}, preset="paper", model=model, fanout="-1", dim=4)
    twin, draws = twin_of(trainer), 1500
    with torch.no_grad():
        trainer.model.encoder.mu *= 3
        torch.manual_seed(0)
        batches = map(trainer.sampler.batch, range(draws))
        sampled = np.array(
            [
                trainer.model.loss(b.subgraph.blocks, b.subgraph.features, b.edges, b.negatives)
                for b in batches
            ]
        )
        whole = np.array([twin.loss() for _ in range(draws)])
        mu, logstd = twin.encode()
    tolerance = 3.5 * np.sqrt((sampled.var() + whole.var()) / draws)
    assert abs(sampled.mean() - whole.mean()) < tolerance

    # The tolerance is tight enough to miss neither the diagonal nor the KL term.
    entries, own = 2 * graph.summary["train_edges"], mu.square().sum(1)
    if model == "gae":
        diagonal = softplus(-own).sum() / entries - softplus(own).sum() / (16**2 - entries)
        assert abs(diagonal / 2) > 2 * tolerance
    else:
        kl = 0.5 * (own + ((2 * logstd).exp() - 1 - 2 * logstd).sum(1)).mean() / 16
        assert kl > 2 * tolerance


def test_mirrored_noise_steadies_the_gradient(tmp_path):
    edges, _ = communities(nodes=400, rows=4000, groups=2)
    graph = prepared(tmp_path / "g", edges, val=0, test=0)
    trainer = trainer_for(graph, {"negatives": 8}, preset="paper")
    batch, model = trainer.sampler.batch(0), trainer.model.decoder
    generator = torch.Generator().manual_seed(0)

    def gradient(mirrored):
        shared = torch.zeros(16, requires_grad=True)
        mu = shared.expand(len(batch.edges.seeds), -1)
        z = mu + torch.randn(mu.shape, generator=generator)
        pooled = mu[torch.cat(batch.negatives.rows)] if mirrored else None
        loss = model.loss(z, batch.edges, batch.negatives, pooled)
        return torch.autograd.grad(loss, shared)[0]

    plain, steady = (torch.stack([gradient(m) for _ in range(100)]).var() for m in (False, True))
    assert steady < plain / 2


def test_the_two_sided_loss_counts_pairs_across_the_sides(graphs):
    graph = graphs["two-sided"]
    trainer = trainer_for(graph, {"negatives": 40}, preset="paper")
    z = torch.randn(graph.num_nodes, 2, generator=torch.Generator().manual_seed(0))
    z[: graph.sides[0].stop] += 1
    split, model = graph.sides[0].stop, trainer.model.decoder
    scores, edges = z[:split] @ z[split:].T, a_hat(graph)[:split, split:] > 0
    expected = (softplus(-scores[edges]).mean() + softplus(scores[~edges]).mean()) / 2
    batches = map(trainer.sampler.batch, range(400))
    losses = [model.loss(z[b.edges.seeds], b.edges, b.negatives, None) for b in batches]
    assert np.mean(losses) == pytest.approx(expected.item(), abs=0.006)


@pytest.mark.parametrize("kind", KINDS)
def test_layerwise_equals_the_dense_encoder(graphs, kind, monkeypatch):
    for name, value in {
        "propagation.CHUNK_ROWS": 37,
        "propagation.CHUNK_EDGES": 300,
        "memory.SPILL_BYTES": 0,
    }.items():
        monkeypatch.setattr(f"biggae.kernels.{name}", value)
    trainer = trainer_for(graphs[kind], preset="paper", model="vgae")
    assert_close(layerwise(trainer), twin_of(trainer).encode()[0])


@pytest.mark.parametrize("kind", [*KINDS, "two-sided"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_layerwise_equals_full_fanout_over_three_hops(graphs, kind, preset):
    trainer = trainer_for(graphs[kind], preset=preset, fanout="-1,-1,-1", dim=17)
    trainer.model.eval()
    parts, _, _ = encoded(trainer, torch.arange(trainer.graph.num_nodes), trainer.table)
    assert_close(layerwise(trainer), trainer.model.decoder.joined(parts))


def test_the_default_encoder_is_its_formula(graphs):
    graph = graphs["sparse"]
    trainer, a = trainer_for(graph, dim=17), a_hat(graph)
    (features, table, _), _, _ = encoded(
        trainer_for(graph, dim=17, fanout="-1"), torch.arange(200), trainer.table
    )
    h = normalize(torch.tensor(feature_matrix(graph)) @ trainer.model.encoder.features.weight)
    assert_close(features, normalize(h + a @ h + a @ a @ h))
    assert_close(table, normalize(a @ trainer.table.rows))
