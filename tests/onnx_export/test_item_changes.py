"""What `export --items` does to the items that a model knows."""

import logging

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError
from dien_batch.onnx_export._export import _with_items
from dien_batch.tables import open_table

from helpers import ITEMS, RICH_FEATURES, lively_run, replace, rich_tables, write


@pytest.fixture(scope="module")
def run_and_items(tmp_path_factory):
    paths = write(tmp_path_factory.mktemp("items"), **rich_tables())
    return lively_run(paths, "default", RICH_FEATURES), pq.read_table(paths["items"])


def test_changes_are_counted_by_feature(run_and_items, caplog):
    caplog.set_level(logging.INFO, "dien_batch")
    run, items = run_and_items
    _with_items(run, open_table(items, "items"))
    assert f"The features of 0 of {ITEMS} known items changed." in caplog.text

    rows = items.to_pylist()
    rows[1] |= {"category": "new", "embedding": rows[2]["embedding"]}
    rows[3] |= {"category": None}
    _with_items(run, open_table(pa.Table.from_pylist(rows), "items"))
    assert f"2 of {ITEMS} known items changed: category for 2, embedding for 1." in caplog.text


@pytest.mark.parametrize("name", ["category", "price", "tags", "title", "embedding"])
def test_a_table_that_wipes_a_feature_is_refused(name, run_and_items):
    run, items = run_and_items
    column = items[name]
    wiped = pc.utf8_upper(column) if name == "category" else pa.nulls(ITEMS, column.type)
    with pytest.raises(DienError, match=f"would wipe '{name}' for"):
        _with_items(run, open_table(replace(items, **{name: wiped}), "items"))


def test_a_model_without_item_features_takes_new_items(paths):
    run = lively_run({"events": paths["events"]}, "default")
    grown = _with_items(run, open_table({"item_id": range(ITEMS + 5)}, "items"))
    assert len(grown.catalog.items.ids) == ITEMS + 5
