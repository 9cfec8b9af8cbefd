"""How the job sizes its reads and buckets from the tables that it is given."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import WriterProperties, write_deltalake

from dien_batch.pipeline import _job, _plan, _shuffle
from dien_batch.pipeline._plan import READS, Read
from dien_batch.tables import open_table
from dien_batch.tables.parquet import _splits

from helpers import assert_same_scores, cli, replace, summary, write
from lakehouse import add_deletion_vector, rows_in


def test_buckets_are_planned_from_true_counts(job, tmp_path, monkeypatch):
    """The first users have one event each, and say nothing about the others."""
    monkeypatch.setattr(_plan, "_BUCKET_ROWS", (1000, 1000))
    monkeypatch.setattr(_shuffle, "MAX_BUCKET_EVENTS", 3000)
    few = {"user_id": range(100), "history": [[1]] * 100}
    many = {"user_id": range(100, 500), "history": [list(range(25))] * 400}
    write(tmp_path / "h", a=few, b=many)
    cli("score", **job | {"histories": tmp_path / "h"})
    assert summary(job["output"])["buckets"] >= 10
    cli("score", **job | {"histories": tmp_path / "h"}, buckets=7, overwrite=True)
    assert summary(job["output"])["buckets"] == 7


def test_events_without_a_user_are_counted_however_many(job, shop, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(_plan, "_BUCKET_ROWS", (500, 500))
    monkeypatch.setattr(_shuffle, "MAX_BUCKET_EVENTS", 1000)
    nobody = pa.concat_tables(
        [replace(shop["events"], user_id=pa.nulls(len(shop["events"]), pa.int64()))] * 9
    )
    job |= write(tmp_path, histories=pa.concat_tables([shop["events"], nobody]))
    cli("score", **job, max_skipped_events=0.9)
    assert_same_scores(job["output"], clean)
    assert summary(job["output"])["counts"]["skipped_events"] == len(nobody)


@pytest.mark.parametrize("as_dictionary", [True, False])
def test_chunks_are_sized_by_what_a_dictionary_decodes_to(
    as_dictionary, job, tmp_path, monkeypatch
):
    rows, sizes, real = 50_000, [], _job.make_pieces
    text = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * 500])
    table = pa.table(
        {"user_id": np.arange(rows) % 40, "item_id": np.arange(rows) % 30, "text": text}
    )
    pq.write_table(table, tmp_path / "c.parquet", store_schema=as_dictionary)
    monkeypatch.setattr(_splits, "_BATCH_BYTES", 2 << 20)
    monkeypatch.setattr(_job, "READ_BYTES", 4 << 20)
    monkeypatch.setattr(_plan, "_BUCKET_BYTES", 4 << 20)
    monkeypatch.setattr(
        _job, "make_pieces", lambda *args: sizes.append(len(args[0])) or real(*args)
    )
    cli("score", **job | {"candidates": tmp_path / "c.parquet"})
    assert max(sizes) < rows / 3
    assert summary(job["output"])["buckets"] >= 6


def test_a_deletion_vector_is_applied_in_each_split(tmp_path):
    folder, deleted = tmp_path / "a b", [0, 7, *range(9000, 18_000), 26_200, 26_999]
    write_deltalake(
        folder,
        pa.table({"n": range(30_000)}),
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=WriterProperties(max_row_group_size=9000),
    )
    add_deletion_vector(folder, deleted)
    expected, table = sorted(set(range(30_000)) - set(deleted)), open_table(folder, "events")
    assert rows_in(folder)["n"] == expected
    (read,) = READS.validate_json(READS.dump_json([Read("events", list(table.splits(1)))]))
    batches = [batch for split in read.splits for batch in split.read(table.schema)]
    assert pa.concat_tables(batches)["n"].to_pylist() == expected
