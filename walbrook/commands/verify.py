"""`walbrook verify` and `walbrook versions`."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.text import Text

from schemas.errors import WalbrookError
from schemas.names import split_patterns
from schemas.settings import Settings
from schemas.wording import counted, printable
from walbrook.client import Client
from walbrook.comparison.result import Comparison, Difference
from walbrook.options import AsJson, PipelineName, Url, with_settings
from walbrook.proof import Listener, check_tables, find_versions
from walbrook.reports import TableReport, Verdict
from walbrook.terminal import messages

_SLOW_SECONDS = 5
_Names = Annotated[list[str] | None, typer.Argument(metavar="[TABLE]...", help="Default: every table.")]
_Timeout = Annotated[float | None, typer.Option(min=0, help="Wait for the lake at most this many seconds.")]


@with_settings()
def verify(
    settings: Settings,
    names: _Names = None,
    url: Url = None,
    pipeline: PipelineName = None,
    as_json: AsJson = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Copy the tables that differ again, and check them.")
    ] = False,
    limit: Annotated[int, typer.Option(min=0, max=10_000, help="Name up to this many rows of each table.")] = 20,
    timeout: _Timeout = None,
) -> None:
    """Compare every row of the lake with the source, at one LSN, while writes go on.

    Exits 1 if a table differs, or is stopped and so cannot be compared.
    """
    with _spinner() as listen:
        patterns = split_patterns(",".join(names or ()))
        report = check_tables(Client(settings, url, pipeline), patterns, timeout, limit, listen, repair=repair)
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        for line in (line for table in report.tables for line in _lines(table)):
            print(printable(line))
        if not report.tables:
            print("The pipeline has no tables.")
        elif not repair and any(table.verdict is Verdict.DIFFERENT for table in report.tables):
            print("To mend the tables that differ, run this again with --repair.")
    if not report.ok:
        raise typer.Exit(WalbrookError.exit_status)


@with_settings()
def versions(
    settings: Settings,
    names: _Names = None,
    url: Url = None,
    pipeline: PipelineName = None,
    as_json: AsJson = False,
    timeout: _Timeout = None,
) -> None:
    """Give the versions of the lake tables that agree at one LSN, for joins.

    They hold all that was committed before now. Exits 1 if one of the tables is stopped.
    """
    with _spinner() as listen:
        found = find_versions(Client(settings, url, pipeline), split_patterns(",".join(names or ())), timeout, listen)
    if as_json:
        print(found.model_dump_json(indent=2))
        return
    print(f"These versions equal the source at {found.lsn}:")
    for table in found.tables:
        print(printable(f"{table}: version {table.version} of {table.path}"))


@contextmanager
def _spinner() -> Iterator[Listener]:
    """Without a terminal, a line for each thing that takes long."""
    doing_since, told = dict[str, float](), set[str]()

    def listen(doing: str) -> None:
        spinner.update(text := Text(printable(doing)))
        is_slow = time.monotonic() > doing_since.setdefault(doing, time.monotonic()) + _SLOW_SECONDS
        if is_slow and not messages.is_terminal and doing not in told:
            told.add(doing)
            messages.print(text, soft_wrap=True)

    with messages.status("Waiting for the lake") as spinner:
        yield listen


def _lines(table: TableReport) -> Iterator[str]:
    found, where = table.comparison, f"version {table.version} at {table.lsn}"
    if found is None:
        yield f"{table}: {table.verdict}. {table.reason}"
    elif table.verdict is Verdict.EQUAL:
        yield f"{table}: equal, {counted(found.source_rows, 'row')} ({where})"
    else:
        now = "repaired, and now equal" if table.verdict is Verdict.REPAIRED else "DIFFERENT"
        counts = _counts(found) if found.source_rows or found.lake_rows else None
        yield " ".join(filter(None, (f"{table}: {now} ({where}).", found.problem, counts)))
        yield from (f"  {_describe(difference)}" for difference in found.differences)


def _counts(found: Comparison) -> str:
    counts = f"{found.changed:,} changed, {found.missing:,} missing from the lake, {found.extra:,} only in the lake"
    return f"Of {counted(found.source_rows, 'row')}: {'' if found.is_complete else 'at least '}{counts}."


def _describe(difference: Difference) -> str:
    def shown(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    words = [difference.kind, *(f"{name}={shown(value)}" for name, value in difference.key.items())]
    words += [f"({difference.count} times)"] * (difference.count > 1)
    columns = (
        f"{each.column} is {shown(each.source)} in the source and {shown(each.lake)} in the lake"
        for each in difference.columns
    )
    return ": ".join(filter(None, (" ".join(words), "; ".join(columns))))
