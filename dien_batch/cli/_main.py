"""The `dien-batch` command."""

import click

from dien_batch.cli._backtest import backtest
from dien_batch.cli._demo import demo
from dien_batch.cli._gpu import check_gpu
from dien_batch.cli._modelling import evaluate, export, refresh, train
from dien_batch.cli._prepare import prepare
from dien_batch.cli._recbole import recbole
from dien_batch.cli._related import related
from dien_batch.cli._scoring import predict, score


@click.group(
    commands=[
        train,
        export,
        refresh,
        score,
        predict,
        related,
        backtest,
        evaluate,
        prepare,
        recbole,
        demo,
        check_gpu,
    ]
)
@click.version_option(package_name="dien-batch")
def main() -> None:
    """Train DIEN, export it to ONNX, and score Parquet tables with Apache Beam.

    Wherever a command takes a table, P, it is Parquet: a file, a folder or a quoted glob.
    """
