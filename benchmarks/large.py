"""What training adds on large graphs, as a user meets it: an edge list in, and lists out.

Nine tenths of the edges are given. The figure is NDCG@10 of `recommend` on the other tenth.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_array, diags_array

from benchmarks.commands import alone, released, watched
from benchmarks.harness import ROOT, WORK, Results, Row, data_files, markdown_table, run_parts

RESULTS = Results("large")
GRAPHS = "github-repos", "gowalla", "road-usa-ne"
RELEASE = "2e8ff5a"
QUERIES, TOP = 4000, 10
GAINS = 1 / np.log2(np.arange(TOP) + 2)


class Split:
    """A query is a node with a held-out edge. Both its ends must occur among the given edges."""

    def __init__(self, name: str) -> None:
        table = pq.read_table(data_files(name)[0])
        ids, ends = np.unique([table["src"], table["dst"]], return_inverse=True)
        edges = np.unique(np.sort(ends.reshape(2, -1), axis=0), axis=1)
        edges, rng = edges[:, edges[0] != edges[1]], np.random.default_rng(0)
        is_given = rng.permutation(edges.shape[1]) % 10 > 0

        def adjacency(pairs: np.ndarray) -> csr_array:
            both = tuple(np.hstack([pairs, pairs[::-1]]))
            return csr_array((np.ones(len(both[0])), both), (len(ids), len(ids)))

        given, held = edges[:, is_given], edges[:, ~is_given]
        self.given = adjacency(given)
        self.degrees = np.diff(self.given.indptr)
        self.held = adjacency(held[:, self.degrees[held].all(axis=0)])
        asking = np.flatnonzero(np.diff(self.held.indptr))
        self.queries = np.sort(rng.permutation(asking)[:QUERIES])
        self.edge_file, self.id_file = (
            WORK / f"{name}-{part}.parquet" for part in ("given", "ids")
        )
        pq.write_table(pa.table({"src": given[0], "dst": given[1]}), self.edge_file)
        pq.write_table(pa.table({"id": self.queries}), self.id_file)

    def ndcg(self, src: np.ndarray, dst: np.ndarray, ranks: np.ndarray) -> list[float]:
        """Of each query, from its list's rows. Ranks count from 0."""
        gains = self.held[src, dst] * GAINS[ranks]
        ideal = GAINS.cumsum()[np.diff(self.held.indptr)[self.queries].clip(max=TOP) - 1]
        return (np.bincount(self.queries.searchsorted(src), gains, len(ideal)) / ideal).tolist()

    def by_paths(self, rarity: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        known = self.given[self.queries]
        counts = known @ diags_array(rarity(self.degrees.clip(min=2))) @ self.given
        counts = (counts - counts * known).tocoo()
        new = (counts.data > 0) & (counts.col != self.queries[counts.row])
        rows, nodes, scores = (column[new] for column in (counts.row, counts.col, counts.data))
        order = np.lexsort([np.random.default_rng(0).random(len(rows)), -scores, rows])
        rows, nodes = rows[order], nodes[order]
        ranks = np.arange(len(rows)) - rows.searchsorted(rows)
        return self.ndcg(*(column[ranks < TOP] for column in (self.queries[rows], nodes, ranks)))


split_of = cache(Split)


def _trained(name: str, *flags: str, release: str | None = None) -> Row:
    """The whole `train` command's time and memory, and each query's NDCG."""

    def measure() -> Row:
        split, tree = split_of(name), released(release) if release else ROOT
        with TemporaryDirectory(dir=WORK) as folder:
            graph, run, links = (Path(folder, part) for part in ("graph", "run", "links.parquet"))
            watched(alone("prepare", split.edge_file, "-o", graph), tree)
            found = watched(alone("train", graph, "-o", run, *flags), tree)
            # With the pair decoder, --exact would also rank every candidate by the network.
            exact = ["--exact"] * ("--decoder=pair" not in flags)
            asked = "--ids", split.id_file, "--top", TOP, *exact
            watched(alone("recommend", run, "-o", links, *asked), tree)
            src, dst, ranks = (pq.read_table(links)[c].to_numpy() for c in ("src", "dst", "rank"))
        return found | {"ndcg": split.ndcg(src, dst, ranks - 1)}

    return RESULTS.once(measure, dataset=name, flags=list(flags), release=release)


def _paths(name: str) -> Row:
    """The better of Adamic-Adar and resource allocation."""

    def measure() -> Row:
        rarities = (lambda degrees: 1 / np.log(degrees)), (lambda degrees: 1 / degrees)
        return {"ndcg": max(map(split_of(name).by_paths, rarities), key=np.mean)}

    return RESULTS.once(measure, dataset=name, flags=None)


def _figure(row: Row) -> str:
    timed = f" in {row['seconds']:.0f} s" if "seconds" in row else ""
    return f"{np.mean(row['ndcg']):.3f}{timed}"


def _ratio(row: Row, other: Row) -> str:
    """With a 95% interval, from the queries' differences."""
    first, second = np.array(row["ndcg"]), np.array(other["ndcg"])
    ratio = first.mean() / second.mean()
    margin = 1.96 * (first - ratio * second).std() / len(first) ** 0.5 / second.mean()
    return f"{ratio:.2f} ± {margin:.2f}"


def lists() -> str:
    """Default flags, beside the untrained start, counting paths, and the last release."""
    columns = []
    for name in GRAPHS:
        now, before = (partial(_trained, name, release=tree) for tree in (None, RELEASE))
        others = {"its start": now("--steps=0"), "paths": _paths(name), RELEASE: before()}
        others[f"{RELEASE}'s start"] = before("--steps=0")
        column = {"trained": _figure(now())} | {key: _figure(row) for key, row in others.items()}
        column |= {f"÷ {key}": _ratio(now(), others[key]) for key in list(others)[:3]}
        columns.append(column)
    lines = [[key, *(column[key] for column in columns)] for key in columns[0]]
    return markdown_table(["", *GRAPHS], lines)


def limits() -> str:
    """--time-limit at a fifth and at half of the time that the last release takes."""
    lines = []
    for name in GRAPHS:
        before = _trained(name, release=RELEASE)
        seconds = (before["seconds"] * share for share in (0.2, 0.5))
        limited = (_trained(name, f"--time-limit={limit:.0f}s") for limit in seconds)
        lines.append([name, *map(_figure, (before, *limited))])
    return markdown_table(["", RELEASE, "a fifth", "half"], lines)


def pair() -> str:
    """--decoder pair. Memory is the peak that is not file-backed."""
    lines = []
    for name in GRAPHS:
        dot, found = _trained(name), _trained(name, "--decoder=pair")
        cost = f"{found['seconds'] / dot['seconds']:.2f}×", f"{found['own_gib']:.1f}"
        lines.append([name, _figure(found), _ratio(found, dot), *cost])
    return markdown_table(["", "pair", "÷ dot", "time ÷ dot's", "GiB"], lines)


if __name__ == "__main__":
    run_parts(__doc__, RESULTS, lists, limits, pair)
