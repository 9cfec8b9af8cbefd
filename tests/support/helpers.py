"""Small generated tables, untrained models with lively weights, and the commands as functions."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from click.testing import CliRunner

import dien_batch
from dien_batch._config import CLICK_DEFAULT, PRESETS, Recipe
from dien_batch._storage import Location
from dien_batch.cli._main import main
from dien_batch.replay import Log, read_times
from dien_batch.runs._run import Epoch, Run, build_model
from dien_batch.tables import Clock, Scratch
from dien_batch.training import choose_task
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._sources import Sources

ROOT = Path(__file__).parents[2]
LAUNCHER = [sys.executable, str(ROOT / "beam_jobs" / "score.py")]
START = np.datetime64("2024-01-01", "us")
DAY = np.timedelta64(1, "D")
USERS, ITEMS, MAX_HISTORY = 40, 30, 8
COLD_USER, UNKNOWN_ITEM = 120, 125
RICH_FEATURES = {"event": ["action", "dwell"], "text": ["title"], "number_buckets": 4}
# Its biases are near the log of an item's share, so that lifts spread.
RANKER_RANGES = {
    "ranker.low": (-9, -6),
    "ranker.high": (3, 12),
    "ranker.scale": (0.1, 0.3),
    "ranker.linear.bias": (-6, -5),
    "ranker.prior_bias": (-6, -5),
    "ranker.prior_slope": (0.5, 1),
}


def shop_tables(seed=0):
    """Integer ids below 127, and times on whole days, many of them equal."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(USERS), rng.integers(1, 2 * MAX_HISTORY, USERS))
    events = {
        "user_id": users,
        "item_id": rng.integers(ITEMS, size=len(users)),
        "timestamp": START + DAY * rng.integers(12, size=len(users)),
    }
    asked = np.repeat(np.append(np.arange(1, USERS), COLD_USER), rng.integers(1, 40, USERS))
    wanted = rng.choice(np.append(np.arange(ITEMS), UNKNOWN_ITEM), len(asked))
    shown = rng.integers(USERS, size=600)
    return {
        "events": pa.table(events),
        "candidates": pa.table({"row": np.arange(len(asked)), "user_id": asked, "item_id": wanted}),
        "items": pa.table(
            {
                "item_id": np.arange(ITEMS),
                "category": rng.choice(["a", "b", "c"], ITEMS),
                "price": rng.random(ITEMS),
                "tags": [list(rng.choice(list("wxyz"), n)) for n in rng.integers(4, size=ITEMS)],
            }
        ),
        "users": pa.table(
            {
                "user_id": np.append(np.arange(2, USERS), COLD_USER),
                "country": rng.choice(["FR", "JP", "BR"], USERS - 1),
                "age": rng.uniform(18, 80, USERS - 1),
            }
        ),
        "samples": pa.table(
            {
                "user_id": shown,
                "item_id": rng.integers(ITEMS, size=len(shown)),
                "timestamp": START + DAY * rng.integers(13, size=len(shown)),
                "label": rng.integers(2, size=len(shown)),
                **context_columns(len(shown), rng),
                "liked": rng.random(len(shown)) < 0.2,
            }
        ),
    }


def rich_tables():
    """The shop with actions, times of day, titles and pretrained vectors."""
    shop, rng = shop_tables(), np.random.default_rng(1)
    events = shop["events"]
    seconds = rng.integers(86_400, size=len(events)).astype("timedelta64[s]")
    titles = [" ".join(rng.choice(["Red", "blue", "SHOE", "hat", "thé"], 3)) for _ in range(ITEMS)]
    return {
        "events": replace(
            events,
            timestamp=[events["timestamp"].to_numpy() + seconds],
            action=[rng.choice(["view", "cart", "buy"], len(events))],
            dwell=[rng.random(len(events))],
        ),
        "items": replace(
            shop["items"],
            title=[[None, *titles[1:]]],
            embedding=[[*rng.normal(size=(ITEMS - 1, 80)).tolist(), None]],
        ),
    }


def aisle_tables(users=1000, steps=9):
    """1,200 items in aisles of 20. Users like one aisle and popular items, and never repeat."""
    rng = np.random.default_rng(0)
    is_liked = np.arange(1200) // 20 == rng.integers(60, size=(users, 1))
    appeal = 4 * is_liked + rng.normal(size=1200) + rng.gumbel(size=is_liked.shape)
    chosen = rng.permuted(np.argsort(-appeal)[:, :steps], axis=1)
    user, step = np.divmod(np.arange(users * (steps - 1)), steps - 1)
    return {
        "events": {"user_id": user, "item_id": chosen[user, step], "timestamp": step},
        "items": {"item_id": np.arange(1200), "aisle": np.arange(1200) // 20},
        "held_out": {"user_id": np.arange(users), "item_id": chosen[:, -1]},
    }


def context_columns(rows, rng):
    return {"device": rng.choice(["phone", "desk"], rows), "hour": rng.uniform(0, 24, rows)}


def write(folder, **tables):
    """Write each table as NAME.parquet, and return the paths by name."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.parquet" for name in tables}
    for name, table in tables.items():
        pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), paths[name])
    return paths


def replace(table, **columns):
    for name, column in columns.items():
        if name in table.column_names:
            table = table.set_column(table.column_names.index(name), name, column)
        else:
            table = table.append_column(name, column)
    return table


def read_dataset(paths, config):
    tables = (paths.get(name) for name in ("events", "items", "users", "samples"))
    return Dataset.read(
        Sources.open(config, *tables),
        config,
        Clock(),
        choose_task(config, "samples" in paths).split,
    )


def log_of(histories, timing=None, **recipe):
    """In memory. Unless the recipe says otherwise, every event counts."""
    times = read_times(histories.times, len(histories.events), timing, Scratch())
    recipe = Recipe(**{"half_lives": (4,), "daily_events": 10**6} | recipe)
    return Log(histories, times, timing, recipe, Scratch())


def lively_run(paths, preset="paper", features=None, training=None, **model):
    """An untrained run whose scores spread widely, and none of whose weights is at 0 or 1."""
    features = {"context": ["device", "hour"] if "samples" in paths else [], **(features or {})}
    changes = {"model": {"max_history": MAX_HISTORY, **model}, "features": features}
    changes["training"] = training or {}
    config = (CLICK_DEFAULT if preset == "clicks" else PRESETS[preset]).updated(changes, "the test")
    data = read_dataset(paths, config)
    torch.manual_seed(0)
    statistics = data.counts_at_end if config.model.signals else data.statistics()
    network = build_model(config.model, data.catalog, data.encoders).eval()
    for name, tensor in network.state_dict().items():
        if "running_var" in name:
            tensor.uniform_(0.5, 2)
        elif name.startswith("standardize."):
            ranges = {"low": (-2, 0), "high": (2, 4), "center": (0, 2), "scale": (0.3, 1)}
            tensor.uniform_(*ranges[name.removeprefix("standardize.")])
        elif name in RANKER_RANGES:
            tensor.uniform_(*RANKER_RANGES[name])
        elif "tables" in name:
            tensor.normal_()
        elif tensor.is_floating_point():
            tensor.normal_(std=0.4 if tensor.ndim == 1 else 1.7 / tensor.shape[1] ** 0.5)
    if config.model.head_norm:
        network.head.normalize.weight.data += 1
    if config.model.head_extras == "history_sum":
        network.head.layers[0].weight.data /= 4  # sums over many steps would saturate every score
    epoch = Epoch(number=1, loss=0, validation_loss=0, validation_auc=None)
    return Run(
        config, data.catalog, data.encoders, network, [epoch], 1, statistics, data.latest_event
    )


def store(run, folder):
    run.save(Location.parse(folder / "run"))
    dien_batch.export(folder / "run", folder / "bundle")


def flags(**values):
    words = []
    for name, value in values.items():
        if value is not None:
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


def cli(*words, **values):
    result = CliRunner().invoke(main, [*map(str, words), *flags(**values)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def refusal(*words, **values):
    """The one-line message of a command that must fail."""
    result = CliRunner().invoke(main, [*map(str, words), *flags(**values)], catch_exceptions=False)
    assert result.exit_code != 0, result.output
    assert result.output.count("Error: ") == 1
    assert "Traceback" not in result.output
    assert "while running" not in result.output
    return result.output.partition("Error: ")[2]


def scores_by_row(table):
    table = table if isinstance(table, pa.Table) else pq.read_table(table)
    return table.sort_by("row")["score"].to_numpy()


def assert_same_scores(actual, expected, tolerance=2e-6):
    np.testing.assert_allclose(
        scores_by_row(actual), scores_by_row(expected), atol=tolerance, rtol=0
    )


def summary(folder):
    return json.loads((folder / "_summary.json").read_text())


def model_files(folder):
    """A run's files, without the record of the tables that it was made from."""
    files = visible(folder)
    manifest = json.loads(files["run.json"])
    del manifest["provenance"]["steps"], manifest["manifest_checksum"]
    return files | {"run.json": manifest}


def visible(folder):
    """Every file of an output folder, but for the job's unfinished work."""
    files = (file for file in folder.rglob("*") if file.is_file())
    return {
        str(f.relative_to(folder)): f.read_bytes() for f in files if "_unfinished" not in f.parts
    }
