"""`walbrook status`."""

from datetime import UTC, datetime

import typer
from rich.filesize import decimal as format_size

from schemas.errors import WalbrookError
from schemas.settings import Settings
from schemas.status import PipelineStatus, ProblemStatus, TableState, TableStatus
from schemas.wording import counted, printable
from walbrook.client import Client
from walbrook.options import AsJson, PipelineName, Url, with_settings
from walbrook.terminal import duration, headline, status_table, table_console


@with_settings()
def status(settings: Settings, url: Url = None, pipeline: PipelineName = None, as_json: AsJson = False) -> None:
    """Show each table's state and position.

    Exits 1 if a table is stopped, or the producer has a fault.
    """
    report = Client(settings, url, pipeline).status()
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        for each in report.pipelines:
            _show(each)
        if not report.pipelines:
            print("The worker has no pipeline.")
    if any(each.error or any(table.error for table in each.tables) for each in report.pipelines):
        raise typer.Exit(WalbrookError.exit_status)


def _show(pipeline: PipelineStatus) -> None:
    print(headline(pipeline))
    positions = {"written": pipeline.written_lsn, "flushed": pipeline.cut_lsn, "applied": pipeline.applied_lsn}
    positions["slot confirmed" if pipeline.slot else "cleared"] = pipeline.confirmed_lsn
    print("Positions:", ", ".join(f"{name} {lsn or 'none'}" for name, lsn in positions.items()))
    if pipeline.problem or pipeline.waiting:
        print(printable(pipeline.waiting or _describe(pipeline.problem)))
    for verb, patterns in (("Added to", pipeline.added_tables), ("Removed from", pipeline.removed_tables)):
        if patterns:
            print(printable(f"{verb} the tables of its settings: {', '.join(patterns)}"))
    for name, advice in pipeline.withheld_tables.items():
        print(printable(f"{name} stays out. {advice}"))
    table_console().print(status_table(pipeline.tables))
    for table in pipeline.tables:
        is_copied_again = table.copies > (table.state in (TableState.STREAMING, TableState.CATCHUP, TableState.PAUSED))
        copied = f"Its newest copy began because {table.copy_reason}." if is_copied_again else None
        touched = " ".join(
            f"A touch was given up. {each.error}"
            if each.error
            else f"A touch has sent {each.sent:,} of {counted(each.rows, 'row')}."
            for each in table.touches
        )
        if note := _describe(table.problem) or table.waiting or _progress(table) or touched or copied:
            print(printable(f"{table}: {note}"))


def _progress(table: TableStatus) -> str:
    if not (copy := table.copying) or table.state is not TableState.SNAPSHOT:
        return ""
    rows = f"{copy.rows:,} of about {copy.expected_rows:,}" if copy.expected_rows else f"{copy.rows:,}"
    left = "" if copy.seconds_left is None else f", {duration(copy.seconds_left)} left"
    return f"Copied {rows} rows ({format_size(copy.bytes)}){left}, since {table.copy_reason}."


def _describe(problem: ProblemStatus | None) -> str:
    if problem is None:
        return ""
    facts = f"{problem.code}, {problem.error_class}, {counted(problem.failures, 'failure')}"
    if problem.next_retry:
        seconds = (problem.next_retry - datetime.now(UTC)).total_seconds()
        facts += f", next try in {seconds:.0f} s" if seconds >= 1 else ", trying now"
    return f"[{facts}] {problem.cause}: {problem.remedy}"
