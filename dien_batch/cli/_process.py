"""Settings of the whole process, which a command may choose and a library must not."""

import ctypes
import os
import platform
from importlib import import_module

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"


def reuse_freed_memory() -> None:
    """glibc hands each large array's pages back at once, and the next array faults them in again.

    With one allocator for both, NumPy also gets what Arrow has freed. Call it before Arrow loads.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 16 << 20)
    mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    if _ARROW_POOL not in os.environ:
        os.environ[_ARROW_POOL] = "system"
        import_module("pyarrow").default_memory_pool()  # which reads it, once
        del os.environ[_ARROW_POOL]  # Dask's workers would inherit it without the rest
