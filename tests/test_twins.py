"""Numba's kernels, Triton's and their twins in plain torch against each other, on drawn shapes."""

import ctypes
import mmap
import os
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.testing import assert_close

import biggae
from biggae.graph.adjacency import Adjacency
from biggae.graph.schema import Schema
from biggae.kernels import draws, first_layer, functional, softmax
from biggae.kernels.a_hat import AHat, Segments
from biggae.kernels.best import keep_best
from biggae.kernels.compiled import triton_for
from biggae.kernels.epochs import EdgeOrder
from biggae.kernels.groups import Groups, offsets_of
from biggae.kernels.hashing import random_bits, subsets
from biggae.kernels.logistic import cross_entropy
from biggae.kernels.products import product
from biggae.kernels.relaxation import relax
from biggae.kernels.searching import places_in
from biggae.kernels.segments import etype_sums
from biggae.kernels.sparse import Csr, add_rows, fetch, put
from biggae.models.optimisers import LazyAdam, RowAdagrad, RowGradient
from biggae.runs.folder import Run
from biggae.training.trainer import multiplies_in_bf16
from tests.back_ends import OTHER_BACK_ENDS, needs_triton, triton
from tests.helpers import (
    ROOT,
    assert_learned,
    communities,
    dense,
    finish,
    prepared,
    start,
    trainer_for,
)

seeds, widths = st.integers(0, 999), st.sampled_from([1, 7, 31, 32, 33, 64, 127, 130])
stored = st.sampled_from([torch.float32, torch.bfloat16])


def every_way(work, tolerance=1e-4):
    found = work()
    for back_end in OTHER_BACK_ENDS:
        with back_end():
            assert_close(found, work(), rtol=tolerance, atol=tolerance)


def with_gradients(function, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    return [
        *outputs,
        *torch.autograd.grad(
            sum((o + 1).abs().sqrt().sum() if o.ndim == 0 else o.sin().sum() for o in outputs),
            leaves,
        ),
    ]


def matrix_of(seed, rows=23, columns=17):
    torch.manual_seed(seed)
    offsets = offsets_of(torch.randint(6, (rows,)))
    count = int(offsets[-1])
    return Csr(offsets, torch.randint(columns, (count,)), torch.randn(count))


@given(seeds, widths, stored, st.booleans())
def test_products(seed, width, dtype, add):
    matrix, h, before = matrix_of(seed), torch.randn(17, width).to(dtype), torch.randn(23, width)
    every_way(lambda: (matrix.times(h, before.clone(), add), fetch(h, matrix.columns)))
    assert_close(matrix @ h, dense(matrix, 17) @ h.float())


@given(seeds, st.sampled_from([1, 3, 2048, 2**22 + 1, 2**31 - 1]))
def test_sorting(seed, limit):
    matrix = matrix_of(seed, columns=limit)

    def work():
        compact = matrix.compacted()
        return vars(Groups.of(matrix.columns)), vars(compact.matrix), vars(compact.transposed)

    every_way(work)


@given(seeds, st.booleans(), st.sampled_from([-1, 1, 3]))
def test_rows_of_a_hat(seed, weighted, fanout):
    torch.manual_seed(seed)
    edges = torch.randint(30, (2, 80)).numpy()
    weights = (1 + edges.sum(axis=0) % 3).astype("f4").repeat(2) if weighted else None
    a_hat = AHat(Adjacency.of(33, edges.T.ravel(), edges[::-1].T.ravel(), weights=weights))
    eids, nodes = torch.randint(len(a_hat.indices), (9,)), torch.arange(33)

    def work():
        hidden = a_hat.excluding(eids, a_hat.find_edges(eids), Schema.of({"node": 33}))
        picked = partial(subsets, a_hat.indptr, fanout=fanout, key=torch.tensor(seed))
        with a_hat.without(hidden):
            return vars(a_hat.rows(nodes, fanout, picked, hidden).entries)

    every_way(work)


@given(seeds, widths)
def test_unit_length_dense_products_and_draws(seed, width):
    torch.manual_seed(seed)
    (h, logstd, noise), pool = torch.randn(3, 70, width), torch.randint(70, (9,))
    logstd.clamp_(max=2)  # the sine of a larger draw would magnify its rounding
    logstd[0], noise[0] = 12, 1e-5  # past the cap
    weight = torch.randn(width, 5)
    every_way(lambda: with_gradients(functional.unit, h + 3))
    every_way(
        lambda: with_gradients(lambda *given: draws.reparametrise(*given, noise, pool), h, logstd),
        1e-3,
    )
    with patch.object(functional, "TILE_ROWS", 32):
        for weights in ([weight], [weight, torch.randn(width, 2)]):
            every_way(partial(with_gradients, functional.dense_products, h, *weights), 1e-3)


@given(seeds, widths, st.sampled_from([9, 5000]))
def test_adding_rows_that_repeat_on_several_threads(seed, width, count):
    torch.manual_seed(seed)
    matrix, rows = torch.randn(count, width), torch.randint(count, (count,))
    values = torch.randn(count, width)
    expected = matrix.index_add(0, rows, values)
    every_way(lambda: (add_rows(own := matrix.clone(), rows, values), own)[1])
    with patch("biggae.kernels.threads.thread_count", lambda: 2):
        add_rows(matrix, rows, values)
    assert_close(matrix, expected)


@given(seeds, widths, widths, st.sampled_from([32, 37, 2100]), st.booleans(), st.booleans())
def test_dense_products(seed, depth, width, height, across, down):
    torch.manual_seed(seed)
    first = torch.randn(depth, height).T if across else torch.randn(height, depth)
    second = torch.randn(width, depth).T if down else torch.randn(depth, width)
    assert_close(product(first, second), first @ second, atol=1e-4, rtol=0)


@given(seeds, st.integers(1, 500))
def test_searches(seed, count):
    torch.manual_seed(seed)
    values, wanted = offsets_of(torch.randint(3, (count,))), torch.randint(count + 9, (150,))
    every_way(lambda: places_in(values, wanted))


@given(stored)
def test_a_row_at_the_end_of_its_memory_is_read_and_written_within_it(dtype):
    page, memory = mmap.PAGESIZE, mmap.mmap(-1, 2 * mmap.PAGESIZE)
    numbers = torch.frombuffer(memory, dtype=dtype)[: page // dtype.itemsize]
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(numbers.data_ptr() + page), page, 0) == 0
    for width in range(1, 70):
        matrix, last = numbers[-2 * width :].view(2, width).zero_(), torch.tensor([1])
        put(matrix, last, row := torch.arange(1.0, width + 1)[None])
        assert (Csr.selecting(last) @ matrix).equal(row) and not matrix[0].any()
        put(matrix, last - 1, -row)
        assert fetch(matrix, torch.arange(2)).equal(torch.cat([-row, row]))


@given(seeds, widths, widths, st.sampled_from([8, 1024]), st.booleans())
def test_first_layer(seed, inputs, width, tile, bf16):
    matrix = matrix_of(seed, rows=70)
    x = torch.randint(-3, 4, (17, inputs)) / 4  # exact in 16 bits
    weight = torch.randint(-3, 4, (inputs, width)) / 4
    with patch.object(first_layer, "ROWS_AT_ONCE", tile), torch.autocast("cpu", enabled=bf16):
        held = x.bfloat16() if bf16 else x
        found = with_gradients(lambda w: first_layer.rectified_sums(matrix, held, w), weight)
    expected = with_gradients(lambda w: dense(matrix, 17) @ (x @ w).relu(), weight)
    assert_close(found, expected, rtol=0, atol=0.08 if bf16 else 1e-4)


@given(seeds, widths, widths, st.booleans(), st.booleans())
def test_softmax(seed, width, pool, bf16, within):
    targets = matrix_of(seed, rows=300)
    count = len(targets.values)
    targets = Csr(targets.offsets, torch.randperm(count), targets.values.abs())
    etypes, excluded = torch.randint(4, (300,)).sort().values, torch.randint(-1, pool - 1, (300, 2))
    groups = tuple(torch.randint(-1, 2, (count,), dtype=torch.int32) for count in (300, pool))
    choices = softmax.SoftmaxRows(targets, etypes, excluded, groups if within else None)
    given = (
        torch.randn(300, width),
        torch.randn(pool, width) / width**0.5,
        torch.rand(4, pool) + 0.1,
        torch.randn(count),
    )

    def work():
        return with_gradients(lambda *own: softmax.sampled_softmax(*own, choices), *given)

    with patch.object(softmax, "TILE_TERMS", 0), torch.autocast("cpu", enabled=bf16):
        found = work()
    for back_end in OTHER_BACK_ENDS:
        with back_end():
            for own, expected in zip(found, work(), strict=True):
                assert (own - expected).norm() <= (0.03 if bf16 else 1e-4) * expected.norm()


@given(seeds, st.floats(0.1, 2), st.sampled_from([0, -0.3, 1]), st.booleans())
def test_cross_entropy(seed, as_edge, as_non_edge, weighted):
    torch.manual_seed(seed)
    logits, weights = (
        torch.randn(200) * torch.rand(200) ** 9 * 200,
        torch.rand(200) if weighted else None,
    )
    loss = partial(cross_entropy, as_edge=as_edge, as_non_edge=as_non_edge, weights=weights)
    every_way(lambda: with_gradients(loss, logits))


@given(seeds, widths)
def test_scores_of_pairs(seed, width):
    torch.manual_seed(seed)
    z, (src, dst, pool) = torch.randn(30, width) / width**0.25, torch.randint(30, (3, 50))
    pairs = functional.Pairs.of(src, dst, None, 30)
    every_way(lambda: with_gradients(lambda z: functional.pair_scores(z, pairs, pool), z))


@given(seeds, st.integers(1, 70), st.integers(1, 9), st.integers(1, 4))
def test_draws_are_the_same_on_every_back_end(seed, count, width, run_length):
    key, indptr = torch.tensor(seed * 12_345_678_901), torch.arange(count + 1).square() * width
    order = EdgeOrder(2**33 // (seed + 1), count, run_length, int(key), 1, 3)

    def work():
        nodes = torch.arange(count)
        found = random_bits(key, count), subsets(indptr, nodes, width, key), order.eids(key % 999)
        return *found, draws.noise_of(nodes, width, seed, 0.5)

    every_way(work, 0)


@given(seeds, st.sampled_from([3, 17, 500]), widths)
def test_padding_changes_no_product(seed, bound, width):
    matrix, h, grad = (
        matrix_of(seed, columns=bound),
        torch.randn(bound, width),
        torch.randn(23, width),
    )
    columns, values = (
        pad(matrix.columns, (0, 70), value=bound),
        pad(matrix.values, (0, 70), value=9),
    )
    padded, expected = (
        Csr(matrix.offsets, columns, values, padded_width=bound),
        dense(matrix, bound),
    )
    for back_end in OTHER_BACK_ENDS:
        with back_end():
            compact = padded.compacted()
            assert len(compact.used) == min(bound, len(columns))
            assert_close([padded @ h, compact.matrix @ h[compact.used]], [expected @ h] * 2)
            of_h = torch.zeros_like(h).index_add_(0, compact.used, compact.transposed @ grad)
            assert_close([of_h, padded.transposed(bound) @ grad], [expected.T @ grad] * 2)


@needs_triton
@given(seeds, widths, stored)
def test_relaxation(seed, width, dtype):
    torch.manual_seed(seed)
    a_hat = AHat(Adjacency.of(33, *torch.randint(30, (2, 80)).numpy()))
    nodes, table = torch.arange(1, 33, 2), torch.randn(33, width).to(dtype)
    expected, found = torch.empty(2, 16, width, dtype=dtype)
    relax(a_hat, nodes, table[None], 1.5, expected)
    with triton():
        triton_for(table).relax(a_hat.rows(nodes).by_node, table, 1.5, found)
    assert_close(found, expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 0.01)


@given(seeds, widths)
def test_sums_over_bags(seed, width):
    matrix = matrix_of(seed, columns=4)
    bags, rows = Segments(matrix.offsets, matrix.columns), torch.randn(len(matrix.columns), width)
    scales = torch.randn(4, width)
    every_way(lambda: with_gradients(lambda a, b: etype_sums(a, bags, b), rows, scales), 1e-3)


@given(seeds, st.integers(1, 40), st.integers(40, 150))
def test_best_of_each_row(seed, k, width):
    torch.manual_seed(seed)
    scores = torch.randn(5, 200) - 1

    def work():
        best = None
        for first in range(0, 200, width):
            best = keep_best(best, scores[:, first : first + width].contiguous(), first, k)
        return list(best)

    every_way(work)
    assert_close(work(), list(scores.topk(k)))


@given(seeds, widths, stored, st.booleans())
def test_row_updates(seed, width, dtype, adam):
    compact, table, grads = (
        matrix_of(seed).compacted(),
        torch.randn(17, width).to(dtype),
        torch.randn(3, 23, width),
    )

    def work():
        own = table.clone()
        optimiser = LazyAdam(own, 0.1) if adam else RowAdagrad(own, 0.5, 0.01)
        for step, grad in enumerate(grads, 1):
            optimiser.step(RowGradient(compact.used, compact.transposed, grad), step)
        assert not own.equal(table)
        return own, optimiser.state

    every_way(work, 1e-4 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize(
    "flags", [{}, {"preset": "paper", "model": "vgae"}, {"preset": "paper", "no_features": True}]
)
def test_any_number_of_threads_gives_the_same_weights(tmp_path, flags):
    edges, nodes = communities(24_000, 100_000)
    graph, found = prepared(tmp_path / "g", edges, nodes=nodes, val=0, test=0), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            biggae.train(
                graph.path, tmp_path / str(threads), steps=3, dim=16, batch_size=2048, **flags
            )
            assert torch.get_num_threads() == threads
            found.append(Run.open(tmp_path / str(threads)).checkpoints.weights(3))
    finally:
        torch.set_num_threads(1)
    assert_close(*found, rtol=0, atol=0)


def test_a_short_last_tile_is_multiplied_alike_on_any_thread():
    x, weight = torch.randn(functional.TILE_ROWS + 5, 16), torch.randn(16, 8)
    with torch.autocast("cpu"):  # which holds on this thread alone
        found = functional.dense_product(x, weight)
    assert_close(found, x @ weight)


def test_bfloat16_is_chosen_by_the_hardware_unless_the_user_chooses(graphs):
    plans = [
        trainer_for(graphs["bare"], batch_size=4096, dim=4, bf16=bf16).preset
        for bf16 in (None, False, True)
    ]
    for native in (False, True):
        with patch("torch.cpu._is_avx512_bf16_supported", return_value=native, create=True):
            assert [multiplies_in_bf16(p, torch.device("cpu")) for p in plans] == [
                native,
                False,
                True,
            ]


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_table_in_16_bits_learns_and_answers(learnable, tmp_path, preset):
    for steps in (40, 100):
        biggae.train(
            learnable["bare"].path, tmp_path, preset=preset, dim=16, steps=steps, half_table=True
        )
    assert Run.open(tmp_path).weights()["table"].dtype == torch.bfloat16
    assert_learned(tmp_path)
    assert len(biggae.load(tmp_path).recommend([3])) == 10


def test_a_warm_start_compiles_nothing(graphs, tmp_path):
    command = (
        "-m",
        "biggae",
        "train",
        graphs["bare"].path,
        "--steps=1",
        "--dim=8",
        "--sampler=torch",
        "-o",
    )
    finish(start(*command, tmp_path / "cold"))
    said = finish(
        start(*command, tmp_path / "warm", env=os.environ | {"NUMBA_DEBUG_CACHE": "1"})
    ).stdout
    assert "data loaded" in said and "data saved" not in said


def test_kernels_run_where_nothing_can_be_written(tmp_path):
    """Files stand where the caches' folders would be, since permissions do not stop root."""
    shutil.copytree(
        ROOT / "biggae", tmp_path / "biggae", ignore=shutil.ignore_patterns("__pycache__")
    )
    (blocked := tmp_path / "biggae/kernels/__pycache__").touch()
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "import torch; from biggae.kernels import groups\n"
        "labels = groups.Groups.of(torch.tensor([7, 2, 7])).labels\n"
        "print(labels.tolist(), groups._group.stats.cache_path)"
    )
    env = os.environ | {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    assert finish(start("-c", script, env=env)).stdout == "[1, 0, 1] None\n"
