"""Which rank holds which rows, and what travels between them, against dense maths."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from biggae.kernels.shards import Shard, by_owner, over_shards, sums_of
from biggae.runs.checkpoints import Checkpoints
from tests.helpers import dense
from tests.test_twins import every_way, matrix_of

worlds = st.sampled_from([1, 2, 3, 7, 64])


def shards_of(count, world):
    return [Shard(count, rank, world) for rank in range(world)]


@given(st.integers(1, 300), worlds)
def test_each_node_has_one_owner_and_its_row_there(count, world):
    owned = [shard.nodes() for shard in shards_of(count, world)]
    assert torch.cat(owned).sort().values.equal(torch.arange(count))
    for shard, nodes in zip(shards_of(count, world), owned, strict=True):
        assert (nodes // world).equal(torch.arange(shard.height))
        assert shard.holds(torch.arange(count)).nonzero()[:, 0].equal(nodes)


@pytest.mark.parametrize("world", [2, 3, 8])
def test_owners_get_even_loads_however_the_degrees_follow_the_numbers(world):
    nodes = np.arange(1 << 17)
    hubs_first, by_turns = (nodes + 10.0) ** -0.7, nodes % world == 0
    kronecker = 2.0 ** -np.bitwise_count(nodes).astype(float)
    for degrees in (hubs_first, by_turns, kronecker):
        loads = [degrees[shard.nodes()].sum() for shard in shards_of(len(nodes), world)]
        assert max(loads) < 1.05 * np.mean(loads)


@given(st.integers(0, 999), worlds)
def test_the_owners_sums_add_up_to_the_product(seed, world):
    matrix, table = matrix_of(seed), torch.randn(17, 5)
    own = [table[shard.nodes()] for shard in shards_of(17, world)]
    expected = dense(matrix, 17) @ table
    shards = pad_sequence(own, batch_first=True)
    assert_close(over_shards(matrix, shards) @ shards.flatten(0, 1), expected)

    def work():
        entries = torch.empty(len(matrix.columns), 2, dtype=torch.int32)
        asked = by_owner(matrix, world, entries)
        served = map(sums_of, entries.split(asked.entry_counts))
        sums = [dense(one, len(rows)) @ rows for one, rows in zip(served, own, strict=True)]
        assert list(map(len, sums)) == asked.sum_counts
        assert_close(torch.zeros(23, 5).index_add(0, asked.rows, torch.cat(sums)), expected)
        return entries, asked

    every_way(work)


def test_the_kernel_finds_the_owners_of_the_largest_graphs_nodes():
    matrix = matrix_of(0)
    matrix.columns.copy_(torch.randint(2**31 - 1000, 2**31 - 1, matrix.columns.shape))
    for world in (3, 49):
        into = torch.empty(len(matrix.columns), 2, dtype=torch.int32)
        every_way(lambda world=world, into=into: (by_owner(matrix, world, into), into.clone()), 0)


@pytest.mark.parametrize("written_by", [1, 2, 5])
@pytest.mark.parametrize("read_by", [1, 2, 5])
def test_any_number_of_ranks_reads_what_any_number_wrote(tmp_path, written_by, read_by):
    files, whole = (
        Checkpoints(tmp_path),
        {"table": torch.randn(4, 3), "table.square": torch.rand(4)},
    )

    def rows_of(shard):
        return {name: tensor[shard.nodes()] for name, tensor in whole.items()}

    if written_by == 1:
        files.write("start", whole)
    else:
        parts = [files.write_part("start", rows_of(one), one) for one in shards_of(4, written_by)]
        files.write("start", {}, parts=parts)
    assert_close(files.read("start")[0], whole, rtol=0, atol=0)
    for shard in shards_of(4, read_by):
        assert_close(files.read("start", shard)[0], rows_of(shard), rtol=0, atol=0)
