"""Scoring never loses a feature silently: it reports unknown values and padding."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import USERS, cli, context_columns, refusal, replace, summary, write


@pytest.fixture
def full_job(job, full_model, shop, paths, tmp_path, many_buckets):
    context = context_columns(len(shop["candidates"]), np.random.default_rng(0))
    candidates = replace(shop["candidates"], **{name: [x] for name, x in context.items()})
    return (
        job
        | write(tmp_path, candidates=candidates)
        | {"model": full_model / "bundle", "users": paths["users"]}
    )


def spoil(job, table, column, value, share, folder):
    rows = pq.read_table(job[table])
    values = rows[column].to_pylist()
    values[: int(share * len(rows))] = [value] * int(share * len(rows))
    spoiled = replace(rows, **{column: pa.array(values, rows[column].type)})
    return job | write(folder / "spoiled", **{table: spoiled})


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [("candidates", "device", "tv"), ("candidates", "hour", None), ("users", "country", "fr")],
)
def test_a_field_that_is_wholly_unknown_stops_the_job_by_name(
    table, column, value, full_job, tmp_path
):
    job = spoil(full_job, table, column, value, 1, tmp_path)
    assert f"feature {column!r} are missing or unknown" in refusal("score", **job, max_cold_users=1)
    assert not (job["output"] / "_SUCCESS").exists()
    cli("score", **job, max_unknown_values=1)


def test_rates_stand_beside_those_of_training_and_set_the_limit(full_job, tmp_path):
    assert "Warning" not in cli("score", **full_job).output
    job = spoil(full_job, "candidates", "device", "tv", 0.5, tmp_path) | {"overwrite": True}
    problem = "50% of the values of the context feature 'device'"
    refused = refusal("score", **job)
    assert problem in refused
    assert "those values: 'tv'; the model's: 'desk', 'phone'" in refused
    assert problem in cli("score", **job, max_unknown_values=0.5).output
    rates = summary(job["output"])["unknown_rates"]
    assert rates["context.device"] == {"rate": pytest.approx(0.5, abs=0.001), "in_training": 0}
    # Of the 30 users of training's latest days, 2 had no profile.
    assert rates["profile.country"] == {"rate": 1 / USERS, "in_training": 2 / 30}
    assert rates["history"] == {"rate": 0, "in_training": 0}
    assert "--max-unknown-values 0.5" in refusal("score", **job, max_unknown_values=0.4)


def test_unknown_events_and_event_features_have_limits(job, rich, tmp_path):
    job |= {"model": rich["bundle"], "histories": rich["events"]}
    assert "event feature 'action'" in refusal(
        "score", **spoil(job, "histories", "action", "pv", 1, tmp_path)
    )
    job = spoil(job, "histories", "item_id", 999, 0.03, tmp_path)
    assert "of the events have an item" in refusal("score", **job, max_unknown_events=0.02)


@pytest.mark.parametrize(("filler", "left"), [(0, False), (-1, True), (999, False)])
def test_padding_is_refused_and_nulls_are_not_padding(filler, left, job, scorer, shop, tmp_path):
    def lists(filler):
        real = [[1 + user % 7, 9, 12][: 1 + user % 3] for user in range(USERS)]
        padded = [[filler] * 9 + items if left else items + [filler] * 9 for items in real]
        return {"user_id": range(USERS), "history": padded if filler != "none" else real}

    job |= write(tmp_path, histories=lists(filler))
    assert f"padded with '{filler}'" in refusal("score", **job)
    assert "Scores may be wrong" in cli("score", **job, max_unknown_events=1).output
    with_nulls, plain = (scorer.score(shop["candidates"], lists(x)).scored for x in (None, "none"))
    assert with_nulls.equals(plain)
    if filler <= 0:
        assert "padded" in refusal("train", events=job["histories"], output=tmp_path / "run")


def test_a_scorer_warns_of_what_a_few_users_cannot_prove(scorer, shop, caplog):
    scorer.score(shop["candidates"], {"user_id": [1, 2], "history": [[5] + [-1] * 9] * 2})
    assert "padded with '-1'" in caplog.text


def test_replaying_the_log_makes_nobody_cold_who_has_a_second_day(job, shop):
    cli("score", **job | {"candidates": job["histories"]})
    days = shop["events"].group_by("user_id").aggregate([("timestamp", "count_distinct")])
    assert summary(job["output"])["counts"]["cold_users"] == days.column(1).to_pylist().count(1)
