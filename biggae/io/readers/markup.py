"""GraphML, GEXF and GML, through NetworkX."""

import re
from dataclasses import replace
from io import BytesIO
from typing import Any

from biggae.io.objects import edge_object_source
from biggae.io.readers.base import File, from_extra, reading
from biggae.io.source import Source
from biggae.io.text import BLOCK, text_blocks


def graphml(file: File) -> Source:
    networkx = from_extra("networkx", "formats", file.name)
    with reading(file.name, "GraphML"):
        return _source(networkx.read_graphml(BytesIO(file.stream().read())), file, "GraphML")


def gexf(file: File) -> Source:
    networkx = from_extra("networkx", "formats", file.name)
    with reading(file.name, "GEXF"):
        return _source(networkx.read_gexf(BytesIO(file.stream().read())), file, "GEXF")


def gml(file: File) -> Source:
    """Ids are the nodes' labels if each has its own."""
    networkx = from_extra("networkx", "formats", file.name)
    text = "".join(b for _, b in text_blocks(file.path, file.name, file.settings.encoding, BLOCK))
    # NetworkX wants ASCII, and refuses a repeated edge unless the file announces it.
    text = text.encode("ascii", "xmlcharrefreplace").decode()
    if "multigraph" not in text:
        text = re.sub(r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
    with reading(file.name, "GML"):
        graph = networkx.parse_gml(text, label=None)
        labels = dict(graph.nodes(data="label"))
        if len(set(labels.values()) - {None}) < len(labels):
            labels = {node: node for node in graph}
        graph = networkx.relabel_nodes(graph, {node: str(label) for node, label in labels.items()})
        return _source(graph, file, "GML")


def _source(graph: Any, file: File, layout: str) -> Source:
    return replace(
        edge_object_source(graph, file.name, file.bipartite), layout=layout, untyped=True
    )
