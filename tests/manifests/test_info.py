"""`info` tells what a model or a table was made from."""

import json
import shutil
from importlib.metadata import version

import pyarrow.compute as pc
import pytest

import dien_batch
from dien_batch.manifests._provenance import public_path

from helpers import DAY, ROOT, START, cli, refusal, replace, write

SMALL = {"config": {"model": {"embedding_size": 4}}}


def test_a_table_tells_its_whole_lineage_and_no_user(shop, tmp_path, quick_training):
    users = pc.binary_join_element_wise("secret", shop["events"]["user_id"].cast("string"), "-")
    paths = write(tmp_path, events=replace(shop["events"], user_id=users), items=shop["items"])
    run, bundle, fresh, lists = (tmp_path / name for name in ("run", "bundle", "fresh", "lists"))
    until = START + 9 * DAY
    ndcg = dien_batch.train(**paths, output=run, until=until, scored_every="1d", epochs=1, **SMALL)
    dien_batch.export(run, bundle)
    dien_batch.refresh(bundle, fresh, events=paths["events"], as_of=until + DAY)
    dien_batch.refresh(fresh, fresh, events=paths["events"], overwrite=True)
    job = {"histories": paths["events"], "top_k": 2}
    cli("score", model=fresh, **job, output=lists)
    cli("predict", fresh, **job, output=tmp_path / "lists.parquet")
    scored_by = dien_batch.info(fresh)
    shutil.rmtree(fresh)

    for table in (lists, tmp_path / "lists.parquet"):
        facts = json.loads(cli("info", table, json=True).output)
        assert facts["model"] == scored_by
        assert facts["model_checksum"] == scored_by["model_checksum"]
        assert facts["tables"]["histories"]["rows"] == len(shop["events"])
        assert "secret" not in json.dumps(facts) + cli("info", table).output

    trained, exported, refreshed = scored_by["steps"]
    events, times = trained["tables"]["events"], shop["events"]["timestamp"]
    assert (events["path"], events["rows"]) == (str(paths["events"]), len(times))
    assert events["last"].startswith(str(pc.max(times.filter(times.to_numpy() < until))))
    assert exported["made_from"]["model_checksum"] == dien_batch.info(run)["model_checksum"]
    assert refreshed["release"] == scored_by["release"] == version("dien-batch")
    assert scored_by["watermark"] > dien_batch.info(bundle)["watermark"]
    assert scored_by["validation"]["methods"]["model"]["ndcg"] == ndcg
    assert "popular" in scored_by["validation"]["methods"]
    assert scored_by["features"] == dien_batch.info(run)["features"]
    assert scored_by["features"]["item"]["price"] == "number"


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/formats").iterdir()), ids=lambda x: x.name)
def test_every_stored_format_is_described(stored):
    for name, kind in [("run", "run"), ("bundle", "bundle"), ("scored", "table")]:
        facts = dien_batch.info(stored / name)
        assert facts["kind"] == kind
        assert facts["model_checksum"][:12] in cli("info", stored / name).output


def test_a_stored_path_has_no_credentials():
    assert public_path("s3://KEY:ab/cd@bucket/x?session_token=y") == "s3://bucket/x"
    assert public_path("abfs://container@account/x") == "abfs://container@account/x"


def test_a_path_that_no_command_wrote_is_refused(paths, tmp_path):
    (tmp_path / "notes.txt").write_text("not Parquet")
    for path in (tmp_path, tmp_path / "notes.txt", paths["events"]):
        assert "is not a run, a bundle or a scored table" in refusal("info", path)
    assert "does not exist" in refusal("info", tmp_path / "absent")
