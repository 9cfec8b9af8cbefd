"""The whole job from and to object stores, which have no folders and no atomic rename."""

import json
import pickle
import socket
from contextlib import suppress
from functools import partial
from itertools import count

import pyarrow as pa
import pytest

import dien_batch
from dien_batch import _storage
from dien_batch._storage import Location
from dien_batch.onnx_export import _export
from dien_batch.pipeline import _launch
from dien_batch.pipeline.sinks import ParquetFolder, Staging, _parquet

from cached_models import cache_models
from cloud import BUCKET, json_api, names, read_remote, upload, uploaded_job
from helpers import ROOT, assert_same_scores, cli, refusal, replace, write


@pytest.fixture(params=["gs", "s3"])
def root(request, object_stores, tmp_path):
    return f"{request.param}://{BUCKET}/{tmp_path.name}"


@pytest.fixture
def remote(job, root):
    return uploaded_job(job, root) | {"buckets": 2}  # each costs dozens of requests


def remote_summary(remote):
    return json.loads((Location.parse(remote["output"]) / "_summary.json").read_bytes())


def test_a_job_runs_is_refused_and_overwrites(remote, root, shop, clean, tmp_path, monkeypatch):
    bad = replace(shop["candidates"][:1], item_id=pa.nulls(1, pa.int64()))
    dirty = write(tmp_path, dirty=pa.concat_tables([shop["candidates"], bad]))["dirty"]
    cli("score", **{**remote, "candidates": upload(dirty, f"{root}/dirty")})
    first = names(remote["output"])
    assert_same_scores(read_remote(remote["output"]), clean)
    assert {name.split("/")[0] for name in first if name[0] == "_"} == {
        "_SUCCESS",
        "_rejected",
        "_summary.json",
    }

    cache_models(monkeypatch)
    assert "--overwrite" in refusal("score", **remote)
    assert names(remote["output"]) == first
    cli("score", **remote, overwrite=True, top_k=1)
    assert set(first) & set(names(remote["output"])) == {"_SUCCESS", "_summary.json"}
    assert len(read_remote(remote["output"])) == len(clean["user_id"].unique())


@pytest.mark.parametrize(
    ("owner", "step"),
    [(Staging, "confirm"), (Location, "copy_to"), (ParquetFolder, "commit")],
)
def test_a_rerun_finishes_a_failed_job(remote, clean, monkeypatch, owner, step):
    real, calls, remote["buckets"] = getattr(owner, step), count(1), 3
    cache_models(monkeypatch)

    def fail_in_the_middle(*arguments):
        if next(calls) > 2 or step == "commit":
            raise OSError("the connection was lost")
        real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, fail_in_the_middle)
        assert "connection was lost" in refusal("score", **remote)
    assert all(name.startswith("_unfinished/") for name in names(remote["output"]))

    monkeypatch.setattr(_launch, "_SPILL_BYTES", 0)
    cli("score", **remote)
    assert_same_scores(read_remote(remote["output"]), clean)
    assert remote_summary(remote)["reused_buckets"] >= 2
    assert not any("_unfinished" in name for name in names(remote["output"]))


def test_a_job_that_stops_among_the_parts_loses_no_earlier_one(remote, monkeypatch):
    folder = upload(ROOT / "tests/formats/2/scored", remote["output"])
    before, rows = names(folder), len(read_remote(folder))
    cache_models(monkeypatch)

    def die(*arguments, add_parts=_parquet.in_parallel):
        add_parts(*arguments)
        patch.setattr(ParquetFolder, "repair", lambda *_: None)
        raise OSError("the machine is gone")

    with monkeypatch.context() as patch:
        patch.setattr(_parquet, "in_parallel", die)
        refusal("score", **remote, overwrite=True)
    assert set(before) - set(names(folder)) == {"_SUCCESS"}
    with pytest.raises(pa.ArrowInvalid, match="unfinished"):
        read_remote(folder)
    assert "no history" in refusal("score", **remote, overwrite=True, top_k=9, max_cold_users=0)
    assert [name for name in names(folder) if "_unfinished/" not in name] == before
    assert len(read_remote(folder)) == rows


def test_partitions_globs_and_odd_names(remote, root, shop, clean, tmp_path, monkeypatch):
    cache_models(monkeypatch)
    events = shop["events"]
    write(tmp_path / "e" / "day=1", **{"a b#1%20": events[:100]})
    write(tmp_path / "e" / "day=2", rest=events[100:])
    folder = upload(tmp_path / "e", f"{root}/my events")
    for histories in (f"{folder}/", f"{folder}/day=?/*.parquet"):
        cli("score", **{**remote, "histories": histories}, overwrite=True)
        assert_same_scores(read_remote(remote["output"]), clean)


def test_faults_are_named_and_other_files_are_spared(remote, root):
    assert f"{root}/nothing does not exist" in refusal(
        "score", **{**remote, "histories": f"{root}/nothing"}
    )
    assert "overlaps" in refusal(
        "score", **{**remote, "output": remote["histories"].rpartition("/")[0]}
    )
    Location.parse(f"{remote['output']}/notes.txt").write_bytes(b"mine")
    assert "notes.txt" in refusal("score", **remote, overwrite=True)
    assert names(remote["output"]) == ["notes.txt"]


def test_a_file_is_uploaded_whole_or_not_at_all(root, monkeypatch):
    monkeypatch.setattr(Location, "move_to", lambda *_: pytest.fail("a move takes many requests"))
    file = Location.parse(f"{root}/a.gz")
    file.write_bytes(b"earlier")
    with suppress(KeyboardInterrupt), file.create() as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert (names(root), file.read_bytes()) == (["a.gz"], b"earlier")


def test_folders_are_listed_without_marker_objects(root, tmp_path):
    for name in ("a/b/c/1", "a/b/2", "ab", "marked/3"):
        for top in (root, tmp_path):
            Location.parse(f"{top}/{name}").write_bytes(b"x")
    remote, local = Location.parse(root), Location.parse(tmp_path)
    remote.filesystem.create_dir(f"{remote.path}/marked")

    def listed(top, name, recursive):
        entries = (top / name).entries(recursive)
        return [(entry.path.removeprefix(top.path), entry.type) for entry in entries]

    assert [entry.base_name for entry in remote.entries()] == ["a", "ab", "marked"]
    for name in ("", "a", "a/b", "nothing"):
        for recursive in (False, True):
            assert listed(remote, name, recursive) == listed(local, name, recursive)


def test_what_lies_only_in_a_subfolder_is_seen(remote, root, paths):
    upload(paths["events"], f"{root}/delta/part-0.parquet")
    Location.parse(f"{root}/delta/_delta_log/0.json").write_bytes(b"{}")
    assert "Delta table" in refusal("score", **{**remote, "histories": f"{root}/delta"})

    upload(paths["events"], f"{remote['output']}/day=1/x.parquet")
    assert "'day=1'" in refusal("score", **remote, overwrite=True)
    assert "not empty" in refusal("train", events=paths["events"], output=remote["output"])
    assert names(remote["output"]) == ["day=1/x.parquet"]


@pytest.fixture
def nobody(monkeypatch):
    """An address on loopback that is ours, and where nothing listens."""
    monkeypatch.setattr(_storage, "_FIRST_ANSWER_SECONDS", 0.1)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_credentials_that_give_no_token_are_an_error(nobody, tmp_path, monkeypatch):
    # With this file, Arrow looks for no other credentials, and asks only `nobody` for a token.
    made_up = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "made-up")
    made_up |= {"type": "authorized_user", "token_uri": f"http://{nobody}/token"}
    (tmp_path / "key.json").write_text(json.dumps(made_up))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setattr(_storage, "_uri", partial(_storage._uri, endpoint_override=nobody))
    message = refusal("export", "gs://no-token/run", output=tmp_path / "bundle")
    assert "application-default login" in message


def test_a_store_that_does_not_answer_is_an_error(nobody, tmp_path, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", nobody)
    assert "does not answer" in refusal("export", "gs://no-answer/run", output=tmp_path)


def test_rights_to_the_objects_are_enough(monkeypatch):
    def answer(method, path, body):
        if path.endswith("/b/objects-only/o/x"):
            return 200, {"bucket": "objects-only", "name": "x", "size": "1"}
        return 403, {"error": {"code": 403, "message": "No storage.buckets.get access"}}

    with json_api(answer) as port:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{port}")
        assert Location.parse("gs://objects-only/x").is_file()


@pytest.fixture(scope="module")
def first_graph():
    """Both stores train the same model, so one graph serves. Each export checks that it does."""
    graphs = []

    def export_graph(*arguments, real=_export.export_graph):
        graphs[:] = graphs or [real(*arguments)]
        return graphs[0]

    return export_graph


def test_training_and_export_work_there_too(
    root, paths, shop, quick_training, first_graph, monkeypatch
):
    monkeypatch.setattr(_export, "export_graph", first_graph)
    events, small = upload(paths["events"], f"{root}/events"), {"model": {"head_sizes": [4]}}
    dien_batch.train(events, f"{root}/run", preset="paper", config=small, epochs=1)
    dien_batch.export(f"{root}/run", f"{root}/bundle")
    scores = dien_batch.Scorer(f"{root}/bundle").score(shop["candidates"], shop["events"])
    assert len(scores.scored) == len(shop["candidates"])
    assert {"manifest.json", "model.onnx"} < set(names(f"{root}/bundle"))
    assert not any(name.startswith(".") for name in names(f"{root}/bundle"))


def test_a_location_carries_no_credentials(root):
    place = Location.parse(f"{root}//a b/")
    assert str(place) == f"{root}/a b"
    assert b"secret" not in pickle.dumps(place)
