"""GraphML, GEXF, GML and node-link JSON, through NetworkX."""

import json
import re
from dataclasses import replace
from io import BytesIO
from typing import Any
from xml.etree import ElementTree

from biggae.errors import UserError
from biggae.io.objects import edge_object_source
from biggae.io.readers.base import File, from_extra, reading
from biggae.io.source import Source


def graphml(file: File) -> Source:
    networkx = from_extra("networkx", "formats", file.name)
    with reading(file.name, "GraphML"):
        root = ElementTree.fromstring(file.stream().read())
        if len(graphs := root.findall("{*}graph")) > 1:
            raise UserError(f"{file.name} holds {len(graphs)} graphs; save the one you want alone")
        for graph in graphs:
            _flatten(graph)
            usual = "true" if graph.get("edgedefault") == "directed" else "false"
            if any(edge.get("directed", usual) != usual for edge in graph.findall("{*}edge")):
                raise UserError(f"{file.name} mixes directed and undirected edges; save one kind")
        for key in root.findall("{*}key"):
            if key.get("for", "all") == "all":  # NetworkX would drop its default value
                key.set("for", "edge")
        return _source(networkx.read_graphml(BytesIO(ElementTree.tostring(root))), file, "GraphML")


def _flatten(top: ElementTree.Element) -> None:
    """Bring up what nested graphs hold, which NetworkX would leave out."""
    for nested in top.findall(".//{*}graph"):
        directed = nested.get("edgedefault", top.get("edgedefault")) == "directed"
        for edge in nested.findall("{*}edge"):
            edge.attrib.setdefault("directed", str(directed).lower())
        for tag in ("node", "edge", "hyperedge"):
            top.extend(nested.findall(f"{{*}}{tag}"))
        nested.clear()
    for node in top.findall("{*}node"):
        node.attrib.pop("yfiles.foldertype", None)


def gexf(file: File) -> Source:
    networkx = from_extra("networkx", "formats", file.name)
    with reading(file.name, "GEXF"):
        graph = networkx.read_gexf(BytesIO(file.stream().read()))
        graph.graph["edge_default"].setdefault("weight", 1)  # which Gephi leaves unwritten
        return _source(graph, file, "GEXF")


def gml(file: File) -> Source:
    """Ids are the nodes' labels if each has its own."""
    networkx = from_extra("networkx", "formats", file.name)
    # NetworkX wants ASCII, and refuses a repeated edge unless the file announces it.
    text = file.text().encode("ascii", "xmlcharrefreplace").decode()
    if "multigraph" not in text:
        text = re.sub(r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    with reading(file.name, "GML"):
        graph = networkx.parse_gml(text, label=None)
        labels = dict(graph.nodes(data="label"))
        if len(set(labels.values()) - {None}) < len(labels):
            labels = {node: node for node in graph}
        graph = networkx.relabel_nodes(graph, {node: str(label) for node, label in labels.items()})
        return _source(graph, file, "GML")


def node_link(file: File) -> Source:
    """NetworkX's and D3's form. A node without an id is known by its place."""
    networkx = from_extra("networkx", "formats", file.name)
    with reading(file.name, "node-link JSON"):
        content = {"directed": True, "nodes": []} | json.loads(file.text()) | {"multigraph": True}
        links = "links" if "links" in content else "edges"
        graph = networkx.node_link_graph(content, edges=links)
        listed = {node.get("id", place) for place, node in enumerate(content["nodes"])}
        if listed and (unknown := [node for node in graph if node not in listed]):
            raise UserError(
                f"{file.name} has a link to {unknown[0]!r:.80}, which is the id of none of its "
                "nodes; add that node, or write ids in the links"
            )
        return _source(networkx.relabel_nodes(graph, str), file, "node-link JSON")


def _source(graph: Any, file: File, layout: str) -> Source:
    return replace(
        edge_object_source(graph, file.name, file.bipartite), layout=layout, untyped=True
    )
