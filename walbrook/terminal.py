"""What the terminal shows. Names and errors come from the database, so they are never read as markup or escapes."""

import logging
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal as format_size
from rich.table import Column, Table
from rich.text import Text

from infra.jars import JarSet, resolve
from schemas.settings import Settings
from schemas.status import PipelineStatus, TableState, TableStatus
from schemas.wording import counted, printable

log = logging.getLogger(__name__)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False)

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))
_COLOURS = {TableState.STREAMING: "green", TableState.ERRORED: "red", TableState.PAUSED: "blue"}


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


def table_console() -> Console:
    """Into a pipe, no name is folded."""
    return Console(width=None if Console().is_terminal else 1000)


def status_table(tables: Iterable[TableStatus]) -> Table:
    titles = ("Rows", "Events/s", "Lag", "Queued", "Retention", "Rescued", "Copies")
    numbers = (Column(title, justify="right") for title in titles)
    grid = Table(Column("Table", overflow="fold"), "State", *numbers, box=None, pad_edge=False, collapse_padding=True)
    for table in tables:
        grid.add_row(
            Text(printable(str(table))),
            Text(table.state, _COLOURS.get(table.state, "yellow")),
            "" if table.rows is None else f"{table.rows:,}",
            f"{table.events_per_second:,.0f}",
            duration(table.lag_seconds),
            f"{table.queued_events:,} ({format_size(table.queued_bytes)})" if table.queued_events else "0",
            "" if table.retention_seconds_left is None else duration(table.retention_seconds_left),
            *(f"{count:,}" for count in (table.rescued_values, table.copies)),
        )
    return grid


def duration(seconds: float) -> str:
    unit, length = next(((unit, length) for unit, length in _UNITS if seconds >= 2 * length), ("s", 1))
    return f"{seconds / length:.{int(seconds < 10)}f} {unit}"


def headline(pipeline: PipelineStatus) -> str:
    held = "" if pipeline.held_wal_bytes is None else f", {format_size(pipeline.held_wal_bytes)} of WAL held"
    if pipeline.queue_depth is not None:
        age = duration(pipeline.queue_age_seconds or 0)
        held = f", {counted(pipeline.queue_depth, 'key')} in the queue, the oldest for {age}"
    return f"Pipeline {pipeline.name} is {pipeline.state}: lag {duration(pipeline.lag_seconds)}{held}"
