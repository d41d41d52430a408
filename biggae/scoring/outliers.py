"""How badly each node's links and features are reconstructed from its neighbours' embeddings."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from biggae.graph import Adjacency, Features, Nodes, NodeType, Schema
from biggae.io.spill import chunks
from biggae.kernels import CHUNK_ROWS, Csr, product, spilling_matrix, unit

SAMPLED_NODES = 20_000
DIRECTIONS, RIDGE = 64, 0.1  # of the regression, whose ridge is a share of the mean variance
NUMBERS_AT_ONCE = 1 << 22


def surprisals(
    z: Tensor, graph: Adjacency, schema: Schema, x: Features | None, scratch: Path | None = None
) -> np.ndarray:
    """Nodes × 2: −log of the share of its type whose links, and whose features, fit no better.

    Unlike the errors themselves these have one scale, so their sum is the score (Fisher's method).
    """
    directions = spilling_matrix(len(z), z.shape[1], scratch)
    for ntype in schema.node_types:
        centre = z[_sample(ntype)].mean(dim=0)
        for _, nodes in _chunks(ntype, CHUNK_ROWS):
            directions[nodes] = unit(z[nodes] - centre)
    found = np.zeros((len(z), 2), np.float32)
    for ntype in schema.node_types:
        links, contexts = _neighbourhoods(directions, graph, ntype, x is not None, scratch)
        found[ntype.start : ntype.stop, 0] = _surprisal(links)
        if x is not None:
            distances, angles = _feature_errors(x, contexts, ntype)
            angles[graph.degrees_of(ntype.nodes) == 0] = angles.min()  # nothing to differ from
            worse = _surprisal(np.maximum(_surprisal(distances), _surprisal(angles)))
            # A rank cannot tell how far out the farthest are.
            found[ntype.start : ntype.stop, 1] = worse + np.log(_excess(distances))
    return found


def _neighbourhoods(
    directions: Tensor, graph: Adjacency, ntype: NodeType, with_contexts: bool, scratch: Path | None
) -> tuple[np.ndarray, Tensor]:
    """Each node's link error, and its context: the mean of its neighbours, whitened."""
    sample = _neighbours_mean(directions, graph, ntype.nodes[:: _sample(ntype).step]).double()
    centre = sample.mean(dim=0)
    variances, axes = torch.linalg.eigh((sample - centre).T @ (sample - centre) / len(sample))
    scales = (variances.clamp(min=0) + RIDGE * variances.mean() + 1e-12).rsqrt()
    whitening = (axes * scales).flip(1)[:, : DIRECTIONS * with_contexts].float().contiguous()

    errors = np.empty(len(ntype), np.float32)
    contexts = spilling_matrix(len(ntype), whitening.shape[1], scratch)
    for at, nodes in _chunks(ntype, CHUNK_ROWS):
        means = _neighbours_mean(directions, graph, np.arange(nodes.start, nodes.stop))
        errors[at] = 1 - torch.linalg.vecdot(means, directions[nodes]).numpy()
        if with_contexts:
            contexts[at] = product(means - centre.float(), whitening)
    # One odd edge may be chance. Many are not, though a hub must not lead for its size alone.
    return errors * np.log1p(graph.degrees_of(ntype.nodes)), contexts


def _neighbours_mean(h: Tensor, graph: Adjacency, nodes: Nodes) -> Tensor:
    rows = graph.at(nodes)
    shares = (1 if rows.weights is None else rows.weights) / rows.strength.repeat(rows.degrees)
    parts = rows.indptr, rows.indices.astype(np.int64), shares.astype(np.float32)
    return Csr(*map(torch.from_numpy, parts)) @ h


def _feature_errors(x: Features, contexts: Tensor, ntype: NodeType) -> np.ndarray:
    """Of the ridge regression of features on contexts: the squared residual, which sees a value
    that is far out, and 1 − the cosine of the context with the one that the features suggest,
    which sees usual features in the wrong place. Rows are never centred, so sparse ones stay so.
    """
    size = NUMBERS_AT_ONCE // x.shape[1] + 1 if isinstance(x, np.ndarray) else CHUNK_ROWS

    def parts() -> Iterator[tuple[slice, Any, np.ndarray]]:
        for at, nodes in _chunks(ntype, min(size, CHUNK_ROWS)):
            yield at, x[nodes].astype(np.float64), contexts[at].double().numpy()

    squares = np.concatenate([(rows * rows).sum(axis=1) for _, rows, _ in parts()])
    shares = _excess(squares) ** -0.5  # or one far-out row would bend the fit to itself
    shares /= shares.sum()
    mean, slopes = np.zeros(x.shape[1]), np.zeros((x.shape[1], contexts.shape[1]))
    usual_context = np.zeros(contexts.shape[1])
    for at, rows, t in parts():
        mean += rows.T @ shares[at]
        usual_context += t.T @ shares[at]
        slopes += rows.T @ (t * shares[at, None])
    slopes -= np.outer(mean, usual_context)

    gram, shift, errors = slopes.T @ slopes, mean @ slopes, np.empty((2, len(ntype)))
    for at, rows, t in parts():
        suggested = rows @ slopes - shift
        from_mean = squares[at] - 2 * (rows @ mean) + mean @ mean
        errors[0, at] = from_mean + np.vecdot(t @ gram - 2 * suggested, t)
        errors[1, at] = 1 - torch.cosine_similarity(torch.from_numpy(suggested), contexts[at])
    return errors


def _excess(values: np.ndarray) -> np.ndarray:
    """How many times each is beyond all but the top hundredth, or else 1."""
    bound = np.quantile(values, 0.99, method="lower")
    return np.maximum(1, values / bound) if bound > 0 else np.ones(len(values))


def _surprisal(errors: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(errors, return_inverse=True, return_counts=True)
    return np.log(len(errors) / counts[::-1].cumsum()[::-1])[places]


def _sample(ntype: NodeType) -> slice:
    return slice(ntype.start, ntype.stop, 1 + len(ntype) // SAMPLED_NODES)


def _chunks(ntype: NodeType, size: int) -> list[tuple[slice, slice]]:
    """Each as places within the type, and as nodes."""
    first = ntype.start
    return [(at, slice(first + at.start, first + at.stop)) for at in chunks(len(ntype), size)]
