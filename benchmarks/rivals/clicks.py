"""Rival click models on KuaiRand. Each returns the candidates' click probabilities.

Each sees only the events before a row's cut-off, and stops early on the samples' last tenth.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score
from torch.nn import functional

_KEYS = [["item_id"], ["user_id"], *(["user_id", x] for x in ("item_id", "author_id", "tag"))]
_WINDOWS = ["3h", "1D", "1000D"]
_STEPS, _WIDTH, _BATCH = 50, 16, 512


@dataclass(frozen=True)
class KuaiRand:
    """The data set's tables. Samples and candidates get a column `cut_off`.

    That is the midnight before the row, but for candidates no earlier than the first one's time.
    """

    samples: pd.DataFrame
    candidates: pd.DataFrame
    events: pd.DataFrame
    items: pd.DataFrame
    users: pd.DataFrame

    @classmethod
    def read(cls, folder: Path) -> "KuaiRand":
        samples, candidates, *others = (
            pd.read_parquet(folder / f"{name}.parquet") for name in cls.__dataclass_fields__
        )
        samples = samples.sort_values("timestamp", ignore_index=True)
        samples["cut_off"] = samples["timestamp"].dt.floor("D")
        times = candidates["timestamp"]
        candidates["cut_off"] = times.dt.floor("D").clip(lower=times.min())
        return cls(samples, candidates, *others)

    def joined(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Two tables with features: the samples followed by the candidates, and the events."""
        items = self.items.assign(tag=self.items["tags"].str[0]).drop(columns="tags")
        rows = pd.concat([self.samples, self.candidates], ignore_index=True)
        rows = rows.merge(items, how="left").merge(self.users, how="left")
        return rows, self.events.merge(items, how="left").sort_values("timestamp")

    @property
    def categories(self) -> list[str]:
        return ["tab", "tag", "video_type", "upload_type", *self.users.columns.drop("user_id")]

    @property
    def splits(self) -> tuple[slice, slice, slice]:
        """Of the joined rows: for training, for stopping, and the candidates."""
        count = len(self.samples)
        return slice(count * 9 // 10), slice(count * 9 // 10, count), slice(count, None)


def click_figures(rows: pd.DataFrame, scores: np.ndarray) -> list[float]:
    """As the backtest defines them: AUC, AUC within a user, log loss, and predicted / observed."""
    labels, users = rows["label"].astype(int), rows["user_id"]
    ranks = pd.Series(scores, rows.index).groupby(users).rank()
    sizes, positives = labels.groupby(users).size(), labels.groupby(users).sum()
    # The Mann-Whitney statistic. It is NaN for a user who has only one kind of label.
    wins = (ranks * labels).groupby(users).sum() - positives * (positives + 1) / 2
    aucs = (wins / (positives * (sizes - positives))).dropna()
    return [
        roc_auc_score(labels, scores),
        np.average(aucs, weights=sizes[aucs.index]),
        log_loss(labels, scores),
        scores.mean() / labels.mean(),
    ]


def boosted_trees(log: KuaiRand) -> np.ndarray:
    """Boosted trees on counts and rates of each action, by item, user, and user with feature."""
    rows, events = log.joined()
    actions = pd.get_dummies(events["action"], dtype=float)
    events = events.join(actions)

    def counted(own: pd.DataFrame, cut_off: pd.Timestamp) -> pd.DataFrame:
        past, parts = events[events["timestamp"] < cut_off], {}
        for keys in _KEYS:
            for window in _WINDOWS if len(keys) == 1 else _WINDOWS[-1:]:
                groups = past[past["timestamp"] >= cut_off - pd.Timedelta(window)].groupby(keys)
                counts = own[keys].join(groups[actions.columns].sum(), keys).drop(columns=keys)
                counts = counts.fillna(0)
                parts[f"{keys} {window}"] = counts
                parts[f"{keys} {window} rate"] = (counts + 0.3).div(counts.sum(axis=1) + 1, axis=0)
            ages = (cut_off - groups["timestamp"].max()).dt.total_seconds().rename("age")
            parts[f"{keys}"] = own[keys].join(ages, keys)[["age"]]
        table = pd.concat(parts, axis=1)
        return table.set_axis(table.columns.map(" ".join), axis=1)

    features = pd.concat([counted(own, cut_off) for cut_off, own in rows.groupby("cut_off")])
    features = rows[log.categories].astype("category").join([features, rows["video_duration"]])
    (training, stopping, candidates), labels = log.splits, rows["label"]
    model = HistGradientBoostingClassifier(
        learning_rate=0.03,
        max_iter=1000,
        min_samples_leaf=100,
        max_features=0.3,
        early_stopping=True,
        n_iter_no_change=30,
        random_state=0,
    )
    model.fit(
        features[training], labels[training], X_val=features[stopping], y_val=labels[stopping]
    )
    return model.predict_proba(features[candidates])[:, 1]


def torch_rechub(log: KuaiRand) -> np.ndarray:
    """Its DIEN, with the ids and tags of the latest clicks as the history, and all features."""
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIEN

    rows, events = log.joined()
    rows["video_duration"] = pd.qcut(rows["video_duration"], 32, duplicates="drop")
    clicks = events[events["action"].isin(["click", "long_view"])].sort_values(
        ["user_id", "timestamp"], ignore_index=True
    )
    positions = _latest_events(rows, clicks)
    drawn = np.random.default_rng(0).integers(len(clicks), size=positions.shape)
    columns, sizes = {}, {}
    sequences, others = ["item_id", "tag"], {*log.categories, "author_id", "video_duration"}
    for name in sorted({*sequences, *others}):
        parts = [rows[name], clicks[name]] if name in sequences else [rows[name]]
        codes = pd.factorize(pd.concat(parts), use_na_sentinel=False)[0] + 1
        columns[name], sizes[name] = codes[: len(rows)], codes.max() + 1
        for prefix, chosen in [("hist_", positions), ("neg_", drawn)] if name in sequences else []:
            columns[prefix + name] = codes[len(rows) :][chosen] * (positions >= 0)

    def histories(prefix: str) -> list[SequenceFeature]:
        return [
            SequenceFeature(prefix + x, sizes[x], _WIDTH, "concat", shared_with=x, padding_idx=0)
            for x in sequences
        ]

    torch.manual_seed(0)
    network = DIEN(
        [SparseFeature(name, sizes[name], _WIDTH) for name in sizes if name not in sequences],
        histories("hist_"),
        histories("neg_"),
        [SparseFeature(name, sizes[name], _WIDTH, padding_idx=0) for name in sequences],
        {"dims": [200, 80]},
    )
    tensors = {name: torch.from_numpy(values) for name, values in columns.items()}
    return _fit(network, tensors, torch.tensor(rows["label"], dtype=torch.float32), log)


def _latest_events(rows: pd.DataFrame, events: pd.DataFrame) -> np.ndarray:
    """[rows, steps]: positions in `events`, which are by user and time; -1 pads on the right."""
    latest = pd.merge_asof(
        rows[["user_id", "cut_off"]].reset_index().sort_values("cut_off"),
        events[["user_id", "timestamp"]]
        .assign(end=events.index + 1)
        .sort_values(["timestamp", "end"]),
        left_on="cut_off",
        right_on="timestamp",
        by="user_id",
        allow_exact_matches=False,
    )
    ends = latest.sort_values("index")["end"].fillna(0).to_numpy(np.int64)
    starts = np.maximum(events["user_id"].searchsorted(rows["user_id"]), ends - _STEPS)
    positions = starts[:, None] + np.arange(_STEPS)
    return np.where(positions < ends[:, None], positions, -1)


def _fit(
    network: torch.nn.Module, columns: dict[str, torch.Tensor], labels: torch.Tensor, log: KuaiRand
) -> np.ndarray:
    training, stopping, candidates = (torch.arange(len(labels))[part] for part in log.splits)
    optimizer = torch.optim.Adam(network.parameters(), 0.001, weight_decay=1e-5)

    def run(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return network({name: values[rows] for name, values in columns.items()})

    @torch.no_grad()
    def predict(rows: torch.Tensor) -> torch.Tensor:
        network.eval()
        return torch.cat([run(batch)[0] for batch in rows.split(_BATCH)])

    lowest_loss, best = np.inf, network.state_dict()
    while True:
        network.train()
        for batch in training[torch.randperm(len(training))].split(_BATCH):
            scores, auxiliary_loss = run(batch)
            optimizer.zero_grad()
            (functional.binary_cross_entropy(scores, labels[batch]) + auxiliary_loss).backward()
            optimizer.step()
        loss = functional.binary_cross_entropy(predict(stopping), labels[stopping]).item()
        if loss >= lowest_loss:
            network.load_state_dict(best)
            return predict(candidates).numpy()
        lowest_loss, best = loss, copy.deepcopy(network.state_dict())
