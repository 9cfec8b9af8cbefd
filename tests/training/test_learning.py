"""What the model learns from generated data with a planted signal, and from data with none."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dien_batch

from helpers import cli, write

USERS, ITEMS = 1500, 20

pytestmark = pytest.mark.usefixtures("quick_training")


def fit_and_judge(folder, tables, held_out, model=""):
    """Metrics on rows that took no part in training, nor in choosing the epoch."""
    paths = write(folder, **tables)
    (folder / "config.toml").write_text(f"[model]\nembedding_size = 8\nstate_width = 8\n{model}")
    dien_batch.train(**paths, output=folder / "run", config=folder / "config.toml", epochs=8)
    cli(
        "predict",
        folder / "run",
        **write(folder, candidates=held_out),
        histories=paths["events"],
        users=paths.get("users"),
        output=folder / "scored.parquet",
    )
    return dien_batch.evaluate(folder / "scored.parquet")


def impressions(rng, rows, **context):
    shown = {"user_id": rng.integers(USERS, size=rows), "item_id": rng.integers(ITEMS, size=rows)}
    return {**shown, "timestamp": np.full(rows, 100), **context}


def split(samples):
    table = pa.table(samples)
    return table[:-2000], table[-2000:]


def random_events(rng):
    user, step = np.divmod(np.arange(3 * USERS), 3)
    return {"user_id": user, "item_id": rng.integers(ITEMS, size=len(user)), "timestamp": step}


def aucs_of_augru_and_pooled(folder, events, samples, settings):
    samples, held_out = split(samples)
    tables = {"events": events, "samples": samples}
    return [
        fit_and_judge(folder / kind, tables, held_out, f"evolution = '{kind}'\n{settings}")["auc"]
        for kind in ("augru", "pooled")
    ]


def test_dien_beats_pooling_where_only_the_order_tells(tmp_path):
    """Everybody has the same four items, and clicks the one that they had last."""
    rng = np.random.default_rng(0)
    histories = rng.permuted(np.tile(np.arange(4), (USERS, 1)), axis=1)
    user, step = np.divmod(np.arange(4 * USERS), 4)
    events = {"user_id": user, "item_id": histories.ravel(), "timestamp": step}
    samples = {"user_id": user, "item_id": step, "timestamp": np.full(len(user), 100)}
    samples["label"] = histories[user, -1] == step
    settings = "signals = false\nsimilarity = false\ntime = false"  # each would tell the order too
    augru, pooled = aucs_of_augru_and_pooled(tmp_path, events, samples, settings)
    assert augru > 0.95
    assert pooled < 0.55


def test_the_augru_follows_two_interleaved_interests(tmp_path):
    """Users browse two of four aisles in turns. In each, they want what follows their latest."""
    rng = np.random.default_rng(0)
    aisles = rng.permuted(np.tile(np.arange(4), (USERS, 1)), axis=1)[:, :2]
    turns = rng.permuted(np.tile([0, 0, 0, 1, 1, 1], (USERS, 1)), axis=1)
    shelves = rng.permuted(np.tile(np.arange(3), (USERS, 2, 1)), axis=2)
    user, step = np.divmod(np.arange(6 * USERS), 6)
    turn, place = turns.ravel(), np.where(turns, turns.cumsum(1), (1 - turns).cumsum(1)).ravel() - 1
    items = 3 * aisles[user, turn] + shelves[user, turn, place]
    events = {"user_id": user, "item_id": items, "timestamp": step}
    samples = {**events, "timestamp": np.full(len(user), 100)}
    samples["label"] = shelves[user, turn, place] == (shelves[user, turn, 2] + 1) % 3
    settings = "signals = false\ntime = false\ndropout = 0"
    augru, pooled = aucs_of_augru_and_pooled(tmp_path, events, samples, settings)
    assert augru > 0.95
    assert pooled < 0.9  # it sees the very last behavior, and so gets one aisle right


@pytest.mark.parametrize("source", ["profile", "context"])
def test_a_feature_is_learned_and_scores_are_calibrated(source, tmp_path):
    rng = np.random.default_rng(0)
    age, device = rng.uniform(18, 80, USERS), rng.choice(["phone", "desk"], 8000)
    samples = impressions(rng, len(device), device=device)
    keen = age[samples["user_id"]] < 45 if source == "profile" else device == "phone"
    # The feature flips which items are liked, so neither it nor the item tells anything alone.
    chance = np.where(keen == (samples["item_id"] % 2 == 0), 0.6, 0.02)
    samples, held_out = split({**samples, "label": rng.random(len(chance)) < chance})
    users = {"user_id": np.arange(USERS), "age": age}
    tables = {"events": random_events(rng), "samples": samples, "users": users}

    metrics = fit_and_judge(tmp_path, tables, held_out, "[features]\ncontext = ['device']")
    assert metrics["auc"] > 0.79  # the true chances give 0.84
    assert metrics["mean_score"] == pytest.approx(metrics["positive_rate"], abs=0.03)
    assert metrics["calibration_error"] < 0.07


def test_random_labels_give_an_auc_near_a_half(tmp_path):
    rng = np.random.default_rng(0)
    samples, held_out = split({**impressions(rng, 6000), "label": rng.random(6000) < 0.3})
    metrics = fit_and_judge(tmp_path, {"events": random_events(rng), "samples": samples}, held_out)
    assert metrics["auc"] == pytest.approx(0.5, abs=0.04)


def test_the_demo_learns_drifting_interests(tmp_path):
    shown = cli("demo", users=400, output=tmp_path).output
    assert "Top items for user-" in shown
    assert pq.read_table(tmp_path / "scored").num_rows == 400 * 100
    assert dien_batch.evaluate(tmp_path / "scored")["auc"] > 0.75
    assert "The model beats co-visitation" in shown.splitlines()[-2]
    assert (tmp_path / "backtest.html").exists()
