"""This package as a wheel for remote workers: the launcher's own code, and no torch."""

from importlib.metadata import version
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import onnxruntime

_PACKAGE = Path(__file__).parents[2]
_REQUIREMENTS = "llvmlite", "numpy", "pyarrow", "pydantic", "rich", "scipy", "faiss-cpu"


def build_worker_wheel(folder: Path, with_requirements: bool) -> Path:
    """An image of the user's has the requirements already, and its workers may be offline."""
    stem = f"dien_batch-{version('dien-batch')}"
    metadata = ["Metadata-Version: 2.1", "Name: dien-batch", f"Version: {version('dien-batch')}"]
    if with_requirements:
        # Beam's own image has Beam, and the rest must read what this process pickles.
        pins = {name: version(name) for name in _REQUIREMENTS}
        pins["onnxruntime"] = onnxruntime.__version__
        metadata += [f"Requires-Dist: {name}=={pin}" for name, pin in pins.items()]

    sources = sorted(_PACKAGE.rglob("*.py"))
    files = {file.relative_to(_PACKAGE.parent).as_posix(): file.read_bytes() for file in sources}
    files[f"{stem}.dist-info/METADATA"] = "".join(f"{line}\n" for line in metadata).encode()
    files[f"{stem}.dist-info/WHEEL"] = (
        b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record]).encode()

    wheel = folder / f"{stem}-py3-none-any.whl"
    with ZipFile(wheel, "w", ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return wheel
