"""examples/nightly.py, run over several generated days."""

import json
import runpy
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dien_batch

from helpers import DAY, ROOT, START, replace, write
from quick import limit_ranker

main = runpy.run_path(str(ROOT / "examples" / "nightly.py"))["main"]
CONFIG = "[model]\nembedding_size = 8\nmax_history = 8\n[training]\nepochs = 1\n"
USER, STEP = np.divmod(np.arange(60 * 8), 8)
TIMES = START + (35 + STEP) * DAY + np.timedelta64(1, "h")  # from 5 to 12 February
EVENTS = pa.table({"user_id": USER, "item_id": (USER + STEP) % 30, "timestamp": TIMES})
"""Each day, each user takes the next of 30 items."""
PASSED = {"trusted": True, "passed": True, "worse_than": []}


def run_script(folder, *words):
    """Run the script and return its status.json, which must agree with the exit status."""
    exit_status = main([str(folder), *words])
    status = json.loads((folder / "status.json").read_text())
    assert exit_status == (0 if status["published"] else 1)
    return status


@pytest.fixture
def config(tmp_path, quick_training, monkeypatch):
    limit_ranker(monkeypatch, 5, linear_steps=5)
    (tmp_path / "shop.toml").write_text(CONFIG)
    return "--config", str(tmp_path / "shop.toml")


def test_each_night_publishes_and_a_worse_model_does_not_go_live(
    bundle, config, tmp_path, monkeypatch
):
    """On the third night, a model of other data stands in for the newly trained one."""
    rng = np.random.default_rng(0)
    for number, training in [(11, "live"), (12, "live"), (13, "worse")]:
        day, ids = f"2024-02-{number}", np.arange(20 + number)  # with one more item each night
        items = pa.table({"item_id": ids, "aisle": [f"aisle {item % 8}" for item in ids]})
        stock = items.filter(rng.random(len(items)) < 0.8)
        write(tmp_path, items=items, stock=stock.select(["item_id"]))
        write(tmp_path / "events", log=EVENTS.filter(np.datetime64(day) > TIMES))
        if training == "worse":
            shutil.copytree(bundle, tmp_path / "bundles" / day)
            for name in ("train", "export"):
                monkeypatch.setattr(dien_batch, name, lambda *_, **__: None)
            write(tmp_path, stock=stock)  # that model has no such feature
        status = run_script(tmp_path, day, *config, "--max-per", "aisle=2", "--fallback")
        assert (status["training"], status["refreshed"]) == (training, True)

        lists = pq.read_table(status["output"]).join(stock, "item_id")
        assert len(lists) == 60 * 10
        assert lists["aisle"].null_count == 0
        assert max(Counter(zip(lists["user_id"], lists["aisle"], strict=True)).values()) == 2
        assert pq.read_table(status["fallback"])["user_id"].to_pylist() == ["fallback"] * 10

    trained, _, refreshed = dien_batch.info(status["output"])["model"]["steps"]
    assert refreshed["made_from"]["path"] == str(tmp_path / "bundles/2024-02-12")
    assert refreshed["tables"]["items"]["rows"] == 33
    assert trained["made_from"]["path"] == str(tmp_path / "runs/2024-02-11")
    assert len(pq.read_table(tmp_path / "lists")["day"].unique()) == 3


def test_a_click_model_scores_candidates_every_few_hours(config, tmp_path):
    pairs = {"user_id": [1, 2, 3], "item_id": [4, 5, 6]}
    write(tmp_path, samples=replace(EVENTS, label=[USER % 3 == 0]), candidates=pairs)
    first = run_script(tmp_path, "2024-02-12T01:00+01:00", "--period", "6h", *config)
    second = run_script(tmp_path, "2024-02-12T07:00+01:00")  # the model knows its period
    assert first["model"] == second["model"] == "2024-02-12"
    assert second["refreshed"]
    scores = pq.read_table(tmp_path / "lists")
    assert sorted(scores["time"].to_pylist()) == ["00h00"] * 3 + ["06h00"] * 3


@pytest.fixture
def steps(bundle, shop, tmp_path, monkeypatch):
    """Replace the slow steps with stubs that record their calls. Returns a function that adds one.

    The shop's log ends on 12 January, and its model has seen all of it.
    """
    write(tmp_path / "events", log=shop["events"])
    calls = []

    def stand_in(name, step):
        def call(*arguments, **flags):
            calls.append((name, arguments, flags))
            return step(*arguments)

        monkeypatch.setitem(vars(dien_batch), name, call)

    stand_in("train", lambda: None)
    stand_in("export", lambda _, output: shutil.copytree(bundle, output))
    stand_in("score", lambda *_: {"counts": {"rows_written": 1}, "warnings": []})
    stand_in.calls = calls
    return stand_in


def make_live(folder, bundle, day="2024-01-02"):
    shutil.copytree(bundle, folder / "bundles" / day)
    (folder / "live.txt").write_text(day)


def refuse(*_):
    raise dien_batch.DienError("Refused.")


@pytest.mark.parametrize(
    ("day", "live", "broken", "training", "model"),
    [
        pytest.param("14", "02", None, "not judged", "02", id="a quiet day"),
        pytest.param("14", None, None, "not judged", "14", id="a quiet first day"),
        pytest.param("10", "02", None, "not judged", "02", id="seen answers"),
        pytest.param("14", "02", "train", "failed", "02", id="training is refused"),
        pytest.param("14", None, "train", "failed", None, id="no model at all"),
        pytest.param("14", "02", "score", "not judged", None, id="scoring is refused"),
        pytest.param("14", "14", "train", "live", "14", id="a second attempt"),
        pytest.param("10", "14", "train", "skipped", "14", id="an earlier day again"),
    ],
)
def test_each_outcome_has_its_status(day, live, broken, training, model, steps, bundle, tmp_path):
    if live:
        make_live(tmp_path, bundle, f"2024-01-{live}")
    if broken:
        steps(broken, refuse)
    status = run_script(tmp_path, f"2024-01-{day}")
    assert status["training"] == training
    assert (status["model"][-2:] if status["published"] else None) == model
    assert bool(status["problems"]) == (training not in ("live", "skipped"))


@pytest.mark.parametrize(
    ("worse_than", "training", "model"),
    [
        ([], "live", "2024-01-14"),
        (["trending"], "below a baseline", "2024-01-14"),
        (["against", "trending"], "worse", "2024-01-02"),
    ],
)
def test_a_new_model_goes_live_unless_the_live_one_is_better(
    worse_than, training, model, steps, bundle, tmp_path
):
    make_live(tmp_path, bundle)
    steps("backtest", lambda _: PASSED | {"passed": not worse_than, "worse_than": worse_than})
    for hour in ("00", "03"):
        status = run_script(tmp_path, f"2024-01-14T{hour}:00", "--period", "3h", "--exclude-seen")
        assert (status["training"], status["model"]) == (training, model)
    called = [(name, flags.get("exclude_seen")) for name, _, flags in steps.calls]
    assert called == [("train", None), ("export", None), ("backtest", True), *[("score", True)] * 2]


def test_a_rollback_holds_until_it_is_lifted(steps, tmp_path):
    for day, worse_than in [(10, []), (11, ["against"]), (12, [])]:
        steps("backtest", lambda _, x=worse_than: PASSED | {"worse_than": x})
        run_script(tmp_path, f"2024-01-{day}")
    for _ in range(2):
        assert run_script(tmp_path, "2024-01-12", "--roll-back")["model"] == "2024-01-10"
    for day in ("2024-01-12", "2024-01-13"):
        status = run_script(tmp_path, day)
        assert (status["training"], status["model"]) == ("held", "2024-01-10")
        assert steps.calls[-1][1][0].name == "2024-01-10"

    assert main([str(tmp_path), "--lift"]) == 0
    status = run_script(tmp_path, "2024-01-12")
    assert (status["training"], status["model"]) == ("rolled back", "2024-01-10")
    assert run_script(tmp_path, "2024-01-14")["model"] == "2024-01-14"
    flags = {name: flags for name, _, flags in steps.calls}
    assert flags["train"]["init"].name == flags["backtest"]["against"].name == "2024-01-10"
    assert run_script(tmp_path, "2024-01-14", "--roll-back")["model"] == "2024-01-10"


@pytest.mark.parametrize(
    "words",
    [
        "--roll-back",
        "--roll-back 1999-01-01",
        "2024-01-14 --top-k 0",
        "2024-01-14 --period 3hours",
        "2024-01-14 --config absent.toml",
        "2024-01-14 --fallback --available-by store",
        "",
    ],
)
def test_a_wrong_call_changes_nothing(words, steps, bundle, tmp_path):
    make_live(tmp_path, bundle)
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path), *words.split()])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["bundles", "events", "live.txt"]


def test_counts_that_could_not_be_refreshed_are_a_problem(steps, rich, tmp_path):
    make_live(tmp_path, rich["bundle"], "2030-01-01")
    write(tmp_path / "events", log=pq.read_table(rich["events"]))
    status = run_script(tmp_path, "2030-01-01")
    assert not status["refreshed"]
    assert "counts are as in training" in status["problems"][0]
