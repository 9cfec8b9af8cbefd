"""Scoring files in one process and in memory, without Beam."""

import time
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch._terminal import show_progress
from dien_batch.options import Request
from dien_batch.scoring._job_tables import JobTables
from dien_batch.scoring._scorer import Scores
from dien_batch.scoring.accounting._checks import check_counts
from dien_batch.scoring.accounting._summary import Summary, make_summary
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import ParquetTable, rechunk

_PART_ROWS, _PART_BYTES = 1_000_000, 256 << 20


def predict_files(engine: Engine, request: Request) -> Summary:
    """Write scored rows to the output file, and any others to `NAME.rejected.parquet`."""
    started, options = time.time(), request.options
    scored = Location.parse(request.output)
    rejected = scored.parent / f"{scored.name.removesuffix('.parquet')}.rejected.parquet"
    inputs = JobTables.open(engine.encoders, request)
    for file in (scored, rejected):
        if any(table.holds(file) for table in inputs.tables):
            raise DienError(
                f"{file} is, or would become, one of the inputs. Choose another --output."
            )
        if file.exists() and not file.is_file():
            raise DienError(f"{file} is a folder. Give a file name as --output.")
        if file.exists() and not request.overwrite:
            raise DienError(f"{file} already exists. Add --overwrite to replace it.")
    available = inputs.read_available(options)
    inputs.dry_run(engine.encoders, engine.retriever, options, available)

    profiles = inputs.users and inputs.users.read()
    cohort = Cohort(engine.encoders, options, inputs.histories.read(), profiles, available)
    given = _in_parts(inputs.candidates) if inputs.candidates else None
    given_rows = inputs.candidates.rows if inputs.candidates else None
    with show_progress("Scoring", lambda: cohort.share_done(given_rows)):
        result = Scores.collect(engine, cohort, given)
    check_counts(cohort.counts, options, request.limits, engine.encoders.unknown_rates, None)
    _write(result.scored, scored)
    if len(result.rejected):
        _write(result.rejected, rejected)
    else:
        rejected.delete()
    return make_summary(
        cohort.counts,
        started,
        engine.encoders.unknown_rates,
        device=engine.device,
        engine=engine.name,
    )


def _in_parts(table: ParquetTable) -> Iterator[pa.Table]:
    return rechunk(chain([table.schema.empty_table()], table.batches()), _PART_ROWS, _PART_BYTES)


def _write(table: pa.Table, file: Location) -> None:
    with file.create() as stream:
        pq.write_table(table, stream, compression="zstd")
