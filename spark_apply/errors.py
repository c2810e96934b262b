"""The one error that a new copy mends."""


class BrokenGenerationError(Exception):
    """The stream cannot make this table right; a new copy can."""
