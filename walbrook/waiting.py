"""Whether the lake has reached a position."""

from collections.abc import Mapping

from schemas.errors import WalbrookError
from schemas.lsn import Lsn, parse_lsn
from schemas.status import PipelineState, PipelineStatus, Status, TableState, TableStatus

_NAMED = 5


def all_still_behind(status: Status, goals: Mapping[str, Lsn]) -> str | None:
    """What is worth waiting for, or None. Once only stopped tables and pipelines are behind, this raises an error."""
    stopped = []
    for pipeline in status.pipelines:
        label = f"{pipeline.name}: " if len(status.pipelines) > 1 else ""
        try:
            if pipeline.state is PipelineState.STOPPED or (pipeline.error and pipeline.name not in goals):
                raise WalbrookError(pipeline.error or "The pipeline is stopped: resume its connector.")
            if pipeline.state is PipelineState.PAUSED:
                raise WalbrookError("The pipeline is paused: resume its connector.")
            if pipeline.name in goals and (behind := _still_behind(pipeline, goals[pipeline.name])):
                return label + behind
        except WalbrookError as error:
            stopped.append(f"{label}{error}")
    if stopped:
        raise WalbrookError(" ".join(stopped))
    return None


def _still_behind(pipeline: PipelineStatus, lsn: Lsn) -> str | None:
    behind = [table for table in pipeline.tables if not table.has_reached(lsn)]
    stopped = [table for table in behind if table.state in (TableState.ERRORED, TableState.PAUSED)]
    if moving := [table for table in behind if table not in stopped]:
        return pipeline.error or describe_tables(moving)
    if parse_lsn(pipeline.batch_lsn or "0/0") < lsn:
        return pipeline.error or "The apply job has not reported yet: is it running?"
    if stopped:
        raise WalbrookError(describe_tables(stopped))
    return None


def describe_tables(tables: list[TableStatus]) -> str:
    more = [f"And {len(tables) - _NAMED} more."] if len(tables) > _NAMED else []
    return " ".join([*map(_describe, tables[:_NAMED]), *more])


def _describe(table: TableStatus) -> str:
    if table.state is TableState.PAUSED:
        return (
            f"{table} is paused: run `walbrook tables resume {table.name}`, or resume its connector if that is paused."
        )
    return f"{table} is {table.state}. {table.error or table.waiting or ''}".strip()
