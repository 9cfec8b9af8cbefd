"""`related`, as one function."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.manifests import SourceTable
from dien_batch.options import JobOptions, Options, RelatedOptions, read_flags, with_keywords
from dien_batch.pipeline._in_process import publish_here
from dien_batch.pipeline.sinks import choose_sink
from dien_batch.scoring import Available, Bundle, Counts, RelatedLists, cpu_cores, open_available
from dien_batch.tables import open_table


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
        return publish_here(
            sink,
            parts(),
            options,
            items=sum(map(len, lists.blocks)),
            columns=columns.model_dump(),
            tables=tables,
            **bundle.in_a_summary(),
        )
