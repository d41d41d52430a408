"""The methods of the paper's Table 1. Each returns embeddings in node order."""

import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Results, Row, peak_mebibytes, split_of
from biggae.graph.folder import Graph
from biggae.metrics import estimates

BASELINE_DIM = 128


def spectral(graph: Graph, seed: int) -> np.ndarray:
    from scipy.sparse import csr_matrix
    from sklearn.manifold import spectral_embedding
    from sklearn.preprocessing import normalize

    adjacency = csr_matrix(graph.adjacency("train").rows(np.arange(graph.num_nodes)), dtype=float)
    adjacency.indices, adjacency.indptr = (
        adjacency.indices.astype("i4"),
        adjacency.indptr.astype("i4"),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the graph is not connected
        # ARPACK can take a thousand times as long where a graph has hundreds of components.
        solver = {"eigen_solver": "lobpcg", "eigen_tol": 0.01, "random_state": seed}
        z = spectral_embedding(adjacency, n_components=BASELINE_DIM, **solver)
    return normalize(z)  # or the long rows of small components outscore true edges


def deepwalk(graph: Graph, seed: int) -> np.ndarray:
    os.environ["DGLBACKEND"] = "pytorch"
    import dgl
    from gensim.models import Word2Vec

    src, dst = torch.from_numpy(graph.pairs("train"))
    walked = dgl.graph((torch.cat([src, dst]), torch.cat([dst, src])), num_nodes=graph.num_nodes)
    dgl.seed(seed)
    starts = np.random.default_rng(seed).permutation(np.tile(np.arange(graph.num_nodes), 10))
    walks = dgl.sampling.random_walk(walked, torch.from_numpy(starts), length=79)[0].numpy()
    model = Word2Vec(
        [walk[walk >= 0].tolist() for walk in walks],
        vector_size=BASELINE_DIM, window=10, min_count=0, sg=1, epochs=1, workers=1, seed=seed,
    )  # fmt: skip
    z = model.wv.vectors[np.argsort(model.wv.index_to_key)]
    return z - z.mean(axis=0)  # skip-gram vectors share an offset that swamps inner products


def full_batch(graph: Graph, seed: int, model: str) -> np.ndarray:
    from biggae.models.dense import DenseReference

    reference = DenseReference(graph, model.startswith("V"), not model.endswith("*"), seed=seed)
    return reference.fit().numpy()


def mini_batch(graph: Graph, seed: int, model: str) -> np.ndarray:
    from biggae.config import TrainSettings
    from biggae.runs.embedding import Embeddings
    from biggae.runs.folder import Run
    from biggae.training.train import train_run

    kind, featureless = model.rstrip("*").lower(), model.endswith("*")
    settings = TrainSettings(preset="paper", model=kind, no_features=featureless, seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        train_run(graph, Path(folder), settings)
        return Embeddings(Run.open(folder), "train").matrix().numpy()


def measure(results: str, dataset: str, model: str, way: str, splits: int) -> None:
    """Run one cell's missing splits. A process does one cell, so its peak memory is that cell's."""
    method = {"spectral clustering": spectral, "DeepWalk": deepwalk}.get(model) or partial(
        full_batch if way == "full" else mini_batch, model=model
    )

    def one(seed: int) -> Row:
        graph = Graph.open(split_of(dataset, seed))
        started = time.process_time()
        z = method(graph, seed)
        seconds = time.process_time() - started
        pairs = graph.pairs("test"), graph.pairs("test_negatives")
        positive, negative = ((z[src] * z[dst]).sum(axis=1) for src, dst in pairs)
        return {
            "auc": estimates.auc(positive, negative).value,
            "ap": estimates.average_precision(positive, negative).value,
            "seconds": seconds,
            "peak_mib": peak_mebibytes(),
        }

    for seed in range(splits):
        Results(results).once(partial(one, seed), dataset=dataset, model=model, way=way, split=seed)
