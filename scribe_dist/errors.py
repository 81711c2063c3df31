"""The error for whatever a user can mend, and the checks that several entry points share."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable


class InputError(ValueError):
    """The data or an option is wrong; the message names the place and the mend."""


def without_credentials(text: str) -> str:
    """Less the login and the query of any URL in it."""
    return re.sub(r"(?<=/)[^/\s]*:[^/\s]*@|\?[^/\s]*=\S*", "", text)


def check_choice(what: str, given: object, valid: Iterable[str]) -> None:
    """Refuse an unknown name, and point to the nearest valid one."""
    choices = list(valid)
    if isinstance(given, str) and given in choices:
        return
    hint = nearest_hint(str(given), choices)
    raise InputError(f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(choices)}.")


def nearest_hint(given: str, valid: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(given.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def check_flag(name: str, given: object) -> None:
    if isinstance(given, str) or given not in (True, False):
        raise InputError(f"{name} must be True or False, not {given!r}.")


def check_integer(name: str, given: object, least: int) -> None:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {given!r}.")


def check_number(name: str, given: object, least: float, most: float = math.inf) -> None:
    if not (isinstance(given, numbers.Real) and least <= float(given) <= most):
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {given!r}.")
