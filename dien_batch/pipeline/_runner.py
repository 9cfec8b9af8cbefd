"""Choosing Beam's runner, and running a pipeline so that a user's error stays one message."""

import argparse
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DirectOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)

from dien_batch._errors import DienError, did_you_mean

_LOCAL_RUNNERS = {"direct", "switchingdirect", "fnapi"}
# Beam appends the step's name; from another process, only a traceback's text comes back.
_WORKER_ERROR = re.compile(r"(?:DienError|OSError): (.*?)(?: \[while running .*)?$", re.MULTILINE)


@dataclass(frozen=True)
class Runner:
    options: PipelineOptions
    is_local: bool
    workers: int

    @classmethod
    def from_flags(cls, flags: Sequence[str], own_flags: Sequence[str] = ()) -> "Runner":
        _refuse_unknown(flags, own_flags)
        options = PipelineOptions(list(flags))
        standard, direct = options.view_as(StandardOptions), options.view_as(DirectOptions)
        if (standard.runner or "direct").lower().removesuffix("runner") not in _LOCAL_RUNNERS:
            return cls(options, False, 4 * (options.view_as(WorkerOptions).num_workers or 4))

        # DirectRunner would download Prism. FnApiRunner needs no network, and in its default
        # mode opens no port; its workers are threads, and ONNX Runtime releases the GIL.
        standard.runner = "FnApiRunner"
        if (
            not any(flag.startswith("--direct_num_workers") for flag in flags)
            or not direct.direct_num_workers
        ):
            direct.direct_num_workers = _cores()
        return cls(options, True, direct.direct_num_workers)

    def pipeline(self) -> beam.Pipeline:
        try:
            return beam.Pipeline(options=self.options)
        except (ImportError, ValueError) as error:
            raise DienError(f"Beam refused its options: {error}") from error

    def run(self, pipeline: beam.Pipeline) -> None:
        logger = logging.getLogger("apache_beam")
        level = logger.level
        if self.is_local:
            # It would log each error that it also raises, and wrongly warn against its threads.
            logger.setLevel(logging.CRITICAL)
        try:
            pipeline.run().wait_until_finish()
        except Exception as error:
            kind = "OSError" if isinstance(error, OSError) else type(error).__name__
            if message := _WORKER_ERROR.search(f"{kind}: {error}"):
                raise DienError(message[1]) from error
            raise
        finally:
            logger.setLevel(level)


def _refuse_unknown(flags: Sequence[str], own_flags: Sequence[str]) -> None:
    """Beam only warns about a flag it does not know, so a typo would change the result."""
    parser = argparse.ArgumentParser(
        allow_abbrev=False, add_help=False, exit_on_error=False, conflict_handler="resolve"
    )
    for options in PipelineOptions.__subclasses__():
        options._add_argparse_args(parser)
    try:
        _, unknown = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise DienError(f"Beam refused its options: {error}") from error
    if unknown and not unknown[0].startswith("-"):
        raise DienError(
            f"Unexpected argument {unknown[0]!r}. If it came from a glob, quote the glob."
        )
    if unknown:
        name = unknown[0].partition("=")[0]
        hint = did_you_mean(name, [*own_flags, *parser._option_string_actions])
        raise DienError(f"Neither dien-batch nor Beam has an option {name}.{hint}")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
