"""The Beam job: read, shuffle by user, score, publish."""

from dien_batch._terminal import without_warnings

# On import, Beam warns about cloud libraries that this job may never need.
with without_warnings():
    from dien_batch.pipeline._related import related
    from dien_batch.pipeline._score import score
    from dien_batch.pipeline._transform import ScoreCandidates
    from dien_batch.pipeline._vectors import vectors
