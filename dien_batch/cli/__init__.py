"""Thin commands. Each imports what it needs only when it runs, so that `--help` is quick."""

from dien_batch.cli._main import main
from dien_batch.cli._scoring import score
