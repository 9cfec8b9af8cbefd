"""`score`, `vectors` and `predict`."""

import os
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

import dien_batch
from dien_batch._errors import DienError, printable
from dien_batch.cli._process import reuse_freed_memory
from dien_batch.cli._shared import Command, network_option, with_flags
from dien_batch.options import VECTOR_FLAGS, Devices, JobOptions, Options, Request, read_flags

if TYPE_CHECKING:
    from dien_batch.scoring import Engine, Hardware


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@click.option(
    "--model",
    required=True,
    metavar="BUNDLE",
    help="Use this bundle, which `dien-batch export` wrote.",
)
@click.option("--output", required=True, metavar="DIR", help="Write the result to this folder.")
@with_flags(Request, Options, Devices, JobOptions)
@click.argument("beam_options", nargs=-1, type=click.UNPROCESSED)
def score(**flags: Any) -> None:
    """Score candidates with the Beam job. Beam's options, such as --runner, are accepted too."""
    _run_job("score", flags)


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@click.option(
    "--model",
    required=True,
    metavar="BUNDLE",
    help="Use this bundle, which `dien-batch export` wrote.",
)
@click.option("--output", required=True, metavar="DIR", help="Write the result to this folder.")
@with_flags(*VECTOR_FLAGS)
@click.argument("beam_options", nargs=-1, type=click.UNPROCESSED)
def vectors(**flags: Any) -> None:
    """Write each item's vector or, with --histories, each user's. Beam's options are accepted too.

    The inner product of a user's and an item's vector is the score that retrieval ranks by.
    """
    _run_job("vectors", flags)


def _run_job(function: str, flags: dict[str, Any]) -> None:
    reuse_freed_memory()  # before the function's module loads Arrow
    try:
        summary = getattr(dien_batch, function)(**flags)
    except KeyboardInterrupt:
        click.echo("\nStopped. A local or Dask job goes on with the same command.", err=True)
        # Python's usual exit would abort, since Beam's threads are still inside ONNX Runtime.
        os._exit(128 + signal.SIGINT)
    if summary is None:
        click.echo(f"The job will write _SUCCESS in {flags['output']} when it is done.")
    elif "device" not in summary:  # no model ran
        rows = summary["counts"]["rows_written"]
        click.echo(printable(f"Wrote {rows:,} rows to {flags['output']}"))
    else:
        _show(summary, flags["output"])


@click.command(cls=Command)
@click.argument("model", metavar="RUN|BUNDLE")
@click.option(
    "--output", required=True, metavar="FILE.parquet", help="Write the result to this file."
)
@network_option
@with_flags(Request, Options, Devices)
def predict(model: str, network: str | None, **flags: Any) -> None:
    """Score candidates in one process, without Beam.

    A run is scored by PyTorch on the CPU, and a bundle as `score` would score it.
    """
    from dien_batch.scoring import Hardware, predict_files

    request = Request.of(flags)
    engine, facts = _load(model, network, Hardware(**dict(read_flags(Devices, flags))))
    _show(predict_files(engine, request, **facts), flags["output"])


def _load(
    path: str, network: str | None, hardware: "Hardware"
) -> tuple["Engine", dict[str, object]]:
    """Also gives what a summary says about the model."""
    from dien_batch._storage import Location
    from dien_batch.scoring import Bundle, open_engine

    folder = Location.parse(path)
    signs_of_a_run = "run.json", "checkpoint.pt"
    if not any((folder / name).is_file() for name in signs_of_a_run):
        bundle = Bundle.load(folder)
        return open_engine(bundle, hardware), bundle.in_a_summary()
    if hardware.requires_gpu:
        raise DienError("A run is scored on the CPU. Export it to use --device cuda.")
    from dien_batch.runs import Run, TorchEngine, find_network

    engine, about = TorchEngine(Run.load(folder, find_network(network))), dien_batch.info(path)
    return engine, {"model_checksum": about["model_checksum"], "model": about}


def _show(summary: Mapping[str, Any], output: str) -> None:
    from dien_batch.scoring import DROPPED

    counts, rates = summary["counts"], summary["rates"]
    lines = [
        ("rows read", counts["rows_read"], ""),
        ("rows written", counts["rows_written"], ""),
        ("users", counts["users"], ""),
        ("cold users", counts["cold_users"], f"{rates['cold_users']:.1%}"),
        ("unknown items", counts["unknown_item_rows"], f"{rates['unknown_items']:.1%} of rows"),
    ]
    only_if_any = [
        *(("rejected", count, reason) for reason, count in summary["rejected_by_reason"].items()),
        *((label, counts.get(f"rows_{name}"), "") for name, label in DROPPED.items()),
        ("short lists", counts["short_lists"], ""),
        ("no counters", counts["rows_without_counters"], "rows from before the latest count"),
        ("no profile", counts["users_without_profile"], "users"),
        ("no stock", counts["users_without_stock"], "users whose store has none"),
        ("unknown events", counts["unknown_item_events"], "items the model does not know"),
        ("later events", counts["later_events"], "not before --as-of"),
        ("skipped events", counts["skipped_events"], "no usable user, item or time"),
        ("reused parts", summary.get("reused_buckets"), "from an earlier attempt"),
    ]
    click.echo(printable(f"Wrote {output}"))
    for name, count, note in lines + [line for line in only_if_any if line[1]]:
        click.echo(printable(f"  {name:<15}{count:>13,}  {note}".rstrip()))
    click.echo(f"  {'device':<15}{summary['device']:>13}")
    click.echo(f"  {'engine':<15}{summary['engine']:>13}")
    click.echo(f"  {'rows/s':<15}{summary['rows_per_second']:>13,}  in {summary['seconds']:.1f} s")
    for warning in summary["warnings"]:
        click.echo(printable(f"Warning: {warning}"), err=True)
