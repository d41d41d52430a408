import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from biggae.kernels import EdgeOrder, Groups
from biggae.kernels.epochs import shuffled
from biggae.sampling import Draws
from biggae.sampling.blocks import BlockSampler
from tests.helpers import SAMPLERS, a_hat, dense, prepared, trainer_for


def draws_of(seed, most=1):
    return Draws(torch.tensor(seed), most)


def spread_out(block, nodes):
    """A block with a column for every node of the graph."""
    matrix = torch.zeros(len(block.inputs.matrix.offsets) - 1, nodes)
    matrix[:, block.inputs.used] = dense(block.inputs.matrix, len(block.inputs.used))
    return matrix


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_path_of_three_has_the_values_worked_out_on_paper(tmp_path, sampler):
    graph = prepared(tmp_path / "g", [(0, 1), (1, 2)], val=0, test=0)
    blocks = BlockSampler(graph.adjacency("train"), sampler)
    (block,) = blocks.sample(torch.arange(3), [-1], draws_of(0))
    link = 6**-0.5
    expected = [[1 / 2, link, 0], [link, 1 / 3, link], [0, link, 1 / 2]]
    torch.testing.assert_close(spread_out(block, 3), torch.tensor(expected))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_subset_of_neighbours_is_equally_likely(tmp_path, sampler):
    stars = [(hub, 1000 + leaf) for hub in range(500) for leaf in range(6)]
    blocks = BlockSampler(
        prepared(tmp_path / "g", stars, val=0, test=0).adjacency("train"), sampler
    )
    eids = torch.cat(
        [blocks.picker(torch.arange(500), 3, draws_of(seed).key()) for seed in range(10)]
    )
    assert (eids.view(10, 500, 3) // 6 == torch.arange(500)[:, None]).all()
    drawn = Counter(tuple(sorted(row)) for row in (eids % 6).view(-1, 3).tolist())
    assert set(drawn) == set(combinations(range(6), 3))
    assert chisquare(list(drawn.values())).pvalue > 0.001


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("kind", ["bare", "weighted"])
@pytest.mark.parametrize("hide", [False, True])
def test_blocks_are_exact_at_full_fanout_and_unbiased_below(graphs, sampler, kind, hide):
    graph, rng, draws = graphs[kind], np.random.default_rng(0), draws_of(0, 502)
    blocks = BlockSampler(graph.adjacency("train"), sampler)
    hidden = pairs = None
    if hide:
        eids = torch.from_numpy(rng.integers(len(blocks.a_hat.indices), size=200))
        pairs = (
            torch.searchsorted(blocks.a_hat.indptr, eids, right=True) - 1,
            blocks.a_hat.indices[eids],
        )
        hidden = blocks.a_hat.excluding(eids, blocks.a_hat.find_edges(eids), graph.schema)
    nodes, expected = torch.arange(graph.num_nodes), a_hat(graph, pairs)

    def sample(fanout):
        (block,) = blocks.sample(nodes, [fanout], draws, hidden)
        inputs = len(block.inputs.used)
        torch.testing.assert_close(
            dense(block.inputs.transposed, len(nodes)).T, dense(block.inputs.matrix, inputs)
        )
        return spread_out(block, len(nodes))

    def error(matrix):
        return (matrix - expected).norm() / expected.norm()

    torch.testing.assert_close(sample(-1), expected)
    assert error(sample(2)) > 1
    assert error(sum(sample(2) for _ in range(500)) / 500) < 0.1


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_neither_direction_of_a_target_reaches_the_encoder(graphs, sampler):
    batch = trainer_for(graphs["dense"], sampler=sampler, dim=9).sampler.batch(0)
    nodes = batch.edges.seeds
    src, dst = nodes[batch.edges.src], nodes[batch.edges.dst]
    for block in reversed(batch.subgraph.blocks):
        matrix = torch.zeros(200, 200)
        matrix[nodes] = spread_out(block, 200)
        assert not matrix[src, dst].any() and not matrix[dst, src].any()
        assert matrix.count_nonzero() > 800
        nodes = block.inputs.used


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_batch_follows_from_its_step_alone_on_several_threads(graphs, sampler):
    torch.set_num_threads(2)
    try:
        first, second = (
            trainer_for(graphs["bare"], sampler=sampler, fanout="2,2", dim=9).sampler for _ in "ab"
        )
        other = [second.batch(step) for step in range(7)][-1]
        blocks = [batch.subgraph.blocks[0] for batch in (first.batch(7), second.batch(7), other)]
    finally:
        torch.set_num_threads(1)
    assert spread_out(blocks[0], 200).equal(spread_out(blocks[1], 200))
    assert not spread_out(blocks[0], 200).equal(spread_out(blocks[2], 200))


def test_one_threads_hidden_edges_do_not_reach_anothers_blocks(graphs):
    source, nodes = trainer_for(graphs["bare"], dim=9).sampler, torch.arange(200)

    def whole():
        return source.blocks.sample(nodes, [-1], draws_of(0))[0].entries.values

    expected = whole()
    with ThreadPoolExecutor(1) as prefetcher:
        batches = prefetcher.map(source.batch, range(50))
        assert all(whole().equal(expected) for _ in range(50))
        list(batches)


def test_training_batches_hold_training_edges_only(graphs):
    graph = graphs["bare"]
    source, seen = trainer_for(graph, dim=9).sampler, set()
    for batch in map(source.batch, range(12)):
        ends = (batch.edges.seeds[end].tolist() for end in (batch.edges.src, batch.edges.dst))
        seen |= set(map(frozenset, zip(*ends, strict=True)))
    assert seen == set(map(frozenset, graph.pairs("train").T.tolist()))


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_each_side_has_a_pool_of_its_own(graphs, preset):
    graph = graphs["two-sided"]
    batch = trainer_for(graph, preset=preset, dim=9).sampler.batch(0)
    for side, pool in zip(graph.sides, batch.negatives.rows, strict=True):
        assert set(batch.edges.seeds[pool].tolist()) <= set(range(side.start, side.stop))


@given(st.integers(1, 3000), st.integers(0, 2**53 - 1))
def test_shuffling_is_a_permutation(size, key):
    found = shuffled(torch.arange(size), size, math.isqrt(size), torch.tensor(key))
    assert sorted(found.tolist()) == list(range(size))


@pytest.mark.parametrize("size", [9999, 10_000, 10_200])  # around a square
def test_an_edge_tells_nothing_of_where_the_next_one_lies(size):
    order = EdgeOrder(size, size, 1, 7, 0, 1)
    tenths = torch.stack([order.eids(torch.tensor(epoch)) * 10 // size for epoch in range(50)])
    for first, second in ((tenths[:, :-1], tenths[:, 1:]), (tenths[:-1], tenths[1:])):
        assert chisquare((10 * first + second).flatten().bincount()).pvalue > 0.001


def test_a_pool_is_distinct_nodes_of_which_each_is_as_likely(graphs):
    negatives = trainer_for(graphs["bare"], dim=9, negatives=70).sampler.negatives
    pools = torch.stack([negatives.draw(draws_of(seed))[0][0] for seed in range(2000)])
    assert all(len(pool.unique()) == 70 for pool in pools)
    assert (pools.flatten().bincount(minlength=200) / 2000 - 0.35).abs().max() < 0.04


@given(st.integers(1, 4), st.integers(1, 6), st.sampled_from([1, 4]), st.integers(0, 99))
def test_an_epoch_deals_each_slot_to_one_rank_once(world, steps, run_length, seed):
    count = 8 * world * steps
    orders = [EdgeOrder(count, 8, run_length, seed, rank, world) for rank in range(world)]
    dealt = np.concatenate(
        [order.eids(torch.tensor(step)) for order in orders for step in range(steps)]
    )
    assert sorted(dealt) == list(range(count))


@given(st.lists(st.integers(0, 20) | st.integers(0, 2**31 - 2), min_size=1))
def test_groups_equal_unique(ids):
    groups = Groups.of(torch.tensor(ids))
    distinct, labels, counts = np.unique(ids, return_inverse=True, return_counts=True)
    assert groups.distinct.tolist() == distinct.tolist()
    assert groups.labels.tolist() == labels.tolist()
    assert groups.offsets.diff().tolist() == counts.tolist()
    assert groups.order.tolist() == np.argsort(ids, kind="stable").tolist()
