"""The functions behind the commands that publish a table: `score`, `vectors` and `related`."""

import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.manifests import SourceTable
from dien_batch.options import (
    VECTOR_FLAGS,
    Devices,
    JobOptions,
    Options,
    RelatedOptions,
    Request,
    VectorOptions,
    flags_of,
    read_flags,
    with_keywords,
)
from dien_batch.pipeline._launch import run_job
from dien_batch.pipeline.runners import choose_runner
from dien_batch.pipeline.sinks import Sink, choose_sink
from dien_batch.scoring import (
    Available,
    Bundle,
    Counts,
    RelatedLists,
    Summary,
    check_counts,
    cpu_cores,
    item_vectors,
    make_summary,
    open_available,
)
from dien_batch.tables import open_table

_SCORE_FLAGS = Request, Options, Devices, JobOptions
_ITEM_VECTOR_FLAGS = [
    "overwrite",
    "output_format",
    "bigquery_table",
    "columns",
    "max_shrinkage",
    "device",
]


@with_keywords(*_SCORE_FLAGS)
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
    return run_job(model, request, choose_runner(beam_options, _SCORE_FLAGS, flags), job, started)


@with_keywords(*VECTOR_FLAGS)
def vectors(
    model: PathLike, output: PathLike, *, beam_options: Sequence[str] = (), **flags: Any
) -> dict[str, Any] | None:
    """Publish the items' vectors or, with `histories`, the users' from the Beam job. Each argument
    is the flag of `dien-batch vectors` that has its name.

    Returns:
        The output's `_summary.json`; None if Beam was told not to wait for the job.
    """
    started, options = time.time(), read_flags(VectorOptions, flags)
    job = read_flags(JobOptions, flags)
    if flags["histories"] is not None:
        request = read_flags(Request, {**flags, "output": output, "options": options})
        runner = choose_runner(beam_options, VECTOR_FLAGS, flags)
        return run_job(model, request, runner, job, started)

    unused = [
        flag.spellings[0]
        for name, flag in flags_of(*VECTOR_FLAGS).items()
        if name not in _ITEM_VECTOR_FLAGS and flags[name] not in (None, flag.default)
    ]
    if unused := [*unused, *beam_options]:
        raise DienError(f"{unused[0]} is for the users' vectors. Give --histories, or drop it.")
    bundle = Bundle.load(Location.parse(model))
    columns = bundle.encoders.spec.columns.updated(options.columns, "--column")
    tables = item_vectors(bundle.encoders, bundle.retriever, columns)
    return _publish_without_beam(
        choose_sink(Location.parse(output), flags["overwrite"], job, None),
        ((table, Counts(len(table), len(table), rules=["vectors=items"])) for table in tables),
        options,
        columns=columns.model_dump(),
        tables={},
        **bundle.in_a_summary(),
    )


@with_keywords(RelatedOptions)
def related(model: PathLike, output: PathLike, **flags: Any) -> dict[str, Any]:
    """Publish each item's related items. Each argument is the flag of `dien-batch related` that
    has its name.

    Returns:
        The output's `_summary.json`.
    """
    own, options = read_flags(RelatedOptions, flags), read_flags(Options, flags)
    bundle, available, tables = Bundle.load(Location.parse(model)), None, {}
    columns = bundle.encoders.spec.columns.updated(options.columns, "--column")
    sink = choose_sink(Location.parse(output), own.overwrite, read_flags(JobOptions, flags), None)
    if own.available is not None:
        table = open_available(open_table(own.available, "available"), columns, options)
        sink.require_apart([table])
        available = Available.read(table.read(), columns, options)
        tables["available"] = SourceTable.of(table).model_dump()
    lists = RelatedLists(bundle, own.kind, options, columns, available)
    rules = [f"{name}={getattr(own, name)}" for name in ("kind", "top_k", "max_per")]
    done = 0

    def parts() -> Iterator[tuple[pa.Table, Counts]]:
        nonlocal done
        with ThreadPoolExecutor(cpu_cores()) as pool:
            for table, counts in pool.map(lists.make, lists.blocks):
                done += 1
                yield table, replace(counts, rules=rules)

    with show_progress("Listing", lambda: done / len(lists.blocks)):
        return _publish_without_beam(
            sink,
            parts(),
            options,
            items=sum(map(len, lists.blocks)),
            columns=columns.model_dump(),
            tables=tables,
            **bundle.in_a_summary(),
        )


def _publish_without_beam(
    sink: Sink, parts: Iterator[tuple[pa.Table, Counts]], limits: Options, **in_summary: object
) -> Summary:
    """Publish a table of items, which needs no join by user. `parts` has at least one element."""
    started, counts = time.time(), list[Counts]()
    staging = sink.staging(secrets.token_hex())  # there are no finished parts to reuse
    with sink.claimed(staging):
        first = next(parts)
        schema = sink.fit(first[0].schema)

        def tables() -> Iterator[pa.Table]:
            for table, own in chain([first], parts):
                counts.append(own)
                yield sink.cast(table, schema)

        staging.stage(0, (("scored", table) for table in tables()))
        total = sum(counts, Counts())
        check_counts(total, limits, limits, {}, sink.replaced(total))
        in_summary |= {"token": staging.token, "attempt": staging.attempt}
        sink.publish(staging, [(0, "scored")], make_summary(total, started, {}, **in_summary))
        sink.finish(staging)
    return sink.summary()
