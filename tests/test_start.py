"""The table's start, against dense maths."""

from contextlib import nullcontext
from statistics import mean

import numpy as np
import pytest
import torch
from scipy.stats import kstest
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import biggae
from biggae.kernels import AHat
from biggae.kernels.draws import noise_of
from biggae.kernels.relaxation import move_towards, relax
from biggae.kernels.shards import Shard
from biggae.runs.folder import Run
from tests.back_ends import plain_torch
from tests.helpers import a_hat, communities, held_out_mrr, prepared


@pytest.mark.parametrize("kind", ["bare", "weighted", "two-sided"])
@pytest.mark.parametrize("width", [1, 33, 127])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_move_past_their_neighbours_mean(graphs, kind, width, dtype):
    torch.manual_seed(0)
    graph = graphs[kind]
    rows, nodes = AHat(graph.adjacency("train")), torch.arange(3, graph.num_nodes, 4)
    table = normalize(torch.randn(graph.num_nodes, width)).to(dtype)
    exact = table.float()
    expected = normalize(1.5 * normalize(a_hat(graph) @ exact) - 0.5 * exact)[3::4]
    tolerance, moved = 1e-2 if dtype == torch.bfloat16 else 1e-5, torch.empty_like(table[3::4])
    for world in (1, 3):
        shards = [table[Shard(len(table), rank, world).nodes()] for rank in range(world)]
        relax(rows, nodes, pad_sequence(shards, batch_first=True), 1.5, moved.zero_())
        assert_close(moved.float(), expected, atol=tolerance, rtol=0)
    for way in (nullcontext, plain_torch):
        with way():
            sums, twin = rows.rows(nodes).by_node @ table, torch.zeros_like(expected)
            move_towards(exact[3::4], sums, 1.5, twin)
        assert_close(twin, expected, atol=1e-5, rtol=0)


def test_the_noise_is_uniform_and_follows_the_node_and_the_seed_alone():
    noise = noise_of(torch.arange(3000), 33, 7, 0.5)
    assert noise_of(torch.tensor([5, 2999]), 33, 7, 0.5).equal(noise[[5, 2999]])
    assert kstest(noise.flatten(), "uniform", (-0.5, 1)).pvalue > 0.001
    others = noise.roll(1, 0), noise_of(torch.arange(3000), 33, 8, 0.5)
    correlations = torch.cat([noise, *others], dim=1).T.corrcoef()
    assert (correlations - torch.eye(99)).abs().max() < 0.1


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize("dim", [9, 128])
def test_the_start_finds_groups_that_follow_a_pattern_in_the_ids(tmp_path, two_sided, dim):
    """Nine edges in ten join ids that are equal modulo 8. At 128 most directions are noise."""
    graph = prepared(tmp_path / "graph", communities()[0], bipartite=two_sided)
    runs = (biggae.train(graph.path, tmp_path / str(s), steps=0, dim=dim, seed=s) for s in range(4))
    assert mean(run["validation"]["ndcg"] for run in runs) > 0.33


def test_without_validation_the_start_is_nearly_as_good_on_a_large_grid(tmp_path):
    nodes = np.arange(180 * 180).reshape(180, 180)
    ends = [[nodes[:, :-1], nodes[:-1]], [nodes[:, 1:], nodes[1:]]]
    edges = np.array([np.concatenate(end, axis=None) for end in ends])
    edges = edges[:, np.random.default_rng(0).random(edges.shape[1]) < 0.85]

    def mrr(val):
        graph = prepared(tmp_path / f"graph-{val}", edges, val=val, test=0.01)
        biggae.train(graph.path, tmp_path / str(val), steps=0, dim=16)
        run = Run.open(tmp_path / str(val))
        return held_out_mrr(run, run.checkpoints.weights(0))

    assert mrr(0) > 0.8 * mrr(0.01)
