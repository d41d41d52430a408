"""`biggae.models` in a user's own loop, on the blocks of DGL's sampler."""

import re

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.testing import assert_close

from biggae.models import GAE, GCN, VGAE, InnerProduct
from tests.helpers import ROOT, finish, real, start, trainer_for

dgl = pytest.importorskip("dgl")
NODES, SEEDS = 40, torch.tensor([7, 0, 39, 12])
EDGES = torch.tensor([0, 1, 2]), torch.tensor([1, 3, 3])
NEGATIVES = torch.tensor([0, 1, 2]), torch.tensor([2, 2, 0])


@pytest.fixture
def graph():
    """Its last node has no edge."""
    torch.manual_seed(0)
    dgl.seed(0)
    drawn = dgl.graph(tuple(torch.randint(NODES - 1, (2, 120))), num_nodes=NODES)
    graph = dgl.to_bidirected(drawn.remove_self_loop())
    graph.ndata["x"] = torch.randn(NODES, 6)
    return graph


def a_hat_of(graph):
    a = torch.eye(NODES)
    a[graph.edges()] = 1
    return a / (a.sum(0) * a.sum(1, keepdim=True)).sqrt()


def sampled(graph, fanouts, seeds=SEEDS):
    nodes, _, blocks = dgl.dataloading.NeighborSampler(fanouts).sample(graph, seeds)
    return blocks, graph.ndata["x"][nodes]


@pytest.mark.parametrize("layers", [2, 3])
@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
def test_gcn_gives_the_papers_output_and_gradients(graph, layers, ids):
    given = graph.astype(ids)
    gcn = GCN(6, 5, 3, degrees=given.in_degrees(), num_layers=layers)
    a_hat, h = a_hat_of(graph), graph.ndata["x"]
    for weights in (gcn.first, *gcn.middle):
        h = (a_hat @ h @ weights).relu()
    expected = (a_hat @ h @ gcn.mu)[SEEDS]
    found = GAE(gcn).encode(*sampled(given, [-1] * layers, SEEDS.to(ids)))
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(z.sin().sum(), [*gcn.parameters()]) for z in (found, expected))
    )


def test_a_whole_graph_serves_as_its_own_blocks(graph):
    gcn, a_hat, x = GCN(6, 5, 3), a_hat_of(graph), graph.ndata["x"]
    expected = a_hat @ (a_hat @ x @ gcn.first).relu() @ gcn.mu
    assert_close(gcn([graph, graph], x), expected)
    assert_close(gcn(*sampled(graph, [-1, -1], graph.nodes())), expected)


def test_a_subgraph_goes_by_its_own_numbers(graph):
    order = torch.randperm(NODES)
    shuffled = graph.subgraph(order)
    gcn = GCN(6, 5, 3, degrees=shuffled.in_degrees())
    found, gcn.degrees = gcn([shuffled] * 2, shuffled.ndata["x"]), None
    assert_close(found, gcn([graph] * 2, graph.ndata["x"])[order])


def test_a_sample_of_neighbours_is_unbiased(graph):
    gcn = GCN(6, 5, 3, degrees=graph.in_degrees())
    with torch.no_grad():  # on positive numbers ReLU is linear
        for tensor in (graph.ndata["x"], *gcn.parameters()):
            tensor.abs_()
        draws = torch.stack([gcn(*sampled(graph, [2, 2])) for _ in range(150)])
        assert_close(draws.mean(0), gcn(*sampled(graph, [-1, -1])), rtol=0.04, atol=0)
        assert draws.std(0).max() > 0.1 * draws.mean()


def reconstruction(z):
    src, dst = torch.cat([torch.stack(EDGES), torch.stack(NEGATIVES)], dim=1)
    return cross_entropy((z @ z.T)[src, dst], torch.tensor([1.0, 1, 1, 0, 0, 0]))


def test_the_gaes_loss_is_the_cross_entropy(graph):
    model, given = GAE(GCN(6, 5, 3, degrees=graph.in_degrees())), sampled(graph, [3, 3])
    assert_close(model.loss(*given, EDGES, NEGATIVES), reconstruction(model.encode(*given)))


def test_the_vgaes_loss_is_that_of_a_draw_and_the_kl(graph):
    gcn = GCN(6, 5, 3, degrees=graph.in_degrees(), variational=True)
    model, given = VGAE(gcn, num_nodes=NODES), sampled(graph, [3, 3])
    mu, logstd = gcn(*given)
    posterior = Normal(mu, logstd.exp())
    kl = kl_divergence(posterior, Normal(0, 1)).sum(1)[NEGATIVES[1]].mean() / NODES
    torch.manual_seed(1)
    expected = reconstruction(posterior.rsample()) + kl
    torch.manual_seed(1)
    found = model.loss(*given, EDGES, NEGATIVES)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss, [*gcn.parameters()]) for loss in (found, expected)))
    assert_close(model.encode(*given), mu)


def test_any_modules_may_encode_and_decode(graph):
    class Sage(dgl.nn.SAGEConv):
        def forward(self, blocks, x):
            return super().forward(blocks[0], x)

    class Bilinear(nn.Bilinear):
        def forward(self, z, pairs):
            return super().forward(z[pairs[0]], z[pairs[1]]).squeeze(1)

    model = GAE(Sage(6, 3, "mean"), Bilinear(3, 3, 1))
    model.loss(*sampled(graph, [3]), EDGES, NEGATIVES).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_an_encoder_may_have_any_precision(dtype):
    class Constant(nn.Embedding):
        def forward(self, blocks, x):
            return self.weight.chunk(2, dim=1)

    model = VGAE(Constant(4, 6, dtype=dtype), num_nodes=4)
    model.loss([], None, EDGES, NEGATIVES).backward()
    assert model.encoder.weight.grad.all()


def test_mistakes_name_their_mend(graph):
    given, degrees = sampled(graph, [3, 3]), graph.in_degrees()
    with pytest.raises(ValueError, match="3 blocks"):
        GCN(6, 5, 3, degrees=degrees, num_layers=3)(*given)
    for wrong in (given[1][:3], graph.ndata["x"], given[1].double(), given[1].to_sparse()):
        with pytest.raises(ValueError, match=f"just the {len(given[1])} input nodes"):
            GCN(6, 5, 3)(given[0], wrong)
    with pytest.raises(TypeError, match="needs a VGAE"):
        GAE(GCN(6, 5, 3, variational=True)).encode(*given)
    with pytest.raises(TypeError, match="variational=True"):
        VGAE(GCN(6, 5, 3, degrees=degrees), num_nodes=NODES).loss(*given, EDGES, NEGATIVES)


@pytest.mark.parametrize("cls", [GAE, VGAE])
def test_the_paper_preset_is_these_classes(graphs, cls):
    model = trainer_for(graphs["dense"], preset="paper", model=cls.__name__.lower()).model
    assert list(map(type, (model, model.encoder, model.decoder))) == [cls, GCN, InnerProduct]


def test_the_example_reaches_the_papers_auc(tmp_path):
    real("cora")
    said = finish(start(ROOT / "examples/cora_vgae.py", cwd=tmp_path)).stdout
    # Runs vary by half a point. Untrained, it scores 71.
    assert 90 < float(re.fullmatch(r"test AUC (\S+)\n", said)[1]) < 94
