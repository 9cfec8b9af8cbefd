"""What all commands share: error reporting, logging and common flags."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click

from dien_batch._config import Settings
from dien_batch._errors import DienError, printable
from dien_batch.options import Devices, Flag, ReadOptions, Request, flags_of

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _ToStandardError(logging.Handler):
    """Looks up the stream for each line, since a progress bar replaces it to stay at the bottom."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr, flush=True)


class Command(click.Command):
    """Shows the package's log, and turns a user's error into one message and exit status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        logger, handler = logging.getLogger("dien_batch"), _ToStandardError()
        before = logger.level, logger.propagate
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (DienError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error
        finally:
            logger.removeHandler(handler)
            logger.setLevel(before[0])
            logger.propagate = before[1]


def with_flags(*groups: type[Settings]) -> Decorator:
    """Give a command a flag for each option of the groups."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name, flag in reversed(flags_of(*groups).items()):
            command = _option(name, flag)(command)
        return command

    return decorate


def _option(name: str, flag: Flag) -> Decorator:
    """The flag's form follows from its annotation."""
    settings: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar}
    is_union = get_origin(flag.annotation) in (Union, UnionType)
    kind = get_args(flag.annotation)[0] if is_union else flag.annotation
    if kind is bool:
        settings["is_flag"] = True
    elif get_origin(kind) is Mapping:
        settings |= {"multiple": True, "callback": lambda _, __, pairs: _mapping(pairs, flag)}
        settings["help"] += " Repeatable."
    elif get_origin(kind) is Literal:
        settings["type"] = click.Choice(get_args(kind))
    elif kind in (int, float):
        in_range: Any = click.IntRange if kind is int else click.FloatRange
        settings["type"] = in_range(flag.low, flag.high)
    if flag.default is ...:
        settings["required"] = True
    elif flag.default not in (None, {}) and kind is not bool:
        settings |= {"default": flag.default, "show_default": True}
    return click.option(*flag.spellings, name, **settings)


def _mapping(pairs: Sequence[str], flag: Flag) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        if not value:
            raise click.BadParameter(f"{pair!r} should look like {flag.example}.")
        if mapping.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given twice. Keep one value.")
    return mapping


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
tables_output_option = click.option(
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the result to this folder.",
)
_SHARED = {
    name: _option(name, flag) for name, flag in flags_of(Request, ReadOptions, Devices).items()
}
column_option, overwrite_option = _SHARED["columns"], _SHARED["overwrite"]
time_unit_option, time_zone_option = _SHARED["time_unit"], _SHARED["time_zone"]
device_option = _SHARED["device"]
network_option = click.option(
    "--network",
    metavar="FILE.py:CLASS",
    help="Name the subclass of DIEN that the run was trained with, if any.",
)
