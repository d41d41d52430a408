"""What `prepare` tells the user about a graph."""

import re
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from biggae.console import listed, say, warn
from biggae.graph.folder import WHOLE_WEIGHT, Graph
from biggae.io.source import is_text

_PLACEHOLDERS = {"-", "?", "null", "none", "nan", "n/a", "unknown", "\\n", "-1"}


def degree_summary(graph: Graph) -> dict[str, Any]:
    degrees = graph.adjacency("all").degrees
    hubs: list[dict[str, Any]] = []
    for side in graph.sides:
        own = degrees[side.start : side.stop]
        top = np.flatnonzero(own >= np.partition(own, -min(3, len(own)))[-min(3, len(own))])
        top = top[np.argsort(-own[top], kind="stable")[:3]]
        found = zip(graph.ids(side).take(top).to_pylist(), own[top].tolist(), strict=True)
        hubs += [{"id": node, "degree": degree} for node, degree in found]
    untrained = int((graph.adjacency("train").degrees == 0).sum())
    return {"hubs": hubs, "nodes_without_training_edges": untrained}


def announce(graph: Graph) -> None:
    summary = graph.summary
    sides = " + ".join(f"{len(side):,} {side.name}" for side in graph.sides)
    say(
        f"{graph.path}: {sides if graph.bipartite else format(graph.num_nodes, ',')} nodes, "
        f"{summary['edges']:,} undirected edges ({summary['train_edges']:,} train, "
        f"{summary['val_edges']:,} val, {summary['test_edges']:,} test), "
        f"{summary['features']:,} features"
    )
    say(
        f"  of {summary['rows']:,} rows: {summary['reciprocal']:,} reversed and "
        f"{summary['duplicates']:,} repeated pairs merged, {summary['self_loops']:,} self loops "
        "dropped"
        + (f", {summary['light_rows']:,} dropped for their weight" if summary["weighted"] else "")
    )
    hubs = (f"{listed([hub['id']])} ({hub['degree']:,})" for hub in summary["hubs"])
    say(f"  largest hubs: {', '.join(hubs)}")
    for key, meaning in {
        "nodes_without_training_edges": "nodes have no training edge, so no link shapes them",
        "missing_feature_rows": "nodes have no feature row and get zeros",
        "missing_feature_values": "feature values are missing and become zero",
        "overlap_with_training": "held-out pairs are in the edge list too, and leave training",
        "overlap_of_val_and_test": "pairs are both validation and test edges",
        "val_negatives_that_are_edges": "of the validation negatives are edges",
        "test_negatives_that_are_edges": "of the test negatives are edges",
    }.items():
        if summary.get(key):
            say(f"  {summary[key]:,} {meaning}")
    if _weighs_the_future(graph):
        warn(f"the training weights of {graph.path} count held-out times; give --overwrite")


def _weighs_the_future(graph: Graph) -> bool:
    """As a graph does that was prepared with --time and --weight before that column existed."""
    columns = set(pq.read_schema(graph.path / "train.parquet").names)
    return {"weight", "time"} <= columns and WHOLE_WEIGHT not in columns


def warn_of_doubts(graph: Graph, ends: tuple[str, str]) -> None:
    """Point at what is legal, but often a mistake."""
    summary = graph.summary
    for hub in summary["hubs"]:
        if str(hub["id"]).lower() in _PLACEHOLDERS:
            warn(f"the hub {hub['id']!r} looks like a placeholder; if so, drop its rows")
    disjoint = summary["ids_in_both_columns"] <= 0.01 * graph.num_nodes and summary["edges"] >= 10
    users = [re.search("user|customer|person|author", name.lower()) is not None for name in ends]
    if not graph.bipartite and (disjoint or users[0] != users[1]):
        say(f"hint: columns {listed(ends)} look like two kinds of node; if so, give --bipartite")
    for side in graph.sides:
        ids = graph.ids(side)
        if is_text(ids.type):
            decimals = ids.filter(pc.match_substring_regex(ids, r"^\d+\.0+$"))
            whole = pc.replace_substring_regex(decimals, r"\.0+$", "")
            if len(twins := decimals.filter(pc.is_in(whole, ids))):
                twin = twins[0].as_py()
                warn(f"{twin!r} and {twin.split('.')[0]!r} are two nodes; write one id one way")
