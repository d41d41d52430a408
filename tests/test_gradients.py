"""Every autograd function against finite differences, where other operations share its tensors."""

import pytest
import torch
from torch.autograd import Function, gradcheck

from biggae.kernels import draws, first_layer, functional, softmax
from biggae.kernels.a_hat import Segments
from biggae.kernels.logistic import cross_entropy
from biggae.kernels.segments import etype_sums
from biggae.kernels.sparse import Csr
from tests.back_ends import needs_triton, triton

pytestmark = pytest.mark.filterwarnings("ignore:Input #")  # kernels know no float64

ROWS, POOL = torch.arange(4), torch.tensor([1, 3, 3])
MATRIX = Csr(torch.tensor([0, 2, 2, 3, 5]), torch.tensor([0, 3, 1, 1, 2]), torch.linspace(-1, 2, 5))
PAIRS = functional.Pairs.of(ROWS, torch.tensor([1, 2, 1, 0]), None, 4)
CHOICES = softmax.SoftmaxRows(Csr.selecting(ROWS), 0 * ROWS, ROWS[:, None] - 1)
FIXED = torch.linspace(-1, 1, 16).view(4, 4).roll(3)

# Each takes two 4 × 4 matrices.
OPERATIONS = {
    "_Unit": lambda a, b: functional.unit(a),
    "_SparseProduct": lambda a, b: functional.sparse_product(MATRIX, MATRIX.transposed(4), a, b.T),
    "_DenseProducts": lambda a, b: torch.hstack(functional.dense_products(a, b[:, :1], b[:, 1:])),
    "_DistinctRows": lambda a, b: functional.distinct_rows(a, ROWS[::2]).repeat(2, 1),
    "_PairScores": lambda a, b: sum(functional.pair_scores(a, PAIRS, POOL[[0, 1, 2, 0]], ROWS)),
    "_Draw": lambda a, b: sum(draws.reparametrise(a, b, FIXED, POOL[[0, 1, 2, 0]])),
    "_EtypeSums": lambda a, b: etype_sums(a, Segments(torch.tensor([0, 1, 1, 3, 4]), ROWS % 2), b),
    "_RectifiedSums": lambda a, b: first_layer.rectified_sums(MATRIX, FIXED, a),
    "_Softmax": lambda a, b: softmax.sampled_softmax(a, b, b[:1].exp(), a[0], CHOICES),
}
ON_TRITON = {name: OPERATIONS[name] for name in ("_Unit", "_PairScores", "_EtypeSums")} | {
    "_TritonSoftmax": OPERATIONS["_Softmax"],
    "_CrossEntropy": lambda a, b: cross_entropy(a, 1.5, -0.5, FIXED.flatten()),
}


def inputs():
    torch.manual_seed(1)
    return [(torch.randn(4, 4) / 2).requires_grad_() for _ in range(2)]


def test_every_function_is_listed():
    ours = {
        own.__name__ for own in Function.__subclasses__() if own.__module__.startswith("biggae")
    }
    assert ours == OPERATIONS.keys() | ON_TRITON.keys()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("skip_first", [False, True])
def test_with_a_skip_connection(name, skip_first):
    check(OPERATIONS[name], skip_first)


@needs_triton
@pytest.mark.parametrize("name", ON_TRITON)
def test_with_triton(name):
    with triton():
        check(ON_TRITON[name], skip_first=True, fast_mode=True)


def check(operation, skip_first, **options):
    """A sum hands one gradient to both its terms, and `gradcheck` goes backward many times."""

    def with_skip(x, y):
        a, b = 1 * x, 1 * y
        skip = a * b if skip_first else None
        found = operation(a, b)
        return (found + (a * b if skip is None else skip)) * FIXED + a

    assert gradcheck(
        with_skip, inputs(), eps=1e-3, atol=5e-3, rtol=1e-2, check_undefined_grad=False, **options
    )


def test_the_sum_of_a_product_and_a_transposed_matrix():
    a, b = inputs()
    plain = MATRIX @ a + b.T
    torch.testing.assert_close(OPERATIONS["_SparseProduct"](a, b), plain)


@pytest.mark.parametrize("name", ["_DenseProducts", "_EtypeSums", "_PairScores"])
def test_a_later_write_to_an_input_is_an_error_and_no_wrong_gradient(name):
    a, b = (1 * leaf for leaf in inputs())
    found = OPERATIONS[name](a, b)
    a.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()
