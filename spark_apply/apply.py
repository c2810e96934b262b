"""Brings one lake table from the position that it has to a later one, in one commit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.control import Pipeline, Table
from schemas.control_state import ControlState
from schemas.decoding import DamagedRecordError
from schemas.events import Layout
from schemas.kernel import Ints
from spark_apply.data_files import DataFile
from spark_apply.draft import Draft
from spark_apply.errors import BrokenGenerationError
from spark_apply.events import Events, decode
from spark_apply.fold import fold
from spark_apply.lake import LakeTable, Progress
from spark_apply.lake_schema import files_stay_valid
from spark_apply.matching import find
from spark_apply.ordering import Span, chunks
from spark_apply.reading import KafkaReader, gap_in
from spark_apply.staging import stage
from spark_apply.unchanged import rows_to_add


def apply_table(lake: LakeTable, reader: KafkaReader, control: ControlState, table: Table) -> None:
    progress = lake.progress_of(table)
    start = progress.position if progress else table.start
    resumed = (copy.points[1] for copy in table.live_copies.values() if copy.points and copy.was_resumed)
    span = Span(table, start, control.positions[table.oid], max(resumed, default=0))
    if span.count < 0:
        raise gap_in(table.topic)
    draft = Draft(lake.folder, table.shape, span.end.largest_row)
    _add_starting_files(draft, lake, reader, span, progress)
    if span.count:
        apply_span(draft, reader, lake.pipeline, span, control.layouts)
    lake.commit(table, span.end, draft.finish())


def _add_starting_files(
    draft: Draft, lake: LakeTable, reader: KafkaReader, span: Span, progress: Progress | None
) -> None:
    """The rows to which the events apply: the lake's for parts that go on, and the copy's for those that start over."""
    table = span.table
    kept = {oid for oid, part in table.parts.items() if progress and part.since <= span.start.cut}
    if kept:
        assert lake.delta.shape is not None
        _add_parts(draft, lake.delta.files, lake.delta.shape, kept)
    for copy_id in {part.copy for oid, part in table.parts.items() if oid not in kept and part.copy}:
        if copy_id not in table.live_copies:
            raise BrokenGenerationError("its lake table is gone, or older than it was")
        copy, parts = table.live_copies[copy_id], {oid for oid, part in table.parts.items() if part.copy == copy_id}
        _add_parts(draft, stage(lake, reader, copy_id, copy).files, copy.shape, parts)


def _add_parts(draft: Draft, files: Sequence[DataFile], stored: Shape, parts: set[int]) -> None:
    files = [file for file in files if file.part is None or file.part in parts]
    if stored == draft.shape or files_stay_valid(stored, draft.shape):
        draft.files += files
    else:
        draft.add_rewritten(files, stored)


def apply_span(
    draft: Draft, reader: KafkaReader, pipeline: Pipeline, span: Span, layouts: Mapping[str, Layout]
) -> None:
    try:
        for chunk in chunks(reader, pipeline, span):
            if events := decode(chunk, span, layouts):
                _apply_events(draft, events, span)
    except DamagedRecordError:
        raise BrokenGenerationError(f"an event in {span.table.topic} is damaged") from None


def _apply_events(draft: Draft, events: Events, span: Span) -> None:
    _require_traceable(events, span)
    folded = fold(events, draft.shape, span.overlaps_until)
    matches = find(draft, folded.wanted) if folded.wanted else []
    draft.add(_by_part(rows_to_add(draft, events, folded, matches)))
    for match in matches:
        draft.remove(match.file, match.positions)


def _by_part(batches: Iterable[tuple[Ints, Rows]]) -> Iterator[tuple[int, Rows]]:
    for parts, rows in batches:
        oids = np.unique(parts).tolist()
        yield from ((oid, rows.filter(parts == oid) if len(oids) > 1 else rows) for oid in oids)


def _require_traceable(events: Events, span: Span) -> None:
    """A row that changed its key between two snapshots may be in neither, and only they have its large values."""
    early = events.old_events[events.lsns[events.old_events] < span.overlaps_until]
    if any(lacks[early].any() for lacks in events.unchanged.values()):
        raise BrokenGenerationError("a row with a large value changed its key while its copy was interrupted")
