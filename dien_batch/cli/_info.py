"""`info`: printing what `dien_batch.info` returns, as lines of a name and a value."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import click

import dien_batch
from dien_batch.cli._shared import Command, json_option, show, show_json

Lines = Iterator[tuple[str, object]]
_TASKS = {"next_item": "lists: the chance of being the user's next item", "click": "clicks"}
_TIME = r"(?<= )(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.\d+)?"  # shown to the second
_CHECKSUM_DIGITS = 12


@click.command(cls=Command)
@click.argument("path", metavar="RUN|BUNDLE|OUTPUT")
@json_option
def info(path: str, as_json: bool) -> None:
    """Show what a run, a bundle or a scored table is, and what it was made from."""
    facts = dien_batch.info(path)
    if as_json:
        show_json(facts)
        return
    for name, value in (_table_lines if facts["kind"] == "table" else _model_lines)(facts):
        shown = "not recorded" if value is None else value
        show(re.sub(_TIME, r"\1 \2", f"{name:<17}{shown}").rstrip())


def _table_lines(facts: Mapping[str, Any]) -> Lines:
    options = facts["options"] or {}
    yield "table", facts["path"]
    yield "release", _release(facts)
    yield "entries" if options.get("nested") else "rows", f"{facts['counts']['rows_written']:,}"
    yield "rules", ", ".join(facts["rules"] or ()) or "none"
    if as_of := options.get("as_of"):
        yield "as of", as_of
    yield from _input_lines(facts["tables"] or {})
    yield from (("warning", warning) for warning in facts["warnings"] or ())
    yield "", ""
    if facts["model"]:
        yield from _model_lines(facts["model"], "scored by")
    else:
        yield "scored by", facts["model_checksum"]


def _model_lines(facts: Mapping[str, Any], title: str = "") -> Lines:
    yield title or facts["kind"], _path_and_checksum(facts)
    yield "release", _release(facts)
    yield "task", " ".join([_TASKS[facts["task"]], *(f"({x})" for x in facts["labels"])])
    if facts["network"]:
        yield "network", facts["network"]
    recipe = {key: value for key, value in facts["recipe"].items() if value not in (None, {}, [])}
    yield "recipe", ", ".join(f"{key} {_rounded(value)}" for key, value in recipe.items())
    for group, kinds in facts["features"].items():
        if kinds != {}:
            yield f"{group} features", kinds and ", ".join(f"{x} ({y})" for x, y in kinds.items())
    yield "signals", ", ".join(facts["signals"]) or "none"
    yield "latest event", facts["latest_event"]
    yield "watermark", facts["watermark"] or "none"
    for step in facts["steps"]:
        origin = f"from {_path_and_checksum(step['made_from'])}, " if step["made_from"] else ""
        yield step["command"], f"{origin}by release {step['release']}"
        yield from _input_lines(step["tables"])
    validation = facts["validation"]
    yield "validation", validation and validation["title"]
    if validation:
        for method, figures in validation["methods"].items():
            shown = (f"{x} {y:.4f}" for x, y in figures.items() if isinstance(y, float))
            yield f"  {method}", ", ".join(shown)
        yield "", validation["verdict"]


def _input_lines(tables: Mapping[str, Mapping[str, Any]]) -> Lines:
    for role, table in tables.items():
        span = f", used from {table['first']} to {table['last']}" if table["first"] else ""
        yield f"  {role}", f"{table['path'] or 'in memory'}: {table['rows']:,} rows{span}"


def _path_and_checksum(model: Mapping[str, Any]) -> str:
    return f"{model['path']} ({model['model_checksum'][:_CHECKSUM_DIGITS]})"


def _release(facts: Mapping[str, Any]) -> str:
    release = facts["release"] or "before 0.3.0"
    return f"{release}, format {facts['format_version'] or 'not recorded'}"


def _rounded(value: object) -> str:
    if isinstance(value, list):
        return "/".join(map(_rounded, value))
    return f"{round(value, 2):.12g}" if isinstance(value, float) else str(value)
