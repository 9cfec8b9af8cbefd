"""Which actions of the log a click model counts apart."""

import numpy as np

from dien_batch.runs import Run
from dien_batch.tables import MIN_ACTION_RATE, Action, Field, Indices, parts, sample_places, tally

_MOST_VALUES, _MOST_ACTIONS = 16, 8
_LATEST_FROM = 0.9


def choose_actions(
    fields: list[Field], codes: Indices, times: np.ndarray | None, earlier: Run | None
) -> tuple[Action, ...]:
    """The commonest values of the event features that have few. A binary one needs one column.

    Args:
        codes: [events, fields]
        times: [events]. The usual rates are those of the latest.
    """
    some, actions = sample_places(len(codes)), []
    if times is not None:
        some = some[times[some] >= np.quantile(times[some], _LATEST_FROM)]
    if earlier:  # its own stay first, since its weights are for them
        for each in earlier.encoders.spec.actions:
            moved = earlier.encoders.event[each.field].translation_to(fields[each.field])
            actions.append(each.model_copy(update={"index": int(moved[each.index])}))
    counted = {(each.field, each.index) for each in actions}
    for number, field in sorted(enumerate(fields), key=lambda each: each[1].size):
        if field.spec.kind == "category" and 2 <= field.size - 1 <= _MOST_VALUES:
            rates = np.bincount(codes[some, number], minlength=field.size) / len(some)
            counts = tally(parts(codes[:, number]), field.size)[1:]
            for index in [2] if len(counts) == 2 else np.argsort(-counts, kind="stable") + 1:
                rate = max(rates[index], MIN_ACTION_RATE)
                if (number, index) not in counted:
                    actions.append(Action(field=number, index=index, usual_rate=rate))
    return tuple(actions[:_MOST_ACTIONS])
