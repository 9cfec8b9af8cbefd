from dien_batch.pipeline.sinks import Staging as Output

__all__ = ["Output"]
