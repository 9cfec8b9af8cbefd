"""Dataflow needs one version of Beam on the launcher and in the workers' image."""

import re

import apache_beam as beam

from dien_batch._errors import DienError

DEFAULT_BEAM = "2.78.0"
"""That of beam_jobs/Dockerfile, unless BEAM_VERSION is given."""
_IN_NAME = re.compile(r"beam(?:[-_]?|_python[0-9.]+_sdk:)([0-9]+\.[0-9]+\.[0-9]+)")


def require_same_beam(image: str) -> None:
    """An image is too large to pull for this, so its name says which Beam it has."""
    named = _IN_NAME.search(image)
    if (named[1] if named else DEFAULT_BEAM) == beam.__version__:
        return
    has = f"has Beam {named[1]}" if named else f"is taken to have the default Beam {DEFAULT_BEAM}"
    raise DienError(
        f"This command has Beam {beam.__version__}, and the image {image} {has}. Dataflow needs "
        f"them equal. Build it with --build-arg BEAM_VERSION={beam.__version__} and put "
        f"beam-{beam.__version__} in its tag, or install the image's Beam here."
    )
