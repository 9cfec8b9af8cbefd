"""The Beam job: its scores, its accounting and its refusals."""

import json
import shutil
import subprocess
import sys
from hashlib import sha256

import apache_beam as beam
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dien_batch import ScoreCandidates
from dien_batch.pipeline import _buckets, _job, _launch, _plan, _shuffle
from dien_batch.scoring import Engine

from helpers import (
    COLD_USER,
    LAUNCHER,
    UNKNOWN_ITEM,
    USERS,
    assert_same_scores,
    cli,
    context_columns,
    flags,
    refusal,
    replace,
    summary,
    write,
)


def predict(model, job, output):
    cli("predict", model, **{**job, "model": None, "output": output})
    return output


def test_the_job_equals_predict_with_pytorch(job, plain_model, shop, tmp_path, many_buckets):
    cli("score", **job)
    assert_same_scores(
        job["output"], predict(plain_model / "run", job, tmp_path / "torch.parquet"), 1e-5
    )
    assert_same_scores(job["output"], predict(job["model"], job, tmp_path / "onnx.parquet"))
    scored = pq.read_table(job["output"]).sort_by("row")
    assert scored.drop_columns(["score"]).equals(shop["candidates"])
    assert scored["score"].type == pa.float32()
    assert scored["score"].to_numpy().std() > 0.1
    assert summary(job["output"])["buckets"] > 3


def test_profiles_and_contexts_go_through_the_job(
    job, full_model, shop, paths, tmp_path, many_buckets
):
    context = context_columns(len(shop["candidates"]), np.random.default_rng(1))
    candidates = replace(shop["candidates"], **{name: pa.array(x) for name, x in context.items()})
    job["model"] = full_model / "bundle"
    assert "lacks the feature 'device'" in refusal("score", **job, users=paths["users"])
    job |= write(tmp_path, candidates=candidates)
    assert "Give --users" in refusal("score", **job)

    job["users"] = paths["users"]
    cli("score", **job)
    assert_same_scores(
        job["output"], predict(full_model / "run", job, tmp_path / "torch.parquet"), 1e-5
    )
    assert summary(job["output"])["counts"]["users_without_profile"] == 1


@pytest.mark.parametrize("seed", range(6))
def test_a_score_ignores_other_rows_row_order_and_file_splits(
    seed, job, shop, clean, tmp_path, monkeypatch
):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(_plan, "_BUCKET_ROWS", (int(rng.integers(50, 900)),) * 2)
    monkeypatch.setattr(_buckets, "_CHUNK_ROWS", int(rng.integers(20, 500)))
    monkeypatch.setattr(_launch, "_SPILL_BYTES", seed % 2 * 10**9)
    monkeypatch.setattr(_shuffle, "MAX_FAN_OUT", 2 + seed // 2)
    cells = int(rng.integers(5, 200))
    monkeypatch.setattr(Engine, "cells_of_a_call", lambda *_: cells)
    for module in (_plan, _job):
        monkeypatch.setattr(module, "READ_ROWS", int(rng.integers(30, 400)))

    kept = rng.permutation(len(clean))[: rng.integers(50, len(clean))]
    events = shop["events"].take(rng.permutation(len(shop["events"])))
    for role, table in [("candidates", shop["candidates"].take(kept)), ("histories", events)]:
        job[role] = tmp_path / role
        job[role].mkdir()
        cuts = np.sort(rng.integers(len(table), size=rng.integers(5)))
        for number, rows in enumerate(np.split(np.arange(len(table)), cuts)):
            pq.write_table(
                table.take(rows), job[role] / str(number), row_group_size=int(rng.integers(10, 300))
            )
    cli("score", f"--direct_num_workers={seed % 3 + 1}", **job)
    assert pq.read_table(job["output"])["row"].sort().to_pylist() == sorted(kept)
    assert_same_scores(job["output"], clean.take(kept))


def test_the_summary_counts_cold_users_and_unknown_items(job, shop, clean, bundle, many_buckets):
    printed = " ".join(cli("score", **job).output.split())
    rows, unknown = len(clean), shop["candidates"]["item_id"].to_pylist().count(UNKNOWN_ITEM)
    for line in [
        f"rows written {rows}",
        f"users {USERS}",
        "cold users 1",
        f"unknown items {unknown}",
        "device cpu",
        "rows/s",
    ]:
        assert line in printed

    stored = summary(job["output"])
    assert stored["rates"] == {
        "rejected": 0,
        "cold_users": 1 / USERS,
        "unknown_items": unknown / rows,
    }
    assert stored["counts"]["events"] == len(shop["events"])
    checksums = json.loads((bundle / "manifest.json").read_text())["checksums"].values()
    assert stored["model_checksum"] == sha256("".join(sorted(checksums)).encode()).hexdigest()
    for share, value in stored["score_quantiles"].items():
        assert value == pytest.approx(
            np.quantile(clean["score"], float(share), method="inverted_cdf"), rel=0.005
        )


def test_cold_users_and_unknown_items_have_one_defined_score(scorer, shop):
    candidates = {"user_id": [COLD_USER, 999, 1, 1], "item_id": [3, 3, UNKNOWN_ITEM, 999]}
    cold, other_cold, unknown, other_unknown = (
        scorer.score(candidates, shop["events"]).scored["score"].to_pylist()
    )
    assert 0 < cold == pytest.approx(other_cold, abs=1e-6)
    assert 0 < unknown == other_unknown


def test_rows_that_cannot_be_scored_are_kept_with_their_reason(job, tmp_path, many_buckets):
    candidates = {
        "row": range(7),
        "user_id": ["1", "1", None, "", "2", "2", "3"],
        "item_id": [4.0, 4.0, 4.0, 4.0, np.nan, 2.5, 5.0],
        "reason": ["mine"] * 7,
    }
    job |= write(tmp_path, candidates=candidates)
    cli("score", **job)
    out = job["output"]
    rejected = pq.read_table(out / "_rejected").sort_by("row")
    assert rejected["row"].to_pylist() == [2, 3, 4, 5]
    assert rejected["_reason"].to_pylist() == [
        "missing user_id",
        "missing user_id",
        "missing item_id",
        "item_id is not an exact whole number",
    ]
    assert summary(out)["rejected_by_reason"]["missing user_id"] == 2
    # Duplicates stay, and no reader takes the rejected rows for part of the table.
    for table in (
        pq.read_table(out).to_pandas(),
        pd.read_parquet(out),
        duckdb.read_parquet(str(out)).df(),
    ):
        assert sorted(table["row"]) == [0, 1, 6]

    predict(job["model"], job, tmp_path / "p.parquet")
    assert pq.read_table(tmp_path / "p.rejected.parquet")["_reason"].equals(rejected["_reason"])


@pytest.mark.parametrize("histories_too", [False, True])
def test_no_candidates_give_an_empty_table(histories_too, job, shop, clean, tmp_path):
    job |= write(tmp_path, candidates=shop["candidates"][:0])
    job |= write(tmp_path, histories=shop["events"][:0]) if histories_too else {}
    assert "There was no row to score" in cli("score", **job).output
    assert pq.read_table(job["output"]).equals(clean[:0])


@pytest.mark.parametrize(
    ("table", "column", "value", "flag", "cause"),
    [
        ("candidates", "user_id", None, "max_rejected", "rejected (missing user_id)"),
        ("candidates", "user_id", 999, "max_cold_users", "have no history"),
        ("candidates", "item_id", 999, "max_unknown_items", "model does not know"),
        ("events", "item_id", 999, "max_unknown_events", "100% of the events have an item"),
    ],
)
def test_no_match_at_all_is_refused_unless_accepted(
    table, column, value, flag, cause, job, shop, tmp_path
):
    spoiled = replace(shop[table], **{column: pa.array([value] * len(shop[table]), pa.int64())})
    job |= write(tmp_path, **{table.replace("events", "histories"): spoiled})
    assert cause in refusal("score", **job)
    assert [file.name for file in job["output"].iterdir()] == ["_unfinished"]
    cli("score", **job, **{flag: 1})


def test_a_pipeline_of_ones_own_fails_on_ids_that_match_nothing(bundle, shop):
    candidates = replace(shop["candidates"], item_id=pa.array([999] * len(shop["candidates"])))
    pipeline = beam.Pipeline("FnApiRunner")
    tables = {"candidates": candidates, "histories": shop["events"]}
    tables = {role: pipeline | role >> beam.Create([table]) for role, table in tables.items()}
    _ = tables | ScoreCandidates(bundle, buckets=2)
    with pytest.raises(Exception, match=r"would be wrong: 100% of the rows.*does not know"):
        pipeline.run()


def test_limits_can_be_tightened(job):
    assert "2.5% of the users have no history" in refusal("score", **job, max_cold_users=0.02)
    assert "does not know" in refusal("score", **job, max_unknown_items=0)
    cli("score", **job, max_cold_users=0.025, max_rejected=0)


def test_too_many_events_are_refused_before_any_scoring(job, monkeypatch, many_buckets):
    monkeypatch.setattr(_shuffle, "MAX_BUCKET_EVENTS", 60)
    assert "the limit is 60" in refusal("score", **job)
    assert not list(job["output"].rglob("*.scored"))


def test_a_lost_piece_stops_the_job(job, monkeypatch, many_buckets):
    whole = _job.make_pieces
    monkeypatch.setattr(_job, "make_pieces", lambda *args: list(whole(*args))[1:])
    assert "arrived, so nothing was published" in refusal("score", **job)


def test_columns_can_be_renamed_and_none_is_overwritten(job, shop, clean, tmp_path):
    names = {"user_id": "customer", "item_id": "sku"}
    candidates = replace(shop["candidates"], Score=shop["candidates"]["row"]).rename_columns(names)
    job |= write(tmp_path, candidates=candidates, histories=shop["events"].rename_columns(names))
    mapping = ["--column", "user_id=customer", "--column", "item_id=sku"]
    assert "--column score=NAME" in refusal("score", *mapping, **job)
    cli("score", *mapping, "--column", "score=p", **job)
    scored = pq.read_table(job["output"])
    assert scored["Score"].equals(scored["row"])
    assert_same_scores(scored.rename_columns({"p": "score"}), clean)


def damage(name, change):
    def apply(job, folder):
        job["model"] = shutil.copytree(job["model"], folder / "bundle")
        file = job["model"] / name
        file.write_bytes(change(file.read_bytes())) if change else file.unlink()

    return apply


def spoil(role, change):
    return lambda job, folder: job.update(write(folder, **{role: change(pq.read_table(job[role]))}))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda job, folder: job.update(candidates=folder / "gone"), "gone does not exist"),
        (lambda job, folder: job.update(histories=folder / "*.parquet"), "has no data files"),
        (lambda job, folder: job.update(model=folder / "gone"), "gone does not exist"),
        (lambda job, folder: job.update(model=job["model"].parent / "run"), "is not a bundle"),
        (lambda job, folder: job.update(candidates=None), "Give candidates, or --top-k"),
        (lambda job, folder: job.update(topk=3), "Did you mean '--top-k'?"),
        (lambda job, folder: job.update(column="userid=x"), "Did you mean 'user_id'?"),
        (lambda job, folder: job.update(runner="Nonesuch"), "Nonesuch"),
        (lambda job, folder: job.update(as_of="yesterday"), "'yesterday' is not a time"),
        (
            spoil("candidates", lambda table: table.drop_columns(["item_id"])),
            "candidates table has no column 'item_id'",
        ),
        (
            spoil("histories", lambda table: table.rename_columns({"timestamp": "time_stamp"})),
            "Did you mean 'time_stamp'?",
        ),
        (
            spoil("histories", lambda table: replace(table, user_id=table["timestamp"])),
            "cannot be an id",
        ),
        (damage("model.onnx", lambda data: data[:-1]), "model.onnx does not match its checksum"),
        (damage("items.parquet", None), "items.parquet is missing"),
        (damage("manifest.json", lambda data: data[:50]), "is not a valid manifest"),
        (
            damage(
                "manifest.json", lambda data: data.replace(b'"max_history": 8', b'"max_history": 9')
            ),
            "was changed",
        ),
    ],
)
def test_a_fault_is_one_message_before_any_work(fault, cause, job, tmp_path):
    fault(job, tmp_path)
    assert cause in refusal("score", **job)
    assert not job["output"].exists()


@pytest.mark.parametrize("mode", ["multi_threading", "multi_processing"])
def test_modes_that_open_ports_are_refused(mode, job):
    assert "without authentication" in refusal("score", "--direct_running_mode", mode, **job)
    assert not job["output"].exists()


def test_a_file_that_is_damaged_inside_fails_the_job_by_name(job, shop, tmp_path):
    files = write(tmp_path / "c", a=shop["candidates"], b=shop["candidates"])
    data = files["b"].read_bytes()
    files["b"].write_bytes(data[:4] + bytes(300) + data[304:])
    assert f"Cannot read {files['b']}" in refusal("score", **{**job, "candidates": tmp_path / "c"})
    assert not (job["output"] / "_SUCCESS").exists()


def test_the_launcher_needs_neither_torch_nor_the_network(job, clean):
    guarded = """
import runpy, sys
def guard(event, args):
    network = event in ("socket.connect", "socket.getaddrinfo")
    if network or (event == "import" and args[0] == "torch"):
        raise SystemExit(f"forbidden: {event} {args[0]}")
sys.addaudithook(guard)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
    command = [sys.executable, "-c", guarded, LAUNCHER[1], "--runner=DirectRunner", *flags(**job)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert_same_scores(job["output"], clean)


def test_a_file_that_changes_under_the_job_fails_it_by_name(job, shop, tmp_path, monkeypatch):
    file, real = write(tmp_path, c=shop["candidates"])["c"], _launch.list_reads

    def list_and_replace(inputs):
        write(tmp_path, c=pa.concat_tables([shop["candidates"]] * 2))
        return real(inputs)

    monkeypatch.setattr(_launch, "list_reads", list_and_replace)
    assert f"{file} was changed" in refusal("score", **{**job, "candidates": file})


def test_an_empty_input_does_not_replace_a_result(job, shop, clean, tmp_path):
    cli("score", **job)
    empty = write(tmp_path, candidates=shop["candidates"][:0])
    assert "100% of the" in refusal("score", **{**job, **empty}, overwrite=True)
    assert_same_scores(job["output"], clean)


def test_a_users_table_that_matches_nobody_is_refused(job, full_model, shop, tmp_path):
    context = context_columns(len(shop["candidates"]), np.random.default_rng(0))
    tables = write(
        tmp_path,
        candidates=replace(shop["candidates"], **{name: [x] for name, x in context.items()}),
        users={"user_id": ["stranger"], "country": ["FR"], "age": [30.5]},
    )
    job = {**job, **tables, "model": full_model / "bundle"}
    assert "100% of the users are not in the users table" in refusal("score", **job)
    cli("score", **job, max_unknown_values=1)


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        (beam.FlatMap(pa.Table.to_pylist), "ReadFromParquetBatched"),
        (beam.WindowInto(beam.window.FixedWindows(60)), "GlobalWindows"),
    ],
    ids=["rows", "windows"],
)
def test_a_pipeline_of_ones_own_is_told_what_the_transform_takes(change, fix, bundle, shop):
    with (
        pytest.raises(Exception, match=f"The histories collection has .*{fix}"),
        beam.Pipeline("FnApiRunner") as pipeline,
    ):
        _ = {"histories": pipeline | beam.Create([shop["events"]]) | change} | ScoreCandidates(
            bundle
        )
