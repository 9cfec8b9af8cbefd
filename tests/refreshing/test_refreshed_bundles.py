"""Scoring with a bundle that `refresh` has given new items, by the package and by the example."""

import json
import runpy

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dien_batch
from dien_batch import Options, Scorer
from dien_batch.retrieval import Retriever

from helpers import (
    DAY,
    ITEMS,
    RICH_FEATURES,
    ROOT,
    START,
    USERS,
    cli,
    lively_run,
    refusal,
    replace,
    rich_tables,
    store,
    summary,
    write,
)

FORMATS = ROOT / "tests" / "formats"
COLD, DESCRIBED, UNSOLD, UNKNOWN = [100, 101, 102], 102, 103, 999
AS_OF = START + 14 * DAY
example = runpy.run_path(str(ROOT / "export" / "score_bundle.py"))


def with_a_later_day(events):
    """On it, 60 events go to the cold items and to two known ones."""
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.choice(5 * USERS, 60, replace=False), 5)
    later = replace(
        events[:60],
        user_id=[users],
        item_id=[np.array([*COLD, 3, 4])[items]],
        timestamp=[START + 12 * DAY + rng.integers(86_400, size=60).astype("timedelta64[s]")],
    )
    return pa.concat_tables([events, later])


@pytest.fixture(scope="module")
def folder(built_once):
    """A `bundle` for which carts are no positives, and copies that are refreshed: `counted` with
    the `later` events, and `described` also with two new items' features.
    """

    def build(folder):
        tables = rich_tables()
        weights = {"target_weights": {"action": {"cart": 0}}}
        paths = write(folder, **tables)
        store(lively_run(paths, "default", RICH_FEATURES, weights, embedding_size=8), folder)
        new = replace(tables["items"][1:3], item_id=[[DESCRIBED, UNSOLD]])
        later = write(folder, later=with_a_later_day(tables["events"]), new=new)
        flags = {"events": later["later"]}
        dien_batch.refresh(folder / "bundle", folder / "counted", **flags)
        dien_batch.refresh(folder / "bundle", folder / "described", **flags, items=later["new"])

    return built_once("refreshed", build)


def assert_the_example_agrees(bundle, events, users=None):
    """For some users, with an as-of time and without one."""
    scorer, items = Scorer(bundle, device="cpu"), [*range(0, ITEMS, 3), 4, *COLD, UNSOLD, UNKNOWN]
    again = events[-60:]["timestamp"].to_numpy() + np.timedelta64(1, "s")
    events = pa.concat_tables([events, replace(events[-60:], timestamp=[again])])
    log = events.to_pandas().sort_values("timestamp", kind="stable")
    log["seconds"] = log.timestamp.astype("datetime64[us]").astype(int) / 1e6
    manifest = json.loads((bundle / "manifest.json").read_text())
    fields = {
        group: [spec["name"] for spec in manifest.get(f"{group}_fields", [])]
        for group in ("profile", "context", "event")
    }
    context = {"device": "desk", "hour": 9.5} if fields["context"] else {}
    with_cold_items = log.user_id[log.item_id.isin(COLD) & (log.user_id > 1)]
    for user, as_of in [(5, None), *((x, AS_OF) for x in with_cold_items[:3]), (120, AS_OF)]:
        own = log[log.user_id == user]
        profile = users.to_pandas().set_index("user_id", drop=False).loc[user] if users else {}
        history = example["History"](
            own.item_id.astype(str).tolist(),
            own.seconds.tolist(),
            {name: own[name].astype(str).tolist() for name in fields["event"]},
            as_of and as_of.astype(float) / 1e6,
        )
        features = {x: str(y) for x, y in context.items()}
        features |= {name: str(profile[name]) for name in fields["profile"]}
        actual = example["score"](bundle, history, list(map(str, items)), features)
        rows = pa.Table.from_pylist([{"user_id": user, "item_id": x, **context} for x in items])
        options = Options(as_of=as_of and str(as_of), max_cold_users=1)
        expected = scorer.score(rows, events, users, options).scored["score"]
        assert len(expected.unique()) > 5
        hint = "Does export/score_bundle.py compute each signal as dien_batch/signals does?"
        np.testing.assert_allclose(actual, expected, rtol=2e-4, err_msg=hint)


@pytest.mark.parametrize("name", ["bundle", "counted", "described"])
def test_the_example_gives_the_packages_scores(name, folder):
    assert_the_example_agrees(folder / name, pq.read_table(folder / "later.parquet"))


@pytest.mark.parametrize("stored", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_the_example_reads_every_stored_format(stored):
    events, users = (pq.read_table(stored / f"{x}.parquet") for x in ("histories", "users"))
    # The example takes events in the order given, and the package has its own among equal times.
    times = events["timestamp"].to_numpy() + np.arange(len(events)).astype("timedelta64[s]")
    events = replace(events, timestamp=[times])
    assert_the_example_agrees(stored / "bundle", with_a_later_day(events), users)


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("[!12]*")), ids=lambda path: path.name)
def test_a_stored_bundle_refreshes_and_scores(stored, tmp_path):
    tables = {x: pq.read_table(stored / f"{x}.parquet") for x in ("histories", "users")}
    events = with_a_later_day(tables["histories"])
    paths = write(tmp_path, later=events)
    assert dien_batch.refresh(stored / "bundle", tmp_path / "new", events=paths["later"]) == 60
    assert_the_example_agrees(tmp_path / "new", events, tables["users"])

    rows = {"user_id": [5] * 3, "item_id": [3, 4, 5]}
    before, after = (
        Scorer(bundle).score(rows, events, tables["users"], Options(as_of=str(AS_OF))).scored
        for bundle in (stored / "bundle", tmp_path / "new")
    )
    assert (before["score"].to_numpy() != after["score"].to_numpy()).all()
    options = Options(top_k=100, as_of=str(AS_OF))
    listed = Scorer(tmp_path / "new").score(None, events, tables["users"], options).scored
    # The ranker of lists in format 3 cannot tell from counts alone how good an item is.
    cold = [] if stored.name == "3" else COLD
    assert set(listed["item_id"].to_pylist()) == {*range(ITEMS), *cold}


@pytest.mark.parametrize(("name", "new"), [("counted", COLD), ("described", [*COLD, UNSOLD])])
def test_cold_items_enter_lists_and_obey_caps(name, new, folder, tmp_path):
    flags = {"model": folder / name, "histories": folder / "later.parquet", "explain": 2}
    cli("score", **flags, top_k=100, output=tmp_path / "all")
    assert set(pd.read_parquet(tmp_path / "all").item_id) == {*range(ITEMS), *new}
    assert summary(tmp_path / "all")["counts"]["rows_rejected"] == 0

    stock = pd.DataFrame({"item_id": [1, 2, 3, *new], "shelf": [0, 0, 0, *[1] * len(new)]})
    flags |= write(tmp_path, available=stock)
    cli("score", **flags, top_k=5, max_per="shelf=2", output=tmp_path / "capped")
    shelves = pd.read_parquet(tmp_path / "capped").merge(stock).groupby(["user_id", "shelf"])
    assert shelves.size().tolist() == [2] * (2 * USERS)


@pytest.mark.parametrize("name", ["counted", "described"])
@pytest.mark.parametrize("boost", [None, "margin"])
def test_retrieval_finds_cold_items(name, boost, folder, monkeypatch):
    scorer, events = Scorer(folder / name), pq.read_table(folder / "later.parquet")
    stock = {"item_id": [*range(ITEMS), *COLD], "margin": [1] * ITEMS + [2] * len(COLD)}
    options = Options(top_k=25, boost=boost)
    every = scorer.score(None, events, options=options, available=stock).scored
    monkeypatch.setattr(Retriever, "is_worthwhile", lambda *_: True)
    found = scorer.score(None, events, options=options, available=stock).scored
    assert found["item_id"].equals(every["item_id"])
    assert set(COLD) < set(found["item_id"].to_pylist())


@pytest.mark.parametrize("name", ["counted", "described"])
def test_a_cold_item_gets_an_audience(name, folder):
    scorer, events = Scorer(folder / name), pq.read_table(folder / "later.parquet")
    options = Options(top_users=4, without_activity=True)
    found = scorer.score(None, events, options=options, available={"item_id": COLD}).scored
    pairs = {"user_id": np.arange(USERS).repeat(len(COLD)), "item_id": COLD * USERS}
    every = scorer.score(pairs, events).scored.to_pandas()
    best = every.sort_values(["item_id", "score"], ascending=[True, False]).groupby("item_id")
    assert found["item_id"].to_pylist() == np.repeat(COLD, 4).tolist()
    np.testing.assert_allclose(found["score"], best.head(4).score, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "new"),
    [
        ("counted", "similar", []),
        ("described", "similar", [DESCRIBED, UNSOLD]),
        ("counted", "together", COLD),
        ("described", "together", [*COLD, UNSOLD]),
    ],
)
def test_related_lists_have_the_new_items_that_they_can_judge(name, kind, new, folder, tmp_path):
    dien_batch.related(folder / name, tmp_path, kind=kind, top_k=100)
    lists = pd.read_parquet(tmp_path).astype({"item_id": int, "related_id": int})
    assert set(lists.item_id) == set(lists.related_id) == {*range(ITEMS), *new}
    assert np.isfinite(lists.score).all()


@pytest.mark.parametrize("strays", [0, 3])
def test_histories_that_end_long_before_the_watermark_are_refused(strays, folder, tmp_path):
    events = pq.read_table(folder / "later.parquet")
    times = events["timestamp"].to_numpy() - 79 * DAY
    times[:strays] = START + 300 * DAY
    flags = write(tmp_path, histories=replace(events, timestamp=[times]))
    flags |= {"model": folder / "counted", "top_k": 3, "output": tmp_path / "out"}
    message = refusal("score", **flags)
    assert "79 days" in message
    assert "latest event: 2023-10-26; the bundle's counts: 2024-01-13" in message
    cli("score", **flags, max_stale_days=80)


def test_a_backfill_with_a_refreshed_bundle_is_refused(folder, tmp_path):
    flags = {"histories": folder / "later.parquet", "as_of": "2024-01-13", "top_k": 3}
    assert "after the cut-off" in refusal(
        "score", **flags, model=folder / "counted", output=tmp_path / "out"
    )
    cli("score", **flags, model=folder / "bundle", output=tmp_path / "out")
