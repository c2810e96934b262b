"""The pipelines of the worker that leads. Each change is stored in Kafka before it takes effect."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from producer.sink import Sink
from producer.teardown import reset, skip_to
from producer.topics import COMPACTED_CONFIG, Topics
from schemas.connectors import Connector, Target, stored_connectors
from schemas.control_state import dump_record
from schemas.errors import ConflictError, NotFoundError, UsageError, WalbrookError, did_you_mean
from schemas.kafka import REQUEST_SECONDS, Cluster, list_topics
from schemas.lsn import Lsn
from schemas.names import connectors_topic, control_topic
from schemas.settings import Settings
from walbrook.removal import all_removals
from walbrook.worker.admission import admit
from walbrook.worker.connector_config import Config, settings_of
from walbrook.worker.pipeline import Pipeline

log = logging.getLogger(__name__)


class Pipelines:
    def __init__(self, settings: Settings, kafka: Cluster, *, gives_up: bool) -> None:
        self._settings = settings
        self.kafka = kafka
        self._turn = threading.RLock()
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
            raise UsageError(f"The worker has the pipelines {', '.join(sorted(known))}: choose one with --pipeline.")
        if name is None:
            raise NotFoundError("The worker has no pipeline: create a connector, or start it with --source.")
        if name not in known:
            raise NotFoundError(
                f"There is no pipeline {name}: {did_you_mean(name, known, 'GET /connectors lists them.')}"
            )
        return known[name]

    def close(self) -> None:
        with self._turn:
            for pipeline in self:
                pipeline.close()

    def validate(self, config: Config) -> None:
        settings_of(config, self._settings)
        admit(config, self._settings, self.kafka, [each.settings for each in self if each.name != config["name"]])

    def create(self, config: Config, target: Target) -> Pipeline:
        with self._turn:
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
        with self._turn:
            if config["name"] not in self._by_name:
                self.create(config, Target.RUNNING)
                return True
            pipeline = self._connector_named(config["name"])
            if config != pipeline.connector.config:
                self.validate(config)
                self._change(pipeline, replace(pipeline.connector, config=dict(config)))
            return False

    def set_target(self, name: str, target: Target) -> None:
        with self._turn:
            if self[name].connector.target is not target:
                self._change(self[name], replace(self[name].connector, target=target))
                log.info("The pipeline %s is now %s", name, target.lower())

    def restart(self, name: str) -> None:
        with self._turn:
            self[name].restart()

    def move_position(self, name: str, lsn: Lsn | None) -> None:
        """None forgets it."""
        with self._turn:
            if (pipeline := self[name]).connector.target is not Target.STOPPED:
                raise UsageError(
                    f"Offsets change only while a connector is STOPPED: PUT /connectors/{name}/stop first."
                )
            if lsn is not None:
                skip_to(pipeline.with_login(), self.kafka, lsn)
            elif self._may_have_slot(name):
                reset(pipeline.with_login(), self.kafka, for_good=False)

    def _may_have_slot(self, name: str) -> bool:
        """The control topic is made first. Without it, a slot of the pipeline's name is someone else's."""
        return control_topic(name) in list_topics(self.kafka)

    def delete(self, name: str, *, keeps_slot: bool) -> None:
        with self._ending(name) as pipeline:
            if not keeps_slot and self._may_have_slot(name):
                try:
                    reset(pipeline.with_login(), self.kafka, for_good=True)
                except WalbrookError as error:
                    raise ConflictError(f"Its slot cannot be freed. {error} Or add ?keep_slot=true.") from None

    def drop(self, name: str) -> None:
        with self._ending(name) as pipeline:
            for removal in all_removals(pipeline.with_login(), self.kafka):
                removal.carry_out()

    @contextmanager
    def _ending(self, name: str) -> Iterator[Pipeline]:
        """If its clean-up fails, the connector stays, stopped, so that nobody forgets its slot."""
        with self._turn:
            pipeline = self._connector_named(name)
            self._change(pipeline, replace(pipeline.connector, target=Target.STOPPED))
            yield pipeline
            self._store(name, None)
            self._by_name = {each.name: each for each in self if each is not pipeline}
            pipeline.close()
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
