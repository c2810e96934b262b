"""A lake table and the progress that it records. Delta is the truth about what has been applied."""

import json
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from pyspark.sql import SparkSession

from schemas.control import Pipeline, Position, Table
from schemas.control_state import dump_record, load_record
from schemas.lsn import format_lsn
from schemas.names import short_hash
from schemas.policy import ERASURE_SHARES
from schemas.problems import Code, Problem
from spark_apply.added_columns import lake_shape
from spark_apply.change_feed import change_files
from spark_apply.contents import Contents, Progress
from spark_apply.data_files import DataFile, count_rows
from spark_apply.delta_table import Change, DeltaTable
from spark_apply.errors import BrokenGenerationError
from spark_apply.lake_schema import Form, LakeSchema
from spark_apply.table_folder import DOMAIN, WORK_FOLDER, TableFolder, are_table_files
from spark_apply.table_properties import OWNER, SHARDS, properties_for, schema_in, shape_suffix

_VACUUMED = f"{WORK_FOLDER}/vacuumed"
_ELSEWHERE = "move it away, or give another --lake or target."


class LakeTable:
    def __init__(
        self, spark: SparkSession, folder: TableFolder, pipeline: Pipeline, history_hours: float, *, was_ours: bool
    ) -> None:
        self.pipeline = pipeline
        self.folder = folder
        self._history_hours = history_hours
        names = folder.names_in()
        # Whoever deletes a table while it is written leaves the newest files behind.
        is_ours = WORK_FOLDER in names or (was_ours and are_table_files(names))
        if is_ours:
            folder.mend_log()
        self.delta = DeltaTable(spark, folder)
        if self.delta.exists and OWNER not in self.delta.properties:
            raise _foreign(f"{folder.path} is a Delta table of another program", _ELSEWHERE)
        if not self.delta.exists and not is_ours and names:
            raise _foreign(f"{folder.path} holds files that are not Walbrook's", _ELSEWHERE)
        folder.claim()
        self._read_contents()
        if not folder.has(_VACUUMED):
            folder.create(_VACUUMED).close()
        self._vacuumed_at: float = folder.info(_VACUUMED).mtime_ns / 1e9
        self.purged_at = 0.0

    def _read_contents(self) -> None:
        progress = {name.partition("/")[2]: load_record(Progress, text) for name, text in self.delta.domains.items()}
        self._schema = schema_in(self.delta.properties, progress)
        self._progress = progress
        self._contents: Contents | None = None
        if progress and self.folder.was_changed_by_others(max(each.version for each in progress.values())):
            self._note_damage(progress, "someone else changed the lake table")

    def _note_damage(self, shards: Collection[str], damage: str) -> None:
        """The next commit stores that, so that it still shows once another shard has been written."""
        self._progress = self._progress | {shard: replace(self._progress[shard], damage=damage) for shard in shards}
        self._contents = None

    @property
    def contents(self) -> Contents:
        """Listing the files takes a Spark job, which a table that has nothing to apply is spared."""
        if self._contents is None:
            files = defaultdict(list)
            for file in self.delta.files:
                files[file.shard if any(self._progress) else ""].append(file)
            self._contents = Contents(
                self._schema, {shard: tuple(files[shard]) for shard in self._progress}, self._progress
            )
        return self._contents

    def require_ours(self, table: Table) -> None:
        path, owner, shard = self.folder.path, self.delta.properties.get(OWNER), table.policy.shard
        if owner and (owner == SHARDS) != bool(shard):
            raise _foreign(f"{path} has {'no ' * bool(shard)}shards, unlike {table}", _ELSEWHERE)
        if shard:
            owner = self._progress[shard].owner if shard in self._progress else None
        if owner not in (None, self.pipeline.owner, table.heir_of):
            remedy = "use `tables move`, or another --lake or lake_folder. If that pipeline is gone, move it away."
            if shard:
                raise _foreign(f"The shard {shard} of {path} is the pipeline {owner}'s", "give it another `shard`.")
            raise _foreign(f"{path} is a Delta table of the pipeline {owner}", remedy)

    def is_current(self) -> bool:
        return self.delta.is_current() and self.folder.has(_VACUUMED)

    def is_only_behind(self) -> bool:
        """Whether all that has happened to it since are commits that leave our shards alone."""
        is_intact = any(self._progress) and self.delta.is_intact() and self.folder.has(_VACUUMED)
        return is_intact and not self.folder.was_changed_by_others(self.delta.version)

    def catch_up(self) -> None:
        damaged = {shard: each for shard, each in self._progress.items() if each.damage}
        self.delta.catch_up()
        self._read_contents()
        self._progress |= {
            shard: each for shard, each in damaged.items() if self._progress.get(shard) == replace(each, damage=None)
        }

    def is_past(self, cut: int) -> bool:
        """Whether it has a later cut of our pipeline than that: one that a second job applied, or that Kafka lost."""
        return any(each.pipeline_id == self.pipeline.id and each.position.cut > cut for each in self._progress.values())

    def has_all(self, files: Collection[DataFile]) -> bool:
        return all(file.exists_in(self.folder) for file in files)

    def check_files(self) -> None:
        lacking = [shard for shard, files in self.contents.files.items() if not self.has_all(files)]
        self._note_damage(lacking, "some files of the lake table are gone")

    def is_fed_by(self, progress: Progress, table: Table) -> bool:
        return (progress.pipeline_id, progress.table_oid) == (self.pipeline.id, table.id)

    def progress_of(self, table: Table) -> Progress | None:
        """None if the lake holds nothing of the table's present generation."""
        progress = self._progress.get(table.policy.shard)
        if progress is None or not self.is_fed_by(progress, table) or progress.generation != table.generation:
            return None
        if self.pipeline.has_lost(progress.position.cut):
            raise BrokenGenerationError("Kafka lost cuts that the lake table already had")
        if progress.damage:
            raise BrokenGenerationError(progress.damage)
        return progress

    def progress_at(self, table: Table, position: Position, files: Collection[DataFile]) -> Progress:
        return Progress(
            self.pipeline.id,
            table.id,
            table.generation,
            replace(position, layouts={}, backlog=()),
            self.delta.version + 1,
            count_rows(files),
            self.pipeline.owner,
            tuple(table.parts) if table.policy.keeps_rows else (),
            _storage_hash(table),
        )

    def schema_for(self, contents: Contents, table: Table, stored: Form | None) -> LakeSchema:
        """Where shards ask for different storage, that of the last one to change its settings holds."""
        shard, earlier = table.policy.shard, contents.progress.get(table.policy.shard)
        storage = (
            contents.schema.storage if earlier and earlier.storage == _storage_hash(table) else table.policy.storage
        )
        schema = contents.schema_with(
            shard, lake_shape(table.shape, table.policy, stored.shape if stored else None), storage
        )
        if (former := self.shard_with_rows(contents, table)) == shard:
            return schema
        return LakeSchema({name: shape for name, shape in schema.shapes.items() if name != former}, storage)

    def shard_with_rows(self, contents: Contents, table: Table) -> str:
        """The table's rows move with it to another shard, unless both have rows that must be kept."""
        shard, progress = table.policy.shard, contents.progress
        if table.policy.keeps_rows and shard in progress:
            return shard
        fed = (name for name, each in progress.items() if self.is_fed_by(each, table))
        return max(fed, key=lambda name: progress[name].version, default=shard)

    def needs_rewriting(self, table: Table) -> bool:
        """A guess, that takes no look at the files."""
        stored = self._schema.shapes.get(table.policy.shard)
        if stored is None or self._schema.storage != table.policy.storage:
            return stored is not None and self._progress[table.policy.shard].storage != _storage_hash(table)
        shape = lake_shape(table.shape, table.policy, stored)
        return shape != stored and not Form.plain(shape).reads(Form.plain(stored))

    def commit(self, contents: Contents, tables: Collection[Table]) -> None:
        """Without tables, the rows are those that it had."""
        change, before, version = None, self.contents, self.delta.version + 1
        progress = dict(contents.progress)
        if tables:
            newest = max((progress[table.policy.shard].position for table in tables), key=lambda each: each.cut)
            note = json.dumps({"pipeline": self.pipeline.name, "cut": newest.cut, "lsn": format_lsn(newest.lsn)})
            apps = [f"walbrook/{self.pipeline.id}/{table.id}" for table in tables]
            change = Change(apps, newest.cut, note, change_files(before, contents, self.folder))
        for shard in [table.policy.shard for table in tables] or [min(progress)]:
            progress[shard] = replace(
                progress[shard], version=version, shape=shape_suffix(shard, contents.schema.shapes[shard])
            )
        domains = {
            f"{DOMAIN}/{shard}" if shard else DOMAIN: dump_record(each).decode() for shard, each in progress.items()
        }
        properties = properties_for(contents.schema, self.pipeline.owner, self._history_hours, self.delta.properties)
        self.delta.commit(contents.schema, properties, contents.all_files, domains, change)
        self._schema, self._progress, self._contents = contents.schema, progress, replace(contents, progress=progress)

    @property
    def is_purge_due(self) -> bool:
        hours = self._schema.storage.erase_within
        return hours is not None and time.time() > self.purged_at + 3600 * hours / ERASURE_SHARES

    @property
    def is_vacuum_due(self) -> bool:
        """Once in each span of the history, until the last commit has left it. Delta's log goes by whole minutes."""
        span = self.delta.history_seconds
        return self._vacuumed_at + span < min(time.time(), self.delta.committed_at + 2 * span + 60)

    def vacuum(self, *, is_safe: bool) -> None:
        """Where it is not safe now, it waits for its next turn."""
        self.folder.create(_VACUUMED).close()
        self._vacuumed_at = time.time()
        if not is_safe:
            return
        # Others' commits will leave the log, and could then no longer be shown to be harmless.
        if max(each.version for each in self._progress.values()) < self.delta.version:
            self.commit(self.contents, ())
        self.delta.vacuum(erases=bool(self._schema.storage.erase_within))


def _storage_hash(table: Table) -> str:
    return short_hash(dump_record(table.policy.storage).decode())


def _foreign(cause: str, remedy: str) -> Exception:
    return Problem(Code.FOREIGN_TABLE, f"{cause}, so it is left alone", remedy).error()
