"""The Flex Template's entry point. It gets each parameter as `--top_k=10` or `--overwrite=true`.

`python beam_jobs/template.py metadata > beam_jobs/metadata.json` lists the parameters again.
"""

import json
import sys
from collections.abc import Iterator, Sequence

import click

from dien_batch.cli import score

_OPTIONS = {
    option.opts[0].lstrip("-").replace("-", "_"): option
    for option in score.params
    if isinstance(option, click.Option)
}
_IMAGE = {
    "name": "sdk_container_image",
    "label": "Worker image",
    "helpText": "Built from beam_jobs/Dockerfile. GPU workers need it.",
    "isOptional": True,
}


def as_flags(parameters: Sequence[str]) -> Iterator[str]:
    for parameter in parameters:
        name, _, value = parameter.partition("=")
        option = _OPTIONS.get(name.removeprefix("--"))
        if option is None:
            yield parameter  # one of Beam's
        elif option.is_flag:
            yield from option.opts[:1] if click.BOOL(value) else ()
        elif value:
            values = value.split(",") if option.multiple else [value]
            yield from (f"{option.opts[0]}={each}" for each in values)


def metadata() -> dict[str, object]:
    """What Dataflow's console asks for: each flag of `dien-batch score`."""
    parameters = [
        {
            "name": name,
            "label": name.replace("_", " ").capitalize(),
            "helpText": str(option.help).replace("Repeatable.", "Put commas between pairs."),
            "isOptional": not option.required,
            "regexes": [f"^({pattern})$"] if (pattern := _pattern(option)) else [],
        }
        for name, option in _OPTIONS.items()
    ]
    return {
        "name": "dien-batch",
        "description": "Score Parquet candidates against behavior histories with a DIEN bundle.",
        "parameters": [*parameters, _IMAGE],
    }


def _pattern(option: click.Option) -> str | None:
    if option.is_flag:
        return "true|false"
    if isinstance(option.type, click.Choice):
        return "|".join(option.type.choices)
    if isinstance(option.type, click.IntRange):
        return "[1-9][0-9]*"
    if isinstance(option.type, click.FloatRange):
        return r"0|1|0?\.[0-9]+|1\.0+" if option.type.max == 1 else r"[0-9]*\.?[0-9]+"
    if option.metavar == "P":
        return "(gs|iceberg)://.+"
    return "gs://.+" if option.metavar in ("BUNDLE", "DIR") else None


if __name__ == "__main__":
    if sys.argv[1:] == ["metadata"]:
        print(json.dumps(metadata(), indent=2))
    else:
        score(list(as_flags(sys.argv[1:])))
