"""Generated graphs unlike the citation graphs. Each is an edge list, and perhaps features."""

from collections.abc import Callable

import numpy as np

Generated = tuple[np.ndarray, np.ndarray | None]


def _blocks(
    rng: np.random.Generator, nodes: int, groups: int, edges: int, inside: float
) -> np.ndarray:
    src = rng.integers(nodes, size=edges)
    near = rng.integers(nodes // groups, size=edges) * groups + src % groups
    return np.stack(
        [src, np.where(rng.random(edges) < inside, near, rng.integers(nodes, size=edges))]
    )


def dense(rng: np.random.Generator) -> Generated:
    """A fifth of all pairs are edges, by nearness in six hidden dimensions."""
    places = rng.standard_normal((600, 6))
    distances = np.linalg.norm(places[:, None] - places, axis=2) + rng.logistic(0, 0.3, (600, 600))
    return np.stack(np.nonzero(np.triu(distances < np.quantile(distances, 0.2), 1))), None


def web(rng: np.random.Generator) -> Generated:
    """A new page copies most links of an older one."""
    links = np.zeros((8000, 5), int)
    for page in range(1, len(links)):
        links[page] = np.where(
            rng.random(5) < 0.7, links[rng.integers(page)], rng.integers(page, size=5)
        )
    return np.stack([np.arange(len(links)).repeat(5), links.ravel()]), None


def proteins(rng: np.random.Generator) -> Generated:
    """Duplication and divergence: a copy keeps half its model's partners, so triangles are rare."""
    partners = [{1}, {0}]
    while len(partners) < 3000:
        model = rng.integers(len(partners))
        kept = {other for other in sorted(partners[model]) if rng.random() < 0.5}
        kept |= {int(model)} if rng.random() < 0.1 else set()
        if kept:
            for other in kept:
                partners[other].add(len(partners))
            partners.append(kept)
    return np.array([(node, other) for node, own in enumerate(partners) for other in own]).T, None


def forest(rng: np.random.Generator) -> Generated:
    """A thousand trees of eight nodes, whose features hint at their tree."""
    children = np.flatnonzero(np.arange(8000) % 8)
    parents = children - children % 8 + rng.integers(children % 8)
    features = rng.standard_normal((1000, 16)).repeat(8, axis=0) + rng.standard_normal((8000, 16))
    return np.stack([children, parents]), features


def weak_features(rng: np.random.Generator) -> Generated:
    """Communities, and ten features that are nearly all noise."""
    features = np.tile(0.2 * rng.standard_normal((50, 10)), (100, 1)) + rng.standard_normal(
        (5000, 10)
    )
    return _blocks(rng, 5000, 50, 25_000, 0.8), features


SHAPES: dict[str, Callable[[np.random.Generator], Generated]] = {
    shape.__name__: shape for shape in (dense, web, proteins, forest, weak_features)
}
