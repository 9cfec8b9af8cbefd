"""What is counted about a row, and not learned. export/README.md gives the same formulas."""

from dien_batch.signals._declared import (
    SIGNALS,
    choose_signals,
    count_signals,
    declared_columns,
    is_before_watermark,
    random_signals,
    ranks_cold_items,
    tells_unknown_items_apart,
    with_signals,
)
from dien_batch.signals._facts import Facts, Retrieved
from dien_batch.signals._related import covisitation_by_event
