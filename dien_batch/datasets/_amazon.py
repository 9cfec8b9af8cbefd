"""Amazon reviews: the editions of 2014 (McAuley et al., SIGIR 2015; He and McAuley, WWW 2016),
2018 (Ni et al., EMNLP 2019) and 2023 (Hou et al., arXiv 2403.03952).
"""

import ast
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.datasets._folder import Tables, from_epoch_seconds
from dien_batch.options import AmazonOptions
from dien_batch.tables import (
    Clock,
    EventColumns,
    Histories,
    Indices,
    Vocabulary,
    canonical_ids,
    group_starts,
    positions_in_groups,
    readable,
)

_REVIEWS = pa.schema({"reviewerID": pa.string(), "asin": pa.string(), "unixReviewTime": pa.int64()})
_REVIEWS_2023 = pa.schema(
    {"user_id": pa.string(), "parent_asin": pa.string(), "timestamp": pa.int64()}
)
_REDRAWS = 200  # of a negative that is a duplicate, or that its user has reviewed
_TEST_SHARE = 0.1  # of the users, in the DIEN paper's code


def amazon_tables(reviews: Path, metadata: Path, options: AmazonOptions) -> Tables:
    """Hold out each user's last review: alone, and as a candidate among sampled negatives.

    With `ranking`, the tables follow the papers that rank the whole catalog (Zhou et al., CIKM
    2020): one day's reviews keep the file's order, and items have their brand and categories.
    """
    table = _read_reviews(reviews)
    table = table.append_column("line", pa.array(np.arange(len(table))))
    columns = Columns(tiebreak="line" if options.ranking else None)
    histories = Histories.read(table, EventColumns.find(table.schema, columns, "reviews"), Clock())
    assert histories.times is not None
    last = histories.starts[1:][np.diff(histories.starts) >= 2] - 1
    if len(last) == 0:
        raise DienError(
            f"No user in {reviews} has two reviews. "
            f"Give a reviews file, with {', '.join(_REVIEWS.names)}, "
            f"or {', '.join(_REVIEWS_2023.names)}."
        )
    kept = np.delete(np.arange(len(histories.events)), last)
    user_ids, item_ids = readable(histories.users.ids), readable(histories.items.ids)

    def pairs(events: Indices, items: Indices) -> dict[str, pa.Array]:
        """The events' users with these items, as ids. Indices start at 1."""
        users = histories.owners[events]
        return {"user_id": user_ids.take(users - 1), "item_id": item_ids.take(items - 1)}

    rng = np.random.default_rng(options.seed)
    drawn, usable = _draw_negatives(histories, last, histories.events[kept], options.negatives, rng)
    candidates = np.hstack([histories.events[last, None], drawn])  # [users, 1 + negatives]
    row, column = np.nonzero(np.hstack([np.ones((len(last), 1), bool), usable]))
    labels = (column == 0).astype(np.int8)
    times = histories.times.values
    times = _break_ties(times, histories.owners) if options.ranking else times
    products = _read_products(metadata, item_ids)
    tables = {
        "events": pa.table(pairs(kept, histories.events[kept]) | {"timestamp": times.take(kept)}),
        "items": products if options.ranking else products.drop_columns(["attributes"]),
        "held_out": pa.table(pairs(last, histories.events[last])),
        "candidates": pa.table(pairs(last[row], candidates[row, column]) | {"label": labels}),
    }
    return one_target_each(tables, options.seed) if options.paper_protocol else tables


def one_target_each(tables: Tables, seed: int) -> Tables:
    """Split the tables as the DIEN paper's code does: by user, with one target for each.

    A user's held-out review and one negative become `samples` for nine users in ten, and stay
    `candidates` for the rest. Earlier reviews are only histories, for the auxiliary loss.
    """
    rng, pairs = np.random.default_rng(seed), tables["candidates"]
    user_ids, users = Vocabulary.encoding(canonical_ids(pairs["user_id"], "user_id"))
    groups = 2 * users + pairs["label"].to_numpy()  # one row is drawn per user and label
    order = np.lexsort((rng.random(len(pairs)), groups))
    chosen = order[group_starts(groups[order])]
    is_tested = (rng.permutation(user_ids.size) < _TEST_SHARE * user_ids.size)[users[chosen]]

    samples = pairs.take(chosen[~is_tested])
    # All samples come after the last event, so that each sees its user's whole history.
    after = pc.add(pc.max(tables["events"]["timestamp"]), pa.scalar(1, pa.duration("s")))
    return {
        "events": tables["events"],
        "items": tables["items"],
        "samples": samples.append_column("timestamp", pa.repeat(after, len(samples))),
        "candidates": pairs.take(chosen[is_tested]),
    }


def _read_reviews(file: Path) -> pa.Table:
    parsing = pyarrow.json.ParseOptions(
        explicit_schema=pa.schema([*_REVIEWS, *_REVIEWS_2023]), unexpected_field_behavior="ignore"
    )
    try:
        table = pyarrow.json.read_json(file, pyarrow.json.ReadOptions(block_size=16 << 20), parsing)
    except (pa.ArrowException, OSError) as error:
        raise DienError(
            f"Cannot read {file} as JSON lines: {error}. Give a reviews file."
        ) from error
    if table["reviewerID"].null_count < len(table):
        users, items, seconds = table.select(_REVIEWS.names).columns
        times = from_epoch_seconds(seconds, file)
    else:
        users, items, milliseconds = table.select(_REVIEWS_2023.names).columns
        times = milliseconds.cast(pa.timestamp("ms", "UTC"))
    return pa.table({"user_id": users, "item_id": items, "timestamp": times})


def _break_ties(times: pa.ChunkedArray, users: Indices) -> pa.Array:
    """Space a user's equal times a millisecond apart, so that every reader keeps their order."""
    milliseconds = times.cast(pa.timestamp("ms", "UTC")).cast(pa.int64()).to_numpy()
    is_new = (np.diff(milliseconds, prepend=-1) != 0) | (np.diff(users, prepend=-1) != 0)
    return pa.array(milliseconds + positions_in_groups(is_new.cumsum()), pa.timestamp("ms", "UTC"))


def _read_products(file: Path, items: pa.Array) -> pa.Table:
    """Each item's most specific category, and as attributes its brand and its subcategories."""
    categories: dict[str, str | None] = dict.fromkeys(items.to_pylist())
    attributes: dict[str, list[str] | None] = dict.fromkeys(categories)
    number = 0
    try:
        with io.TextIOWrapper(pa.input_stream(file), encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, start=1):  # noqa: B007
                if line.isspace():
                    continue
                # In 2014 the lines are Python literals. Nothing in them is run.
                product = (json.loads if line.lstrip("{ ")[0] == '"' else ast.literal_eval)(line)
                item = product.get("parent_asin") or product["asin"]
                paths = _category_paths(product)
                if item in categories:
                    categories[item] = paths[0][-1] if any(paths[:1]) else None
                    brand = product.get("brand") or product.get("store")
                    names = [brand, *(name for path in paths for name in path[1:])]
                    attributes[item] = list(dict.fromkeys(filter(None, names)))
    except (SyntaxError, ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise DienError(
            f"Cannot read line {number} of {file} as a product with an asin ({error}). "
            "Give a metadata file, with JSON or a Python literal on each line."
        ) from error
    if not any(categories.values()):
        raise DienError(
            f"{file} has a category for none of the reviewed items. "
            "Give the metadata of the same data set."
        )
    return pa.table(
        {
            "item_id": items,
            "category": pa.array(categories.values(), pa.string()),
            "attributes": pa.array(attributes.values(), pa.list_(pa.string())),
        }
    )


def _category_paths(product: dict) -> list[list[str]]:
    """In 2014 a product has several paths of categories. Later it has one, or a single name."""
    found = product.get("categories") or product.get("category") or []
    if isinstance(found, str):
        return [[found]]
    return [found] if any(isinstance(name, str) for name in found) else found


def _draw_negatives(
    histories: Histories, last: Indices, pool: Indices, count: int, rng: np.random.Generator
) -> tuple[Indices, np.ndarray]:
    """Draw distinct items from `pool` that the user has not reviewed, for each held-out event.

    Returns the items [users, count], and a mask that is false where a tiny catalog ran out.
    """
    users, ends = histories.owners[last], last + 1
    drawn = rng.choice(pool, (len(last), count))
    usable = np.zeros(drawn.shape, bool)
    rows = np.arange(len(last))
    for _ in range(_REDRAWS):
        fresh = rng.choice(pool, (len(rows), count))
        items = np.sort(np.where(usable[rows], drawn[rows], fresh), axis=1)
        seen = histories.has_seen(
            users[rows].repeat(count), items.ravel(), ends[rows].repeat(count)
        )
        drawn[rows] = items
        usable[rows] = ~seen.reshape(items.shape) & (np.diff(items, prepend=-1) != 0)
        rows = rows[~usable[rows].all(axis=1)]
    return drawn, usable
