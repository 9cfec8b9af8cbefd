"""Items' text and pretrained vectors, and item features that come from the events."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dien_batch
from dien_batch import DienError, Options
from dien_batch._config import PRESETS, Features
from dien_batch._storage import Location
from dien_batch.runs import Run, TorchEngine
from dien_batch.scoring import Available, Cohort, Scores
from dien_batch.scoring.steps._candidates import choose_candidates
from dien_batch.scoring.steps._output import to_table
from dien_batch.tables import Field, KeyedTable, readable

from helpers import aisle_tables, lively_run, read_dataset, write
from quick import limit_ranker

AISLES = np.arange(1200) // 20
CONTENT = {
    "title": lambda rng: [f"Brand {rng.integers(9)}: aisle{aisle} thing" for aisle in AISLES],
    "embedding": lambda rng: list(rng.normal(size=(60, 24))[AISLES] + rng.random((1200, 24))),
}


@pytest.mark.parametrize("column", CONTENT)
def test_content_is_learned_and_finds_items_without_events(
    column, tmp_path, quick_training, monkeypatch
):
    """Each aisle's first item is kept out of training. Only its content tells where it belongs."""
    items = pa.table({"item_id": range(1200), column: CONTENT[column](np.random.default_rng(0))})
    is_old = ~pc.field("item_id").isin(range(0, 1200, 20))
    events = pa.table(aisle_tables()["events"]).filter(is_old)
    paths = write(tmp_path, events=events, items=items.filter(is_old))
    config = {"features": {"text": ["title"] if column == "title" else []}}
    limit_ranker(monkeypatch, 50, linear_steps=20)
    dien_batch.train(**paths, output=tmp_path / "run", config=config, epochs=6)

    run = Run.load(Location.parse(tmp_path / "run"))
    run = run.with_items(KeyedTable.read(items, run.config.columns, "item_id", "items"))
    engine = TorchEngine(run)
    histories = pa.table(
        {"user_id": range(60), "history": list(np.arange(1200).reshape(60, 20)[:, 1:6])}
    )
    cohort = Cohort(run.encoders, Options(top_k=25, without_popularity=True), histories, None)
    [(batch, _)] = choose_candidates(engine, cohort, None)
    retrieved = to_table(cohort, batch.with_result("score", pa.array(np.zeros(len(batch)))))
    new = Available.read(items.filter(~is_old), run.config.columns, Options())
    cohort = Cohort(run.encoders, Options(top_k=1), histories, None, new)
    best_new = Scores.collect(engine, cohort, None).scored

    is_of_own_aisle = pc.field("item_id") == pc.field("user_id") * 20
    assert len(retrieved) < 60 * 300
    assert len(retrieved.filter(is_of_own_aisle)) > 25  # of 60; chance gives at most 15
    assert len(best_new.filter(is_of_own_aisle)) > 25  # chance gives 1


def test_words_ignore_case_punctuation_and_how_an_accent_was_typed():
    titles = pa.chunked_array(
        [["Thé VERT, bio!", "the\u0301 vert", "绿茶 bio", "茶", "once", None]]
    )
    field = Field.fit("title", "text", titles, np.ones(6, int), Features())
    words = [
        set(readable(field.values.decode(row[row > 0])).to_pylist()) for row in field.encode(titles)
    ]
    tea = {"the\u0301", "vert"}
    assert words == [tea | {"bio"}, tea, {"茶", "bio"}, {"茶"}, set(), set()]


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[0.5, 1.5], [0.5]], "one length for all"),
        ([[0.5, 1.5], [0.5, None]], "missing or infinite"),
    ],
)
def test_unusable_vectors_are_refused(vectors, message, paths, tmp_path):
    items = {"item_id": range(30), "v": vectors * 15}
    tables = {"events": paths["events"], **write(tmp_path, items=items)}
    with pytest.raises(DienError, match=message):
        read_dataset(tables, PRESETS["default"])


def test_item_features_may_come_from_the_events(tmp_path):
    events = {
        "user_id": [1, 1, 1, 2, 2, 2],
        "item_id": ["a", "b", "a", "b", "c", "a"],
        "timestamp": [1, 2, 5, 3, 4, 6],
        "shelf": ["old", "x", "new", "x", None, None],
    }
    config = PRESETS["default"].updated({"features": {"item": ["shelf"]}}, "the test")
    catalog = read_dataset(write(tmp_path, events=events), config).catalog
    shelves = catalog.fields[1].values.decode(catalog.codes[1][1:, 0])
    assert readable(shelves).to_pylist() == ["new", "x", None]


@pytest.mark.parametrize(
    ("preset", "model", "size"),
    [
        ("default", {}, 36),
        ("clicks", {"signals": False}, 36),
        ("clicks", {"signals": False, "state_width": 50}, 50),
        ("paper", {}, 180),
    ],
)
def test_the_state_grows_with_item_columns_only_without_a_width(
    preset, model, size, paths, tmp_path
):
    items = pq.read_table(paths["items"], columns=["item_id"])
    for number in range(9):
        items = items.append_column(f"f{number}", items["item_id"])
    tables = {"events": paths["events"], **write(tmp_path, items=items)}
    run = lively_run(tables, preset, {"item": items.column_names[1:]}, **model)
    assert run.model.evolution.from_state.in_features == size
