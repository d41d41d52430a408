"""Memory that the ranks of one Linux machine have in common."""

import mmap
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import torch
from torch import Tensor

if TYPE_CHECKING:
    from biggae.training.ranks import Ranks


def shared_bytes(ranks: "Ranks", count: int) -> Tensor | None:
    """If all ranks can map them. They do this together. Only what is written takes memory.

    Unlike a file in /dev/shm, they have no small limit in a container, and are never left behind.
    """
    name, path, memory = uuid4().hex, None, None
    one_agent = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks.world)
    with ExitStack() as stack:
        if ranks.leads and one_agent and ranks.device.type == "cpu":
            with suppress(AttributeError, OSError):  # other systems have no such files
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.ftruncate(descriptor, count)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
        name, path = ranks.exchange([name, path])[0]
        with suppress(OSError):
            if path and name in str(Path(path).readlink()):  # in another container it is not
                memory = mmap.mmap(stack.enter_context(Path(path).open("r+b")).fileno(), 0)
        mapped = all(ranks.exchange(memory is not None))
    return torch.frombuffer(memory, dtype=torch.uint8) if mapped else None
