"""Under --for-users, telling new users from ids that are spelled differently.

Both have no history. But new users' ids look like the others': `u9071` beside `u17`, and not `U17`.
"""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.scoring.accounting._checks import Measure
from dien_batch.scoring.accounting._counts import Counts

_SAMPLE, _KEPT_FORMS = 1000, 20  # the ids that are looked at, and the forms that are counted
_NUMBERED = r"^([^0-9]{0,12}?)(0?)[0-9]+(\.0)?$"  # a prefix, a leading 0, digits and a ".0"
_CLASSES = "[a-z]", "[A-Z]", "[0-9]", "-", "_", "@", r"\s"


def count_forms(ids: pa.Array) -> Counter[str]:
    """How many of the canonical ids have each of the commonest forms, estimated from a sample.

    The form of `u017` is `u0#`. That of an id without a number is its classes of characters.
    """
    some = ids.take(pa.array(range(0, len(ids), len(ids) // _SAMPLE + 1), pa.int64()))
    kinds = [pc.if_else(pc.match_substring_regex(some, x), x, "") for x in _CLASSES]
    forms = pc.if_else(
        pc.match_substring_regex(some, _NUMBERED),
        pc.replace_substring_regex(some, _NUMBERED, r"\1\2#\3"),
        pc.binary_join_element_wise(*kinds, "").cast(some.type),
    )
    commonest = Counter(forms.to_pylist()).most_common(_KEPT_FORMS)
    return Counter({form.hex(): round(n * len(ids) / len(some)) for form, n in commonest})


def respelled_users(counts: Counts, least_users: int) -> Iterator[Measure]:
    """The users without history whose ids have none of the forms of the histories' ids."""
    known = counts.forms_of_known
    # Nothing can be concluded unless the commonest forms cover nearly all of the histories' ids.
    if counts.users >= least_users and known.total() > 0.9 * counts.users_with_events > 0:
        alike = sum(n for form, n in counts.forms_of_cold.items() if form in known)
        others, examples = max(counts.cold_users - alike, 0), counts.examples.get("cold_users", {})
        yield Measure("respelled_users", others, counts.users, examples=examples)
