"""From --device to a device, and how tensors get there."""

import os
from dataclasses import fields, is_dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from biggae.errors import UserError
from biggae.kernels.compiled import wants_triton

CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    """`auto` takes GPUs only if each of this machine's ranks can have its own."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if name == "cpu" or (name == "auto" and gpus < ranks):
        return CPU
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= gpus:
        raise UserError(
            f"--device {name} needs GPU {index}, and torch sees {gpus} GPUs; "
            "run one rank per GPU, or give --device cpu"
        )
    if ":" in name and ranks > 1:
        raise UserError(f"--device {name} would put every rank on one GPU; give --device cuda")
    if wants_triton() and not find_spec("triton"):
        raise UserError("BIGGAE_TRITON=1 needs Triton; install it, or unset the variable")
    return torch.device("cuda", index)


def fitting_device(name: str, needed_bytes: int) -> torch.device:
    """For work that the host can always do instead."""
    device = choose_device(name)
    if device == CPU or needed_bytes < 0.8 * (free := torch.cuda.mem_get_info(device)[0]):
        return device
    if name == "auto":
        return CPU
    raise UserError(
        f"this needs about {needed_bytes / 2**30:.1f} GiB, and --device {name} has "
        f"{free / 2**30:.1f} GiB free; give --device cpu"
    )


def move(value: Any, device: torch.device) -> Any:
    """Nested dataclasses and lists of tensors, on a device. A host copy goes via pinned memory."""
    if isinstance(value, Tensor):
        if device.type != "cpu" and value.device.type == "cpu":
            return value.pin_memory().to(device, non_blocking=True)
        return value.to(device)
    if isinstance(value, list):
        return [move(item, device) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: move(getattr(value, f.name), device) for f in fields(value)}
        )
    return value
