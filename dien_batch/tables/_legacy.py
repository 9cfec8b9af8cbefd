"""What only models from earlier releases need."""

from dataclasses import dataclass

import numpy as np

from dien_batch._errors import DienError
from dien_batch.tables.columns._time_forms import digits_as_dates


@dataclass(frozen=True)
class Legacy:
    """Settings that only models stored in formats 1 to 3 have. Training never sets them."""

    usual_wait: float | None = None
    """How long users had typically been away when a list was made."""
    has_comeback: bool = False
    """Whether the ranker has a separate term for users who return after a pause."""


def require_parsed_dates(typical_number: float) -> None:
    """Refuses a model that was trained before numbers such as 20240131 were read as dates."""
    if digits_as_dates(np.array([typical_number // 1])) is not None:
        raise DienError(
            f"The model took dates such as {typical_number:.0f} for plain numbers when it "
            "was trained, so the gaps that it learned are wrong. Train it again."
        )
