"""MovieLens (Harper and Konstan, 2015), in the three layouts that GroupLens publishes."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dien_batch._errors import DienError
from dien_batch.datasets._folder import Tables, from_epoch_seconds

_RATINGS = {
    "user_id": pa.int64(),
    "item_id": pa.int64(),
    "rating": pa.float64(),
    "timestamp": pa.int64(),
}
_MOVIES = {"item_id": pa.int64(), "title": pa.string(), "genres": pa.string()}
_GENRES_100K = [
    "unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary",
    "Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi",
    "Thriller", "War", "Western",
]  # fmt: skip
_HELD_OUT_SHARE = 0.1


def movielens_tables(folder: Path) -> Tables:
    """Liked films are events, and all ratings are samples. Each user's last tenth is held out."""
    ratings, tables = _read_folder(folder)
    ratings = ratings.sort_by(
        [("user_id", "ascending"), ("timestamp", "ascending"), ("item_id", "ascending")]
    )
    users, times = ratings["user_id"].to_numpy(), ratings["timestamp"].to_numpy()
    starts, ends = np.searchsorted(users, users), np.searchsorted(users, users, side="right")
    # The cut is a time, so that ratings of one second fall on one side of it.
    held_out = times > times[ends - 1 - ((ends - starts) * _HELD_OUT_SHARE).astype(int)]
    liked = pc.greater_equal(ratings["rating"], 4).to_numpy()
    rows = ratings.select(["user_id", "item_id"]).append_column(
        "timestamp", from_epoch_seconds(ratings["timestamp"], folder)
    )
    labelled = rows.append_column("label", pa.array(liked.astype(np.int8)))
    return {
        "events": rows.filter(liked & ~held_out),
        "samples": labelled.filter(~held_out),
        "candidates": labelled.filter(held_out),
        **tables,
    }


def _read_folder(folder: Path) -> tuple[pa.Table, Tables]:
    if (folder / "ratings.csv").exists():
        movies = _read(folder / "movies.csv", _MOVIES, ",")
        return _read(folder / "ratings.csv", _RATINGS, ","), {
            "items": _items(movies, _split_genres(movies))
        }
    if (folder / "ratings.dat").exists():
        movies = _read(folder / "movies.dat", _MOVIES, "::")
        tables = {"items": _items(movies, _split_genres(movies))}
        if (folder / "users.dat").exists():  # the 10M set has none
            tables["users"] = _users(folder / "users.dat", ["gender", "age", "occupation"], "::")
        return _read(folder / "ratings.dat", _RATINGS, "::"), tables
    if (folder / "u.data").exists():
        texts = dict.fromkeys(["title", "released", "video", "url"], pa.string())
        movies = _read(
            folder / "u.item",
            {"item_id": pa.int64(), **texts, **dict.fromkeys(_GENRES_100K, pa.bool_())},
            "|",
        )
        flags = np.column_stack([movies[genre].to_numpy() for genre in _GENRES_100K])
        names = pa.array(_GENRES_100K).take(np.nonzero(flags)[1])
        genres = pa.ListArray.from_arrays(np.append(0, flags.sum(axis=1).cumsum()), names)
        users = _users(folder / "u.user", ["age", "gender", "occupation"], "|")
        return _read(folder / "u.data", _RATINGS, "\t"), {
            "items": _items(movies, genres),
            "users": users,
        }
    raise DienError(
        f"{folder} holds no ratings.csv, ratings.dat or u.data. "
        "Give the folder that a MovieLens archive unpacks to."
    )


def _split_genres(movies: pa.Table) -> pa.ChunkedArray:
    return pc.split_pattern(movies["genres"], "|")


def _items(movies: pa.Table, genres: pa.Array | pa.ChunkedArray) -> pa.Table:
    year = pc.struct_field(pc.extract_regex(movies["title"], r"\((?P<year>\d{4})\)[^(]*$"), "year")
    return pa.table(
        {
            "item_id": movies["item_id"],
            "genres": genres,
            "year": year.cast(pa.int64()),
        }
    )


def _users(file: Path, features: list[str], separator: str) -> pa.Table:
    types = {name: pa.float64() if name == "age" else pa.string() for name in features}
    return _read(
        file, {"user_id": pa.int64(), **types, "zip": pa.string()}, separator
    ).drop_columns(["zip"])


def _read(file: Path, columns: dict[str, pa.DataType], separator: str) -> pa.Table:
    """Only the CSV layout has a header and quotes. The others are Latin-1."""
    is_csv = separator == ","
    try:
        data = file.read_bytes()
        if separator == "::":
            data, separator = data.replace(b"::", b"\x1f"), "\x1f"
        table = pyarrow.csv.read_csv(
            io.BytesIO(data),
            pyarrow.csv.ReadOptions(
                encoding="utf8" if is_csv else "latin-1",
                column_names=None if is_csv else list(columns),
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, quote_char='"' if is_csv else False),
            pyarrow.csv.ConvertOptions(
                column_types={_csv_name(name, is_csv): dtype for name, dtype in columns.items()},
                include_columns=[_csv_name(name, is_csv) for name in columns],
            ),
        )
    except (pa.ArrowException, OSError) as error:
        raise DienError(
            f"Cannot read {file}: {error}. Give the files as GroupLens publishes them."
        ) from error
    table = table.rename_columns(list(columns))
    if len(table) == 0 or any(table[name].null_count for name in columns if name in _RATINGS):
        raise DienError(
            f"{file} is empty or has rows with gaps. Give the files as GroupLens publishes them."
        )
    return table


def _csv_name(name: str, is_csv: bool) -> str:
    return {"user_id": "userId", "item_id": "movieId"}.get(name, name) if is_csv else name
