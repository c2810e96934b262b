"""The pipelines of the worker that leads. Each change is stored in Kafka before it takes effect."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from producer.setup import stored_state
from producer.sink import Sink
from producer.teardown import plan_removals, reset, skip_to
from producer.topics import COMPACTED_CONFIG, Topics
from schemas.connectors import Connector, Target, stored_connectors
from schemas.control_state import dump_record
from schemas.errors import ConflictError, NotFoundError, UnreachableError, UsageError, WalbrookError
from schemas.kafka import REQUEST_SECONDS, Cluster
from schemas.lsn import Lsn
from schemas.names import connectors_topic
from schemas.settings import Settings
from schemas.wording import did_you_mean
from walbrook.sql_control.schema import forget_pipeline
from walbrook.worker.admission import admit
from walbrook.worker.connector_config import Config
from walbrook.worker.pipeline import Pipeline

log = logging.getLogger(__name__)


class Pipelines:
    def __init__(self, settings: Settings, kafka: Cluster, *, gives_up: bool) -> None:
        self._settings = settings
        self.kafka = kafka
        self._turn = threading.RLock()
        self._is_closed = False
        if not settings.source and (forgotten := stored_state(kafka, settings.name).pipeline):
            raise UsageError(
                f"The pipeline {forgotten.name} follows the database {forgotten.database}, and its slot holds WAL: "
                "give its --source, or `walbrook drop` it."
            )
        stored = stored_connectors(kafka, settings.name)
        own = stored.pop(settings.name, Connector(settings.name))
        # Replaced whole, so that readers need no lock.
        self._by_name = {name: Pipeline(connector, settings, kafka) for name, connector in stored.items()}
        self.own = Pipeline(own, settings, kafka, gives_up=gives_up and not stored) if settings.source else None
        self._by_name |= {own.name: self.own} if self.own else {}

    def __iter__(self) -> Iterator[Pipeline]:
        return iter(sorted(self._by_name.values(), key=lambda each: each.name))

    def __len__(self) -> int:
        return len(self._by_name)

    def __getitem__(self, name: str | None) -> Pipeline:
        """With no name, the only one."""
        known = self._by_name
        if name is None and len(known) == 1:
            return next(iter(known.values()))
        if name is None and known:
            names = ", ".join(sorted(known))
            raise UsageError(f"The worker has the pipelines {names}: choose one with --pipeline, or pipeline=NAME.")
        if name is None:
            raise NotFoundError("The worker has no pipeline: create a connector, or start it with --source.")
        if name not in known:
            raise NotFoundError(
                f"There is no pipeline {name}: {did_you_mean(name, known, 'GET /connectors lists them.')}"
            )
        return known[name]

    def close(self) -> None:
        with self._turn:
            self._is_closed = True
            for pipeline in self:
                pipeline.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._turn:
            if self._is_closed:
                raise UnreachableError("This worker has stopped leading: try again.")
            yield

    def validate(self, config: Config) -> None:
        admit(config, self._settings, self.kafka, self)

    def create(self, config: Config, target: Target) -> Pipeline:
        with self._changing():
            if config.get("name") in self._by_name:
                raise ConflictError(f"The connector {config['name']} exists already: change it with PUT.")
            self.validate(config)
            connector = Connector(config["name"], dict(config), target)
            self._store(connector.name, connector)
            self._by_name = self._by_name | {connector.name: Pipeline(connector, self._settings, self.kafka)}
            log.info("The pipeline %s was created", connector.name)
            return self[connector.name]

    def configure(self, config: Config) -> bool:
        """Whether it is new."""
        with self._changing():
            if config["name"] not in self._by_name:
                self.create(config, Target.RUNNING)
                return True
            pipeline = self._connector_named(config["name"])
            if config != pipeline.connector.config:
                self.validate(config)
                self._change(pipeline, replace(pipeline.connector, config=dict(config)))
            return False

    def amend(self, name: str, changes: Mapping[str, str | None]) -> None:
        with self._changing():
            merged = {**self._connector_named(name).connector.config, **changes, "name": name}
            self.configure({key: value for key, value in merged.items() if value is not None})

    def set_target(self, name: str, target: Target) -> None:
        with self._changing():
            if self[name].connector.target is not target:
                self._change(self[name], replace(self[name].connector, target=target))
                log.info("The pipeline %s is now %s", name, target.lower())

    def restart(self, name: str) -> None:
        with self._changing():
            self[name].restart()

    def move_position(self, name: str, lsn: Lsn | None) -> None:
        """None forgets it."""
        with self._changing():
            if (pipeline := self[name]).connector.target is not Target.STOPPED:
                raise UsageError(
                    f"Offsets change only while a connector is STOPPED: PUT /connectors/{name}/stop first."
                )
            if lsn is not None:
                skip_to(pipeline.with_login(), self.kafka, lsn)
            else:
                reset(name, pipeline.with_login, self.kafka, for_good=False)

    def delete(self, name: str, *, keeps_slot: bool) -> None:
        with self._ending(name) as pipeline:
            if not keeps_slot:
                try:
                    reset(name, pipeline.with_login, self.kafka, for_good=True)
                except WalbrookError as error:
                    raise ConflictError(
                        f"It is stopped, but its slot cannot be freed. {error} Or add ?keep_slot=true."
                    ) from None

    def drop(self, name: str) -> None:
        with self._ending(name) as pipeline:
            for removal in plan_removals(pipeline.with_login(), self.kafka, if_claimed=True):
                removal.carry_out()

    @contextmanager
    def _ending(self, name: str) -> Iterator[Pipeline]:
        """If its clean-up fails, the connector stays, stopped, so that nobody forgets its slot."""
        with self._changing():
            pipeline = self._connector_named(name)
            self._change(pipeline, replace(pipeline.connector, target=Target.STOPPED))
            yield pipeline
            self._store(name, None)
            self._by_name = {each.name: each for each in self if each is not pipeline}
            pipeline.close()
            with suppress(WalbrookError):
                forget_pipeline(pipeline.with_login())
            log.info("The pipeline %s was deleted; its lake stays", name)

    def _connector_named(self, name: str) -> Pipeline:
        if self[name].is_own:
            raise UsageError(
                f"The worker's own settings make the pipeline {name}: change those, or `walbrook drop` it."
            )
        return self[name]

    def _change(self, pipeline: Pipeline, connector: Connector) -> None:
        self._store(connector.name, connector)
        pipeline.change_to(connector)

    def _store(self, name: str, connector: Connector | None) -> None:
        topic = connectors_topic(self._settings.name)
        Topics(self.kafka, self._settings.replication_factor).ensure([topic], 1, COMPACTED_CONFIG)
        with closing(Sink(self.kafka, REQUEST_SECONDS, threading.Event())) as sink:
            sink.send(topic, name.encode(), dump_record(connector) if connector else None, 0)
            sink.flush()
