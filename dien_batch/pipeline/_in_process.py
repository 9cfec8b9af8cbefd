"""Publishing a table that needs no join by user, and so no Beam, such as related items."""

import secrets
import time
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa

from dien_batch.options import Options
from dien_batch.pipeline.sinks import Sink
from dien_batch.scoring import Counts, Summary, check_counts, make_summary


def publish_here(
    sink: Sink, parts: Iterator[tuple[pa.Table, Counts]], limits: Options, **facts: object
) -> Summary:
    """From one part or more, which are made as they are read. `facts` go into the summary."""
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
        ids = {"token": staging.token, "attempt": staging.attempt}
        sink.publish(staging, [(0, "scored")], make_summary(total, started, {}, **facts, **ids))
        sink.finish(staging)
    return sink.summary()
