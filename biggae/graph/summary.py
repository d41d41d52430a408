"""What `prepare` tells the user about a graph."""

from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from biggae.console import listed, log
from biggae.graph.folder import WHOLE_WEIGHT, Graph
from biggae.io.source import NUMBER, is_text
from biggae.io.spelling import FLOAT, as_whole_numbers, unescaped

FEW_RECIPROCATED = 0.75
SHOWN = 12  # of the node types, and of the edge types
_PLACEHOLDERS = {"-", "?", "null", "none", "nan", "n/a", "unknown", "\\n", "-1"}


def degree_summary(graph: Graph) -> dict[str, Any]:
    degrees = graph.adjacency("all").degrees
    hubs: list[dict[str, Any]] = []
    for ntype in graph.node_types:
        of_type = degrees[ntype.start : ntype.stop]
        third = -min(3, len(of_type))
        top = np.flatnonzero(of_type >= np.partition(of_type, third)[third])
        top = top[np.argsort(-of_type[top], kind="stable")[:3]]
        found = zip(graph.ids(ntype).take(top).to_pylist(), of_type[top].tolist(), strict=True)
        named = {"type": ntype.name} if graph.schema.has_ntypes else {}
        hubs += [{"id": node, "degree": degree} | named for node, degree in found]
    untrained = int((graph.adjacency("train").degrees == 0).sum())
    return {"hubs": hubs, "nodes_without_training_edges": untrained}


def announce(graph: Graph) -> None:
    summary = graph.summary
    sides = " + ".join(f"{len(ntype):,} {ntype.name}" for ntype in graph.node_types[:SHOWN])
    sides += " + …" * bool(graph.node_types[SHOWN:])
    edges = "directed edges" if graph.schema.directed else "undirected edges"
    edges = "edges" if graph.schema.has_ntypes else edges
    edges = edges.replace("edges", "events") if graph.repeats else edges
    edges += f" of {len(graph.schema.relations):,} relations" * bool(graph.schema.relations)
    log.info(
        f"{graph.path}: {sides if graph.node_types[1:] else format(graph.num_nodes, ',')} nodes, "
        f"{summary['edges']:,} {edges} ({summary['train_edges']:,} train, "
        f"{summary['val_edges']:,} val, {summary['test_edges']:,} test), "
        f"{summary['features']:,} features"
    )
    if "appended_rows" in summary:
        log.info(f"  {summary['appended_rows']:,} rows were added to the earlier graph's edges")
    log.info(
        f"  of {summary['rows']:,} rows: {summary['reciprocal']:,} reversed and "
        f"{summary['duplicates']:,} repeated pairs merged, {summary['self_loops']:,} self loops "
        "dropped"
        + (f", {summary['light_rows']:,} dropped for their weight" if summary["weighted"] else "")
    )
    if summary.get("timed") and not graph.repeats and summary["duplicates"] > summary["edges"] / 10:
        log.info("  pairs often come again; to predict that too, give --repeats")
    _list_edge_types(graph)
    both_ways = summary["reciprocal"] / summary["edges"]
    settled = graph.node_types[1:] or graph.schema.directed or summary.get("declared_undirected")
    if both_ways < FEW_RECIPROCATED and not (settled or "appended_rows" in summary):
        log.info(f"  {both_ways:.0%} of edges run both ways; if direction matters, give --directed")
    if summary.get("test_edges_with_reverse_in_training"):
        twin = "their pair"
        twin = "their reverse" if graph.schema.directed and not graph.schema.has_ntypes else twin
        log.info(
            f"  {summary['test_edges_with_reverse_in_training']:,} test edges have {twin} in "
            f"training{', under some relation' * bool(summary['relations'])}, so they are easier"
        )
    first_of_type = {
        hub.get("type", place): hub for place, hub in [*enumerate(summary["hubs"])][::-1]
    }
    hubs = map(_hub, [*first_of_type.values()][::-1][:SHOWN])
    log.info(f"  largest hubs: {', '.join(hubs)}")
    for key, meaning in {
        "nodes_without_training_edges": "nodes have no training edge, so no link shapes them",
        "missing_feature_rows": "nodes have no feature row and get zeros",
        "missing_feature_values": "feature values are missing and become zero",
        "overlap_with_training": "held-out pairs are in the edge list too, and leave training",
        "withheld_edges": "more edges leave training: they repeat a held-out pair, or come later",
        "groups": "groups keep negatives and answers within them",
        "edges_across_groups": "edges join two groups; they are trained on, and never held out",
        "non_edges": "pairs are known to be no link",
        "non_edges_that_are_edges": "of the --non-edges are edges too, and count as edges",
        "overlap_of_val_and_test": "pairs are both validation and test edges",
        "val_negatives_that_are_edges": "of the validation negatives are edges",
        "test_negatives_that_are_edges": "of the test negatives are edges",
    }.items():
        if summary.get(key):
            log.info(f"  {summary[key]:,} {meaning}")
    if _weighs_the_future(graph):
        log.warning(f"the training weights of {graph.path} count held-out times; give --overwrite")


def _hub(hub: dict[str, Any]) -> str:
    return f"{hub['type'] + ' ' if 'type' in hub else ''}{listed([hub['id']])} ({hub['degree']:,})"


def _list_edge_types(graph: Graph) -> None:
    schema, rows = graph.schema, graph.summary.get("edge_types", [])
    for row, edge in zip(rows[:SHOWN], schema.edge_types, strict=False):
        ends = f"{edge.src.name} {'–' if edge.symmetric else '→'} {edge.dst.name}"
        role = "target" if edge.target else "context"
        log.info(f"  {edge.relation}: {row['edges']:,} edges, {ends}, {role}")
    if rows[SHOWN:]:
        log.info(f"  and {len(rows[SHOWN:]):,} more, which --json lists")
    for place, etype in graph.mirrors[:SHOWN]:
        if (edge := schema.edge_types[place]).target:
            log.info(
                f"  {schema.relations[schema.edge_type(etype)]!r} gives {edge.relation!r} away, so "
                f"a pair that is held out of {edge.relation!r} leaves it too"
            )


def _weighs_the_future(graph: Graph) -> bool:
    """As a graph does that was prepared with --time and --weight before that column existed."""
    columns = set(pq.read_schema(graph.path / "train.parquet").names)
    return {"weight", "time"} <= columns and WHOLE_WEIGHT not in columns and not graph.repeats


def warn_of_doubts(graph: Graph) -> None:
    """Point at what is legal, but often a mistake."""
    summary = graph.summary
    for hub in summary["hubs"]:
        if str(hub["id"]).lower() in _PLACEHOLDERS:
            log.warning(f"the hub {hub['id']!r} looks like a placeholder; if so, drop its rows")


def warn_of_odd_ids(ids: pa.Array) -> None:
    """A stray word among numbers, and ids that a reader would take for one."""
    if not is_text(ids.type):
        return
    words = ids.filter(pc.invert(pc.match_substring_regex(ids, NUMBER)))
    if 0 < len(words) <= min(2, len(ids) // 5):
        shown = listed(words.to_pylist())
        log.warning(f"all ids are numbers but {shown}; if that is no node, drop its row")
    odd = ids.filter(pc.match_substring_regex(ids, f"^'|{FLOAT}"))
    _warn_of_twins(odd, as_whole_numbers(unescaped(odd)), ids, "spelling")
    # macOS writes é as two code points, and web pages have spaces that do not break.
    odd = ids.filter(pc.invert(pc.string_is_ascii(ids)))
    composed = pa.array((normalize("NFKC", id_) for id_ in odd.to_pylist()), ids.type)
    _warn_of_twins(odd, composed, ids, "Unicode normalisation")


def _warn_of_twins(odd: pa.Array, plain: pa.Array, ids: pa.Array, cause: str) -> None:
    odd, plain = (form.filter(pc.not_equal(odd, plain)) for form in (odd, plain))
    if len(odd) and len(twins := ids.filter(pc.is_in(ids, plain))):
        first, second = odd[pc.index(plain, twins[0]).as_py()].as_py(), twins[0].as_py()
        log.warning(
            f"{first!a} and {second!a} are two nodes, since they differ in {cause}; write one id "
            "one way"
        )
