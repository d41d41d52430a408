"""Encoders as users would write them."""

import torch
from dgl.nn import GATConv, GraphConv
from torch import nn


class Attention(nn.Module):
    def __init__(self, in_dim, out_dim):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.layers = nn.ModuleList([GATConv(in_dim, 8, 4, attn_drop=0.1), GATConv(32, out_dim, 2)])
        self.norm = nn.BatchNorm1d(32)

    def layer(self, index, block, h):
        heads = self.layers[index](block, h)
        return heads.mean(dim=1) if index else torch.relu(self.norm(heads.flatten(1)))


class Convolution(nn.Module):
    def __init__(self, in_dim, out_dim, width=5, norm="both"):
        super().__init__()
        self.layers = nn.ModuleList([GraphConv(in_dim, width, norm), GraphConv(width, out_dim)])


class Spy(Convolution):
    blocks = []  # noqa: RUF012

    def layer(self, index, block, h):
        self.blocks.append(block)
        return self.layers[index](block, h)


class TooWide(Convolution):
    def __init__(self, in_dim, out_dim):
        super().__init__(in_dim, out_dim + 1)
