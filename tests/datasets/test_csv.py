"""`prepare csv`: a file as people save it gives the clean table, or a message."""

import errno
import gzip
import io
import os
import signal
import tempfile
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from dien_batch._storage import Location
from dien_batch.cli import main
from dien_batch.datasets.csv import _convert, _records

from helpers import cli, refusal

HEADER = "user_id,item_id,timestamp,price,note"
ROWS = ["007,10,2024-01-31 12:30:00,1.5,née", "8,11,2024-02-01 00:00:00,20.25,", "9,12,,3.0,x y"]
CLEAN = "\n".join([HEADER, *ROWS, ""])
TABLE = {
    "user_id": ["007", "8", "9"],
    "item_id": ["10", "11", "12"],
    "timestamp": [datetime(2024, 1, 31, 12, 30), datetime(2024, 2, 1), None],
    "price": [1.5, 20.25, 3.0],
    "note": ["née", None, "x y"],
}


def dates(first, second):
    return CLEAN.replace("2024-01-31", first).replace("2024-02-01", second)


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "double colons": CLEAN.replace(",", "::"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "a byte order mark": "\ufeff" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "a title": "Export of events\n\n" + CLEAN,
    "a padded title": "Export of events,,,,\n,,,,\n" + CLEAN,
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "a title of two words": "Report,Events,,,\nExported,2024-03-01\n" + CLEAN,
    "a hint for Excel": "sep=;\n" + CLEAN.replace(",", ";"),
    "rows that end in a comma": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "an omitted last value": CLEAN.replace(",\n", "\n"),
    "joined files": "".join(f"\ufeff{HEADER}\n{row}\n" for row in ROWS),
    "joined files, the first without rows": f"{HEADER}\n{CLEAN}",
    "words for null": CLEAN.replace(",,", ",NA,").replace(",\n", ",\\N\n"),
    "ids as floats": CLEAN.replace(",10,", ",10.0,").replace(",11,", ",11.0,"),
    "day first": dates("31.01.2024", "01.02.2024"),
    "month first": dates("1/31/2024", "2/1/2024"),
    "month names": dates("31 Jan 2024", "1 Feb 2024"),
}


def prepare(folder, data, name="in.csv"):
    """Save the data as a file, and return the command that converts it."""
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return "prepare", "csv", folder / name, "--output", folder / "out.parquet"


def written(folder):
    return pq.read_table(folder / "out.parquet").to_pydict()


def converted(folder, data, *words, **values):
    cli(*prepare(folder, data), *words, **values, overwrite=True)
    return written(folder)


def column_file(name, values, separator="\t"):
    """The text of a file with a column of keys, and then this column."""
    return "".join(
        f"{n}{separator}{value}\n" for n, value in zip("kabcd", [name, *values], strict=False)
    )


@pytest.mark.parametrize("form", SAVED)
def test_every_dialect_gives_the_same_table(form, tmp_path):
    cli(*prepare(tmp_path, SAVED[form]))
    assert written(tmp_path) == TABLE


def test_a_compressed_file_gives_the_same_table(tmp_path):
    cli(*prepare(tmp_path, gzip.compress(CLEAN.encode()), "in.csv.gz"))
    assert written(tmp_path) == TABLE


@pytest.mark.parametrize(
    ("data", "message", "fix"),
    [
        ("\n".join(ROWS), "--names", {"names": HEADER}),
        (CLEAN.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (CLEAN.encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}),
        ("Report,of,events,in,March\n" + CLEAN, "--skip-lines", {"skip_lines": 1}),
        ("\n".join([HEADER, *ROWS, *["1,2"] * 11]), "--skip-bad-lines", {"skip_bad_lines": True}),
    ],
)
def test_a_message_names_the_flag_that_fixes_it(data, message, fix, tmp_path):
    assert message in refusal(*prepare(tmp_path, data))
    assert not (tmp_path / "out.parquet").exists()
    cli(*prepare(tmp_path, data), **fix)
    assert written(tmp_path) == TABLE


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1200,50", "35,25"], [1200.5, 35.25]),
        (["1,200.50", "35.25"], [1200.5, 35.25]),
        (["1.200,50", "1.000"], [1200.5, 1000]),
        (["1,200,300", "1,000"], [1200300, 1000]),
        (["1.200.300", "1.000"], [1200300, 1000]),
        (["0,125", "1,000"], [0.125, 1]),
        (["1 200", "35"], [1200, 35]),
        (["1,200", "35"], None),
        (["1,5", "2.5"], None),
    ],
    ids=str,
)
def test_numbers_are_asked_about_only_if_they_have_two_readings(values, expected, tmp_path):
    text = "id\tn\n" + "".join(f"a\t{value}\n" for value in values)
    if expected is None:
        assert "--decimal" in refusal(*prepare(tmp_path, text))
    else:
        assert converted(tmp_path, text)["n"] == expected


def test_dates_that_can_be_read_in_two_ways_are_not_guessed(tmp_path):
    command = prepare(tmp_path, dates("03/01/2024", "01/02/2024"))
    assert "day or the month first" in refusal(*command)
    cli(*command, date_format="%d/%m/%Y")
    assert written(tmp_path)["timestamp"][0] == datetime(2024, 1, 3, 12, 30)


def test_names_replace_a_header(tmp_path):
    cli(*prepare(tmp_path, CLEAN.replace(HEADER, "Kunde,Artikel,Zeit,Preis,Notiz")), names=HEADER)
    assert written(tmp_path) == TABLE


def test_bad_lines_are_counted_and_shown(tmp_path):
    shown = cli(*prepare(tmp_path, CLEAN + "1,2,3,4,5,6\n1,2")).output
    assert "Left out 2 bad lines" in shown
    assert "line 6, missing columns: '1,2'" in shown
    assert written(tmp_path) == TABLE


def test_an_open_quote_never_swallows_rows(tmp_path):
    assert "quote" in refusal(*prepare(tmp_path, CLEAN.replace("née", '"née')))


def test_any_text_is_a_name(tmp_path):
    name = "price.x'); DROP TABLE texts; --"
    cli(*prepare(tmp_path, CLEAN.replace("note", name)))
    assert written(tmp_path)[name] == TABLE["note"]


def test_the_message_for_a_csv_names_the_command(tmp_path):
    prepare(tmp_path, CLEAN)
    message = refusal("train", events=tmp_path / "in.csv", output=tmp_path / "run")
    assert "dien-batch prepare csv" in message


def test_a_spreadsheets_count_of_days_is_named(tmp_path):
    result = cli(*prepare(tmp_path, "user_id,item_id,timestamp\n1,2,45456.25\n1,3,45457\n"))
    assert "45456.25 looks like a spreadsheet's count of days" in result.output
    assert written(tmp_path)["timestamp"] == [45456.25, 45457]


@pytest.mark.parametrize(
    ("text", "fix", "titles"),
    [
        ('1\t"Best\t3\n2\tPan\t4\n3\tCup 3"\t1', {"quote": "none"}, ['"Best', "Pan", 'Cup 3"']),
        ('1\t"Best\t3\n2\t4\n3\tCup 3"\t1', {"quote": '"'}, ["Best\t3\n2\t4\n3\tCup 3"]),
        ('1\t"Best\t3\n2"\tPan\t4', {"quote": "none"}, ['"Best', "Pan"]),
        ('1\t"\t3\n2\t"\t4', {"quote": "none"}, ['"', '"']),
        ('1\t"Best" pan\t3\n2\tPan\t4', {"quote": "none"}, ['"Best" pan', "Pan"]),
        ('1\t"27\\" wide"\t3\n2\tC:\\shop\t4', {"escape": "\\"}, ['27" wide', "C:\\shop"]),
        ('1\t"27\\"\twide"\t3\n2\t\\N\t4', {"escape": "\\"}, ['27"\twide', None]),
    ],
)
def test_quotes_that_could_lose_a_row_are_refused_until_a_flag_decides(text, fix, titles, tmp_path):
    text = "item_id\ttitle\tprice\n" + text
    message = refusal(*prepare(tmp_path, text))
    assert "quote in line 2 " in message
    assert f"--{next(iter(fix))}" in message
    assert converted(tmp_path, text, **fix)["title"] == titles


def test_prose_may_span_lines_and_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(_records, "_BLOCK", 50)
    review = 'Good, cheap, "small"\n\nand, above all, red'
    row = '"' + review.replace('"', '""') + '"'
    text = "item_id,review\n" + "".join(f"{n},{row}\n" for n in range(300)) + "9,a,b,c\n"
    shown = cli(*prepare(tmp_path, text)).output
    assert written(tmp_path)["review"] == [review] * 300
    assert "Read 902 lines of 1 file: 300 rows, 1 of headers and titles, 600 inside" in shown
    assert "line 902, too many columns" in shown


@pytest.mark.parametrize(
    ("name", "values", "given", "expected"),
    [
        ("user_id", ["1", "\\N", "NULL", "NaN"], {}, ["1", None, None, None]),
        ("user_id", ["17850.0", "", "007"], {}, ["17850", None, "007"]),
        ("user_id", ["1.0", "1.1", "1e5"], {}, ["1.0", "1.1", "1e5"]),
        ("user_id", ["NA", "?"], {"null": "?"}, ["NA", None]),
        ("user_id", ["1.0", "1.2E+15"], {"text": "user_id"}, ["1.0", "1.2E+15"]),
        ("country", ["NA", "None", "NULL"], {}, ["NA", "None", None]),
        ("code", ["1.10", "1.1"], {}, ["1.10", "1.1"]),
        ("code", ["1.10", "1.1"], {"number": "code"}, [1.1, 1.1]),
        ("code", ["1234567890.1700000010", "1"], {}, ["1234567890.1700000010", "1"]),
        ("code", [2**53 + 1, 0.5], {}, [str(2**53 + 1), "0.5"]),
        ("code", [2**63 - 1, 1], {}, [2**63 - 1, 1]),
        ("code", [2**63, 1], {}, [str(2**63), "1"]),
        ("code", ["01234", "12345", "23456"], {}, ["01234", "12345", "23456"]),
        ("price", [0.1 + 0.2, "1.500000000000000000", 1e-7], {}, [0.1 + 0.2, 1.5, 1e-7]),
        ("price", ["1.200", "2.345", "+.5", "-Inf"], {}, [1.2, 2.345, 0.5, -float("inf")]),
        ("price", ["1.200", "950"], {"decimal": ","}, [1200, 950]),
        ("price", ["1.200", "950"], {"decimal": "."}, [1.2, 950]),
        ("price", ["1,200.5", "950"], {"decimal": "."}, [1200.5, 950]),
        ("price", ["1\xa0200,5", "0,25"], {"decimal": ","}, [1200.5, 0.25]),
        ("latitude", ["48.8566", "2.352"], {"decimal": ","}, [48.8566, 2.352]),
        ("date", ["20240131"], {"date_format": "%Y%m%d"}, [datetime(2024, 1, 31)]),
        ("date", ["2024-01-31 9:05", "0000-00-00"], {}, [datetime(2024, 1, 31, 9, 5), None]),
        ("date", ["2024-01-31", "2024-02-31"], {}, ["2024-01-31", "2024-02-31"]),
        (
            "time",
            ["2024-03-09 10:00:00 -0500", "2024-03-09T20:30+05:30", "2024-03-09 15:00:00 UTC"],
            {},
            [datetime(2024, 3, 9, 15, tzinfo=UTC)] * 3,
        ),
    ],
)
def test_a_column_keeps_what_its_values_say(name, values, given, expected, tmp_path):
    assert converted(tmp_path, column_file(name, values), **given)[name] == expected


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        (column_file("user_id", ["1", "1.23457E+15"]), {}, "rounded"),
        (column_file("user_id", [f"{2**54}.0"]), {}, "rounded"),
        (column_file("customer", ["1", "1.23457E+15"]), {}, "rounded"),
        (column_file("price", ["1.200", "950"]), {}, "--decimal"),
        (column_file("price", ["1.234", "2.345"], ";"), {}, "--decimal"),
        (column_file("price", ["1,5", "48.8566"]), {"decimal": ","}, "--decimal"),
        (column_file("price", ["1", "2", "x"]), {"number": "price"}, "'x'"),
        (CLEAN, {"text": "prize"}, "Did you mean 'price'"),
        (CLEAN, {"names": "a,b"}, "has 5 columns"),
        ("\n".join(ROWS), {"names": HEADER + ",more"}, "has 5 columns"),
        (CLEAN.replace("note", "Price"), {}, "2 columns are named"),
        (CLEAN + "item_id,user_id,timestamp,price,note", {}, "another header"),
        (CLEAN.replace("note\n", "note\n,,,$,\n"), {}, "two headers"),
        (CLEAN.encode("utf-8-sig"), {"encoding": "cp1252"}, "--encoding"),
        (CLEAN, {"separator": '"'}, "--separator"),
        ("", {}, "is empty"),
        pytest.param("a" * 4_000_000, {}, "characters", id="a long line"),
    ],
)
def test_what_cannot_be_read_with_certainty_is_refused(text, given, message, tmp_path):
    assert message in refusal(*prepare(tmp_path, text), **given)
    assert not (tmp_path / "out.parquet").exists()


def test_nanoseconds_survive(tmp_path):
    cli(*prepare(tmp_path, column_file("time", ["1970-01-01 00:00:01.000000002"])))
    assert pq.read_table(tmp_path / "out.parquet")["time"][0].value == 10**9 + 2


def test_the_date_that_does_not_fit_is_the_one_named(tmp_path):
    text = column_file("date", ["30/01/2024", "31/01/2024", "soon"])
    assert "such as 'soon'" in cli(*prepare(tmp_path, text)).output


@pytest.mark.parametrize("line", ["3,1.5", "3,Pan, big,1.5", "3,Pan,2,", "Total,,6.5"])
def test_a_line_whose_values_may_have_moved_is_left_out(line, tmp_path):
    text = f"item_id,title,price\n1,Cup,2.5\n2,Mug,\n{line}\n4,Pot,4\n"
    assert "Left out 1 bad line" in cli(*prepare(tmp_path, text)).output
    assert written(tmp_path)["item_id"] == ["1", "2", "4"]


def test_short_lines_are_padded_when_asked(tmp_path):
    table = converted(tmp_path, "item_id,title,price\n1\n2,Mug\n3,Pan,4\n", pad_short_lines=True)
    assert table == {"item_id": [*"123"], "title": [None, "Mug", "Pan"], "price": [None, None, 4]}


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("item_id\nA 1\nB 2\n", None, {"item_id": ["A 1", "B 2"]}),
        ("user_id,item_id\n", None, {"user_id": [], "item_id": []}),
        (",user_id\na,b\n", None, {"column1": ["a"], "user_id": ["b"]}),
        ("Report,Events,\na,b,c\nx,y,z\n", None, {"a": ["x"], "b": ["y"], "c": ["z"]}),
        ("u,a|b,x\nv,c|d,y\n", "id,b,c", {"id": [*"uv"], "b": ["a|b", "c|d"], "c": [*"xy"]}),
        (
            "1,,\n2,x,click\n",
            "id,b,click",
            {"id": [*"12"], "b": [None, "x"], "click": [None, "click"]},
        ),
        ("u,,\nv,x,y\nw,x,y\n", "id,b,c", {"id": [*"uvw"], "b": [None, *"xx"], "c": [None, *"yy"]}),
        (
            "u,x,click\nv,y,view\n",
            "id,b,click",
            {"id": [*"uv"], "b": [*"xy"], "click": ["click", "view"]},
        ),
        ("Report\n1,2\n3,4\n", "a,b", {"a": [1, 3], "b": [2, 4]}),
    ],
)
def test_titles_and_headers_are_told_from_rows(text, names, expected, tmp_path):
    assert converted(tmp_path, text, names=names) == expected


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_folder_a_glob_and_several_files_give_one_table_in_order(tmp_path):
    files = {
        "day=1/part-2.csv": "id,n\na,1\n",
        "day=1/part-10.csv": "n;id\n2;b\n",
        "day=2/part-0.csv": "id,n\nc,3.5\n",
    }
    extras = {"_SUCCESS": "", "day=2/part-1.csv": "", "day=1/.part-2.csv.crc": "x", "_log/x": "x"}
    folder = put(tmp_path / "in[1]", files | extras)
    table = {"id": [*"abc"], "n": [1, 2, 3.5], "day": [1, 1, 2]}
    output = {"output": tmp_path / "out.parquet", "overwrite": True}
    for sources in [folder], [tmp_path / "in*"], [tmp_path / "in*/**"], [folder / n for n in files]:
        cli("prepare", "csv", *sources, **output)
        assert written(tmp_path) == table
    cli("prepare", "csv", *(folder / name for name in reversed(files)), **output)
    assert written(tmp_path)["id"] == [*"cba"]


@pytest.mark.parametrize(
    ("other", "names", "message"),
    [
        ({"b.csv": "id,m\nb,2\n"}, None, "b.csv has the columns ['id', 'm']"),
        ({"b.csv": "n,id\n2,b\n"}, "x,y", "b.csv has the columns ['n', 'id']"),
        ({"b.csv": ""}, None, "b.csv is empty"),
        ({"b.csv.gz": "id,n\n"}, None, "Cannot read"),
        ({"_temporary/0/b.csv": "id,n\n"}, None, "_temporary"),
    ],
)
def test_files_that_do_not_make_one_table_are_refused(other, names, message, tmp_path):
    put(tmp_path / "in", {"a.csv": "id,n\na,1\n", **other})
    given = {"names": names, "output": tmp_path / "out.parquet", "overwrite": True}
    assert message in refusal("prepare", "csv", tmp_path / "in", **given)


def test_a_truncated_compressed_file_is_refused(tmp_path):
    assert "whole" in refusal(*prepare(tmp_path, gzip.compress(CLEAN.encode())[:-9], "in.csv.gz"))


def test_rows_keep_their_order_and_the_last_one_has_a_say_in_the_type(tmp_path, monkeypatch):
    monkeypatch.setattr(_records, "_BLOCK", 100)
    monkeypatch.setattr(_convert, "_GROUP_ROWS", 50)
    numbers = [*range(300), 0.5]
    assert converted(tmp_path, "n\n" + "\n".join(map(str, numbers))) == {"n": numbers}
    assert pq.read_metadata(tmp_path / "out.parquet").num_row_groups > 3


def test_a_latin_1_file_name_works_for_an_input_and_is_refused_for_the_output(tmp_path):
    name = os.fsdecode(b"caf\xe9.csv")
    cli(*prepare(tmp_path, CLEAN, name))
    assert written(tmp_path) == TABLE
    assert "UTF-8" in refusal("prepare", "csv", tmp_path / name, output=tmp_path / f"{name}.pq")


def test_the_temporary_folder_never_shows_a_copy_and_ctrl_c_ends_quietly(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(work))

    def interrupt(*arguments):
        assert not list(work.iterdir())
        raise KeyboardInterrupt

    monkeypatch.setattr(_convert, "typed", interrupt)
    result = CliRunner().invoke(
        main, list(map(str, prepare(tmp_path, CLEAN))), catch_exceptions=False
    )
    assert result.output.endswith("Aborted!\n")
    assert not (tmp_path / "out.parquet").exists()


def test_sigterm_leaves_no_part_of_the_output(tmp_path, monkeypatch):
    def stop(*_):
        assert list(tmp_path.glob(".dien-*"))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Location, "move_to", stop)
    result = CliRunner().invoke(main, list(map(str, prepare(tmp_path, CLEAN))))
    assert result.exit_code == 143
    assert not [*tmp_path.glob(".dien-*"), *tmp_path.glob("*.parquet")]


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    message = refusal(*prepare(tmp_path, CLEAN))
    assert "No space" in message
    assert "TMPDIR" in message
