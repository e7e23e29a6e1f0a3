"""Write a terminal for the numbers with an exponent that lie within bounds. llguidance's own ranges have none."""

import math
import sys
from decimal import Decimal
from itertools import groupby
from typing import Any

_ANY = r"/(0|[1-9][0-9]*)(\.[0-9]+)?[eE][+-]?[0-9]+/"
_MANTISSA = r"/[1-9](\.[0-9]{1,16})?/"  # bounded, since it may be out of range until its exponent comes
_LARGEST, _SMALLEST = sys.float_info.max, math.ulp(0)


def with_exponent(bounds: list[dict[str, Any]]) -> str:
    """Each of `bounds` is a keyword with its number. Empty if nothing fits."""
    least, most = -math.inf, math.inf
    for keyword, given in (pair for bound in bounds for pair in bound.items()):
        is_lower = keyword in ("minimum", "exclusiveMinimum")
        edge = float(max(-_LARGEST, min(given, _LARGEST)))
        if keyword.startswith("exclusive") or (edge < given if is_lower else edge > given):
            edge = math.nextafter(edge, math.inf if is_lower else -math.inf)
        least, most = (max(least, edge), most) if is_lower else (least, min(most, edge))
    sides = {"": _magnitudes(least, most), '"-" ': _magnitudes(-most, -least)}
    return " | ".join(f"{sign}({options})" for sign, options in sides.items() if options)


def _magnitudes(least: float, most: float) -> str:
    if least <= 0 and most == math.inf:
        return _ANY
    least, most = max(least, _SMALLEST), min(most, _LARGEST)
    if least > most:
        return ""
    (low, first), (high, last) = _scientific(least), _scientific(most)
    above, below = f" & /{_at_least(low)}/", f" & /{_at_most(high)}/"
    spans = [(above, range(first, first + 1)), ("", range(first + 1, last)), (below, range(last, last + 1))]
    spans = spans if first < last else [(above + below, range(first, last + 1))]
    return " | ".join(f"({_MANTISSA}{limit}) /[eE]({_powers(powers)})/" for limit, powers in spans if powers)


def _scientific(number: float) -> tuple[str, int]:
    """Its digits, and the power of ten of the first."""
    exact = Decimal(repr(number))
    return "".join(map(str, exact.as_tuple().digits)).rstrip("0"), exact.adjusted()


def _at_least(digits: str) -> str:
    if not digits:
        return "[0-9.]*"
    greater = f"|[{int(digits[0]) + 1}-9][0-9.]*" * (digits[0] != "9")
    return rf"({digits[0]}\.?{_at_least(digits[1:])}{greater})"


def _at_most(digits: str) -> str:
    if not digits:
        return "0*"
    less = f"|[0-{int(digits[0]) - 1}][0-9.]*" * (digits[0] != "0")
    return rf"({digits[0]}\.?{_at_most(digits[1:])}{less})?"


def _powers(powers: range) -> str:
    options = []
    for sign, sizes in ((r"\+?", [n for n in powers if n >= 0]), ("-", [-n for n in powers if n <= 0])):
        by_tens = groupby(sizes, lambda size: size // 10)
        spelt = [f"{tens or ''}[{''.join(str(size % 10) for size in group)}]" for tens, group in by_tens]
        options += [f"{sign}0{{0,2}}({'|'.join(spelt)})"] if spelt else []
    return "|".join(options)
