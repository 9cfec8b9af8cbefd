"""What a batch job would have known of each sample, and which actions of the log are counted."""

import numpy as np
import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.runs import Run
from dien_batch.tables import Action, Field, Indices, Times, Timing, parts, sample_places, tally

_DAY = 86_400
_MOST_VALUES, _MOST_ACTIONS = 16, 8
_RAREST_USUAL_RATE = 0.02
_LATEST_FROM = 0.9


def scoring_period(config: Config, times: Times | None, timing: Timing | None) -> float:
    """`scored_every` in seconds, for samples with these times."""
    has_clock = times and (not times.are_numbers or (timing and timing.seconds_per_unit))
    if config.training.period is None:
        return _DAY if has_clock and timing and config.model.signals else 0
    if config.training.period and not has_clock:
        raise DienError(
            "--scored-every needs times that are readings of a clock. State their unit with "
            "--time-unit, or give --scored-every 0."
        )
    return config.training.period


def period_starts(times: Times, period: float, timing: Timing | None) -> Times:
    """Periods count from 1970, so a day starts at midnight: in UTC, if the times have a zone."""
    if times.are_numbers:
        assert timing
        assert timing.seconds_per_unit
        values, length = times.values.to_numpy(), round(period / timing.seconds_per_unit)
        return Times(times.name, pa.chunked_array([values // length * length]))
    seconds = (times.floats() // period * period).astype(np.int64)
    return Times(times.name, pa.chunked_array([seconds], pa.timestamp("s", times.values.type.tz)))


def choose_actions(
    fields: list[Field], codes: Indices, times: np.ndarray | None, earlier: Run | None
) -> tuple[Action, ...]:
    """The commonest values of the event features that have few. Of just two, one tells all.

    Args:
        codes: [events, fields]
        times: [events]. The usual rates are those of the latest.
    """
    some, actions = sample_places(len(codes)), []
    if times is not None:
        some = some[times[some] >= np.quantile(times[some], _LATEST_FROM)]
    if earlier:  # its own stay first, since its weights are for them
        for each in earlier.encoders.actions:
            moved = earlier.encoders.event[each.field].translation_to(fields[each.field])
            actions.append(each.model_copy(update={"index": int(moved[each.index])}))
    counted = {(each.field, each.index) for each in actions}
    for number, field in sorted(enumerate(fields), key=lambda each: each[1].size):
        if field.spec.kind == "category" and 2 <= field.size - 1 <= _MOST_VALUES:
            rates = np.bincount(codes[some, number], minlength=field.size) / len(some)
            counts = tally(parts(codes[:, number]), field.size)[1:]
            for index in [2] if len(counts) == 2 else np.argsort(-counts, kind="stable") + 1:
                rate = max(rates[index], _RAREST_USUAL_RATE)
                if (number, index) not in counted:
                    actions.append(Action(field=number, index=index, usual_rate=rate))
    return tuple(actions[:_MOST_ACTIONS])
