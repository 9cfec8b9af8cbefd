"""What users can ask of `vectors`."""

from typing import Any

from dien_batch._config import Settings
from dien_batch.options._flags import flag, same_flag
from dien_batch.options._scoring import Devices, JobOptions, Limits, Options, ReadOptions, Request


class VectorFlags(Settings):
    """Whose vectors, and as of when."""

    histories: Any = flag(
        None, "Write users' vectors from these histories, instead of items'.", "P"
    )
    users: Any = flag(None, "Read the users' features from this table.", "P")
    for_users: Any = flag(
        None, "Write vectors for exactly the users in this table, even new ones.", "P"
    )
    as_of: str | None = same_flag(Options, "as_of")
    active_since: str | None = same_flag(Options, "active_since")
    without_popularity: bool = flag(False, "Leave the items' popularity out of the users' vectors.")
    overwrite: bool = same_flag(Request, "overwrite")


class VectorOptions(Options):
    """With these, the job gives each user a vector in place of a list."""

    vectors: bool = True


VECTOR_FLAGS = VectorFlags, ReadOptions, Limits, Devices, JobOptions
