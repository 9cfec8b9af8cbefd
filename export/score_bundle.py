"""Score one user's candidates with a bundle, using only onnxruntime, numpy and pyarrow.

python export/score_bundle.py BUNDLE --history a b c --candidates d e --feature country=FR
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq


def score(
    bundle: Path, history: Sequence[str], candidates: Sequence[str], features: Mapping[str, str]
) -> np.ndarray:
    """`history` is oldest first. `features` has the profile and the context, by column name."""
    manifest = json.loads((bundle / "manifest.json").read_text(encoding="utf-8"))
    if manifest["format_version"] != 1:
        raise SystemExit("This example reads bundles of format version 1.")

    latest = history[-manifest["max_history"] :]
    inputs = {
        # An empty history is one step of padding, with length 0.
        "history": look_up(bundle / "items.parquet", latest or [None])[None],
        "lengths": np.array([len(latest)], np.int64),
        "candidates": look_up(bundle / "items.parquet", candidates)[None],
    }
    for group, shape in [("profile", (1, 1)), ("context", (1, len(candidates), 1))]:
        codes = [
            encode(field, bundle / f"{group}-{number}.parquet", features.get(field["name"]))
            for number, field in enumerate(manifest[f"{group}_fields"])
        ]
        if codes:
            inputs[group] = np.tile(np.array(codes, np.int64), shape)

    session = onnxruntime.InferenceSession(
        bundle / "model.onnx", providers=["CPUExecutionProvider"]
    )
    return session.run(["scores"], inputs)[0][0]


def look_up(vocabulary_file: Path, ids: Sequence[str | None]) -> np.ndarray:
    """Each id's index, or 0 if it is unknown."""
    vocabulary = pq.read_table(vocabulary_file)
    rows = pc.index_in(pa.array(ids, vocabulary["id"].type), vocabulary["id"])
    return vocabulary["index"].take(rows).fill_null(0).to_numpy()


def encode(field: Mapping[str, Any], vocabulary_file: Path, value: str | None) -> int:
    if field["kind"] != "number":
        return look_up(vocabulary_file, [value])[0]
    return 0 if value is None else 1 + int(np.searchsorted(field["edges"], float(value)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--history", nargs="*", default=[])
    parser.add_argument("--candidates", nargs="+", required=True)
    parser.add_argument("--feature", action="append", default=[], metavar="NAME=VALUE")
    args = parser.parse_args()
    given = dict(pair.split("=", 1) for pair in args.feature)
    if not (args.bundle / "manifest.json").is_file():
        parser.error(f"{args.bundle} is not a bundle. Give what `dien-batch export` wrote.")
    items = [*args.history, *args.candidates]
    if unknown := np.array(items)[look_up(args.bundle / "items.parquet", items) == 0].tolist():
        print(f"The model does not know {unknown}.", file=sys.stderr)
    scores = score(args.bundle, args.history, args.candidates, given)
    for item, value in zip(args.candidates, scores, strict=True):
        print(f"{item}\t{value:.7f}")
