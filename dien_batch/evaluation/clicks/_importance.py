"""Permutation importance: how much worse a model does when one input is shuffled."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from dien_batch.evaluation.clicks._figures import compare_clicks
from dien_batch.evaluation.clicks._impressions import LabelledRows
from dien_batch.evaluation.clicks._replay import Replay
from dien_batch.signals import SIGNALS
from dien_batch.tables import Encoders, Floats, Indices, Rows, group_starts


def permutation_importance(
    replay: Replay, shown: LabelledRows, groups: Indices | None
) -> dict[str, Any]:
    """For each input, the model's figures minus those with it shuffled. The most useful first."""

    def scores_of(rows: Rows) -> Floats:
        scores = np.empty(len(rows), np.float32)
        for grid, values in replay.engine.run("scores", rows, replay.histories):
            scores[grid] = values
        return scores

    kept = replay.kept
    scores = {"model": replay.probabilities[kept, 0]}
    for name, rows in _shuffled(replay.kept_rows, replay.engine.encoders):
        scores[name] = scores_of(rows)
    groups = None if groups is None else groups[kept]
    labels, users, weights = shown.labels[kept], shown.users[kept], shown.weights[kept]
    gains = compare_clicks(labels, scores, users, groups, weights)["differences"]
    ranked = sorted(gains.items(), key=lambda pair: pair[1]["log_loss"]["mean"])
    return {"rows": len(kept), "features": dict(ranked)}


def _shuffled(rows: Rows, encoders: Encoders) -> Iterator[tuple[str, Rows]]:
    """The rows, once for each input. The other inputs stay, and so do signals counted from it."""
    rng, histories = np.random.default_rng(0), rows.history_numbers() - 1
    by_row = rng.permutation(len(rows))
    # Rows that share a history go on sharing all that belongs to its user.
    by_history = rng.permutation(group_starts(histories))[histories]

    def mixed(values: np.ndarray, columns: Any, order: Indices) -> np.ndarray:
        values = values.copy()
        values[:, columns] = values[:, columns][order]
        return values

    yield "item", replace(rows, items=rows.items[by_row])
    other = rows[by_history]
    yield "history", replace(rows, ends=other.ends, lengths=other.lengths, as_of=other.as_of)
    for field, slots in zip(encoders.profile, pairwise(encoders.profile_starts), strict=True):
        profile = mixed(rows.profile, slice(*slots), by_history)
        yield f"user.{field.spec.name}", replace(rows, profile=profile)
    for at, field in enumerate(encoders.context):
        yield f"context.{field.spec.name}", replace(rows, context=mixed(rows.context, at, by_row))
    for at, field in enumerate(encoders.event):
        features = rows.events["features"]
        events = {**rows.events, "features": mixed(features, at, rng.permutation(len(features)))}
        yield f"event.{field.spec.name}", replace(rows, events=events)
    for name in encoders.spec.signals:
        assert rows.signals is not None
        columns = np.array(encoders.spec.signal_columns) == name
        order = by_history if SIGNALS[name].about == "user" else by_row
        yield f"signal.{name}", replace(rows, signals=mixed(rows.signals, columns, order))
