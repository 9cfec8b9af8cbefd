"""A backtest of lists plays the job's schedule, on a log whose items live for hours."""

import re

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import dien_batch
from dien_batch import Options, Scorer
from dien_batch.cli import main
from dien_batch.replay import Counters

from helpers import flags, replace, write
from quick import limit_ranker
from readers import (
    CONFIG,
    EVENTS,
    FIRST_NEW_ITEM,
    HOURS,
    ITEMS,
    TIME,
    TRAINED_HOURS,
    USERS,
    at,
    before,
    build_site,
    train_briefly,
)

CUT_OFFS = range(TRAINED_HOURS, HOURS, 3)
AS_OF = at(TRAINED_HOURS)


@pytest.fixture(scope="module")
def site(built_once):
    return built_once("readers", build_site)


@pytest.fixture(scope="module")
def result(site):
    return dien_batch.backtest(site / "bundle", histories=EVENTS, as_of=AS_OF)


@pytest.fixture(scope="module")
def published(site, tmp_path_factory):
    """The lists of a job that refreshes the bundle of the one before, with their cut-offs."""
    bundle, parts = site / "bundle", []
    for hours in CUT_OFFS:
        earlier, bundle = bundle, tmp_path_factory.mktemp("job") / "bundle"
        dien_batch.refresh(earlier, bundle, events=before(hours), as_of=at(hours))
        options = Options(as_of=at(hours), top_k=10)
        lists = Scorer(bundle).score(None, before(hours), options=options).scored
        parts.append(replace(lists, timestamp=[np.full(len(lists), at(hours))]))
    return pa.concat_tables(parts)


def read_next(hours):
    return before(hours + 3).filter(at(hours) <= TIME).select(["user_id", "item_id"])


def command(**values):
    return CliRunner().invoke(main, ["backtest", *flags(**values)], catch_exceptions=False)


def ndcgs(result):
    return {name: method["ndcg"] for name, method in result["methods"].items()}


def test_the_figures_are_those_of_a_refresh_and_a_job_at_each_cut_off(result, published):
    values = []
    for hours in CUT_OFFS:
        lists = published.filter(at(hours) == TIME).to_pandas().astype({"item_id": int})
        for user, read in read_next(hours).to_pandas().groupby("user_id").item_id:
            own = lists[lists.user_id == user]
            ideal = (1 / np.log2(np.arange(min(read.nunique(), 10)) + 2)).sum()
            values.append((own.item_id.isin(read) / np.log2(own["rank"] + 1)).sum() / ideal)
    assert (result["cut_offs"], result["lists"]) == (len(CUT_OFFS), len(values))
    assert ndcgs(result)["model"] == pytest.approx(np.mean(values))
    assert result["passed"]


def test_lists_with_times_are_judged_at_their_own_cut_offs(site, result, published):
    given = dien_batch.backtest(site / "bundle", histories=EVENTS, as_of=AS_OF, lists=published)
    assert given["methods"]["lists"] == given["methods"]["model"] == result["methods"]["model"]


def test_lists_that_were_all_made_too_late_are_not_beaten(site, published):
    late = published.filter(at(126) <= TIME)
    flags = {"as_of": AS_OF, "until": at(126), "lists": late}
    (reason,) = dien_batch.backtest(site / "bundle", histories=EVENTS, **flags)["warnings"]
    assert "--lists has no list" in reason


def test_the_available_items_may_all_be_newer_than_the_model(site):
    flags = {"as_of": at(138), "available": ITEMS[FIRST_NEW_ITEM:]}
    found = dien_batch.backtest(site / "bundle", histories=EVENTS, **flags)
    assert found["trusted"]
    assert ndcgs(found)["model"] > 0.4


def test_later_events_change_no_figure_of_an_earlier_cut_off(site):
    def figures(events, **flags):
        return dien_batch.backtest(site / "bundle", histories=events, as_of=AS_OF, **flags)

    assert figures(EVENTS, until=at(129))["methods"] == figures(before(129))["methods"]


def test_a_few_wrong_clocks_change_no_figure(site, result):
    strays = replace(EVENTS[:3], timestamp=[at([400, 9000, 9001])])
    events = pa.concat_tables([EVENTS, strays])
    assert dien_batch.backtest(site / "bundle", histories=events, as_of=AS_OF) == result


def test_trending_is_the_baseline_to_beat_on_news(result):
    figures = ndcgs(result)
    assert figures["trending"] > 3 * figures["popular"]
    assert figures["model"] > figures["trending"] > max(figures["recent"], figures["covisitation"])


def test_a_model_that_ignores_what_is_trending_fails(site, tmp_path):
    train_briefly(before(24), tmp_path / "run", preset="paper", config=None, epochs=1)
    dien_batch.export(tmp_path / "run", tmp_path / "bundle")
    tables = {"histories": site / "events.parquet", "as_of": at(24), "until": at(36)}
    shown = command(model=tmp_path / "bundle", **tables, scored_every="3h")
    assert shown.exit_code == 3
    assert "The model LOSES TO trending" in shown.stdout
    assert "trending" in shown.stderr.partition("Failed: --model is worse than")[2]


@pytest.mark.parametrize("has_times", [True, False])
def test_a_model_that_loses_to_given_lists_fails(has_times, site, tmp_path):
    """The lists are what each user went on to read."""
    parts = []
    for hours in CUT_OFFS[: 2 if has_times else 1]:
        read = read_next(hours)
        times = {"timestamp": [np.full(len(read), at(hours))]} if has_times else {}
        parts.append(replace(read, rank=[np.arange(len(read))], **times))
    tables = write(tmp_path, lists=pa.concat_tables(parts), histories=EVENTS)
    until = at(TRAINED_HOURS + 3 * len(parts))
    shown = command(model=site / "bundle", **tables, as_of=AS_OF, until=until)
    assert (shown.exit_code, shown.stderr.splitlines()[-1]) == (
        3,
        "Failed: --model is worse than --lists.",
    )
    assert re.search(r"--lists( +1\.0000 ±\S+){4}", shown.stdout)


def test_affinity_lists_the_items_of_a_users_favorite_value(site):
    """Each reader goes through the first ten articles of one topic, in an order of their own."""
    rng, topics = np.random.default_rng(0), ITEMS["topic"].to_numpy()
    shelves = [np.flatnonzero(topics == topic)[:10] for topic in np.unique(topics)]
    user, step = np.divmod(np.arange(USERS * 6), 6)
    items = np.concatenate([rng.permutation(shelves[each % 4])[:6] for each in range(USERS)])
    events = {"user_id": user, "item_id": items, "timestamp": at(121 + 3 * step)}
    flags = {"as_of": at(135), "exclude_seen": True, "k": 5}
    methods = dien_batch.backtest(site / "bundle", histories=events, **flags)["methods"]
    assert methods["affinity"]["hit_rate"] == 1
    assert methods["popular"]["hit_rate"] < 0.4


def test_baselines_that_give_the_same_lists_are_one_row(site):
    flags = {"as_of": AS_OF, "until": at(123), "exclude_seen": True}
    shown = dien_batch.backtest(site / "bundle", histories=EVENTS, **flags)
    assert shown["same_as"]["recent"] == "popular"
    assert "recent" not in shown["methods"].keys() | shown["ndcg_differences"].keys()
    assert len(set(ndcgs(shown).values())) == len(shown["methods"])


def test_a_bundle_that_was_refreshed_past_the_cut_off_is_not_trusted(site, tmp_path):
    def warnings(hours):
        bundle = tmp_path / str(hours)
        dien_batch.refresh(site / "bundle", bundle, events=EVENTS, as_of=at(hours))
        flags = {"as_of": at(126), "until": at(129)}
        return dien_batch.backtest(bundle, histories=EVENTS, **flags)["warnings"]

    assert warnings(126) == []
    (reason,) = warnings(127)
    assert "--model was refreshed with events up to" in reason


def test_anonymous_sessions_are_judged_on_each_next_event(tmp_path, monkeypatch):
    """A session walks four steps along a ring of items. The model learned from shuffled items."""
    rng, (session, step) = np.random.default_rng(0), np.divmod(np.arange(4000), 4)
    items = (rng.integers(100, size=1000)[session] + step) % 100
    events = {"user_id": session, "item_id": items, "timestamp": at(session / 10 + step / 25)}
    junk, as_of = events | {"item_id": rng.permutation(items)}, at(80)
    config = CONFIG | {"features": {}}
    limit_ranker(monkeypatch, 5)
    train_briefly(junk, tmp_path / "run", config=config, until=as_of)
    dien_batch.export(tmp_path / "run", tmp_path / "bundle")
    flags = {"model": tmp_path / "bundle", **write(tmp_path, histories=events), "as_of": as_of}

    each = command(**flags)
    assert each.exit_code == 3
    assert "before each of their events" in each.stdout
    assert "The model LOSES TO co-visitation" in each.stdout
    scheduled = command(**flags, scored_every="6h")
    assert scheduled.exit_code == 4
    assert "give --scored-every 0" in scheduled.stderr


def test_trainings_figure_is_the_backtests_for_the_held_out_time(result, tmp_path):
    held_out = {"validation_size": len(EVENTS) - len(before(TRAINED_HOURS)), "epochs": 1}
    flags = {
        "items": ITEMS[:FIRST_NEW_ITEM],
        "scored_every": "3h",
        "config": CONFIG | {"training": held_out},
    }
    figure = train_briefly(EVENTS, tmp_path / "run", **flags)
    assert figure == pytest.approx(ndcgs(result)["model"], rel=0.08)


def test_each_further_night_costs_what_is_new_in_it(site, monkeypatch):
    """The log is four times as long, with as many more nights."""
    read, advanced = [], Counters.advanced

    def watched(counters, events, watermark):
        read.append(len(events.times))
        return advanced(counters, events, watermark)

    def events_read(nights):
        steps = np.arange(40 * nights)
        hours = TRAINED_HOURS + 24 * steps / 40
        later = pa.table({"user_id": steps % 13, "item_id": steps % 7, "timestamp": at(hours)})
        events = pa.concat_tables([before(TRAINED_HOURS)[-200:], later])
        read.clear()
        flags = {"as_of": AS_OF, "scored_every": "1d"}
        assert dien_batch.backtest(site / "bundle", histories=events, **flags)["cut_offs"] == nights
        return sum(read)

    monkeypatch.setattr(Counters, "advanced", watched)
    assert 0 < events_read(40) < 4.5 * events_read(10)
