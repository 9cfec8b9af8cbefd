"""Making training quick, for tests that do not judge its report or the quality of its ranker."""

from dataclasses import replace

from dien_batch.training import _train
from dien_batch.training.next_item import _queries, _ranking


def tune(patch, module, **changes):
    """Change some of the `SETTINGS` of a module of the training package."""
    patch.setattr(module, "SETTINGS", replace(module.SETTINGS, **changes))


def skip_report(patch):
    patch.setattr(_train, "render_report", lambda *_: "")


def limit_queries(patch, count):
    tune(patch, _queries, judged=count, between=count, earlier=(count, count), next_events=count)


def limit_ranker(patch, steps, linear_steps=150):
    tune(patch, _ranking, steps=steps, linear_steps=linear_steps)
