"""The whole publishing job as one function."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from dien_batch._config import Settings
from dien_batch._errors import DienError
from dien_batch._storage import PathLike
from dien_batch.options import (
    Devices,
    JobOptions,
    Options,
    Request,
    flags_of,
    read_flags,
    with_keywords,
)
from dien_batch.pipeline._job import run_job
from dien_batch.pipeline.runners import Runner
from dien_batch.scoring import Hardware

_GROUPS = Request, Options, Devices, JobOptions


@with_keywords(*_GROUPS)
def score(
    model: PathLike, output: PathLike, *, beam_options: Sequence[str] = (), **flags: Any
) -> dict[str, Any] | None:
    """Score and publish a table with the Beam job. Each argument is the flag of `dien-batch score`
    that has its name, and `beam_options` are Beam's own, such as ["--runner=DataflowRunner"].

    Returns:
        The job's `_summary.json`; None if Beam was told not to wait for the job.
    """
    started = time.time()
    request, job = Request.of({**flags, "output": output}), read_flags(JobOptions, flags)
    return run_job(model, request, choose_runner(beam_options, _GROUPS, flags), job, started)


def choose_runner(
    beam_options: Sequence[str], groups: Sequence[type[Settings]], flags: Mapping[str, Any]
) -> Runner:
    """`flags` are the values of a command's own, which `groups` declare."""
    if isinstance(beam_options, str | Mapping):
        raise DienError('beam_options must be a list of flags, such as ["--runner=DirectRunner"].')
    hardware = Hardware(**dict(read_flags(Devices, flags)))
    own_flags = ["--model", "--output", *(x.spellings[0] for x in flags_of(*groups).values())]
    return Runner.from_flags(beam_options, own_flags, hardware, flags["gpu"])
