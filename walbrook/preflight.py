"""The checks of `check`, which `run` also makes before it creates anything."""

import os
from collections.abc import Iterator
from pathlib import Path

from infra.java import find_java
from producer.checks import Finding, Severity, check_source
from schemas.errors import UsageError
from schemas.kafka import list_topics
from schemas.settings import Settings


def findings(settings: Settings, *, applies: bool) -> list[Finding]:
    """Raises an error where a service cannot be reached at all."""
    found = [Finding(Severity.ERROR, message) for message in _on_this_machine(settings, applies)]
    found += check_source(settings)
    if settings.kafka:
        list_topics(settings.kafka)
    return found


def _on_this_machine(settings: Settings, applies: bool) -> Iterator[str]:
    if applies or not settings.kafka:
        try:
            find_java()
        except UsageError as error:
            yield str(error)
    yield from _unwritable(settings.state_folder, "--state")
    if applies and settings.lake:
        yield from _unwritable(Path(settings.lake), "--lake")


def _unwritable(folder: Path, flag: str) -> Iterator[str]:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        yield f"{nearest} is not a folder: give another {flag}."
    elif not os.access(nearest, os.W_OK | os.X_OK):
        yield f"{nearest} is not writable: give another {flag}."
