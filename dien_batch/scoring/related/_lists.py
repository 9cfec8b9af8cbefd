"""Each item's list of related ones, under the rules that a user's list obeys."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Columns
from dien_batch.options import Options
from dien_batch.retrieval import ItemCaps, Query, full_lists
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.bundle._bundle import Bundle
from dien_batch.scoring.related._kinds import KINDS
from dien_batch.scoring.rules._available import Available, Stock
from dien_batch.scoring.rules._item_features import with_model_features
from dien_batch.scoring.steps._nested import nest
from dien_batch.scoring.steps._select import count_short
from dien_batch.tables import Histories, Indices, positions_in_groups, readable, restore_ids

_BLOCK_ROWS = 50_000  # about how many rows one call of `make` gives


class RelatedLists:
    """Every item of the catalog gets a list, in stock or not: a sold-out page needs it most."""

    def __init__(
        self,
        bundle: Bundle,
        kind: str,
        options: Options,
        columns: Columns,
        available: Available | None,
    ) -> None:
        assert options.top_k
        encoders, self._k, self._columns = bundle.encoders, options.top_k, columns
        self._is_nested = options.nested
        catalog, stock = encoders.items, Stock.whole(encoders)
        has_page, id_type = stock.eligible, available.id_type if available else encoders.item_type
        if available:
            available.check_against(catalog)
            places = available.items.translation_to(catalog)
            stock = available.stock(0, places, catalog.size, options.max_per)
        stock = with_model_features(stock, encoders, options, available)
        has_page = has_page | stock.eligible
        # Only these ids can occur. Others, such as a placeholder's, may not fit the ids' type.
        ids = pc.if_else(has_page[1:], catalog.ids, None)
        self._ids = restore_ids(ids, id_type) if id_type else readable(ids)
        self._kind = KINDS[kind](bundle.retriever, stock.eligible)
        assert bundle.retriever

        # To reuse the rules for users, each item acts as a user whose history is only that item.
        items = np.arange(catalog.size)
        histories = Histories(catalog, catalog, items[1:], None, {}, np.append(0, items), 0)
        eligible = stock.eligible & self._kind.is_described
        self._query = Query(histories, items, items, eligible, exclude_seen=True)
        popular = bundle.retriever.statistics.by_popularity
        self._caps = ItemCaps.of(stock.caps, self._k, popular, self._query)
        pages = np.flatnonzero(has_page)
        pages = pages[np.argsort(self._kind.groups[pages], kind="stable")]
        self.blocks = np.array_split(pages, len(pages) * self._k // _BLOCK_ROWS + 1)
        """Arrays of items. Give each to `make`, on any thread."""

    def make(self, block: Indices) -> tuple[pa.Table, Counts]:
        """The columns `item_id`, `related_id`, `score` and `rank`, for a block of items."""
        query = self._query[block[self._kind.is_described[block]]]
        rows, others = full_lists(self._kind, query, self._caps)
        scores = self._kind.scores(query.users[rows], others)
        order = np.lexsort((-scores, rows))  # popular items that fill a list may belong higher up
        ranks = positions_in_groups(rows).astype(np.int32) + 1
        columns = {
            self._columns.item_id: self._ids.take(query.users[rows] - 1),
            "related_id": self._ids.take(others[order] - 1),
            self._columns.score: scores[order],
            self._columns.rank: ranks,
        }
        short = count_short(ranks, self._k, len(block))
        table = pa.table(columns)
        if self._is_nested:
            table = nest(table, [self._columns.item_id], self._columns.rank)
        return table, Counts(len(rows), len(rows), short_lists=short)
