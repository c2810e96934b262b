"""`verify` and `versions` for Python programs. Both talk to a running pipeline."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from schemas.errors import UnreachableError, WalbrookError
from schemas.names import display_name, split_patterns
from schemas.settings import ENV_PREFIX, load_settings
from walbrook.client import Client
from walbrook.reports import Report, TableReport, Update, Verdict, Versions

Listener = Callable[[str], None]


def consistent_versions(
    tables: str | Sequence[str] = (),
    *,
    url: str | None = None,
    pipeline: str | None = None,
    timeout: float | None = None,
) -> Versions:
    """Versions of the lake tables that equal their sources at one LSN, which lies past all that is committed now."""
    return find_versions(_client(url, pipeline), _patterns(tables), timeout, lambda _: None)


def verify(
    tables: str | Sequence[str] = (),
    *,
    url: str | None = None,
    pipeline: str | None = None,
    timeout: float | None = None,
    repair: bool = False,
    limit: int = 20,
) -> Report:
    """Compares the lake tables with their sources, and names up to `limit` differences in each."""
    return check_tables(_client(url, pipeline), _patterns(tables), timeout, limit, lambda _: None, repair=repair)


def find_versions(client: Client, patterns: Sequence[str], timeout: float | None, listen: Listener) -> Versions:
    updates = _updates(client, "/versions", {"tables": patterns, "timeout": timeout}, listen)
    (versions,) = (update.versions for update in updates if update.versions)
    return versions


def check_tables(
    client: Client, patterns: Sequence[str], timeout: float | None, limit: int, listen: Listener, *, repair: bool
) -> Report:
    def check(chosen: Sequence[str]) -> dict[str, TableReport]:
        updates = _updates(client, "/verify", {"tables": chosen, "timeout": timeout, "limit": limit}, listen)
        return {str(update.table): update.table for update in updates if update.table}

    tables = check(patterns)
    if repair and (
        different := [
            display_name(each.schema_name, each.table) for each in tables.values() if each.verdict is Verdict.DIFFERENT
        ]
    ):
        client.request("POST", "/tables/resync", {"tables": different})
        for name, again in check(different).items():
            if again.verdict is Verdict.EQUAL and name in tables and tables[name].verdict is Verdict.DIFFERENT:
                again = again.model_copy(update={"verdict": Verdict.REPAIRED, "comparison": tables[name].comparison})
            tables[name] = again
    return Report(tables=[tables[name] for name in sorted(tables)])


def _updates(client: Client, path: str, body: Any, listen: Listener) -> Iterator[Update]:
    for update in map(Update.model_validate_json, client.stream(path, body)):
        if update.error:
            raise (UnreachableError if update.is_outage else WalbrookError)(update.error)
        if update.is_last:
            return
        if update.doing:
            listen(update.doing)
        yield update
    raise UnreachableError("The pipeline stopped before it was done: start it, and try again.")


def _client(url: str | None, pipeline: str | None) -> Client:
    return Client(
        load_settings({}),
        url or os.environ.get(f"{ENV_PREFIX}URL"),
        pipeline or os.environ.get(f"{ENV_PREFIX}PIPELINE"),
    )


def _patterns(tables: str | Sequence[str]) -> list[str]:
    return split_patterns(tables if isinstance(tables, str) else ",".join(tables))
