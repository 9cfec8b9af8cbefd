"""Each command, killed at each of its writes in turn, and overtaken at each by a later job."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from without_beam import skip_beam

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.onnx_export import _export
from dien_batch.pipeline import _job, _stages
from dien_batch.runs import Run
from dien_batch.scoring import Bundle

from helpers import assert_same_scores, refusal, summary, visible

WRITES = {Location: ["move_to", "copy_to", "delete", "delete_folder"], Path: ["rename"]}
with_and_without_overwrite = pytest.mark.parametrize("overwrite", [False, True])


class KilledError(Exception):
    pass


def before_write(patch, number, action):
    """From the write of that number on, first call `action` with whether it is that very one."""
    calls, begun = count(1), []

    def watched(real):
        def write(place, *arguments):
            # Trying whether a folder can be written changes nothing in it.
            is_probe = place.name.endswith(".tmp") and not arguments and not begun
            if place.exists() and not is_probe and (call := next(calls)) >= number:
                begun.append(call)
                action(call == number)
            return real(place, *arguments)

        return write

    for owner, names in WRITES.items():
        for name in names:
            patch.setattr(owner, name, watched(getattr(owner, name)))


def kill(_):
    """Nothing is written or cleaned up from here on, as after a real kill."""
    raise KilledError


def each_kill(command, folder, earlier):
    """Yield once after each kill. The last run is not killed."""
    for number in count(1):
        shutil.rmtree(folder, ignore_errors=True)
        if earlier:
            shutil.copytree(earlier, folder)
        with pytest.MonkeyPatch.context() as patch:
            before_write(patch, number, kill)
            try:
                command()
            except KilledError:
                pass
            else:
                assert number > 8
                return
        yield


def is_over(folder, work):
    """A kill may come after all work, but before its empty folder is removed."""
    return not any((folder / work).glob("*")) and not (folder / "checkpoint.pt").exists()


@with_and_without_overwrite
def test_export(overwrite, plain_model, full_model, tmp_path, monkeypatch):
    folder, new = tmp_path / "bundle", Bundle.load(Location.parse(plain_model / "bundle"))
    old = Bundle.load(Location.parse(full_model / "bundle"))
    monkeypatch.setattr(_export, "export_graph", lambda *_: new.graph)
    monkeypatch.setattr(_export, "measure_parity", lambda *_: new.manifest.parity)

    def command():
        dien_batch.export(plain_model / "run", folder, overwrite=overwrite)

    opened = []
    for _ in each_kill(command, folder, overwrite and full_model / "bundle"):
        with suppress(*[] if overwrite else [DienError]):
            opened.append(Bundle.load(Location.parse(folder)).graph.model)
        if not is_over(folder, ".unfinished"):
            command()
        assert Bundle.load(Location.parse(folder)).manifest == new.manifest
        assert not any(name.startswith(".") for name in visible(folder))
    before, after = old.graph.model, new.graph.model
    assert opened == [before] * opened.count(before) + [after] * opened.count(after)
    assert set(opened) == ({before, after} if overwrite else {after})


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
        command()
        assert torch.equal(weights(folder), new)
        assert not any(name.startswith((".", "checkpoint")) for name in visible(folder))


@pytest.fixture(params=["swapped", "in place"])
def small_job(request, job, monkeypatch, tmp_path):
    def link(*_):
        raise OSError(errno.EXDEV, "as across a mount point")

    if request.param == "in place":
        monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr(_job, "_SPILL_BYTES", 0)
    skip_beam(monkeypatch)
    return {**job, "buckets": 2, "output": tmp_path / "disk" / "out"}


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
        assert set(rows_seen_by_readers(folder)) <= {old if overwrite else 0, len(clean), None}
        if (folder / "_SUCCESS").exists() and summary(folder) != summary(earlier):
            assert_same_scores(folder, clean)
        if overwrite and folder.exists() and not (folder / "_SUCCESS").exists():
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
        command()
        assert_same_scores(folder, clean)
        assert not (folder / "_unfinished").exists()
        assert list(folder.parent.iterdir()) == [folder]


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
        assert not (folder / "_unfinished").exists()
        assert list(folder.parent.iterdir()) == [folder]


def _is_finished(folder):
    """Whether the running job has published, and is only clearing up."""
    claim = folder / "_unfinished" / "job.json"
    return (folder / "_SUCCESS").exists() and summary(folder)["attempt"] in claim.read_text()


def test_a_twin_of_the_publishing_step_changes_nothing(small_job, clean, monkeypatch):
    real, folder = _stages.Publish.process, small_job["output"]
    for number in count(1):
        twins = []

        def with_a_twin(step, receipts, number=number, twins=twins):
            with pytest.MonkeyPatch.context() as patch:
                before_write(
                    patch, number, lambda _: (patch.undo(), twins.append(real(step, receipts)))
                )
                real(step, receipts)

        monkeypatch.setattr(_stages.Publish, "process", with_a_twin)
        dien_batch.score(**small_job, overwrite=True)
        assert_same_scores(folder, clean)
        assert (folder / "_SUCCESS").exists()
        if not twins:
            assert number > 12
            return


def test_a_full_disk_is_named_and_spares_the_earlier_bundle(plain_model, tmp_path, monkeypatch):
    folder = shutil.copytree(plain_model / "bundle", tmp_path / "bundle")
    before = visible(folder)

    def move_to(*_):
        raise OSError(28, "No space left on device")

    stored = Bundle.load(Location.parse(folder))
    monkeypatch.setattr(_export, "export_graph", lambda *_: stored.graph)
    monkeypatch.setattr(_export, "measure_parity", lambda *_: stored.manifest.parity)
    monkeypatch.setattr(Location, "move_to", move_to)
    message = refusal("export", plain_model / "run", output=folder, overwrite=True)
    assert f"Cannot write {folder}" in message
    assert "No space left" in message
    assert visible(folder) == before
