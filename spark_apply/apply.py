"""Brings one lake table from the position that it has to a later one, in one commit."""

from collections.abc import Sequence

from pyspark.sql import DataFrame

from schemas.columns import Shape
from schemas.control import Table, Trait
from schemas.control_state import ControlState
from spark_apply.data_files import DataFile, candidates, count_rows, has_key_range
from spark_apply.errors import BrokenGenerationError
from spark_apply.fold import Summary, fold, replaced_rows, summarise
from spark_apply.lake import LakeTable, Progress
from spark_apply.lake_schema import files_stay_valid
from spark_apply.reading import KafkaReader, Span
from spark_apply.rows import row_columns
from spark_apply.staging import stage
from spark_apply.unchanged import rows_to_add

_GAP = "Kafka no longer has all of its events"


def apply_table(lake: LakeTable, reader: KafkaReader, control: ControlState, table: Table) -> None:
    progress = lake.progress_of(table)
    start = progress.position if progress else table.start
    resumed = (copy.points[1] for copy in table.live_copies.values() if copy.points and copy.was_resumed)
    span = Span(table, start, control.positions[table.oid], max(resumed, default=0))
    if span.count < 0:
        raise BrokenGenerationError(_GAP)
    files = _starting_files(lake, reader, span, progress)
    if span.count:
        files = _with_events(lake, reader, control, span, files)
    lake.commit(table, span.end, files)


def _starting_files(lake: LakeTable, reader: KafkaReader, span: Span, progress: Progress | None) -> list[DataFile]:
    """The rows to which the events apply: the lake's for parts that go on, and the copy's for those that start over."""
    table, files = span.table, []
    kept = {oid for oid, part in table.parts.items() if progress and part.since <= span.start.cut}
    if kept:
        assert lake.delta.shape is not None
        files += _reshaped(lake, _of_parts(lake.delta.files, kept), lake.delta.shape, table.shape)
    for copy_id in {part.copy for oid, part in table.parts.items() if oid not in kept and part.copy}:
        if copy_id not in table.live_copies:
            raise BrokenGenerationError("its lake table is gone, or older than it was")
        copy, parts = table.live_copies[copy_id], {oid for oid, part in table.parts.items() if part.copy == copy_id}
        files += _reshaped(lake, _of_parts(stage(lake, reader, copy_id, copy).files, parts), copy.shape, table.shape)
    return files


def _of_parts(files: Sequence[DataFile], parts: set[int]) -> list[DataFile]:
    return [file for file in files if file.part is None or file.part in parts]


def _reshaped(lake: LakeTable, files: list[DataFile], stored: Shape, wanted: Shape) -> list[DataFile]:
    if not files or stored == wanted or files_stay_valid(stored, wanted):
        return files
    return lake.delta.write(lake.delta.read(files, stored, wanted), wanted)


def _with_events(
    lake: LakeTable, reader: KafkaReader, control: ControlState, span: Span, files: list[DataFile]
) -> list[DataFile]:
    assert control.pipeline is not None
    shape, events = span.table.shape, reader.events(span, control.pipeline, control.layouts)
    if not span.has(Trait.MUTATION) and not span.has(Trait.RESET):
        # Inserts alone, all of which count: one pass, and the files' own statistics do the counting.
        added = lake.delta.write(events.where(_is_inside(span)), shape)
        if count_rows(added) != span.count:
            raise BrokenGenerationError(_GAP)
        return files + added

    breaker = reader.memory.breaker(span.end.largest_row)
    with reader.memory.kept(fold(events, span), span.end.largest_row) as folded:
        summary = summarise(folded, shape, key_range=has_key_range(shape))
        _require_complete(summary, span)
        touched = candidates(files, shape, summary)
        stored = lake.delta.read(touched, shape, shape) if touched else None
        rows = folded.where("adds")
        if summary.unchanged and shape.key:
            _require_traceable(folded, span)
            older = stored and replaced_rows(stored, folded, shape, summary, *row_columns(shape))
            rows = rows_to_add(folded, older, shape, summary, breaker)
        added = lake.delta.write(breaker(rows), shape) if summary.adds else []
        if stored:
            remaining = lake.delta.without(touched, replaced_rows(stored, folded, shape, summary, "file", "position"))
            files = [*set(files).difference(touched), *remaining]
        return files + added


def _is_inside(span: Span) -> str:
    """A bare number would go into the generated code, which Spark would then compile anew for each batch."""
    return f"struct(lsn) >= struct({span.start.lsn}L) and struct(lsn) < struct({span.end.lsn}L)"


def _require_traceable(folded: DataFrame, span: Span) -> None:
    """A row that changed its key between two snapshots may be in neither, and only they have its large values."""
    moves = f"live and op = 'update' and has_old and size(unchanged) > 0 and lsn < {span.overlaps_until}L"
    if span.overlaps_until > span.start.lsn and not folded.where(moves).isEmpty():
        raise BrokenGenerationError("a row with a large value changed its key while its copy was interrupted")


def _require_complete(summary: Summary, span: Span) -> None:
    lowest, highest = summary.lowest_lsn or 0, summary.highest_lsn or 0
    if summary.events != span.count or not span.start.lsn <= lowest <= highest < span.end.lsn:
        raise BrokenGenerationError(_GAP)
