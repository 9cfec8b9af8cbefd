"""`python -m benchmarks quality|speed|memory`."""

import click

from benchmarks.memory import memory
from benchmarks.quality import quality
from benchmarks.speed import speed


@click.group(commands=[quality, speed, memory], context_settings={"show_default": True})
def main() -> None:
    """Measure dien-batch, on Linux. docs/benchmarks.md has the latest figures."""


if __name__ == "__main__":
    main()
