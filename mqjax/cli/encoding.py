"""Output in an encoding that lacks our symbols, such as that of a redirection on Windows."""

import codecs
import io
import unicodedata
from typing import Any, TextIO

_SIGNS = {"∞": "inf", "≤": "<=", "≥": ">=", "≈": "~", "→": "->", "←": "<-", "√": "sqrt"}
_SIGNS |= {"−": "-", "–": "-", "×": "x", "·": "*", "±": "+-", "‖": "||", "…": "...", "µ": "u"}
_SIGNS |= {"λ": "lambda"}  # Unicode names it "lamda"


def spell_out_symbols(*streams: TextIO) -> None:
    """Write "eta" where η cannot be encoded. The encoding stays the one that readers expect."""
    codecs.register_error("mqjax.spell", _spell)
    for stream in streams:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="mqjax.spell")


def _spell(error: Any) -> tuple[str, int]:
    symbol = error.object[error.start]
    name = unicodedata.name(symbol, "")
    if name.startswith("GREEK SMALL LETTER "):
        plain = name.split()[3].lower()
    else:
        plain = symbol.encode("ascii", "backslashreplace").decode()
    return _SIGNS.get(symbol, plain), error.start + 1
