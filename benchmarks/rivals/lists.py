"""What a team would build for lists on a schedule: boosted trees on counts as of each cut-off."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier

_HALF_LIVES = 1 / 32, 1 / 8, 1 / 2, 2, 8, np.inf  # in periods
_EARLIER_CUT_OFFS, _MAX_USERS = 40, 2000  # to learn from: cut-offs, and users at each
_PER_SOURCE, _LIST_LENGTH = 60, 20  # items for each user


def boosted_trees(
    events: pd.DataFrame, cut_offs: pd.DatetimeIndex, period: pd.Timedelta, exclude_seen: bool
) -> pd.DataFrame:
    """A table for `backtest --lists`, with a list for each user who is active after a cut-off.

    The trees learn from the periods before the first cut-off.
    """
    (users, user_ids), (items, item_ids) = (pd.factorize(events[x]) for x in ("user_id", "item_id"))
    log = pd.DataFrame({"user": users, "item": items})
    log["time"] = ((events["timestamp"] - cut_offs[0]) / period).to_numpy()
    earlier = (_rows(log, -n, exclude_seen, _MAX_USERS) for n in range(1, _EARLIER_CUT_OFFS + 1))
    learned = pd.concat(earlier)
    model = HistGradientBoostingClassifier(
        max_iter=200, learning_rate=0.06, max_leaf_nodes=8, min_samples_leaf=200, random_state=0
    )
    model.fit(learned.drop(columns="label"), learned["label"])

    lists = []
    for number, cut_off in enumerate(cut_offs):
        if (rows := _rows(log, number, exclude_seen, len(user_ids))).empty:
            continue
        scores = pd.Series(model.decision_function(rows.drop(columns="label")), rows.index)
        ranks = scores.groupby("user").rank(method="first", ascending=False)
        lists.append(
            ranks[ranks <= _LIST_LENGTH].reset_index(name="rank").assign(timestamp=cut_off)
        )
    table = pd.concat(lists)
    return table.assign(user_id=user_ids[table["user"]], item_id=item_ids[table["item"]])


def _rows(log: pd.DataFrame, now: int, exclude_seen: bool, max_users: int) -> pd.DataFrame:
    """Candidates by user and item, with features, and whether the next period has them as label.

    Times count periods from the first cut-off.
    """
    past, later = log[log["time"] < now], log[log["time"].between(now, now + 1, "left")]
    users = np.intersect1d(past["user"], later["user"])[:max_users]
    if len(users) == 0:
        return pd.DataFrame()
    shape, ages = (log["user"].max() + 1, log["item"].max() + 1), now - past["time"]
    own = [  # for each half-life: decayed counts [all users, items]
        sparse.csr_array((2 ** (-ages / life), (past["user"], past["item"])), shape)
        for life in _HALF_LIVES
    ]
    counts, seen = np.column_stack([x.sum(axis=0) for x in own]), own[-1].sign()
    # `related` [users, items] sums the counts of other users, weighted by their similarity.
    profiles = seen * (counts[:, -1] + 5) ** -0.5 * (seen.sum(axis=1)[:, None] + 5) ** -0.5
    profiles = profiles.tocsr()
    related = (profiles[users] @ profiles.T @ own[3]).toarray()
    is_new = seen[users].toarray() == 0
    # Candidates are trending, popular or related items, and the user's own.
    sources = [is_new * counts[:, 1], is_new * counts[:, 3], is_new * related]
    sources += [] if exclude_seen else [own[3][users].toarray()]
    chosen = np.zeros_like(is_new)
    for values in sources:
        np.put_along_axis(chosen, np.argpartition(-values, _PER_SOURCE)[:, :_PER_SOURCE], True, 1)
    places, items = np.nonzero(chosen & is_new if exclude_seen else chosen)

    shares, of_rows = counts / (counts.sum(axis=0) + 1), users[places]
    first, last = ages.groupby(past["item"]).max(), ages.groupby(past["user"]).min()
    lifts = related[places, items] / (related * is_new).sum(axis=1).clip(1e-9)[places]
    features = [
        shares[items],
        ((counts[:, :-1] + 0.1) / (counts[:, 1:] + 0.5))[items],
        *(x[of_rows, items] for x in own[2:]),
        related[places, items],
        lifts / (shares[items, 3] + 1e-4),
        first.reindex(items),
        last[of_rows],
        seen.sum(axis=1)[of_rows],
    ]
    index = pd.MultiIndex.from_arrays([of_rows, items], names=["user", "item"])
    rows = pd.DataFrame(np.column_stack(features), index, dtype=np.float32).add_prefix("x")
    return rows.assign(label=index.isin(pd.MultiIndex.from_frame(later[["user", "item"]])))
