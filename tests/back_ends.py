"""The kernels' other back ends, on the host's tensors."""

import sys
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from packaging.version import Version
from torch.utils._pytree import tree_leaves, tree_map_only

from biggae.kernels.compiled import compiles

# The interpreters of 3.6 and 3.7 cannot loop beside a current numpy.
HAS_TRITON = bool(find_spec("triton")) and (
    torch.cuda.is_available() or Version(version("triton")) >= Version("3.9")
)
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="it needs Triton, without a GPU 3.9")


@contextmanager
def plain_torch():
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("biggae.") and vars(module).get("compiles") is compiles:
                stack.enter_context(patch.object(module, "compiles", lambda _: False))
        yield


@contextmanager
def triton():
    with (
        patch("biggae.kernels.gpu.launch.start", start_from_the_host),
        patch.dict("os.environ", BIGGAE_TRITON="1"),
        plain_torch(),
    ):
        yield


OTHER_BACK_ENDS = [plain_torch, triton] if HAS_TRITON else [plain_torch]


def start_from_the_host(kernel, programs, given, named):
    """On a GPU if there is one, and else in the interpreter, which conftest.py then turns on."""
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    assert all(tensor.is_contiguous() for tensor in tensors)
    if not torch.cuda.is_available():
        kernel[(programs,)](*given, **named)
        return
    copies = {id(tensor): tensor.cuda() for tensor in tensors}
    kernel[(programs,)](*tree_map_only(torch.Tensor, lambda t: copies[id(t)], given), **named)
    for tensor in tensors:
        if not (found := copies[id(tensor)].cpu()).equal(tensor):  # a mapped file is read-only
            tensor.data.copy_(found)
