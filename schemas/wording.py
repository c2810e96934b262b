"""The parts of messages that many share."""

import difflib
from collections.abc import Iterable


def printable(text: str) -> str:
    """Names and errors come from the database, so none of their characters may act on a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def did_you_mean(typed: str, choices: Iterable[str], otherwise: str, cutoff: float = 0.6) -> str:
    spellings = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(typed.lower(), spellings, n=1, cutoff=cutoff)
    return f"did you mean {spellings[near[0]]}?" if near else otherwise
