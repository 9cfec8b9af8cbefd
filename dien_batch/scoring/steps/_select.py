"""The step that cuts scored rows to lists: each user's best items, or each item's best users."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Columns
from dien_batch.options import Options
from dien_batch.retrieval import Cap, walk_lists
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.rules._item_features import capped_values
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._nested import nest_if_asked
from dien_batch.tables import (
    Indices,
    Rows,
    Vocabulary,
    canonical_ids,
    find_column,
    flag_column,
    number_values,
    positions_in_groups,
    require_column,
)

PRIORITY = "dien_batch.priority"


def select(cohort: Cohort, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield all lists as one batch. Without --top-k or --top-users, yield the batches as they are.

    To bound memory, each batch is cut to its own best rows as it arrives.
    """
    options, counts, held = cohort.options, cohort.counts, list[Batch]()
    is_final = True  # whether `held` is a single batch that is already ranked
    for batch in batches:
        if options.top_users:
            both = Batch.concat([*held, best_rows(cohort, batch, counts)])
            held = [best_rows(cohort, both, counts)]
        elif options.max_per and batch.given is not None:
            held.append(batch)  # which rows a cap skips depends on all rows of the list
            is_final = False
        elif options.top_k:
            held.append(best_rows(cohort, batch, counts))
            is_final = len(held) == 1
        else:
            yield batch
    if held:
        yield held[0] if is_final else best_rows(cohort, Batch.concat(held), counts)


def best_rows(cohort: Cohort, batch: Batch, counts: Counts) -> Batch:
    """Keep each list's best K rows that the caps allow, in order, and add their "rank"."""
    options, rows = cohort.options, batch.rows
    items = cohort.items.text_order(rows.items)
    if options.top_users:
        lists, ties = items, cohort.users.text_order(rows.users)
    else:
        lists, ties = _list_numbers(cohort, batch), items
    caps = [Cap(_capped_values(cohort, batch, name), n) for name, n in options.max_per.items()]
    k = options.top_k or options.top_users
    assert k
    may_repeat = batch.given is not None
    chosen, ranks = _best(lists, batch.priority, ties, caps, k, counts, may_repeat)
    return batch.take(chosen).with_result("rank", ranks)


def merge_audiences(
    tables: Iterable[pa.Table], columns: Columns, options: Options
) -> tuple[pa.Table, Counts]:
    """Each item's best users, from the best of several cohorts, one table at a time."""
    counts, best, k = Counts(), None, options.top_users
    assert k
    for table in tables:
        best = table if best is None else pa.concat_tables([best, table])
        names = (
            require_column(best.schema, x, x, "scored") for x in (columns.item_id, columns.user_id)
        )
        items, users = (Vocabulary.encoding(canonical_ids(best[name], name))[1] for name in names)
        chosen, ranks = _best(items, best[PRIORITY], users, [], k, counts, False)
        best = best.take(chosen).set_column(
            best.column_names.index(columns.rank), columns.rank, ranks
        )
    assert best is not None
    counts.add_written(best[columns.score].to_numpy())
    counts.short_lists = count_short(ranks.to_numpy(), k, None)
    return nest_if_asked(best.drop_columns(PRIORITY), columns, options), counts


def list_keys(cohort: Cohort, batch: Batch) -> pa.Table:
    """The user, and the --group-by value if any, of each list that has candidates in a batch."""
    if batch.given is None or not cohort.options.group_by:
        return pa.table({"user": np.flatnonzero(np.bincount(batch.rows.users))})
    firsts = np.unique(_list_numbers(cohort, batch), return_index=True)[1]
    group = flag_column(batch.given.schema, cohort.options.group_by, "--group-by", "candidates")
    return pa.table({"user": batch.rows.users[firsts], "group": batch.given[group].take(firsts)})


def count_lists(keys: pa.Table) -> int:
    numbers = [number_values(keys[name], name) for name in keys.column_names]
    return len(np.unique(np.column_stack(numbers), axis=0))


def count_short(ranks: np.ndarray, k: int, lists: int | None) -> int:
    """How many lists have fewer than k rows. Give `lists` so that empty ones count too."""
    return int((np.sum(ranks == 1) if lists is None else lists) - np.sum(ranks == k))


def _best(
    lists: Indices,
    scores: pa.Array,
    ties: Indices,
    caps: list[Cap],
    k: int,
    counts: Counts,
    may_repeat: bool,
) -> tuple[Indices, pa.Array]:
    """The rows to keep and their ranks. Equal scores go by `ties`, and then by their order.

    `ties` identifies each row's item (or user). One that is twice in a list keeps its best row.
    """
    keys = pa.table({"list": lists, "score": scores, "tie": ties})
    directions = [("list", "ascending"), ("score", "descending"), ("tie", "ascending")]
    order = pc.sort_indices(keys, directions).to_numpy().astype(np.int64)
    if may_repeat:
        pairs = lists[order] * (ties.max(initial=0) + 1) + ties[order]
        order = order[np.sort(np.unique(pairs, return_index=True)[1])]
        counts.dropped["duplicate"] += len(lists) - len(order)
    taken, passed_over = walk_lists(lists[order], [cap.of(order) for cap in caps], k)
    counts.dropped["over_cap"] += int(passed_over.sum())
    counts.dropped["below_top_k"] += int(np.count_nonzero(~(taken | passed_over)))
    chosen = order[taken]
    return chosen, pa.array(positions_in_groups(lists[chosen]) + 1, pa.int32())


def list_numbers(rows: Rows, users: Indices | None = None) -> Indices:
    """[rows]: a number for each generated list. In a backtest, a user has one for each history."""
    return (rows.users if users is None else users) * (len(rows.events["item"]) + 1) + rows.ends


def _list_numbers(cohort: Cohort, batch: Batch) -> Indices:
    users = cohort.users.text_order(batch.rows.users)
    if batch.given is None:
        numbers = list_numbers(batch.rows, users)
        return numbers if not cohort.options.max_per else np.unique(numbers, return_inverse=True)[1]
    if not cohort.options.group_by:
        return users
    name = flag_column(batch.given.schema, cohort.options.group_by, "--group-by", "candidates")
    groups = number_values(batch.given[name], name)
    return np.unique(users * (groups.max(initial=0) + 1) + groups, return_inverse=True)[1]


def _capped_values(cohort: Cohort, batch: Batch, name: str) -> Indices:
    if cohort.available and name in cohort.available.values:
        return cohort.available.values[name][cohort.offers(batch.rows.users, batch.rows.items)]
    if batch.given is not None and (column := find_column(batch.given.schema, name)):
        return number_values(batch.given[column], column)
    return cohort.of_items(capped_values, name)[batch.rows.items]
