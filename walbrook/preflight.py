"""The checks of `check`, which `run` also makes before it creates anything."""

import os
from collections.abc import Iterator
from pathlib import Path

from infra.jars import spark_home
from infra.java import find_java
from infra.kafka_node import cluster_at
from producer.checks import Finding, Severity
from producer.layouts import registry_client
from schemas.errors import UsageError
from schemas.kafka import list_topics
from schemas.settings import Settings
from spark_apply.s3 import S3


def findings(settings: Settings, *, applies: bool) -> list[Finding]:
    """Of all but the source. Raises an error where a service cannot be reached at all."""
    found = [Finding(Severity.ERROR, message) for message in _on_this_machine(settings, applies)]
    registry_client(settings)
    if settings.kafka:
        list_topics(cluster_at(settings.kafka, settings))
    if applies and settings.is_lake_on_s3:
        S3.of(settings).require_bucket(settings.lake_root)
    return found


def _on_this_machine(settings: Settings, applies: bool) -> Iterator[str]:
    if applies or not settings.kafka:
        try:
            assert spark_home() and find_java()
        except UsageError as error:
            yield str(error)
    yield from _unwritable(settings.state_folder, "--state")
    if applies and settings.lake and not settings.is_lake_on_s3:
        yield from _unwritable(Path(settings.lake), "--lake")


def _unwritable(folder: Path, flag: str) -> Iterator[str]:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        yield f"{nearest} is not a folder: give another {flag}."
    elif not os.access(nearest, os.W_OK | os.X_OK):
        yield f"{nearest} is not writable: give another {flag}."
