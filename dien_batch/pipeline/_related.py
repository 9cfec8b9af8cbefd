"""Publishing related items. They need no join by user, so this process makes them itself."""

import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.options import JobOptions, Options, RelatedOptions, read_flags, with_keywords
from dien_batch.pipeline.sinks import Part, choose_sink
from dien_batch.scoring import (
    Available,
    Bundle,
    Counts,
    RelatedLists,
    check_counts,
    cpu_cores,
    make_summary,
    open_available,
)
from dien_batch.tables import open_table


@with_keywords(RelatedOptions)
def related(model: PathLike, output: PathLike, **flags: Any) -> dict[str, Any]:
    """Publish each item's related items. Each argument is the flag of `dien-batch related` that
    has its name.

    Returns:
        The output's `_summary.json`.
    """
    started, own = time.time(), read_flags(RelatedOptions, flags)
    options, folder = read_flags(Options, flags), Location.parse(output)
    bundle, available = Bundle.load(Location.parse(model)), None
    columns = bundle.encoders.columns.updated(options.columns, "--column")
    sink, parts = choose_sink(folder, own.overwrite, JobOptions(), None), list[Counts]()
    if own.available is not None:
        table = open_available(open_table(own.available, "available"), columns, options)
        sink.require_apart([table])
        available = Available.read(table.read(), columns, options)
    staging = sink.staging(secrets.token_hex())  # there are no finished parts to reuse
    sink.check(staging)
    lists = RelatedLists(bundle, own.kind, options, columns, available)

    def tables() -> Iterator[tuple[Part, pa.Table]]:
        with ThreadPoolExecutor(cpu_cores()) as pool:
            for table, counts in pool.map(lists.make, lists.blocks):
                parts.append(counts)
                yield "scored", table

    with sink.claimed(staging):
        with show_progress("Listing", lambda: len(parts) / len(lists.blocks)):
            staging.stage(0, tables())
        rules = [f"{name}={getattr(own, name)}" for name in ("kind", "top_k", "max_per")]
        counts = sum(parts, Counts(rules=rules))
        check_counts(counts, options, options, {}, sink.replaced(counts))
        summary = make_summary(
            counts,
            started,
            {},
            items=sum(map(len, lists.blocks)),
            model_checksum=bundle.manifest.model_checksum,
            columns=columns.model_dump(),
            token=staging.token,
            attempt=staging.attempt,
        )
        sink.publish(staging, [(0, "scored")], summary)
        sink.finish(staging)
    return sink.summary()
