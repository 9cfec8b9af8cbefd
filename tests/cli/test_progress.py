"""Without a terminal, long commands say how far they are."""

import math
import re
import threading

import numpy as np
import pytest

from dien_batch import _terminal
from dien_batch.pipeline.sinks import Staging
from dien_batch.training._stopping import Stopping
from dien_batch.training._trainer import Trainer
from dien_batch.training.next_item._task import NextItem

from helpers import cli


@pytest.fixture
def lines_after(monkeypatch):
    """Make each call of a method wait for two more lines of progress, and collect them."""
    lines, logged = [], threading.Condition()

    def log(line):
        with logged:
            lines.append(line)
            logged.notify_all()

    def patch(owner, name):
        real = getattr(owner, name)

        def waiting(*arguments):
            result = real(*arguments)
            with logged:
                wanted = len(lines) + 2
                logged.wait_for(lambda: len(lines) >= wanted, timeout=30)
            return result

        monkeypatch.setattr(owner, name, waiting)
        return lines

    monkeypatch.setattr(_terminal, "_LINE_SECONDS", 0.01)
    monkeypatch.setattr(_terminal._log, "info", log)
    return patch


def test_training_logs_the_share_done_and_the_time_left(
    lines_after, paths, tmp_path, quick_training
):
    lines = lines_after(Trainer, "_epoch")
    cli("train", events=paths["events"], epochs=1, output=tmp_path / "run")
    pattern = r"Training: [1-9]\d*% done in .*, about \d+ (s|min) left\."
    assert any(re.fullmatch(pattern, line) for line in lines)


def test_scoring_logs_them_too(lines_after, job):
    lines = lines_after(Staging, "confirm")
    cli("score", "--direct_num_workers=1", **job)
    assert any(re.fullmatch(r"Scoring: 100% done in .*, about 0 s left\.", line) for line in lines)


def test_the_time_left_counts_down_while_the_share_stands_still():
    estimate = _terminal._TimeLeft(0.2)
    assert estimate.update(0.2, 1, 5) == "20% done in 5 s, time left not known"
    assert estimate.update(0.6, 1, 30) == "60% done in 30 s, about 30 s left"
    assert estimate.update(0.6, 1, 50) == "60% done in 50 s, about 10 s left"
    assert estimate.update(0.1, 1, 600) == "60% done in 10 min, time left not known"


def test_a_long_start_without_progress_is_not_taken_for_the_pace():
    estimate = _terminal._TimeLeft(0, first_wave=2)
    assert estimate.update(0, 100, 60) == "60 s so far"
    estimate.update(2, 100, 62)
    assert estimate.update(10, 100, 70) == "10% done in 70 s, about 90 s left"


@pytest.mark.parametrize("workers", [1, 2, 8, 16])
def test_buckets_that_end_in_waves_do_not_shorten_the_time_left(workers):
    ends = 20 + np.random.default_rng(0).uniform(57, 63, (workers, 10)).cumsum(axis=1)
    estimate = _terminal._TimeLeft(0, first_wave=workers)
    for now in range(0, 400, 3):
        status = estimate.update((ends <= now).sum(), ends.size, now)
        if now >= 90:
            minutes = int(re.search(r"about (\d+) min left", status)[1])
            assert 0.8 < 60 * minutes / (ends.max() - now) < 2.5


def test_the_time_left_follows_a_total_that_changes():
    estimate = _terminal._TimeLeft(0)
    assert estimate.update(0, 8, 5) == "5 s so far"
    assert estimate.update(2, 8, 20) == "25% done in 20 s, about 60 s left"
    assert estimate.update(2, 10, 20) == "20% done in 20 s, about 80 s left"


@pytest.mark.parametrize(
    "ndcgs",
    [
        "974 1006 1033 1044 1061 1074 1087 1089 1096 1098 1102 1111 1115 1123 1114 1107",  # Beauty
        "3387 3425 3448 3455 3457 3465",  # Online Retail
        "1183 1158 1166 1168",  # Taobao
    ],
)
def test_the_expected_epochs_are_near_those_of_real_runs(ndcgs):
    merits, stopping = (
        [math.log(int(x)) for x in ndcgs.split()],
        Stopping(0, 100, 3, NextItem.least_gain),
    )
    assert [stopping.is_due(merits[:n]) for n in (len(merits) - 1, len(merits))] == [False, True]
    for done in range(2, len(merits) + 1):
        assert stopping.expected_epochs(merits[:done]) == pytest.approx(len(merits), rel=0.4)


def test_a_short_task_says_nothing(capsys, caplog):
    with caplog.at_level("INFO"), _terminal.show_progress("Task", lambda: 0.5):
        pass
    assert (capsys.readouterr().err, caplog.text) == ("", "")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_terminal, "_BAR_SECONDS", 0.01)
    asked = threading.Semaphore(0)
    with _terminal.show_progress("Task", lambda: asked.release() or 0.5):
        assert all(asked.acquire(timeout=30) for _ in range(2))
    assert re.search("Task.*50% done", capsys.readouterr().err)
