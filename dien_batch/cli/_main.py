"""The `dien-batch` command."""

import click

from dien_batch.cli._demo import demo
from dien_batch.cli._evaluation import backtest, evaluate
from dien_batch.cli._gpu import check_gpu
from dien_batch.cli._info import info
from dien_batch.cli._modelling import export, refresh, train
from dien_batch.cli._prepare import prepare
from dien_batch.cli._recbole import recbole
from dien_batch.cli._scoring import predict, related, score, vectors

_MODELLING = train, export, refresh
_SCORING = score, predict, related, vectors
_JUDGING = backtest, evaluate, info


@click.group(commands=[*_MODELLING, *_SCORING, *_JUDGING, prepare, recbole, demo, check_gpu])
@click.version_option(package_name="dien-batch")
def main() -> None:
    """Train DIEN, export it to ONNX, and score Parquet tables with Apache Beam.

    A table, shown as P, is a Parquet file, a folder or a quoted glob, or a Delta or Iceberg table.
    """
