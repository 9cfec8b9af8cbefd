"""A column's name cannot send escape codes to the terminal."""

import pyarrow as pa
import pytest

from dien_batch import DienError
from dien_batch.tables import (
    require_column,
)

from helpers import cli, replace, write


def test_escape_codes_in_a_name_are_spelled_out():
    with pytest.raises(DienError) as refusal:
        require_column(pa.schema({"\x1b[2J\x9bé": pa.int8()}), "user_id", "user_id", "events")
    assert r"it has \x1b[2J\x9bé." in str(refusal.value)


def test_escape_codes_in_a_name_do_not_reach_the_terminal(job, shop, tmp_path):
    name = "id\x1b[2J"
    ids = [None, *shop["candidates"]["item_id"].to_pylist()[1:]]
    candidates = replace(shop["candidates"], item_id=[ids]).rename_columns({"item_id": name})
    job |= write(
        tmp_path, candidates=candidates, histories=shop["events"].rename_columns({"item_id": name})
    )
    shown = cli("predict", job.pop("model"), **job, column=f"item_id={name}").output
    assert r"missing id\x1b[2J" in shown
