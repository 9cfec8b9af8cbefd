"""Training and the job go on after a kill at any write. All outputs share test_outputs.py."""

import shutil
from contextlib import suppress
from itertools import count

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.pipeline import _job, _launch
from dien_batch.runs import Run

from cached_models import cache_models
from helpers import assert_same_scores, refusal, summary, visible
from writes import before_write, each_kill, forbid_swaps, is_over

with_and_without_overwrite = pytest.mark.parametrize("overwrite", [False, True])


@with_and_without_overwrite
def test_train(overwrite, plain_model, shop, tmp_path, quick_training, caplog):
    folder, settings = (
        tmp_path / "run",
        {"preset": "paper", "config": {"model": {"head_sizes": [4]}}},
    )

    def command():
        dien_batch.train(shop["events"][:60], folder, **settings, epochs=1, overwrite=overwrite)

    def weights(folder):
        return Run.load(Location.parse(folder)).model.head.output.weight

    command()
    new, old = weights(folder), weights(plain_model / "run")
    for _ in each_kill(command, folder, overwrite and plain_model / "run"):
        caplog.clear()
        with suppress(*[] if overwrite else [DienError]):
            found = weights(folder)
            assert torch.equal(found, new) or torch.equal(found, old)
            if (folder / "checkpoint.pt").exists():
                assert "is running or was stopped" in caplog.text
        if is_over(folder) and not overwrite:
            continue
        command()
        assert torch.equal(weights(folder), new)
        assert not any(name.startswith((".", "checkpoint")) for name in visible(folder))


@pytest.fixture(params=["swapped", "in place"])
def small_job(request, job, monkeypatch, tmp_path):
    if request.param == "in place":
        forbid_swaps(monkeypatch)
    monkeypatch.setattr(_launch, "_SPILL_BYTES", 0)
    cache_models(monkeypatch)
    return {**job, "buckets": 2, "output": tmp_path / "disk" / "out"}


def assert_nothing_else_is_left(folder):
    assert not [x for x in folder.iterdir() if "unfinished" in x.name or x.name.startswith(".")]
    assert list(folder.parent.iterdir()) == [folder]


def rows_seen_by_readers(folder):
    """None where a reader fails."""
    for read in (pq.read_table, lambda path: duckdb.read_parquet(str(path)).fetchall()):
        try:
            yield len(read(folder))
        except (OSError, pa.ArrowException, duckdb.Error):
            yield None


@with_and_without_overwrite
def test_score(overwrite, small_job, clean, tmp_path, request):
    folder, earlier = small_job["output"], tmp_path / "earlier"
    old = dien_batch.score(**small_job | {"output": earlier}, top_k=1)["counts"]["rows_written"]

    def command():
        dien_batch.score(**small_job, overwrite=overwrite)

    for _ in each_kill(command, folder, overwrite and earlier):
        seen = set(rows_seen_by_readers(folder))
        assert seen <= {old if overwrite else 0, len(clean), None}
        assert not (None in seen and overwrite and "swapped" in request.node.name)
        if (folder / "_SUCCESS").exists() and summary(folder) != summary(earlier):
            assert_same_scores(folder, clean)
        if overwrite and not (folder / "_SUCCESS").exists():
            assert "in place" in request.node.name
            assert "has not finished" in refusal("evaluate", folder)
        if overwrite:
            copy = shutil.copytree(folder.parent, tmp_path / "copy") / folder.name
            with pytest.raises(DienError, match="no history"):
                dien_batch.score(
                    **small_job | {"output": copy}, top_k=2, overwrite=True, max_cold_users=0
                )
            assert (copy / "_SUCCESS").exists()
            assert set(rows_seen_by_readers(copy)) == {summary(copy)["counts"]["rows_written"]}
            shutil.rmtree(copy.parent)
        if is_over(folder) and not overwrite:
            continue
        command()
        assert_same_scores(folder, clean)
        assert_nothing_else_is_left(folder)


@pytest.mark.parametrize("later", [{}, {"top_k": 2}], ids=["the same job", "another"])
def test_of_two_jobs_the_later_publishes_and_the_earlier_fails(later, small_job):
    job, folder = small_job | {"overwrite": True}, small_job["output"]
    dien_batch.score(**job, top_k=1)
    for number in count(2):  # before its first write, a job has not begun
        result = {}

        def overtake(is_now, result=result):
            if is_now and not _is_finished(folder):
                patch.undo()
                result.update(summary=dien_batch.score(**job, **later), files=visible(folder))

        with pytest.MonkeyPatch.context() as patch:
            before_write(patch, number, overtake)
            try:
                dien_batch.score(**job)
                message = None
            except DienError as error:
                message = str(error)
        if not result:
            assert number > 12
            return
        assert message.startswith("A later job has taken over")
        assert visible(folder) == result["files"]
        assert len(pq.read_table(folder)) == result["summary"]["counts"]["rows_written"]
        assert_nothing_else_is_left(folder)


def _is_finished(folder):
    """Whether the running job has published, and is only clearing up."""
    claim = folder / "_unfinished" / "job.json"
    return (folder / "_SUCCESS").exists() and summary(folder)["attempt"] in claim.read_text()


def test_a_twin_of_the_publishing_step_changes_nothing(small_job, clean, monkeypatch):
    real, folder = _job.Publish.process, small_job["output"]
    for number in count(1):
        twins = []

        def with_a_twin(step, receipts, number=number, twins=twins):
            with pytest.MonkeyPatch.context() as patch:
                before_write(
                    patch, number, lambda _: (patch.undo(), twins.append(real(step, receipts)))
                )
                real(step, receipts)

        monkeypatch.setattr(_job.Publish, "process", with_a_twin)
        dien_batch.score(**small_job, overwrite=True)
        assert_same_scores(folder, clean)
        assert (folder / "_SUCCESS").exists()
        if not twins:
            assert number > 12
            return
