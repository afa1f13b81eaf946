"""The error for what a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Says what was wrong, where, and what to do next. Commands print it as one line."""


class DivergedError(UserError):
    """Training can make no more updates."""


def unknown(what: str, name: str, choices: Iterable[str], most: int = 20) -> UserError:
    choices = list(choices)
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    listed = ", ".join(choices[:most]) + (", and more" if len(choices) > most else "")
    advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {listed}."
    return UserError(f"unknown {what} {name!r}. {advice}")
