"""Dataflow's GPU workers: filling in what they need, and refusing what cannot work."""

import logging
import re
from dataclasses import dataclass

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)

from dien_batch._errors import DienError, did_you_mean
from dien_batch.scoring import Hardware

ONE_PROCESS = "no_use_multiple_sdk_containers"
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
_CARD_GB = {
    "nvidia-l4": 24,
    "nvidia-tesla-t4": 16,
    "nvidia-tesla-a100": 40,
    "nvidia-a100-80gb": 80,
    "nvidia-h100-80gb": 80,
}
_VCPUS = {"a2-highgpu-1g": 12, "a2-ultragpu-1g": 12, "a3-highgpu-1g": 26}  # others say it
_CUDA_GB, _LEAST_CALLS_GB = 1, 1  # GPU memory of each process: CUDA's, and the calls'
_ONE_L4 = {f"g2-standard-{cores}" for cores in (4, 8, 12, 16, 32)}
_TOO_OLD = ("nvidia-tesla-k80", "nvidia-tesla-p4", "nvidia-tesla-p100", "nvidia-tesla-v100")
_SERVICE_OPTION, _HINT = "worker_accelerator=", "accelerator="
_DRIVER = "install-nvidia-driver:latest"
_MPS = "use_nvidia_mps"
_FLEX_START = "provisioning_model:FLEX_START"
_ONLY_FLEX_START = {f"a3-highgpu-{n}g" for n in (1, 2, 4)}
_DISK_GB = 50  # the image with CUDA does not fit the default disk
_MAX_CARDS = 8  # left alone, Dataflow scales a batch job to 2,000 workers
_log = logging.getLogger(__name__)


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

    def ask_for(self, options: PipelineOptions) -> None:
        cloud, standard = options.view_as(GoogleCloudOptions), options.view_as(StandardOptions)
        cards = f"type:{self.name};count:{self.count};{_DRIVER}"
        cards += f";{_FLEX_START}" if self.machine in _ONLY_FLEX_START else ""
        if _takes_hints(options):
            standard.resource_hints = [*standard.resource_hints, _HINT + cards]
        else:
            given = cloud.dataflow_service_options or []
            cloud.dataflow_service_options = [*given, _SERVICE_OPTION + cards]


def accelerator(options: PipelineOptions) -> dict[str, str]:
    """The settings in `type:NAME;count:N;...`, if the options ask for cards."""
    for option in (*_service_options(options), *options.view_as(StandardOptions).resource_hints):
        if option.startswith(_SERVICE_OPTION) and _takes_hints(options):
            raise DienError(
                "With Dataflow Prime or resource hints, cards are a hint too. In place of "
                f"worker_accelerator, give --gpu or --resource_hints={_HINT}type:..."
            )
        if option.startswith((_SERVICE_OPTION, _HINT)):
            tokens = option.partition("=")[2].split(";")
            return dict(token.partition(":")[::2] for token in tokens)
    return {}


def has_mps(options: PipelineOptions) -> bool:
    return _MPS in accelerator(options)


def is_prime(options: PipelineOptions) -> bool:
    """Prime chooses the machines itself."""
    return "enable_prime" in _service_options(options)


def configure_gpu_workers(options: PipelineOptions) -> None:
    workers, settings = options.view_as(WorkerOptions), accelerator(options)
    name, count = settings.get("type", ""), settings.get("count", "1")
    _refuse_old(name)
    if not (count.isdecimal() and int(count)):
        raise DienError(f"A worker cannot have {count!r} cards. Give a count of 1 or more.")
    if not workers.sdk_container_image:
        raise DienError(
            "GPU workers need an image with CUDA. Build beam_jobs/Dockerfile, and give it as "
            "--sdk_container_image."
        )
    if "install-nvidia-driver" not in settings:
        raise DienError(f"GPU workers need a driver. Add `;{_DRIVER}`.")
    if name in _MACHINES:
        _choose_machine(options, Gpu.parse(f"{name}:{count}"))
    if name == "nvidia-tesla-t4":
        _log.warning("Dataflow ends the T4 on 1 August 2027. Move to --gpu nvidia-l4.")
    if settings.get("provisioning_model") == "FLEX_START":
        _configure_flex_start(options)
    workers.disk_size_gb = workers.disk_size_gb or _DISK_GB

    if _MPS in settings and (int(count) > 1 or is_prime(options)):
        raise DienError(
            f"Dataflow has {_MPS} only for one card a worker, and not in Prime. Drop it."
        )
    if _MPS in settings and options.view_as(DebugOptions).lookup_experiment(ONE_PROCESS):
        raise DienError(f"{_MPS} needs several processes. Drop it, or {ONE_PROCESS}.")

    most, flag = workers.num_workers, "--num_workers"
    if not most or workers.autoscaling_algorithm != "NONE":
        usual = max(_MAX_CARDS // int(count), workers.num_workers or 1)
        workers.max_num_workers = workers.max_num_workers or usual
        most, flag = workers.max_num_workers, "--max_num_workers"
    _log.info(f"GPU workers: at most {most}, each with {count} x {name}. {flag} changes that.")


def share_card(options: PipelineOptions, ours: Gpu | None, bundle_bytes: int) -> int:
    """Choose a worker's processes, and return the bytes of a card that each has for its calls.

    Args:
        ours: the cards, unless the user's own options name them.
    """
    cloud, debug = options.view_as(GoogleCloudOptions), options.view_as(DebugOptions)
    spare_gb = _card_gb_for_each_vcpu(options) - _CUDA_GB - bundle_bytes / 1e9
    may_share = not (_takes_hints(options) or debug.lookup_experiment(ONE_PROCESS))
    # Only an H100 needs several processes to keep it busy.
    if ours == Gpu("nvidia-h100-80gb") and may_share and spare_gb >= _LEAST_CALLS_GB:
        cloud.dataflow_service_options = [
            each.replace(_DRIVER, f"{_DRIVER};{_MPS}") for each in cloud.dataflow_service_options
        ]
    if not has_mps(options):
        debug.add_experiment(ONE_PROCESS)
        return Hardware.gpu_bytes
    if spare_gb < _LEAST_CALLS_GB:
        raise DienError(
            f"With {_MPS}, the card would hold this bundle once for each vCPU, and has no room "
            "for that. Drop it, or give a --machine_type with fewer vCPUs."
        )
    _log.info("A process for each vCPU shares the card, through MPS.")
    return int(min(spare_gb * 1e9, Hardware.gpu_bytes))


def _card_gb_for_each_vcpu(options: PipelineOptions) -> float:
    """Infinite for a card that is not known."""
    machine = options.view_as(WorkerOptions).machine_type or ""
    named = re.search(r"(?:custom|standard|highmem|highcpu)-(\d+)", machine)
    vcpus = int(named[1]) if named else _VCPUS.get(machine, 1)
    return _CARD_GB.get(accelerator(options).get("type", ""), float("inf")) / vcpus


def _choose_machine(options: PipelineOptions, gpu: Gpu) -> None:
    workers = options.view_as(WorkerOptions)
    if not is_prime(options):
        workers.machine_type = workers.machine_type or gpu.machine
    if workers.machine_type and not _fits(workers.machine_type, gpu.machine):
        raise DienError(
            f"The machine type {workers.machine_type} does not go with {gpu.count} x {gpu.name}. "
            f"Use {gpu.machine}, or leave --machine_type out."
        )
    is_last = ":".join([*accelerator(options).items()][-1]) == _FLEX_START
    if gpu.machine in _ONLY_FLEX_START and not is_last:
        raise DienError(
            f"Dataflow gets {gpu.machine} machines only by Flex-start. End the accelerator with "
            f"`;{_FLEX_START}`."
        )


def _configure_flex_start(options: PipelineOptions) -> None:
    """Workers that come by Flex-start have no autoscaling and take no resource hints."""
    workers, cause = options.view_as(WorkerOptions), "These workers come by Flex-start, which"
    if _takes_hints(options):
        raise DienError(
            f"{cause} has no right fitting, so it takes neither resource hints nor Dataflow "
            "Prime. Drop them, or choose a card that needs no Flex-start."
        )
    if not workers.num_workers:
        raise DienError(f"{cause} has no autoscaling. Add --num_workers.")
    if workers.autoscaling_algorithm not in (None, "NONE"):
        raise DienError(f"{cause} has no autoscaling. Drop --autoscaling_algorithm.")
    workers.autoscaling_algorithm = "NONE"


def _fits(machine: str, usual: str) -> bool:
    """Whether a machine has the same cards as the usual one. Only an N1 takes them separately."""
    if usual.startswith("n1-"):
        return machine.startswith(("n1-", "custom-"))
    if usual.startswith("g2-") and machine.startswith("g2-custom-"):
        return True
    return machine == usual or {machine, usual} <= _ONE_L4


def _takes_hints(options: PipelineOptions) -> bool:
    """Whether cards must be asked for as a resource hint, and not as a service option."""
    return is_prime(options) or bool(options.view_as(StandardOptions).resource_hints)


def _service_options(options: PipelineOptions) -> list[str]:
    """Dataflow also takes them as experiments."""
    given = options.view_as(GoogleCloudOptions).dataflow_service_options or []
    return [*given, *(options.view_as(DebugOptions).experiments or [])]


def _refuse_old(name: str) -> None:
    if name in _TOO_OLD:
        raise DienError(f"{name} is too old for the worker image's CUDA libraries. Use nvidia-l4.")
