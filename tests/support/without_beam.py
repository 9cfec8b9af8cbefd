"""The job's steps called one after another, for tests that run it hundreds of times.

For so small a job, most of the time goes into Beam's options and graph, and into loading the model.
"""

from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

from dien_batch.pipeline import _buckets, _graph, _stages
from dien_batch.pipeline.runners import Runner
from dien_batch.pipeline.runners._local import LocalRunner
from dien_batch.scoring import Bundle

_load, _engines = cache(Bundle.load), {}


class InTurn(LocalRunner):
    def __init__(self, flags, own_flags, hardware, gpu):
        self.hardware, self.project, self.workers = hardware, None, 1

    def pipeline(self):
        return nullcontext(SimpleNamespace())

    def _run(self, pipeline):
        job, buckets = pipeline.job, defaultdict(list)
        for number, read in _stages.ListReads(job).process(0):
            for key, piece in _stages.ReadPieces(job).process((number, [read])):
                buckets[key].append(piece)
        step = _graph.ScoreBucket(job)
        receipts = [receipt for bucket in buckets.items() for receipt in step.process(bucket)]
        _stages.Publish(job).process((0, receipts))


def skip_beam(monkeypatch):
    def acquire(model, loaded=None):
        if model.bundle not in _engines:
            _engines[model.bundle] = _buckets.open_engine(_load(model.bundle), model.hardware)
        return _engines[model.bundle]

    monkeypatch.setattr(Runner, "from_flags", InTurn)
    monkeypatch.setattr(Bundle, "load", _load)
    monkeypatch.setattr(_buckets.SharedModel, "acquire", acquire)
    monkeypatch.setattr(_stages.Job, "add_to", lambda job, to, _: setattr(to, "job", job))
