"""How much each edge type counts, so that a large one does not drown a small target."""

import numpy as np

from biggae.graph.schema import Schema

CONTEXT_SHARE = 0.2  # of a batch, at most


def edge_weights(schema: Schema, counts: np.ndarray) -> np.ndarray:
    """The mean weight of an edge of each type in Â, from their numbers. Overall it is 1.

    At a node type, one type of context weighs at most as much as all the targets there.
    """
    places, ends = np.arange(len(counts)), np.zeros((len(counts), len(schema.node_types)))
    for end in (0, 1):
        ends[places, schema.far_types[schema.etype(places, end)]] += counts
    of_targets = ends[schema.targets].sum(axis=0)
    excess = ends[:, of_targets > 0] / of_targets[of_targets > 0]
    weights = 1 / excess.max(axis=1, initial=1)
    weights[schema.targets] = 1
    return weights * counts.sum() / (weights @ counts)


def batch_shares(schema: Schema, counts: np.ndarray) -> np.ndarray:
    """Of each edge type. They go by the root of its size, so that a rare one is learned too."""
    roots, is_target = np.sqrt(counts), schema.is_target(schema.etype(np.arange(len(counts))))
    context, targets = roots[~is_target].sum(), roots[is_target].sum()
    share = min(CONTEXT_SHARE, context / (context + targets))
    return roots * np.where(is_target, (1 - share) / targets, share / (context or 1))
