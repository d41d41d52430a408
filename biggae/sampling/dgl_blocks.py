"""Between biggae's blocks and DGL's."""

from typing import Any

import torch
from torch import Tensor

from biggae.kernels import Compacted, Csr, Groups, HopEdges, offsets_of, take
from biggae.sampling.blocks import Block
from biggae.sampling.neighbours import import_dgl


def from_dgl(block: Any, degrees: Tensor | None) -> Block:
    """Its rows of Â: an unbiased estimate, given the `degrees` of all nodes of its graph."""
    sampled, (src, dst) = block.in_degrees(), (end.long() for end in block.edges())
    nodes = block.srcdata[import_dgl().NID] if block.is_block else block.nodes()
    of_src = block.out_degrees() if degrees is None else degrees[nodes]
    of_dst = sampled if degrees is None else of_src[: len(sampled)]
    loops = torch.arange(len(sampled), device=src.device)
    stands_for = torch.cat([torch.ones_like(loops), (of_dst / sampled)[dst]])
    src, dst = torch.cat([loops, src]), torch.cat([loops, dst])
    weights = stands_for * ((of_src[src] + 1.0) * (of_dst[dst] + 1.0)).rsqrt()
    order = dst.argsort(stable=True)  # each row's self loop comes first
    matrix = Csr(offsets_of(sampled + 1), src[order], weights[order].float())
    return Block(matrix, None, Compacted(nodes, matrix, matrix.transposed(len(nodes))))


def to_dgl(edges: HopEdges) -> tuple[Any, Tensor]:
    """A DGL block, and the rows of the layer's input that its source nodes stand for."""
    dgl, count = import_dgl(), len(edges.dst_rows)
    groups = Groups.of(torch.cat([edges.dst_rows, edges.inputs]))
    # DGL wants the destinations first among the sources, in their own order.
    firsts, order = take(groups.order, groups.offsets[:-1]).sort()
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    sources = take(places, groups.labels[count:])
    block = dgl.create_block(
        (sources, edges.outputs), num_src_nodes=len(firsts), num_dst_nodes=count
    )

    def per_source(per_edge: Tensor) -> Tensor:
        return per_edge.new_zeros(len(firsts)).scatter_(0, sources, per_edge)

    block.edata["weight"] = edges.weights
    if edges.etypes is not None:
        block.edata[dgl.ETYPE] = edges.etypes
    block.srcdata[dgl.NID] = nodes = per_source(edges.nodes)
    block.dstdata[dgl.NID] = nodes[:count]
    # GraphConv divides by these. A block's own would depend on which other nodes are in it.
    degrees = per_source(edges.degrees) + 1
    block.out_degrees = lambda nodes=slice(None), etype=None: degrees[nodes]
    return block, take(groups.distinct, order)
