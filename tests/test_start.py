"""The table's start, against dense maths."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from biggae.kernels import AHat, plain_relaxed, relax
from tests.helpers import a_hat


@pytest.mark.parametrize("kind", ["bare", "weighted", "two-sided"])
@pytest.mark.parametrize("width", [1, 33, 127])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_move_past_their_neighbours_mean(graphs, kind, width, dtype):
    torch.manual_seed(0)
    graph = graphs[kind]
    rows, nodes = AHat(graph.adjacency("train")), range(3, graph.num_nodes, 4)
    table = normalize(torch.randn(graph.num_nodes, width)).to(dtype)
    exact = table.float()
    expected = normalize(1.5 * normalize(a_hat(graph) @ exact) - 0.5 * exact)[3::4]
    relax(rows, nodes, table, 1.5, found := torch.empty(len(nodes), width, dtype=dtype))
    assert_close(found.float(), expected, atol=1e-2 if dtype == torch.bfloat16 else 1e-5, rtol=0)
    twin = plain_relaxed(rows, nodes, table[3::4], lambda entries: entries @ table, 1.5)
    assert_close(twin, expected, atol=1e-5, rtol=0)
