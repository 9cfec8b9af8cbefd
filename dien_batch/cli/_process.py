"""Settings of the whole process, which a command may choose and a library must not."""

import ctypes
import gc
import os
import platform
import sys
from functools import partialmethod
from importlib import import_module

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"
_SAMPLING_MS = 5
# Beam's extras, which it imports if it can. Our tables go through Arrow's own file systems.
_CLOUD_CLIENTS = (
    "apitools",
    "boto3",
    "google.api_core",
    "google.auth",
    "google.cloud.bigquery",
    "google.cloud.bigquery_storage_v1",
    "google.cloud.dataflow",
    "google.cloud.pubsub",
    "google.cloud.storage",
    "pymongo",
)


def import_beam(is_local: bool) -> None:
    """Most of a small job's time goes here.

    Beam's modules live as long as the process, so the garbage collector need never search them.
    A local job has no use for its cloud connectors, so for the moment their clients seem missing.
    """
    if "apache_beam" in sys.modules:
        return
    hidden = [name for name in _CLOUD_CLIENTS if is_local and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        import_module("dien_batch.pipeline")
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
    if is_local:
        _shorten_sampling()


def _shorten_sampling() -> None:
    """Beam ends each stage by waiting for a timer that sleeps 200 ms, and has no option for it."""
    sampler = import_module("apache_beam.runners.worker.statesampler").StateSampler
    sampler.__init__ = partialmethod(sampler.__init__, sampling_period_ms=_SAMPLING_MS)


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
