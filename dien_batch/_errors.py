"""The one exception that users are meant to see."""

import difflib
import re
from collections.abc import Iterable

# Control codes but for tab and newline, marks that reverse text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class DienError(Exception):
    """A problem with the user's input. The message names the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """With escape codes and the like spelled out, so that a terminal shows and does not obey them.

    Messages quote users' names of columns and files, which may hold anything.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
