"""What a finished scoring command did. The job stores it as `_summary.json`."""

import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np

from dien_batch._config import DAY
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.accounting._measures import warnings_about
from dien_batch.tables import FORMAT_VERSION

Summary = dict[str, Any]


def make_summary(
    counts: Counts, started: float, in_training: Mapping[str, float], **facts: Any
) -> Summary:
    """`started` is a `time.time()`. The `facts`, such as `tables`, become further keys."""
    if counts.first_event and counts.latest_events:
        days = {"first": counts.first_event, "last": counts.latest_events[-1]}
        span = {key: str(np.datetime64(round(day * DAY), "s")) for key, day in days.items()}
        facts["tables"] = facts["tables"] | {"histories": facts["tables"]["histories"] | span}
    seconds = time.time() - started
    return {
        "format_version": FORMAT_VERSION,
        "release": version("dien-batch"),
        "counts": counts.totals(),
        "rules": counts.rules,
        "rejected_by_reason": dict(counts.rejected_by_reason),
        "rates": counts.rates(),
        "unknown_rates": {
            name: {"rate": rate, "in_training": in_training.get(name)}
            for name, rate in counts.unknown_rates().items()
        },
        "warnings": warnings_about(counts, in_training),
        "score_quantiles": counts.score_quantiles(),
        "seconds": round(seconds, 3),
        "rows_per_second": round(counts.rows_read / seconds),
        **facts,
    }
