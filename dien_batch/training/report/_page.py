"""The training report: one self-contained HTML file, whose charts are inline SVG."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from dien_batch.evaluation import as_svg, auc, calibration_curve, new_axes, render_page
from dien_batch.runs import Run
from dien_batch.signals import with_signals
from dien_batch.tables import Indices, Vocabulary, encode_inputs, sample_places
from dien_batch.training._validation import EPOCH_K, Findings, Predictions
from dien_batch.training.data._batches import Popularity
from dien_batch.training.data._dataset import Dataset

_SHOWN_STEPS, _SHOWN_TARGETS = 12, 5  # the size of the table of attention weights
_GUIDE_LINE: dict[str, Any] = {"color": "#999999", "linestyle": ":", "linewidth": 1}


def render_report(run: Run, data: Dataset, findings: Findings) -> str:
    # Each curve has its own chart: beside the auxiliary loss, the validation loss would look flat.
    curves: dict[str, list[float | None]] = {
        f"Validation NDCG at {EPOCH_K}": [epoch.validation_ndcg for epoch in run.epochs],
        "Training loss, with any auxiliary loss": [epoch.loss for epoch in run.epochs],
        "Validation loss": [epoch.validation_loss for epoch in run.epochs],
        "Validation AUC": [epoch.validation_auc for epoch in run.epochs],
    }
    charts = [
        _learning_curve(title, values, run.kept_epoch)
        for title, values in curves.items()
        if any(value is not None for value in values)
    ]
    charts += [_roc(findings.predictions), _auc_by_length(findings.predictions)]
    charts += [_calibration(findings.predictions)] if findings.is_calibrated else []
    return render_page(
        "dien_batch.training.report",
        run=run,
        data=data,
        kept=run.epochs[run.kept_epoch - 1],
        findings=findings,
        charts=charts,
        example=_attention_example(run, data),
    )


def _learning_curve(title: str, values: Sequence[float | None], kept_epoch: int) -> str:
    axes = new_axes(title, "epoch", "")
    axes.plot(range(1, len(values) + 1), np.array(values, float), "o-")
    axes.axvline(kept_epoch, label="kept", **_GUIDE_LINE)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
    return as_svg(axes)


def _roc(predictions: Predictions) -> str:
    axes = new_axes("ROC", "false positive rate", "true positive rate")
    axes.axline((0, 0), (1, 1), **_GUIDE_LINE)
    if predictions.auc() is not None:
        false, true, _ = roc_curve(predictions.labels.ravel(), predictions.logits.ravel())
        shown = np.linspace(0, len(false) - 1, 300).astype(int)
        axes.plot(false[shown], true[shown])
    return as_svg(axes)


def _calibration(predictions: Predictions) -> str:
    axes = new_axes("Calibration", "mean score", "share of positives")
    arrays = predictions.labels, predictions.logits.sigmoid(), predictions.weights
    labels, scores, weights = (array.numpy().ravel() for array in arrays)
    predicted, observed, _ = calibration_curve(labels, scores, weights)
    axes.axline((0, 0), slope=1, **_GUIDE_LINE)
    axes.plot(predicted, observed, "o-")
    return as_svg(axes)


def _auc_by_length(predictions: Predictions) -> str:
    axes = new_axes("AUC by history length", "events in the history (samples)", "")
    lengths = predictions.lengths.numpy()
    labels, logits = predictions.labels.numpy(), predictions.logits.numpy()
    for low, above in pairwise([0, 1, 3, 6, 11, 21, 50, 1001]):
        chosen = (low <= lengths) & (lengths < above)
        if (value := auc(labels[chosen].ravel(), logits[chosen].ravel())) is not None:
            high = min(above - 1, lengths.max())
            span = f"{low}-{high}" if high > low else str(low)
            axes.bar_label(axes.bar(f"{span}\n({chosen.sum()})", value, color="C0"), fmt="%.2f")
    axes.axhline(0.5, **_GUIDE_LINE)
    axes.set_ylim(0, 1.08)
    return as_svg(axes)


def _attention_example(run: Run, data: Dataset) -> dict[str, Any]:
    """One held-out sample, scored for its own target and for others drawn by popularity."""
    some = data.validation[sample_places(len(data.validation))]
    row = some[[np.abs(data.rows.lengths[some] - _SHOWN_STEPS).argmin()]]
    target, rng = data.rows.items[row], np.random.default_rng(0)
    others = Popularity(data.counts).other_than(target.repeat(_SHOWN_TARGETS - 1), rng)
    rows = data.rows.paired(row.repeat(_SHOWN_TARGETS), np.append(target, others))
    if run.encoders.spec.signals:
        assert run.statistics
        rows = with_signals(rows, data.histories, run.statistics, run.encoders)
    inputs = encode_inputs(run.encoders.inputs, rows, np.arange(_SHOWN_TARGETS)[None])

    length = inputs["lengths"][0]
    attention = run.compute("attention", inputs)[0, :, :length].T  # [steps, targets]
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
    return [(x or b"").decode(errors="replace") for x in vocabulary.decode(indices).to_pylist()]
