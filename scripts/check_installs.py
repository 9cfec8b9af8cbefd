"""Check that each documented install resolves on each Python, for Linux on x86-64.

It needs `uv` and a package index. It reads the packages' metadata, and installs nothing.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHONS = "3.11", "3.12", "3.13", "3.14"
PINS = ROOT / "constraints.txt"
JOBS = ROOT / "beam_jobs"
RESOLVE = [
    *("uv", "pip", "compile", "-", "--quiet", "--no-python-downloads"),
    "--python-platform=x86_64-manylinux_2_28",
    # The worker image has no compiler. The two exceptions are plain Python.
    *("--only-binary=:all:", "--no-binary=dien-batch", "--no-binary=google-apitools"),
]


def installs(python: str, folder: Path) -> Iterator[tuple[str, str, list[Path]]]:
    """Each documented install: its name, its requirements and its constraints files."""
    extras = ["", "[gcp]", "[cuda]", "[dask]", "[delta,iceberg]", "[dev]"]
    if python == "3.11":
        extras += ["[recbole]", "[benchmark]"]
    for extra in extras:
        yield f".{extra}", f".{extra}", []
        yield f".{extra} with constraints.txt", f".{extra}", [PINS]

    # As in beam_jobs/Dockerfile.
    shared = folder / "shared-constraints.txt"
    lines = PINS.read_text().splitlines(keepends=True)
    shared.write_text("".join(line for line in lines if not line.startswith("onnxruntime")))
    worker = f"{(JOBS / 'worker-requirements.txt').read_text()}\nonnxruntime-gpu[cuda,cudnn]"
    for cuda in (12, 13):
        yield f"the CUDA {cuda} image", worker, [shared, JOBS / f"cuda{cuda}-constraints.txt"]


def resolves(python: str, name: str, requirements: str, constraints: list[Path]) -> bool:
    command = [*RESOLVE, f"--python-version={python}", *(f"-c{file}" for file in constraints)]
    result = subprocess.run(command, input=requirements, cwd=ROOT, capture_output=True, text=True)
    print(f"Python {python}, {name}:", f"FAILED\n{result.stderr}" if result.returncode else "ok")
    return result.returncode == 0


def main() -> None:
    if not shutil.which("uv"):
        sys.exit("This check needs uv. Run `pip install uv`.")
    with tempfile.TemporaryDirectory() as folder:
        results = [
            resolves(python, *install)
            for python in PYTHONS
            for install in installs(python, Path(folder))
        ]
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} installs do not resolve.")


if __name__ == "__main__":
    main()
