"""Signals: the features of a row that are counted from the log, and not learned.

To add one, start with `_declared.py`. export/score_bundle.py has the same formulas, for users
who run the ONNX graph without this package.
"""

from dien_batch.signals._compute import (
    choose_signals,
    count_signals,
    declared_columns,
    is_before_watermark,
    random_signals,
    ranks_cold_items,
    tells_unknown_items_apart,
    with_signals,
)
from dien_batch.signals._declared import SIGNALS
from dien_batch.signals._facts import Facts, Retrieved
from dien_batch.signals._related import covisitation_by_event
