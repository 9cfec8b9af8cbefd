"""The memory of two jobs at once on one bundle of ten million items. Linux only.

    python benchmarks/large_model.py

Memory is the processes' summed proportional set size, which counts a shared page once.
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click

from loads import Load, run_command, write_items


@click.command(help=__doc__)
@click.option("--items", type=click.IntRange(min=1), default=10_000_000, show_default=True)
@click.option("--work", type=click.Path(path_type=Path), help="Keep the bundle here, or reuse it.")
def main(items: int, work: Path | None) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        work = work or Path(temporary)
        if not (bundle := work / "large").exists():
            run = Load(0, preset="default").bundle(work).parent / "run"
            write_items(catalog := work / "items.parquet", items)
            usage = run_command("export", run, f"--items={catalog}", f"--output={bundle}")
            click.echo(
                f"The export took {usage.seconds:.0f} s and {usage.peak_bytes / 1e9:.1f} GB."
            )
        size = sum(file.stat().st_size for file in bundle.iterdir())
        Load(20_000, items=items).write(tables := Path(temporary, "tables"))

        command = [sys.executable, "-c", "from dien_batch.cli import main; main()", "score"]
        command += [f"--{name}={tables / name}" for name in ("candidates", "histories")]
        command += [f"--model={bundle}", "--device=cpu"]
        peak = _peak_bytes([[*command, f"--output={tables / name}"] for name in "ab"])
    click.echo(f"Two jobs took {peak / 1e9:.2f} GB, {peak / size:.2f} times the bundle's size.")


def _peak_bytes(commands: list[list[str]]) -> int:
    jobs, peak = [subprocess.Popen(each, stdout=subprocess.DEVNULL) for each in commands], 0
    while running := [job for job in jobs if job.poll() is None]:
        with suppress(ProcessLookupError):  # one has just ended
            texts = "".join(Path(f"/proc/{job.pid}/smaps_rollup").read_text() for job in running)
            peak = max(peak, 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", texts, re.MULTILINE))))
        time.sleep(0.2)
    if any(job.returncode for job in jobs):
        raise click.ClickException("A job failed.")
    return peak


if __name__ == "__main__":
    main()
