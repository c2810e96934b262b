"""Writes a copy's rows into the table's folder as they arrive. No reader sees them until a commit names the files."""

import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from tempfile import SpooledTemporaryFile

import pyarrow as pa

from schemas.arrow_rows import Rows, range_reader
from schemas.control import Copy, Staged
from schemas.control_state import dump_record, load_record
from schemas.names import copy_topic
from spark_apply.added_columns import SNAPSHOT, same_facts, stamped
from spark_apply.data_files import DataFile, count_rows
from spark_apply.draft import Draft
from spark_apply.errors import BrokenGenerationError
from spark_apply.lake import LakeTable
from spark_apply.lake_schema import Form
from spark_apply.reading import KafkaReader, gap_in
from spark_apply.reconciling import moment_of
from spark_apply.table_folder import WORK_FOLDER

_STEP_BYTES = 64 << 20
_RANGE_BYTES_IN_MEMORY = 16 << 20
_MANIFEST = re.compile(r"staged-(?P<shard>.*)\.(?P<copy>\w+)\.json")


@dataclass(frozen=True)
class Manifest:
    """Kept in the lake, since Kafka drops what has been staged."""

    staged: Staged
    form: Form
    files: tuple[DataFile, ...] = ()


def is_worth_staging(copy: Copy, staged: Staged | None) -> bool:
    waiting = copy.size - (staged.size if staged else 0)
    return waiting >= _STEP_BYTES or (copy.done and waiting > 0)


def stage(lake: LakeTable, reader: KafkaReader, copy_id: str, copy: Copy, form: Form) -> Manifest:
    """A copy keeps the form in which it began."""
    folder, name = lake.folder, f"{WORK_FOLDER}/staged-{form.shard}.{copy_id}.json"
    manifest = Manifest(Staged(copy.first_offset), form)
    if folder.has(name):
        manifest = load_record(Manifest, folder.read(name))
    if not lake.has_all(manifest.files):
        raise BrokenGenerationError("some files of its copy are gone")
    if copy.rows <= manifest.staged.rows:
        return manifest
    draft, moment = Draft(lake.folder, manifest.form), moment_of(copy, SNAPSHOT)
    draft.add(
        (part, stamped(rows, draft.shape, same_facts(len(rows), *moment)) if draft.shape.added else rows)
        for part, rows in _copied_rows(lake, reader, copy, manifest.staged.end_offset)
    )
    written = draft.finish()
    if manifest.staged.rows + count_rows(written) != copy.rows:
        raise gap_in(copy_topic(lake.pipeline.name))
    manifest = Manifest(Staged(copy.end_offset, copy.rows, copy.size), manifest.form, (*manifest.files, *written))
    folder.store(name, dump_record(manifest))
    return manifest


def _copied_rows(lake: LakeTable, reader: KafkaReader, copy: Copy, start: int) -> Iterator[tuple[int, Rows]]:
    """Each batch with its part. A range comes in pieces, and an empty message ends it."""
    topic, ends = copy_topic(lake.pipeline.name), {key.encode(): end for key, end in copy.attempts.items()}
    with SpooledTemporaryFile(_RANGE_BYTES_IN_MEMORY, dir=lake.folder.scratch) as file:
        for message in chain.from_iterable(reader.messages(topic, 0, range(start, copy.end_offset), at_once=4)):
            if (message.offset() or 0) >= ends.get(message.key() or b"", 0):
                continue
            if piece := message.value():
                file.write(piece)
                continue
            file.seek(0)
            try:
                part, batches = range_reader(file)
                yield from ((part, rows) for rows in batches)
            except (pa.ArrowInvalid, OSError) as error:
                raise gap_in(topic) from error
            file.seek(0)
            file.truncate()


def _manifests(lake: LakeTable) -> Iterator[re.Match[str]]:
    return filter(None, map(_MANIFEST.fullmatch, lake.folder.names_in(WORK_FOLDER)))


def forget_manifests(lake: LakeTable, shard: str, *, keep: Collection[str]) -> None:
    for found in _manifests(lake):
        if found["shard"] == shard and found["copy"] not in keep:
            lake.folder.delete(f"{WORK_FOLDER}/{found[0]}")


def is_being_staged(lake: LakeTable) -> bool:
    """By any pipeline. A copy that has not moved for a day counts as given up."""
    times = (lake.folder.info(f"{WORK_FOLDER}/{found[0]}").mtime_ns or 0 for found in _manifests(lake))
    return max(times, default=0) / 1e9 > time.time() - 86_400
