"""`score`, `vectors`, `related` and `predict`: the commands that write a scored table."""

import os
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

import dien_batch
from dien_batch._errors import DienError
from dien_batch.cli._allocator import reuse_freed_memory
from dien_batch.cli._shared import (
    Command,
    model_option,
    network_option,
    output_option,
    show,
    with_flags,
)
from dien_batch.options import (
    VECTOR_FLAGS,
    Devices,
    JobOptions,
    Options,
    RelatedOptions,
    Request,
    read_flags,
)

if TYPE_CHECKING:
    from dien_batch.scoring import Engine, Hardware


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@model_option
@output_option("DIR")
@with_flags(Request, Options, Devices, JobOptions)
@click.argument("beam_options", nargs=-1, type=click.UNPROCESSED)
def score(**flags: Any) -> None:
    """Score candidates with the Beam job. Beam's options, such as --runner, are accepted too."""
    _run_job("score", flags)


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@model_option
@output_option("DIR")
@with_flags(*VECTOR_FLAGS)
@click.argument("beam_options", nargs=-1, type=click.UNPROCESSED)
def vectors(**flags: Any) -> None:
    """Write each item's vector or, with --histories, each user's. Beam's options are accepted too.

    The inner product of a user's and an item's vector is the score that retrieval ranks by.
    """
    _run_job("vectors", flags)


def _run_job(function: str, flags: dict[str, Any]) -> None:
    """Call a public function. It is given by name, since looking it up imports Arrow."""
    reuse_freed_memory()
    try:
        summary = getattr(dien_batch, function)(**flags)
    except KeyboardInterrupt:
        show("\nStopped. Run the same command again to resume a local or Dask job.", err=True)
        # Python's usual exit would abort, since Beam's threads are still inside ONNX Runtime.
        os._exit(128 + signal.SIGINT)
    if summary is None:  # the job was submitted, and is not waited for
        show(f"The job will write _SUCCESS in {flags['output']} when it is done.")
    elif "device" not in summary:  # items' vectors need no engine
        show(f"Wrote {summary['counts']['rows_written']:,} rows to {flags['output']}")
    else:
        _show_summary(summary, flags["output"])


@click.command(cls=Command)
@model_option
@output_option("DIR")
@with_flags(RelatedOptions)
def related(**flags: Any) -> None:
    """List each item's substitutes or complements, for its product page."""
    summary = dien_batch.related(**flags)
    show(f"Wrote {flags['output']}")
    _show_count("items", summary["items"])
    _show_count("rows written", summary["counts"]["rows_written"])
    _show_count("short lists", summary["counts"]["short_lists"])


@click.command(cls=Command)
@click.argument("model", metavar="RUN|BUNDLE")
@output_option("FILE.parquet")
@network_option
@with_flags(Request, Options, Devices)
def predict(model: str, network: str | None, **flags: Any) -> None:
    """Score candidates in one process, without Beam.

    A run is scored by PyTorch on the CPU, and a bundle as `score` would score it.
    """
    from dien_batch.scoring import Hardware, predict_files

    request = Request.of(flags)
    engine, about_model = _load(model, network, Hardware(**dict(read_flags(Devices, flags))))
    _show_summary(predict_files(engine, request, **about_model), flags["output"])


def _load(
    path: str, network: str | None, hardware: "Hardware"
) -> tuple["Engine", dict[str, object]]:
    """The engine for a run or a bundle, and the summary's fields that describe that model."""
    from dien_batch._storage import Location
    from dien_batch.scoring import Bundle, open_engine

    folder = Location.parse(path)
    is_run = any((folder / name).is_file() for name in ("run.json", "checkpoint.pt"))
    if not is_run:
        bundle = Bundle.load(folder)
        return open_engine(bundle, hardware), bundle.in_a_summary()
    if hardware.requires_gpu:
        raise DienError("A run is scored on the CPU. Export it to use --device cuda.")
    from dien_batch.runs import Run, TorchEngine, find_network

    engine, about = TorchEngine(Run.load(folder, find_network(network))), dien_batch.info(path)
    return engine, {"model_checksum": about["model_checksum"], "model": about}


def _show_summary(summary: Mapping[str, Any], output: str) -> None:
    from dien_batch.scoring import DROPPED

    counts, rates = summary["counts"], summary["rates"]
    always = [
        ("rows read", counts["rows_read"], ""),
        ("rows written", counts["rows_written"], ""),
        ("users", counts["users"], ""),
        ("cold users", counts["cold_users"], f"{rates['cold_users']:.1%}"),
        ("unknown items", counts["unknown_item_rows"], f"{rates['unknown_items']:.1%} of rows"),
    ]
    unless_zero = [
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
    show(f"Wrote {output}")
    for name, count, note in always + [line for line in unless_zero if line[1]]:
        _show_count(name, count, note)
    for name in ("device", "engine"):
        show(f"  {name:<15}{summary[name]:>13}")
    _show_count("rows/s", summary["rows_per_second"], f"in {summary['seconds']:.1f} s")
    for warning in summary["warnings"]:
        show(f"Warning: {warning}", err=True)


def _show_count(name: str, count: int, note: str = "") -> None:
    show(f"  {name:<15}{count:>13,}  {note}".rstrip())
