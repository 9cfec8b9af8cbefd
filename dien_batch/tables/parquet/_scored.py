"""The files that the scoring job writes beside its scores, and the reader of its summary."""

import json
from typing import Any

from dien_batch._errors import DienError
from dien_batch._storage import Location

FORMAT_VERSION = 1
SUCCESS = "_SUCCESS"
SUMMARY = "_summary.json"
REJECTED = "_rejected"
SUMMARY_KEY = b"dien_batch.summary"
"""The summary's key in the footer of the single file that `predict` writes."""
WORK = "_unfinished"


def read_summary(folder: Location) -> dict[str, Any] | None:
    """The summary of the finished job that wrote this folder; None for any other table."""
    if folder.is_file():
        return None
    if (folder / WORK).exists() and not (folder / SUCCESS).exists():
        raise DienError(
            f"The job writing {folder} has not finished: it is running, or it failed. "
            "Run it again to finish it, or to see why."
        )
    if not (folder / SUMMARY).exists():
        return None
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        newer = summary["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise DienError(f"{folder / SUMMARY} is damaged. Delete it, or score again.") from error
    if newer:
        raise DienError(
            f"{folder} has format version {summary['format_version']}, and this release reads up "
            f"to version {FORMAT_VERSION}. Upgrade dien-batch."
        )
    return summary
