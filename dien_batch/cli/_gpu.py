"""`check-gpu`."""

import click

from dien_batch.cli._shared import Command


@click.command("check-gpu", cls=Command)
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    show_default=True,
    help="cpu measures only what needs no card.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=3,
    show_default=True,
    help="How long to measure each rate.",
)
def check_gpu(device: str, seconds: float) -> None:
    """Check the install, the driver and the probe rows, and measure rows a second.

    It uses a small default model and generated tables, and keeps nothing.
    """
    from dien_batch.cli._gpu_report import report

    for name, finding in report(device == "cuda", seconds):
        click.echo(f"{name:<22}{finding}")
