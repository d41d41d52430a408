"""How much vectors know of labels that they were never shown."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.graph import Graph
from biggae.graph.terms import label_lists
from biggae.io.source import blank_to_null, is_text
from biggae.metrics import estimates
from biggae.metrics.estimates import Estimate, reported
from biggae.metrics.heldout import sample_of

MAX_NODES = 6000
MAX_CLASSES = 300
LENGTH = 3  # of a centred vector, on average, whoever made it


class NodeLabels(NamedTuple):
    """An entry for each label of each node, in node order."""

    nodes: np.ndarray
    classes: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, graph: Graph) -> Self:
        nodes, classes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        names: list[str] = []
        for ntype in graph.node_types:
            table = graph.nodes(ntype)
            if "label" not in table.column_names:
                continue
            values, rows = table["label"].combine_chunks(), np.arange(len(table))
            if (lists := label_lists(table["label"])) is not None:
                values, rows = _items(lists)
            if not values.type.num_fields:
                absent = values.is_null(nan_is_null=True)
                encoded = values.filter(pc.invert(absent)).dictionary_encode()
                nodes.append(rows[~absent.to_numpy(zero_copy_only=False)] + ntype.start)
                classes.append(encoded.indices.to_numpy() + len(names))
                names += map(str, encoded.dictionary.to_pylist())
        return cls(np.concatenate(nodes), np.concatenate(classes), names)


def _items(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """With the row of each. Lists of one length that hold only 0 and 1 mark classes by place."""
    values, lengths = pc.list_flatten(lists), pc.list_value_length(lists)
    rows = np.repeat(np.arange(len(lists)), lengths.fill_null(0).to_numpy())
    values = blank_to_null(values) if is_text(values.type) else values  # as from "[]"
    (width, *other_widths) = lengths.drop_null().unique().to_pylist() or [0]
    if width > 1 and not other_widths and not values.type.num_fields:
        with suppress(pa.ArrowException):
            if set(pc.unique(marks := values.cast(pa.float64())).to_pylist()) <= {0, 1, None}:
                places = np.flatnonzero(marks.fill_null(0).to_numpy())
                return pa.array(places % width), rows[places]
    return values, rows


class Probe(NamedTuple):
    """A fixed sample of labelled nodes. Its first half is fitted on, and the rest is scored."""

    nodes: np.ndarray
    y: np.ndarray  # nodes × classes

    @classmethod
    def of(cls, graph: Graph) -> Self | None:
        """If the labels are classes, and not too many."""
        labels = NodeLabels.of(graph)
        labelled, rows = np.unique(labels.nodes, return_inverse=True)
        sample = sample_of(len(labelled), MAX_NODES)
        places = np.full(len(labelled), -1)
        places[sample] = np.arange(len(sample))
        sampled = places[rows] >= 0
        present, classes = np.unique(labels.classes[sampled], return_inverse=True)
        if len(present) > min(MAX_CLASSES, len(sample) // 2):
            return None
        y = np.zeros((len(sample), len(present)), bool)
        y[places[rows[sampled]], classes] = True
        return cls(labelled[sample], y) if y[: len(y) // 2].any(axis=0).sum() >= 2 else None

    @property
    def is_multilabel(self) -> bool:
        return bool(self.y.sum() > len(self.y))

    def describe(self) -> dict[str, Any]:
        counts = self.y[: len(self.y) // 2].sum(axis=0)
        majority = self._accuracy(np.tile(counts, (len(self.y) - len(self.y) // 2, 1))).value
        sizes = {"nodes": len(self.y), "classes": self.y.shape[1]}
        return {"majority_accuracy": majority, **sizes, "multilabel": self.is_multilabel}

    def judge(self, vectors: Any) -> dict[str, Any]:
        """Logistic regression and k-means. `vectors` has a row per node, and may be sparse."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.multiclass import OneVsRestClassifier

        x, half = _scaled(vectors[self.nodes]), len(self.y) // 2
        seen = self.y[:half].any(axis=0)
        y, scores = self.y[:half, seen], np.zeros(self.y[half:].shape)
        classifier = LogisticRegression()
        if self.is_multilabel:
            classifier = OneVsRestClassifier(classifier)
        with warnings.catch_warnings(action="ignore"):  # of convergence, and of constant labels
            classifier.fit(x[:half], y if self.is_multilabel else y.argmax(axis=1))
            scores[:, seen] = classifier.predict_proba(x[half:])
            found = {"probe_accuracy": self._accuracy(scores)} | self._nmi(x)
        return reported(found)

    def _accuracy(self, scores: np.ndarray) -> Estimate:
        """Of as many guesses as a node has labels. With several, that is the usual Micro-F1."""
        y = self.y[len(self.y) // 2 :]
        ranked = np.take_along_axis(y, np.argsort(-scores, axis=1, kind="stable"), axis=1)
        return estimates.mean(ranked[np.arange(y.shape[1]) < y.sum(axis=1, keepdims=True)])

    def _nmi(self, x: Any) -> dict[str, Estimate]:
        """Over the nodes that have one label."""
        from sklearn.cluster import KMeans
        from sklearn.metrics import normalized_mutual_info_score as nmi

        single = np.flatnonzero(self.y.sum(axis=1) == 1)
        if (count := len(np.unique(y := self.y[single].argmax(axis=1)))) < 2:
            return {}
        clusters = KMeans(count, n_init=3, random_state=0).fit_predict(x[single])
        resamples = np.random.default_rng(0).integers(len(y), size=(50, len(y)))
        spread = np.std([nmi(y[rows], clusters[rows]) for rows in resamples])
        return {"kmeans_nmi": estimates.estimate(nmi(y, clusters), spread**2)}


def _scaled(x: Any) -> Any:
    """Neither method minds an offset, so a sparse matrix may keep its own. Its rows get one
    length, or k-means would only set the longest texts apart.
    """
    from sklearn.preprocessing import normalize

    if isinstance(x, np.ndarray):
        x = x - x.mean(axis=0)
    else:
        x = normalize(x[:, np.union1d(x.indices, 0)])
        x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    mean = x.mean(axis=0)
    squares = (x * x).sum(axis=1) - 2 * (x @ mean) + mean @ mean
    return x * (LENGTH / (np.sqrt(squares.clip(min=0)).mean() or 1))
