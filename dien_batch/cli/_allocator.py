"""Tuning `malloc`. That affects the whole process, so the commands do it, and not the library."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"


def reuse_freed_memory() -> None:
    """Make glibc keep freed pages, and make Arrow use glibc. Call it before Arrow is imported.

    By default glibc returns a large array's pages to the system at once, and the next array must
    fault them in again. With one allocator for both, NumPy also reuses what Arrow has freed.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 16 << 20)
    mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    if _ARROW_POOL not in os.environ:
        os.environ[_ARROW_POOL] = "system"
        import pyarrow

        pyarrow.default_memory_pool()  # Arrow reads the variable here, once
        del os.environ[_ARROW_POOL]  # Dask's workers would inherit it, without the thresholds
