"""One Delta table, through Delta's own transaction classes. This is the only module that calls them.

The DataFrame API cannot put staged files, deletions, new rows, a new schema and our progress into one commit. Here
`commit` names the set of files that the table has.
"""

import json
import random
import time
import uuid
from collections.abc import Collection
from functools import cache, cached_property
from typing import Any

from pyspark.sql import SparkSession

from schemas.columns import Kind, Shape
from schemas.control_state import dump_record, load_record
from spark_apply.data_files import DataFile
from spark_apply.lake_schema import delta_schema, partition_columns
from spark_apply.table_folder import DOMAIN, TableFolder

_OWNER, _SHAPE, _HISTORY = "walbrook.owner", "walbrook.shape", "walbrook.history"
_RETENTIONS = ("delta.deletedFileRetentionDuration", "delta.logRetentionDuration")
_PROPERTIES = {"delta.enableDeletionVectors": "true", "delta.feature.domainMetadata": "supported"}
# A checkpoint takes a Spark job. Tables that are written in step should not all want one at once.
_CHECKPOINT_INTERVALS = range(50, 100)


class _Jvm:
    """Looking a class up costs a call for each part of its name, so each is looked up once."""

    def __init__(self, spark: SparkSession) -> None:
        jvm: Any = spark._jvm
        delta = jvm.org.apache.spark.sql.delta
        self.session = spark._jsparkSession
        self.none, self.some = jvm.scala.Option.empty(), jvm.scala.Option.apply
        self.to_seq, self.to_java = jvm.PythonUtils.toSeq, jvm.scala.jdk.javaapi.CollectionConverters.asJava
        self.path = jvm.org.apache.hadoop.fs.Path
        self.logs = delta.DeltaLog
        self.table_at = jvm.io.delta.tables.DeltaTable.forPath
        self.by_minute = delta.TruncationGranularity.MINUTE()
        self.action = delta.actions.Action.fromJson
        self.update = getattr(delta, "DeltaOperations$StreamingUpdate")
        self.update_mode = jvm.org.apache.spark.sql.streaming.OutputMode.Update()
        self.optimize = getattr(delta, "DeltaOperations$Optimize")


_jvm_of = cache(_Jvm)


class DeltaTable:
    """The table as of one version. After an outside commit or a failure, make a new one."""

    def __init__(self, spark: SparkSession, folder: TableFolder, owner: str, history_hours: float) -> None:
        self._jvm = jvm = _jvm_of(spark)
        self._folder = folder
        self._new_owner = owner
        self._history = f"interval {round(3600 * history_hours)} seconds"
        self._path = jvm.path(*folder.hadoop_parts)
        jvm.logs.invalidateCache(jvm.session, self._path)
        self._log = jvm.logs.forTable(jvm.session, self._path)
        self._snapshot = self._log.update(False, jvm.none, jvm.none)
        self.version = int(self._snapshot.version())
        self._read_metadata()
        self._make_durable()  # its writer may have been killed before it could

    def _read_metadata(self) -> None:
        metadata = self._snapshot.metadata()
        self._metadata = json.loads(metadata.json())["metaData"] if self.exists else {}
        self._properties: dict[str, str] = self._metadata.get("configuration", {})
        self.owner = self._properties.get(_OWNER)
        self.shape = load_record(Shape, self._properties[_SHAPE]) if _SHAPE in self._properties else None
        self.history_seconds: float = self._jvm.logs.tombstoneRetentionMillis(metadata) / 1000

    def _make_durable(self) -> None:
        self._stamps = self._newest_stamps()
        self.committed_at = self._stamps[-1][1] / 1e9 if self._stamps[-1] else 0
        if self.exists:
            self._folder.sync_version(self.version)

    @property
    def exists(self) -> bool:
        return self.version >= 0

    def is_current(self) -> bool:
        """A local disk keeps nobody from replacing our commit, or from deleting the log while we add to it."""
        is_intact = self._newest_stamps() == self._stamps and bool(self._stamps[-1]) == self.exists
        return is_intact and not self._folder.stamp(self.version + 1)

    def _newest_stamps(self) -> list[tuple[int, int] | None]:
        return [self._folder.stamp(version) for version in (self.version - 1, self.version)]

    def stored_progress(self) -> str | None:
        domains = self._jvm.to_java(self._snapshot.domainMetadata()) if self.exists else ()
        return next((str(domain.configuration()) for domain in domains if domain.domain() == DOMAIN), None)

    @cached_property
    def files(self) -> list[DataFile]:
        added = self._snapshot.allFiles().collectAsList() if self.exists else ()
        return [DataFile(action.json()) for action in added]

    def commit(self, shape: Shape, files: Collection[DataFile], app: str, cut: int, progress: str, note: str) -> None:
        jvm = self._jvm
        actions = [*self._difference(files, changes_data=True), {"txn": {"appId": app, "version": cut}}]
        self._commit(shape, actions, progress, jvm.update(jvm.update_mode, app, cut, jvm.some(note)), files)

    def commit_compaction(self, files: Collection[DataFile], progress: str) -> None:
        assert self.shape is not None
        jvm = self._jvm
        operation = jvm.optimize(jvm.to_seq([]), jvm.to_seq([]), True, jvm.none, False)
        self._commit(self.shape, self._difference(files, changes_data=False), progress, operation, files)

    def _commit(
        self, shape: Shape, actions: list[Any], progress: str, operation: Any, files: Collection[DataFile]
    ) -> None:
        """Makes the next version or fails: the session allows no second attempt on top of someone else's commit."""
        mark = {"domainMetadata": {"domain": DOMAIN, "configuration": progress, "removed": False}}
        txn, changes_metadata = self._transaction(shape), bool(self._new_properties(shape))
        if not self.is_current():
            raise OutsideCommitError
        version = txn.commit(
            self._jvm.to_seq([self._jvm.action(json.dumps(each)) for each in (*actions, mark)]), operation
        )
        self._snapshot = self._log.unsafeVolatileSnapshot()
        if not version == self._snapshot.version() == self.version + 1:
            raise OutsideCommitError
        self.version, self.files = version, list(files)
        self._make_durable()
        if changes_metadata:
            self._read_metadata()

    def vacuum(self) -> None:
        """Deletes the files and commits that only versions older than the table's history need."""
        jvm = self._jvm
        jvm.table_at(jvm.session, self._path.toString()).vacuum()
        # Delta's own clean-up goes by whole days.
        self._log.cleanUpExpiredLogs(self._snapshot, jvm.none, jvm.none, jvm.by_minute)

    def _difference(self, files: Collection[DataFile], *, changes_data: bool) -> list[Any]:
        before, now = set(self.files), int(time.time() * 1000)
        removed = [file.as_removed(changes_data, now) for file in before - set(files)]
        return [*removed, *(file.as_added(changes_data) for file in files if file not in before)]

    def _new_properties(self, shape: Shape) -> dict[str, str]:
        new: dict[str, str] = {}
        if shape != self.shape or self.owner != self._new_owner:
            new |= _PROPERTIES | {_OWNER: self._new_owner, _SHAPE: dump_record(shape).decode()}
            if any(column.type.kind is Kind.TIMESTAMP_NTZ for column in shape.columns):
                # Delta switches this on by itself only for a new table.
                new["delta.feature.timestampNtz"] = "supported"
        # A retention that a user has set on the table stands.
        ours = self._properties.get(_HISTORY)
        if ours != self._history and all(self._properties.get(name) == ours for name in _RETENTIONS):
            new |= dict.fromkeys((_HISTORY, *_RETENTIONS), self._history)
        return new

    def _transaction(self, shape: Shape) -> Any:
        txn = self._log.startTransaction(self._jvm.none, self._jvm.some(self._snapshot))
        if properties := self._new_properties(shape):
            new = {"id": str(uuid.uuid4()), "format": {"provider": "parquet"}, "createdTime": int(time.time() * 1000)}
            new["configuration"] = {"delta.checkpointInterval": str(random.choice(_CHECKPOINT_INTERVALS))}
            metadata: dict[str, Any] = self._metadata or new
            metadata = metadata | {
                "schemaString": json.dumps(delta_schema(shape)),
                "partitionColumns": partition_columns(shape),
                "configuration": metadata["configuration"] | properties,
            }
            txn.updateMetadata(self._jvm.action(json.dumps({"metaData": metadata})), False)
        return txn


class OutsideCommitError(Exception):
    """Someone else has committed too, so the table must be opened again."""
