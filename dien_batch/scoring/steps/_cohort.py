"""The first step: reading the tables of a set of users, and turning their ids into indices."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Columns
from dien_batch._errors import DienError, did_you_mean
from dien_batch.options import Options
from dien_batch.replay import with_positives
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.rules._available import Available, Stock
from dien_batch.scoring.rules._exclusions import Exclusions
from dien_batch.scoring.rules._item_features import with_model_features
from dien_batch.tables import (
    NO_AS_OF,
    UNKNOWN,
    Clock,
    Encoders,
    EventColumns,
    Events,
    Field,
    Histories,
    Indices,
    KeyedTable,
    Mask,
    Rows,
    Scratch,
    Times,
    Vocabulary,
    canonical_ids,
    encode_profiles,
    encode_rows,
    example_ids,
    expand_groups,
    find_column,
    require_column,
)


class Cohort:
    """The users who are scored together: one bucket of the Beam job, or everybody in `predict`.

    Events from `--as-of` on are left out here, so no later step can see or count one.

    Attributes:
        log: the history table's events, as they were read.
        histories: those before `--as-of`, in order of user and time.
        events: the model's inputs for each of those events, by name.
        items: the model's vocabulary of items, extended by each unknown id that is met. Unknown
            items thus stay distinct from each other until the model is called.
        users: the vocabulary of the histories' users, extended in the same way.
    """

    def __init__(
        self,
        encoders: Encoders,
        options: Options,
        histories: pa.Table | Events,
        profiles: pa.Table | None,
        available: Available | None = None,
        exclude: pa.Table | None = None,
        for_users: pa.Table | None = None,
    ) -> None:
        self.encoders, self.options, self.available = encoders, options, available
        self.columns = encoders.spec.columns.updated(options.columns, "--column")
        self.clock, self._as_of = read_as_of(encoders, options)
        self._since = _read_active_since(options, self.clock, self._as_of)
        self.shared_context = shared_context(encoders, options.context)

        columns = history_columns(histories.schema, encoders, options)
        self.has_own_time_column = columns != self.columns
        if isinstance(histories, pa.Table):
            layout = history_layout(histories.schema, encoders, options)
            histories = Events.read(histories, layout, encoders.items)
        self.log, self.layout = histories, histories.layout
        before, self._is_later = Histories.of(histories, self.clock, until=self._as_of)
        before = replace(before, has_baskets=encoders.spec.has_baskets)
        present, weights = (
            set(map(str.casefold, before.extras)),
            encoders.spec.recipe.target_weights,
        )
        weights = {name: weight for name, weight in weights.items() if name.casefold() in present}
        self.histories, self.users = with_positives(before, weights, Scratch()).with_untimed()
        self.items = self.histories.items
        self.events = encoders.encode_events(self.histories)
        self.profiles = None
        if profiles is not None:
            self.profiles = KeyedTable.read(profiles, self.columns, "user_id", "users")
        self.exclusions = None if exclude is None else Exclusions.read(exclude, self.columns)
        self.counts = Counts(earliest_cutoff=day_of(self._as_of, pc.min) if self._as_of else None)
        self.counts.later_events = int(np.count_nonzero(self._is_later))
        self.user_type = self.log.schema.field(self.layout.user).type
        self.named: Indices | None = None
        """The users of `--for-users`, in order of id."""
        if for_users is not None:
            name = require_column(for_users.schema, self.columns.user_id, "user_id", "for_users")
            ids = canonical_ids(for_users[name], name)
            self.named = self.encode_users(Vocabulary.of(ids).ids)
            self.user_type = for_users[name].type
            self.counts.named_rows, self.counts.named_without_id = len(ids), ids.null_count
        self.counted_items: Vocabulary | None = None
        """The items that the model has counters for, whether or not it was trained on them."""
        # These are caches. An entry is computed again when its vocabulary has grown.
        self._translations: dict[Vocabulary, Indices] = {}
        self._features: dict[tuple[object, str], np.ndarray] = {}
        self._stores = np.empty(0, np.int64)
        self._stock: tuple[int, Stock] | None = None
        self._listable: Mask | None = None

    def listing_only(self, listable: Mask) -> "Cohort":
        """A copy for one of a backtest's jobs, whose lists may hold only these items."""
        cohort = copy.copy(self)
        cohort.counts, cohort._stock, cohort._listable = Counts(), None, listable
        return cohort

    def encode_users(self, ids: pa.Array) -> Indices:
        self.users, indices = self.users.extended(ids)
        return indices

    def encode_items(self, ids: pa.Array) -> Indices:
        self.items, indices = self.items.extended(ids)
        return indices

    def is_unknown(self, items: Indices) -> Mask:
        unknown = items >= self.encoders.items.size
        if self.counted_items and unknown.any():
            others = self.items.decode(np.arange(self.encoders.items.size, self.items.size))
            is_uncounted = self.counted_items.encode(others) == UNKNOWN
            unknown[unknown] = is_uncounted[items[unknown] - self.encoders.items.size]
        return unknown

    def translate(self, own: Vocabulary, indices: Indices, other: Vocabulary) -> Indices:
        """Indices of one vocabulary as those of another, or UNKNOWN."""
        if len(self._translations.get(other, ())) < own.size:
            self._translations[other] = own.translation_to(other)
        return self._translations[other][indices]

    def of_items(
        self, read: Callable[[Encoders, Vocabulary, str], np.ndarray], name: str
    ) -> np.ndarray:
        """[items.size]: what `read` makes of a feature of the model's items."""
        if len(self._features.get((read, name), ())) < self.items.size:
            self._features[read, name] = read(self.encoders, self.items, name)
        return self._features[read, name]

    def stores(self, users: Indices) -> Indices:
        """Each user's store (the value of --available-by) as an index, or UNKNOWN."""
        if self.available is None:
            return np.full(len(users), UNKNOWN)
        if len(self._stores) < self.users.size:
            self._stores = self.available.stores_of(self.users, self.profiles)
        return self._stores[users]

    def offers(self, users: Indices, items: Indices) -> Indices:
        """For each pair, the number of its row in --available, or 0 if it is not available."""
        assert self.available
        places = self.translate(self.items, items, self.available.items)
        return self.available.offers(self.stores(users), places)

    def stock(self, users: Indices) -> Stock:
        """Which of the model's items may be listed for these users, who share one store."""
        store, catalog = int(self.stores(users[:1]).sum()), self.encoders.items
        if self._stock is None or self._stock[0] != store:
            if self.available:
                offered = self.available.items
                places = self.translate(offered, np.arange(offered.size), catalog)
                stock = self.available.stock(store, places, catalog.size, self.options.max_per)
            else:
                stock = Stock.whole(self.encoders)
            stock = with_model_features(stock, self.encoders, self.options, self.available)
            if self._listable is not None:
                stock = replace(stock, eligible=stock.eligible & self._listable)
            self._stock = store, stock
        return self._stock[1]

    def is_active(self, users: Indices, ends: Indices) -> Mask:
        """Whether any event before `ends` is from `--active-since` on."""
        return ends > self._first_active[self.histories.known_users(users)]

    @cached_property
    def _first_active(self) -> Indices:
        assert self._since
        return self.histories.ends_before(np.arange(self.histories.users.size), self._since)

    def everybody(self) -> Indices:
        """The users to make lists for, in order of id: `--for-users`, or those of the histories.

        A user without a usable event is included, but not one whose events all come after
        `--as-of`. With `--active-since`, only active users are.
        """
        if self._since:
            users = np.arange(self.histories.users.size) if self.named is None else self.named
            ends = self.histories.starts[self.histories.known_users(users) + 1]
            return users[self.is_active(users, ends)]
        if self.named is not None:
            return self.named
        lengths = self.log.lengths
        later = np.bincount(expand_groups(lengths)[0], self._is_later, len(lengths))
        exists = (later < lengths) | (lengths == 0)
        return self.encode_users(Vocabulary.of(self.log.users.filter(exists)).ids)

    def asked(self) -> Rows:
        """A row for each of `everybody`, with no item yet."""
        users = self.everybody()
        return self.rows(users, np.full(len(users), UNKNOWN), pa.table({}), None)

    def rows(self, users: Indices, items: Indices, given: pa.Table, times: Times | None) -> Rows:
        """Join pairs with their context, their user's profile and the events before the cut-off."""
        histories, owners = self.histories, self.histories.known_users(users)
        ends = histories.ends_before(owners, times) if times else histories.starts[owners + 1]
        context = np.empty((len(users), len(self.encoders.context)), np.int64)
        for column, field in zip(context.T, self.encoders.context, strict=True):
            shared = self.shared_context.get(field.spec.name)
            column[:] = shared or encode_rows([field], given, "candidates")[:, 0]
        return Rows(
            events=self.events,
            users=users,
            ends=ends,
            lengths=np.minimum(ends - histories.starts[owners], self.encoders.spec.max_history),
            items=items,
            profile=encode_profiles(self.encoders.profile, self.profiles, self.users)[users],
            context=context,
            as_of=self._as_of_times(len(users), times),
            item_ids=self.items,
        )

    def _as_of_times(self, rows: int, times: Times | None) -> np.ndarray | None:
        """[rows]: the earlier of the row's own timestamp and `--as-of`, for a model of times."""
        timing = self.encoders.spec.timing
        if timing is None:
            return None
        cutoffs = [timing.read(cutoff) for cutoff in (times, self._as_of) if cutoff]
        return np.broadcast_to(reduce(np.minimum, cutoffs) if cutoffs else NO_AS_OF, rows)


def _read_active_since(options: Options, clock: Clock, as_of: Times | None) -> Times | None:
    since = clock.parse(options.active_since, "--active-since") if options.active_since else None
    if since and as_of and not since.before(as_of)[0]:
        raise DienError(
            "--active-since is not before --as-of, so nobody is active. Give an earlier time."
        )
    return since


def history_columns(schema: pa.Schema, encoders: Encoders, options: Options) -> Columns:
    """The histories' column names. A `--column timestamp=` may be for the candidates alone."""
    columns = encoders.spec.columns.updated(options.columns, "--column")
    trained = encoders.spec.columns.timestamp
    if find_column(schema, trained) and not find_column(schema, columns.timestamp):
        return columns.model_copy(update={"timestamp": trained})
    return columns


def history_layout(schema: pa.Schema, encoders: Encoders, options: Options) -> EventColumns:
    columns = history_columns(schema, encoders, options)
    layout = encoders.layout(schema, columns, "histories")
    if options.explain and layout.time:  # an explanation gives times as the table has them
        return replace(layout, extras=(*layout.extras, layout.time))
    return layout


def read_as_of(encoders: Encoders, options: Options) -> tuple[Clock, Times | None]:
    clock = encoders.spec.clock(options.time_unit, options.time_zone)
    return clock, clock.parse(options.as_of, "--as-of") if options.as_of else None


def shared_context(encoders: Encoders, given: Mapping[str, str]) -> dict[str, int]:
    """The index of each value of `--context`, by the name that its feature had in training."""
    fields = {field.spec.name: field for field in encoders.context}
    schema, indices = pa.schema(dict.fromkeys(fields, pa.null())), {}
    for name, value in given.items():
        found = find_column(schema, name)
        if found is None:
            raise DienError(
                f"--context names {name!r}, but the model's context features are: "
                f"{', '.join(fields) or 'none'}.{did_you_mean(name, fields)}"
            )
        indices[found] = _index_of(value, fields[found])
    return indices


def _index_of(value: str, field: Field) -> int:
    with suppress(DienError):  # raised for text where the feature is a number
        if index := int(field.encode(pa.chunked_array([[value]]))[0, 0]):
            return index
    known = f"one such as {example_ids(field.values.ids, 10)}"
    raise DienError(
        f"--context gives {field.spec.name!r} the value {value!r}, which the model does not know. "
        f"Give {'a number' if field.spec.kind == 'number' else known}."
    )


def day_of(times: Times, choose: Callable[[pa.ChunkedArray], pa.Scalar]) -> float | None:
    """The min or max of the times, in days since 1970. None if they are not real times."""
    chosen = pa.chunked_array([pa.repeat(choose(times.values), 1)]).drop_null()
    return float(Times(times.name, chosen).nanoseconds().sum()) / 86_400e9 or None
