"""The default runner: threads of this process."""

from collections.abc import Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, StandardOptions
from threadpoolctl import threadpool_limits

from dien_batch._errors import DienError
from dien_batch.pipeline.runners._base import Runner, silenced
from dien_batch.scoring import Hardware, cpu_cores


class LocalRunner(Runner):
    """Beam's FnApiRunner, since DirectRunner would download Prism. Scoring releases the GIL."""

    is_on_this_machine = is_in_this_process = True

    def __init__(self, flags: Sequence[str], hardware: Hardware) -> None:
        super().__init__(flags, hardware)
        self.options.view_as(StandardOptions).runner = "FnApiRunner"
        direct = self.options.view_as(DirectOptions)
        if direct.direct_running_mode != "in_memory":
            raise DienError(
                f"With --direct_running_mode={direct.direct_running_mode}, Beam listens on all "
                "interfaces without authentication. Drop it: the job uses every core without it."
            )
        given = any(flag.startswith("--direct_num_workers") for flag in flags)
        if not (given and direct.direct_num_workers):
            direct.direct_num_workers = cpu_cores()
        self.workers = direct.direct_num_workers

    def spills(self, is_large: bool) -> bool:
        return is_large

    def _run(self, pipeline: beam.Pipeline) -> None:
        # Each core has a thread of the job's already.
        with silenced("apache_beam"), threadpool_limits(1, "blas"):
            super()._run(pipeline)
