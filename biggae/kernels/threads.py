"""Kernels on several threads. No result depends on their number, so all give the same bytes."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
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
    _set_torch_threads(1 if taken else count)
    try:
        yield
    finally:
        _set_torch_threads(before)
        _TAKEN.reset(token)


def _set_torch_threads(count: int) -> None:
    if count != torch.get_num_threads():  # since it also drops oneDNN's compiled products
        torch.set_num_threads(count)


def in_threads(work: Callable[[slice], T], count: int, at_once: int) -> list[T]:
    """`work` on each chunk of range(count). It writes its own rows, and has no gradient."""
    parts = list(chunks(count, at_once))
    waiting, done = enumerate(parts), dict[int, Any]()

    def drain() -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # both go by the thread
            for place, part in waiting:
                done[place] = work(part)

    helpers = [_submit(drain) for _ in range(min(thread_count(), len(parts)) - 1)]
    try:
        _alone(drain) if helpers else drain()
    finally:
        list(waiting)  # after an error, the helpers take no more
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [done[place] for place in range(len(parts))]


def by_threads(work: Callable[[slice], object], count: int, least: int) -> None:
    """`in_threads` for rows whose results do not depend on the cut, so that chunks can be few."""
    in_threads(work, count, max(least, -(-count // (8 * thread_count() - 7))))


class Lookahead(Iterator[T]):
    """`load` of each number from the first. If `threaded`, one of the kernels' threads works ahead.

    That thread joins the kernels when it is done, so that no more are busy than there are cores.
    """

    def __init__(self, load: Callable[[int], T], first: int, threaded: bool) -> None:
        self._load, self._number, self._threaded = load, first, threaded
        self._coming: Future[T] | None = None

    def peek(self) -> T:
        """What `next` will give."""
        if self._coming is None:
            found, self._coming = self._load(self._number), Future()
            self._coming.set_result(found)
        return self._coming.result()

    def __next__(self) -> T:
        found, self._number = self.peek(), self._number + 1
        self._coming = _submit(partial(self._load, self._number)) if self._threaded else None
        return found

    def close(self) -> None:
        if self._coming:
            wait([self._coming])


def _submit(work: Callable[[], T]) -> Future[T]:
    return _pool(os.getpid(), max(1, thread_count() - 1), bool(_TAKEN.get())).submit(_alone, work)


def _alone(work: Callable[[], T]) -> T:
    """The other threads have their own work, so this one's kernels must not ask for them."""
    token = _TAKEN.set(1)
    try:
        return work()
    finally:
        _TAKEN.reset(token)


@cache
def _pool(process: int, size: int, taken: bool) -> ThreadPoolExecutor:
    """A thread keeps the count that torch had when it first asked."""
    return ThreadPoolExecutor(size, initializer=torch.get_num_threads)
