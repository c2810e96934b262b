"""One pipeline in the apply job: a Structured Streaming query on its control topic."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException
from filelock import FileLock, Timeout
from pyspark.errors import StreamingQueryException
from pyspark.sql import DataFrame, SparkSession

from schemas.connectors import Connector
from schemas.errors import UnreachableError, UsageError
from schemas.kafka import Cluster, list_topics
from schemas.logs import pipeline_name
from schemas.names import control_topic
from schemas.settings import Settings
from spark_apply.java_kafka import consumer_options
from spark_apply.scheduler import MissedRecordsError, Scheduler

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_LOCK_SECONDS = 10


@contextmanager
def sole_writer(settings: Settings, pipeline: str) -> Iterator[None]:
    """A local disk does not make Delta's commits exclusive across processes. S3's conditional writes do."""
    if settings.is_lake_on_s3:
        yield
        return
    root = Path(settings.lake_root)
    try:
        root.mkdir(parents=True, exist_ok=True)
        held = FileLock(root / f".{pipeline}.lock").acquire(_LOCK_SECONDS)
    except Timeout:
        raise UsageError(f"Another apply job of the pipeline {pipeline} is writing {root}: stop it first.") from None
    except OSError as error:
        raise UsageError(f"Cannot write the lake at {root} ({error.strerror}): correct --lake.") from None
    with held:
        yield


class PipelineQuery:
    def __init__(self, spark: SparkSession, settings: Settings, kafka: Cluster, connector: Connector) -> None:
        self._spark = spark
        self._settings = settings
        self._kafka = kafka
        self.connector = connector
        self.stop = threading.Event()
        self.ended = Future[None]()
        threading.Thread(target=self._run, name=connector.name, daemon=True).start()

    def _run(self) -> None:
        pipeline_name.set(self.connector.name)
        try:
            if self.connector.name == self._settings.name:  # the job holds that lock from its start
                self._keep_following()
            while not self.stop.is_set():
                self._follow_under_lock()
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    def _follow_under_lock(self) -> None:
        try:
            with sole_writer(self._settings, self.connector.name):
                self._keep_following()
        except UsageError as error:
            log.warning("%s", error)
            self.stop.wait(_LOCK_SECONDS)

    def _keep_following(self) -> None:
        while not self.stop.is_set():
            with suppress(UnreachableError):
                if control_topic(self.connector.name) in list_topics(self._kafka):
                    self._follow()
            self.stop.wait(_TICK_SECONDS)

    def _follow(self) -> None:
        """The topic is compacted and Delta knows the progress, so each start reads it whole and keeps no checkpoint."""
        name = self.connector.name
        with closing(Scheduler(self._spark, self._settings, self._kafka, self.connector)) as scheduler:

            def take_batch(records: DataFrame, _: int) -> None:
                scheduler.take_records((key.decode(), value) for key, value in records.collect())

            options = consumer_options(self._kafka, name, self._settings)
            query = (
                self._spark.readStream.format("kafka")
                .options(subscribe=control_topic(name), startingOffsets="earliest", **options)
                .load()
                .select("key", "value")
                .writeStream.queryName(f"walbrook-{name}")
                .foreachBatch(take_batch)
                .start()
            )
            log.info("Applying the pipeline %s", name)
            try:
                while query.isActive:
                    if self.stop.wait(_TICK_SECONDS):
                        query.stop()
                        return
                    scheduler.advance()  # retries need no new record
                query.awaitTermination()
            # confluent-kafka turns a fatal error into a SystemError if a delivery report follows it.
            except (StreamingQueryException, KafkaException, SystemError, MissedRecordsError) as error:
                log.warning("Following the control topic failed, and starts over: %s", error)
                query.stop()
