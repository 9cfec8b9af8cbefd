"""Unusable rows. Where a job would refuse so many, figures on the others say little."""

import logging
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.scoring import Measure
from dien_batch.tables import Encoders, EventColumns, Histories

_IN_TRAINING = {"skipped_events": "skipped_events", "skipped_samples": "rejected"}
_log = logging.getLogger(__name__)


def skipped_events(histories: Histories, table: pa.Table, layout: EventColumns) -> Measure:
    """Nulls that pad lists are no events."""
    padding = pc.list_flatten(table[layout.item]).null_count if layout.in_lists else 0
    skipped = max(histories.skipped - padding, 0)
    if skipped:
        _log.warning(f"Skipped {skipped:,} events without a usable user, item or time.")
    return Measure("skipped_events", skipped, skipped + len(histories.events), "histories")


def doubt_skipped(encoders: Encoders, *measures: Measure) -> list[str]:
    """The limits follow the shares that training saw. Each measure's detail names its table."""
    usual = encoders.unknown_rates
    judged = (replace(each, usual=usual.get(_IN_TRAINING[each.check])) for each in measures)
    return [
        f"{each.describe()}. Check those columns of the {each.detail} table for nulls and for "
        "their types, or leave out rows that are meant to have none."
        for each in judged
        if each.value > each.default_limit()
    ]
