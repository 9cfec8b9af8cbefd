"""Evaluating scores and lists against what users did."""

from dien_batch.evaluation._backtest import backtest
from dien_batch.evaluation._comparison import (
    clearly_better_methods,
    compare_clicks,
    compare_lists,
    distinct_methods,
)
from dien_batch.evaluation._evaluate import evaluate
from dien_batch.evaluation._fingerprints import event_fingerprints, sample_fingerprints
from dien_batch.evaluation._metrics import auc, calibration_curve
from dien_batch.evaluation._pages import as_svg, new_axes, render_page
from dien_batch.evaluation._queries import Queries, joined_lists, period_starts, refresh_times
from dien_batch.evaluation._wording import (
    CLICK_METRICS,
    METHODS,
    METRICS,
    NEW_ITEMS,
    click_verdicts,
    describe_clicks,
    describe_lists,
    describe_period,
    verdicts,
)
from dien_batch.evaluation.lists._baselines import Baselines
