"""The training report: one HTML file that needs nothing else."""

from typing import Any

import numpy as np

from dien_batch.evaluation import render_page
from dien_batch.runs import Run
from dien_batch.signals import with_signals
from dien_batch.tables import Indices, Vocabulary, encode_inputs, sample_places
from dien_batch.training.data._batches import Popularity
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.next_item._held_out import EPOCH_K
from dien_batch.training.report import _charts
from dien_batch.training.report._findings import Findings

_SHOWN_STEPS = 12
_SHOWN_TARGETS = 5


def render_report(run: Run, data: Dataset, findings: Findings) -> str:
    # A chart each: beside the auxiliary loss, the validation loss would look flat.
    curves: dict[str, list[float | None]] = {
        f"Validation NDCG at {EPOCH_K}": [epoch.validation_ndcg for epoch in run.epochs],
        "Training loss, with any auxiliary loss": [epoch.loss for epoch in run.epochs],
        "Validation loss": [epoch.validation_loss for epoch in run.epochs],
        "Validation AUC": [epoch.validation_auc for epoch in run.epochs],
    }
    charts = [
        _charts.learning_curve(title, values, run.kept_epoch)
        for title, values in curves.items()
        if any(value is not None for value in values)
    ]
    charts += [_charts.roc(findings.predictions), _charts.auc_by_length(findings.predictions)]
    charts += [_charts.calibration(findings.predictions)] if findings.is_calibrated else []
    return render_page(
        "dien_batch.training.report",
        run=run,
        data=data,
        kept=run.epochs[run.kept_epoch - 1],
        findings=findings,
        charts=charts,
        example=_attention_example(run, data),
    )


def _attention_example(run: Run, data: Dataset) -> dict[str, Any]:
    """One held-out sample, scored for its own target and for others drawn by popularity."""
    some = data.validation[sample_places(len(data.validation))]
    row = some[[np.abs(data.rows.lengths[some] - _SHOWN_STEPS).argmin()]]
    own = data.rows.items[row, None]
    rng = np.random.default_rng(0)
    others = Popularity(data.counts).other_than(own.repeat(_SHOWN_TARGETS - 1, axis=1), rng)
    rows = data.rows.paired(row.repeat(_SHOWN_TARGETS), np.append(own, others))
    if run.encoders.spec.signals:
        assert run.statistics
        rows = with_signals(rows, data.histories, run.statistics, run.encoders)
    inputs = encode_inputs(run.encoders.inputs, rows, np.arange(_SHOWN_TARGETS)[None])

    length = inputs["lengths"][0]
    attention = run.compute("attention", inputs)[0, :, :length].T
    attended = inputs["history"][0, length - len(attention) : length]
    return {
        "targets": _describe(run, inputs["candidates"][0]),
        "scores": run.compute("scores", inputs)[0].tolist(),
        "steps": list(zip(_describe(run, attended), attention.tolist(), strict=True)),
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
