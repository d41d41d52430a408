"""A user's own module, made of DGL layers, as an encoder.

It is built as `cls(in_dim, out_dim)` and has a list `layers`. Each is called as `layer(block, h)`,
or through the module's own `layer(index, block, h)` if it has one.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from biggae.errors import UserError
from biggae.graph.adjacency import Adjacency
from biggae.nn.encoders.base import Encoder, Hop, LogStdHeads, State
from biggae.ops.features import FeatureRows
from biggae.ops.kernels import project, unit
from biggae.ops.propagation import WholeGraph
from biggae.ops.sparse import take
from biggae.sampling.dgl_blocks import to_dgl
from biggae.sampling.neighbours import import_dgl

EncoderClass = Callable[[int, int], nn.Module]


def find_encoder(given: Any) -> EncoderClass | None:
    """The class that the user gave, or named as MODULE:CLASS. Never one that a folder names."""
    if given is None:
        return None
    if find_spec("dgl") is None:
        raise UserError("--encoder hands its layers DGL blocks, and DGL is not installed")
    import_dgl()
    found = given
    if isinstance(given, str):
        sys.path.append("")  # the working folder, as `python -m` would have it
        try:
            found = pkgutil.resolve_name(given)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"cannot import --encoder {given} ({error}); give MODULE:CLASS"
            ) from None
        finally:
            sys.path.remove("")
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"--encoder takes a subclass of torch.nn.Module, not {found!r:.80}")
    return found


class CustomEncoder(Encoder):
    """Its input is dense features as they are, a linear map of sparse ones, or the table's rows."""

    def __init__(
        self,
        kind: EncoderClass,
        in_dim: int,
        out_dim: int,
        sparse_features: int,
        variational: bool,
        unit_length: bool,
    ) -> None:
        super().__init__()
        self.module: Any = kind(in_dim, out_dim)
        layers = getattr(self.module, "layers", None)
        if not (isinstance(layers, nn.ModuleList) and layers):
            raise UserError(f"{kind.__name__} needs `layers`, an nn.ModuleList with one per hop")
        self.depth, self._out_dim, self._unit_length = len(layers), out_dim, unit_length
        self.projection = None
        if sparse_features:
            self.projection = nn.Parameter(torch.randn(sparse_features, in_dim) / in_dim**0.5)
        self.logstd = LogStdHeads([out_dim] * variational)

    def inputs(self, x: FeatureRows | None, table: Tensor | None) -> State:
        if x is not None and self.projection is not None:
            return {"h": unit(project(x, self.projection))}
        h = table if x is None else x
        assert isinstance(h, Tensor)
        return {"h": h}

    def layer(self, index: int, hop: Hop, h: State, table: Tensor | None) -> State:
        block, rows = to_dgl(hop.messages())
        given = block, take(h["h"], rows)
        module = self.module
        out = (
            module.layer(index, *given)
            if hasattr(module, "layer")
            else module.layers[index](*given)
        )
        if len(out) != block.num_dst_nodes():
            raise UserError(
                f"layer {index} of {type(module).__name__} gave {len(out):,} rows; it must give "
                f"one for each of the block's {block.num_dst_nodes():,} destination nodes"
            )
        return {"h": out.flatten(1).float()}  # attention heads side by side

    def means(self, h: State) -> list[Tensor]:
        if (width := h["h"].shape[1]) != self._out_dim:
            raise UserError(
                f"the last layer of {type(self.module).__name__} is {width} wide; it must be "
                f"out_dim, here {self._out_dim}"
            )
        return [unit(h["h"]) if self._unit_length else h["h"]]

    def logstds(self, h: State, means: list[Tensor]) -> list[Tensor]:
        return self.logstd.of(means)


def tried_depth(kind: EncoderClass, in_dim: int, out_dim: int, typed: bool) -> int:
    """Its number of layers, after a trial, so that a mistake shows before any work."""
    try:
        inspect.signature(kind).bind(in_dim, out_dim)
    except TypeError as error:
        raise UserError(f"{kind.__name__} must take (in_dim, out_dim): {error}") from None
    encoder = CustomEncoder(kind, in_dim, out_dim, 0, variational=False, unit_length=False)
    trial_pass(encoder, in_dim, typed)
    return encoder.depth


def trial_pass(encoder: CustomEncoder, in_dim: int, typed: bool) -> Tensor:
    """On a graph with degrees from 255 to 1. Stored runs depend on it, so it never changes."""
    nodes = np.arange(256)
    pairs = np.nonzero((np.outer(nodes + 1, nodes + 1) <= 256) & (nodes[:, None] != nodes))
    edges = Adjacency.of(len(nodes), pairs[0], pairs[1])
    graph = WholeGraph(replace(edges, kinds=np.zeros(len(pairs[0]), np.int32) if typed else None))
    h = {"h": torch.from_numpy(np.random.default_rng(0).random((256, in_dim), np.float32)) * 4 - 2}
    for index in range(encoder.eval().depth):
        h = encoder.layer(index, graph.span(slice(0, 256)), h, None)
    return encoder.means(h)[0]
