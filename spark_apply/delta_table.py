"""One Delta table, through Delta's own transaction classes. This is the only module that calls them.

The DataFrame API cannot put staged files, deletions, new rows, a new schema and our progress into one commit, and
MERGE passes over the table three times. Here files are first written or given deletion vectors, unseen by readers,
and `commit` then names the set of files that the table has.
"""

import json
import time
import uuid
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from schemas.columns import Kind, Shape
from schemas.control_state import dump_record, load_record
from spark_apply.data_files import DataFile
from spark_apply.lake_schema import delta_schema, from_lake, partition_columns, to_lake
from spark_apply.rows import text

_DOMAIN = "walbrook"
_OWNER, _SHAPE = "walbrook.owner", "walbrook.shape"
_PROPERTIES = {"delta.enableDeletionVectors": "true", "delta.feature.domainMetadata": "supported"}
_PROPERTIES_OF_NEW_TABLES = {"delta.checkpointInterval": "50"}


class _Jvm:
    """Looking a class up costs a call for each part of its name, so each is looked up once."""

    def __init__(self, spark: SparkSession) -> None:
        jvm: Any = spark._jvm
        delta = jvm.org.apache.spark.sql.delta
        self.session = spark._jsparkSession
        self.none, self.some = jvm.scala.Option.empty(), jvm.scala.Option.apply
        self.to_seq, self.to_java = jvm.PythonUtils.toSeq, jvm.scala.jdk.javaapi.CollectionConverters.asJava
        self.log_for = delta.DeltaLog.forTable
        self.action = delta.actions.Action.fromJson
        self.snapshot_of = delta.DummySnapshot
        self.build_vectors = delta.commands.DeletionVectorBitmapGenerator.buildDeletionVectors
        self.update = getattr(delta, "DeltaOperations$StreamingUpdate")
        self.update_mode = jvm.org.apache.spark.sql.streaming.OutputMode.Update()
        self.optimize = getattr(delta, "DeltaOperations$Optimize")


_jvm_of = cache(_Jvm)


class DeltaTable:
    """The table as of one version. After an outside commit or a failure, make a new one."""

    def __init__(self, spark: SparkSession, path: Path, owner: str) -> None:
        self._spark = spark
        self._jvm = _jvm_of(spark)
        self._new_owner = owner
        self._log = self._jvm.log_for(self._jvm.session, str(path))
        self._snapshot = self._latest()
        self._actions: dict[DataFile, Any] = {}
        self._readers: dict[Shape, Any] = {}
        self.version = int(self._snapshot.version())
        self._metadata = json.loads(self._snapshot.metadata().json())["metaData"] if self.exists else {}
        properties = self._metadata.get("configuration", {})
        self.owner: str | None = properties.get(_OWNER)
        self.shape = load_record(Shape, properties[_SHAPE]) if _SHAPE in properties else None

    @property
    def exists(self) -> bool:
        return self.version >= 0

    def is_current(self) -> bool:
        return bool(self._latest().version() == self.version)

    def _latest(self) -> Any:
        return self._log.update(False, self._jvm.none, self._jvm.none)

    def stored_progress(self) -> str | None:
        domains = self._jvm.to_java(self._snapshot.domainMetadata()) if self.exists else ()
        return next((str(domain.configuration()) for domain in domains if domain.domain() == _DOMAIN), None)

    @cached_property
    def files(self) -> list[DataFile]:
        return self._adopt(self._snapshot.allFiles().collectAsList()) if self.exists else []

    def read(self, files: Collection[DataFile], stored: Shape, wanted: Shape) -> DataFrame:
        """The rows of files written under `stored`, each with its `file` and `position`."""
        jvm = self._jvm
        if stored not in self._readers:
            txn = self._transaction(stored)
            self._readers[stored] = jvm.snapshot_of(
                self._log.logPath(), self._log, txn.metadata(), jvm.none, jvm.some(txn.protocol())
            )
        frame = self._log.createDataFrame(self._readers[stored], self._seq(files), False, jvm.none)
        place = "_metadata.file_name as file", "_metadata.row_index as position"
        return DataFrame(frame, self._spark).selectExpr(*from_lake(stored, wanted), *place)

    def write(self, rows: DataFrame, shape: Shape) -> list[DataFile]:
        written = self._transaction(shape).writeFiles(rows.selectExpr(*to_lake(shape))._jdf)
        return [file for file in self._adopt(self._jvm.to_java(written)) if file.rows]

    def without(self, files: Sequence[DataFile], rows: DataFrame) -> list[DataFile]:
        """The same files less `rows`, which were read from them."""
        earlier = ", ".join(
            f"{text(file.name)}, '{self._action(file).deletionVector().serializeToBase64()}'"
            for file in files
            if file.deleted_rows
        )
        vector = f"map({earlier})[file]" if earlier else "cast(null as string)"
        marks = rows.selectExpr("file as filePath", f"{vector} as deletionVectorId", "position as rowIndexCol")
        remaining = {file.name: file for file in files}
        for result in self._jvm.to_java(self._jvm.build_vectors(self._jvm.session, marks._jdf, self._log, 0)):
            name = result.filePath()
            (remaining[name],) = self._adopt(
                [self._action(remaining[name]).removeRows(result.deletionVector(), True, True)._1()]
            )
        return [file for file in remaining.values() if file.rows]

    def commit(self, shape: Shape, files: Collection[DataFile], app: str, cut: int, progress: str, note: str) -> None:
        """Fails if another writer has committed under `app` since this version."""
        jvm, txn = self._jvm, self._transaction(shape)
        txn.txnVersion(app)
        marks = [
            {"txn": {"appId": app, "version": cut}},
            {"domainMetadata": {"domain": _DOMAIN, "configuration": progress, "removed": False}},
        ]
        actions = [*self._difference(files, changes_data=True), *(jvm.action(json.dumps(mark)) for mark in marks)]
        self._commit(txn, actions, jvm.update(jvm.update_mode, app, cut, jvm.some(note)), files)
        if shape != self.shape:
            self._metadata = json.loads(self._snapshot.metadata().json())["metaData"]
            self.owner, self.shape = self._new_owner, shape

    def commit_compaction(self, files: Collection[DataFile]) -> None:
        assert self.shape is not None
        jvm = self._jvm
        operation = jvm.optimize(jvm.to_seq([]), jvm.to_seq([]), True, jvm.none, False)
        self._commit(self._transaction(self.shape), self._difference(files, changes_data=False), operation, files)

    def _commit(self, txn: Any, actions: list[Any], operation: Any, files: Collection[DataFile]) -> None:
        version = txn.commit(self._jvm.to_seq(actions), operation)
        if version != self.version + 1:
            raise OutsideCommitError
        self.version, self._snapshot, self.files = version, self._log.unsafeVolatileSnapshot(), list(files)
        self._actions = {file: self._actions[file] for file in files if file in self._actions}

    def _difference(self, files: Collection[DataFile], *, changes_data: bool) -> list[Any]:
        before, now = set(self.files), int(time.time() * 1000)
        removed = [self._action(file).removeWithTimestamp(now, changes_data) for file in before - set(files)]
        added = [self._jvm.action(file.as_added(changes_data)) for file in files if file not in before]
        return [*removed, *added]

    def _transaction(self, shape: Shape) -> Any:
        txn = self._log.startTransaction(self._jvm.none, self._jvm.some(self._snapshot))
        if shape != self.shape:
            new = {"id": str(uuid.uuid4()), "format": {"provider": "parquet"}, "createdTime": int(time.time() * 1000)}
            metadata: dict[str, Any] = self._metadata or new | {"configuration": _PROPERTIES_OF_NEW_TABLES}
            ours = {_OWNER: self._new_owner, _SHAPE: dump_record(shape).decode()}
            if any(column.type.kind is Kind.TIMESTAMP_NTZ for column in shape.columns):
                # Delta switches this on by itself only for a new table.
                ours["delta.feature.timestampNtz"] = "supported"
            metadata = metadata | {
                "schemaString": json.dumps(delta_schema(shape)),
                "partitionColumns": partition_columns(shape),
                "configuration": {**metadata["configuration"], **_PROPERTIES, **ours},
            }
            txn.updateMetadata(self._jvm.action(json.dumps({"metaData": metadata})), False)
        return txn

    def _adopt(self, actions: Any) -> list[DataFile]:
        adopted = {DataFile(action.json()): action for action in actions}
        self._actions |= adopted
        return list(adopted)

    def _action(self, file: DataFile) -> Any:
        if file not in self._actions:
            self._actions[file] = self._jvm.action(file.action)
        return self._actions[file]

    def _seq(self, files: Collection[DataFile]) -> Any:
        return self._jvm.to_seq([self._action(file) for file in files])


class OutsideCommitError(Exception):
    """Someone else committed just before we did, so the table must be opened again."""
