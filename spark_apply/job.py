"""The apply job: a Structured Streaming query on the control topic. This file is the `spark-submit` entry."""

import argparse
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException
from filelock import FileLock, Timeout
from pyspark.errors import StreamingQueryException
from pyspark.sql import DataFrame, SparkSession

from schemas.decoding import compile_decoder
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.kafka import list_topics
from schemas.names import control_topic
from schemas.settings import SIMPLE_SETTINGS, Settings, load_settings
from spark_apply.scheduler import MissedRecordsError, Scheduler
from spark_apply.session import consumer_options, start_session

log = logging.getLogger("spark_apply.job")

_TICK_SECONDS = 0.5
_LOCK_SECONDS = 10


def run(settings: Settings) -> None:
    if not settings.kafka:
        raise UsageError("The apply job needs to know where Kafka is: give --kafka HOST:PORT.")
    list_topics(settings.kafka)
    with _sole_writer(settings):
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        threading.Thread(target=compile_decoder, daemon=True).start()  # while Java starts
        spark = start_session(settings.name)
        signal.signal(signal.SIGINT, on_ctrl_c)  # PySpark has put in its own
        while True:
            with suppress(UnreachableError):
                if control_topic(settings.name) in list_topics(settings.kafka):
                    _follow_control_topic(spark, settings, settings.kafka)
            time.sleep(_TICK_SECONDS)


@contextmanager
def _sole_writer(settings: Settings) -> Iterator[None]:
    """A local disk does not make Delta's commits exclusive across processes."""
    root = Path(settings.lake_root)
    try:
        root.mkdir(parents=True, exist_ok=True)
        held = FileLock(root / f".{settings.name}.lock").acquire(_LOCK_SECONDS)
    except Timeout:
        raise UsageError(
            f"Another apply job of the pipeline {settings.name} is writing {root}: stop it first."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot write the lake at {root} ({error.strerror}): correct --lake.") from None
    with held:
        yield


def _follow_control_topic(spark: SparkSession, settings: Settings, kafka: str) -> None:
    """The topic is compacted and Delta knows the progress, so each start reads it whole and keeps no checkpoint."""
    with closing(Scheduler(spark, settings, kafka)) as scheduler:

        def take_batch(records: DataFrame, _: int) -> None:
            scheduler.take_records((key.decode(), value) for key, value in records.collect())

        query = (
            spark.readStream.format("kafka")
            .options(
                subscribe=control_topic(settings.name),
                startingOffsets="earliest",
                **consumer_options(kafka, settings.name),
            )
            .load()
            .select("key", "value")
            .writeStream.queryName(f"walbrook-{settings.name}")
            .foreachBatch(take_batch)
            .start()
        )
        try:
            while query.isActive:
                time.sleep(_TICK_SECONDS)
                scheduler.advance()  # retries need no new record
            query.awaitTermination()
        # confluent-kafka turns a fatal error into a SystemError if a delivery report follows it.
        except (StreamingQueryException, KafkaException, SystemError, MissedRecordsError) as error:
            log.warning("Following the control topic failed, and starts over: %s", error)
            query.stop()


def _exit_at_once(*_: object) -> None:
    """Every commit is atomic, so there is nothing to finish first. Spark's JVM follows its Python process."""
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Applies a Walbrook pipeline's events to Delta tables.")
    parser.add_argument("--config", type=Path, help="A TOML file of settings.")
    for name in ("kafka", "lake", "name", "apply_threads", "lake_history"):
        parser.add_argument(f"--{name.replace('_', '-')}", help=SIMPLE_SETTINGS[name].description)
    flags = vars(parser.parse_args())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("py4j").setLevel(logging.WARNING)
    logging.getLogger("librdkafka").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTERM, _exit_at_once)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit_at_once)
    try:
        config = flags.pop("config")
        run(load_settings(flags, config))
    except WalbrookError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
