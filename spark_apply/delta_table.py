"""One Delta table, through Delta's own transaction classes. This is the only module that calls them.

The DataFrame API cannot put staged files, deletions, new rows, a new schema and our progress into one commit. Here
`commit` names the set of files that the table has.
"""

import json
import random
import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from urllib.parse import unquote

from pyspark.sql import SparkSession

from spark_apply.data_files import DataFile
from spark_apply.errors import OutsideCommitError
from spark_apply.lake_schema import LakeSchema
from spark_apply.table_folder import TableFolder, is_our_domain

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


@dataclass(frozen=True)
class Change:
    """What a commit that changes rows says of itself."""

    apps: list[str]
    cut: int
    note: str
    feed: list[DataFile]


class DeltaTable:
    """The table as of one version. After an outside commit or a failure, make a new one."""

    def __init__(self, spark: SparkSession, folder: TableFolder) -> None:
        self._jvm = jvm = _jvm_of(spark)
        self._folder = folder
        self._path = jvm.path(*folder.hadoop_parts)
        jvm.logs.invalidateCache(jvm.session, self._path)
        self._log = jvm.logs.forTable(jvm.session, self._path)
        self._update()

    def _update(self) -> None:
        self._snapshot = self._log.update(False, self._jvm.none, self._jvm.none)
        self.version = int(self._snapshot.version())
        self._read_metadata()
        self._make_durable()  # its writer may have been killed before it could

    def _read_metadata(self) -> None:
        metadata = self._snapshot.metadata()
        self._metadata = json.loads(metadata.json())["metaData"] if self.exists else {}
        self.properties: dict[str, str] = self._metadata.get("configuration", {})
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
        return self.is_intact() and not self._folder.stamp(self.version + 1)

    def is_intact(self) -> bool:
        """A local disk keeps nobody from replacing our commit, or from deleting the log while we add to it."""
        return self._newest_stamps() == self._stamps and bool(self._stamps[-1]) == self.exists

    def _newest_stamps(self) -> list[tuple[int, int] | None]:
        return [self._folder.stamp(version) for version in (self.version - 1, self.version)]

    @cached_property
    def domains(self) -> dict[str, str]:
        """Ours."""
        domains = self._jvm.to_java(self._snapshot.domainMetadata()) if self.exists else ()
        return {name: str(each.configuration()) for each in domains if is_our_domain(name := each.domain())}

    @cached_property
    def files(self) -> list[DataFile]:
        added = self._snapshot.allFiles().collectAsList() if self.exists else ()
        return [DataFile(action.json()) for action in added]

    def catch_up(self) -> None:
        """With the commits of other shards' pipelines. Reading those spares the Spark jobs of opening it anew."""
        files, domains, first = {file.path: file for file in self.files}, self.domains, self.version + 1
        self._update()
        for actions in map(self._folder.actions, range(first, self.version + 1)):
            for removed in (action["remove"] for action in actions if "remove" in action):
                files.pop(unquote(removed["path"]), None)
            files |= {file.path: file for each in actions if "add" in each for file in [DataFile(json.dumps(each))]}
            for mark in (action["domainMetadata"] for action in actions if "domainMetadata" in action):
                domains[mark["domain"]] = "" if mark["removed"] else mark["configuration"]
        self.files = list(files.values())
        self.domains = {name: text for name, text in domains.items() if text and is_our_domain(name)}

    def commit(
        self,
        schema: LakeSchema,
        properties: dict[str, str],
        files: Collection[DataFile],
        domains: Mapping[str, str],
        change: Change | None,
    ) -> None:
        """Makes the next version or fails: the session allows no second attempt on top of someone else's commit.

        Without `change`, the files hold the rows that the table had.
        """
        jvm, changes_metadata = self._jvm, properties != self.properties
        actions = self._difference(files, changes_data=change is not None) + [
            {"domainMetadata": {"domain": name, "configuration": domains.get(name, ""), "removed": name not in domains}}
            for name in {*domains, *self.domains}
            if domains.get(name) != self.domains.get(name)
        ]
        if change:
            actions += [{"txn": {"appId": app, "version": change.cut}} for app in change.apps]
            actions += [file.as_change_data() for file in change.feed]
            operation = jvm.update(jvm.update_mode, change.apps[0], change.cut, jvm.some(change.note))
        else:
            operation = jvm.optimize(jvm.to_seq([]), jvm.to_seq([]), True, jvm.none, False)
        txn = self._log.startTransaction(jvm.none, jvm.some(self._snapshot))
        if changes_metadata:
            txn.updateMetadata(jvm.action(json.dumps({"metaData": self._new_metadata(schema, properties)})), False)
        if not self.is_current():
            raise OutsideCommitError
        version = txn.commit(jvm.to_seq([jvm.action(json.dumps(each)) for each in actions]), operation)
        self._snapshot = self._log.unsafeVolatileSnapshot()
        if not version == self._snapshot.version() == self.version + 1:
            raise OutsideCommitError
        self.version, self.files, self.domains = version, list(files), dict(domains)
        self._make_durable()
        if changes_metadata:
            self._read_metadata()

    def vacuum(self, *, erases: bool) -> None:
        """Deletes the files and commits that only versions older than the table's history need."""
        jvm = self._jvm
        jvm.table_at(jvm.session, self._path.toString()).vacuum()
        if erases:  # commits hold statistics of deleted rows, and stay until a checkpoint follows them
            self._log.checkpoint(self._snapshot, jvm.none, jvm.none)
        # Delta's own clean-up goes by whole days.
        self._log.cleanUpExpiredLogs(self._snapshot, jvm.none, jvm.none, jvm.by_minute)

    def _difference(self, files: Collection[DataFile], *, changes_data: bool) -> list[Any]:
        before, now = set(self.files), int(time.time() * 1000)
        removed = [file.as_removed(changes_data, now) for file in before - set(files)]
        return [*removed, *(file.as_added(changes_data) for file in files if file not in before)]

    def _new_metadata(self, schema: LakeSchema, properties: dict[str, str]) -> dict[str, Any]:
        new = {"id": str(uuid.uuid4()), "format": {"provider": "parquet"}, "createdTime": int(time.time() * 1000)}
        text, features = json.dumps(schema.in_delta), {"delta.feature.domainMetadata": "supported"}
        if '"timestamp_ntz"' in text:  # Delta switches this on by itself only for a new table
            features["delta.feature.timestampNtz"] = "supported"
        interval = {"delta.checkpointInterval": str(random.choice(_CHECKPOINT_INTERVALS))}
        return (self._metadata or new) | {
            "schemaString": text,
            "partitionColumns": schema.partition_columns,
            "configuration": interval | properties | features,
        }
