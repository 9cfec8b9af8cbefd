"""The one exception that users are meant to see."""

import difflib
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Control codes but for tab and newline, marks that reverse text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class DienError(Exception):
    """A problem with the user's input. The message names the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class DienOSError(DienError, OSError):
    """A problem that the operating system reported, such as a full disk."""


def explaining_os_errors(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Turn a public function's `OSError` into a `DienError`, so that callers catch only that."""

    @wraps(function)
    def explained(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except (DienError, BrokenPipeError):
            raise
        except OSError as error:
            raise DienOSError(
                f"{error}. Check your rights, and the free space at the output and in TMPDIR."
            ) from error

    return explained


def printable(text: str) -> str:
    """Spell out escape codes and the like, so that a terminal shows them and does not obey them.

    Messages quote users' names of columns and files, which may hold anything.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
