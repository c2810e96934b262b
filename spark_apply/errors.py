"""The errors that the apply job mends by itself."""


class BrokenGenerationError(Exception):
    """The stream cannot make this table right; a new copy can."""


class OutsideCommitError(Exception):
    """Someone else has committed too, so the table must be opened again."""
