"""Ids that stand for "no item". A log may be full of one, and no list must hold it."""

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._vocabulary import Mask

# As GA4, JavaScript, SQL and pandas write a missing value as text.
_MISSING = (
    r"^((?i:\((not set|not provided|none|other|null)\)|undefined|null|#?n/a|none)"
    r"|nan|NaN|<NA>|\\N|\[object Object\])$"
)


def are_placeholders(ids: pa.Array, catalog: pa.Array | None = None) -> Mask:
    """[ids], which are canonical.

    Args:
        catalog: the ids of an items table. Those are items, however they are spelled. It may lack
            real items too, so an id outside it is a placeholder only if it does not look like one.
    """
    found = pc.match_substring_regex(ids, _MISSING)
    if catalog is not None:
        found = pc.or_(found, pc.match_substring_regex(ids, "^(0|-1)$"))
        if pc.all(_have_digits(catalog)).as_py():
            found = pc.or_(found, pc.invert(_have_digits(ids)))
        found = pc.and_not(found, pc.is_in(ids, catalog))
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def _have_digits(ids: pa.Array) -> pa.Array:
    """Hexadecimal ones too, since a hash may lack the others by chance."""
    return pc.match_substring_regex(ids, "[0-9]|^[a-fA-F]{6,}$")
