"""Runners that start workers of their own, which get this package as a wheel."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    SetupOptions,
    StandardOptions,
    WorkerOptions,
)

from dien_batch.pipeline.runners._base import Runner
from dien_batch.pipeline.runners._worker_package import build_worker_wheel
from dien_batch.scoring import Hardware


class RemoteRunner(Runner):
    """Flink, Spark, Prism or any other of Beam's."""

    def __init__(self, flags: Sequence[str], hardware: Hardware) -> None:
        super().__init__(flags, hardware)
        workers = self.options.view_as(WorkerOptions)
        self.workers = 8 * (workers.max_num_workers or workers.num_workers or 2)
        template = self.options.view_as(GoogleCloudOptions).template_location
        self.waits = not (template or self.options.view_as(StandardOptions).no_wait_until_finish)

    @contextmanager
    def pipeline(self) -> Iterator[beam.Pipeline]:
        with tempfile.TemporaryDirectory(prefix="dien-batch-") as folder:
            stock_image = not self.options.view_as(WorkerOptions).sdk_container_image
            wheel = build_worker_wheel(Path(folder), with_requirements=stock_image)
            setup = self.options.view_as(SetupOptions)
            setup.extra_packages = [str(wheel), *(setup.extra_packages or [])]
            with super().pipeline() as pipeline:
                yield pipeline
