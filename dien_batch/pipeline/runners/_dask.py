"""Beam's Dask runner: starting or checking a cluster, and running a pipeline on it."""

import logging
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.metadata import version
from pkgutil import resolve_name

import apache_beam as beam
import dask
from apache_beam.options.pipeline_options import StandardOptions
from apache_beam.runners.dask.dask_runner import DaskOptions
from distributed import Client, KilledWorker, LocalCluster
from distributed.comm import CommClosedError

from dien_batch._errors import DienError
from dien_batch._formats import checksum
from dien_batch._storage import Location
from dien_batch._terminal import without_warnings
from dien_batch.pipeline.runners._base import Runner, silenced
from dien_batch.pipeline.runners._remote import package_sources
from dien_batch.scoring import Hardware, cpu_cores, gpu_count

_TIMEOUT_SECONDS = 30
# Their objects are sent as pickles, so every process must have the same versions.
_PACKAGES = "dien-batch", "apache-beam"
# The code is compared too: two commits may share a version, and a process that was started before
# an upgrade reports the new version while it runs the old code.
_CODE = checksum(b"".join(package_sources().values()))[:12]


class DaskRunner(Runner):
    """On the user's cluster, or else on one on this machine that lasts as long as the job."""

    def __init__(self, flags: Sequence[str], hardware: Hardware) -> None:
        super().__init__(flags, hardware)
        # Beam knows this runner only by its full name.
        self.options.view_as(StandardOptions).runner = f"{DaskOptions.__module__}.DaskRunner"
        own = self._dask = self.options.view_as(DaskOptions)
        if own.partition_size is not None or (own.npartitions is not None and own.npartitions < 1):
            raise DienError("Give --dask_npartitions of 1 or more, or let the job choose.")
        if "" in (own.address, own.scheduler_file):
            raise DienError("The Dask scheduler's address or file is empty. Is a variable unset?")
        if own.address and own.scheduler_file:
            raise DienError("Give --dask_client_address or --dask_scheduler_file, not both.")
        self.is_on_this_machine = not (own.address or own.scheduler_file)
        self._threads = cpu_cores() if self.is_on_this_machine else _checked_threads(own)
        # Several buckets for each thread, since Dask deals them out by a hash. A power of two, so
        # that a rerun with a worker more or less plans the same buckets, and can reuse their parts.
        self.workers = max(16, 1 << (4 * self._threads - 1).bit_length())

    def spills(self, is_large: bool) -> bool:
        return True

    def partitions(self, buckets: int) -> int:
        """The join doubles this number. Keep it low, since each adds many tasks to a shuffle."""
        return self._dask.npartitions or min(2 * self._threads, buckets)

    def require_shared(self, places: Sequence[Location]) -> None:
        if self.is_on_this_machine:
            return
        with _connect(self._dask) as client:
            unseen = client.run(_first_unseen, places)
        for worker, place in unseen.items():
            if place:
                raise DienError(
                    f"The Dask worker at {worker} cannot see {place}. Keep the bundle, the tables "
                    "and the output at paths that all workers share, or in an object store for "
                    "which they have credentials."
                )

    def _local_processes(self) -> int:
        """One if GPUs will score, since each process loads the model onto each of them."""
        return 1 if self.hardware.device != "cpu" and gpu_count() else self._threads

    def _run(self, pipeline: beam.Pipeline) -> None:
        options = pipeline.options.view_as(DaskOptions)
        options.npartitions, options.partition_size = None, 1
        with silenced("distributed.client"), ExitStack() as stack:
            if self.is_on_this_machine:
                processes = self._local_processes()
                cluster = _local_cluster(processes, self._threads // processes)
                options.address = stack.enter_context(cluster)
            # Any other setting would have the workers shuffle through their own disks.
            stack.enter_context(dask.config.set({"dataframe.shuffle.method": "tasks"}))
            try:
                with without_warnings():  # of versions, which were checked, and the graph's size
                    result = pipeline.run()
                with closing(result.client):
                    result.wait_until_finish()
                    if any(future.cancelled() for future in result.futures):
                        raise CancelledError  # which Beam takes for success
            except KilledWorker as error:
                raise DienError(
                    "Several Dask workers died on the same step, most likely for lack of memory. "
                    "See their logs, and give them more memory, fewer threads or more --buckets."
                ) from error
            except (CancelledError, CommClosedError) as error:
                raise DienError(
                    "The Dask scheduler dropped the job, or has gone. See its log. "
                    "The same command goes on from the finished parts."
                ) from error


@contextmanager
def _connect(options: DaskOptions) -> Iterator[Client]:
    """A client of the user's cluster, once that has a worker."""
    file, where = options.scheduler_file, options.address or options.scheduler_file
    seconds = options.timeout if isinstance(options.timeout, int) else _TIMEOUT_SECONDS
    if file and not os.path.isfile(file):  # Dask would wait for it without end
        raise DienError(f"{file} does not exist. Start `dask scheduler --scheduler-file` first.")
    try:
        with without_warnings():
            client = Client(
                options.address, scheduler_file=file, timeout=seconds, set_as_default=False
            )
    except (OSError, ValueError, AssertionError) as error:  # the last, for a file of another kind
        raise DienError(
            f"No Dask scheduler answers at {where}: {str(error) or 'it names no address'}. "
            "Check that the scheduler runs, and its address."
        ) from error
    with closing(client):
        try:
            client.wait_for_workers(1, max(seconds, 1))
        except TimeoutError as error:
            raise DienError(
                f"The Dask scheduler at {where} has no worker after {seconds} s. Start one, or "
                "wait longer with --dask_connection_timeout."
            ) from error
        yield client


def _checked_threads(options: DaskOptions) -> int:
    """How many threads the user's cluster has, if it can run the job."""
    with _connect(options) as client:
        threads = client.nthreads()
        # Tasks that are never pickled share Beam's list of results, so rows would multiply.
        if any(worker.startswith("inproc:") for worker in threads):
            raise DienError("Beam cannot use inproc:// workers. Start them as processes.")
        _require_same_versions(client)
    return sum(threads.values())


def _require_same_versions(client: Client) -> None:
    """On every worker, and on the scheduler, which also unpickles the job."""
    # These are functions of the standard library, since dien_batch may be missing there.
    questions: dict[str, Callable[[], str]] = {"Python": sysconfig.get_python_version}
    questions |= {name: partial(version, name) for name in _PACKAGES}
    questions["dien-batch code"] = partial(resolve_name, f"{__name__}:_CODE")
    for name, ask in questions.items():
        answers = client.run(ask, on_error="return")
        answers = {f"worker at {worker}": answer for worker, answer in answers.items()}
        try:
            answers["scheduler"] = client.run_on_scheduler(ask)
        except (ImportError, AttributeError) as error:
            answers["scheduler"] = error
        for who, answer in answers.items():
            if answer != ask():
                has = f"{name} {answer}" if isinstance(answer, str) else f"no {name}"
                raise DienError(
                    f"The Dask {who} has {has}, and this command has {ask()}. "
                    "Install the same version there, and start it again."
                )


def _first_unseen(places: Sequence[Location]) -> str | None:
    for place in places:
        try:
            if not place.exists():
                return str(place)
        except (DienError, OSError) as error:
            return f"{place.origin or place.path} ({error})"
    return None


@contextmanager
def _local_cluster(processes: int, threads: int) -> Iterator[str]:
    """Yields the scheduler's address.

    The workers are `dask worker`: those of a `LocalCluster` would run the user's script again.
    """
    # Even without a dashboard there is a web server, which would take the usual port.
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=0,
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
        **settings,
    ) as cluster:
        # Near a memory limit a worker would pause until Dask frees memory, which it never can here.
        flags = settings | {"nworkers": processes, "nthreads": threads, "memory_limit": 0}
        command = [sys.executable, "-P", "-m", "dask", "worker", cluster.scheduler_address]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with subprocess.Popen(
            # They end with the scheduler, or if it was gone before they reached it.
            [*command, "--no-dashboard", "--death-timeout=120"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the launcher, which then stops them
        ) as workers:
            try:
                while len(cluster.scheduler.workers) < processes:
                    if workers.poll() is not None:
                        raise DienError("Dask's workers did not start. Try `dask worker --help`.")
                    time.sleep(0.05)
                yield cluster.scheduler_address
            finally:
                workers.terminate()
                workers.wait()
