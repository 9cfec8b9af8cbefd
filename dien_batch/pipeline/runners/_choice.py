"""Checking Beam's flags, and choosing the runner that they name."""

import argparse
import difflib
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions

from dien_batch._config import Settings
from dien_batch._errors import DienError, did_you_mean
from dien_batch.options import Devices, flags_of, read_flags
from dien_batch.pipeline.runners._base import Runner
from dien_batch.pipeline.runners._dataflow import DataflowRunner
from dien_batch.pipeline.runners._local import LocalRunner
from dien_batch.pipeline.runners._remote import RemoteRunner
from dien_batch.scoring import Hardware

_LOCAL = "direct", "switchingdirect", "fnapi"
_TYPO_SIMILARITY = 0.85


def choose_runner(
    flags: Sequence[str], groups: Sequence[type[Settings]], own: Mapping[str, Any]
) -> Runner:
    """The runner that Beam's `flags` name.

    Args:
        groups: declare the command's own flags, which are suggested for a typo.
        own: the values of those flags.
    """
    if isinstance(flags, str | Mapping):
        raise DienError('beam_options must be a list of flags, such as ["--runner=DirectRunner"].')
    hardware, gpu = Hardware(**dict(read_flags(Devices, own))), own["gpu"]
    own_flags = ["--model", "--output", *(x.spellings[0] for x in flags_of(*groups).values())]
    name = _runner_name(flags)
    kind: type[Runner] = LocalRunner if name in _LOCAL else RemoteRunner
    if name == "dask":
        if not (find_spec("dask") and find_spec("distributed")):
            raise DienError('DaskRunner needs Dask. Run: pip install "dien-batch[dask]"')
        # Beam knows the --dask_ flags only after this import.
        from dien_batch.pipeline.runners._dask import DaskRunner

        kind = DaskRunner
    elif any(flag.startswith("--dask_") for flag in flags):
        raise DienError("The --dask_ options need --runner=DaskRunner.")
    if aws := [flag.partition("=")[0] for flag in flags if flag.startswith(("--s3_", "--aws_"))]:
        raise DienError(
            f"The job does not use {', '.join(aws)}. Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, "
            "AWS_DEFAULT_REGION or AWS_ENDPOINT_URL instead, on every machine."
        )
    _refuse_unknown(flags, own_flags, has_job_server=kind is RemoteRunner and name != "dataflow")
    if name == "dataflow":
        return DataflowRunner(flags, hardware, gpu)
    if gpu is not None:
        raise DienError(
            "--gpu asks Dataflow for GPU workers, so it needs --runner=DataflowRunner. "
            "For this machine's GPU, use --device cuda."
        )
    return kind(flags, hardware)


def _runner_name(flags: Sequence[str]) -> str:
    """Read before the other flags, since a runner may bring its own."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--runner", nargs="?")
    runner = parser.parse_known_args(flags)[0].runner or "direct"
    return runner.rpartition(".")[2].lower().removesuffix("runner")


def _refuse_unknown(flags: Sequence[str], own_flags: Sequence[str], has_job_server: bool) -> None:
    """Beam only warns about a flag it does not know, so a typo would change the result."""
    # Beam shows its parser only to this hook, which is meant for adding arguments to it.
    parsers: list[argparse.ArgumentParser] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    parser = parsers[0]
    parser.exit_on_error = False
    try:
        _, unknown = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise DienError(f"Beam refused its options: {error}") from error
    if has_job_server:
        unknown = _without_server_flags(unknown, own_flags)
    if unknown and not unknown[0].startswith("-"):
        raise DienError(
            f"Unexpected argument {unknown[0]!r}. If it came from a glob, quote the glob."
        )
    if unknown:
        name = unknown[0].partition("=")[0]
        # A flag of Dask's is not named as its option is, so take the names from the usage line.
        hint = did_you_mean(name, [*own_flags, *re.findall(r"--[\w-]+", parser.format_usage())])
        raise DienError(f"Neither dien-batch nor Beam has an option {name}.{hint}")


def _without_server_flags(words: list[str], own_flags: Sequence[str]) -> list[str]:
    """A job server, such as Flink's, has flags that Beam learns of only when it submits the job.

    So a flag passes as the server's if it has no hyphen inside and is no near miss of one of ours.
    """
    others, takes_value = [], False
    for word in words:
        name, has_value, _ = word.partition("=")
        is_theirs = bool(re.fullmatch(r"--\w+", name)) and not difflib.get_close_matches(
            name.replace("_", "-"), own_flags, cutoff=_TYPO_SIMILARITY
        )
        if not (is_theirs or (takes_value and not word.startswith("--"))):
            others.append(word)
        takes_value = is_theirs and not has_value
    return others
