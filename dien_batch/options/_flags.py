"""Declaring an option as a field of a `Settings` class, and taking it as a keyword."""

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
    """Of one pair, for an option that is a mapping."""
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
    """A field that is an option. `top_k` is spelled `--top-k` unless `spellings` are given."""
    declared = Field(default, description=help, ge=low, le=high, **field)
    declared.metadata.append(Flag(default, help, metavar, spellings, example, low, high))
    return declared


def same_flag(group: type[Settings], name: str) -> Any:
    """A field that is another group's option."""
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
    """One group's values, out of all of a command's. None stands for the default."""
    given = {name: flags[name] for name in group.model_fields if flags.get(name) is not None}
    try:
        return group.model_validate(given)
    except ValidationError as error:
        raise DienError(f"In the options: {first_problem(error)}.") from error


def with_keywords(
    *groups: type[Settings],
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Make a function's `**flags` the groups' options.

    `help()` lists them, any other keyword is a TypeError, and `flags` has every one of them.
    """

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if found.default is ... else found.default,
                annotation=found.annotation,
            )
            for name, found in flags_of(*groups).items()
            if name not in signature.parameters
        ]
        whole = signature.replace(parameters=[*own, *keywords])

        @functools.wraps(function)
        def checked(*arguments: Any, **given: Any) -> _Result:
            for name in given:
                if name not in whole.parameters:
                    hint = did_you_mean(name, whole.parameters)
                    raise TypeError(f"{function.__name__}() has no keyword {name!r}.{hint}")
            bound = whole.bind(*arguments, **given)
            bound.apply_defaults()
            return explaining_os_errors(function)(*bound.args, **bound.kwargs)

        checked.__signature__ = whole  # type: ignore[attr-defined]
        return checked

    return decorate
