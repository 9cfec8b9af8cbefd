"""The job that one would write without this project: CoGroupByKey on rows, then RunInference."""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from apache_beam.ml.inference.base import KeyedModelHandler, ModelHandler, RunInference
from apache_beam.options.pipeline_options import PipelineOptions

from dien_batch.scoring import open_session

from in_memory import CORES
from peers import Batch

_SCORED = pa.schema({"user_id": pa.string(), "item_id": pa.string(), "score": pa.float32()})


class _Handler(ModelHandler):
    """Beam's own ONNX handler takes only one input."""

    def __init__(self, graph: Path, batch_size: int) -> None:
        super().__init__()
        self._graph, self._batch_size = graph, batch_size

    def load_model(self) -> Any:
        return open_session(self._graph.read_bytes())

    def batch_elements_kwargs(self) -> dict[str, int]:
        return {"min_batch_size": self._batch_size, "max_batch_size": self._batch_size}

    def run_inference(
        self, batch: Sequence[tuple[np.ndarray, int]], model: Any, inference_args: Any = None
    ) -> list[float]:
        history, targets = map(np.array, zip(*batch, strict=True))
        return model.run(None, Batch(history, (history > 0).sum(axis=1), targets).columns())[
            0
        ].tolist()


def row_wise_rate(graph: Path, tables: Path, batch_size: int) -> float:
    """Rows per second, without the start-up of Python and Beam."""
    logging.getLogger("apache_beam").setLevel(logging.ERROR)
    started = time.perf_counter()
    with beam.Pipeline(
        options=PipelineOptions([], runner="FnApiRunner", direct_num_workers=CORES)
    ) as pipeline:
        rows = {
            name: pipeline
            | f"Read {name}" >> beam.io.ReadFromParquet(str(tables / name / "*"))
            | f"Key {name}" >> beam.Map(lambda row: (row["user_id"], row))
            for name in ("candidates", "histories")
        }
        _ = (
            rows
            | beam.CoGroupByKey()
            | beam.FlatMapTuple(_examples)
            | RunInference(KeyedModelHandler(_Handler(graph, batch_size)))
            | beam.MapTuple(lambda key, score: dict(zip(_SCORED.names, [*key, score], strict=True)))
            | beam.io.WriteToParquet(str(tables / "scored" / "part"), _SCORED)
        )
    return len(pq.read_table(tables / "scored")) / (time.perf_counter() - started)


def _examples(
    user: str, rows: dict[str, list[dict[str, Any]]]
) -> Iterator[tuple[tuple[str, str], tuple[np.ndarray, int]]]:
    events = sorted(rows["histories"], key=lambda row: row["timestamp"])
    history = np.array([_index(row) for row in events])
    for row in rows["candidates"]:
        yield (user, row["item_id"]), (history, _index(row))


def _index(row: dict[str, Any]) -> int:
    return 1 + int(row["item_id"].removeprefix("item-"))
