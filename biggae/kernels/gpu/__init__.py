"""Triton's kernels. Only `triton_for` imports them, so Triton is optional."""

from biggae.kernels.gpu.formulas import evaluate
from biggae.kernels.gpu.rows import add_rows, normalise, normalise_back, pair_dots, relax, sum_rows
from biggae.kernels.gpu.segments import etype_sums, etype_sums_back
from biggae.kernels.gpu.softmax import choose
from biggae.kernels.gpu.subsets import subsets
from biggae.kernels.gpu.updates import adagrad, adam
