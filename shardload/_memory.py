"""Host memory: taking it for batches, and giving it back."""

import ctypes
import math
import platform

import numpy as np
import pyarrow as pa

_POOLED_FROM_BYTES = 1 << 17


def fresh(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, from Arrow's allocator.

    glibc returns a thread's large blocks to the kernel as soon as they are freed, and faulting
    them in again for the next batch costs more than filling them does.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM_BYTES:
        return np.empty(shape, dtype)
    return np.frombuffer(pa.allocate_buffer(size), dtype).reshape(shape)


def give_back() -> None:
    """Return freed memory that the allocators are holding on to."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
