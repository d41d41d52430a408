"""A second device without a GPU. Its tensors compute on the host, and refuse to meet the host's."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch._dynamo  # a dispatch mode imports it on first use, which fails among the patches
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from biggae.kernels import CPU, Lookahead

DEVICE = torch.device("meta")
aten = torch.ops.aten


class Elsewhere(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, **layout, dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()


class Placing(TorchDispatchMode):
    """Sees the operators that make a tensor there from none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def run(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = any(isinstance(tensor, Elsewhere) for tensor in tensors)
    strays = [
        t for t in tensors if not isinstance(t, Elsewhere) and t.dim()
    ]  # as CUDA, but for scalars
    if there and strays and operator is not aten.copy_.default:
        raise RuntimeError(f"{operator} got tensors on two devices")
    if (target := kwargs.get("device")) is not None:
        there, kwargs = target == DEVICE, kwargs | {"device": CPU}
    given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.held, (args, kwargs))

    def placed(result):
        return given[id(result)] if id(result) in given else Elsewhere(result) if there else result

    return tree_map_only(torch.Tensor, placed, operator(*args, **kwargs))


@contextmanager
def standing_in(free_bytes):
    """Training takes `DEVICE` for a GPU with so much room."""
    on_host = torch.Generator
    patches = {
        "biggae.kernels.devices.choose_device": lambda name: CPU if name == "cpu" else DEVICE,
        "biggae.training.trainer.Lookahead": lambda load, first, _: Lookahead(load, first, False),
        "torch.cuda.mem_get_info": lambda device: (free_bytes, free_bytes),
        "torch.Generator": lambda device=None: on_host(),
        "torch.autocast": lambda *args, **kwargs: nullcontext(),
        "torch.Tensor.pin_memory": lambda tensor: tensor,
    }
    with ExitStack() as stack:
        for name, replacement in patches.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(Placing())
        yield
