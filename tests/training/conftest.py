"""What the tests of the `train` command share."""

import pytest

from quick import limit_ranker

SMALL = "[model]\nembedding_size = 4\nhead_sizes = [8]\nmax_history = 6\n"


@pytest.fixture
def training(paths, tmp_path, quick_training, monkeypatch):
    """The flags of a quick run, which skips the report's charts and hardly fits the ranker."""
    limit_ranker(monkeypatch, 5, linear_steps=5)
    (tmp_path / "small.toml").write_text(SMALL)
    tables = {name: paths[name] for name in ("events", "items")}
    return {**tables, "config": tmp_path / "small.toml", "epochs": 2, "output": tmp_path / "run"}
