"""The report's charts, each as SVG markup."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from dien_batch.evaluation import as_svg, auc, calibration_curve, new_axes
from dien_batch.training.data._predictions import Predictions

_GUIDE: dict[str, Any] = {"color": "#999999", "linestyle": ":", "linewidth": 1}


def learning_curve(title: str, values: Sequence[float | None], kept: int) -> str:
    """One value for each epoch, from the first."""
    axes = new_axes(title, "epoch", "")
    axes.plot(range(1, len(values) + 1), np.array(values, float), "o-")
    axes.axvline(kept, label="kept", **_GUIDE)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
    return as_svg(axes)


def roc(predictions: Predictions) -> str:
    axes = new_axes("ROC", "false positive rate", "true positive rate")
    axes.axline((0, 0), (1, 1), **_GUIDE)
    if predictions.auc() is not None:
        false, true, _ = roc_curve(predictions.labels.ravel(), predictions.logits.ravel())
        shown = np.linspace(0, len(false) - 1, 300).astype(int)
        axes.plot(false[shown], true[shown])
    return as_svg(axes)


def calibration(predictions: Predictions) -> str:
    axes = new_axes("Calibration", "mean score", "share of positives")
    arrays = predictions.labels, predictions.logits.sigmoid(), predictions.weights
    labels, scores, weights = (array.numpy().ravel() for array in arrays)
    predicted, observed, _ = calibration_curve(labels, scores, weights)
    axes.axline((0, 0), slope=1, **_GUIDE)
    axes.plot(predicted, observed, "o-")
    return as_svg(axes)


def auc_by_length(predictions: Predictions) -> str:
    axes = new_axes("AUC by history length", "events in the history (samples)", "")
    lengths = predictions.lengths[:, 0].numpy()
    labels, logits = predictions.labels.numpy(), predictions.logits.numpy()
    for low, above in pairwise([0, 1, 3, 6, 11, 21, 50, 1001]):
        chosen = (low <= lengths) & (lengths < above)
        value = auc(labels[chosen].ravel(), logits[chosen].ravel())
        if value is not None:
            high = min(above - 1, lengths.max())
            span = f"{low}-{high}" if high > low else str(low)
            axes.bar_label(axes.bar(f"{span}\n({chosen.sum()})", value, color="C0"), fmt="%.2f")
    axes.axhline(0.5, **_GUIDE)
    axes.set_ylim(0, 1.08)
    return as_svg(axes)
