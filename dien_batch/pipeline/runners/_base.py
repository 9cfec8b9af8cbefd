"""What the launcher asks of a runner. A user's error in a worker is raised as one message."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
)

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.scoring import Hardware

# Beam hands back a step's error only as the text of a traceback, with the step's name appended.
_WORKER_ERROR = re.compile(r"(?:DienError|OSError): (.*?)(?: \[while running .*)?$", re.MULTILINE)
_SHOWN_CHARACTERS = 1000  # from the end of a service's message, where the cause is


class Runner:
    """Where a job runs, and on what."""

    workers: int
    """How many buckets it takes to keep all workers busy."""
    is_on_this_machine = False
    is_in_this_process = False
    waits = True
    """Whether the launcher stays until the job ends."""

    def __init__(self, flags: Sequence[str], hardware: Hardware) -> None:
        self.options, self.hardware = PipelineOptions(list(flags)), hardware
        self.project: str | None = self.options.view_as(GoogleCloudOptions).project
        if self.options.view_as(StandardOptions).streaming:
            raise DienError("This is a batch job. Drop --streaming.")
        # Workers need nothing from the launcher's script, and may lack what it imports.
        setup = self.options.view_as(SetupOptions)
        setup.save_main_session = bool(setup.save_main_session)

    def require_reachable(self, place: Location) -> None:
        """Refuse a path or URI of a kind that the workers cannot reach."""

    def require_shared(self, places: Sequence[Location]) -> None:
        """If workers are already running, check that they see these places."""

    def prepare_workers(self, libraries: Mapping[str, str], bundle_bytes: int) -> None:
        """If the job sets up its workers, give them these libraries and memory for the bundle."""

    def partitions(self, buckets: int) -> int:
        """How many elements to start from. Most runners divide the work themselves."""
        return 1

    def spills(self, is_large: bool) -> bool:
        """Whether the shuffle must spill to files, because the runner would hold it in memory."""
        return False

    @contextmanager
    def pipeline(self) -> Iterator[beam.Pipeline]:
        try:
            pipeline = beam.Pipeline(options=self.options)
        except (ImportError, ValueError) as error:
            hint = " Is the `gcp` extra installed?" if isinstance(error, ImportError) else ""
            raise DienError(f"Beam refused its options: {error}{hint}") from error
        yield pipeline

    def run(self, pipeline: beam.Pipeline) -> None:
        try:
            self._run(pipeline)
        except Exception as error:
            kind = "OSError" if isinstance(error, OSError) else type(error).__name__
            if message := _WORKER_ERROR.search(f"{kind}: {error}"):
                raise DienError(message[1]) from error
            raise

    def _run(self, pipeline: beam.Pipeline) -> None:
        result = pipeline.run()
        if self.waits:
            result.wait_until_finish()


def failed_job(error: Exception) -> DienError:
    """The error for a job that its service has ended, for example for lack of quota."""
    if message := _WORKER_ERROR.search(str(error)):
        return DienError(message[1])
    cause = " ".join(str(error).replace(", Error:", ".").split())[-_SHOWN_CHARACTERS:].rstrip(".")
    return DienError(
        f"The job failed: {cause}. See the runner's log. The same command goes on from the "
        "finished parts."
    )


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """For a library that logs each error that it also raises."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
