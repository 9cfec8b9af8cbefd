"""`backtest --samples`: its figures against the job's own, the gate, leaks and the report."""

import dataclasses
import json
import re
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner
from sklearn.metrics import log_loss, roc_auc_score

import dien_batch
from dien_batch._config import Columns
from dien_batch.cli import main
from dien_batch.evaluation import event_fingerprints, sample_fingerprints
from dien_batch.replay import Counters
from dien_batch.scoring import Bundle
from dien_batch.tables import Clock, EventColumns, Histories, canonical_ids
from dien_batch.training import _train

from helpers import DAY, START, flags, refusal, replace, write

FIRST = START + 31 * DAY  # after the shop's log
AS_OF = FIRST + 6 * DAY + np.timedelta64(12, "h")
TIME = pc.field("timestamp")


@pytest.fixture(scope="module")
def feed():
    """Nine days of one wide table. Phones click more, and some items and users come late."""
    rng, rows = np.random.default_rng(0), 4000
    times = np.sort(FIRST + (rng.random(rows) * 9 * 86_400_000).astype("timedelta64[ms]"))
    is_late = times > FIRST + 7 * DAY
    users, items = rng.integers(60 + 10 * is_late), rng.integers(30 + 5 * is_late)
    is_phone = rng.random(rows) < 0.5
    labels = rng.logistic(size=rows) < 3 * is_phone + (items % 3) - 3
    return pa.table(
        {
            "user_id": users,
            "item_id": items,
            "timestamp": times,
            "label": labels,
            "liked": pa.array(labels & (rng.random(rows) < 0.5), mask=rng.random(rows) < 0.1),
            "device": np.where(is_phone, "phone", "<b>desk"),
            "page": rng.integers(3, size=rows),
        }
    )


@pytest.fixture(scope="module")
def model(feed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("feed")
    config = {
        "model": {"embedding_size": 4, "max_history": 4},
        "features": {"context": ["device"]},
        "training": {"labels": ["label", "liked"], "epochs": 2, "batch_size": 128},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_train, "render_report", lambda *_: "")
        dien_batch.train(None, folder / "run", samples=feed, config=config, until=AS_OF)
    dien_batch.export(folder / "run", folder / "bundle")
    return folder / "bundle"


@pytest.fixture(scope="module")
def result(model, feed):
    return dien_batch.backtest(model, samples=feed, as_of=AS_OF, by="device")


def backtest(model, **flags):
    """No check depends on the engine, and this one starts sooner, as it compiles nothing."""
    return dien_batch.backtest(model, **flags, engine="onnxruntime")


def command(**values):
    return CliRunner().invoke(main, ["backtest", *flags(**values)], catch_exceptions=False)


def test_the_figures_are_those_of_a_refresh_and_a_job_in_each_period(result, model, feed, tmp_path):
    starts, parts = [AS_OF, *(FIRST + DAY * np.arange(7, 10))], []
    for start, end in pairwise(starts):
        dien_batch.refresh(model, tmp_path / "new", events=feed, as_of=start, overwrite=True)
        rows = feed.filter((start <= TIME) & (end > TIME))
        options = dien_batch.Options(as_of=start, ignore_time=True)
        parts.append(dien_batch.Scorer(tmp_path / "new").score(rows, feed, options=options).scored)
    scored = pa.concat_tables(parts)

    def check(figures, rows, label="label", score="score"):
        labels, scores = rows[label].to_numpy(), rows[score].to_numpy()
        expected = {
            "auc": roc_auc_score(labels, scores),
            "log_loss": log_loss(labels, scores),
            "calibration": scores.mean() / labels.mean(),
        }
        assert figures["rows"] == len(rows)
        actual = {key: figures["methods"]["model"][key] for key in expected}
        assert actual == pytest.approx(expected, abs=2e-5)

    check(result, scored)
    check(result["by"]["phone"], scored.filter(pc.field("device") == "phone"))
    check(result["by_time"]["2024-02-08 00:00:00"], parts[1])
    check(result["new_items"], scored.filter(pc.field("item_id") >= 30))
    check(result["new_users"], parts[1].filter(pc.field("user_id") >= 60))
    check(result["labels"]["liked"], scored.drop_null(), "liked", "score_liked")
    assert (result["passed"], list(result["methods"])) == (True, ["model", "rates"])
    assert json.loads(json.dumps(result, allow_nan=False)) == result


@pytest.mark.parametrize("unit", ["us", "ns"])
def test_times_with_a_zone_give_the_same_figures(unit, result, model, feed):
    zoned = replace(feed, timestamp=feed["timestamp"].cast(pa.timestamp(unit, "UTC")))
    found = dien_batch.backtest(model, samples=zoned, as_of=AS_OF, time_zone="UTC")
    figures = found["methods"]["model"]
    assert figures["log_loss"] == pytest.approx(result["methods"]["model"]["log_loss"])


def test_shuffling_finds_the_feature_that_decides(result):
    name, gains = next(iter(result["worth"]["features"].items()))
    assert (name, gains["auc"]["model"]) == ("context.device", "better")
    assert {"item", "history", "event.label", "signal.item_rates"} < set(
        result["worth"]["features"]
    )
    assert result["differences"]["rates"]["log_loss"]["model"] == "better"


def test_until_ends_the_rows_and_later_events_change_nothing(result, model, feed):
    end = FIRST + 8 * DAY
    ended = dien_batch.backtest(model, samples=feed, as_of=AS_OF, until=end, group_by="page")
    known = feed.filter(end > TIME)
    apart = dien_batch.backtest(
        model, samples=known.filter(TIME >= AS_OF)[::-1], histories=known, as_of=AS_OF
    )
    assert ended["rows"] == apart["rows"] < result["rows"]
    first, second = (each["methods"]["model"] for each in (ended, apart))
    assert first["log_loss"] == pytest.approx(second["log_loss"], abs=1e-6)
    assert first["grouped_auc"] != pytest.approx(second["grouped_auc"], abs=1e-6)


def test_each_event_is_counted_in_one_refresh(model, feed, monkeypatch):
    sizes, advanced = [], Counters.advanced

    def watched(counters, log, watermark):
        sizes.append(len(log.times))
        return advanced(counters, log, watermark)

    monkeypatch.setattr(Counters, "advanced", watched)
    backtest(model, samples=feed, as_of=AS_OF, max_users=5)
    events = len(feed.filter(TIME < FIRST + 8 * DAY))
    assert 0.99 * events < sum(sizes) <= events  # a few repeats are over the cap


def test_the_gate_fails_only_a_worse_model(model, feed, tmp_path, quick_training):
    tables, bundle = write(tmp_path, samples=feed) | {"as_of": AS_OF}, tmp_path / "bundle"
    dien_batch.train(None, tmp_path / "run", samples=feed, preset="paper", epochs=1, until=AS_OF)
    dien_batch.export(tmp_path / "run", bundle)
    worse = command(model=bundle, against=model, **tables, histories=tables["samples"])
    assert worse.exit_code == 3
    assert "The model LOSES TO --against: log loss" in worse.stdout
    assert "counted rates" not in worse.stdout
    assert backtest(model, against=bundle, **tables)["passed"]
    same = backtest(model, against=model, **tables)
    assert (same["passed"], same["differences"]["against"]["auc"]["mean"]) == (True, 0)


def test_a_model_that_has_seen_the_samples_is_not_trusted(model, feed, tmp_path):
    shown = command(model=model, **write(tmp_path, samples=feed), max_users=5)
    assert shown.exit_code == 4
    assert re.search("answers have been seen.*--as-of", shown.stderr.splitlines()[-1])


def test_a_run_records_enough_to_know_its_samples_without_their_times(model, feed):
    for rows, seen in [(feed.filter(TIME < AS_OF), True), (feed.filter(TIME >= AS_OF), False)]:
        tables = {"samples": rows.drop_columns("timestamp"), "histories": feed[:300]}
        assert backtest(model, **tables, ignore_time=True)["seen_answers"] == seen


def test_sampled_negatives_are_not_trusted_until_their_rate_is_given(result, model, feed):
    is_kept = feed["label"].to_numpy() | (np.random.default_rng(0).random(len(feed)) < 0.3)
    tables = {"samples": feed.filter(is_kept), "histories": feed, "as_of": AS_OF}
    (reason,) = backtest(model, **tables)["warnings"]
    assert "--negative-rate" in reason
    weighted = backtest(model, **tables, negative_rate=0.3)
    assert weighted["trusted"]
    for key in ("calibration", "log_loss"):
        expected = result["methods"]["model"][key]
        assert weighted["methods"]["model"][key] == pytest.approx(expected, rel=0.06)
    assert backtest(model, **tables, negative_rate=1, max_users=30)["trusted"]


@pytest.mark.parametrize(
    ("role", "column", "share", "trusted"),
    [
        ("samples", "label", 0.6, False),
        ("samples", "timestamp", 0.6, False),
        ("samples", "timestamp", 0.15, True),  # of all days, and not of the judged ones
        ("histories", "item_id", 0.6, False),
    ],
)
def test_many_unusable_rows_are_not_trusted(role, column, share, trusted, model, feed):
    is_lost = np.random.default_rng(0).random(len(feed)) < share
    holed = replace(feed, **{column: pc.if_else(is_lost, None, feed[column])})
    tables = {"samples": feed, "histories": feed, role: holed}
    found = backtest(model, **tables, as_of=FIRST + 8 * DAY, max_users=20)
    is_about_nulls = [f"of the {role} table for nulls" in x for x in found["warnings"]]
    assert is_about_nulls == ([] if trusted else [True])


def test_a_bundle_refreshed_past_the_samples_is_not_trusted(model, feed, tmp_path):
    dien_batch.refresh(model, tmp_path / "new", events=feed)
    (reason,) = backtest(tmp_path / "new", samples=feed, as_of=AS_OF)["warnings"]
    assert "before `refresh`" in reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: replace(rows, item_id=pc.add(rows["item_id"], 1000)), "knows no item"),
        (lambda rows: replace(rows, user_id=pc.add(rows["user_id"], 1000)), "earlier event"),
        (lambda rows: rows.filter(pc.field("label")), "Every sample has the label 1"),
        (
            lambda rows: replace(rows, timestamp=[rows["timestamp"].to_numpy() + 5000]),
            "last in its history for 100% of the positives",
        ),
    ],
)
def test_samples_that_say_nothing_of_a_model_are_not_trusted(change, cause, bundle, feed):
    clicks = feed.filter(pc.field("label"))
    result = backtest(bundle, samples=change(feed[-300:]), histories=clicks)
    assert (result["passed"], len(result["warnings"])) == (False, 1)
    assert cause in result["warnings"][0]


def test_without_times_the_histories_must_be_earlier(bundle, feed):
    clicks, samples = feed.filter(pc.field("label")), feed[-300:].drop_columns("timestamp")

    def reasons(events):
        lists = events.group_by("user_id").aggregate([("item_id", "list")])
        histories = lists.rename_columns(["user_id", "history"])
        return backtest(bundle, samples=samples, histories=histories, ignore_time=True)

    assert reasons(clicks[:200])["warnings"] == []
    assert "in its history for 100%" in reasons(samples.filter(pc.field("label")))["warnings"][0]


def test_fingerprints_tell_held_out_samples_from_training_ones(bundle, monkeypatch):
    """As for MovieLens, each user's last rows are held out, so their times overlap training's."""
    rng, (user, step) = np.random.default_rng(0), np.divmod(np.arange(900), 15)
    columns = {"user_id": user, "item_id": (user + step) % 30, "label": rng.random(900) < 0.5}
    rows = pa.table(columns | {"timestamp": FIRST + DAY * (user + step)})
    earlier, later, loaded = rows.filter(step < 10), rows.filter(step >= 10), Bundle.load

    def seen(events, samples, **flags):
        log = Histories.read(events, EventColumns.find(rows.schema, Columns(), "events"), Clock())
        ids = (canonical_ids(earlier[name], name) for name in ("user_id", "item_id"))
        prints = event_fingerprints(log) + sample_fingerprints(
            [(*ids, earlier["label"].to_numpy())]
        )
        fields = {"trained_on": prints, "latest_event": log.times.latest()}

        def load(folder):
            own = loaded(folder)
            return dataclasses.replace(own, manifest=own.manifest.model_copy(update=fields))

        monkeypatch.setattr(Bundle, "load", load)
        tables = {"samples": samples, "histories": rows.drop_columns("label")}
        return backtest(bundle, **tables, **flags)["seen_answers"]

    assert not seen(earlier, later)
    assert seen(rows, later)
    assert seen(earlier, earlier)
    assert not seen(earlier, later, ignore_time=True)
    assert seen(earlier, earlier, ignore_time=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"as_of": "2030-01-01"}, "No row of the samples"),
        ({"by": "devise"}, "Did you mean 'device'"),
        ({"by": "user_id"}, "values that users share"),
        ({"exclude_seen": True}, "--exclude-seen is for a backtest of lists"),
        ({"samples": None, "by": "device"}, "--by is for a backtest of clicks"),
        ({"samples": None}, "Give --histories"),
        ({"ignore_time": True}, "would see its own label"),
        ({"negative_rate": 0.1}, "Give that log as --histories"),
        ({"negative_rate": 0}, "above 0"),
        ({"column": "label=clicked"}, "'clicked'"),
    ],
)
def test_what_cannot_be_judged_is_explained(changes, cause, model, feed, tmp_path):
    usual = write(tmp_path, samples=feed) | {"model": model, "as_of": AS_OF}
    assert cause in refusal("backtest", **usual | changes)


def test_a_model_of_another_kind_is_explained(bundle, rich, paths):
    assert "Give it as --histories" in refusal("backtest", model=bundle, samples=paths["samples"])
    assert "not of a click" in refusal("backtest", model=rich["bundle"], samples=paths["samples"])


def test_the_report_stands_alone_and_names_nobody(model, feed, tmp_path):
    users = pc.binary_join_element_wise("person", feed["user_id"].cast(pa.string()), "")
    segment = pc.if_else(pc.equal(feed["user_id"], 7), users, feed["device"])
    tables = write(tmp_path, samples=replace(feed, user_id=users, segment=segment))
    shown = command(model=model, **tables, as_of=AS_OF, by="segment", report=tmp_path / "r.html")
    assert shown.exit_code == 0
    assert re.search(r"segment phone +\d+ +0\.\d{4} ±", shown.stdout)
    report = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert ("&lt;b&gt;desk" in report, "<b>" in report, "person" in report) == (True, False, False)
    assert report.count("<svg") == 3
    assert not re.search(r'(src|href)="[^#]', report)
