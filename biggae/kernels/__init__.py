"""The sparse matrix type and the tuned kernels, each with a twin in plain torch for any device."""

from biggae.kernels.a_hat import AHat, ExcludedEdges, HopEdges, Rows, Segments
from biggae.kernels.best import keep_best
from biggae.kernels.common_neighbours import sum_over_common
from biggae.kernels.devices import CPU, choose_device, fitting_device
from biggae.kernels.draws import MAX_LOGSTD, reparametrise
from biggae.kernels.features import AllRows, FeatureRows, FeatureStore
from biggae.kernels.first_layer import rectified_sums
from biggae.kernels.functional import (
    Pairs,
    dense_product,
    distinct_rows,
    pair_scores,
    project,
    sparse_product,
    unit,
)
from biggae.kernels.memory import SPILL_BYTES, as_tensor, large_matrix, spare_like, spilling_matrix
from biggae.kernels.propagation import CHUNK_ROWS, WholeGraph
from biggae.kernels.relaxation import plain_relaxed, relax
from biggae.kernels.segments import etype_sums
from biggae.kernels.softmax import SoftmaxRows, merge_repeats, sampled_softmax
from biggae.kernels.sparse import (
    ROWS_AT_ONCE,
    Compacted,
    Csr,
    Groups,
    expand,
    fetch,
    move,
    offsets_of,
    take,
)
from biggae.kernels.threads import by_threads, in_threads, kernel_threads, thread_count
from biggae.kernels.walks import are_linked, walk
