"""Tells the user of a running pipeline what its tables are doing."""

import logging
from collections.abc import Collection

from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from schemas.logs import pipeline_name
from schemas.status import PipelineStatus, TableState, TableStatus
from schemas.wording import printable
from walbrook.terminal import messages

log = logging.getLogger(__name__)

_MOST_BARS = 12
_COPYING = {TableState.SNAPSHOT: "reading the source", TableState.CATCHUP: "writing the lake"}


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed:,.0f} rows/s" if task.speed and not task.finished else "")


class Watcher:
    """A bar for each copy on a terminal, and a line for each table that settles."""

    def __init__(self) -> None:
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.completed:,} rows"),
            _RateColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[phase]}"),
            console=messages,
            transient=True,
            disable=not messages.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._states: dict[tuple[str, str], TableState] = {}

    def show(self, pipelines: Collection[PipelineStatus]) -> None:
        tables = {
            (pipeline.name, f"{table.path}/{table.shard}"): table for pipeline in pipelines for table in pipeline.tables
        }
        self._show_copies([table for table in tables.values() if table.state in _COPYING])
        for key, table in tables.items():
            if self._states.get(key) != table.state:
                with pipeline_name.set(key[0]):
                    self._announce(table)
        self._states = {key: table.state for key, table in tables.items()}

    def close(self) -> None:
        self._show_copies([])

    def _announce(self, table: TableStatus) -> None:
        match table.state:
            case TableState.STREAMING:
                log.info("%s is streaming into %s", table, table.path)
            case TableState.ERRORED:
                log.warning("%s is ERRORED. %s", table, table.error)
            case TableState.PAUSED:
                log.info("%s is paused", table)

    def _show_copies(self, tables: list[TableStatus]) -> None:
        under_way = [(table, table.copying) for table in tables if table.copying and table.copying.rows]
        copies = {printable(str(table)): (table.state, copy) for table, copy in under_way[:_MOST_BARS]}
        had_bars = bool(self._tasks)
        for name in self._tasks.keys() - copies.keys():
            self._bars.remove_task(self._tasks.pop(name))
        for name, (state, copy) in copies.items():
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task(name, total=None, completed=copy.rows, phase="")
            # The total is an estimate, which the copy may pass.
            estimate = max(copy.expected_rows, copy.rows + 1) if copy.expected_rows else None
            total = estimate if state is TableState.SNAPSHOT else copy.rows
            self._bars.update(self._tasks[name], completed=copy.rows, total=total, phase=_COPYING[state])
        if had_bars != bool(copies):
            (self._bars.start if copies else self._bars.stop)()
