"""A bad night is refused with its cause and one flag, and an unusual but healthy one is not."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError, Options
from dien_batch._storage import Location
from dien_batch.options import InputLimits, Limits, TrainLimits
from dien_batch.scoring import (
    Bundle,
    Cohort,
    Counts,
    Hardware,
    Measure,
    Scores,
    check_counts,
    check_inputs,
    event_mix,
    open_engine,
)
from dien_batch.scoring.accounting._checks import CHECKS

from helpers import DAY, ITEMS, START, USERS, cli, refusal, replace, write

AS_TRAINED = {"cold_users": 0, "unknown_items": 0, "skipped_events": 0, "history": 0}


@pytest.fixture(scope="module")
def engine(bundle):
    return open_engine(Bundle.load(Location.parse(bundle)), Hardware("cpu"))


def judge(engine, candidates, histories, in_training=AS_TRAINED, **flags):
    """As the job does, with the users in two buckets."""
    options, counts = Options(**flags), Counts()
    for odd in (0, 1):
        given, events = (
            table.filter(np.array([hash_of(user) for user in table["user_id"].to_pylist()]) == odd)
            for table in (candidates, histories)
        )
        cohort = Cohort(engine.encoders, options, events, None)
        Scores.collect(engine, cohort, [given])
        counts += Counts.from_json(vars(cohort.counts))
    check_counts(counts, options, options, in_training, None)
    return counts


def hash_of(user):
    return sum(str(user).encode()) % 2


def spoiled(table, column, share, change):
    values = table[column].to_pylist()
    cut = int(share * len(values))
    return replace(table, **{column: pa.array([*map(change, values[:cut]), *values[cut:]])})


@pytest.mark.parametrize(
    ("table", "column", "change", "flag", "shown"),
    [
        ("events", "user_id", lambda x: x + 1000, "cold-users", r"users: '\d\d?'.*users: '10\d\d'"),
        ("events", "timestamp", lambda x: None, "skipped-events", "skipped"),
        ("events", "item_id", lambda x: x + 1000, "unknown-events", r"'10\d\d'.*model's: '0'"),
        ("candidates", "item_id", lambda x: x + 1000, "unknown-items", r"'10\d\d'.*model's: '0'"),
        ("candidates", "item_id", lambda x: None, "rejected", "missing item_id"),
    ],
)
def test_most_is_refused_and_a_fifth_passes(table, column, change, flag, shown, engine, shop):
    def night(share, **flags):
        tables = shop | {table: spoiled(shop[table], column, share, change)}
        return judge(engine, tables["candidates"], tables["events"], **flags)

    night(0.2)
    with pytest.raises(DienError, match=f"{shown}.*--max-{flag} ") as refused:
        night(0.7)
    asked = re.findall(r"--(max-\S+) ([\d.]*\d)", str(refused.value))
    night(0.7, **{name.replace("-", "_"): float(value) for name, value in asked})


def test_the_limit_follows_training(engine, shop):
    news = spoiled(shop["candidates"], "item_id", 0.85, lambda item: item + 1000)
    for flags in ({}, {"reject_unknown_items": True}):
        judge(engine, news, shop["events"], {"unknown_items": 0.83}, **flags)
    with pytest.raises(DienError, match="where 60% is usual"):
        judge(engine, news, shop["events"], {"unknown_items": 0.6})


def test_a_model_that_stored_no_share_follows_the_replaced_result():
    counts = Counts(users=1000, cold_users=700)
    with pytest.raises(DienError, match="70% of the users"):
        check_counts(counts, Options(), Limits(), {}, None)
    replaced = {"counts": {}, "rates": {"cold_users": 0.65}}
    check_counts(counts, Options(), Limits(), {}, replaced)
    with pytest.raises(DienError, match="70% of the users"):
        check_counts(counts, Options(), Limits(), {"cold_users": 0.1}, replaced)


def test_no_flag_lifts_another_limit(engine, shop):
    events = spoiled(shop["events"], "item_id", 1, lambda item: item + 1000)
    with pytest.raises(DienError, match="--max-unknown-events 1"):
        judge(engine, shop["candidates"], events, max_unknown_items=1, max_cold_users=1)


def test_nulls_that_pad_lists_are_no_skipped_events(engine, shop):
    lists = pa.table({"user_id": range(USERS), "history": [[3, 4] + [None] * 18] * USERS})
    assert judge(engine, shop["candidates"], lists).skipped_events == 18 * USERS


def test_stale_histories(engine, shop):
    tables = engine, shop["candidates"], shop["events"]
    judge(*tables, as_of="2024-01-26")
    with pytest.raises(DienError, match=r"2024-01-12; cut-off: 2026-01-12.*--max-stale-days 731\."):
        judge(*tables, as_of="2026-01-12")
    judge(*tables, as_of="2026-01-12", max_stale_days=731)
    judge(*tables, {"longest_pause": 31}, as_of="2024-03-01")
    late = pa.array(np.full(len(shop["candidates"]), START + 400 * DAY))
    with pytest.raises(DienError, match="389 days"):
        judge(engine, replace(shop["candidates"], timestamp=late), shop["events"])


@pytest.mark.parametrize("by_row", [False, True])
def test_events_after_the_cut_off_enter_no_count(by_row, engine, shop):
    events, candidates = shop["events"], shop["candidates"]
    later = spoiled(events, "item_id", 1, lambda item: item + 1000)
    later = replace(later, timestamp=pa.array(np.full(len(later), START + 20 * DAY)))
    flags = {"max_unknown_events": 0}
    if by_row:
        candidates = replace(candidates, timestamp=[np.full(len(candidates), START + 15 * DAY)])
    else:
        flags["as_of"] = "2024-01-16"
    counts = judge(engine, candidates, pa.concat_tables([events, later]), **flags)
    assert counts.unknown_item_events == 0


def test_histories_of_one_kind_of_event(rich, shop):
    engine = open_engine(Bundle.load(Location.parse(rich["bundle"])), Hardware("cpu"))
    events = pq.read_table(rich["events"])
    features = Cohort(engine.encoders, Options(), events, None).events["features"]
    tables, mix = (engine, shop["candidates"]), event_mix(engine.encoders, features)
    judge(*tables, events.filter(pc.field("timestamp") > pa.scalar(START + 5 * DAY)), mix)
    buys = events.filter(pc.field("action") == "buy")
    with pytest.raises(DienError, match=r"'action'.*now: 'buy' 100%.*in training: 'buy' [\d.]+%"):
        judge(*tables, buys, mix)
    judge(*tables, buys, mix, max_event_shift=0.8)


def test_predict_keeps_a_result_unless_its_replacement_is_whole(bundle, shop, tmp_path):
    few = shop["events"].filter(pc.field("user_id") < 4)
    paths = write(tmp_path, all=shop["events"], few=few, none=few[:0])
    paths |= write(tmp_path, stock={"item_id": range(ITEMS)}, broken={"item_id": [3]})
    flags = {"output": tmp_path / "lists.parquet", "overwrite": True, "top_k": 10}
    cli("predict", bundle, **flags, histories=paths["all"], available=paths["stock"])
    kept = flags["output"].read_bytes()
    for histories, stock, lost in [
        ("few", "stock", 90),
        ("none", "stock", 100),
        ("all", "broken", 90),
    ]:
        tables = {"histories": paths[histories], "available": paths[stock]}
        assert f"{lost}% of the " in refusal("predict", bundle, **flags, **tables)
    assert flags["output"].read_bytes() == kept

    cli("predict", bundle, **flags | {"top_k": 1}, histories=paths["all"])
    assert "now: 4; before: 40" in refusal("predict", bundle, **flags, histories=paths["few"])
    cli("predict", bundle, **flags, histories=paths["few"], max_shrinkage=0.9)


def test_predict_never_replaces_its_input_through_a_link(bundle, shop, tmp_path):
    paths = write(tmp_path / "data", candidates=shop["candidates"], histories=shop["events"])
    (tmp_path / "latest").symlink_to("data")
    output = tmp_path / "latest" / "candidates.parquet"
    assert "one of the inputs" in refusal("predict", bundle, **paths, output=output, overwrite=True)
    (tmp_path / "file").touch()
    below_a_file = tmp_path / "file" / "x" / "out.parquet"
    assert "Cannot write" in refusal("predict", bundle, **paths, output=below_a_file)


def test_a_scorer_refuses_ids_that_do_not_match_but_takes_new_users(scorer, shop, caplog):
    scorer.score({"user_id": [777], "item_id": [3]}, shop["events"])
    assert not caplog.text
    scorer.score(shop["candidates"], shop["events"][:0])
    assert "100% of the users have no history" in caplog.text
    events = spoiled(shop["events"], "user_id", 0.97, lambda user: user + 1000)
    with pytest.raises(DienError, match="--max-cold-users"):
        scorer.score(shop["candidates"], events)
    scorer.score(shop["candidates"], events, options=Options(max_cold_users=1))
    with pytest.raises(DienError, match="--max-cold-users"):
        scorer.score(shop["candidates"], shop["events"], options=Options(max_cold_users=0))


def test_trainings_inputs_go_by_the_same_table():
    sides = {"the samples'": "'42'", "the events'": "'0042'"}
    measures = [
        Measure("items_without_row", 900, 1000, "the items", sides),
        Measure("cold_samples", 7, 10),
    ]
    with pytest.raises(DienError, match=r"^Cannot train: 90% .*'42'.*'0042'") as refused:
        check_inputs(measures, InputLimits())
    assert re.findall("--max.*", str(refused.value)) == ["--max-unknown-values 0.9."]
    check_inputs(measures, InputLimits(max_unknown_values=0.9))


def test_each_limit_has_a_check():
    assert {check.flag for check in CHECKS.values()} == {
        *Limits.model_fields,
        *TrainLimits.model_fields,
    }


def test_a_model_with_counters_may_meet_more_new_items_but_not_only_those():
    def night(unknown, usual):
        counts = Counts(10_000, 10_000, unknown_item_rows=unknown, has_counters=True)
        check_counts(Counts() + counts, Options(), Limits(), {"unknown_items": usual}, None)

    night(8300, usual=0.3)
    for unknown, usual in [(10_000, 0.3), (8300, 0.02)]:
        with pytest.raises(DienError, match="--max-unknown-items"):
            night(unknown, usual)
