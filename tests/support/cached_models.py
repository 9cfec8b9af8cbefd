"""For tests that run a tiny job hundreds of times, most of which would be loading its model."""

from functools import cache

from dien_batch.pipeline import _buckets
from dien_batch.scoring import Bundle

_load, _engines = cache(Bundle.load), {}


def cache_models(monkeypatch):
    def acquire(model, loaded=None):
        if model.bundle not in _engines:
            _engines[model.bundle] = _buckets.open_engine(_load(model.bundle), model.hardware)
        return _engines[model.bundle]

    monkeypatch.setattr(Bundle, "load", _load)
    monkeypatch.setattr(_buckets.SharedModel, "acquire", acquire)
