import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def recbole_sandbox(tmp_path, monkeypatch):
    """RecBole reads the command line, writes to the working directory and changes global state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pytest"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield
    torch.autograd.set_detect_anomaly(False)
