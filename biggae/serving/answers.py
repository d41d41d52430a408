"""What `score`, `recommend` and `match` write."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from biggae.config import RecommendSettings, ScoreSettings
from biggae.console import listed, say, warn
from biggae.errors import UserError
from biggae.graph.folder import Graph, Side
from biggae.io.columns import end_columns
from biggae.io.inputs import is_path, open_edges
from biggae.io.outputs import PAIRS, write_tables
from biggae.io.spill import chunks
from biggae.metrics.heldout import HeldOut
from biggae.ops.common_neighbours import sum_over_common
from biggae.ops.search import InnerProduct
from biggae.runs.folder import Run
from biggae.serving.embedding import Embeddings, chosen_sides
from biggae.serving.links import Links, LinkSearch, link_ranks
from biggae.serving.matching import match_nodes
from biggae.serving.naming import Directory, read_ids


def write_scores(run: Run, pairs: Any, output: Path, settings: ScoreSettings) -> dict[str, Any]:
    graph, directory, edges = run.graph, Directory(run.graph), settings.edges
    sides = graph.sides[0], graph.sides[-1]
    with TemporaryDirectory() as scratch:
        source = open_edges(pairs, settings, graph.bipartite, Path(scratch))
        ends = end_columns(source, settings, [])
        say(f"{source.name}: {source.layout}; ids in columns {listed(ends)}")
        parts = [np.empty((2, 0), np.int64)]
        for batch in source.read(list(ends)):
            nodes = np.empty((2, len(batch)), np.int64)
            for end, (name, side) in enumerate(zip(ends, sides, strict=True)):
                nodes[end] = directory.find(batch.ids(name), side) if len(batch) else 0
                batch.refuse(nodes[end] < 0, name, directory.unknown(side))
            parts.append(nodes)
    src, dst = np.concatenate(parts, axis=1)

    calibration = _calibration(run)
    scorer = InnerProduct(Embeddings(run, edges).matrix())
    summary: dict[str, Any] = {"output": str(output), "pairs": len(src), "propagated": 0}
    summary["non_edge_share"] = calibration and calibration[2]

    def tables() -> Iterator[pa.Table]:
        for part in chunks(len(src)) if len(src) else [slice(0)]:
            links = Links(src[part], dst[part], scorer.pairs(src[part], dst[part]))
            summary["propagated"] += int(graph.adjacency(edges).contains(*links[:2]).sum())
            more = {}
            if calibration:
                logits = calibration[0] * links.scores.astype(np.float64) + calibration[1]
                more["probability"] = np.exp(-np.logaddexp(0, -logits))
            yield directory.table(links, sides, **more)

    notes = {"non_edge_share": str(calibration[2])} if calibration else {}
    write_tables(output, PAIRS, tables(), notes)
    if calibration:
        say(f"probability assumes that {calibration[2]:.0%} of the pairs asked about are non-edges")
    else:
        say("no probability: the graph has no validation edges to calibrate on")
    if summary["propagated"]:
        warn(
            f"{summary['propagated']:,} of the pairs are edges that were propagated, so their "
            "scores are inflated" + ("; --edges train leaves held-out ones out" * (edges == "all"))
        )
    say(f"wrote {len(src):,} scores to {output}")
    return summary


def _calibration(run: Run) -> tuple[float, float, float] | None:
    """Platt scaling on validation pairs, which the embeddings have not seen.

    Returns the slope, the intercept, and the share of non-edges that it was fitted on.
    """
    from sklearn.linear_model import LogisticRegression

    held = HeldOut.of(run.graph, "val", run.inherited)
    if not (len(held) and held.negatives.size):
        return None
    scorer = InnerProduct(Embeddings(run, "train").matrix())
    scores = scorer.pairs(*np.hstack([held.edges, held.negatives])).astype(np.float64)
    is_edge = np.arange(len(scores)) < len(held)
    centre, spread = scores.mean(), scores.std() or 1
    fitted = LogisticRegression(C=10).fit((scores[:, None] - centre) / spread, is_edge)
    slope = fitted.coef_.item() / spread
    return slope, fitted.intercept_.item() - slope * centre, 1 - float(is_edge.mean())


def write_recommendations(run: Run, output: Path, settings: RecommendSettings) -> dict[str, Any]:
    graph, directory = run.graph, Directory(run.graph)
    side, askers = _askers(graph, directory, settings)
    other = graph.sides[0] if side == graph.sides[-1] else graph.sides[-1]
    known = graph.adjacency("all")
    exact = settings.exact or settings.ids is not None or settings.id is not None
    search = LinkSearch(Embeddings(run, settings.edges).matrix(), known.neighbours, exact)

    def top_tables(k: int) -> Iterator[pa.Table]:
        found = search.top(askers, _nodes(other), k)
        for links in found if len(askers) else [Links.joined([])]:
            more = {"rank": link_ranks(links)}
            if graph.bipartite:
                more["side"] = pa.repeat(side.name, len(links.src))
            yield directory.table(links, (side, other), **more)

    if settings.overall:
        links = search.overall(askers, _nodes(other), settings.overall)
        shared = sum_over_common(known, np.ones(graph.num_nodes, np.float32), links.src, links.dst)
        more = {"rank": np.arange(len(shared)) + 1, "shared_neighbours": shared.astype(np.int64)}
        table = directory.table(links, (graph.sides[0], graph.sides[-1]), **more)
        rows = write_tables(output, PAIRS, [table])
    else:
        rows = write_tables(output, PAIRS, top_tables(settings.top or 10))
    say(f"wrote {rows:,} links to {output}")
    exact = search.recall is None
    recall = 1.0 if exact else search.recall
    return {"output": str(output), "links": rows, "exact": exact, "recall": recall}


def _askers(
    graph: Graph, directory: Directory, settings: RecommendSettings
) -> tuple[Side, np.ndarray]:
    """Whom to recommend for. Ids are looked for on the src side first."""
    sides = chosen_sides(graph, settings.side)
    if settings.ids is None and settings.id is None:
        return sides[0], _nodes(sides[0])
    with TemporaryDirectory() as scratch:
        given = np.array(settings.id, object) if settings.ids is None else settings.ids
        wanted = read_ids(given, settings.encoding, Path(scratch)).unique()
    found = {side: directory.find(wanted, side) for side in sides}
    side = max(sides, key=lambda side: (found[side] >= 0).sum())
    if len(unknown := wanted.filter(found[side] < 0)):
        place = f"{settings.ids}: " if is_path(settings.ids) else ""
        raise UserError(f"{place}{listed(unknown.to_pylist())} {directory.unknown(side)}")
    return side, found[side][np.sort(np.unique(found[side], return_index=True)[1])]


def write_matches(run: Run, output: Path) -> dict[str, Any]:
    graph = run.graph
    sides = graph.sides[0], graph.sides[-1]
    search = LinkSearch(Embeddings(run, "all").matrix(), graph.adjacency("all").neighbours)
    links, method = match_nodes(search, *map(_nodes, sides))
    rows = write_tables(output, PAIRS, [Directory(graph).table(links, sides)], {"method": method})
    total, unmatched = float(links.scores.sum(dtype=np.float64)), graph.num_nodes - 2 * rows
    how = (
        "an optimal matching" if method == "optimal" else "greedy, over each node's best candidates"
    )
    say(
        f"wrote {rows:,} pairs to {output}: {how}; total score {total:,.1f}, "
        f"{unmatched:,} nodes left"
    )
    return {
        "output": str(output),
        "pairs": rows,
        "method": method,
        "total": total,
        "unmatched": unmatched,
    }


def _nodes(side: Side) -> np.ndarray:
    return np.arange(side.start, side.stop)
