"""How the workers start: forked by this process for `--workers`, or launched by `torchrun`."""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch

# The first optimizer imports this module, whose default arguments keep any process group that
# exists by then alive. That group's threads could then abort the process as it exits.
import torch.distributed.nn.functional
from torch import distributed, nn
from torch.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    start_processes,
)

from dien_batch._errors import DienError
from dien_batch._terminal import without_warnings
from dien_batch.scoring import cpu_cores
from dien_batch.training._workers import ALONE, LostWorkerError, Workers

_Result = TypeVar("_Result")
_INTERFACE, _LOOPBACK = "GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
_GO_ON = "Run the same command again, and it goes on after the last finished epoch."


@dataclass(frozen=True)
class WorkerSettings:
    """What limits the default number of workers, and how long they wait for each other."""

    most: int = 4  # each has a copy of the model, and the exchange grows with their number
    least_samples: int = 256  # of a batch for each; with fewer, a step is mostly fixed costs
    weight_copies: int = 8  # a worker's memory is estimated as this many copies of the weights...
    other_bytes: int = 1 << 30  # ...plus this
    timeout: timedelta = timedelta(hours=2)  # another worker may still be reading the log


SETTINGS = WorkerSettings()


def is_under_torchrun() -> bool:
    return distributed.is_torchelastic_launched()


def is_first_process() -> bool:
    """False only in the further processes that `torchrun` has started."""
    return not is_under_torchrun() or os.environ["RANK"] == "0"


def count_workers(
    asked: int | None, device: str, batch_size: int, model: nn.Module, parallel_fits: int = 1
) -> int:
    """The number of processes to train in, this one included.

    Args:
        asked: the value of `--workers`.
        parallel_fits: see `Task`. That many workers have work even if batches are small.
    """
    can_fork = (
        sys.platform == "linux"
        and device == "cpu"
        and not (distributed.is_initialized() or multiprocessing.current_process().daemon)
        and threading.current_thread() is threading.main_thread()
    )
    if asked and asked > 1 and not can_fork:
        raise DienError(
            "--workers needs a CPU, Linux, and the main thread of a process that is no daemon. "
            f"Drop it, and for cards use `torchrun --nproc-per-node {asked} -m dien_batch train`."
        )
    # With a GPU, PyTorch starts threads at its first backward pass, and then refuses a fork.
    if asked or not can_fork or os.environ.get("OMP_NUM_THREADS") or torch.cuda.is_available():
        return asked or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    each = SETTINGS.weight_copies * sum(x.nbytes for x in model.parameters()) + SETTINGS.other_bytes
    useful = max(batch_size // SETTINGS.least_samples, parallel_fits)
    return max(min(cpu_cores(), SETTINGS.most, useful, memory // 2 // each), 1)


def run_forked(count: int, work: Callable[[Workers], _Result]) -> _Result:
    """Run `work` in `count` processes, and return the result of this one, which is the first.

    The forked processes share everything that has been read so far, and end when this one does.
    """
    if count == 1:
        return work(ALONE)
    with tempfile.TemporaryDirectory(prefix="dien-workers-") as folder:

        def join(rank: int) -> _Result:
            workers, store = Workers(rank, count), f"file://{folder}/store"
            with _process_group(workers, "gloo", store, is_on_loopback=True):
                return work(workers)

        def in_child(number: int) -> None:
            torch.set_num_threads(1)  # a fork does not copy OpenMP's other threads
            with suppress(LostWorkerError):  # the worker that stopped first reports the cause
                join(number + 1)

        others = start_processes(
            in_child, nprocs=count - 1, join=False, daemon=True, start_method="fork"
        )
        try:
            return join(0)
        except LostWorkerError as error:
            raise DienError(
                f"A training worker stopped{_cause(others)}. {_GO_ON} If memory ran out, give "
                "fewer --workers."
            ) from error
        finally:
            for process in others.processes:
                process.kill()
                process.join()


def _cause(others: ProcessContext) -> str:
    """How a forked worker ended, as words for a message."""
    try:
        with without_warnings():
            others.join(timeout=5)
    except ProcessExitedException as error:
        return f" with {error.signal_name or f'the status {error.exit_code}'}"
    except ProcessRaisedException as error:
        return f" with {str(error).strip().splitlines()[-1]}"
    return ""


@contextmanager
def torchrun_workers(device: str) -> Iterator[Workers]:
    """The workers that `torchrun` started, each on its own GPU, or else this process alone."""
    if not is_under_torchrun():
        yield ALONE
        return
    workers = Workers(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    is_local = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
    is_local |= os.environ["MASTER_ADDR"] in ("localhost", "127.0.0.1", "::1")
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    try:
        with _process_group(workers, backend, "env://", is_local):
            yield workers
    except LostWorkerError as error:
        raise DienError(f"Another worker stopped, and its own log may say why. {_GO_ON}") from error


@contextmanager
def _process_group(
    workers: Workers, backend: str, store: str, is_on_loopback: bool
) -> Iterator[None]:
    """Connect the workers, and silence all but the first, which logs and shows progress."""
    # By default Gloo listens on the host's own address, where anybody could connect to it.
    sets_interface = is_on_loopback and _INTERFACE not in os.environ
    if sets_interface:
        os.environ[_INTERFACE] = _LOOPBACK
    hook = sys.excepthook
    try:
        distributed.init_process_group(
            backend, store, SETTINGS.timeout, world_size=workers.count, rank=workers.rank
        )
    finally:
        sys.excepthook = hook  # PyTorch's hook would prefix every later traceback with the rank
        if sets_interface:
            del os.environ[_INTERFACE]
    try:
        if workers.is_first:
            yield
        else:
            with without_warnings(), open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
                yield
    finally:
        distributed.destroy_process_group()
