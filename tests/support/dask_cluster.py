"""A Dask scheduler and workers as processes on 127.0.0.1, and a watch on what the workers do."""

import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from importlib import import_module

import pytest
from distributed import Client, Reschedule, Status, get_worker
from killer import PROCESSES

from dien_batch.pipeline import _buckets, _job, _shuffle
from dien_batch.tables import Split

PATIENCE = 120  # only a failing test waits this long
PROCESSES.set_forkserver_preload(["dien_batch.pipeline.runners._dask", "pytest"])
patch = pytest.MonkeyPatch()


class Cluster:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "scheduler.json"
        self.scheduler, self.workers = self.start("scheduler", "--port=0"), []

    def start(self, role, *words):
        words = [*words, "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        arguments = role, [*words, f"--scheduler-file={self.file}"], self.folder, dict(os.environ)
        process = PROCESSES.Process(target=serve, args=arguments)
        process.start()
        return process

    def fill(self):
        """Have two live workers."""
        self.workers = [worker for worker in self.workers if worker.is_alive()]
        while len(self.workers) < 2:
            self.workers.append(self.start("worker", "--no-nanny", "--nthreads=2"))


@contextmanager
def running_cluster(folder):
    cluster = Cluster(folder)
    try:
        cluster.fill()
        wait_for(cluster.file.exists)
        with Client(scheduler_file=cluster.file, set_as_default=False) as cluster.client:
            yield cluster
    finally:
        for process in (*cluster.workers, cluster.scheduler):
            process.kill()
            process.join()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def noted(log):
    """For each kind of note, the process and the value of each."""
    notes = defaultdict(list)
    for line in log.read_text().splitlines() if log.exists() else []:
        kind, process, value = line.split(" ", 2)
        notes[kind].append((int(process), value))
    return notes


# The rest runs in the cluster's processes.


def serve(role, words, folder, environment):
    os.environ.update(environment, TMPDIR=str(folder))
    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    import_module(f"distributed.cli.dask_{role}").main(words)


def undo():
    patch.undo()


def watch(log):
    """Note each read, each model that is loaded, each bucket, and any bytes that are shuffled."""
    undo()

    def note(kind, value=""):
        with log.open("a") as file:
            file.write(f"{kind} {os.getpid()} {value}\n")

    def note_bucket(engine, options, schemas, pieces, available):
        note("bucket", sum(len(p.payload) for p in pieces if isinstance(p.payload, bytes)))

    before(Split, "read", lambda split, _: note("read", split.file.name))
    before(_buckets, "open_engine", lambda *_: note("model"))
    before(_job, "score_bucket", note_bucket)


def before(owner, name, action):
    real = getattr(owner, name)

    def both(*arguments):
        action(*arguments)
        return real(*arguments)

    patch.setattr(owner, name, both)


def leave_a_bucket_to_the_other(log):
    """Or else Dask might give all of so small a job to one worker."""

    def hand_back(*_):
        if {process for process, _ in noted(log)["bucket"]} == {os.getpid()}:
            # A paused worker gets no task. Its memory monitor soon lets it go on.
            worker = get_worker()
            worker.loop.add_callback(setattr, worker, "status", Status.paused)
            raise Reschedule

    before(_job, "score_bucket", hand_back)


def is_first(mark):
    try:
        mark.mkdir()
    except FileExistsError:
        return False
    return True


def die_once_after(step, mark):
    """Of all workers, the first to finish this step of the output is killed."""
    real = getattr(_job.Staging, step)

    def fatal(*arguments):
        result = real(*arguments)
        if is_first(mark):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    patch.setattr(_job.Staging, step, fatal)


def stall_after_one_bucket(mark, release):
    def stall(*_):
        if not is_first(mark):
            wait_for(release.exists)
            raise RuntimeError("nobody waits for this bucket any more")

    before(_job.Staging, "confirm", stall)


def limit_events(limit):
    patch.setattr(_shuffle, "MAX_BUCKET_EVENTS", limit)


def hide_package(folder):
    """Leave only what is in this folder for `importlib.metadata` to find."""
    patch.setattr(sys, "path", [str(folder)])


def change_code():
    patch.setattr("dien_batch.pipeline.runners._dask._CODE", "other")


def is_idle(dask_worker):
    return not dask_worker.state.tasks
