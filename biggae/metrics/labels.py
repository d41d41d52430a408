"""How much the embeddings know of a label that they were never shown."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from biggae.graph import Graph
from biggae.metrics import estimates
from biggae.metrics.estimates import reported
from biggae.metrics.heldout import sample_of

MAX_NODES = 6000
MAX_CLASSES = 300


def labelled_nodes(graph: Graph) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The nodes that have a label, their class numbers, and the classes' names."""
    nodes, classes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    names: list[str] = []
    for ntype in graph.node_types:
        table = graph.nodes(ntype)
        if "label" in table.column_names and not table["label"].type.num_fields:
            present = ~table["label"].is_null(nan_is_null=True).to_numpy()
            encoded = table["label"].filter(present).combine_chunks().dictionary_encode()
            nodes.append(np.flatnonzero(present) + ntype.start)
            classes.append(encoded.indices.to_numpy() + len(names))
            names += map(str, encoded.dictionary.to_pylist())
    return np.concatenate(nodes), np.concatenate(classes), names


def probe_labels(graph: Graph, z: Tensor) -> dict[str, Any] | None:
    """Logistic regression from half of a sample to the other half, and k-means NMI."""
    nodes, classes, _ = labelled_nodes(graph)
    sample = sample_of(len(nodes), MAX_NODES)
    x, y, half = z.numpy()[nodes[sample]], classes[sample], len(sample) // 2
    count = len(np.unique(y))
    if not (len(np.unique(y[:half])) >= 2 and count <= min(MAX_CLASSES, half)):
        return None

    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import normalized_mutual_info_score

    x = x - x.mean(axis=0)
    x *= 3 / (np.linalg.norm(x, axis=1).mean() or 1)  # one scale, whoever made the vectors
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        predicted = LogisticRegression().fit(x[:half], y[:half]).predict(x[half:])
        clusters = KMeans(count, n_init=3, random_state=0).fit_predict(x)
    resamples = np.random.default_rng(0).integers(len(y), size=(50, len(y)))
    spread = np.std([normalized_mutual_info_score(y[rows], clusters[rows]) for rows in resamples])
    nmi = estimates.estimate(normalized_mutual_info_score(y, clusters), spread**2)
    found = {"probe_accuracy": estimates.mean(predicted == y[half:]), "kmeans_nmi": nmi}
    majority = float((y[half:] == np.bincount(y[:half]).argmax()).mean())
    return reported(found) | {"majority_accuracy": majority, "nodes": len(y), "classes": count}
