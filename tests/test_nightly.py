"""The script of docs/nightly.md, over some generated days."""

import runpy
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dien_batch
from dien_batch._storage import Location
from dien_batch.scoring import Bundle

from helpers import DAY, ROOT, START, summary, write

main = runpy.run_path(str(ROOT / "examples" / "nightly.py"))["main"]
CONFIG = "[model]\nembedding_size = 8\nmax_history = 8\n[training]\nepochs = 1\n"


def test_three_nights(bundle, tmp_path, quick_training, monkeypatch):
    """Each day, each user takes the next of 30 items. The third night's model is untrained."""
    rng, (user, step) = np.random.default_rng(0), np.divmod(np.arange(60 * 8), 8)
    times = START + (35 + step) * DAY + np.timedelta64(1, "h")  # from 5 to 12 February
    events = pa.table({"user_id": user, "item_id": (user + step) % 30, "timestamp": times})
    (tmp_path / "shop.toml").write_text(CONFIG)
    flags = ["--config", str(tmp_path / "shop.toml"), "--max-per", "aisle=2"]

    for number, is_spoiled in [(11, False), (12, False), (13, True)]:
        day, ids = f"2024-02-{number}", np.arange(20 + number)  # with one more item each night
        items = pa.table({"item_id": ids, "aisle": [f"aisle {item % 8}" for item in ids]})
        stock = items.filter(rng.random(len(items)) < 0.8)
        write(tmp_path, items=items, stock=stock)
        write(tmp_path / "events", log=events.filter(times < np.datetime64(day)))
        if is_spoiled:
            shutil.copytree(bundle, tmp_path / "bundles" / day)
            for name in ("train", "export"):
                monkeypatch.setattr(dien_batch, name, lambda *_, **__: None)
        assert main([str(tmp_path), day, *flags]) == (3 if is_spoiled else 0)

        lists = pq.read_table(tmp_path / "lists" / f"day={day}").join(stock, "item_id")
        assert len(lists) == 60 * 10
        assert lists["aisle"].null_count == 0
        assert max(Counter(zip(lists["user_id"], lists["aisle"], strict=True)).values()) == 2

    assert (tmp_path / "live.txt").read_text() == "2024-02-12"
    live, refreshed = (
        Bundle.load(Location.parse(tmp_path / name)) for name in ("bundles/2024-02-12", "refreshed")
    )
    assert live.manifest.max_history == 8
    assert refreshed.manifest.trained_on == live.manifest.trained_on
    checksum = summary(tmp_path / "lists" / "day=2024-02-13")["model_checksum"]
    assert checksum == refreshed.manifest.model_checksum != live.manifest.model_checksum
    assert (live.encoders.embedded_items, refreshed.encoders.embedded_items) == (1 + 32, 1 + 33)
    assert len(pq.read_table(tmp_path / "lists")["day"].unique()) == 3


@pytest.mark.parametrize(
    ("day", "live", "broken", "status", "model"),
    [
        pytest.param("2024-01-14", "old", None, 4, "old", id="a quiet day"),
        pytest.param("2024-01-14", None, None, 0, "2024-01-14", id="a quiet first day"),
        pytest.param("2024-01-10", "old", None, 4, "old", id="seen answers"),
        pytest.param("2024-01-14", "old", "train", 5, "old", id="training is refused"),
        pytest.param("2024-01-14", None, "train", 1, None, id="no model at all"),
        pytest.param("2024-01-14", "old", "score", 1, None, id="scoring is refused"),
        pytest.param("2024-01-14", "2024-01-14", "train", 0, "2024-01-14", id="a second attempt"),
    ],
)
def test_each_outcome_has_its_status(
    day, live, broken, status, model, bundle, shop, tmp_path, monkeypatch
):
    """The shop's log ends on 12 January, and its model has seen all of it."""
    write(tmp_path / "events", log=shop["events"])
    write(tmp_path, stock=shop["items"].select(["item_id"]))
    for name in (day, "old"):
        shutil.copytree(bundle, tmp_path / "bundles" / name)
    if live:
        (tmp_path / "live.txt").write_text(live)
    scored_by = [None]

    def score(bundle, *_, **__):
        scored_by.append(bundle.name)
        return {"counts": {"users": 1}}

    def refuse(*_, **__):
        raise dien_batch.DienError("Refused.")

    steps = {"train": lambda *_, **__: None, "export": lambda *_, **__: None, "score": score}
    for name, step in steps.items():
        monkeypatch.setitem(vars(dien_batch), name, refuse if name == broken else step)
    assert (main([str(tmp_path), day]), scored_by[-1]) == (status, model)


@pytest.mark.parametrize(
    ("worse_than", "status", "live"),
    [([], 0, "2024-01-14"), (["trending"], 7, "2024-01-14"), (["against", "trending"], 3, "old")],
)
def test_only_a_better_live_model_keeps_tonights_out(
    worse_than, status, live, bundle, tmp_path, monkeypatch
):
    for name in ("2024-01-14", "old"):
        shutil.copytree(bundle, tmp_path / "bundles" / name)
    (tmp_path / "live.txt").write_text("old")
    verdict = {"trusted": True, "passed": not worse_than, "worse_than": worse_than}
    results = {"train": 0, "export": 0, "backtest": verdict, "score": {"counts": {"users": 1}}}
    for name, result in results.items():
        monkeypatch.setitem(vars(dien_batch), name, lambda *_, result=result, **__: result)
    assert main([str(tmp_path), "2024-01-14"]) == status
    assert (tmp_path / "live.txt").read_text() == live


def test_counts_that_could_not_be_refreshed_are_no_success(rich, tmp_path, monkeypatch):
    write(tmp_path / "events", log=pq.read_table(rich["events"]))
    shutil.copy(rich["items"], tmp_path)
    shutil.copytree(rich["bundle"], tmp_path / "bundles" / "2030-01-01")
    (tmp_path / "live.txt").write_text("2030-01-01")
    monkeypatch.setitem(vars(dien_batch), "score", lambda *_, **__: {"counts": {"users": 1}})
    assert main([str(tmp_path), "2030-01-01"]) == 6
