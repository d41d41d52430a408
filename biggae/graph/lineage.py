"""The pairs that earlier runs trained on, known by hashes that outlive any one graph."""

import numpy as np

from biggae.graph.folder import Graph
from biggae.graph.ids import hash_ids, mix
from biggae.graph.pairs import locate, sorted_set
from biggae.io.spill import chunks


def _pair_hashes(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    by_type = zip(graph.schema.type_hashes, map(graph.ids, graph.node_types), strict=True)
    nodes = np.concatenate([mix(hash_ids(ids) + salt) for salt, ids in by_type])
    hashes = np.empty(pairs.shape[1], np.uint64)
    for part in chunks(len(hashes)):
        hashes[part] = graph.schema.hashes(pairs[:, part], nodes, graph.relation_hashes)
    return hashes


def inherit(earlier: Graph, its_inherited: np.ndarray | None, graph: Graph) -> np.ndarray:
    """Sorted hashes of the pairs that earlier runs trained on, and this graph does not."""
    hashes = _pair_hashes(earlier, earlier.pairs("train"))
    hashes = sorted_set(hashes if its_inherited is None else np.append(hashes, its_inherited))
    return hashes[locate(np.sort(_pair_hashes(graph, graph.pairs("train"))), hashes) < 0]


def were_trained_on(graph: Graph, edges: np.ndarray, inherited: np.ndarray | None) -> np.ndarray:
    if inherited is None:
        return np.zeros(edges.shape[1], bool)
    return locate(inherited, _pair_hashes(graph, graph.schema.stored(edges))) >= 0
