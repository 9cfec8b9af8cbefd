"""Each option, declared once. Flags, keywords and the template's parameters derive from it.

`--help` imports this package, so nothing here may import Arrow, NumPy or Beam on loading.
"""

from dien_batch.options._backtest import BACKTEST_FLAGS, BacktestOptions
from dien_batch.options._flags import Flag, flags_of, read_flags, with_keywords
from dien_batch.options._prepare import AmazonOptions, CsvOptions
from dien_batch.options._scoring import (
    VECTOR_FLAGS,
    Devices,
    InputLimits,
    JobOptions,
    Limits,
    ListOptions,
    ListTables,
    Options,
    ReadOptions,
    RelatedOptions,
    Request,
    VectorOptions,
)
from dien_batch.options._training import RefreshLimits, RefreshOptions, TrainLimits, TrainOptions
