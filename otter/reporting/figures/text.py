"""Formatting of the text in figures."""

import math
import re

import numpy as np

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def escape_label(text: str) -> str:
    """Prevent `text` from being parsed as TeX, or hidden from the legend by a leading underscore."""
    return re.sub("^_", " _", text.replace("$", r"\$"))


def typeset_minus(number: str) -> str:
    return number.replace("-", "\N{MINUS SIGN}")


def format_units(units: str, power: int = 1) -> str:
    """Return `units`, such as 'm**2 s**-2', raised to `power` and with superscript exponents."""

    def format_factor(match: re.Match[str]) -> str:
        exponent = int(match[2] or 1) * power
        return match[1] + (str(exponent).translate(SUPERSCRIPTS) if exponent != 1 else "")

    return escape_label(re.sub(r"([a-zA-Z]+)(?:\*\*|\^)?(-?\d)?", format_factor, units)) or "1"


def format_number(value: float | None, pattern: str) -> str:
    """Format `value` with `pattern`, or in at most six characters if it is 100 or more."""
    if value is None or not math.isfinite(value):
        return "n/a"
    if abs(value) >= 100:
        pattern = "+" * pattern.startswith("+") + (".0f" if abs(value) < 1e4 else ".0e")
    return typeset_minus(format(value, pattern))


def format_rate(rate: float) -> str:
    """Return a learning rate in the paper's notation, such as 2e-4."""
    return np.format_float_scientific(rate, precision=2, trim="-", exp_digits=1).replace(".e", "e")
