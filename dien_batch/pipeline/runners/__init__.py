"""Where the job runs: one `Runner` for each kind of Beam runner."""

from dien_batch.pipeline.runners._base import Runner
from dien_batch.pipeline.runners._choice import choose_runner
