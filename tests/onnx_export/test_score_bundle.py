"""export/score_bundle.py, which scores a bundle without this package."""

import runpy
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import dien_batch

from helpers import ROOT, START


@pytest.mark.parametrize("history", [[], [4, 99, *range(10, 20)]])
def test_the_example_scores_as_the_package_does(history, full_model):
    items, context = [3, 7, 99], {"device": "phone", "hour": 9.5}
    profile = {"user_id": 5, "country": "JP", "age": 33.0}
    command = [sys.executable, ROOT / "export" / "score_bundle.py", full_model / "bundle"]
    command += ["--history", *map(str, history), "--candidates", *map(str, items)]
    command += [f"--feature={name}={value}" for name, value in (profile | context).items()]
    lines = subprocess.check_output(command, text=True).splitlines()

    expected = dien_batch.Scorer(full_model / "bundle").score(
        pa.Table.from_pylist([{"user_id": 5, "item_id": item, **context} for item in items]),
        pa.table(
            {
                "user_id": np.full(len(history), 5),
                "item_id": np.array(history, int),
                "timestamp": START + np.arange(len(history)),
            }
        ),
        pa.Table.from_pylist([profile]),
    )
    scores = [float(line.split("\t")[1]) for line in lines]
    np.testing.assert_allclose(scores, expected.scored["score"], atol=1e-6)


def test_the_example_reads_a_bundle_whose_files_are_links(aisles, tmp_path):
    assert list(aisles["bundle"].glob("embedding-*.npy"))
    for file in aisles["bundle"].iterdir():
        (stored := tmp_path / f"cache-{file.stem}" / f"0{file.suffix}").parent.mkdir(exist_ok=True)
        (tmp_path / file.name).symlink_to(shutil.copy(file, stored))
    example = runpy.run_path(str(ROOT / "export/score_bundle.py"))
    linked, plain = (
        example["score"](bundle, example["History"](["1"], [0]), ["2", "3"], {})
        for bundle in (tmp_path, aisles["bundle"])
    )
    np.testing.assert_array_equal(linked, plain)
