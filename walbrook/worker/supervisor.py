"""Starts the parts of a worker in order, keeps them running, and stops them in the reverse order."""

import logging
import shlex
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress

from confluent_kafka import KafkaException

from infra.jars import spark_jars
from infra.kafka_node import KafkaNode, cluster_at, stored_address
from producer.checks import Finding, Severity, check_source
from producer.diagnosis import diagnose
from producer.postgres import public_dsn
from producer.setup import identify_source, stored_state
from producer.teardown import plan_removals
from producer.topics import Topics
from schemas.connectors import stored_connectors
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.kafka import Cluster
from schemas.lsn import Lsn
from schemas.settings import Settings
from schemas.status import PipelineStatus, Status
from walbrook.api.server import ApiServer
from walbrook.preflight import findings
from walbrook.removal import DropPlan, all_removals
from walbrook.terminal import fetch_jars
from walbrook.waiting import all_still_behind
from walbrook.worker.children import start_apply_job, start_node
from walbrook.worker.keeper import Keeper
from walbrook.worker.kernels import load_kernels
from walbrook.worker.lease import Lease
from walbrook.worker.pipeline import Pipeline
from walbrook.worker.pipelines import Pipelines
from walbrook.worker.watcher import Watcher

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_BARRIER_SECONDS = 5


class Supervisor:
    def __init__(self, settings: Settings, *, applies: bool) -> None:
        self.settings = settings
        self.cluster_id: str | None = None
        self._applies = applies
        self._pipelines: Pipelines | None = None
        self._slot_holders: list[Pipeline] = []  # when it last stopped leading
        self._node: KafkaNode | None = None
        self._lease: Lease | None = None
        self._keepers: list[Keeper] = []
        self._wants_drop = threading.Event()
        self._dropped = Future[None]()

    @property
    def pipelines(self) -> Pipelines:
        if self._pipelines is None:
            raise UnreachableError("The worker is still starting. Try again in a moment.")
        return self._pipelines

    @property
    def leader_url(self) -> str | None:
        """None unless this worker stands by."""
        return rival.url if self._lease and (rival := self._lease.rival) else None

    def status_of(self, pipeline: Pipeline) -> PipelineStatus:
        return pipeline.status(next(filter(None, (keeper.problem for keeper in self._keepers)), None))

    def plan_drop(self, pipeline: Pipeline) -> DropPlan:
        settings = pipeline.with_login()
        kafka = self.pipelines.kafka
        removals = (
            all_removals(settings, kafka, self._node)
            if pipeline.is_own
            else plan_removals(settings, kafka, if_claimed=True)
        )
        return DropPlan.of(settings, removals)

    def drop(self, pipeline: Pipeline) -> None:
        """That of the worker's own settings takes the worker with it."""
        if not pipeline.is_own:
            self.pipelines.drop(pipeline.name)
            return
        self.plan_drop(pipeline)  # for its errors
        self._wants_drop.set()
        self._dropped.result()

    def run(self) -> None:
        try:
            with closing(ApiServer(self)), ExitStack() as services:
                kafka = self._start_services(services)
                self.cluster_id, is_first = Topics(kafka).cluster_id(), True
                while not self._lead(kafka, is_first=self._stand_by(kafka) and is_first):
                    is_first = False
                if self._wants_drop.is_set():
                    self._carry_out_drop(kafka)
        except KafkaException as error:
            raise diagnose(error).error() from None
        except KeyboardInterrupt:
            pass
        finally:
            if not self._dropped.done() and not self.leader_url:
                for pipeline in self._slot_holders:
                    self._warn_of_slot(pipeline.settings)

    def _start_services(self, services: ExitStack) -> Cluster:
        settings = self.settings
        _heed(findings(settings, applies=self._applies))
        kafka = cluster_at(settings.kafka, settings) if settings.kafka else None
        try:
            _heed(check_source(settings) if settings.source else [])
        except WalbrookError as fault:
            if not kafka and stored_address(settings.state_folder):
                kafka = self._start_node(services)
            # One source must not keep the pipelines of others from running.
            if not (kafka and stored_connectors(kafka, settings.name).keys() - {settings.name}):
                raise
            log.warning("%s", fault)
        self._jars = [fetch_jars(each, settings) for each in spark_jars(settings)] if self._applies else []
        load_kernels(settings.state_folder)
        # The lock of a local node admits no second worker, so that needs no lease.
        if kafka and settings.kafka:
            self._lease = services.enter_context(closing(Lease(settings, kafka)))
        return kafka or self._start_node(services)

    def _start_node(self, services: ExitStack) -> Cluster:
        self._node = start_node(self.settings, services, lambda: bool(self._slot_holders) or not self.settings.source)
        self._keepers.append(Keeper(self._node.child))
        return cluster_at(self._node.address, self.settings)

    def _stand_by(self, kafka: Cluster) -> bool:
        """Returns once this worker leads. True if it did so at once."""
        if not (leader := self.leader_url):
            return True
        if self.settings.until_caught_up:
            raise UsageError(f"The worker {self.settings.name} runs at {leader} already: use `walbrook wait`.")
        if self.settings.source:
            with suppress(UnreachableError):
                identify_source(self.settings, stored_state(kafka, self.settings.name))
        log.info("Standing by, since the worker %s runs at %s", self.settings.name, leader)
        while self.leader_url:
            time.sleep(_TICK_SECONDS)
        log.info("Taking over")
        return False

    def _lead(self, kafka: Cluster, *, is_first: bool) -> bool:
        """False if another worker took over. A first start ends at a fault that a later one waits out."""
        settings = self.settings
        with ExitStack() as stages:
            pipelines = Pipelines(settings, kafka, gives_up=is_first)
            stages.callback(self._stop_leading, pipelines)
            self._pipelines = pipelines
            while len(pipelines) == 1 and pipelines.own and pipelines.own.is_starting and not self.leader_url:
                self._tend()
                if self._wants_drop.wait(0.05):
                    return True
            self._tend()
            if self._applies:
                self._keepers.append(Keeper(start_apply_job(settings, kafka, self._jars, stages), gives_up=is_first))
                stages.callback(self._keepers.pop)
            what = "pipeline" if pipelines.own else "worker"
            places = f"http://{settings.listen}, Kafka at {kafka}, logs in {settings.state_folder}"
            log.info("The %s %s is running: %s", what, settings.name, places)
            if not len(pipelines):
                log.info("It has no --source, and waits for a POST to /connectors")
            return self._watch()

    def _stop_leading(self, pipelines: Pipelines) -> None:
        self._pipelines = None
        pipelines.close()
        self._slot_holders = [each for each in pipelines if each.has_slot or not each.is_own]

    def _watch(self) -> bool:
        goals: dict[str, Lsn] = {}
        with closing(Watcher()) as watcher:
            while not self._wants_drop.wait(_TICK_SECONDS):
                if self.leader_url:
                    return False
                self._tend()
                is_set = self.settings.until_caught_up and self._set_goals(goals)
                statuses = {pipeline: self.status_of(pipeline) for pipeline in self.pipelines}
                for pipeline, status in statuses.items():
                    pipeline.meter.sample(pipeline.control, status)
                watcher.show(statuses.values())
                if is_set and all_still_behind(Status(pipelines=list(statuses.values())), goals) is None:
                    log.info("The lake has caught up")
                    break
        return True

    def _set_goals(self, goals: dict[str, Lsn]) -> bool:
        try:
            for pipeline in self.pipelines:
                if pipeline.name not in goals and not pipeline.is_halted:
                    goals[pipeline.name] = pipeline.barrier(_BARRIER_SECONDS)
        except UnreachableError:
            return False
        return True

    def _tend(self) -> None:
        if len(self.pipelines) == 1 and (own := self.pipelines.own) and (failure := own.failure):
            raise failure
        for keeper in self._keepers:
            keeper.tend()

    def _carry_out_drop(self, kafka: Cluster) -> None:
        try:
            if self._lease:
                self._lease.close(hands_over=False)
            for removal in all_removals(self.settings, kafka, self._node):
                removal.carry_out()
        except Exception as error:
            self._dropped.set_exception(error)
            raise
        self._dropped.set_result(None)
        log.info("The pipeline %s was dropped; its lake stays", self.settings.name)

    def _warn_of_slot(self, settings: Settings) -> None:
        place = ["--kafka", settings.kafka] if settings.kafka else ["--state", str(settings.state_folder)]
        place += ["--listen", settings.listen] if "listen" in settings.model_fields_set else []
        command = shlex.join(
            ["walbrook", "drop", "--source", public_dsn(settings.dsn), "--name", settings.name, *place]
        )
        log.warning(
            "Stopped. %s in PostgreSQL, so that the next run loses nothing. If there will be none, %s with: %s",
            "Triggers still fill the queue"
            if settings.by_triggers
            else f"The slot {settings.slot_name} still holds WAL",
            "give the same kafka_options, and free it" if settings.kafka_options else "free it",
            command
            if settings.name == self.settings.name
            else f"walbrook drop --pipeline {settings.name}, while it runs",
        )


def _heed(found: list[Finding]) -> None:
    for finding in found:
        if finding.severity is Severity.ERROR:
            raise UsageError(finding.message)
    for finding in found:
        if finding.severity is Severity.WARNING:
            log.warning("%s", finding.message)
