import gc
import os
import sys
from functools import partial

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # so training forks only where a test asks it to
os.environ["TORCH_FAKE_TENSOR_DISPATCH_CACHE"] = "0"  # with symbolic shapes it slows an export

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, Phase, settings

import dien_batch
from dien_batch.pipeline import _plan

from cloud import BUCKET, gcs_emulator, s3_server, uploaded_job
from helpers import RICH_FEATURES, aisle_tables, lively_run, rich_tables, shop_tables, store, write
from quick import limit_queries, skip_report

collect_ignore = [] if sys.version_info < (3, 12) else ["plugins"]  # it needs 3.11
torch.set_num_threads(1)  # the test models are too small to gain from more
gc.set_threshold(20_000, 10, 100)  # an export allocates so much that collecting takes a tenth of it
settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
SLOWEST_FILES = ["kills", "outputs", "backtest_schedule", "backtest", "dask", "learning", "parity"]


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker ends up waiting for one of them."""
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def built_once(tmp_path_factory, worker_id):
    """Gives a named folder, which `build` fills in the first worker that asks for it."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def folder_of(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                build(folder := tmp_path_factory.mktemp(name))
                folder.rename(root / name)
        return root / name

    return folder_of


@pytest.fixture(scope="session")
def shop():
    return shop_tables()


@pytest.fixture(scope="session")
def paths(shop, tmp_path_factory):
    return write(tmp_path_factory.mktemp("shop"), **shop)


def paths_in(folder):
    return {path.stem: path for path in folder.iterdir()}


@pytest.fixture(scope="session")
def plain_model(paths, built_once):
    """A run and a bundle of the paper's model, with one item feature."""
    tables = {name: paths[name] for name in ("events", "items")}
    return built_once("plain", partial(store, lively_run(tables, features={"item": ["category"]})))


@pytest.fixture(scope="session")
def full_model(paths, built_once):
    """A run and a bundle with every kind of feature."""
    run = lively_run(paths, features={"user_id": True}, embedding_size=4)
    return built_once("full", partial(store, run))


@pytest.fixture(scope="session")
def rich(built_once):
    """The paths of `rich_tables`, and of an untrained default model that uses all they hold."""

    def build(folder):
        paths = write(folder, **rich_tables())
        store(lively_run(paths, "default", RICH_FEATURES, embedding_size=8), folder)

    return paths_in(built_once("rich", build))


@pytest.fixture(scope="session")
def aisles(built_once):
    """The paths of a generated log, and of the default model trained on it."""

    def build(folder):
        paths = write(folder, **aisle_tables())
        dien_batch.train(paths["events"], folder / "run", items=paths["items"], epochs=3)
        dien_batch.export(folder / "run", folder / "bundle")

    return paths_in(built_once("aisles", build))


@pytest.fixture(scope="session")
def bundle(plain_model):
    return plain_model / "bundle"


@pytest.fixture(scope="session")
def scorer(bundle):
    return dien_batch.Scorer(bundle, device="cpu")


@pytest.fixture(scope="session")
def clean(scorer, shop):
    """The shop's candidates, scored from clean tables."""
    return scorer.score(shop["candidates"], shop["events"]).scored


@pytest.fixture
def job(bundle, paths, tmp_path):
    """The flags of a scoring job over the shop."""
    return {
        "model": bundle,
        "candidates": paths["candidates"],
        "histories": paths["events"],
        "output": tmp_path / "out",
        "device": "cpu",
    }


@pytest.fixture
def quick_training(monkeypatch):
    skip_report(monkeypatch)
    limit_queries(monkeypatch, 200)


@pytest.fixture
def many_buckets(monkeypatch):
    monkeypatch.setattr(_plan, "_BUCKET_ROWS", (200, 200))


@pytest.fixture(scope="session")
def object_stores(tmp_path_factory):
    """Both stores, with the environment pointing at them and at nothing else."""
    with (
        gcs_emulator(tmp_path_factory.mktemp("gcs")) as gcs,
        s3_server(tmp_path_factory.mktemp("s3")) as s3,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in (gcs | s3).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def gcs_job(object_stores, job, tmp_path):
    return uploaded_job(job, f"gs://{BUCKET}/{tmp_path.name}")
