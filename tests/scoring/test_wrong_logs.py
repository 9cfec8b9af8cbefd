"""Another kind of log than training's is refused, whatever its columns. A busy one is not."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import dien_batch
from dien_batch import DienError, Options, Scorer

import readers
from helpers import DAY, START, replace
from readers import train_briefly

USERS, ITEMS, TRAINED = 300, 60, START + 20 * DAY
CONFIG = {"model": {"embedding_size": 4, "max_history": 8}, "training": {"epochs": 1}}
TIME, IS_CLICK = pc.field("timestamp"), pc.field("label") == 1


def impressions(count, first, last, rate=0.06, seed=0):
    rng = np.random.default_rng(seed)
    seconds = rng.integers(first * 86_400, last * 86_400, count).astype("timedelta64[s]")
    return pa.table(
        {
            "user_id": rng.integers(USERS, size=count),
            "item_id": pa.array(rng.integers(ITEMS, size=count)).cast("string"),
            "timestamp": START + seconds,
            "label": (rng.random(count) < rate).astype(int),
        }
    )


LOG = impressions(25_000, 0, 25)
CLICKS = LOG.filter(IS_CLICK).drop_columns("label")
PAIRS = LOG.select(["user_id", "item_id"])[:2000]


def joined(*tables):
    return pa.concat_tables(tables)


def thinned(log, share):
    is_kept = np.random.default_rng(1).random(len(log)) < share
    return log.filter(is_kept | (log["label"].to_numpy() == 1))


@pytest.fixture(scope="module")
def models(built_once):
    def build(folder):
        tables = {
            "lists": {"events": CLICKS},
            "impressions": {"events": None, "samples": LOG},
            "sampled": {"events": None, "samples": thinned(LOG, 0.1), "negative_rate": 0.1},
        }
        for name, own in tables.items():
            train_briefly(run=folder / f"{name}-run", **own, until=TRAINED, config=CONFIG)
            dien_batch.export(folder / f"{name}-run", folder / name)

    return built_once("of_each_log", build)


def refresh(bundle, log, folder, **flags):
    dien_batch.refresh(bundle, folder / "fresh", events=log, overwrite=True, **flags)


def score(bundle, log, _, **flags):
    Scorer(bundle, engine="onnxruntime").score(PAIRS, log, options=Options(**flags))


each_command = pytest.mark.parametrize("command", [refresh, score])
# The clicks come first, so that no first batch tells.
CLICKS_FIRST = LOG.sort_by([("label", "descending")])
SINCE_TRAINING = joined(LOG.filter(IS_CLICK & (TIME < TRAINED)), LOG.filter(TIME >= TRAINED))


@each_command
@pytest.mark.parametrize("model", ["lists", "sampled"])
@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (CLICKS_FIRST.rename_columns({"label": "was_tapped"}), "were not in training's log"),
        (LOG.drop_columns("label").filter(TIME > TRAINED - 7 * DAY), "were not in training's log"),
        (SINCE_TRAINING.rename_columns({"label": "Clicked"}), "by column 'Clicked'"),
    ],
    ids=["any name", "no label", "since training"],
)
def test_impressions_do_not_pass_for_clicks(command, model, log, cause, models, tmp_path):
    with pytest.raises(DienError, match=f"{cause}.*--max-event-shift"):
        command(models / model, log, tmp_path)
    command(models / model, log, tmp_path, max_event_shift=1)


def test_a_backtest_does_not_trust_them_either(models):
    flags = {"as_of": TRAINED, "until": TRAINED + DAY, "engine": "onnxruntime"}
    wrong = dien_batch.backtest(models / "lists", histories=LOG.drop_columns("label"), **flags)
    assert "were not in training's log" in " ".join(wrong["warnings"])
    assert dien_batch.backtest(models / "lists", histories=CLICKS, **flags)["trusted"]


@pytest.mark.parametrize("kept", [0, 0.1, 0.2])
def test_a_refresh_takes_no_sample_of_the_impressions(kept, models, tmp_path):
    log = joined(LOG.filter(TIME < TRAINED), thinned(LOG.filter(TIME >= TRAINED), kept))
    with pytest.raises(DienError, match=r"mix of 'label'.*in training: .*'1' [56]\.\d+%"):
        refresh(models / "impressions", log, tmp_path)


def test_a_refresh_notices_that_the_clicks_are_lost(models, tmp_path):
    with pytest.raises(DienError, match="mix of 'label'"):
        refresh(models / "impressions", LOG.filter((TIME < TRAINED) | ~IS_CLICK), tmp_path)


def respelled(log, since, share=1.0):
    is_new = pc.greater_equal(log["timestamp"], pa.scalar(since)).to_numpy()
    is_new = is_new & (log["item_id"].cast("int64").to_numpy() < share * ITEMS)
    new = pc.binary_join_element_wise("SKU", log["item_id"], "-")
    return replace(log, item_id=pc.if_else(is_new, new, log["item_id"]))


@pytest.mark.parametrize(("model", "log"), [("lists", CLICKS), ("impressions", LOG)])
def test_a_refresh_does_not_hide_that_all_ids_were_respelled(model, log, models, tmp_path):
    with pytest.raises(DienError, match=r"training never saw.*'SKU-.*--max-unknown-items"):
        refresh(models / model, respelled(log, START + 23 * DAY), tmp_path)
    refresh(models / model, respelled(log, START + 23 * DAY, share=0.6), tmp_path)


def test_one_order_of_new_items_is_no_new_spelling(models, tmp_path):
    order = replace(CLICKS[:45], user_id=[[1] * 45], item_id=[[f"new{n}" for n in range(45)]])
    order = replace(order, timestamp=pa.repeat(pa.scalar(START + 25 * DAY), 45))
    refresh(models / "lists", joined(CLICKS, order), tmp_path)


def test_a_refresh_admits_no_placeholder(models, tmp_path):
    late = CLICKS.filter(TIME > TRAINED)[:40]
    late = replace(late, item_id=[["-1", "unknown", "(Not Set)", "61"] * 10])
    refresh(models / "lists", joined(CLICKS, late), tmp_path)
    lists = Scorer(tmp_path / "fresh").score(None, None, options=Options(top_k=99), for_users=[0])
    assert set(lists.scored["item_id"].to_pylist()) == {*map(str, range(ITEMS)), "61"}


HEALTHY = {
    "a sale with ten times the traffic": joined(LOG, impressions(10_000, 24, 25, 0.1, seed=1)),
    "late events": joined(LOG, impressions(1000, 15, 20, seed=2)),
    "some users only": LOG.filter(pc.field("user_id") < 60),
    "the last week only": LOG.filter(TIME > START + 18 * DAY),
    "another column of zeros and ones": replace(LOG, is_mobile=[np.arange(len(LOG)) % 9 == 0]),
    "times as text": replace(LOG, timestamp=LOG["timestamp"].cast("string")),
}


@each_command
@pytest.mark.parametrize("model", ["lists", "impressions", "sampled"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_log_passes_without_a_warning(command, model, name, models, tmp_path, caplog):
    log = HEALTHY[name].filter(IS_CLICK) if model == "lists" else HEALTHY[name]
    command(models / model, log, tmp_path)
    assert "training's" not in caplog.text


def test_a_mix_that_had_changed_by_trainings_end_is_the_usual_one(tmp_path):
    log = joined(impressions(5000, 0, 17, 0.05), impressions(3000, 17, 25, 0.4, seed=1))
    train_briefly(None, tmp_path / "run", samples=log, until=TRAINED, config=CONFIG)
    dien_batch.export(tmp_path / "run", tmp_path / "bundle")
    refresh(tmp_path / "bundle", log, tmp_path)
    with pytest.raises(DienError, match="mix of 'label'"):
        refresh(tmp_path / "bundle", log.filter((TIME < TRAINED) | IS_CLICK), tmp_path)


def test_a_stalled_log_is_refused_only_if_items_are_short_lived(models, built_once, tmp_path):
    refresh(models / "lists", CLICKS, tmp_path, as_of=START + 28 * DAY)
    news = built_once("readers", readers.build_site) / "bundle"
    refresh(news, readers.before(125), tmp_path, as_of=readers.at(131))
    with pytest.raises(DienError, match=r"2 days lie between.*--max-stale-days"):
        refresh(news, readers.before(125), tmp_path, as_of=readers.at(125 + 48))
