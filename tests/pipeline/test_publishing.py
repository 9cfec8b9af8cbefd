"""The output is never half done: overwriting, failures, kills and repeats."""

import os
import shutil
import signal
import stat
import threading
from itertools import count

import numpy as np
import pyarrow.parquet as pq
import pytest
from killer import score_until

from dien_batch import Options
from dien_batch.pipeline import _job
from dien_batch.pipeline.sinks import Writers

from helpers import (
    ROOT,
    assert_same_scores,
    cli,
    flags,
    refusal,
    replace,
    summary,
    visible,
    write,
)

pytestmark = pytest.mark.usefixtures("many_buckets")
ONE_WORKER = "--direct_num_workers=1"


def assert_finished(folder, expected):
    assert_same_scores(folder, expected)
    others = {file.name for file in folder.iterdir() if file.suffix != ".parquet"}
    assert others == {"_SUCCESS", "_summary.json"}


def fail_on_call(monkeypatch, owner, name, number, error):
    real, calls = getattr(owner, name), count(1)

    def failing(*args):
        if next(calls) == number:
            raise error
        return real(*args)

    monkeypatch.setattr(owner, name, failing)


def test_a_result_is_replaced_only_on_request_and_leaves_nothing_stale(job, shop, clean, tmp_path):
    users = [None, *shop["candidates"]["user_id"].to_pylist()[1:]]
    cli(
        "score",
        **job | write(tmp_path / "old", candidates=replace(shop["candidates"], user_id=[users])),
    )
    old = visible(job["output"])
    assert any(name.startswith("_rejected/") for name in old)
    job |= write(tmp_path, candidates=shop["candidates"][:3])
    assert "--overwrite" in refusal("score", **job)
    assert visible(job["output"]) == old
    assert "would be lost" in refusal("score", **job, overwrite=True)
    assert visible(job["output"]) == old
    cli("score", **job, overwrite=True, max_shrinkage=1)
    assert_finished(job["output"], clean[:3])


def test_files_of_others_are_never_deleted(job):
    cli("score", **job)
    theirs = [
        job["output"] / name for name in ("_notes.txt", "_rejected/mine.pq", "part-00000.parquet")
    ]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    assert "'part-00000.parquet', which dien-batch did not write" in refusal(
        "score", **job, overwrite=True
    )
    theirs.pop().unlink()
    cli("score", **job, overwrite=True)
    assert [file.read_text() for file in theirs] == ["mine", "mine"]


def test_a_swap_keeps_the_link_the_mode_and_the_owner(job, clean, tmp_path):
    real = shutil.copytree(ROOT / "tests/formats/1/scored", tmp_path / "disk" / "real [1]")
    job["output"].symlink_to(real)
    owner = (12, 34) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    real.chmod(0o2750)
    before = real.stat()
    assert "--overwrite" in refusal("score", **job)
    cli("score", **job, overwrite=True)
    assert job["output"].is_symlink()
    assert_finished(real, clean)
    after = real.stat()
    assert after.st_ino != before.st_ino
    assert (stat.S_IMODE(after.st_mode), after.st_uid, after.st_gid) == (0o2750, *owner)
    assert list(real.parent.iterdir()) == [real]


def test_the_working_directory_stays_what_it_is(job, clean, monkeypatch):
    job["output"].mkdir()
    monkeypatch.chdir(job["output"])
    cli("score", **job | {"output": "."})
    assert "_SUCCESS" in os.listdir()
    assert_finished(job["output"], clean)


def test_an_output_that_cannot_be_written_is_refused_before_any_work(job):
    job["output"].touch()
    assert "is a file" in refusal("score", **job)
    assert "Cannot write to" in refusal("score", **job | {"output": job["output"] / "below"})


@pytest.mark.parametrize(
    ("moment", "overwrite", "reused"),
    [
        ("after shuffle/", True, "none"),
        ("before 00003-", True, "some"),
        ("before 00004-", None, "some"),
        ("after part-00002", True, "all"),
        ("after new/_summary.json", None, "all"),
        ("before new/_SUCCESS", True, "all"),
        ("after new/_SUCCESS", None, "all"),
    ],
)
def test_after_a_kill_the_same_command_finishes(moment, overwrite, reused, job, clean, tmp_path):
    out, job["overwrite"] = job["output"], overwrite
    if overwrite:
        shutil.copytree(ROOT / "tests/formats/2/scored", out)
    old, words = visible(out), [ONE_WORKER, *flags(**job)]
    assert score_until(moment, signal.SIGKILL, words, tmp_path / "errors") == -signal.SIGKILL
    assert visible(out) == old
    if not overwrite:
        assert "has not finished" in refusal("evaluate", out)

    cli("score", ONE_WORKER, **job)
    assert_finished(out, clean)
    done = summary(out)
    assert {0: "none", done["buckets"]: "all"}.get(done["reused_buckets"], "some") == reused
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("moment", ["after .best", "before .scored", "after part-"])
def test_audiences_are_as_safe_against_a_kill(moment, job, scorer, shop, tmp_path):
    words = [ONE_WORKER, *flags(**job, top_users=3)]
    assert score_until(moment, signal.SIGKILL, words, tmp_path / "errors") == -signal.SIGKILL
    assert not (job["output"] / "_SUCCESS").exists()
    cli("score", ONE_WORKER, **job, top_users=3)
    expected = scorer.score(shop["candidates"], shop["events"], options=Options(top_users=3))
    assert_finished(job["output"], expected.scored)
    assert summary(job["output"])["counts"] == expected.counts


@pytest.mark.parametrize("change", [None, "input", "input of equal size and time", "option"])
def test_parts_are_reused_after_a_failed_dofn_only_if_nothing_changed(
    change, job, shop, clean, tmp_path, monkeypatch
):
    file = job["candidates"] = tmp_path / "candidates.parquet"
    plainly = {"compression": "none", "use_dictionary": False}
    pq.write_table(shop["candidates"], file, **plainly)
    before = file.stat()
    fail_on_call(monkeypatch, _job, "score_bucket", 3, RuntimeError("once"))
    with pytest.raises(RuntimeError, match="once"):
        cli("score", ONE_WORKER, **job)
    assert visible(job["output"]) == {}

    if change == "input":
        write(tmp_path, candidates=shop["candidates"][::-1])
    elif change == "input of equal size and time":
        rows = [np.arange(len(clean)) + 1]
        pq.write_table(replace(shop["candidates"], row=rows), file, **plainly)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert file.stat().st_size == before.st_size
    cli("score", ONE_WORKER, **job, explain=1 if change == "option" else None)
    assert_finished(job["output"], clean)
    assert summary(job["output"])["reused_buckets"] == (0 if change else 2)


@pytest.mark.parametrize("receipts_seen", [True, False])
def test_repeated_bundles_change_nothing(receipts_seen, job, clean, monkeypatch):
    if not receipts_seen:  # as when two attempts at a bucket run at once
        monkeypatch.setattr(_job.Staging, "earlier_receipt", lambda *_: None)
    cli("score", "--direct_runner_bundle_repeat=2", **job)
    assert_finished(job["output"], clean)
    assert summary(job["output"])["counts"]["rows_written"] == pq.read_table(job["output"]).num_rows


@pytest.mark.parametrize("step", ["ListReads", "Publish"])
def test_a_job_that_was_overtaken_spares_the_later_result(job, monkeypatch, step, tmp_path):
    real, later = getattr(_job, step).process, {}

    def wait_in_a_queue(*arguments):
        monkeypatch.undo()
        assert score_until("at no-write", None, flags(**job, top_k=1), tmp_path / "errors") == 0
        later.update(visible(job["output"]))
        return real(*arguments)

    monkeypatch.setattr(getattr(_job, step), "process", lambda self, x: wait_in_a_queue(self, x))
    assert "A later job has taken over" in refusal("score", **job)
    assert "_SUCCESS" in later
    assert visible(job["output"]) == later


@pytest.mark.parametrize("moment", ["before shuffle/", "before 00002-", "before part-00001"])
def test_ctrl_c_stops_cleanly_and_the_same_command_finishes(moment, job, clean, tmp_path):
    words, errors = ["--direct_num_workers=2", *flags(**job)], tmp_path / "errors"
    assert score_until(moment, signal.SIGINT, words, errors) == 130
    assert errors.read_text().split()[0] == "Stopped."
    assert len(errors.read_text().strip().splitlines()) == 1
    assert not list(job["output"].rglob("shuffle"))
    if moment != "before shuffle/":  # the write that had begun was let end
        assert list(job["output"].rglob(f"{moment.split()[1]}*"))
    cli("score", **job, overwrite=(job["output"] / "_SUCCESS").exists() or None)
    assert_finished(job["output"], clean)


def test_stopping_waits_for_a_write_and_allows_no_more():
    writers = Writers()
    stopper = threading.Thread(target=writers.stop)
    with writers.writing():
        stopper.start()
        stopper.join(0.05)
        assert stopper.is_alive()
    stopper.join()
    with pytest.raises(InterruptedError), writers.writing():
        pass
