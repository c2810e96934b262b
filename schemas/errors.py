"""Errors that users read: one sentence with the cause and the remedy, and an exit status."""

import difflib
from collections.abc import Iterable


class WalbrookError(Exception):
    """A table is behind, stopped or different."""

    exit_status = 1


class UsageError(WalbrookError):
    """Bad usage or settings: trying again cannot help."""

    exit_status = 2


class NotFoundError(UsageError):
    pass


class ConflictError(UsageError):
    pass


class UnreachableError(WalbrookError):
    """A service does not answer."""

    exit_status = 3


def did_you_mean(typed: str, choices: Iterable[str], otherwise: str, cutoff: float = 0.6) -> str:
    spellings = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(typed.lower(), spellings, n=1, cutoff=cutoff)
    return f"did you mean {spellings[near[0]]}?" if near else otherwise
