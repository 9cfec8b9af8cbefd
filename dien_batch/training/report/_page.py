"""The training report: one HTML file that needs nothing else."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dien_batch.evaluation import METHODS, render_page
from dien_batch.retrieval import with_signals
from dien_batch.runs import Run
from dien_batch.tables import Indices, Vocabulary, encode_inputs
from dien_batch.training.clicks._validation import Predictions
from dien_batch.training.data._batches import Sampler
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.next_item._held_out import EPOCH_K, K, TopK
from dien_batch.training.report import _charts

_SHOWN_STEPS = 12
_SHOWN_TARGETS = 5


@dataclass(frozen=True)
class Comparison:
    """The model beside the baselines, over the whole catalog, on held-out events."""

    methods: dict[str, TopK]
    samples: int
    exclude_seen: bool

    @property
    def better_baselines(self) -> list[str]:
        model = self.methods["model"].ndcg
        return [METHODS[name] for name, method in self.methods.items() if method.ndcg > model]

    @property
    def verdict(self) -> str:
        if not self.better_baselines:
            return f"No baseline has a better NDCG at {K} than the model."
        return (
            f"The model loses to {', '.join(self.better_baselines)} by NDCG at {K}. "
            "Run `dien-batch backtest` before you publish its lists."
        )


def render_report(run: Run, data: Dataset, comparison: Comparison | None) -> str:
    sampler = Sampler(data, run.config.training.batch_size, "cpu")
    predictions = Predictions.of_validation(run.model, sampler, run.config.training)
    # A chart each: beside the auxiliary loss, the validation loss would look flat.
    curves: dict[str, list[float | None]] = {
        "Training loss, with any auxiliary loss": [epoch.loss for epoch in run.epochs],
        "Validation loss": [epoch.validation_loss for epoch in run.epochs],
        "Validation AUC": [epoch.validation_auc for epoch in run.epochs],
    }
    charts = [_charts.roc(predictions), _charts.auc_by_length(predictions)]
    if run.config.model.next_item:
        curves = {
            f"Validation NDCG at {EPOCH_K}": [e.validation_ndcg for e in run.epochs],
            **curves,
        }
    else:
        charts.append(_charts.calibration(predictions))
    charts[:0] = [_charts.learning_curve(*curve, run.kept_epoch) for curve in curves.items()]
    return render_page(
        "dien_batch.training.report",
        run=run,
        data=data,
        kept=run.epochs[run.kept_epoch - 1],
        has_labels=sampler.has_labels,
        comparison=comparison,
        names=METHODS,
        k=K,
        charts=charts,
        example=_attention_example(run, sampler),
    )


def _attention_example(run: Run, sampler: Sampler) -> dict[str, Any]:
    """One held-out sample, scored for its own target and for others drawn by popularity."""
    data, rng = sampler.data, np.random.default_rng(0)
    distance = np.abs(data.samples.earlier[data.validation] - _SHOWN_STEPS)
    row = data.validation[[distance.argmin()]]
    own = data.rows.items[row, None]
    others = sampler.popularity.other_than(own.repeat(_SHOWN_TARGETS - 1, axis=1), rng)
    rows = data.rows.paired(row.repeat(_SHOWN_TARGETS), np.append(own, others))
    if run.encoders.next_item:
        assert run.statistics
        rows = with_signals(rows, data.histories, run.statistics, run.encoders)
    inputs = encode_inputs(run.encoders.inputs, rows, np.arange(_SHOWN_TARGETS)[None])

    length = inputs["lengths"][0]
    attention = run.compute("attention", inputs)[0, :, :length].T
    return {
        "user": _names(data.samples.user_ids, data.samples.users[row])[0],
        "targets": _describe(run, inputs["candidates"][0]),
        "scores": run.compute("scores", inputs)[0].tolist(),
        "steps": list(
            zip(_describe(run, inputs["history"][0, :length]), attention.tolist(), strict=True)
        ),
        "strongest": float(attention.max(initial=0)),
    }


def _describe(run: Run, items: Indices) -> list[tuple[str, str]]:
    """Each item's id, and the value of its first categorical feature."""
    hints = [""] * len(items)
    for field, codes in zip(run.catalog.fields, run.catalog.codes, strict=True):
        if field.spec.kind in ("category", "list"):
            hints = _names(field.values, codes[items, 0])
            break
    return list(zip(_names(run.catalog.items, items), hints, strict=True))


def _names(vocabulary: Vocabulary, indices: Indices) -> list[str]:
    return [
        (name or b"").decode(errors="replace") for name in vocabulary.decode(indices).to_pylist()
    ]
