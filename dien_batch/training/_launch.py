"""How the workers start: forked by this process for `--workers`, or launched by `torchrun`."""

import logging
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from datetime import timedelta
from typing import TypeVar

import torch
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
_MOST_BY_DEFAULT = 4  # each has a copy of the model, and the exchange grows with their number
_LEAST_SHARE = 256  # of a batch: with fewer samples, a step is mostly fixed costs
# A worker's memory is estimated as so many copies of the weights, plus a fixed amount.
_COPIES_OF_WEIGHTS, _OTHER_BYTES = 8, 1 << 30
_LONGEST_WAIT = timedelta(hours=2)  # for another worker, which may still be reading the log
_INTERFACE, _LOOPBACK = "GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
_GO_ON = "Run the same command again, and it goes on after the last finished epoch."


def is_under_torchrun() -> bool:
    return distributed.is_torchelastic_launched()


def count_workers(asked: int | None, device: str, batch_size: int, model: nn.Module) -> int:
    """How many this process is to fork, itself included."""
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
    # With a card, PyTorch starts threads at its first backward pass, and then refuses a fork.
    if asked or not can_fork or os.environ.get("OMP_NUM_THREADS") or torch.cuda.is_available():
        return asked or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    each = _COPIES_OF_WEIGHTS * sum(x.nbytes for x in model.parameters()) + _OTHER_BYTES
    return max(
        min(cpu_cores(), _MOST_BY_DEFAULT, batch_size // _LEAST_SHARE, memory // 2 // each), 1
    )


def run_forked(count: int, work: Callable[[Workers], _Result]) -> _Result:
    """Do `work` in so many processes, and return the result of this one, which is the first.

    They share the memory and the shards of what has been read. The others end with this one.
    """
    if count == 1:
        return work(ALONE)
    with tempfile.TemporaryDirectory(prefix="dien-workers-") as folder:

        def join(rank: int) -> _Result:
            workers, store = Workers(rank, count), f"file://{folder}/store"
            with _process_group(workers, "gloo", store, is_on_loopback=True):
                return work(workers)

        def help_first(number: int) -> None:
            torch.set_num_threads(1)  # OpenMP's other threads did not come along
            with suppress(LostWorkerError):  # the one that stopped first tells why
                join(number + 1)

        others = start_processes(
            help_first, nprocs=count - 1, join=False, daemon=True, start_method="fork"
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
    """Those that `torchrun` has started, each with its own card; or else this process alone."""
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
    """Gloo would listen on the host's own address, where anybody could connect to it."""
    sets_interface = is_on_loopback and _INTERFACE not in os.environ
    if sets_interface:
        os.environ[_INTERFACE] = _LOOPBACK
    hook = sys.excepthook
    try:
        distributed.init_process_group(
            backend, store, _LONGEST_WAIT, world_size=workers.count, rank=workers.rank
        )
    finally:
        sys.excepthook = hook  # PyTorch's puts the rank before every later traceback's lines
        if sets_interface:
            del os.environ[_INTERFACE]
    try:
        if workers.is_first:
            yield
        else:
            with _silence():
                yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def _silence() -> Iterator[None]:
    """The first worker logs and shows progress for all."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
            yield
    finally:
        logging.disable(before)
