"""Takes every table to the newest cut, side by side, and acks."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from pyspark.sql import SparkSession

from schemas.connectors import Connector
from schemas.control import Batch, Pin, Table
from schemas.control_state import ControlState
from schemas.kafka import Cluster
from schemas.logs import pipeline_name
from schemas.names import control_topic
from schemas.settings import Settings
from spark_apply.acks import AckSender
from spark_apply.reading import KafkaReader
from spark_apply.worker import TableWorker

# A table that takes longer falls behind the batch, and the others go on.
_BATCH_SECONDS = 2


class MissedRecordsError(Exception):
    """The control topic changed under its reader, and must be read again from its start."""


class Scheduler:
    def __init__(self, spark: SparkSession, settings: Settings, kafka: Cluster, connector: Connector) -> None:
        self._spark = spark
        self._reader = KafkaReader(kafka, connector.name)
        self._settings = settings
        self._connector = connector
        self._acks = AckSender(kafka, control_topic(connector.name))
        self._pools = {
            slow: ThreadPoolExecutor(settings.apply_threads, "table", self._enter_pool, (slow,))
            for slow in (False, True)
        }
        self._state = ControlState()
        self._goal: tuple[ControlState, dict[str, list[Table]]] = ControlState(), {}  # and its tables, by path
        self._turn = threading.Lock()
        # By path, not by table: when one table takes over another's path, their writes must not overlap.
        self._workers: dict[str, TableWorker] = {}
        self._running: dict[str, Future[None]] = {}
        self._was_whole = False

    def take_records(self, records: Iterable[tuple[str, bytes | None]]) -> None:
        with self._turn:
            for key, value in records:
                self._state.fold(key, value)
                self._acks.note_read(key, value)
        self.advance()

    def advance(self) -> None:
        with self._turn:
            control = self._state.frozen()
            self._acks.require_delivery()
            if control.cut is None:
                return
            if not control.is_whole:
                if self._was_whole:
                    raise MissedRecordsError("it does not match its checksum")
                self._acks.send("batch", Batch(control.cut.number, 0, frozenset(control.tables), is_damaged=True))
                return
            if control.pipeline != self._goal[0].pipeline:  # any change to a topic brings a new epoch
                self._reader.forget_topics()
            self._was_whole, self._goal = True, self._next_goal(control)
            paths = self._goal[1].keys() | self._by_path(control.tables.values()).keys()
            self._running = {path: task for path, task in self._running.items() if not task.done()}
            self._workers = {
                path: each for path, each in self._workers.items() if path in paths or path in self._running
            }
            for path in paths - self._workers.keys():
                self._workers[path] = TableWorker(self._spark, self._reader, self._settings, path)
            deadline = time.monotonic() + _BATCH_SECONDS
            # A table that has just been opened may turn out to have changes waiting.
            for _ in range(2):
                tasks = [task for path in self._goal[1] if (task := self._start(path))]
                if not tasks:
                    break
                wait(tasks, deadline - time.monotonic())

            for table_id in control.acks.keys() - control.tables.keys():
                self._acks.send(f"ack/{table_id}", None)
            behind = frozenset(key for key, table in control.tables.items() if not self._is_at_cut(control, table))
            self._acks.send("batch", Batch(control.cut.number, control.cut.lsn, behind))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
        self._reader.forget_topics()
        self._acks.close()

    def _path_of(self, table: Table) -> str:
        """Shards of pipelines with different folders must meet."""
        folder = None if table.policy.shard else self._connector.lake_folder
        return f"{folder}/{table.path}" if folder else table.path

    def _next_goal(self, control: ControlState) -> tuple[ControlState, dict[str, list[Table]]]:
        """A table that has left is first given what its `commit_interval` held back, ahead of any heir."""
        earlier = self._goal[0]
        gone = (
            Pin(table, earlier.positions[key]) for key, table in earlier.tables.items() if key not in control.tables
        )
        owed = {pin.table.id: pin for pin in gone if pin.table.policy.commit_interval and self._is_owed(pin)}
        goal = replace(control, pins=control.pins | owed).pinned()
        held = {(pin.table.path, pin.table.policy.shard) for pin in owed.values()}
        tables = (
            each for key, each in goal.tables.items() if key in owed or (each.path, each.policy.shard) not in held
        )
        return goal, self._by_path(tables)

    def _is_owed(self, pin: Pin) -> bool:
        feed = self._workers[self._path_of(pin.table)].feeds[pin.table.id]
        can_go_on = feed.is_flowing(pin.table) and not (feed.ack.problem or pin.position.held or pin.table.is_paused)
        return can_go_on and not feed.has_applied(pin.table, pin.position)

    def _by_path(self, tables: Iterable[Table]) -> dict[str, list[Table]]:
        found = defaultdict(list)
        for table in tables:
            found[self._path_of(table)].append(table)
        return dict(found)

    def _start(self, path: str) -> Future[None] | None:
        """Gives the task if the batch should wait for it."""
        worker, control, tables = self._workers[path], self._goal[0], self._goal[1][path]
        if path in self._running and not self._running[path].done():
            return None
        worker.notice_outside_changes(is_pinned=any(table.id in control.pins for table in tables))
        # This also replaces a late ack from the worker of a path that a table has left.
        self._send_acks(worker, tables)
        if not (plan := worker.plan(control, tables)):
            return None
        is_slow = any(step.is_slow or worker.feeds[table.id].ack.problem for table, step in plan)
        task = self._running[path] = self._pools[is_slow].submit(self._run, path, worker, is_slow)
        return None if is_slow else task

    def _run(self, path: str, worker: TableWorker, is_slow: bool) -> None:
        # With more busy tables than threads, later cuts have come while this one waited for its turn.
        control, by_path = self._goal
        tables = by_path.get(path, [])
        if plan := [(table, step) for table, step in worker.plan(control, tables) if is_slow or not step.is_slow]:
            worker.take(control, tables, plan)
            self._send_acks(worker, tables)

    def _send_acks(self, worker: TableWorker, tables: list[Table]) -> None:
        for table in tables:
            if (feed := worker.feeds[table.id]).speaks_of(table):
                self._acks.send(f"ack/{table.id}", feed.ack)

    def _is_at_cut(self, control: ControlState, table: Table) -> bool:
        feed = self._workers[self._path_of(table)].feeds.get(table.id)
        # The batch record vouches for the acks before it.
        is_acked = feed is not None and self._acks.has_sent(f"ack/{table.id}", feed.ack)
        return bool(is_acked and feed and feed.has_applied(table, control.positions[table.id]))

    def _enter_pool(self, slow: bool) -> None:
        pipeline_name.set(self._connector.name)
        # Parts of Delta ask the thread for the session, and for its settings.
        self._spark._jsparkSession.setActiveSession(self._spark._jsparkSession)
        self._spark.sparkContext.setLocalProperty("spark.scheduler.pool", "slow" if slow else "batches")
