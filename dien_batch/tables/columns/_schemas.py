"""Finds columns by name, in any case. A missing one is refused with its fix."""

import pyarrow as pa

from dien_batch._errors import DienError, did_you_mean

_WITHOUT_TIMES = (
    " Any column that orders a user's events will do. If there is none, give one row per user, with"
    " their items as a list named history, oldest first."
)
_SAMPLES_WITHOUT_TIMES = (
    " If the samples have no times, give the earlier histories as a table of their own, as rows or"
    " as lists, and add --ignore-time."
)


def find_column(schema: pa.Schema, name: str) -> str | None:
    """The schema's spelling of `name`: itself, or the one name that differs only in case."""
    matches = [name] * len(schema.get_all_field_indices(name)) or [
        found for found in schema.names if found.casefold() == name.casefold()
    ]
    if len(matches) > 1:
        raise DienError(f"The columns {matches} could each be {name!r}. Rename all but one.")
    return matches[0] if matches else None


def require_column(schema: pa.Schema, name: str, key: str, role: str) -> str:
    """Like `find_column`, for the column that `--column KEY=...` names in the `role` table."""
    problem = f"The {role} table has no column {name!r}; it has"
    fix = f"Name the right one with --column {key}=NAME."
    if key == "timestamp":
        fix += _SAMPLES_WITHOUT_TIMES if role == "samples" else _WITHOUT_TIMES
    return _require(schema, name, problem, fix)


def feature_column(schema: pa.Schema, name: str, role: str) -> str:
    """Like `find_column`, for a column that a model's feature needs."""
    problem = f"The {role} table lacks the feature {name!r}; it has"
    return _require(schema, name, problem, "Add the column, or train without it.")


def flag_column(schema: pa.Schema, name: str, flag: str, role: str) -> str:
    """Like `find_column`, for a column that a flag names."""
    problem = f"{flag} names {name!r}, but the {role} table has only"
    return _require(schema, name, problem, "Add the column, or name another.")


def _require(schema: pa.Schema, name: str, problem: str, fix: str) -> str:
    if (found := find_column(schema, name)) is None:
        hint = did_you_mean(name, schema.names)
        raise DienError(f"{problem} {', '.join(schema.names)}.{hint} {fix}")
    return found
