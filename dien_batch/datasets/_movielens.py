"""MovieLens (Harper and Konstan, 2015), in the three layouts that GroupLens publishes."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dien_batch._errors import DienError
from dien_batch.datasets._folder import Tables, from_epoch_seconds

_GENRES_100K = [
    "unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary",
    "Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi",
    "Thriller", "War", "Western",
]  # fmt: skip
_RATINGS = ["user_id", "item_id", "rating", "timestamp"]
_MOVIES = ["item_id", "title", "genres"]
_MOVIES_100K = ["item_id", "title", "released", "video", "url", *_GENRES_100K]
_USERS_1M = ["user_id", "gender", "age", "occupation", "zip"]
_USERS_100K = ["user_id", "age", "gender", "occupation", "zip"]
_TYPES = {  # all other columns are text
    **dict.fromkeys(["user_id", "item_id", "timestamp"], pa.int64()),
    **dict.fromkeys(["rating", "age"], pa.float64()),
    **dict.fromkeys(_GENRES_100K, pa.bool_()),
}
_CSV_NAMES = {"user_id": "userId", "item_id": "movieId"}
_HELD_OUT_SHARE = 0.1


def movielens_tables(folder: Path) -> Tables:
    """Liked films are events, and all ratings are samples. Each user's last tenth is held out."""
    ratings, movies, profiles = _read_folder(folder)
    ratings = ratings.sort_by([(name, "ascending") for name in ("user_id", "timestamp", "item_id")])
    users, times = ratings["user_id"].to_numpy(), ratings["timestamp"].to_numpy()
    starts, ends = np.searchsorted(users, users), np.searchsorted(users, users, side="right")
    # The cut is a time, so that ratings of one second fall on one side of it.
    held_out = times > times[ends - 1 - ((ends - starts) * _HELD_OUT_SHARE).astype(int)]
    liked = pc.greater_equal(ratings["rating"], 4).to_numpy()
    timestamps = from_epoch_seconds(ratings["timestamp"], folder)
    rows = ratings.select(["user_id", "item_id"]).append_column("timestamp", timestamps)
    labelled = rows.append_column("label", pa.array(liked.astype(np.int8)))
    year = pc.struct_field(pc.extract_regex(movies["title"], r"\((?P<year>\d{4})\)[^(]*$"), "year")
    items = {"item_id": movies["item_id"], "genres": _genres(movies), "year": year.cast(pa.int64())}
    return {
        "events": rows.filter(liked & ~held_out),
        "samples": labelled.filter(~held_out),
        "candidates": labelled.filter(held_out),
        "items": pa.table(items),
        **({} if profiles is None else {"users": profiles.drop_columns(["zip"])}),
    }


def _read_folder(folder: Path) -> tuple[pa.Table, pa.Table, pa.Table | None]:
    """The ratings, the movies and, if the data set has them, the users."""

    def read(name: str, columns: list[str], separator: str) -> pa.Table:
        return _read(folder / name, columns, separator)

    if (folder / "ratings.csv").exists():
        return read("ratings.csv", _RATINGS, ","), read("movies.csv", _MOVIES, ","), None
    if (folder / "ratings.dat").exists():
        has_users = (folder / "users.dat").exists()  # the 10M set has none
        users = read("users.dat", _USERS_1M, "::") if has_users else None
        return read("ratings.dat", _RATINGS, "::"), read("movies.dat", _MOVIES, "::"), users
    if (folder / "u.data").exists():
        users = read("u.user", _USERS_100K, "|")
        return read("u.data", _RATINGS, "\t"), read("u.item", _MOVIES_100K, "|"), users
    raise DienError(
        f"{folder} holds no ratings.csv, ratings.dat or u.data. "
        "Give the folder that a MovieLens archive unpacks to."
    )


def _genres(movies: pa.Table) -> pa.Array | pa.ChunkedArray:
    """A list for each movie. The 100K set has a column of flags for each genre."""
    if "genres" in movies.column_names:
        return pc.split_pattern(movies["genres"], "|")
    flags = np.column_stack([movies[genre].to_numpy() for genre in _GENRES_100K])
    names = pa.array(_GENRES_100K).take(np.nonzero(flags)[1])
    return pa.ListArray.from_arrays(np.append(0, flags.sum(axis=1).cumsum()), names)


def _read(file: Path, columns: list[str], separator: str) -> pa.Table:
    """Only the CSV layout has a header and quotes. The others are Latin-1."""
    is_csv = separator == ","
    names = [_CSV_NAMES.get(name, name) for name in columns] if is_csv else columns
    types = {name: _TYPES.get(ours, pa.string()) for name, ours in zip(names, columns, strict=True)}
    try:
        data = file.read_bytes()
        if separator == "::":  # Arrow takes only a single character
            data, separator = data.replace(b"::", b"\x1f"), "\x1f"
        table = pyarrow.csv.read_csv(
            io.BytesIO(data),
            None if is_csv else pyarrow.csv.ReadOptions(encoding="latin-1", column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, quote_char='"' if is_csv else False),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=names),
        ).rename_columns(columns)
    except (pa.ArrowException, OSError) as error:
        raise DienError(
            f"Cannot read {file}: {error}. Give the files as GroupLens publishes them."
        ) from error
    if len(table) == 0 or any(table[name].null_count for name in columns if name in _RATINGS):
        raise DienError(
            f"{file} is empty or has rows with gaps. Give the files as GroupLens publishes them."
        )
    return table
