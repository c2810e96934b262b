"""What the terminal shows. Names and errors come from the database, so they are never read as markup or escapes."""

import logging
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from infra.jars import JarSet, resolve
from schemas.settings import Settings
from schemas.status import PipelineStatus, TableState, TableStatus

log = logging.getLogger(__name__)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False)

_COLOURS = {TableState.STREAMING: "green", TableState.ERRORED: "red", TableState.PAUSED: "blue"}


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        clock = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        # Looked up each time: while progress bars show, Rich puts its own stream here.
        print(clock, printable(record.getMessage()), file=sys.stderr)
        if record.exc_info:
            traceback.print_exception(*record.exc_info)


def fetch_jars(jars: JarSet, settings: Settings) -> Path:
    if jars.folder.exists():
        return jars.folder
    log.info("Downloading the jars of %s into %s, once", jars.name, jars.folder)
    fetched: list[str] = []
    with messages.status("Resolving") as spinner:

        def report(name: str) -> None:
            fetched.append(name)
            spinner.update(Text(f"Jar {len(fetched)}: {name}"))

        return resolve(jars, settings, report)


def status_table(tables: Iterable[TableStatus]) -> Table:
    numbers = (Column(title, justify="right") for title in ("Rows", "Queued", "Rescued", "Copies"))
    grid = Table(Column("Table", overflow="fold"), "State", *numbers, "Applied LSN", box=None, pad_edge=False)
    for table in tables:
        rows = "" if table.rows is None else f"{table.rows:,}"
        if table.state is TableState.SNAPSHOT and (copy := table.copying):
            rows = f"{copy.rows:,} of ~{copy.expected_rows:,}" if copy.expected_rows else f"{copy.rows:,} so far"
        grid.add_row(
            Text(printable(str(table))),
            Text(table.state, _COLOURS.get(table.state, "yellow")),
            rows,
            *(f"{count:,}" for count in (table.queued_events, table.rescued_values, table.copies)),
            table.applied_lsn or "",
        )
    return grid


def headline(pipeline: PipelineStatus) -> str:
    return f"Pipeline {pipeline.name}: lag {pipeline.lag_seconds:.1f} s, slot confirmed at {pipeline.confirmed_lsn}"
