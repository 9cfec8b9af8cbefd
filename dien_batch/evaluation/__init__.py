"""Judging scores and lists against what users did."""

from dien_batch.evaluation._backtest import backtest
from dien_batch.evaluation._evaluate import evaluate
from dien_batch.evaluation._fingerprints import event_fingerprints, sample_fingerprints
from dien_batch.evaluation._metrics import auc, calibration_curve
from dien_batch.evaluation._pages import as_svg, new_axes, render_page
from dien_batch.evaluation._period import describe_period, period_starts
from dien_batch.evaluation._queries import Queries, joined_lists, refresh_times, split_by
from dien_batch.evaluation._wording import METHODS
from dien_batch.evaluation.clicks._figures import (
    CLICK_METRICS,
    clearly_better_methods,
    click_verdicts,
    compare_clicks,
)
from dien_batch.evaluation.clicks._report import describe_clicks
from dien_batch.evaluation.lists._baselines import Baselines
from dien_batch.evaluation.lists._comparison import (
    METRICS,
    NEW_ITEMS,
    compare_lists,
    distinct_methods,
    verdicts,
)
from dien_batch.evaluation.lists._report import describe_lists
