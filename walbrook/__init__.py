"""The front door: command line, HTTP API, Python functions and demo."""

from schemas.errors import WalbrookError
from walbrook.proof import consistent_versions, verify

__all__ = ["WalbrookError", "consistent_versions", "verify"]
