"""Running out of memory, and not handing it back too eagerly."""

import ctypes
import platform
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeVar

import torch

from spillover.core.errors import SpilloverError

Result = TypeVar("Result")
# oneDNN reports a failed allocation as the last of these; with "descriptor" it means an unsupported layer.
_SIGNS = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc"
    "|could not create a primitive(?! descriptor)"
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error).lower()))
    )


class Batching:
    """A batch size that halves whenever memory runs out."""

    def __init__(self, size: int) -> None:
        self.size = size

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Repeat `work`, which must read `size` afresh, until it fits."""
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.size == 1:
                    raise SpilloverError("There is not enough memory for even one image.") from error
            self.size //= 2

    def over(self, count: int, work: Callable[[slice], Result]) -> Iterator[Result]:
        start = 0
        while start < count:
            yield self.attempt(lambda: work(slice(start, start + self.size)))  # noqa: B023
            start += self.size


@cache
def keep_freed_memory() -> None:
    """Ask glibc to reuse freed blocks, up to 1 GiB, instead of returning them to the system.

    Every step frees all its activations, and faulting them in again costs up to a third of the time.
    """
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)
