"""Decode and save images in other threads while the model computes, with a bounded backlog."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch


def io_workers(device: torch.device) -> int:
    """One thread keeps up with a model on the CPU; an accelerator needs the idle cores."""
    return 1 if device.type == "cpu" else min(8, os.cpu_count() or 1)


def in_batches[Source](items: Sequence[Source], size: int) -> list[Sequence[Source]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def read_ahead[Source, Result](
    read: Callable[[Source], Result], sources: Iterable[Source], workers: int = 1
) -> Iterator[Result]:
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for source in sources:
            pending.append(pool.submit(read, source))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def write_behind(workers: int = 1) -> Iterator[Callable[..., None]]:
    """Yield `submit(function, *arguments)`. A failed write is raised by a later call, or on leaving."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[object]] = deque()

        def submit(function: Callable[..., object], *arguments: object) -> None:
            pending.append(pool.submit(function, *arguments))
            if len(pending) > workers:
                pending.popleft().result()

        yield submit
        for future in pending:
            future.result()
