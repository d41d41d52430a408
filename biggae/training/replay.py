"""A step as one CUDA graph, which the host launches with a single call."""

import itertools
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from biggae.models.seeding import seeded

WARM_UP = 2  # steps that compile kernels and find sizes, as no capture may


def wants_cuda_graph() -> bool:
    return os.environ.get("BIGGAE_CUDA_GRAPH") == "1"


def replayed(
    step: Callable[[Tensor], Tensor],
    seed_of: Callable[[int], int],
    first: int,
    device: torch.device,
) -> Iterator[Tensor]:
    """What `step` gives for each number from the first, with torch's generator seeded by it."""
    number, side = torch.zeros((), dtype=torch.int64, device=device), torch.cuda.Stream(device)
    graph = torch.cuda.CUDAGraph()
    for taken in itertools.count():
        number.fill_(first + taken)
        if taken == WARM_UP:  # this only records. Other threads, such as NCCL's, may go on
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                result = step(number)
        with seeded(seed_of(first + taken), device):
            if taken < WARM_UP:
                side.wait_stream(torch.cuda.current_stream(device))
                with torch.cuda.stream(side):
                    result = step(number)
                torch.cuda.current_stream(device).wait_stream(side)
            else:
                graph.replay()
        yield result.clone()
