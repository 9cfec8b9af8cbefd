"""The Beam job: read, shuffle by user, score, publish. Start at `build_pipeline` in `_job.py`."""

from dien_batch._terminal import without_warnings

# On import, Beam warns about cloud libraries that this job may never need.
with without_warnings():
    from dien_batch.pipeline._commands import related, score, vectors
    from dien_batch.pipeline._transform import ScoreCandidates
