"""Errors that users read: one sentence with the cause and the remedy, and an exit status."""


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
