"""`vectors`, as one function."""

import time
from collections.abc import Sequence
from typing import Any

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.options import (
    VECTOR_FLAGS,
    JobOptions,
    Request,
    VectorOptions,
    flags_of,
    read_flags,
    with_keywords,
)
from dien_batch.pipeline._in_process import publish_here
from dien_batch.pipeline._job import run_job
from dien_batch.pipeline._score import choose_runner
from dien_batch.pipeline.sinks import choose_sink
from dien_batch.scoring import Bundle, Counts, item_vectors, require_vectors

_FOR_ITEMS_TOO = (
    "overwrite",
    "output_format",
    "bigquery_table",
    "columns",
    "max_shrinkage",
    "device",
)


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

    declared = flags_of(*VECTOR_FLAGS)
    unused = [
        flag.spellings[0]
        for name, flag in declared.items()
        if name not in _FOR_ITEMS_TOO and flags[name] not in (None, flag.default)
    ]
    if unused := [*unused, *beam_options]:
        raise DienError(f"{unused[0]} is for the users' vectors. Give --histories, or drop it.")
    bundle = Bundle.load(Location.parse(model))
    columns = bundle.encoders.spec.columns.updated(options.columns, "--column")
    tables = item_vectors(bundle.encoders, require_vectors(bundle.retriever), columns)
    return publish_here(
        choose_sink(Location.parse(output), flags["overwrite"], job, None),
        ((x, Counts(len(x), len(x), rules=["vectors=items"])) for x in tables),
        options,
        columns=columns.model_dump(),
        tables={},
        **bundle.in_a_summary(),
    )
