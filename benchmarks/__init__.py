"""The benchmarks behind docs/benchmarks.md. Run `python -m benchmarks --help` in a checkout."""

import dien_batch  # noqa: F401  (it turns off ONNX Runtime's telemetry before a rival loads that)
