"""Where training runs, and on how many threads."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from dien_batch._errors import DienError
from dien_batch.scoring import Device, Hardware

_log = logging.getLogger(__name__)


def choose_device(device: Device) -> str:
    requires_gpu = Hardware(device).requires_gpu
    if device == "cpu" or not (requires_gpu or torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise DienError("PyTorch sees no GPU. Install a CUDA build of torch, or use --device cpu.")
    try:
        # A GPU is "available" even if this build has no code for it, or its memory is full.
        matrix = torch.ones(8, 8, device="cuda")
        (matrix @ matrix).sigmoid().sum().item()
    except (RuntimeError, AssertionError) as error:
        problem = f"PyTorch cannot run on the GPU: {str(error).strip().splitlines()[0]}"
        fix = "Install a build of torch for this card and driver"
        if requires_gpu:
            raise DienError(f"{problem}. {fix}, or use --device cpu.") from error
        _log.warning(f"Training on the CPU. {problem}. {fix}.")
        return "cpu"
    return "cuda"


@contextmanager
def few_threads() -> Iterator[None]:
    """Use one thread, unless OMP_NUM_THREADS asks for more.

    A step is many small operators, and after each one all threads wait for the slowest. So more
    threads gain little on an idle machine, and are several times slower on a busy one. Worker
    processes use the other cores instead.
    """
    before = torch.get_num_threads()
    threads = before if os.environ.get("OMP_NUM_THREADS") else 1
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads, "blas"):
            yield
    finally:
        torch.set_num_threads(before)
