"""Dataflow: checking a job's options, and choosing machines that hold its model."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    WorkerOptions,
)

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline.runners._base import failed_job
from dien_batch.pipeline.runners._dataflow_gpus import (
    ONE_PROCESS,
    Gpu,
    accelerator,
    configure_gpu_workers,
    has_mps,
    is_prime,
    share_card,
)
from dien_batch.pipeline.runners._remote import RemoteRunner
from dien_batch.scoring import Device, Hardware

# A process's memory peaks at 3 to 4 times its bundle's size, and the rest is a margin.
_BUNDLE_COPIES = 5
_SYSTEM_GB = 1
_BUCKET_GB = 1  # each vCPU scores one at a time
_GB_PER_VCPU = {"standard": 4, "highmem": 8, "n1-standard": 3.75, "n1-highmem": 6.5, "highcpu": 1}
_SMALLEST_DEFAULT = "n1-standard-1"
_ROOMY = [f"n2-highmem-{vcpus}" for vcpus in (4, 8, 16, 32, 64)]
DEFAULT_BEAM = "2.78.0"
"""The version in beam_jobs/Dockerfile, unless BEAM_VERSION is given."""
_BEAM_IN_NAME = re.compile(r"beam(?:[-_]?|_python[0-9.]+_sdk:)([0-9]+\.[0-9]+\.[0-9]+)")
_log = logging.getLogger(__name__)


class DataflowRunner(RemoteRunner):
    """Google Cloud Dataflow. The job chooses the workers' machines unless the user has."""

    def __init__(self, flags: Sequence[str], hardware: Hardware, gpu: str | None) -> None:
        super().__init__(flags, hardware)
        cards = None if gpu is None else Gpu.parse(gpu)
        self._gpu = None if accelerator(self.options) else cards
        if self._gpu:
            self._gpu.ask_for(self.options)
        self.hardware = replace(hardware, device=_configure(self.options, hardware.device))
        self.workers = self._count_workers()  # GPU workers now have a limit

    def require_reachable(self, place: Location) -> None:
        if not place.origin:
            raise DienError(
                f"Dataflow's workers cannot see {place}, which is on this machine. Use a gs:// URI."
            )
        if place.origin.startswith("s3://"):
            raise DienError(
                f"Dataflow's workers have no AWS credentials, so they cannot use {place}. "
                "Keep it in Cloud Storage, and give its gs:// URI."
            )

    def prepare_workers(self, libraries: Mapping[str, str], bundle_bytes: int) -> None:
        super().prepare_workers(libraries, bundle_bytes)
        if self.hardware.requires_gpu:
            gpu_bytes = share_card(self.options, self._gpu, bundle_bytes)
            self.hardware = replace(self.hardware, gpu_bytes=gpu_bytes)
        fit_workers(self.options, bundle_bytes)

    def _run(self, pipeline: beam.Pipeline) -> None:
        from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError

        try:
            result = pipeline.run()
            if result.has_job:
                _log.info(
                    f"Dataflow job {result.job_id()} goes on even if this command is stopped."
                )
            if self.waits:
                result.wait_until_finish()
        except (GoogleAPIError, GoogleAuthError) as error:
            raise DienError(f"Google Cloud refused the job: {error}") from error
        except DataflowRuntimeException as error:
            raise failed_job(error) from error


def _configure(options: PipelineOptions, device: Device) -> Device:
    """Fill in the options that the user left out, and return the device for the workers."""
    cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
    # Beam would guess these, and even make a bucket.
    for name in ("project", "region", "temp_location"):
        if not getattr(cloud, name):
            raise DienError(f"Dataflow needs --{name}. See docs/dataflow.md.")
    if workers.sdk_container_image:
        require_same_beam(workers.sdk_container_image)
        if options.view_as(SetupOptions).sdk_location == "default":
            options.view_as(SetupOptions).sdk_location = "container"

    if not accelerator(options):
        if device == "cuda":
            raise DienError("--device cuda needs GPU workers. Add --gpu nvidia-l4.")
        return device
    if device == "cpu":
        raise DienError("--device cpu would leave the workers' GPUs idle. Drop one of the two.")
    configure_gpu_workers(options)
    # A worker that cannot use its GPU must fail, and not run on a CPU at a GPU's price.
    return "cuda"


def require_same_beam(image: str) -> None:
    """The image is too large to pull for this check, so its version is read from its name."""
    named = _BEAM_IN_NAME.search(image)
    if (named[1] if named else DEFAULT_BEAM) == beam.__version__:
        return
    has = f"has Beam {named[1]}" if named else f"is taken to have the default Beam {DEFAULT_BEAM}"
    raise DienError(
        f"This command has Beam {beam.__version__}, and the image {image} {has}. Dataflow needs "
        f"them equal. Build it with --build-arg BEAM_VERSION={beam.__version__} and put "
        f"beam-{beam.__version__} in its tag, or install the image's Beam here."
    )


def fit_workers(options: PipelineOptions, bundle_bytes: int) -> None:
    """Choose a machine type and a number of processes with memory for a bundle in each process."""
    workers, debug = options.view_as(WorkerOptions), options.view_as(DebugOptions)
    model_gb = _BUNDLE_COPIES * bundle_bytes / 1e9
    if _holds(_SMALLEST_DEFAULT, model_gb, one_process=False):
        return
    need = f"Each process needs about {model_gb:.1f} GB for this bundle"
    if is_prime(options):
        _log.warning(f"{need}. If workers run out of memory, drop enable_prime.")
        return

    roomy = next((name for name in _ROOMY if _holds(name, model_gb, one_process=True)), _ROOMY[-1])
    machine = workers.machine_type = workers.machine_type or roomy
    if not has_mps(options) and not _holds(machine, model_gb, one_process=False):
        debug.add_experiment(ONE_PROCESS)  # whose threads share one model
    one_process = bool(debug.lookup_experiment(ONE_PROCESS))
    shape = f"{machine} with one process" + ("" if one_process else " for each vCPU")
    if _holds(machine, model_gb, one_process) is False:
        fix = (
            "Drop use_nvidia_mps" if has_mps(options) else "Give a --machine_type with more memory"
        )
        _log.warning(f"{need}, so {shape} will probably run out of memory. {fix}.")
    else:
        _log.info(f"{need}. Workers are {shape}.")


def _holds(machine: str, model_gb: float, one_process: bool) -> bool | None:
    """Whether a machine has the memory. None if its name does not tell."""
    if custom := re.search(r"custom-(\d+)-(\d+)", machine):
        vcpus, memory_gb = int(custom[1]), int(custom[2]) / 1024
    elif named := re.match(r"(\w+-(standard|highmem|highcpu))-(\d+)", machine):
        vcpus = int(named[3])
        memory_gb = vcpus * _GB_PER_VCPU.get(named[1], _GB_PER_VCPU[named[2]])
    else:
        return None
    return _SYSTEM_GB + vcpus * _BUCKET_GB + model_gb * (1 if one_process else vcpus) <= memory_gb
