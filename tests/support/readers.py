"""Six days of reading on a generated news site, and a model of lists that knows the first five."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import dien_batch

from helpers import START, write
from quick import limit_queries, skip_report

USERS, HOURS, TRAINED_HOURS = 200, 144, 120
CONFIG = {
    "model": {"embedding_size": 8, "max_history": 8},
    "features": {"text": ["title"]},
    "training": {"epochs": 1},
}
TIME = pc.field("timestamp")


def at(hours):
    return START + np.multiply(hours, 3600e6).astype("timedelta64[us]")


def reading_tables(seed=0):
    """An article comes out each hour, and is read for a few. Each reader favors one of 4 topics."""
    rng, born = np.random.default_rng(seed), np.arange(-6, HOURS)
    topic, appeal = rng.integers(4, size=len(born)), 0.7 * rng.normal(size=len(born))
    hours = np.sort(rng.uniform(0, HOURS, 45 * HOURS))
    user, age = rng.integers(USERS, size=len(hours)), hours[:, None] - born
    logits = np.where(age > 0, appeal - age / 5 + 2 * (topic == user[:, None] % 4), -np.inf)
    item = (logits + rng.gumbel(size=age.shape)).argmax(axis=1)
    items = {
        "item_id": np.arange(len(born)),
        "topic": [f"topic {each}" for each in topic],
        "tags": [list(rng.choice(list("wxyz"), n)) for n in rng.integers(4, size=len(born))],
        "title": [" ".join(rng.choice(["Rain", "vote", "cup", "tax"], 3)) for _ in born],
        "embedding": [*rng.normal(size=(len(born) - 1, 80)).tolist(), None],
    }
    return pa.table({"user_id": user, "item_id": item, "timestamp": at(hours)}), pa.table(items)


EVENTS, ITEMS = reading_tables()
FIRST_NEW_ITEM = TRAINED_HOURS + 6


def before(hours, events=EVENTS):
    return events.filter(at(hours) > TIME)


def train_briefly(events, run, **flags):
    with pytest.MonkeyPatch.context() as patch:
        skip_report(patch)
        limit_queries(patch, 700)
        return dien_batch.train(events, run, **{"config": CONFIG} | flags)


def build_site(folder):
    write(folder, events=EVENTS)
    flags = {"items": ITEMS[:FIRST_NEW_ITEM], "scored_every": "3h", "until": at(TRAINED_HOURS)}
    train_briefly(EVENTS, folder / "run", **flags)
    dien_batch.export(folder / "run", folder / "bundle")
