"""Runners that start workers of their own, which get this package as a wheel."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import apache_beam as beam
import grpc
import onnxruntime
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    SetupOptions,
    StandardOptions,
    WorkerOptions,
)

from dien_batch._errors import DienError
from dien_batch.pipeline.runners._base import Runner, failed_job
from dien_batch.scoring import Hardware

_PACKAGE = Path(__file__).parents[2]
_REQUIREMENTS = (
    "llvmlite",
    "numpy",
    "onnx",
    "pyarrow",
    "pydantic",
    "rich",
    "scipy",
    "threadpoolctl",
    "faiss-cpu",
)


class RemoteRunner(Runner):
    """Flink, Spark, Prism or any other of Beam's."""

    def __init__(self, flags: Sequence[str], hardware: Hardware) -> None:
        super().__init__(flags, hardware)
        self.workers, self._libraries = self._count_workers(), dict[str, str]()
        template = self.options.view_as(GoogleCloudOptions).template_location
        self.waits = not (template or self.options.view_as(StandardOptions).no_wait_until_finish)

    def _count_workers(self) -> int:
        machines = self.options.view_as(WorkerOptions)
        return 8 * (machines.max_num_workers or machines.num_workers or 2)

    def prepare_workers(self, libraries: Mapping[str, str], bundle_bytes: int) -> None:
        self._libraries |= libraries

    @contextmanager
    def pipeline(self) -> Iterator[beam.Pipeline]:
        with tempfile.TemporaryDirectory(prefix="dien-batch-") as folder:
            stock_image = not self.options.view_as(WorkerOptions).sdk_container_image
            wheel = build_worker_wheel(Path(folder), stock_image, **self._libraries)
            setup = self.options.view_as(SetupOptions)
            setup.extra_packages = [str(wheel), *(setup.extra_packages or [])]
            with super().pipeline() as pipeline:
                yield pipeline

    def _run(self, pipeline: beam.Pipeline) -> None:
        try:
            super()._run(pipeline)
        except (grpc.RpcError, grpc.FutureTimeoutError) as error:
            raise DienError(
                f"The job server does not answer: {' '.join(repr(error).split())}. Check that it "
                "runs, and --job_endpoint."
            ) from error
        except RuntimeError as error:
            raise failed_job(error) from error


def package_sources() -> dict[str, bytes]:
    files = _PACKAGE.rglob("*.py")
    return dict(sorted((f.relative_to(_PACKAGE.parent).as_posix(), f.read_bytes()) for f in files))


def build_worker_wheel(folder: Path, with_requirements: bool, **pins: str) -> Path:
    """A wheel of the launcher's own code.

    Args:
        with_requirements: false for a custom image, which has them and may be offline.
    """
    from wheel.wheelfile import WheelFile

    metadata = f"Metadata-Version: 2.1\nName: dien-batch\nVersion: {version('dien-batch')}\n"
    if with_requirements:
        # Beam's own image has Beam, and the rest must read what this process pickles.
        pins |= {name: version(name) for name in _REQUIREMENTS}
        pins["onnxruntime"] = onnxruntime.__version__
        metadata += "".join(f"Requires-Dist: {name}=={pin}\n" for name, pin in pins.items())
    file = folder / f"dien_batch-{version('dien-batch')}-py3-none-any.whl"
    with WheelFile(file, "w") as wheel:
        for name, code in package_sources().items():
            wheel.writestr(name, code)
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", metadata)
        tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        wheel.writestr(f"{wheel.dist_info_path}/WHEEL", tags)
    return file
