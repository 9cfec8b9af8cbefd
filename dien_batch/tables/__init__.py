"""Turns the user's tables into the model's arrays. Training and scoring share all of it.

A row passes through `parquet/` (after `lakehouse/`, for Delta and Iceberg), `columns/`, `events/`
and `encoding/`. Training keeps a large log on disk through `shards/`.
"""

from dien_batch.tables.columns._features import (
    feature_categories,
    find_separator,
    lists_of_numbers,
    look_up,
    read_numbers,
)
from dien_batch.tables.columns._groups import (
    best_in_groups,
    distinct_indices,
    earlier_in_groups,
    expand_groups,
    group_starts,
    grouping_order,
    is_in_sorted,
    positions_in_groups,
)
from dien_batch.tables.columns._ids import (
    are_placeholders,
    canonical_ids,
    example_ids,
    hash_ids,
    inexact_ids,
    readable,
    restore_ids,
    scramble,
)
from dien_batch.tables.columns._labels import CLICK_COLUMNS, count_unclicked, read_labels
from dien_batch.tables.columns._schemas import (
    feature_column,
    find_column,
    flag_column,
    require_column,
)
from dien_batch.tables.columns._time_forms import require_century
from dien_batch.tables.columns._times import Clock, Times, seconds_per_unit, time_as_text
from dien_batch.tables.columns._types import (
    empty_table,
    is_list,
    is_text,
    list_lengths,
    number_values,
    plain_column,
    plain_table,
    plain_type,
    with_types,
    with_wide_codes,
    without_views,
)
from dien_batch.tables.columns._vocabulary import UNKNOWN, Floats, Indices, Mask, Vocabulary
from dien_batch.tables.encoding._catalog import Catalog, item_values
from dien_batch.tables.encoding._encoders import Encoders, encode_rows
from dien_batch.tables.encoding._fields import ITEM_KINDS, Field, FieldSpec, Kind
from dien_batch.tables.encoding._grids import pack_grids
from dien_batch.tables.encoding._inputs import (
    CANDIDATES,
    STEPS,
    USERS,
    Arrays,
    Input,
    Shape,
    encode_inputs,
    random_inputs,
    split_inputs,
)
from dien_batch.tables.encoding._keyed import KeyedTable, encode_profiles
from dien_batch.tables.encoding._rows import Rows
from dien_batch.tables.encoding._seen import HISTORY, LASTING_ITEMS, SeenInTraining
from dien_batch.tables.encoding._spec import MIN_ACTION_RATE, Action, FeatureSpec
from dien_batch.tables.encoding._stored import (
    Description,
    describe_encoders,
    encoders_from_files,
    encoders_to_files,
    fields_from_files,
    fields_to_files,
)
from dien_batch.tables.events._cutoffs import infer_resolutions, is_ruled_out, surely_before
from dien_batch.tables.events._events import Events
from dien_batch.tables.events._histories import Histories, windows
from dien_batch.tables.events._layout import EventColumns
from dien_batch.tables.events._padding import padded_histories, padding_problem
from dien_batch.tables.events._sample import compare_events, may_be_sampled, sample_events
from dien_batch.tables.events._timing import NO_AS_OF, Timing
from dien_batch.tables.lakehouse._delta import DELTA_LOG, using_delta
from dien_batch.tables.lakehouse._iceberg import table_location
from dien_batch.tables.parquet._memory import Table, TableLike, open_optional, open_table, to_arrow
from dien_batch.tables.parquet._scored import (
    FORMAT_VERSION,
    REJECTED,
    SUCCESS,
    SUMMARY,
    SUMMARY_KEY,
    WORK,
    read_summary,
)
from dien_batch.tables.parquet._splits import Split, rechunk
from dien_batch.tables.parquet._table import ParquetTable
from dien_batch.tables.shards._histories import Shard, ShardedHistories
from dien_batch.tables.shards._parts import (
    by_shard,
    parts,
    sample_places,
    sample_step,
    shard_spans,
    slices,
    take_in_parts,
    tally,
    time_parts,
    where,
)
from dien_batch.tables.shards._scratch import Scratch, Spool, rows_between
from dien_batch.tables.shards._sorting import chunks_of, shard_tables
