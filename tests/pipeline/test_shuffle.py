"""What crosses the shuffle, in how many pieces, and what is never read."""

from collections import defaultdict

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that
from deltalake import DeltaTable, WriterProperties, write_deltalake

import dien_batch
from dien_batch._config import Columns
from dien_batch._storage import Location
from dien_batch.pipeline import _buckets, _plan, _shuffle
from dien_batch.pipeline._pieces import Piece, by_role
from dien_batch.pipeline._shuffle import Shuffle
from dien_batch.scoring import Bundle
from dien_batch.tables import Clock, EventColumns, Events, canonical_ids, hash_ids, open_table
from dien_batch.tables.events import _events

from helpers import DAY, START, assert_same_scores, cli, refusal, replace, write
from lakehouse import add_deletion_vector

AS_OF = str(START + 6 * DAY)


def shuffled(chunks, buckets):
    """Each bucket's table, and the number of pieces that it took."""
    shuffle, pieces = Shuffle(buckets), []
    for number, chunk in enumerate(chunks):
        pieces += shuffle.split(chunk, "id", "candidates", (number, 0))
    count = 0
    for round_ in range(1, shuffle.rounds + 1):
        keys, count = defaultdict(list), count + len(pieces)
        for key, piece in reversed(pieces):
            keys[key].append(piece)
        if round_ < shuffle.rounds:
            pieces = [new for own in keys.values() for new in shuffle.regroup(round_, own)]
    tables = {
        bucket: pa.concat_tables(map(Piece.table, by_role(own)["candidates"]))
        for (_, bucket), own in keys.items()
    }
    return tables, count


def numbered_chunks(chunks, rows=100):
    ids = np.random.default_rng(0).integers(20 * chunks, size=chunks * rows)
    table = pa.table({"id": pa.array(ids, mask=ids % 10 == 0), "row": np.arange(len(ids))})
    return [table.slice(first, rows) for first in range(0, len(table), rows)]


@pytest.mark.parametrize("buckets", [1, 3, 4, 9, 10, 27, 28])
def test_any_number_of_rounds_gives_the_same_buckets_in_order(buckets, monkeypatch):
    at_once, _ = shuffled(numbered_chunks(11), buckets)
    monkeypatch.setattr(_shuffle, "MAX_FAN_OUT", 3)
    assert shuffled(numbered_chunks(11), buckets)[0] == at_once
    assert sorted(at_once) == list(range(buckets))
    ids = [id_ for table in at_once.values() for id_ in table["id"].drop_null().unique().tolist()]
    assert len(ids) == len(set(ids))
    assert sum(map(len, at_once.values())) == 1100
    assert all((np.diff(table["row"]) > 0).all() for table in at_once.values())


@pytest.mark.parametrize(("size", "rounds"), [(4, 1), (16, 2), (64, 3)])
def test_a_chunk_makes_a_bounded_number_of_pieces(size, rounds, monkeypatch):
    monkeypatch.setattr(_shuffle, "MAX_FAN_OUT", 4)
    assert shuffled(numbered_chunks(size), size)[1] == size * 4 * rounds


def test_ids_of_one_length_hash_as_they_do_among_others():
    for size in range(1, 20):
        ids = canonical_ids(pa.array([f"{n:x>{size}}" for n in range(9)] + ["y" * 30]), "id")
        assert np.array_equal(hash_ids(ids[2:9]), hash_ids(ids)[2:9])


def test_histories_cross_with_each_id_once_and_no_known_item_spelled_out(bundle, shop):
    encoders = Bundle.load(Location.parse(bundle)).encoders
    events = shop["events"].take(np.random.default_rng(0).permutation(len(shop["events"])))
    items = np.where(events["item_id"].to_numpy() == 7, 999, events["item_id"])
    events, options = replace(events, item_id=[items]), dien_batch.Options(as_of=AS_OF)
    pieces = _buckets.make_pieces(events, "histories", encoders, options, Shuffle(3), (0, 0))
    pieces = [piece for _, piece in pieces]

    earlier = events.filter(events["timestamp"].to_numpy() < START + 6 * DAY)
    assert sum(piece.events for piece in pieces) == len(earlier)
    assert sum(piece.later_rows for piece in pieces) == len(events) - len(earlier)
    crossed = pa.concat_tables(map(Piece.table, pieces))
    assert sorted(map(int, crossed["user"].to_pylist())) == sorted({*earlier["user_id"].to_numpy()})
    assert pc.list_flatten(crossed["new_items"]).unique().to_pylist() == [b"999"]


@pytest.mark.parametrize("names", [["ann", "bob", None], ["ann", "bo", None], [None]])
def test_users_whose_hashes_collide_stay_apart(names, monkeypatch):
    monkeypatch.setattr(_events, "hash_ids", lambda ids: np.zeros(len(ids), np.uint64))
    users = [names[number % len(names)] for number in (0, 0, 1, 0, 2, 2, 1, 1)]
    table = pa.table({"user_id": users, "item_id": range(8), "timestamp": range(8)})
    runs = Events.read(table, EventColumns.find(table.schema, Columns(), "log")).by_user()
    owners = runs.users.take(np.arange(len(runs.users)).repeat(runs.lengths))
    assert owners == canonical_ids(table["user_id"], "id").take(
        runs.columns["timestamp"].to_numpy()
    )


@pytest.mark.parametrize(("fan_out", "top_users"), [(2, None), (64, 2)])
def test_the_transform_in_any_rounds(fan_out, top_users, bundle, shop, scorer, monkeypatch):
    """In one round it also keeps the first of a pair's duplicates, as a `Scorer` does."""
    monkeypatch.setattr(_shuffle, "MAX_FAN_OUT", fan_out)
    options = dien_batch.Options(top_users=top_users)
    clean = scorer.score(shop["candidates"], shop["events"], options=options).scored
    with beam.Pipeline("FnApiRunner") as pipeline:
        tables = {"candidates": shop["candidates"], "histories": shop["events"]}
        tables = {
            role: pipeline | role >> beam.Create(table.to_batches(60), reshuffle=False)
            for role, table in tables.items()
        }
        scored = (tables | dien_batch.ScoreCandidates(bundle, options=options, buckets=5))["scored"]
        assert_that(scored, lambda parts: assert_same_scores(pa.concat_tables(parts), clean))


def test_audiences_take_several_rounds(job, scorer, shop, monkeypatch):
    monkeypatch.setattr(_plan, "_BUCKET_ROWS", (100, 100))
    monkeypatch.setattr(_shuffle, "MAX_FAN_OUT", 2)
    cli("score", **job, top_users=3, buckets=5)
    options = dien_batch.Options(top_users=3)
    expected = scorer.score(shop["candidates"], shop["events"], options=options).scored
    assert_same_scores(job["output"], expected)


def by_time(shop, folder):
    events = shop["events"].sort_by("timestamp")
    pq.write_table(events, folder / "events.parquet", row_group_size=40)
    return events, folder / "events.parquet"


def test_later_row_groups_are_not_read_and_are_accounted_for(
    job, shop, scorer, tmp_path, many_buckets, monkeypatch
):
    monkeypatch.setattr(_shuffle, "MAX_FAN_OUT", 2)
    events, job["histories"] = by_time(shop, tmp_path)
    last = pq.read_metadata(job["histories"]).row_group(len(events) // 40 - 1).column(1)
    with job["histories"].open("r+b") as file:
        file.seek(last.dictionary_page_offset)
        file.write(b"\xff" * 20)
    assert "Cannot read" in refusal("score", **job)

    expected = scorer.score(shop["candidates"], events, options=dien_batch.Options(as_of=AS_OF))
    later = np.count_nonzero(events["timestamp"].to_numpy() >= START + 6 * DAY)
    assert (expected.counts["later_events"], expected.counts["history_rows"]) == (
        later,
        len(events),
    )
    assert dien_batch.score(**job, as_of=AS_OF)["counts"] == expected.counts
    assert_same_scores(job["output"], expected.scored)
    flags = job | {"model": None, "output": tmp_path / "one.parquet", "as_of": AS_OF}
    assert f"later events   {later:>13}" in cli("predict", job["model"], **flags).output


def rows_before(path, cutoff):
    whole = open_table(path, "histories")
    table = whole.before("timestamp", Clock(), Clock().parse(cutoff, "--as-of"))
    assert (table.rows, table.later_rows) == (len(table.read()), whole.rows - table.rows)
    return table.read()["row"].to_pylist()


@pytest.mark.parametrize(
    ("times", "cutoff", "read"),
    [
        ([0, 12, 15, 16, 14, 19, 17, 18], "15", [0, 1, 4, 5]),
        ([5, 6, 7, None], "5", [2, 3]),  # an event without a time still counts as seen
        ([5.0, 6.0, 7.0, np.nan], "5", [0, 1, 2, 3]),
        (["10", "9", "11", "12"], "10", [0, 1, 2, 3]),
        ([20240101, 20240102, 20240103, 20240104], "2024-01-03", [0, 1]),
        ([*(START + DAY * np.arange(4)).astype("datetime64[D]").tolist()], "2024-01-03", [0, 1]),
        ([*(START + DAY * np.arange(4)).astype("datetime64[s]")], "2024-01-03", [0, 1]),
        ([*(START + DAY * np.arange(4)).astype("datetime64[ns]")], "2024-01-03", [0, 1]),
        ([*(START + DAY * np.arange(4))], "2024-01-03T00:00Z", [0, 1, 2, 3]),
    ],
)
def test_a_row_group_is_skipped_only_if_its_footer_is_sure(times, cutoff, read, tmp_path):
    table = pa.table({"row": range(len(times)), "timestamp": times})
    pq.write_table(table, tmp_path / "t", row_group_size=2)
    assert rows_before(tmp_path / "t", cutoff) == read


def test_later_partitions_are_skipped(tmp_path):
    for day in (1, 2, 3):
        write(tmp_path / f"timestamp=2024-01-0{day}", part={"row": [day]})
    assert rows_before(tmp_path, "2024-01-02") == [1]


def test_a_table_without_files_has_nothing_to_skip(tmp_path):
    write_deltalake(tmp_path, pa.table({"row": [1], "timestamp": [1]}))
    DeltaTable(tmp_path).delete()
    assert rows_before(tmp_path, "5") == []


def test_deleted_rows_stay_deleted_beside_skipped_row_groups(tmp_path):
    table = pa.table({"row": range(6), "timestamp": [8, 9, 3, 4, 8, 9]})
    settings = {"delta.enableDeletionVectors": "true"}
    sizes = WriterProperties(max_row_group_size=2)
    write_deltalake(tmp_path, table, configuration=settings, writer_properties=sizes)
    add_deletion_vector(tmp_path, [0, 2])
    assert rows_before(tmp_path, "5") == [3]


@pytest.mark.parametrize("placeholder", [19000101, 99991231])
def test_placeholders_do_not_outvote_the_times_that_are_left(placeholder, job, tmp_path):
    times = [20240101, 20240105, 20240106, 20240107, placeholder]
    events = pa.table({"user_id": [1] * 5, "item_id": range(5), "timestamp": times})
    pq.write_table(events, tmp_path / "h", row_group_size=1)
    job |= {"histories": tmp_path / "h", "candidates": None}
    counts = dien_batch.score(**job, top_k=2, as_of="2024-01-03")["counts"]
    assert counts["events"] == (2 if placeholder < times[0] else 1)


@pytest.mark.parametrize("kind", [pa.uuid(), pa.null()])
def test_a_tiebreak_may_be_a_uuid_or_all_missing(kind, job, shop, scorer, tmp_path):
    rows = range(len(shop["events"]))
    values = [None if kind == pa.null() else row.to_bytes(16, "big") for row in rows]
    job |= write(tmp_path, histories=replace(shop["events"], order=pa.array(values, kind)))
    dien_batch.score(**job, columns={"tiebreak": "order"})
    plain = replace(shop["events"], order=[[row * (kind != pa.null()) for row in rows]])
    options = dien_batch.Options(columns={"tiebreak": "order"})
    assert_same_scores(job["output"], scorer.score(shop["candidates"], plain, None, options).scored)


def test_a_file_in_a_finer_unit_is_refused_and_not_taken_for_later(
    job, shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(_plan, "READ_ROWS", 1)  # so that no chunk has both units
    seconds = shop["events"]["timestamp"].cast(pa.int64()).to_numpy() // 10**6
    files = {
        name: replace(shop["events"], timestamp=pa.array(seconds * scale, pa.timestamp("ms")))
        for name, scale in [("a", 1000), ("b", 10**6)]
    }
    write(tmp_path / "h", **files)
    assert "different units" in refusal("score", **job | {"histories": tmp_path / "h"}, as_of=AS_OF)
