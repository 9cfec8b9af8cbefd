"""What Dataflow is asked to run, and what its workers get. A loopback server plays its API."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    WorkerOptions,
)
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from google.cloud.dataflow_v1beta3 import AutoscalingAlgorithm
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dien_batch import DienError
from dien_batch.cli._scoring import score
from dien_batch.pipeline import _plan
from dien_batch.pipeline.runners import _dataflow
from dien_batch.pipeline.runners._remote import build_worker_wheel
from dien_batch.scoring import Hardware
from dien_batch.scoring.engines import _devices

from cloud import BUCKET, json_api, names, read_remote, upload
from helpers import ROOT, assert_same_scores, cli, flags, refusal, write

IMAGE = "example.invalid/dien-worker:1"
L4 = "worker_accelerator=type:nvidia-l4;count:1;install-nvidia-driver:latest"
H100 = L4.replace("l4", "h100-80gb")
FLEX_START = "provisioning_model:FLEX_START"
MPS, PRIME = "use_nvidia_mps", "--dataflow_service_options=enable_prime"
HINT = L4.removeprefix("worker_")
ONE_PROCESS = "no_use_multiple_sdk_containers"
JOBS = ROOT / "beam_jobs"


@pytest.fixture
def dataflow(tmp_path):
    state = SimpleNamespace(requests=[], staging=tmp_path / "staging", refuse=False, end="DONE")
    state.staging.mkdir()

    def answer(method, path, body):
        if state.refuse:
            return 403, {"error": {"code": 403, "message": "The Dataflow API is not enabled"}}
        if method == "POST":
            assert path == "/v1b3/projects/my-project/locations/europe-west4/jobs"
            state.requests.append(body)
        return 200, {"id": "2024-job", "currentState": f"JOB_STATE_{state.end}"}

    with json_api(answer) as port:
        state.flags = [
            "--runner=DataflowRunner",
            "--project=my-project",
            "--region=europe-west4",
            "--no_auth",
            "--experiments=disable_logging_submission_environment",  # it runs `pip freeze`
            f"--dataflow_endpoint=http://localhost:{port}",
            f"--temp_location={tmp_path}/temp",
            f"--staging_location={state.staging}",
        ]
        yield state


def submit(dataflow, job, *words, **values):
    values = {**job, "device": None, **values}
    dataflow.said = cli("score", *dataflow.flags, "--no_wait_until_finish", *words, **values).output
    assert "2024-job" in dataflow.said
    environment = dataflow.requests[-1]["environment"]
    return environment, environment["workerPools"][0]


def staged(dataflow, pattern):
    [file] = dataflow.staging.rglob(pattern)
    return file


def staged_graph(dataflow):
    return beam_runner_api_pb2.Pipeline.FromString(staged(dataflow, "pipeline.pb").read_bytes())


def run_staged_graph(dataflow):
    """As the workers would, with nothing of the launcher's left."""
    graph = staged_graph(dataflow)
    for environment in graph.components.environments.values():
        environment.urn, environment.payload = "beam:env:embedded_python:v1", b""
        del environment.dependencies[:]
    FnApiRunner().run_via_runner_api(graph, PipelineOptions([])).wait_until_finish()


def wheel_requirements(dataflow):
    with zipfile.ZipFile(staged(dataflow, "*.whl")) as wheel:
        [name] = [name for name in wheel.namelist() if name.endswith("METADATA")]
        return re.findall(r"Requires-Dist: ([\w-]+)==", wheel.read(name).decode())


def test_gpu_fills_in_the_request(dataflow, gcs_job, monkeypatch):
    monkeypatch.setattr(_devices, "gpu_count", lambda: 0)
    environment, pool = submit(dataflow, gcs_job, f"--sdk_container_image={IMAGE}", gpu="nvidia-l4")
    assert environment["serviceOptions"] == [L4]
    assert ONE_PROCESS in environment["experiments"]
    assert pool["autoscalingSettings"]["maxNumWorkers"] == 8
    assert "GPU workers: at most 8, each with 1 x nvidia-l4" in dataflow.said
    assert (pool["machineType"], pool["diskSizeGb"]) == ("g2-standard-8", 50)
    assert [image["containerImage"] for image in pool["sdkHarnessContainerImages"]] == [IMAGE]
    assert wheel_requirements(dataflow) == []
    assert not list(dataflow.staging.rglob("pickled_main_session"))
    with pytest.raises(Exception, match="No NVIDIA GPU"):
        run_staged_graph(dataflow)  # a GPU job's worker never settles for the CPU


def test_explicit_options_win(dataflow, gcs_job, monkeypatch):
    own = "worker_accelerator=type:nvidia-tesla-t4;count:1;install-nvidia-driver;use_nvidia_mps"
    environment, pool = submit(
        dataflow,
        gcs_job,
        f"--sdk_container_image={IMAGE}",
        f"--dataflow_service_options={own}",
        "--machine_type=custom-6-32768",
        "--disk_size_gb=200",
        gpu="nvidia-l4",
    )
    assert environment["serviceOptions"] == [own]
    assert ONE_PROCESS not in environment["experiments"]
    assert (pool["machineType"], pool["diskSizeGb"]) == ("custom-6-32768", 200)

    def fail(hardware, *_):
        raise DienError(f"each has {hardware.gpu_bytes / 1e9:.1f} GB")

    monkeypatch.setattr(Hardware, "open_on_gpus", fail)
    with pytest.raises(Exception, match=r"each has 1\.7 GB"):  # 16 / 6, less CUDA's own
        run_staged_graph(dataflow)


def test_prime_gets_its_cards_as_a_hint(dataflow, gcs_job):
    words = f"--sdk_container_image={IMAGE}", PRIME
    environment, pool = submit(dataflow, gcs_job, *words, gpu="nvidia-l4")
    assert (environment["serviceOptions"], pool.get("machineType")) == (["enable_prime"], None)
    hints = [
        each.resource_hints for each in staged_graph(dataflow).components.environments.values()
    ]
    assert hints == [{"beam:resources:accelerator:v1": HINT.partition("=")[2].encode()}]


def planned(given, gpu, megabytes=1):
    """The runner, as it is just before it submits."""
    words = ["--project=p", "--region=r", "--temp_location=t", f"--sdk_container_image={IMAGE}"]
    runner = _dataflow.DataflowRunner([*words, *given.split()], Hardware(), gpu)
    runner.prepare_workers({}, megabytes * 10**6)
    return runner


@pytest.mark.parametrize(
    ("gpu", "given", "most"),
    [
        (None, "", None),
        (None, f"--resource_hints={HINT}", 8),
        ("nvidia-l4:4", "", 2),
        ("nvidia-l4", "--num_workers=20", 20),
        ("nvidia-l4", "--max_num_workers=50", 50),
    ],
)
def test_gpu_workers_have_a_limit(gpu, given, most):
    runner = planned(given, gpu)
    assert runner.options.view_as(WorkerOptions).max_num_workers == most
    assert runner.hardware.device == ("cuda" if most else "auto")
    assert runner.workers == 8 * (most or 2)


@pytest.mark.parametrize(
    ("given", "megabytes", "mps"),
    [("", 400, [MPS]), ("", 1500, []), (f"--experiments={ONE_PROCESS}", 1, [])],
)
def test_an_h100_is_fed_by_several_processes_if_it_holds_them(given, megabytes, mps):
    runner = planned(f"{given} --num_workers=1", "nvidia-h100-80gb", megabytes)
    asked = runner.options.view_as(GoogleCloudOptions).dataflow_service_options
    assert asked == [";".join([H100, *mps, FLEX_START])]
    assert bool(runner.options.view_as(DebugOptions).lookup_experiment(ONE_PROCESS)) != bool(mps)
    assert 1e9 < runner.hardware.gpu_bytes <= ((80 / 26 - 1.4) * 1e9 if mps else 6e9)


@pytest.mark.parametrize(("count", "is_flex"), [(4, True), (8, False)])
def test_few_h100s_come_by_flex_start(dataflow, gcs_job, count, is_flex):
    words = f"--sdk_container_image={IMAGE}", "--num_workers=3"
    environment, pool = submit(dataflow, gcs_job, *words, gpu=f"nvidia-h100-80gb:{count}")
    usual = H100.replace("count:1", f"count:{count}")
    assert environment["serviceOptions"] == [f"{usual};{FLEX_START}" if is_flex else usual]
    assert (pool["machineType"], pool["numWorkers"]) == (f"a3-highgpu-{count}g", 3)
    algorithm = pool["autoscalingSettings"].get("algorithm")
    assert algorithm == (AutoscalingAlgorithm.AUTOSCALING_ALGORITHM_NONE if is_flex else None)


@pytest.mark.parametrize(
    ("gigabytes", "given", "machine", "one_process", "warning"),
    [
        (0.3, "", None, False, ""),
        (1, "", "n2-highmem-4", False, ""),
        (2, "", "n2-highmem-4", True, ""),
        (6, "", "n2-highmem-8", True, ""),
        (1, "--machine_type=n1-standard-4", "n1-standard-4", True, ""),
        (2, "--machine_type=n2-custom-2-32768-ext", "n2-custom-2-32768-ext", False, ""),
        (2, "--machine_type=n1-standard-2", "n1-standard-2", True, "more memory"),
        (2, "--machine_type=m1-megamem-96", "m1-megamem-96", True, ""),
        (2, "--dataflow_service_options=enable_prime", None, False, "drop enable_prime"),
        (
            2,
            f"--machine_type=g2-standard-8 --dataflow_service_options={L4};use_nvidia_mps",
            "g2-standard-8",
            False,
            "Drop use_nvidia_mps",
        ),
    ],
)
def test_workers_hold_the_bundle(caplog, gigabytes, given, machine, one_process, warning):
    options = PipelineOptions(given.split())
    _dataflow.fit_workers(options, int(gigabytes * 1e9))
    assert options.view_as(WorkerOptions).machine_type == machine
    assert bool(options.view_as(DebugOptions).lookup_experiment(ONE_PROCESS)) == one_process
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_a_large_bundles_shape_reaches_the_request(dataflow, gcs_job, bundle, monkeypatch):
    size = sum(file.stat().st_size for file in bundle.iterdir())
    monkeypatch.setattr(_dataflow, "_BUNDLE_COPIES", 15e9 / size)
    environment, pool = submit(dataflow, gcs_job)
    assert pool["machineType"] == "n2-highmem-4"
    assert ONE_PROCESS in environment["experiments"]


def test_a_cpu_job_needs_no_image_and_finishes_without_its_launcher(dataflow, gcs_job, clean):
    environment, _ = submit(dataflow, gcs_job)
    assert not environment.get("serviceOptions")
    assert wheel_requirements(dataflow) == [
        "llvmlite",
        "numpy",
        "onnx",
        "pyarrow",
        "pydantic",
        "rich",
        "scipy",
        "threadpoolctl",
        "faiss-cpu",
        "onnxruntime",
    ]
    assert "_SUCCESS" not in names(gcs_job["output"])
    run_staged_graph(dataflow)
    assert "_SUCCESS" in names(gcs_job["output"])
    assert_same_scores(read_remote(gcs_job["output"]), clean)


def test_the_graph_holds_neither_the_bundle_nor_the_files(
    dataflow, gcs_job, shop, tmp_path, monkeypatch
):
    submit(dataflow, gcs_job)
    size = staged(dataflow, "pipeline.pb").stat().st_size
    assert size + len(json.dumps(dataflow.requests[0])) < 200_000

    monkeypatch.setattr(_plan, "READ_ROWS", 1)
    write(tmp_path / "many", **{f"{row}": shop["candidates"][row : row + 1] for row in range(12)})
    submit(dataflow, gcs_job, candidates=upload(tmp_path / "many", gcs_job["output"] + "-many"))
    assert staged(dataflow, "pipeline.pb").stat().st_size < size + 300


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu=nvidia-l4"], "--sdk_container_image"),
        (["--gpu=nvidia-l5"], "Did you mean 'nvidia-l4'"),
        (["--gpu=nvidia-l4:3"], "Choose 1, 2, 4, 8"),
        (["--gpu=nvidia-tesla-v100"], "too old"),
        (["--gpu=nvidia-l4", "--device=cpu"], "idle"),
        (["--device=cuda"], "Add --gpu"),
        (["--gpu=nvidia-l4", "IMAGE", "--machine_type=n1-standard-4"], "Use g2-standard-8"),
        (
            [
                "IMAGE",
                f"--dataflow_service_options={L4};use_nvidia_mps",
                f"--experiments={ONE_PROCESS}",
            ],
            "several processes",
        ),
        (["IMAGE", f"--dataflow_service_options={L4};{MPS}".replace(":1", ":2")], "one card"),
        (
            ["IMAGE", f"--dataflow_service_options={L4};{MPS}", "--machine_type=g2-standard-32"],
            "no room",
        ),
        (["IMAGE", PRIME, f"--resource_hints={HINT};{MPS}"], "not in Prime"),
        (["IMAGE", PRIME, f"--dataflow_service_options={L4}"], "a hint too"),
        ([f"--resource_hints={HINT}"], "--sdk_container_image"),
        (["--gpu=nvidia-l4", "--runner=DirectRunner"], "--device cuda"),
        (["--gpu=nvidia-l4:2", "IMAGE", "--machine_type=g2-standard-8"], "Use g2-standard-24"),
        (["--gpu=nvidia-a100-80gb", "IMAGE", "--machine_type=a2-highgpu-1g"], "a2-ultragpu-1g"),
        (["IMAGE", f"--dataflow_service_options={L4.rpartition(';')[0]}"], "need a driver"),
        (["--gpu=nvidia-h100-80gb:2", "IMAGE"], "Add --num_workers"),
        (["IMAGE", f"--dataflow_service_options={H100}"], f"with `;{FLEX_START}`"),
        (["IMAGE", f"--dataflow_service_options={H100};{FLEX_START};use_nvidia_mps"], "End"),
        (
            [
                "--gpu=nvidia-h100-80gb",
                "IMAGE",
                "--num_workers=2",
                "--autoscaling_algorithm=THROUGHPUT_BASED",
            ],
            "Drop --autoscaling_algorithm",
        ),
        (["--gpu=nvidia-h100-80gb", "IMAGE", "--num_workers=2", PRIME], "no right fitting"),
        (["IMAGE", f"--dataflow_service_options={L4};{FLEX_START}"], "Add --num_workers"),
        ([f"--sdk_container_image={IMAGE}-beam-2.1.0"], "has Beam 2.1.0"),
        (["--sdk_container_image=apache/beam_python3.11_sdk:2.1.0"], "has Beam 2.1.0"),
        ([f"--histories=s3://{BUCKET}/events"], "no AWS credentials"),
        (["--streaming"], "batch job"),
        (["--region="], "needs --region"),
        (["--histories=events.parquet"], "on this machine"),
    ],
)
def test_a_wrong_combination_is_refused_before_submission(dataflow, gcs_job, words, message):
    words = [f"--sdk_container_image={IMAGE}" if word == "IMAGE" else word for word in words]
    own = flags(**{**gcs_job, "device": None})
    assert message in refusal("score", *dataflow.flags, *own, *words)
    assert dataflow.requests == []
    assert names(gcs_job["output"]) == []


def test_the_services_refusal_and_a_job_that_did_not_publish_are_errors(dataflow, gcs_job):
    assert "without publishing" in refusal("score", *dataflow.flags, **gcs_job)
    dataflow.refuse = True
    assert "API is not enabled" in refusal("score", *dataflow.flags, **gcs_job)


def test_a_job_that_the_service_fails_is_one_message(dataflow, gcs_job):
    dataflow.end = "FAILED"
    assert "The job failed: Dataflow pipeline failed" in refusal(
        "score", *dataflow.flags, **gcs_job
    )


def test_another_beam_than_the_images_default_must_be_named_in_its_tag(monkeypatch):
    monkeypatch.setattr(_dataflow.beam, "__version__", "2.99.0")
    _dataflow.require_same_beam(f"{IMAGE}-beam-2.99.0")
    with pytest.raises(DienError, match=r"BEAM_VERSION=2\.99\.0"):
        _dataflow.require_same_beam(IMAGE)


def test_the_template_takes_its_parameters_and_writes_the_job(
    dataflow, gcs_job, tmp_path, monkeypatch
):
    given = {**gcs_job, "top_k": 2, "overwrite": "true", "exclude_seen": "false", "users": ""}
    given |= {"column": "score=p,rank=r", "template_location": tmp_path / "job.json"}
    words = [f"--{name}={value}" for name, value in given.items()]
    monkeypatch.setattr(sys, "argv", ["template.py", *dataflow.flags, *words])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(JOBS / "template.py"), run_name="__main__")
    assert dataflow.requests == []
    assert "environment" in json.loads((tmp_path / "job.json").read_text())
    run_staged_graph(dataflow)
    table = read_remote(gcs_job["output"])
    assert (table.column_names[-2:], max(table["r"].to_pylist())) == (["p", "r"], 2)


def test_the_template_and_the_image_follow_the_code():
    listed = {
        each["name"] for each in json.loads((JOBS / "metadata.json").read_text())["parameters"]
    }
    options = [option.opts[0] for option in score.params if isinstance(option, click.Option)]
    assert listed == {name[2:].replace("-", "_") for name in options} | {"sdk_container_image"}
    beam = re.search(r"ARG BEAM_VERSION=(\S+)", image := (JOBS / "Dockerfile").read_text())[1]
    assert beam == _dataflow.DEFAULT_BEAM
    assert '"apache-beam[gcp]==${BEAM_VERSION}"' in image
    runtime = re.search(r"onnxruntime-gpu==\S+", (JOBS / "cuda13-constraints.txt").read_text())[0]
    assert {f"apache-beam=={beam}", runtime} < set((ROOT / "constraints.txt").read_text().split())


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_the_documented_commands_pass_whole_words(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    stand_ins = f"""
        record() {{ printf '%s\\t' "$@" >> calls; echo >> calls; }}
        pip() {{ record pip "$@"; }}
        docker() {{ record docker "$@"; }}
        gcloud() {{ record gcloud "$@"; echo example.invalid/dien; }}
        python() {{ if [ "$1" = -c ]; then '{sys.executable}' "$@"; else record python "$@"; fi; }}
    """
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/dataflow.md").read_text(), re.DOTALL)
    command = [shutil.which(shell), "-euc", "\n".join([stand_ins, *blocks])]
    # With no PATH, a command that has no stand-in fails.
    subprocess.run(command, cwd=tmp_path, env={"PATH": tmp_path, "LAUNCHER": "x"}, check=True)
    calls = [line.split("\t")[:-1] for line in (tmp_path / "calls").read_text().splitlines()]
    assert not [word for call in calls for word in call if " " in word]
    jobs = [call for call in calls if call[:2] == ["python", "beam_jobs/score.py"]]
    assert {"--runner=DataflowRunner" in call for call in jobs} == {True}
    account = "--service_account_email=dien-workers@my-project.iam.gserviceaccount.com"
    assert {account in call for call in jobs} == {True}
    [grant] = [call for call in calls if "--role=roles/storage.objectAdmin" in call]
    assert "gs://my-project-dien" in grant
    images = [call for call in calls if "beam_jobs/Dockerfile" in call]
    assert {f"BEAM_VERSION={distribution('apache-beam').version}" in x for x in images} == {True}
    assert {f"PYTHON_VERSION=3.{sys.version_info.minor}" in call for call in images} == {True}


def installed_with(requirements):
    """The distributions that installing these would bring."""
    pending, seen = list(map(Requirement, requirements)), set()
    while pending:
        wanted = pending.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, distribution(wanted.name).requires or [])
                pending += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


@pytest.mark.skipif(sys.platform != "linux", reason="the worker image is Linux")
def test_the_job_runs_with_only_the_worker_images_packages(job, clean, tmp_path):
    lines = (JOBS / "worker-requirements.txt").read_text().splitlines()
    packages = installed_with(line for line in lines if not line.startswith("#"))
    assert not packages & {"torch", "onnxscript", "scikit-learn", "matplotlib"}
    site = tmp_path / "site"
    with zipfile.ZipFile(build_worker_wheel(tmp_path, with_requirements=False)) as wheel:
        wheel.extractall(site)
    for package in map(distribution, packages):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(Path(package.locate_file(top)))

    command = [sys.executable, "-S", JOBS / "score.py", *flags(**job)]
    result = subprocess.run(command, env={"PYTHONPATH": site}, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert_same_scores(job["output"], clean)
