"""`prepare json`: the exports of analytics tools become tables that the other commands read."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dien_batch._config import Columns
from dien_batch.tables import Clock, EventColumns, Histories

from helpers import cli, refusal


def lines(*objects):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects)


def converted(folder, data, name="in.jsonl", **flags):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    cli("prepare", "json", folder / name, output=folder / "out.parquet", overwrite=True, **flags)
    return pq.read_table(folder / "out.parquet")


EVENTS = [
    {"userId": 7, "at": "2024-01-01T10:00:00+02:00", "properties": {"sku": "007", "é/~": 1.5}},
    {"userId": 2**60 + 1, "device": "A8098C1A-F86E-11DA-BD1A-00112444BE1E", "properties": None},
]
COLUMNS = {
    "userId": [7, 2**60 + 1],
    "at": ["2024-01-01T10:00:00+02:00", None],
    "properties.sku": ["007", None],
    "properties.é/~": [1.5, None],
    "device": [None, "A8098C1A-F86E-11DA-BD1A-00112444BE1E"],
}
SAVED = {
    "in.jsonl": lines(*EVENTS).encode(),
    "windows.json": ("\ufeff" + lines(*EVENTS).replace("\n", "\r\n\r\n")).encode(),
    "array [1]*.json": json.dumps(EVENTS, indent=2).encode(),
    "packed.json.gz": gzip.compress(lines(*EVENTS).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_value_stays_as_it_was_written(name, tmp_path):
    table = converted(tmp_path, SAVED[name], name)
    assert table.to_pydict() == COLUMNS
    assert table["userId"].type == pa.int64()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7, "x7"], ["7", "x7"]),
        ([-1, 3], [-1, 3]),
        ([1, 0.5], [1, 0.5]),
        ([True, 2], ["true", "2"]),
        ([2**64 - 1, 3], [2**64 - 1, 3]),
        ([2**64 - 1, -3], [str(2**64 - 1), "-3"]),
        ([10**22 + 1, 10**22], [str(10**22 + 1), str(10**22)]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([{"a": 1}, 3], ['{"a":1}', "3"]),
    ],
    ids=str,
)
def test_the_last_line_has_a_say_in_the_type(values, expected, tmp_path):
    first, last = ({"x": x, "other": y} for x, y in zip(values, (3, -4), strict=True))
    table = converted(tmp_path, lines(first) * 30_000 + lines(last))
    assert table.take([0, 30_000]).to_pydict() == {"x": expected, "other": [3, -4]}


def test_a_list_of_events_becomes_a_history_or_rows(tmp_path):
    events = [{"aid": 5, "ts": 1}, {"ts": 2}, {"aid": 6, "ts": 3}]
    data = lines({"session": 1, "events": events}, {"session": 2, "events": []})
    names = Columns(user_id="session", item_id="events.aid", timestamp="events.ts")
    for explode, rows in [(None, 2), ("events", 3)]:
        table = converted(tmp_path, data, explode=explode)
        histories = Histories.read(table, EventColumns.find(table.schema, names, "events"), Clock())
        assert len(table) == rows
        assert histories.items.decode(histories.events).to_pylist() == [b"5", b"6"]
        assert histories.times.values.to_pylist() == [1, 3]


@pytest.mark.parametrize(
    ("command", "data", "flags", "message"),
    [
        ("csv", lines(*EVENTS), {}, "prepare json"),
        ("json", lines(*EVENTS)[:-9], {}, "Malformed JSON"),
        ("json", lines({"l": [{"A": 1}, {"a": 2}]}), {}, "the key 'a' in two ways"),
        ("json", "", {}, "one JSON object a line"),
        ("json", lines({"a": 1}, [1]), {}, "one JSON object a line"),
        ("json", lines({"items": [1]}), {"explode": "item"}, "Did you mean 'items'"),
        ("json", lines({"a.b": 1, "a": {"b": 2}}), {}, "both be the column 'a.b'"),
    ],
)
def test_what_cannot_be_read_is_named(command, data, flags, message, tmp_path):
    (tmp_path / "in").write_text(data)
    assert message in refusal("prepare", command, tmp_path / "in", output=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()
