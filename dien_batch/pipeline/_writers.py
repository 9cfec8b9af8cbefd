"""Stopping a job's threads. After Ctrl-C or one thread's error, Beam leaves the others running."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_BY_ATTEMPT: dict[str, "Writers"] = {}


class Writers:
    """The threads of this process that write for one attempt."""

    def __init__(self) -> None:
        self.stopped, self._active, self._change = False, 0, threading.Condition()

    def require_running(self) -> None:
        if self.stopped:
            raise InterruptedError("The job was stopped.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._change:
            self.require_running()
            self._active += 1
        try:
            yield
        finally:
            with self._change:
                self._active -= 1
                self._change.notify_all()

    def stop(self) -> None:
        """Wait for the writes in progress, and allow no more."""
        with self._change:
            self.stopped = True
            self._change.wait_for(lambda: not self._active)


def writers_of(attempt: str) -> Writers:
    """Beam gives each thread a copy of a step, so what they share is looked up by name."""
    return _BY_ATTEMPT.setdefault(attempt, Writers())
