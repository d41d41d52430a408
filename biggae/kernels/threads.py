"""Kernels on several threads. No result depends on their number, so all give the same bytes."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch

from biggae.io.spill import chunks
from biggae.process import processor_quota

T = TypeVar("T")
_TAKEN = ContextVar("threads taken from torch", default=0)


def thread_count() -> int:
    """torch's, within a container's quota unless the user has set it."""
    return _TAKEN.get() or min(torch.get_num_threads(), _quota())


@cache
def _quota() -> int:
    return ("OMP_NUM_THREADS" not in os.environ and processor_quota()) or sys.maxsize


@contextmanager
def kernel_threads(taken: bool = True) -> Iterator[None]:
    """Take torch's threads for a while, or give them back.

    Between its operators they would spin on the cores that kernels need, and how it cuts up a
    product follows their number.
    """
    before, count = torch.get_num_threads(), thread_count()
    token = _TAKEN.set(count * taken)
    torch.set_num_threads(1 if taken else count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _TAKEN.reset(token)


def in_threads(work: Callable[[slice], T], count: int, at_once: int) -> list[T]:
    """`work` on each chunk of range(count). It writes its own rows, and has no gradient."""
    parts = list(chunks(count, at_once))
    waiting, done = enumerate(parts), dict[int, Any]()

    @torch.no_grad()
    def drain() -> None:
        for place, part in waiting:
            done[place] = work(part)

    pool = _pool(os.getpid(), bool(_TAKEN.get()))
    helpers = [pool.submit(drain) for _ in range(min(thread_count(), len(parts)) - 1)]
    try:
        drain()
    finally:
        list(waiting)  # after an error, the helpers take no more
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [done[place] for place in range(len(parts))]


def by_threads(work: Callable[[slice], object], count: int, least: int) -> None:
    """`in_threads` for rows whose results do not depend on the cut, so that chunks can be few."""
    in_threads(work, count, max(least, -(-count // (4 * thread_count() - 3))))


@cache
def _pool(process: int, taken: bool) -> ThreadPoolExecutor:
    """A thread keeps the count that torch had when it first asked."""
    return ThreadPoolExecutor(os.cpu_count(), initializer=torch.get_num_threads)
