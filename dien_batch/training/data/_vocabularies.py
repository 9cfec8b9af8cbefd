"""Learning the catalog and the encoders, from the part of the tables that training will see."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from dien_batch._config import Config, ModelConfig
from dien_batch.runs import Run
from dien_batch.tables import (
    MIN_ACTION_RATE,
    Action,
    Arrays,
    Catalog,
    Encoders,
    FeatureSpec,
    Field,
    Indices,
    KeyedTable,
    Spool,
    Vocabulary,
    are_placeholders,
    example_ids,
    item_values,
    parts,
    plain_type,
    sample_places,
    tally,
)
from dien_batch.training.data._features import (
    FieldLearner,
    grow_fields,
    require_steady_items,
    with_items_of_events,
)
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._sources import label_columns

_MOST_ACTIONS = 8  # each adds columns to every counter
_MOST_VALUES = 16  # an event feature with more values than this is no set of actions
_log = logging.getLogger(__name__)


def learn_vocabularies(
    tables: Tables, config: Config, learned: Indices, earlier_events: Indices, earlier: Run | None
) -> tuple[Catalog, Encoders, Indices]:
    """From the samples numbered `learned`. Also gives how often training sees each item."""
    sources, histories, samples = tables.sources, tables.histories, tables.samples
    learner = FieldLearner(config.features, earlier)
    item_ids = Vocabulary.of(histories.items.ids, samples.item_ids.ids)
    used = _used_items(tables, item_ids, learned, earlier_events, config.model)
    item_counts = tally(used, item_ids.size)
    if samples.labels is not None:
        require_steady_items(histories, sources.item_features_in_events)
    items = with_items_of_events(tables.items, histories, sources.item_features_in_events)
    fields = [learner.id_field(config.columns.item_id, item_ids, item_counts)]
    fields += learner.keyed_fields(items, item_ids, item_counts)

    user_counts = tally((samples.users[part] for part in parts(learned)), samples.user_ids.size)
    profile = learner.keyed_fields(tables.users, samples.user_ids, user_counts)
    if config.features.user_id:
        profile.insert(0, learner.id_field(config.columns.user_id, samples.user_ids, user_counts))

    context = []
    if samples.context:
        spool = Spool(samples.scratch)
        for part in parts(learned):
            spool.append(samples.context[part[0] : part[-1] + 1].take(part - part[0]))
        table = pa.concat_tables(spool.tables())
        context = [learner.log_field(name, table[name]) for name in table.column_names]
    event = [learner.log_field(name, histories.extras[name]) for name in sources.event_features]
    learner.check(fields, profile, [*context, *event])

    if earlier:
        fields = grow_fields("item", earlier.catalog.fields, fields)
        profile = grow_fields("user", earlier.encoders.profile, profile)
        context = grow_fields("context", earlier.encoders.context, context)
        event = grow_fields("event", earlier.encoders.event, event)
    # A model with signals can score an item from its counts alone, so its catalog also has the
    # items that occur only in held-out samples.
    counted = [
        ids.ids.filter(tally(parts(column), ids.size)[1:] >= config.features.min_count)
        for ids, column in [(histories.items, histories.events), (samples.item_ids, samples.items)]
        if config.model.has_signals
    ]
    catalog = Catalog.build(fields, items, earlier.catalog if earlier else None, counted)
    earlier_values = earlier and earlier.encoders.item_values
    id_type = plain_type(sources.layout.item_type(sources.events.schema))
    encoders = Encoders(
        _feature_spec(tables, config),
        catalog.items,
        profile,
        context,
        event,
        item_features=catalog.matched_features() if config.model.has_signals else (),
        item_values=items and item_values(fields, items.ids, items.rows, earlier_values),
        item_type=tables.items.id_type if tables.items else id_type,
        retired=_placeholders(catalog.items, tables.items),
    )
    counts = tally([item_ids.translation_to(catalog.items)], catalog.items.size, [item_counts])
    return catalog, encoders, counts


def choose_actions(
    fields: Sequence[Field], events: Arrays, earlier: Run | None
) -> tuple[Action, ...]:
    """The values of event features that a click model counts separately, such as `action = buy`.

    They are the commonest values of the features that have few. A binary feature needs only one.
    """
    some, actions = sample_places(len(events["item"])), []
    if (times := events.get("time")) is not None:  # measure the rates on the latest tenth
        some = some[times[some] >= np.quantile(times[some], 0.9)]
    if earlier:  # its actions stay first, since its weights are in that order
        for each in earlier.encoders.spec.actions:
            moved = earlier.encoders.event[each.field].translation_to(fields[each.field])
            actions.append(each.model_copy(update={"index": int(moved[each.index])}))
    inherited = {(each.field, each.index) for each in actions}
    for number, field in sorted(enumerate(fields), key=lambda each: each[1].size):
        if field.spec.kind == "category" and 2 <= field.size - 1 <= _MOST_VALUES:
            codes = events["features"][:, number]
            rates = np.bincount(codes[some], minlength=field.size) / len(some)
            counts = tally(parts(codes), field.size)[1:]
            for index in [2] if len(counts) == 2 else np.argsort(-counts, kind="stable") + 1:
                if (number, index) not in inherited:
                    rate = max(rates[index], MIN_ACTION_RATE)
                    actions.append(Action(field=number, index=index, usual_rate=rate))
    return tuple(actions[:_MOST_ACTIONS])


def _feature_spec(tables: Tables, config: Config) -> FeatureSpec:
    sources, log, baskets = tables.sources, tables.log, tables.histories.baskets[-1]
    return FeatureSpec(
        config.columns,
        config.model.max_history,
        config.model.task,
        log.timing if config.model.time else None,
        labels=label_columns(sources.samples.schema, config) if sources.samples else [],
        scored_every=log.recipe.scored_every or 0,
        basket_size=len(log.times) / baskets if baskets else 1,
        reads_only_clicks=sources.has_only_clicks,
        recipe=log.recipe,
    )


def _placeholders(catalog: Vocabulary, items: KeyedTable | None) -> Indices:
    found = np.flatnonzero(are_placeholders(catalog.ids, items.ids if items else None)) + 1
    if len(found):
        _log.info(
            f"Lists will leave out {len(found):,} ids that seem to stand for a missing item: "
            f"{example_ids(catalog.decode(found))}. To list one, give it a row in --items."
        )
    return found


def _used_items(
    tables: Tables, ids: Vocabulary, learned: Indices, earlier_events: Indices, config: ModelConfig
) -> Iterator[Indices]:
    """As indices into `ids`: each target, and for impressions each event in their histories."""
    histories, samples = tables.histories, tables.samples
    of_samples, of_events = (x.translation_to(ids) for x in (samples.item_ids, histories.items))
    yield from (of_samples[samples.items[part]] for part in parts(learned))
    if samples.labels is None:
        return
    ends = samples.scratch.sorted(samples.ends[part] for part in parts(learned))
    starts = samples.scratch.sorted(
        samples.ends[x] - np.minimum(samples.earlier[x], config.max_history) for x in parts(learned)
    )
    for span in histories.spans:
        # An event is in some history if more histories have started than ended by its position.
        events = np.arange(span.start, span.stop)
        is_used = starts.searchsorted(events, "right") > ends.searchsorted(events, "right")
        if config.signals:  # such a model also learns from the actions of all earlier events
            first, stop = earlier_events.searchsorted([span.start, span.stop])
            is_used[earlier_events[first:stop] - span.start] = True
        yield of_events[histories.events[span][is_used]]
