"""Scoring files in one process and in memory, without Beam."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._storage import Location
from dien_batch._terminal import show_progress
from dien_batch.options import Request
from dien_batch.output import OutputFile
from dien_batch.scoring._job_tables import JobTables
from dien_batch.scoring._scorer import Scores
from dien_batch.scoring.accounting._measures import check_counts
from dien_batch.scoring.accounting._summary import Summary, make_summary
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import SUMMARY_KEY, ParquetTable, empty_table, rechunk

_PART_ROWS, _PART_BYTES = 1_000_000, 256 << 20
_OF_THIS_RUN = "seconds", "rows_per_second"


def predict_files(engine: Engine, request: Request, **of_model: object) -> Summary:
    """Write scored rows to the output file, and any others to `NAME.rejected.parquet`.

    `of_model` goes into the summary, which the file's footer holds.
    """
    started, options = time.time(), request.options
    scored = Location.parse(request.output)
    rejected = scored.parent / f"{scored.name.removesuffix('.parquet')}.rejected.parquet"
    inputs = JobTables.open(engine.encoders, request)
    for file in (scored, rejected):
        OutputFile(file, request.overwrite).check(inputs.tables)
    available = inputs.read_available(options)
    inputs.dry_run(engine.encoders, engine.retriever, options, available)

    profiles, exclude, named = (
        x and x.read() for x in (inputs.users, inputs.exclude, inputs.for_users)
    )
    events = inputs.histories.read()
    cohort = Cohort(engine.encoders, options, events, profiles, available, exclude, named)
    given = _in_parts(inputs.candidates) if inputs.candidates else None
    counts, in_training = cohort.counts, engine.encoders.seen.unknown_rates
    counts.add_later(inputs.histories.later_rows)

    def share_done() -> float:
        if inputs.candidates:  # the latest part that was read is still being scored
            return max(counts.rows_read - _PART_ROWS, 0) / max(inputs.candidates.rows, 1)
        return counts.users / cohort.users.size

    with show_progress("Scoring", share_done):
        result = Scores.collect(engine, cohort, given)
    check_counts(counts, options, options, in_training, _replaced(scored, result.scored.schema))
    summary = make_summary(
        counts,
        started,
        in_training,
        device=engine.device,
        engine=engine.name,
        options=options.model_dump(exclude={"columns"}),
        snapshots=inputs.snapshots,
        tables=inputs.describe(),
        **of_model,
    )
    stored = {key: value for key, value in summary.items() if key not in _OF_THIS_RUN}
    if len(result.rejected):
        _write(result.rejected, rejected, {})
    else:
        rejected.delete()
    # Last, so that whoever waits for this file finds the other one too.
    _write(result.scored, scored, {SUMMARY_KEY: json.dumps(stored)})
    return summary


def _replaced(file: Location, schema: pa.Schema) -> Summary | None:
    """The summary in the footer of the file that is being replaced, for the checks to compare with.

    If that file has other columns, its scores are not comparable, and only its rows are counted.
    """
    with suppress(OSError, ValueError), file.filesystem.open_input_file(file.path) as stream:
        earlier = pq.ParquetFile(stream)
        stored = (earlier.metadata.metadata or {}).get(SUMMARY_KEY)
        if stored and earlier.schema_arrow.names == schema.names:
            return json.loads(stored)
        return {"counts": {"rows_written": earlier.metadata.num_rows}}
    return None


def _in_parts(table: ParquetTable) -> Iterator[pa.Table]:
    return rechunk(chain([empty_table(table.schema)], table.batches()), _PART_ROWS, _PART_BYTES)


def _write(table: pa.Table, file: Location, footer: dict[bytes, str]) -> None:
    with (
        OutputFile(file, overwrite=True).create() as stream,
        pq.ParquetWriter(stream, table.schema, compression="zstd") as out,
    ):
        out.write_table(table)
        out.add_key_value_metadata(footer)
