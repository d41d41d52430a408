"""Each compiled kernel against the plain torch that other devices run, on drawn shapes."""

import ctypes
import mmap
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import biggae
from biggae.graph.adjacency import Adjacency
from biggae.graph.schema import Schema
from biggae.kernels import draws, first_layer, functional, softmax
from biggae.kernels.a_hat import AHat, Segments
from biggae.kernels.best import keep_best
from biggae.kernels.compiled import compiles
from biggae.kernels.products import product
from biggae.kernels.segments import etype_sums
from biggae.kernels.sparse import Csr, Groups, add_rows, fetch, offsets_of, places_in, put
from biggae.models.optimisers import LazyAdam, RowAdagrad, RowGradient
from biggae.runs.folder import Run
from biggae.sampling.neighbours import TorchPicker
from biggae.training.trainer import multiplies_in_bf16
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


@contextmanager
def plain_torch():
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("biggae.") and vars(module).get("compiles") is compiles:
                stack.enter_context(patch.object(module, "compiles", lambda _: False))
        yield


def both_ways(work, tolerance=1e-4):
    found = work()
    with plain_torch():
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
    both_ways(lambda: (matrix.times(h, before.clone(), add), fetch(h, matrix.columns)))
    assert_close(matrix @ h, dense(matrix, 17) @ h.float())


@given(seeds, st.sampled_from([1, 3, 2048, 2**22 + 1, 2**31 - 1]))
def test_sorting(seed, limit):
    matrix = matrix_of(seed, columns=limit)

    def work():
        compact = matrix.compacted()
        return vars(Groups.of(matrix.columns)), vars(compact.matrix), vars(compact.transposed)

    both_ways(work)


@given(seeds, st.booleans(), st.sampled_from([-1, 1, 3]))
def test_rows_of_a_hat(seed, weighted, fanout):
    torch.manual_seed(seed)
    edges = torch.randint(30, (2, 80)).numpy()
    weights = (1 + edges.sum(axis=0) % 3).astype("f4").repeat(2) if weighted else None
    a_hat = AHat(Adjacency.of(33, edges.T.ravel(), edges[::-1].T.ravel(), weights=weights))
    eids, nodes = torch.randint(len(a_hat.indices), (9,)), torch.arange(33)

    def work():
        hidden = a_hat.excluding(eids, a_hat.find_edges(eids), Schema.of({"node": 33}))
        picked = partial(TorchPicker(a_hat.indptr), fanout=fanout, seed=seed)
        with a_hat.without(hidden):
            return vars(a_hat.rows(nodes, fanout, picked, hidden).entries)

    both_ways(work)


@given(seeds, widths)
def test_unit_length_dense_products_and_draws(seed, width):
    torch.manual_seed(seed)
    (h, logstd, noise), pool = torch.randn(3, 70, width), torch.randint(70, (9,))
    logstd.clamp_(max=2)  # the sine of a larger draw would magnify its rounding
    logstd[0], noise[0] = 12, 1e-5  # past the cap
    weight = torch.randn(width, 5)
    both_ways(lambda: with_gradients(functional.unit, h + 3))
    both_ways(
        lambda: with_gradients(lambda *given: draws.reparametrise(*given, noise, pool), h, logstd),
        1e-3,
    )
    with patch.object(functional, "TILE_ROWS", 32):
        for weights in ([weight], [weight, torch.randn(width, 2)]):
            both_ways(partial(with_gradients, functional.dense_products, h, *weights), 1e-3)


@given(seeds, widths, st.sampled_from([9, 5000]))
def test_adding_rows_that_repeat_on_several_threads(seed, width, count):
    torch.manual_seed(seed)
    matrix, rows = torch.randn(count, width), torch.randint(count, (count,))
    values = torch.randn(count, width)
    expected = matrix.index_add(0, rows, values)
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
    both_ways(lambda: places_in(values, wanted))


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


@given(seeds, widths, widths, st.booleans())
def test_softmax(seed, width, pool, bf16):
    targets = matrix_of(seed, rows=300)
    count = len(targets.values)
    targets = Csr(targets.offsets, torch.randperm(count), targets.values.abs())
    choices = softmax.SoftmaxRows(
        targets, torch.randint(4, (300,)).sort().values, torch.randint(-1, pool - 1, (300, 2))
    )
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
    with plain_torch():
        for own, expected in zip(found, work(), strict=True):
            assert (own - expected).norm() <= (0.03 if bf16 else 1e-4) * expected.norm()


@given(seeds, widths)
def test_sums_over_bags(seed, width):
    matrix = matrix_of(seed, columns=4)
    bags, rows = Segments(matrix.offsets, matrix.columns), torch.randn(len(matrix.columns), width)
    scales = torch.randn(4, width)
    both_ways(lambda: with_gradients(lambda a, b: etype_sums(a, bags, b), rows, scales), 1e-3)


@given(seeds, st.integers(1, 40), st.integers(40, 150))
def test_best_of_each_row(seed, k, width):
    torch.manual_seed(seed)
    scores = torch.randn(5, 200) - 1

    def work():
        best = None
        for first in range(0, 200, width):
            best = keep_best(best, scores[:, first : first + width].contiguous(), first, k)
        return list(best)

    both_ways(work)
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

    both_ways(work, 1e-4 if dtype == torch.float32 else 0.02)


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
        "import torch; from biggae.kernels import sparse\n"
        "labels = sparse.Groups.of(torch.tensor([7, 2, 7])).labels\n"
        "print(labels.tolist(), sparse._group.stats.cache_path)"
    )
    env = os.environ | {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    assert finish(start("-c", script, env=env)).stdout == "[1, 0, 1] None\n"
