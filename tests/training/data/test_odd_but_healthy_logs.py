"""Logs that look odd and are healthy: placeholders, an item 0, one-time visitors, no times."""

import numpy as np
import pyarrow as pa
import pytest

import dien_batch
from dien_batch import DienError, Options, Scorer
from dien_batch.tables import are_placeholders, canonical_ids

from helpers import START, replace
from quick import limit_ranker
from readers import train_briefly

CONFIG = {"model": {"embedding_size": 4, "max_history": 8}, "training": {"epochs": 1}}


@pytest.mark.parametrize(
    ("ids", "catalog", "expected"),
    [
        (["(not set)", "null", "0", "unknown", "i1"], None, ["(not set)", "null"]),
        (
            ["(not set)", "-1", "unknown", "-", "i1", "i9"],
            ["i1"],
            ["(not set)", "-1", "unknown", "-"],
        ),
        (["None", "0", "tent", "stove"], ["None", "0", "tent"], []),
        (["0", "1", "2"], ["1"], ["0"]),
    ],
)
def test_placeholders_are_told_from_real_ids(ids, catalog, expected):
    given = [x and canonical_ids(pa.array(x), "id") for x in (ids, catalog)]
    assert np.array(ids)[are_placeholders(*given)].tolist() == expected


def test_no_list_has_a_placeholder_and_a_best_seller_0_is_no_padding(tmp_path, monkeypatch):
    limit_ranker(monkeypatch, 5, linear_steps=5)
    rng = np.random.default_rng(0)
    users, usual = (
        rng.integers(100, size=1500),
        np.where(np.arange(100) < 40, 0, np.arange(100) % 9),
    )
    items = np.where(rng.random(1500) < 0.9, usual[users], rng.integers(12, size=1500)).astype("U9")
    items[rng.random(1500) < 0.05] = "(not set)"
    times = START + rng.integers(60 * 86_400, size=1500).astype("timedelta64[s]")
    log = pa.table({"user_id": users, "item_id": items, "timestamp": times})
    catalog = {"item_id": np.arange(10), "shelf": list("ab") * 5}  # it lacks two real items
    train_briefly(log, tmp_path / "run", items=catalog, config=CONFIG)
    dien_batch.export(tmp_path / "run", tmp_path / "bundle")
    dien_batch.refresh(tmp_path / "bundle", tmp_path / "bundle", events=log, overwrite=True)
    options = Options(top_k=20, max_unknown_events=0.1)
    lists = Scorer(tmp_path / "bundle").score(None, log, options=options).scored
    assert set(lists["item_id"].to_pylist()) == set(map(str, range(12)))


def test_visitors_who_each_see_one_page_train_a_click_model(shop, tmp_path):
    pages = np.arange(len(shop["samples"])) // 4
    times = START + pages.astype("timedelta64[h]")
    views = replace(shop["samples"], user_id=[pages], timestamp=[times])
    assert train_briefly(None, tmp_path / "run", samples=views, config=CONFIG) > 0
    # Events that all come too late are more likely a mistake.
    later = replace(views, timestamp=[times + np.timedelta64(1, "h")]).drop_columns("label")
    with pytest.raises(DienError, match=r"no earlier event.*--max-cold-users 1"):
        dien_batch.train(later, tmp_path / "other", samples=views)


def test_a_table_without_times_is_told_what_would_take_it(shop, tmp_path):
    events, samples = (shop[name].drop_columns("timestamp") for name in ("events", "samples"))
    with pytest.raises(DienError, match="as a list named history"):
        dien_batch.train(events, tmp_path / "run")
    with pytest.raises(DienError, match="add --ignore-time"):
        dien_batch.train(shop["events"], tmp_path / "run", samples=samples)
