"""Logs with times, and dense references for what biggae makes of them."""

import numpy as np

from tests.helpers import prepared


def clicks(users=300, items=240, each=14, again=0.0, seed=0):
    """Users walk along shelves of six items, so their last item says where the next will be."""
    rng, shape = np.random.default_rng(seed), (users, each)
    shelves = rng.integers(items // 6, size=(users, 1)) + (rng.random(shape) < 0.6).cumsum(axis=1)
    dst = shelves % (items // 6) * 6 + rng.integers(6, size=shape)
    for turn in range(2, each):
        back = rng.random(users) < again
        dst[back, turn] = dst[back, turn - rng.integers(1, 3, size=back.sum())]
    times = np.sort(rng.integers(100_000, size=shape), axis=1)
    order = np.argsort(times.ravel(), kind="stable")
    columns = {"src": np.arange(users).repeat(each), "dst": dst.ravel(), "at": times.ravel()}
    columns |= {"kind": np.array(["view", "buy"])[rng.integers(2, size=dst.size)]}
    columns |= {"strength": rng.uniform(0.5, 2, dst.size)}
    return {name: column[order] for name, column in columns.items()}


def catalogue(items=300):
    angle = np.arange(items) // 6 * (2 * np.pi / 40)
    return {"id": np.arange(items), "x": np.sin(angle), "y": np.cos(angle)}


def timed_of_each_kind(folder):
    """Each has times that tell, and some have ties."""
    plain, repeated = clicks(), clicks(again=0.4)
    by_day = repeated | {"at": repeated["at"] // 4000}
    typed = {
        ("user", "buys", "item"): {name: repeated[name] for name in ("src", "dst", "at")},
        ("item", "on", "shelf"): {"src": np.arange(240), "dst": np.arange(240) // 6},
    }
    sides, again = {"bipartite": True}, {"repeats": True}
    kinds = {
        "two-sided": (plain, sides | {"dst_nodes": catalogue(), "split_by": "source"}),
        "two-sided, repeats": (by_day, sides | again | {"weight": "strength"}),
        "undirected": (plain, {}),
        "directed, repeats": (repeated, again | {"directed": True, "nodes": catalogue()}),
        "relations, repeats": (repeated, sides | again | {"relation": "kind"}),
        "typed, repeats": (typed, again | {"target": "buys"}),
    }
    return {
        kind: prepared(folder / str(number), edges, time="at", **flags)
        for number, (kind, (edges, flags)) in enumerate(kinds.items())
    }


KINDS = "two-sided", "two-sided, repeats", "undirected"
KINDS += "directed, repeats", "relations, repeats", "typed, repeats"


def recency_row(graph, recency, node, before=np.inf, splits=("train",)):
    """A node's row of the propagation matrix, straight from the stored parquet."""
    schema, row = graph.schema, np.eye(graph.num_nodes)[node]
    tables = [graph.table(split) for split in splits]
    src, dst, times = (np.hstack([t[name] for t in tables]) for name in ("src", "dst", "time"))
    weights = np.ones(len(src))
    if graph.summary["weighted"]:
        weights = np.hstack([table["weight"] for table in tables])
        weights /= weights.mean()
    own = ((src == node) | (dst == node)) & (times < before)
    ntype = schema.node_types[schema.ntypes_of(node)]
    asks, answers = ntype == schema.src, ntype == schema.dst
    decay = recency.decay * asks
    gain = recency.gains[int(answers) if asks else 2] / max(1, own.sum()) ** max(0, 1 - decay)
    for event in np.flatnonzero(own):
        age = len(set(times[own & (times > times[event])]))
        others = [src[event] + dst[event] - node]
        if not asks:
            sequence = [item for _, item in sorted(np.c_[times, dst][src == others[0]].tolist())]
            others += [int(item) for item in sequence[: sequence.index(node)][-1:]]
        row[others] += gain * weights[event] / (1 + age) ** decay
    return row
