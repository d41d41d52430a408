"""Each kernel and optimiser against its twin in plain torch."""

import pytest
import torch
from torch.nn.functional import normalize, softplus
from torch.testing import assert_close

from biggae.kernels import functional
from biggae.kernels.sparse import Csr, fetch
from biggae.models.decoders.softmax import Softmax
from biggae.models.optimisers import Adam, LazyAdam, RowAdagrad, RowGradient
from tests.helpers import dense, feature_matrix, trainer_for


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def trainer(graphs):
    return trainer_for(graphs["sparse"], {"negatives": 20}, dim=9, batch_size=30)


def assert_twins(kernel, twin, *inputs):
    results = []
    for function in (kernel, twin):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = function(*(leaf.clone() for leaf in leaves))
        results.append([output, *torch.autograd.grad(output.sin().sum(), leaves)])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def joined(*tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def test_aggregation(trainer):
    block = trainer.sampler.batch(0).subgraph.blocks[0]
    h = torch.randn(len(block.inputs.used), 5)
    matrix = dense(block.inputs.matrix, len(h))
    assert_twins(block.aggregate, lambda h: matrix @ h, h)
    assert_twins(lambda h: block.aggregate(h.relu()), lambda h: matrix @ h.relu(), h)


@pytest.mark.parametrize("step", [2, 20])
def test_sparse_projection_of_many_rows_and_of_few(trainer, step):
    nodes = torch.arange(0, 200, step)
    x, plain = trainer.sampler.features.rows(nodes), torch.tensor(feature_matrix(trainer.graph))
    assert_twins(
        lambda w: functional.project(x, w), lambda w: plain[nodes] @ w, torch.randn(150, 4)
    )


def test_rows():
    h, rows = torch.randn(9, 4), torch.tensor([1, 4, 8])
    assert_twins(lambda h: functional.distinct_rows(h, rows), lambda h: h[rows], h)
    assert fetch(h, rows).equal(h[rows])


def test_unit_length():
    assert_twins(functional.unit, normalize, torch.randn(9, 4))
    assert not functional.unit(torch.zeros(1, 4)).any()


def test_pair_scores(trainer):
    batch = trainer.sampler.batch(0)
    pairs, pool, z = (
        batch.edges,
        batch.negatives.rows[0].repeat(2),
        torch.randn(len(batch.edges.seeds), 4),
    )
    assert_twins(
        lambda z: joined(*functional.pair_scores(z, pairs, pool)),
        lambda z: joined((z[pairs.src] * z[pairs.dst]).sum(1), z[pool]),
        z,
    )


@pytest.mark.parametrize("kind", ["bare", "weighted", "two-sided"])
def test_softmax_loss(graphs, kind):
    changes = {"negatives": 20, "near_negatives": False}
    batch = trainer_for(graphs[kind], changes, dim=9, batch_size=30).sampler.batch(0)
    pairs, count = batch.edges, len(batch.edges.seeds)
    prior, weights = torch.randn(count), torch.ones(30) if pairs.weights is None else pairs.weights

    def twin(z):
        logits, total = z @ z.T / 0.2 + prior, 0
        for choosers, chosen in ((pairs.src, pairs.dst), (pairs.dst, pairs.src)):
            for u, v, weight in zip(choosers, chosen, weights, strict=True):
                pool = batch.negatives.rows[
                    -1 if batch.edges.seeds[u] < graphs[kind].schema.src.stop else 0
                ]
                total += weight * softplus(logits[u, pool[pool != u]].logsumexp(0) - logits[u, v])
        return total / 60

    z = normalize(torch.randn(count, 4))
    assert_twins(lambda z: Softmax(0.2)(z, prior, batch.edges, batch.negatives), twin, z)


def test_extreme_values_give_a_finite_loss_that_still_has_a_gradient(graphs):
    trainer = trainer_for(graphs["dense"], preset="paper", model="vgae")
    trainer.model.encoder.logstd.data *= 1e4
    trainer.model.encoder.mu.data *= 1e3
    batch = trainer.sampler.batch(0)
    loss, _ = trainer.gradients(batch, batch)
    assert loss.isfinite()
    assert trainer.model.encoder.mu.grad.isfinite().all() and trainer.model.encoder.mu.grad.any()


def test_adam():
    start = torch.randn(3, 2)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in "ab")
    optimisers = (
        Adam({"unused": torch.nn.Parameter(start[0]), "w": ours}, lambda _: 0.1),
        torch.optim.Adam([theirs], 0.1),
    )
    for grad in torch.randn(4, 3, 2):
        ours.grad, theirs.grad = grad.clone(), grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert_close(ours, theirs)


def test_lazy_adam(trainer):
    embedding = torch.nn.Embedding(9, 4, sparse=True)
    table = embedding.weight.detach().clone()
    ours = LazyAdam(table, trainer.preset.table_lr)
    theirs = torch.optim.SparseAdam(embedding.parameters(), trainer.preset.table_lr)
    for step in range(1, 5):
        rows, grads = torch.randperm(9)[:4].sort().values, torch.randn(4, 4)
        theirs.zero_grad()
        embedding(rows).backward(grads)
        theirs.step()
        ours.step(RowGradient(rows, Csr.selecting(torch.arange(4)), grads), step)
    assert_close(table, embedding.weight)


def test_row_adagrad(trainer):
    table = torch.randn(9, 4)
    expected, squares, optimiser = (
        table.clone(),
        torch.zeros(9, 1),
        RowAdagrad(table, trainer.preset.table_lr, 0.5),
    )
    for step in range(1, 5):
        rows, grads = torch.randperm(9)[:4].sort().values, torch.randn(4, 4)
        squares[rows] += grads.square().sum(1, keepdim=True)
        expected[rows] -= trainer.preset.table_lr * grads / (squares[rows] + 0.5).sqrt()
        optimiser.step(RowGradient(rows, Csr.selecting(torch.arange(4)), grads), step)
    assert_close(table, expected)
