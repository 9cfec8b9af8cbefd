"""Learning the catalog and the encoders, from what training will see of the tables."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dien_batch._config import Config, ModelConfig
from dien_batch.runs import Run
from dien_batch.tables import (
    Catalog,
    Encoders,
    FeatureSpec,
    Indices,
    KeyedTable,
    Spool,
    Vocabulary,
    are_placeholders,
    example_ids,
    item_values,
    parts,
    plain_type,
    tally,
)
from dien_batch.training.data._features import (
    FieldLearner,
    grow_fields,
    require_steady_items,
    with_items_of_events,
)
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._samples import label_columns
from dien_batch.training.data._sources import Sources

_log = logging.getLogger(__name__)


def learn_vocabularies(
    learned: Indices,
    earlier_events: Indices,
    tables: Tables,
    sources: Sources,
    config: Config,
    earlier: Run | None,
) -> tuple[Catalog, Encoders, Indices]:
    """From the samples `learned`. Also gives how often training sees each item of the catalog."""
    histories, samples = tables.histories, tables.samples
    learner = FieldLearner(config.features, earlier)
    used_items, item_counts = _count_items(tables, learned, earlier_events, config.model)
    if samples.labels is not None:
        require_steady_items(histories, sources.item_features_in_events)
    items = with_items_of_events(tables.items, histories, sources.item_features_in_events)
    fields = [learner.id_field(config.columns.item_id, used_items, item_counts)]
    fields += learner.keyed_fields(items, used_items, item_counts)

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
    # A model with signals can score an item from its counts alone, so it also knows those that
    # occur only in what is held out.
    others = [
        ids.ids.filter(tally(parts(used), ids.size)[1:] >= config.features.min_count)
        for ids, used in [(histories.items, histories.events), (samples.item_ids, samples.items)]
        if config.model.has_signals
    ]
    catalog = Catalog.build(fields, items, earlier.catalog if earlier else None, others)
    labels = label_columns(sources.samples.schema, config) if sources.samples else []
    spec = FeatureSpec(
        config.columns,
        config.model.max_history,
        config.model.task,
        tables.log.timing if config.model.time else None,
        labels=labels,
        scored_every=tables.log.recipe.scored_every or 0,
        basket_size=len(histories.events) / histories.baskets[-1] if histories.baskets[-1] else 1,
        reads_only_clicks=sources.has_only_clicks,
        recipe=tables.log.recipe,
    )
    encoders = Encoders(
        spec,
        catalog.items,
        profile,
        context,
        event,
        item_values=item_values(
            fields, items.ids, items.rows, earlier and earlier.encoders.item_values
        )
        if items
        else None,
        retired=_placeholders(catalog.items, tables.items),
        item_type=tables.items.id_type
        if tables.items
        else plain_type(sources.layout.item_type(sources.events.schema)),
    )
    counts = tally([used_items.translation_to(catalog.items)], catalog.items.size, [item_counts])
    return catalog, encoders, counts


def _placeholders(catalog: Vocabulary, items: KeyedTable | None) -> Indices:
    found = np.flatnonzero(are_placeholders(catalog.ids, items.ids if items else None)) + 1
    if len(found):
        _log.info(
            f"Lists will leave out {len(found):,} ids that seem to stand for a missing item: "
            f"{example_ids(catalog.decode(found))}. To list one, give it a row in --items."
        )
    return found


def _count_items(
    tables: Tables, learned: Indices, earlier_events: Indices, config: ModelConfig
) -> tuple[Vocabulary, Indices]:
    """How often each item is a training target or, beside impressions, an event that one sees."""
    histories, samples = tables.histories, tables.samples
    items = Vocabulary.of(histories.items.ids, samples.item_ids.ids)

    def used() -> Iterator[Indices]:
        of_samples = samples.item_ids.translation_to(items)
        yield from (of_samples[samples.items[part]] for part in parts(learned))
        if samples.labels is None:
            return
        of_events, scratch = histories.items.translation_to(items), samples.scratch
        ends = scratch.sorted(samples.ends[part] for part in parts(learned))
        starts = scratch.sorted(
            samples.ends[x] - np.minimum(samples.earlier[x], config.max_history)
            for x in parts(learned)
        )
        for span in histories.spans:
            # A window opens at its start and closes at its end. An event is used if any is open.
            events = np.arange(span.start, span.stop)
            is_used = starts.searchsorted(events, "right") > ends.searchsorted(events, "right")
            first, stop = earlier_events.searchsorted([span.start, span.stop])
            # A model with signals learns from their actions.
            is_used[earlier_events[first:stop] - span.start] |= config.signals
            yield of_events[histories.events[span][is_used]]

    return items, tally(used(), items.size)
