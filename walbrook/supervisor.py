"""Starts the parts of a pipeline in order, keeps them running, and stops them in the reverse order."""

import logging
import shlex
import shutil
import signal
import threading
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
from schemas.status import PipelineStatus
from walbrook.api import ApiServer
from walbrook.keeper import Keeper
from walbrook.kernels import load_kernels
from walbrook.preflight import findings
from walbrook.removal import DropPlan, all_removals
from walbrook.terminal import fetch_jars
from walbrook.waiting import still_behind
from walbrook.watcher import Watcher

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_BARRIER_SECONDS = 5


class Supervisor:
    def __init__(self, settings: Settings, *, applies: bool) -> None:
        self._settings = settings
        self._applies = applies
        self._producer: Producer | None = None
        self._node: KafkaNode | None = None
        self._keepers: list[Keeper] = []
        self._wants_drop = threading.Event()
        self._dropped = Future[None]()

    @property
    def producer(self) -> Producer:
        if self._producer is None or not self._producer.started.is_set():
            delay = self._producer and (self._producer.waiting or self._producer.problem)
            raise UnreachableError(f"The pipeline is still starting. {delay or 'Try again in a moment.'}")
        return self._producer

    def status(self) -> PipelineStatus:
        return self.producer.status(next(filter(None, (keeper.problem for keeper in self._keepers)), None))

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
            with closing(ApiServer(self._settings, self)), ExitStack() as services:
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
        load_kernels(state)
        kafka = settings.kafka or self._start_kafka(services)
        self._producer = stages.enter_context(closing(Producer(settings, kafka)))
        self._producer.start()
        while not self._producer.started.wait(0.05):
            self._tend()
        if spark_jars:
            log.info("Starting Spark")
            scratch = spark.fresh_scratch(state)
            stages.callback(shutil.rmtree, scratch, ignore_errors=True)
            environment = spark.local_environment(settings, spark_jars, scratch)
            command, apply_log = spark.local_command(settings, kafka), state / "apply.log"
            job = Child("The apply job", command, apply_log, when_orphaned=signal.SIGKILL, env=environment, cwd=scratch)
            self._keepers.append(Keeper(stages.enter_context(closing(job))))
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
        self._keepers.append(Keeper(services.enter_context(closing(self._node)).child))
        return self._node.address

    def _remove_unused_node(self) -> None:
        if not self._has_slot:
            shutil.rmtree(node_folder(self._settings.state_folder))

    def _watch(self) -> None:
        goal: Lsn | None = None
        with closing(Watcher()) as watcher:
            while not self._wants_drop.wait(_TICK_SECONDS):
                self._tend()
                if self._settings.until_caught_up and goal is None:
                    with suppress(UnreachableError):
                        goal = self.producer.barrier(_BARRIER_SECONDS)
                status = self.status()
                watcher.show(status)
                if goal is not None and still_behind(status, goal) is None:
                    log.info("The lake has caught up")
                    return

    def _tend(self) -> None:
        if self._producer and self._producer.ended.done():
            self._producer.ended.result()
        for keeper in self._keepers:
            keeper.tend()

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
