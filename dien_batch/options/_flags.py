"""An option is a field of a `Settings` class, declared with `flag`. Such a class is a *group*.

A command takes the options of some groups as flags, and its function takes them as keywords.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import Field, ValidationError

from dien_batch._config import Settings, first_problem
from dien_batch._errors import DienError, did_you_mean, explaining_os_errors

_Group = TypeVar("_Group", bound=Settings)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Flag:
    """An option as a command line and a function's signature show it."""

    default: Any
    """`...` if the option is required."""
    help: str
    metavar: str | None
    spellings: tuple[str, ...]
    example: str | None
    """For an option that is a mapping, a KEY=VALUE pair to show in errors."""
    low: float | None
    high: float | None
    annotation: Any = None


def flag(
    default: Any,
    help: str,
    metavar: str | None = None,
    *,
    spellings: tuple[str, ...] = (),
    example: str | None = None,
    low: float | None = None,
    high: float | None = None,
    **field: Any,
) -> Any:
    """Declare an option. `top_k` is spelled `--top-k` unless `spellings` are given."""
    declared = Field(default, description=help, ge=low, le=high, **field)
    declared.metadata.append(Flag(default, help, metavar, spellings, example, low, high))
    return declared


def table_flag(help: str) -> Any:
    """Declare an optional table: a path, or a table in memory. What opens it checks its type."""
    return flag(None, help, "P")


def limit_flag(what: str) -> Any:
    """Declare the limit of a data check. None stands for the check's own default."""
    # A limit changes no score. It is excluded from dumps, and so from a job's fingerprint, so that
    # a job that failed a check reuses its finished parts when it is run with a higher limit.
    return flag(None, f"Accept up to this share of {what}.", "SHARE", low=0, high=1, exclude=True)


def same_flag(group: type[Settings], name: str) -> Any:
    """Declare an option exactly as another group does."""
    return copy.deepcopy(group.model_fields[name])


def flags_of(*groups: type[Settings]) -> dict[str, Flag]:
    """The groups' options by keyword, in the order of their declaration."""
    return {
        name: replace(
            found,
            spellings=found.spellings or ("--" + name.replace("_", "-"),),
            annotation=field.annotation,
        )
        for group in groups
        for name, field in group.model_fields.items()
        for found in field.metadata
        if isinstance(found, Flag)
    }


def read_flags(group: type[_Group], flags: Mapping[str, Any]) -> _Group:
    """Pick one group's values out of all of a command's, and validate them. None is the default."""
    given = {name: flags[name] for name in group.model_fields if flags.get(name) is not None}
    try:
        return group.model_validate(given)
    except ValidationError as error:
        raise DienError(f"In the options: {first_problem(error)}.") from error


def with_keywords(
    *groups: type[Settings],
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Replace `**flags` in a public function's signature by the groups' options.

    `help()` then lists them, and any other keyword is a TypeError. The function gets every option
    in `flags`, with its default if the caller left it out.
    """

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        written = inspect.signature(function)
        *explicit, _ = written.parameters.values()
        keywords = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if found.default is ... else found.default,
                annotation=found.annotation,
            )
            for name, found in flags_of(*groups).items()
            if name not in written.parameters
        ]
        signature = written.replace(parameters=[*explicit, *keywords])

        @functools.wraps(function)
        def checked(*arguments: Any, **given: Any) -> _Result:
            for name in given:
                if name not in signature.parameters:
                    hint = did_you_mean(name, signature.parameters)
                    raise TypeError(f"{function.__name__}() has no keyword {name!r}.{hint}")
            bound = signature.bind(*arguments, **given)
            bound.apply_defaults()
            return explaining_os_errors(function)(*bound.args, **bound.kwargs)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate
