"""The sparse matrix type and the tuned kernels, each with a twin in plain torch for any device.

Those that only a model needs are left in their files, so that answering never loads them.
"""

from biggae.kernels.a_hat import AHat, HopEdges, Rows, Segments
from biggae.kernels.best import keep_best
from biggae.kernels.common_neighbours import sum_over_common
from biggae.kernels.devices import CPU, choose_device, fitting_device, move
from biggae.kernels.epochs import EdgeOrder
from biggae.kernels.excluded import ExcludedEdges
from biggae.kernels.features import AllRows, FeatureRows, FeatureStore
from biggae.kernels.formulas import formula, only, take
from biggae.kernels.functional import (
    Pairs,
    dense_product,
    dense_products,
    distinct_rows,
    in_tiles,
    in_two_roles,
    pair_scores,
    project,
    sparse_product,
    unit,
)
from biggae.kernels.groups import Groups, in_order, offsets_of, order_of
from biggae.kernels.memory import SPILL_BYTES, as_tensor, large_matrix, spare_like, spilling_matrix
from biggae.kernels.products import product
from biggae.kernels.propagation import CHUNK_ROWS, WholeGraph, chunks_by_edges
from biggae.kernels.sparse import ROWS_AT_ONCE, Compacted, Csr, expand, fetch, put
from biggae.kernels.threads import Lookahead, by_threads, in_threads, kernel_threads, thread_count
