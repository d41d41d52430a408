"""A user's own module, made of DGL layers, as an encoder.

It is built as `cls(in_dim, out_dim, **args)` and has a list `layers`. Each is called as
`layer(block, h)`, or through the module's own `layer(index, block, h)` if it has one.
"""

import pkgutil
import sys
from copy import deepcopy
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from biggae.errors import UserError
from biggae.graph import Adjacency
from biggae.kernels import CPU, FeatureRows, WholeGraph, devices, project, take, unit
from biggae.models.encoders.base import Encoder, Hop, LogStdHeads, State
from biggae.sampling import import_dgl, to_dgl

EncoderClass = type[nn.Module]


class EncoderSpec(NamedTuple):
    cls: EncoderClass
    in_dim: int
    out_dim: int
    args: dict[str, Any]
    has_etypes: bool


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
        raise UserError(
            f"--encoder takes a subclass of torch.nn.Module, not {found!r:.80}; its arguments go "
            "in --encoder-args"
        )
    return found


def device_with(encoder: Any, name: str) -> str:
    """--device, as it holds for a user's encoder, if there is one."""
    if not encoder or devices.choose_device(name) == CPU or import_dgl().ndarray.gpu().exist:
        return name
    if name == "auto":
        return "cpu"
    raise UserError(
        "on a GPU --encoder needs a DGL that is built with CUDA, which PyPI's is not; install "
        "one, or give --device cpu"
    )


class CustomEncoder(Encoder):
    """Its input is dense features as they are, a linear map of sparse ones, or the table's rows."""

    def __init__(
        self,
        spec: EncoderSpec,
        sparse_features: int = 0,
        variational: bool = False,
        unit_length: bool = False,
    ) -> None:
        super().__init__()
        cls, in_dim, out_dim, args, _ = spec
        self.module: Any = cls(in_dim, out_dim, **deepcopy(args))
        layers = getattr(self.module, "layers", None)
        if not (isinstance(layers, nn.ModuleList) and layers):
            raise UserError(f"{cls.__name__} needs `layers`, an nn.ModuleList with one per hop")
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
        block, rows = to_dgl(hop.edges())
        given = block, take(h["h"], rows)
        module = self.module
        has_method = hasattr(module, "layer")
        out = module.layer(index, *given) if has_method else module.layers[index](*given)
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

    def posterior(self, h: State) -> tuple[list[Tensor], list[Tensor]]:
        return (means := self.means(h)), self.logstd.of(means)


def tried_depth(spec: EncoderSpec) -> int:
    """Its number of layers, after a trial, so that a mistake shows before any work."""
    try:
        encoder = CustomEncoder(spec)
    except UserError:
        raise
    except (TypeError, ValueError, LookupError) as error:
        raise UserError(
            f"{spec.cls.__name__} must take (in_dim, out_dim), and then --encoder-args, one to a "
            f"flag; given {spec.args}: {error}"
        ) from error
    trial_pass(encoder, spec)
    return encoder.depth


def trial_pass(encoder: CustomEncoder, spec: EncoderSpec) -> Tensor:
    """On a graph with degrees from 255 to 1. Stored runs depend on it, so it never changes."""
    nodes = np.arange(256)
    pairs = np.nonzero((np.outer(nodes + 1, nodes + 1) <= 256) & (nodes[:, None] != nodes))
    etypes = np.zeros(len(pairs[0]), np.int32) if spec.has_etypes else None
    graph = WholeGraph(Adjacency.of(len(nodes), pairs[0], pairs[1], etypes))
    x = np.random.default_rng(0).random((256, spec.in_dim), np.float32)
    h = {"h": torch.from_numpy(x) * 4 - 2}
    for index in range(encoder.eval().depth):
        h = encoder.layer(index, graph.chunk(slice(0, 256)), h, None)
    return encoder.means(h)[0]
