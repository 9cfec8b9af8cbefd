"""Scoring impressions as a job in each period would have, and again with one input shuffled."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import hash_sample
from dien_batch.evaluation._queries import refresh_times, split_by
from dien_batch.evaluation._setup import Setup, on_all_cores
from dien_batch.evaluation.clicks._data import LabelledRows
from dien_batch.replay import Log
from dien_batch.scoring import Cohort, Engine, open_engine, open_users
from dien_batch.signals import SIGNALS
from dien_batch.tables import Encoders, Floats, Indices, Rows, Scratch, group_starts

_BATCH_ROWS = 8192
_IMPORTANCE_ROWS = 20_000  # they are scored once more for each input
_MAX_REFRESHES = 1000  # under --scored-every 0. Each costs a pass over the catalog


class ClickScores:
    """One model's scores for all the samples. The log is read once, for all periods."""

    def __init__(self, name: str, setup: Setup, log: pa.Table, samples: LabelledRows) -> None:
        self.engine = engine = open_engine(setup.bundles[name], setup.hardware)
        encoders = engine.encoders
        profiles = setup.users and open_users(setup.users, encoders, setup.options)
        whole_log = setup.options_of(name).model_copy(update={"as_of": None})
        cohort = Cohort(encoders, whole_log, log, profiles.read() if profiles else None)
        self.histories, self.layout = cohort.histories, cohort.layout
        if self.histories.times is None and samples.period is not None:
            raise DienError(
                "The histories are lists without times, so nothing tells what a sample may see. "
                "Add a list of timestamps or, if they are all earlier than the samples, "
                "--ignore-time."
            )
        users, items = cohort.encode_users(samples.user_ids), cohort.encode_items(samples.item_ids)
        cut_offs = self.histories.times and samples.cut_offs()
        self.rows = rows = cohort.rows(users, items, samples.table, cut_offs)

        self.probabilities = np.empty((len(rows), max(len(encoders.spec.labels), 1)), np.float32)
        """[rows, labels]"""
        self.rates = np.empty(len(rows), np.float32) if encoders.seen.baseline else None
        """[rows]: the probabilities of the model's logistic regression on its signals alone."""
        output = "probabilities" if "probabilities" in encoders.outputs else "scores"
        is_kept = np.zeros(len(rows), bool)
        is_kept[hash_sample(samples.user_ids, _IMPORTANCE_ROWS)] = True

        def score(refreshed: Engine, batch: Indices) -> tuple[Indices, Rows]:
            inputs = refreshed.with_signals(rows[batch], self.histories)
            values = refreshed.values(output, inputs, self.histories)
            self.probabilities[batch] = values.reshape(len(inputs), -1)
            if self.rates is not None:
                self.rates[batch] = refreshed.rates(inputs, self.histories)
            return batch[is_kept[batch]], inputs[is_kept[batch]]

        steps = (
            (refreshed, part[np.lexsort((rows.ends[part], rows.users[part]))])
            for refreshed, part in self._jobs(samples.period)
        )
        scored = on_all_cores("Scoring", score, steps, _BATCH_ROWS, len(rows))
        numbers, inputs = zip(*scored, strict=True)
        self.kept, self._kept_inputs = np.concatenate(numbers), Rows.concat(inputs)
        """The rows of a sample of the users, which keep their signals for `shuffled`."""

    def of_label(self, name: str) -> Floats | None:
        labels = self.engine.encoders.spec.labels
        return self.probabilities[:, labels.index(name)] if name in labels else None

    def shuffled(self) -> dict[str, Floats]:
        """For permutation importance: by input, the scores [kept] with that input shuffled."""
        scores = {}
        for name, rows in _shuffle_each_input(self._kept_inputs, self.engine.encoders):
            scores[name] = np.empty(len(rows), np.float32)
            for grid, values in self.engine.run("scores", rows, self.histories):
                scores[name][grid] = values
        return scores

    def _jobs(self, period: float | None) -> Iterator[tuple[Engine, Indices]]:
        """In time order, the engine as `refresh` would have left it, and the rows to score."""
        engine, encoders, as_of = self.engine, self.engine.encoders, self.rows.as_of
        counters = engine.counters if encoders.spec.signals else None
        if not (counters and engine.retriever) or as_of is None or np.isinf(as_of).any():
            yield engine, np.arange(len(self.rows))
            return
        if not period:
            as_of = as_of.clip(min=counters.watermark)
            as_of = refresh_times(as_of, encoders.spec.recipe.day, _MAX_REFRESHES)
        log, parts = Log.for_model(self.histories, encoders, Scratch()), split_by(as_of)
        replayed = engine.retriever.statistics.replay(log, (as_of[part[0]] for part in parts))
        for statistics, part in zip(replayed, parts, strict=True):
            yield engine.with_statistics(statistics, encoders), part


def _shuffle_each_input(rows: Rows, encoders: Encoders) -> Iterator[tuple[str, Rows]]:
    """The other inputs stay as they are, so two that say the same cover for each other."""
    rng, histories = np.random.default_rng(0), rows.history_numbers() - 1
    by_row = rng.permutation(len(rows))
    # Rows that share a history go on sharing all that belongs to its user.
    by_history = rng.permutation(group_starts(histories))[histories]

    def permuted(values: np.ndarray, columns: Any, order: Indices) -> np.ndarray:
        values = values.copy()
        values[:, columns] = values[:, columns][order]
        return values

    yield "item", replace(rows, items=rows.items[by_row])
    other = rows[by_history]
    yield "history", replace(rows, ends=other.ends, lengths=other.lengths, as_of=other.as_of)
    for field, slots in zip(encoders.profile, pairwise(encoders.profile_starts), strict=True):
        profile = permuted(rows.profile, slice(*slots), by_history)
        yield f"user.{field.spec.name}", replace(rows, profile=profile)
    for column, field in enumerate(encoders.context):
        context = permuted(rows.context, column, by_row)
        yield f"context.{field.spec.name}", replace(rows, context=context)
    for column, field in enumerate(encoders.event):
        features = rows.events["features"]
        features = permuted(features, column, rng.permutation(len(features)))
        events = {**rows.events, "features": features}
        yield f"event.{field.spec.name}", replace(rows, events=events)
    for name in encoders.spec.signals:
        assert rows.signals is not None
        columns = np.array(encoders.spec.signal_columns) == name
        order = by_history if SIGNALS[name].about == "user" else by_row
        yield f"signal.{name}", replace(rows, signals=permuted(rows.signals, columns, order))
