"""`check-gpu`."""

import click

from dien_batch.cli._shared import Command


@click.command("check-gpu", cls=Command)
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    show_default=True,
    help="Check this device. cpu skips everything that needs a GPU.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=3,
    show_default=True,
    help="Measure each rate for this many seconds.",
)
def check_gpu(device: str, seconds: float) -> None:
    """Check that scoring works on this machine's GPU, and measure its speed.

    It uses a small default model and generated tables, and keeps nothing.
    """
    from dien_batch.cli._gpu_report import report

    for name, finding in report(device == "cuda", seconds):
        click.echo(f"{name:<22}{finding}")
