"""`prepare movielens`, on generated files in each layout that GroupLens publishes."""

import pyarrow.parquet as pq
import pytest

from helpers import cli, refusal

RATINGS = [(user, 1 + n % 3, 1 + n % 5, 10**9 + n) for user in (1, 2) for n in range(20)]
TITLES = ["Amélie, la (2001)", 'Say "When" (1999)', "Undated"]


def rows(file):
    return [tuple(row.values()) for row in pq.read_table(file).to_pylist()]


def lines(records, separator):
    return "".join(separator.join(map(str, record)) + "\n" for record in records)


def movielens_files(layout):
    movies = [(n, title, "Action|Comedy") for n, title in enumerate(TITLES, start=1)]
    if layout == "latest":
        quoted = [(n, '"' + title.replace('"', '""') + '"', genres) for n, title, genres in movies]
        return "utf-8-sig", {
            "ratings.csv": "userId,movieId,rating,timestamp\r\n" + lines(RATINGS, ","),
            "movies.csv": "movieId,title,genres\n" + lines(quoted, ","),
        }
    if layout == "1m":
        return "latin-1", {
            "ratings.dat": lines(RATINGS, "::"),
            "movies.dat": lines(movies, "::"),
            "users.dat": "1::F::25::10::48067\n2::M::56::16::70072-123\n",
        }
    genres = [int(n in (1, 5)) for n in range(19)]
    return "latin-1", {
        "u.data": lines(RATINGS, "\t"),
        "u.item": lines([(n, title, "", "", "", *genres) for n, title, _ in movies], "|"),
        "u.user": "1|25|F|writer|48067\n2|56|M|other|T8H1N\n",
    }


@pytest.mark.parametrize("layout", ["latest", "1m", "100k"])
def test_each_layout_gives_the_same_tables(layout, tmp_path):
    encoding, files = movielens_files(layout)
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding=encoding)
    out = tmp_path / "out"
    cli("prepare", "movielens", tmp_path, output=out)
    years = [2001, 1999, None]
    assert rows(out / "items.parquet") == [
        (n + 1, ["Action", "Comedy"], years[n]) for n in range(3)
    ]
    samples, held_out = rows(out / "samples.parquet"), rows(out / "candidates.parquet")
    assert (len(samples), len(held_out)) == (36, 4)
    assert max(row[2] for row in samples) < min(row[2] for row in held_out)
    assert rows(out / "events.parquet") == [row[:3] for row in samples if row[3]]
    assert sum(row[3] for row in samples + held_out) == 16
    if layout != "latest":
        assert pq.read_table(out / "users.parquet")["age"].to_pylist() == [25, 56]


def test_a_folder_without_ratings_is_refused(tmp_path):
    assert "ratings.csv" in refusal("prepare", "movielens", tmp_path, output=tmp_path / "out")


def test_times_in_milliseconds_are_refused(tmp_path):
    for name, text in movielens_files("100k")[1].items():
        (tmp_path / name).write_text(text.replace("\t1000000", "\t1000000000"), encoding="latin-1")
    assert "in seconds" in refusal("prepare", "movielens", tmp_path, output=tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))
