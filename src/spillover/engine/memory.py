"""Running out of memory, and not handing it back too eagerly."""

import ctypes
import gc
import platform
from collections.abc import Callable, Iterator
from functools import cache

from spillover.core.errors import OutOfMemoryError, is_out_of_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_HUGEPAGE, _HUGE_HEAP = 14, 2**30 - 2**26


class Batching:
    """A batch size that halves whenever memory runs out."""

    def __init__(self, size: int) -> None:
        self.size = size

    def retry[Result](self, work: Callable[[], Result]) -> Result:
        """Repeat `work`, which must read `size` afresh, until it fits."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.size == 1:
                    raise OutOfMemoryError("There is not enough memory for even one image.") from error
            # The failed pass's frames and graph hold one another, and with them its tensors.
            gc.collect()
            self.size //= 2

    def over[Result](self, count: int, work: Callable[[slice], Result]) -> Iterator[Result]:
        start = 0
        while start < count:
            yield self.retry(lambda: work(slice(start, start + self.size)))  # noqa: B023
            start += self.size


@cache
def keep_freed_memory() -> None:
    """Ask glibc to reuse freed blocks, up to 1 GiB, instead of returning them to the system.

    Every step frees all its activations, and faulting them in again costs up to a third of the time.
    A block that is marked for huge pages and freed untouched makes their first use cheap too.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        libc.mallopt(option, 2**30)
    libc.valloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_HEAP)
    block = ctypes.c_void_p(libc.valloc(size))
    libc.madvise(block, size, _MADV_HUGEPAGE)
    libc.free(block)
