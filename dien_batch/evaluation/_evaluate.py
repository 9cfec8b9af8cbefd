"""`evaluate`: the metrics of a scored table that has labels."""

import logging
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError, explaining_os_errors
from dien_batch._storage import PathLike
from dien_batch.evaluation._metrics import Metrics, probability_metrics, ranking_metrics
from dien_batch.tables import (
    UNKNOWN,
    ParquetTable,
    Vocabulary,
    canonical_ids,
    flag_column,
    number_values,
    read_labels,
    read_summary,
    require_column,
    table_location,
)

_log = logging.getLogger(__name__)


@explaining_os_errors
def evaluate(
    scored: PathLike,
    *,
    k: int = 10,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
) -> Metrics:
    """The metrics that `dien-batch evaluate --json` prints; None where one is not defined."""
    if k < 1:
        raise DienError(f"k must be at least 1, not {k}.")
    summary = read_summary(table_location(scored)) or {}
    names = Columns(**summary.get("columns", {})).updated(columns or {}, "--column")
    source = ParquetTable.open(scored, "scored")
    keys = "user_id", "label", "score"
    user, label, score = (
        require_column(source.schema, getattr(names, x), x, "scored") for x in keys
    )
    if not pa.types.is_floating(source.schema.field(score).type):
        raise DienError(
            f"Column {score!r} does not hold floats. Name the scores with --column score=NAME."
        )

    options = summary.get("options", {})
    group_by = group_by or options.get("group_by")
    group = group_by and flag_column(source.schema, group_by, "--group-by", "scored")
    table = source.select([user, label, score, group or user]).read()
    groups = number_values(table[group], group) if group else np.ones(len(table), np.int64)
    rows = pa.table(
        {
            "user_id": canonical_ids(table[user], user),
            "label": read_labels(table[label], label),
            "score": table[score],
            "group": pa.array(groups, mask=groups == UNKNOWN),
        }
    ).drop_null()
    if len(rows) == 0:
        raise DienError(f"{scored} has no row with a user, a label and a score. Check its columns.")
    if len(rows) < len(table):
        _log.warning(
            f"Left out {len(table) - len(rows):,} rows without a user, group, label or score."
        )
    top_k = options.get("top_k") or options.get("top_users")
    if top_k:
        _log.warning(
            f"The table holds only each list's top {top_k}, so these metrics ignore all other "
            "rows. For hit rate and NDCG, score without --top-k or --top-users."
        )

    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    if not ((scores >= 0) & (scores <= 1)).all():
        raise DienError(f"Column {score!r} has values outside 0 to 1. Give probabilities.")
    users = Vocabulary.of(rows["user_id"])
    lists = users.encode(rows["user_id"]) * (groups.max() + 1) + rows["group"].to_numpy()
    ranking = ranking_metrics(np.unique(lists, return_inverse=True)[1], labels, scores, k)
    return {
        "rows": len(rows),
        "users": len(users.ids),
        **probability_metrics(labels, scores),
        # Top K drops the users whose positive was missed, which would make every ranking perfect.
        **(dict.fromkeys(ranking) if top_k else ranking),
    }
