"""Train DIEN, export it to ONNX and score Parquet candidates with Apache Beam."""

import os

from dien_batch._errors import DienError

# ONNX Runtime reads this when it is imported, and otherwise sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["DienError"]
