"""`dien-batch score` in a process that sends itself a signal at one of its writes."""

import multiprocessing
import os
import time
from itertools import count

from dien_batch._storage import Location
from dien_batch.cli._main import main
from dien_batch.pipeline import _launch, _plan

# Importing Beam takes longer than the job, so the processes are forks of one that has done so.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["dien_batch.cli._main", "dien_batch.pipeline"])


def start_score(moment, signal, words, errors):
    """`moment` is "before" or "after", and a piece of the file's path."""
    process = PROCESSES.Process(target=_score, args=(*moment.split(), signal, words, errors))
    process.start()
    return process


def score_until(*arguments):
    """The exit status."""
    process = start_score(*arguments)
    process.join()
    return process.exitcode


def _score(when, piece, signal, words, errors):
    calls = count()

    def watched(real):
        def write(place, target):
            if when == "before" and piece in target.path and next(calls) == 0:
                os.kill(os.getpid(), signal)
                time.sleep(0.2)  # a thread that is slow to end its write
            real(place, target)
            if when == "after" and piece in target.path:
                os.kill(os.getpid(), signal)

        return write

    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    _plan._BUCKET_ROWS, _launch._SPILL_BYTES = (200, 200), 0
    Location.move_to, Location.copy_to = watched(Location.move_to), watched(Location.copy_to)
    main(["score", *words])
