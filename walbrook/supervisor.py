"""Starts the parts of a pipeline in order, keeps them running, and stops them in the reverse order."""

import logging
import shlex
import shutil
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress

from infra import spark
from infra.jars import KAFKA, SPARK
from infra.kafka_node import KafkaNode, node_folder
from infra.processes import Child
from producer.checks import Severity
from producer.postgres import public_dsn
from producer.service import Producer
from schemas.errors import UnreachableError, UsageError
from schemas.lsn import Lsn
from schemas.settings import Settings
from walbrook.api import ApiServer
from walbrook.preflight import findings
from walbrook.removal import DropPlan, all_removals
from walbrook.terminal import fetch_jars
from walbrook.waiting import still_behind
from walbrook.watcher import Watcher

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_RESTART_SECONDS = 5


class Supervisor:
    def __init__(self, settings: Settings, *, applies: bool) -> None:
        self._settings = settings
        self._applies = applies
        self._producer: Producer | None = None
        self._node: KafkaNode | None = None
        self._children: dict[Child, float] = {}  # with the time of the last start
        self._wants_drop = threading.Event()
        self._dropped = Future[None]()

    @property
    def producer(self) -> Producer:
        if self._producer is None or not self._producer.started.is_set():
            raise UnreachableError("The pipeline is still starting: try again in a moment.")
        return self._producer

    @property
    def _has_slot(self) -> bool:
        return self._producer is not None and self._producer.has_slot.is_set()

    def plan_drop(self) -> DropPlan:
        assert self.producer
        return DropPlan.of(self._settings, all_removals(self._settings, self._node))

    def drop(self) -> None:
        assert self.producer
        self._wants_drop.set()
        self._dropped.result()

    def run(self) -> None:
        try:
            with closing(ApiServer(self._settings.listen, self)), ExitStack() as services:
                self._check()
                with ExitStack() as stages:
                    self._start(services, stages)
                    self._watch()
                if self._wants_drop.is_set():
                    self._carry_out_drop()
        except KeyboardInterrupt:
            pass
        finally:
            if self._has_slot and not self._dropped.done():
                self._warn_of_slot()

    def _check(self) -> None:
        found = findings(self._settings, applies=self._applies)
        for finding in found:
            if finding.severity is Severity.ERROR:
                raise UsageError(finding.message)
        for finding in found:
            if finding.severity is Severity.WARNING:
                log.warning("%s", finding.message)

    def _start(self, services: ExitStack, stages: ExitStack) -> None:
        settings, state = self._settings, self._settings.state_folder
        spark_jars = fetch_jars(SPARK, settings) if self._applies else None
        kafka = settings.kafka or self._start_kafka(services)
        self._producer = stages.enter_context(closing(Producer(settings, kafka)))
        self._producer.start()
        while not self._producer.started.wait(0.05):
            self._raise_if_ended()
        if spark_jars:
            log.info("Starting Spark")
            scratch = spark.fresh_scratch(state)
            stages.callback(shutil.rmtree, scratch, ignore_errors=True)
            environment = spark.local_environment(settings, spark_jars, scratch)
            job = Child(
                "The apply job", spark.local_command(settings, kafka), state / "apply.log", env=environment, cwd=scratch
            )
            self._children[stages.enter_context(closing(job))] = time.monotonic()
        log.info(
            "The pipeline %s is running: http://%s, Kafka at %s, logs in %s",
            settings.name,
            settings.listen,
            kafka,
            state,
        )

    def _start_kafka(self, services: ExitStack) -> str:
        state, jars = self._settings.state_folder, fetch_jars(KAFKA, self._settings)
        is_new = not node_folder(state).exists()
        log.info("Starting a local Kafka node")
        self._node = KafkaNode(state, jars)
        if is_new:
            services.callback(self._remove_unused_node)
        self._children[services.enter_context(closing(self._node)).child] = time.monotonic()
        return self._node.address

    def _remove_unused_node(self) -> None:
        if not self._has_slot:
            shutil.rmtree(node_folder(self._settings.state_folder))

    def _watch(self) -> None:
        goal: Lsn | None = None
        with closing(Watcher()) as watcher:
            while not self._wants_drop.wait(_TICK_SECONDS):
                self._raise_if_ended()
                self._restart_dead_children()
                if self._settings.until_caught_up and goal is None:
                    with suppress(UnreachableError):
                        goal = self.producer.barrier(_RESTART_SECONDS)
                status = self.producer.status()
                watcher.show(status)
                if goal is not None and still_behind(status, goal) is None:
                    log.info("The lake has caught up")
                    return

    def _raise_if_ended(self) -> None:
        if self._producer and self._producer.ended.done():
            self._producer.ended.result()

    def _restart_dead_children(self) -> None:
        for child, started in self._children.items():
            exit_status = child.process.poll()
            if exit_status == UsageError.exit_status:
                raise UsageError(child.last_words)
            if exit_status is not None and time.monotonic() > started + _RESTART_SECONDS:
                log.warning(
                    "%s ended with status %d, and is started again: see %s", child.title, exit_status, child.log
                )
                child.start()
                self._children[child] = time.monotonic()

    def _carry_out_drop(self) -> None:
        try:
            for removal in all_removals(self._settings, self._node):
                removal.carry_out()
        except Exception as error:
            self._dropped.set_exception(error)
            raise
        self._dropped.set_result(None)
        log.info("The pipeline %s was dropped; its lake stays", self._settings.name)

    def _warn_of_slot(self) -> None:
        settings = self._settings
        place = ["--kafka", settings.kafka] if settings.kafka else ["--state", str(settings.state_folder)]
        command = shlex.join(
            ["walbrook", "drop", "--source", public_dsn(settings.dsn), "--name", settings.name, *place]
        )
        log.warning(
            "Stopped. The slot %s still holds WAL in PostgreSQL, so that the next run loses nothing. "
            "If there will be none, free it with: %s",
            settings.slot_name,
            command,
        )
