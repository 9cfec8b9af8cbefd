"""What was known at a time. Training, the backtests and `refresh` all read a log through this."""

from dien_batch.replay._counter_history import CounterHistory
from dien_batch.replay._counters import Counters, Reading
from dien_batch.replay._end import log_end, longest_pause, without_stray_times
from dien_batch.replay._log import Log, event_weights, read_times, with_positives, within_caps
from dien_batch.replay._recipe import describe_recipe, fit_caps, fit_recipe
