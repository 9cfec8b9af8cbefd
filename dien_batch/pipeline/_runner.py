from dien_batch.pipeline.runners import Runner

__all__ = ["Runner"]
