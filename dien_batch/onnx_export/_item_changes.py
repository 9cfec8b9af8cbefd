"""What a newer item table changes about the items that a model already knows."""

import logging

import numpy as np

from dien_batch._errors import DienError
from dien_batch.tables import UNKNOWN, Catalog, Indices, KeyedTable, Mask, example_ids

_FEW_ITEMS = 10  # in a small update, this many items may all lose a feature without an error
_log = logging.getLogger(__name__)


def check_item_changes(before: Catalog, after: Catalog, table: KeyedTable) -> None:
    """Say how many known items' features changed, and refuse to wipe a feature for most."""
    old = np.setdiff1d(before.items.encode(table.ids), [UNKNOWN])
    new = before.items.translation_to(after.items)[old]
    changed: dict[str, Mask] = {}
    for number, field in enumerate(before.fields[1:], start=1):
        codes, now = before.codes[number][old], after.codes[number][new]
        had_value = codes.any(axis=1)
        wiped = had_value & ~now.any(axis=1)
        few = min(_FEW_ITEMS, before.codes[number].any(axis=1).sum() / 2)
        if wiped.sum() > max(had_value.sum() / 2, few):
            values = field.values.ids
            known = f" Training saw {example_ids(values)}." if len(values) else ""
            raise DienError(
                f"The items table would wipe {field.spec.name!r} for {wiped.sum():,} of "
                f"{had_value.sum():,} known items, such as "
                f"{example_ids(before.items.decode(old[wiped]))}: their values are now missing or "
                f"unknown to the model.{known} Check the column, or retrain on this table."
            )
        differs = _differ(codes, now)
        if number in before.vectors:
            differs |= (before.vectors[number][old] != after.vectors[number][new]).any(axis=1)
        changed[field.spec.name] = differs
    if changed:
        counts = [f"{name} for {mask.sum():,}" for name, mask in changed.items() if mask.any()]
        _log.info(
            f"The features of {np.any(list(changed.values()), axis=0).sum():,} of {len(old):,} "
            f"known items changed{': ' if counts else ''}{', '.join(counts)}."
        )


def _differ(first: Indices, second: Indices) -> Mask:
    """Which rows differ between two [items, slots] that may be padded to different widths."""
    slots = min(first.shape[1], second.shape[1])
    has_more = first[:, slots:].any(axis=1) | second[:, slots:].any(axis=1)
    return has_more | (first[:, :slots] != second[:, :slots]).any(axis=1)
