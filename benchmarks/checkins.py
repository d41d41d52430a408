"""gowalla-checkins' protocol, and `implicit`'s ALS under it. Users and places count from 0."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_matrix

from benchmarks.harness import Row, data_folder

USERS, PLACES, K = 29_858, 40_981, 20


def matrix_of(split: str) -> csr_matrix:
    table = pq.read_table(data_folder("gowalla-checkins") / f"{split}.parquet")
    entries = np.ones(len(table), np.float32), (table["src"].to_numpy(), table["dst"].to_numpy())
    return csr_matrix(entries, (USERS, PLACES))


def lists_of(answers: pa.Table) -> np.ndarray:
    """A row of places per user, from biggae's answers."""
    return (
        answers.sort_by([("src", "ascending"), ("rank", "ascending")])["dst"]
        .to_numpy()
        .reshape(-1, K)
    )


def judged(lists: np.ndarray, wanted: csr_matrix) -> Row:
    """Means over the users that have a wanted place."""
    counts, gains = wanted.getnnz(axis=1), 1 / np.log2(np.arange(2, K + 2))
    hits = wanted[np.arange(len(lists))[:, None], lists].toarray()[counts > 0]
    counts = counts[counts > 0]
    return {
        "recall": float((hits.sum(axis=1) / counts).mean()),
        "ndcg": float((hits @ gains / gains.cumsum()[counts.clip(max=K) - 1]).mean()),
        "coverage": len(np.unique(lists)) / PLACES,
    }


def fitted_als(train: csr_matrix, seed: int, threads: int, iterations: int = 15) -> Any:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # as implicit asks
        model = AlternatingLeastSquares(
            128,
            regularization=10,
            alpha=60,
            num_threads=threads,
            iterations=iterations,
            random_state=seed,
        )
        model.fit(train, show_progress=False)
    return model


def write_als(output: str, iterations: int) -> None:
    """Users and then places, on all cores."""
    model = fitted_als(matrix_of("train"), 0, 0, iterations)
    z = np.vstack([model.user_factors, model.item_factors])
    table = pa.table({"embedding": pa.FixedSizeListArray.from_arrays(z.ravel(), z.shape[1])})
    pq.write_table(table, output, compression="none", use_dictionary=False)
