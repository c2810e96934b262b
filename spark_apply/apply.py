"""Brings one shard of a lake table from the position that it has to a later one. Nothing is committed here."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from schemas.control import Copy, Pipeline, Table
from schemas.control_state import ControlState
from schemas.decoding import DamagedRecordError
from schemas.events import Layout
from schemas.lsn import Lsn
from schemas.policy import Mode
from schemas.problems import Code, Problem
from spark_apply.added_columns import RESET, TRUNCATE, by_name, mode_of
from spark_apply.contents import Contents, Progress
from spark_apply.draft import Draft
from spark_apply.errors import BrokenGenerationError
from spark_apply.events import Events, counts, decode
from spark_apply.lake import LakeTable
from spark_apply.lake_schema import Form
from spark_apply.modes import EVERY_EVENT, apply_events, empty_part
from spark_apply.ordering import FACTS, Span, chunks
from spark_apply.reading import KafkaReader, gap_in
from spark_apply.reconciling import RESET_ORDINAL, moment_of, reconcile
from spark_apply.staging import stage

log = logging.getLogger(__name__)

type _Interlude = tuple[Lsn, Callable[[], None]]  # what happens before the events from that position on


def apply_table(
    lake: LakeTable, contents: Contents, reader: KafkaReader, control: ControlState, table: Table
) -> Contents:
    shard, progress, end = table.policy.shard, lake.progress_of(table), control.positions[table.id]
    held_in = lake.shard_with_rows(contents, table) if table.policy.keeps_rows else shard
    stored = _stored_form(lake, contents, table, held_in)
    schema = lake.schema_for(contents, table, stored)
    files, earlier = contents.files.get(held_in, ()), contents.progress.get(held_in)
    resumed = (copy.points[1] for copy in table.live_copies.values() if copy.points and copy.was_resumed)
    span = Span(table, progress.position if progress else table.start, end, max(resumed, default=0))

    lost = _lost_parts(table, stored, earlier)

    def follow(span: Span) -> Draft:
        draft = Draft(lake.folder, schema.form(shard), max(end.largest_row, contents.largest_row(held_in)))
        going_on = {oid for oid, part in table.parts.items() if progress and part.since <= span.start.cut}
        if stored and table.policy.keeps_rows:
            draft.take_over(files if progress else filter(lambda file: file.exists_in(lake.folder), files), stored)
        elif stored and going_on:
            draft.take_over((file for file in files if file.part is None or file.part in going_on), stored)
        copies = _take_copies(draft, lake, reader, table, table.parts.keys() - going_on)
        if table.policy.keeps_rows:
            overlap = EVERY_EVENT if table.policy.ignore_truncate else max((at for at, _ in copies), default=0)
            span = replace(span, overlaps_until=overlap)
        moment = RESET, end.lsn - 1, RESET_ORDINAL, 0, time.time_ns() // 1000
        if lost and copies and not (progress or span.unbroken):  # they end where the new copy takes their place
            moment = min(moment_of(copy, RESET) for copy in table.live_copies.values())
        endings: list[_Interlude] = [(moment[1] + 1, partial(empty_part, draft, part, moment)) for part in lost]
        interludes = sorted([*endings, *copies], key=lambda each: each[0])
        apply_span(draft, reader, lake.pipeline, span, control.layouts, interludes)
        return draft

    draft = None
    if stored and earlier and table.policy.keeps_rows and lake.is_fed_by(earlier, table):
        unbroken = replace(span, start=earlier.position, unbroken=frozenset(earlier.parts))
        if progress:
            span = unbroken
        elif earlier.position.cut >= table.unbroken_since:
            try:
                draft = follow(unbroken)
            except BrokenGenerationError as error:
                log.warning("%s lacks some changes from before its new copy, since %s", lake.folder.path, error)
    written = (draft or follow(span)).finish()
    for former in {shard} | (contents.files.keys() - schema.shapes.keys()):
        contents = contents.without(former)
    return contents.under(schema, lake.folder).with_shard(shard, written, lake.progress_at(table, end, written))


def _stored_form(lake: LakeTable, contents: Contents, table: Table, shard: str) -> Form | None:
    """That of the rows which the lake has of the table. None if none of them can stay."""
    policy, earlier = table.policy, contents.progress.get(shard)
    if earlier is None:
        return None
    form = contents.schema.form(shard)
    if (mode := mode_of(form.shape)) is not policy.mode:
        if mode is not Mode.MIRROR and not policy.is_mode_chosen:
            cause = f"{lake.folder.path} was written in the mode {mode}, and a mirror would erase what that kept"
            remedy = f'set mode = "{mode}" for {table} again, or mode = "mirror" to erase it.'
            raise Problem(Code.SETTING_UNFIT, cause, remedy).error()
        return None
    if not policy.keeps_rows:
        return form if lake.is_fed_by(earlier, table) and earlier.generation == table.generation else None
    if not lake.is_fed_by(earlier, table):
        form = replace(form, shape=by_name(form.shape, table.shape, policy))
    stored = {column.id: column for column in form.shape.columns}
    has_keys = all(column.id in stored and column.takes(stored[column.id]) for column in table.shape.key_columns)
    if policy.ignore_truncate and policy.mode is not Mode.CHANGELOG and not has_keys:
        cause = f"The key of {table} changed, and the rows that ignore_truncate kept have no value for the new one"
        raise Problem(Code.SETTING_UNFIT, cause, "give it another `target`, or unset ignore_truncate.").error()
    return form


def staging_form(lake: LakeTable, table: Table, copy: Copy) -> Form:
    return lake.schema_for(lake.contents, replace(table, shape=copy.shape), None).form(table.policy.shard)


def _take_copies(draft: Draft, lake: LakeTable, reader: KafkaReader, table: Table, parts: set[int]) -> list[_Interlude]:
    """A copy's rows take the place of its parts'. Where rows are kept, that must wait for the events before it."""
    interludes: list[_Interlude] = []
    for copy_id in {part.copy for oid, part in table.parts.items() if oid in parts and part.copy}:
        if copy_id not in table.live_copies:
            raise BrokenGenerationError("its lake table is gone, or older than it was")
        copy = table.live_copies[copy_id]
        form = staging_form(lake, table, copy)
        manifest = stage(lake, reader, copy_id, copy, form)
        assert copy.points
        for oid in (oid for oid, part in table.parts.items() if part.copy == copy_id):
            files = [file for file in manifest.files if file.part in (None, oid)]
            if table.policy.keeps_rows:
                only_adds = table.policy.ignore_truncate
                interludes.append(
                    (copy.points[0], partial(reconcile, draft, oid, copy, files, manifest.form, only_adds=only_adds))
                )
            else:
                draft.take_over(files, manifest.form)
    return interludes


def _lost_parts(table: Table, stored: Form | None, earlier: Progress | None) -> set[int | None]:
    """No event tells of a leaf that was detached or dropped."""
    if not (stored and earlier and table.shape.partitioned) or table.policy.ignore_truncate:
        return set()
    had: set[int | None] = set(earlier.parts) if stored.shape.partitioned else {None}
    return had - table.parts.keys() if table.policy.keeps_rows else set()


def apply_span(
    draft: Draft,
    reader: KafkaReader,
    pipeline: Pipeline,
    span: Span,
    layouts: Mapping[str, Layout],
    interludes: Iterable[_Interlude] = (),
) -> None:
    if span.count < 0:
        raise gap_in(span.table.topic)
    waiting, truncated = list(interludes), set[tuple[int, ...]]()
    try:
        for chunk in chunks(reader, pipeline, span) if span.count else ():
            lsns, start = chunk["lsn"].to_numpy(), 0
            truncates = _truncates_in(chunk, span)
            for stop in sorted({*lsns.searchsorted([at for at, _ in waiting]).tolist(), *truncates, len(chunk)}):
                if start < stop and (events := decode(chunk[start:stop], span, layouts, draft.shape.all_columns)):
                    _require_traceable(events, span)
                    apply_events(draft, events, span.overlaps_until)
                while waiting and stop < len(chunk) and waiting[0][0] <= lsns[stop]:
                    waiting.pop(0)[1]()
                if stop in truncates and truncates[stop] not in truncated:  # each Kafka partition has it
                    truncated.add(truncates[stop])
                    part, operation, lsn, ordinal, xid, at = truncates[stop]
                    empty_part(draft, part, (operation, lsn, ordinal, xid, at))
                start = stop
    except DamagedRecordError:
        raise BrokenGenerationError(f"an event in {span.table.topic} is damaged") from None
    for _, interlude in waiting:
        interlude()


def _truncates_in(chunk: pa.Table, span: Span) -> dict[int, tuple[int, ...]]:
    """The facts of those that must be applied, by place. A mirror learns of them from its parts' floors."""
    if not span.table.policy.keeps_rows or span.table.policy.ignore_truncate:
        return {}
    places = np.flatnonzero(counts(chunk, span) & (chunk["op"].to_numpy() == TRUNCATE))
    facts = chunk.select(FACTS[1:]).take(places).to_pylist()
    return {place: tuple(each.values()) for place, each in zip(places.tolist(), facts, strict=True)}


def _require_traceable(events: Events, span: Span) -> None:
    """A row that changed its key between two snapshots may be in neither, and only they have its large values."""
    early = events.old_events[events.lsns[events.old_events] < span.overlaps_until]
    if not span.table.policy.keeps_rows and any(lacks[early].any() for lacks in events.unchanged.values()):
        raise BrokenGenerationError("a row with a large value changed its key while its copy was interrupted")
