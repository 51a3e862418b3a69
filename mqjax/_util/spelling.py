"""Names as people type them."""

import difflib
from collections.abc import Iterable

from mqjax._util.refusal import Refusal


def choice(name: str, value: object, options: Iterable[str], otherwise: str = "") -> str:
    """Return the option that `value` spells, in any letter case, or suggest the nearest."""
    known = {option.lower(): option for option in options}
    spelt = str(value).strip().lower()
    if spelt in known:
        return known[spelt]
    nearest = difflib.get_close_matches(spelt, known, n=1)
    hint = f"Did you mean {known[nearest[0]]!r}? " if nearest else ""
    raise Refusal(
        f"{name}={value!r} is unknown. {hint}Use one of: {', '.join(known.values())}{otherwise}."
    )
