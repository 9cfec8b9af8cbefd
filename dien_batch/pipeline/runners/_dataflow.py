"""Dataflow: filling in what a GPU job needs, and refusing what cannot work."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    WorkerOptions,
)

from dien_batch._errors import DienError, did_you_mean
from dien_batch._storage import Location
from dien_batch.pipeline.runners._remote import RemoteRunner
from dien_batch.scoring import Device, Hardware

# The machine for each number of cards.
_MACHINES = {
    "nvidia-l4": {
        1: "g2-standard-8",
        2: "g2-standard-24",
        4: "g2-standard-48",
        8: "g2-standard-96",
    },
    "nvidia-tesla-t4": {1: "n1-standard-8", 2: "n1-standard-16", 4: "n1-standard-32"},
    "nvidia-tesla-a100": {n: f"a2-highgpu-{n}g" for n in (1, 2, 4, 8)},
    "nvidia-a100-80gb": {n: f"a2-ultragpu-{n}g" for n in (1, 2, 4, 8)},
    "nvidia-h100-80gb": {n: f"a3-highgpu-{n}g" for n in (1, 2, 4, 8)},
}
_ONE_L4 = {f"g2-standard-{cores}" for cores in (4, 8, 12, 16, 32)}
_TOO_OLD = ("nvidia-tesla-k80", "nvidia-tesla-p4", "nvidia-tesla-p100", "nvidia-tesla-v100")
_ACCELERATOR = "worker_accelerator="
_ONE_PROCESS = "no_use_multiple_sdk_containers"
_DISK_GB = 50  # the image with CUDA does not fit the default disk
_FLEX_START = "provisioning_model:FLEX_START"
_ONLY_FLEX_START = {f"a3-highgpu-{n}g" for n in (1, 2, 4)}

# Memory in GB. A process peaks at 3 to 4 times its bundle's size, and the rest is a margin.
_BUNDLE_COPIES = 5
_SYSTEM_GB = 1
_BUCKET_GB = 1  # each vCPU scores one at a time
_GB_PER_VCPU = {"standard": 4, "highmem": 8, "n1-standard": 3.75, "n1-highmem": 6.5, "highcpu": 1}
_SMALLEST_DEFAULT = "n1-standard-1"
_ROOMY = [f"n2-highmem-{vcpus}" for vcpus in (4, 8, 16, 32, 64)]
_log = logging.getLogger(__name__)


class DataflowRunner(RemoteRunner):
    """Google's service, whose workers' machines the job may choose."""

    def __init__(self, flags: Sequence[str], hardware: Hardware, gpu: str | None) -> None:
        super().__init__(flags, hardware)
        cards = None if gpu is None else Gpu.parse(gpu)
        self.hardware = replace(hardware, device=_configure(self.options, cards, hardware.device))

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

    def fit_workers(self, bundle_bytes: int) -> None:
        fit_workers(self.options, bundle_bytes)

    def _run(self, pipeline: beam.Pipeline) -> None:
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


@dataclass(frozen=True)
class Gpu:
    """The cards of one worker."""

    name: str
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Gpu":
        """From `NAME` or `NAME:COUNT`."""
        name, _, count = text.partition(":")
        _refuse_old(name)
        if name not in _MACHINES:
            raise DienError(
                f"--gpu does not know {name!r}.{did_you_mean(name, _MACHINES)} It knows "
                f"{', '.join(_MACHINES)}; ask for another with --dataflow_service_options."
            )
        counts = list(map(str, _MACHINES[name]))
        if count and count not in counts:
            raise DienError(f"A worker cannot have {count} of {name}. Choose {', '.join(counts)}.")
        return cls(name, int(count or 1))

    @property
    def machine(self) -> str:
        return _MACHINES[self.name][self.count]

    @property
    def service_option(self) -> str:
        option = f"{_ACCELERATOR}type:{self.name};count:{self.count};install-nvidia-driver:latest"
        return f"{option};{_FLEX_START}" if self.machine in _ONLY_FLEX_START else option


def _configure(options: PipelineOptions, gpu: Gpu | None, device: Device) -> Device:
    """Fill in the options that the user left out, and return the device for the workers."""
    cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
    # Beam would guess these, and even make a bucket.
    for name in ("project", "region", "temp_location"):
        if not getattr(cloud, name):
            raise DienError(f"Dataflow needs --{name}. See docs/dataflow.md.")
    if workers.sdk_container_image and options.view_as(SetupOptions).sdk_location == "default":
        options.view_as(SetupOptions).sdk_location = "container"

    if gpu and not _accelerator(options):
        cloud.dataflow_service_options = [
            *(cloud.dataflow_service_options or []),
            gpu.service_option,
        ]
    if not _accelerator(options):
        if device == "cuda":
            raise DienError("--device cuda needs GPU workers. Add --gpu nvidia-l4.")
        return device
    if device == "cpu":
        raise DienError("--device cpu would leave the workers' GPUs idle. Drop one of the two.")
    _configure_gpu_workers(options)
    # A worker that cannot use its GPU must fail, and not run on a CPU at a GPU's price.
    return "cuda"


def fit_workers(options: PipelineOptions, bundle_bytes: int) -> None:
    """Give workers a shape that holds a bundle of this size. Each process loads its own."""
    workers, debug = options.view_as(WorkerOptions), options.view_as(DebugOptions)
    model_gb = _BUNDLE_COPIES * bundle_bytes / 1e9
    if _holds(_SMALLEST_DEFAULT, model_gb, one_process=False):
        return
    need = f"Each process needs about {model_gb:.1f} GB for this bundle"
    if "enable_prime" in _service_options(options):  # it takes no machine type
        _log.warning(f"{need}. If workers run out of memory, drop enable_prime.")
        return

    roomy = next((name for name in _ROOMY if _holds(name, model_gb, one_process=True)), _ROOMY[-1])
    machine = workers.machine_type = workers.machine_type or roomy
    has_mps = "use_nvidia_mps" in _accelerator(options)
    if not has_mps and not _holds(machine, model_gb, one_process=False):
        debug.add_experiment(_ONE_PROCESS)  # whose threads share one model
    one_process = bool(debug.lookup_experiment(_ONE_PROCESS))
    shape = f"{machine} with one process" + ("" if one_process else " for each vCPU")
    if _holds(machine, model_gb, one_process) is False:
        fix = "Drop use_nvidia_mps" if has_mps else "Give a --machine_type with more memory"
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


def _configure_gpu_workers(options: PipelineOptions) -> None:
    workers, debug = options.view_as(WorkerOptions), options.view_as(DebugOptions)
    accelerator = _accelerator(options)
    name, count = accelerator.get("type", ""), accelerator.get("count", "1")
    _refuse_old(name)
    if not workers.sdk_container_image:
        raise DienError(
            "GPU workers need an image with CUDA. Build beam_jobs/Dockerfile, and give it as "
            "--sdk_container_image."
        )
    if "install-nvidia-driver" not in accelerator:
        raise DienError("GPU workers need a driver. Add `;install-nvidia-driver:latest`.")
    if name in _MACHINES:
        fitting = Gpu.parse(f"{name}:{count}").machine
        workers.machine_type = workers.machine_type or fitting
        if not _fits(workers.machine_type, fitting):
            raise DienError(
                f"The machine type {workers.machine_type} does not go with {count} x {name}. "
                f"Use {fitting}, or leave --machine_type out."
            )
    if workers.machine_type in _ONLY_FLEX_START:
        _configure_flex_start(workers, accelerator)
    workers.disk_size_gb = workers.disk_size_gb or _DISK_GB

    if "use_nvidia_mps" not in accelerator:
        debug.add_experiment(_ONE_PROCESS)
    elif debug.lookup_experiment(_ONE_PROCESS):
        raise DienError(f"use_nvidia_mps needs several processes. Drop it, or {_ONE_PROCESS}.")


def _configure_flex_start(workers: WorkerOptions, accelerator: dict[str, str]) -> None:
    cause = f"Dataflow gets {workers.machine_type} machines only by Flex-start"
    if ":".join([*accelerator.items()][-1]) != _FLEX_START:
        raise DienError(f"{cause}. End worker_accelerator with `;{_FLEX_START}`.")
    if not workers.num_workers:
        raise DienError(f"{cause}, which has no autoscaling. Add --num_workers.")
    if workers.autoscaling_algorithm not in (None, "NONE"):
        raise DienError(f"{cause}, which has no autoscaling. Drop --autoscaling_algorithm.")
    workers.autoscaling_algorithm = "NONE"


def _fits(machine: str, usual: str) -> bool:
    """Whether a machine has the same cards as the usual one. Only an N1 takes them separately."""
    if usual.startswith("n1-"):
        return machine.startswith(("n1-", "custom-"))
    if usual.startswith("g2-") and machine.startswith("g2-custom-"):
        return True
    return machine == usual or {machine, usual} <= _ONE_L4


def _service_options(options: PipelineOptions) -> list[str]:
    """Dataflow also takes them as experiments."""
    given = options.view_as(GoogleCloudOptions).dataflow_service_options or []
    return [*given, *(options.view_as(DebugOptions).experiments or [])]


def _accelerator(options: PipelineOptions) -> dict[str, str]:
    """The settings in `worker_accelerator=type:NAME;count:N;...`, if it was given."""
    for option in _service_options(options):
        if option.startswith(_ACCELERATOR):
            tokens = option.removeprefix(_ACCELERATOR).split(";")
            return dict(token.partition(":")[::2] for token in tokens)
    return {}


def _refuse_old(name: str) -> None:
    if name in _TOO_OLD:
        raise DienError(f"{name} is too old for the worker image's CUDA libraries. Use nvidia-l4.")
