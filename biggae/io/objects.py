"""Graphs and tables that are already in memory. None of their libraries is imported here."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from biggae.errors import UserError
from biggae.io.readers.matrices import feature_array_source, matrix_source
from biggae.io.source import Source, table_source
from biggae.io.vectors import to_arrow

_NODE_DATA = {"features": ("x", "feat", "feature", "features"), "label": ("y", "label", "labels")}


def has_node_types(graph: Any) -> bool:
    if isinstance(graph, dict):
        return any(isinstance(key, tuple) for key in graph)
    is_dgl = hasattr(graph, "canonical_etypes")
    return len(graph.ntypes) > 1 if is_dgl else hasattr(graph, "edge_items")


def tables_by_type(graph: Any) -> dict[Any, Any]:
    """Of a dict, a DGL heterograph or PyG's HeteroData: by node type, and by edge triplet."""
    if isinstance(graph, dict):
        return graph
    if hasattr(graph, "canonical_etypes"):
        nodes = {key: (graph.num_nodes(key), graph.nodes[key].data) for key in graph.ntypes}
        edges = {k: (graph.edges(etype=k), graph.edges[k].data) for k in graph.canonical_etypes}
    else:
        nodes = {key: (store.num_nodes, store) for key, store in graph.node_items()}
        if bare := [key for key, store in graph.edge_items() if "edge_index" not in store]:
            raise UserError(f"the edge type {bare[0]!r} has no edge_index; give it one")
        edges = {key: (store["edge_index"], store) for key, store in graph.edge_items()}
    tables: dict[Any, Any] = {key: _edge_columns(*edges[key]) for key in edges}
    return tables | {key: _node_columns(*nodes[key]) for key in nodes if nodes[key][0]}


def _edge_columns(ends: Any, data: Any) -> dict[str, np.ndarray]:
    src, dst = (_as_array(end).astype(np.int64) for end in ends)
    shaped = (
        (key, value) for key, value in data.items() if getattr(value, "shape", ()) == src.shape
    )
    return {key: _as_array(value) for key, value in shaped} | {"src": src, "dst": dst}


def _node_columns(count: int, data: Any) -> dict[str, Any]:
    columns: dict[str, Any] = {"id": np.arange(count)}
    for column, keys in _NODE_DATA.items():
        if key := next((key for key in keys if key in data), None):
            dense = data[key].to_dense() if hasattr(data[key], "to_dense") else data[key]
            values = _as_array(dense).reshape(count, -1)
            flat = column == "label" and values.shape[1] == 1
            columns[column] = values[:, 0] if flat else to_arrow(values.astype(np.float32))
    return columns


def edge_object_source(graph: Any, name: str, bipartite: bool) -> Source:
    if hasattr(graph, "tocoo"):
        return matrix_source(graph, name, "a sparse adjacency matrix", bipartite)
    if hasattr(graph, "adjacency") and hasattr(graph, "is_directed"):
        return _networkx_source(graph, name, bipartite)
    if hasattr(graph, "canonical_etypes"):
        return _dgl_source(graph, name, bipartite)
    if has_node_types(graph):
        raise UserError(f"{name} has node types, and here one list of pairs is needed")
    if _is_table(graph):
        return _frame_source(graph, name)
    if isinstance(graph, list) and all(
        isinstance(edge, tuple) and len(edge) == 2 for edge in graph
    ):
        return _frame_source({"src": _alike(graph, 0), "dst": _alike(graph, 1)}, name)
    ends = _as_array(graph)
    if ends.ndim != 2 or 2 not in ends.shape:
        raise UserError(
            f"cannot read edges from {name} of shape {ends.shape}; give a path, a data frame, a "
            "sparse matrix, a NetworkX or DGL graph, or a 2 × E edge_index"
        )
    src, dst = ends if len(ends) == 2 else ends.T
    return _frame_source({"src": src, "dst": dst}, name, "an array of pairs")


def with_times(edges: Any) -> Any:
    """A list of (src, dst, time) as a table. Anything else stays as it is."""
    lengths = {isinstance(e, tuple) and len(e) for e in edges} if isinstance(edges, list) else set()
    if lengths == {2, 3}:
        raise UserError("only some rows of the history have a time; give one to all, or to none")
    if lengths != {3}:
        return edges
    times: Any = [edge[2] for edge in edges]
    times = np.array(times) if isinstance(times[0], np.datetime64) else times
    return {"src": _alike(edges, 0), "dst": _alike(edges, 1), "time": times}


def _alike(pairs: list[tuple], end: int) -> list:
    """Where text and numbers mix, all become text. 7 and "7" are one id."""
    ids = [pair[end] for pair in pairs]
    mixed = len({isinstance(id_, str) for id_ in ids}) > 1 and None not in ids
    return list(map(str, ids)) if mixed else ids


def node_object_source(nodes: Any, name: str) -> Source:
    if _is_table(nodes):
        return _frame_source(nodes, name)
    return feature_array_source(nodes if hasattr(nodes, "tocsr") else _as_array(nodes), name)


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) or hasattr(value, "__arrow_c_stream__")


def _as_array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else np.asanyarray(value)


def _frame_source(frame: Any, name: str, layout: str = "a table") -> Source:
    try:
        return table_source(pa.table(frame), name, layout)
    except (pa.ArrowException, OverflowError) as error:
        raise UserError(f"{name}: each column needs values of one plain type ({error})") from None


def _networkx_source(graph: Any, name: str, bipartite: bool) -> Source:
    # NetworkX's readers keep a file's default values with the graph.
    usual = graph.graph.get("edge_default", {})
    edges = [(u, v, usual | data) for u, v, data in graph.edges(data=True)]
    usual_side = graph.graph.get("node_default", {}).get("bipartite", 0)
    sides = dict(graph.nodes(data="bipartite", default=usual_side)) if bipartite else {}
    turned = len({bool(sides.get(u)) for u, _, _ in edges}) > 1
    edges = [(v, u, data) if sides.get(u) else (u, v, data) for u, v, data in edges]
    if bipartite and not all(sides[v] and not sides[u] for u, v, _ in edges):
        raise UserError(f"{name}: every edge must join a node with bipartite=0 to one with 1")
    keys = sorted({str(key) for _, _, data in edges for key in data} - {"src", "dst"})
    columns = {key: [data.get(key) for _, _, data in edges] for key in keys}
    columns = {key: [None if v is None else str(v) for v in got] for key, got in columns.items()}
    ends = {"src": [edge[0] for edge in edges], "dst": [edge[1] for edge in edges]}
    source = _frame_source(ends | columns, name, "a NetworkX graph")
    members = ([node for node in graph if bool(sides.get(node)) == side] for side in (False, True))
    src, dst = (_frame_source({"id": ids}, name) for ids in members)
    source.lone_ids = _all_ids(src), _all_ids(dst)
    source.undirected, source.turned = not graph.is_directed(), turned
    return source


def _all_ids(source: Source) -> pa.Array:
    parts = [batch.ids("id") for batch in source.read(["id"])]
    return pa.concat_arrays(parts) if parts else pa.array([], pa.int64())


def _dgl_source(graph: Any, name: str, bipartite: bool) -> Source:
    if len(graph.canonical_etypes) > 1:
        return _typed_dgl_source(graph, name, bipartite)
    src_type, _, dst_type = graph.canonical_etypes[0]
    if src_type != dst_type and not bipartite:
        raise UserError(f"{name} joins two node types; give bipartite=True")
    source = _frame_source(_edge_columns(graph.edges(), graph.edata), name, "a DGL graph")
    sources, targets = (pa.array(np.arange(graph.num_nodes(t))) for t in (src_type, dst_type))
    source.lone_ids = sources, targets
    return source


def _typed_dgl_source(graph: Any, name: str, bipartite: bool) -> Source:
    """Edge types become relations. With one_side, several node types get ids such as `drug:7`."""
    first, etypes = graph.canonical_etypes[0], graph.canonical_etypes
    if bipartite and (len(graph.ntypes) != 2 or any(src == dst for src, _, dst in etypes)):
        raise UserError(f"{name} does not join two node types across alone; drop bipartite=True")

    def ids(node_type: str, numbers: Any) -> pa.Array:
        plain = pa.array(_as_array(numbers).astype(np.int64))
        if bipartite or len(graph.ntypes) == 1:
            return plain
        return pc.binary_join_element_wise(node_type, plain.cast(pa.string()), ":")

    tables = []
    for etype in etypes:
        ends = [ids(*end) for end in zip(etype[::2], graph.edges(etype=etype), strict=True)]
        src, dst = ends[::-1] if bipartite and etype[0] != first[0] else ends
        relation = etype[1] if graph.etypes.count(etype[1]) == 1 else ":".join(etype)
        stored = graph.edges[etype].data.items()
        data = {key: _as_array(value) for key, value in stored if value.ndim == 1}
        tables.append(
            pa.table(data | {"src": src, "dst": dst, "relation": pa.repeat(relation, len(src))})
        )
    source = table_source(
        pa.concat_tables(tables, promote_options="permissive"), name, "a DGL graph"
    )
    nodes = {ntype: ids(ntype, graph.nodes(ntype)) for ntype in graph.ntypes}
    everyone = pa.concat_arrays(list(nodes.values()))
    source.lone_ids = (nodes[first[0]], nodes[first[2]]) if bipartite else (everyone, everyone)
    source.relation = "relation"
    return source
