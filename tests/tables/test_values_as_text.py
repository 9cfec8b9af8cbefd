"""Values that arrive as text, in a partition's folder name or as a label, keep their meaning."""

import json

import pyarrow as pa
import pytest

from dien_batch.tables import ParquetTable, read_labels

from helpers import write


@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["false", "true"], [False, True]),
        (["False", "True"], [False, True]),
        (["0.5", "2.0"], [0.5, 2.0]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["007", "8"], ["007", "8"]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
    ],
)
def test_a_folder_gives_the_value_that_wrote_it(folders, values, tmp_path):
    for folder in folders:
        write(tmp_path / f"x={folder}", part={"row": [1]})
    found = ParquetTable.open(tmp_path, "test").read()["x"].to_pylist()
    assert json.dumps(found) == json.dumps(values)


def test_a_label_may_be_text():
    labels = read_labels(pa.chunked_array([["True", "false", "1.0", None]]), "label")
    assert labels.to_pylist() == [True, False, True, None]
