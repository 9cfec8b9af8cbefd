"""A run given as `--init` passes on its features, its weights and what it has learned."""

import dataclasses

import numpy as np
import pyarrow.compute as pc
import torch

from dien_batch._config import PRESETS
from dien_batch._storage import Location
from dien_batch.runs._run import Run
from dien_batch.tables import Clock
from dien_batch.training import Dataset, Sources
from dien_batch.training.next_item._task import NextItem

from helpers import (
    ITEMS,
    aisle_tables,
    cli,
    lively_run,
    refusal,
    replace,
    write,
)


def load(folder):
    return Run.load(Location.parse(folder))


def test_a_warm_start_keeps_the_features_of_a_run_that_listed_none(paths, tmp_path):
    """As in the first releases, when every column of the samples was context."""
    earlier = lively_run(paths, features={"categorical": ["price"]})
    config = earlier.config.updated({"features": {"context": None, "categorical": []}}, "the test")
    dataclasses.replace(earlier, config=config).save(Location.parse(tmp_path / "old"))
    tables = {name: paths[name] for name in ("events", "items", "users", "samples")}
    shown = cli("train", **tables, init=tmp_path / "old", epochs=1, output=tmp_path / "new").output
    assert "price (category" in shown
    assert "Context features: device (category, 2 values), hour (number" in shown


def test_yesterdays_run_starts_todays_with_a_grown_vocabulary(training, shop, tmp_path):
    cli("train", **training)
    yesterday = load(tmp_path / "run")
    # The new ids sort among the old ones, so indices shift.
    events = replace(shop["events"], item_id=pc.add(shop["events"]["item_id"], 10))
    items = replace(shop["items"], item_id=pc.add(shop["items"]["item_id"], 10))
    (tmp_path / "still.toml").write_text("[training]\nlearning_rate = 1e-12\n")
    options = {"init": tmp_path / "run", "config": tmp_path / "still.toml", "epochs": 1}
    tables = write(tmp_path / "today", events=events, items=items)
    cli("train", **tables, **options, output=tmp_path / "next")

    today = load(tmp_path / "next")
    assert today.catalog.items.size == 1 + ITEMS + 10
    assert today.config.model == yesterday.config.model
    places = yesterday.catalog.fields[0].translation_to(today.catalog.fields[0])
    old, new = (run.model.items.fields.tables[0].weight for run in (yesterday, today))
    assert (places != np.arange(len(places))).any()
    torch.testing.assert_close(new[places], old)

    other = {**options, "output": tmp_path / "other"}
    assert "embedding_size" in refusal("train", **tables, **other, preset="paper")
    assert "same features" in refusal("train", events=tables["events"], **other)


def test_a_next_item_run_starts_one_on_labels(training, shop, tmp_path):
    cli("train", **training)
    paths = write(tmp_path, samples=shop["samples"].drop_columns(["device", "hour"]))
    cli(
        "train",
        **training | {"output": tmp_path / "next"},
        samples=paths["samples"],
        init=tmp_path / "run",
    )
    assert load(tmp_path / "next").config.model.auxiliary == "softmax"
    training["config"].write_text('[model]\nauxiliary = "next_item"')
    assert "events alone" in refusal("train", **training, samples=paths["samples"], overwrite=True)


def test_a_warm_start_is_validated_on_events_that_it_has_not_learned(tmp_path):
    paths = write(tmp_path, events=aisle_tables()["events"])
    config = PRESETS["default"]
    earlier = dataclasses.replace(lively_run(paths, "default"), latest_event="6")
    sources = Sources.open(config, paths["events"], None, None, None)
    data = Dataset.read(sources, config, Clock(), NextItem.split, earlier)
    assert data.samples.earlier[data.validation].tolist() == [7] * 500
    assert data.latest_event == "7"
