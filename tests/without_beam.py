"""The job's steps called one after another, for tests that run it hundreds of times.

For so small a job, most of the time goes into building Beam's graph and loading the model.
"""

from collections import defaultdict

from dien_batch.pipeline import _buckets, _graph, _stages
from dien_batch.pipeline.runners._local import LocalRunner


def skip_beam(monkeypatch):
    engines, open_engine = {}, _buckets.open_engine

    def open_once(bundle, hardware):
        key = bundle.manifest.model_checksum
        if key not in engines:
            engines[key] = open_engine(bundle, hardware)
        return engines[key]

    def run(_, pipeline):
        job, buckets = pipeline.job, defaultdict(list)
        for number, read in _stages.ListReads(job).process(0):
            for bucket, piece in _stages.ReadPieces(job).process((number, [read])):
                buckets[bucket].append(piece)
        step = _graph.ScoreBucket(job)
        receipts = [receipt for bucket in buckets.items() for receipt in step.process(bucket)]
        _stages.Publish(job).process((0, receipts))

    monkeypatch.setattr(_buckets, "open_engine", open_once)
    monkeypatch.setattr(_stages.Job, "add_to", lambda job, to, _: setattr(to, "job", job))
    monkeypatch.setattr(LocalRunner, "_run", run)
