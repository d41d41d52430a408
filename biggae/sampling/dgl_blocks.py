"""Blocks as DGL's own layers take them."""

from typing import Any

import torch
from torch import Tensor

from biggae.ops.a_hat import Messages
from biggae.ops.sparse import Groups, take
from biggae.sampling.neighbours import import_dgl


def to_dgl(messages: Messages) -> tuple[Any, Tensor]:
    """A DGL block, and the rows of the layer's input that its source nodes stand for."""
    dgl, count = import_dgl(), len(messages.own)
    groups = Groups.of(torch.cat([messages.own, messages.inputs]))
    # DGL wants the destinations first among the sources, in their own order.
    firsts, order = take(groups.order, groups.offsets[:-1]).sort()
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    sources = take(places, groups.labels[count:])
    block = dgl.create_block(
        (sources, messages.outputs), num_src_nodes=len(firsts), num_dst_nodes=count
    )

    def per_source(per_edge: Tensor) -> Tensor:
        return per_edge.new_zeros(len(firsts)).scatter_(0, sources, per_edge)

    block.edata["weight"] = messages.weights
    if messages.kinds is not None:
        block.edata[dgl.ETYPE] = messages.kinds
    block.srcdata[dgl.NID] = nodes = per_source(messages.nodes)
    block.dstdata[dgl.NID] = nodes[:count]
    # GraphConv divides by these. A block's own would depend on which other nodes are in it.
    degrees = per_source(messages.degrees) + 1
    block.out_degrees = lambda nodes=slice(None), etype=None: degrees[nodes]
    return block, take(groups.distinct, order)
