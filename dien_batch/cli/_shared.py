"""What all commands share: printing, error reporting, and turning declared options into flags."""

import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click

from dien_batch._config import Settings
from dien_batch._errors import DienError, printable
from dien_batch.options import Flag, ReadOptions, Request, flags_of

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _ToStandardError(logging.Handler):
    """Looks up `sys.stderr` for each line, since a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr, flush=True)


class Command(click.Command):
    """Shows the package's log, and turns a user's error into one message and exit status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        logger, handler = logging.getLogger("dien_batch"), _ToStandardError()
        level, propagate = logger.level, logger.propagate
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
            logger.setLevel(level)
            logger.propagate = propagate


def show(text: str, err: bool = False) -> None:
    """Print text that may quote the user's data, and so may hold escape codes."""
    click.echo(printable(text), err=err)


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def with_flags(*groups: type[Settings]) -> Decorator:
    """Give a command a flag for each option of the groups."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name, flag in reversed(flags_of(*groups).items()):
            command = _option(name, flag)(command)
        return command

    return decorate


def _option(name: str, flag: Flag) -> Decorator:
    """The click option of a declared one. Its annotation decides how it is parsed."""
    settings: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar}
    is_optional = get_origin(flag.annotation) in (Union, UnionType)
    kind = get_args(flag.annotation)[0] if is_optional else flag.annotation
    if get_origin(kind) is Mapping:
        settings["callback"] = lambda _, __, pairs: _parse_pairs(pairs, flag.example)
    elif get_origin(kind) is Literal:
        settings["type"] = click.Choice(get_args(kind))
    elif kind in (int, float):
        in_range: Any = click.IntRange if kind is int else click.FloatRange
        settings["type"] = in_range(flag.low, flag.high)

    if kind is bool:
        settings["is_flag"] = True
    elif get_origin(kind) in (Mapping, tuple):
        settings |= {"multiple": True, "help": f"{flag.help} Repeatable."}
    elif flag.default is ...:
        settings["required"] = True
    elif flag.default is not None:
        settings |= {"default": flag.default, "show_default": True}
    return click.option(*flag.spellings, name, **settings)


def _parse_pairs(pairs: Sequence[str], example: str | None) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        if not value:
            raise click.BadParameter(f"{pair!r} should look like {example}.")
        if mapping.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given twice. Keep one value.")
    return mapping


def output_option(metavar: str, what: str = "result", **settings: Any) -> Decorator:
    text = f"Write the {what} to this {'file' if metavar.startswith('FILE') else 'folder'}."
    return click.option("--output", required=True, metavar=metavar, help=text, **settings)


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
LOCAL_FOLDER = click.Path(file_okay=False, path_type=Path)
tables_output_option = output_option("DIRECTORY", "tables", type=LOCAL_FOLDER)
column_option = _option("columns", flags_of(ReadOptions)["columns"])
overwrite_option = _option("overwrite", flags_of(Request)["overwrite"])
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
model_option = click.option(
    "--model", required=True, metavar="BUNDLE", help="Use this bundle from `dien-batch export`."
)
network_option = click.option(
    "--network", metavar="FILE.py:CLASS", help="If the run has a custom network, name its class."
)
