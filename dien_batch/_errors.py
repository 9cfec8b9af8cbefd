"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable


class DienError(Exception):
    """A problem with the user's input. The message names the cause and the fix."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
