"""Training refuses a feature or a label that nothing can be learned from."""

import numpy as np
import pytest

import dien_batch
from dien_batch import DienError
from dien_batch._config import PRESETS

from helpers import read_dataset, replace, write


@pytest.mark.parametrize("values", [[None, None], [np.nan, np.nan], [[], None], ["", ""]], ids=str)
def test_no_feature_trains_without_a_value(values, paths, tmp_path):
    tables = {
        "events": paths["events"],
        **write(tmp_path, items={"item_id": range(30), "x": values * 15}),
    }
    with pytest.raises(DienError, match=r"Feature 'x' .* nothing can be learned"):
        read_dataset(tables, PRESETS["paper"])


def test_lists_of_fractions_can_be_categories(paths, tmp_path):
    items = write(tmp_path, items={"item_id": range(30), "sizes": [[9.5, 10.0], [9.5]] * 15})
    config = PRESETS["paper"].updated({"features": {"categorical": ["sizes"]}}, "the test")
    field = read_dataset({"events": paths["events"], **items}, config).catalog.fields[1]
    assert field.values.ids.to_pylist() == [b"10", b"9.5"]


def test_training_refuses_if_its_only_positive_is_held_out(shop, tmp_path):
    samples = shop["samples"].sort_by("timestamp")
    samples = replace(samples, label=[np.arange(len(samples)) == len(samples) - 1])
    with pytest.raises(DienError, match="Every sample with the label 1 is among the latest"):
        dien_batch.train(shop["events"], tmp_path / "run", samples=samples)
