"""The apply job, which serves every pipeline of one worker. This file is the `spark-submit` entry."""

import argparse
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from pyspark import SparkContext

from schemas.connectors import Connector, stored_connectors
from schemas.decoding import compile_decoder
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.kafka import REQUEST_SECONDS, Cluster, client_config, list_topics
from schemas.logs import start_logging
from schemas.names import connectors_topic
from schemas.settings import APPLY_SETTINGS, SIMPLE_SETTINGS, Settings, describe, load_settings
from spark_apply.java_kafka import consumer_options
from spark_apply.pipeline_query import PipelineQuery, sole_writer
from spark_apply.s3 import S3
from spark_apply.session import defaults_for, start_session

_TICK_SECONDS = 1


def run(settings: Settings) -> None:
    if not settings.kafka:
        raise UsageError("The apply job needs to know where Kafka is: give --kafka HOST:PORT.")
    if settings.health_file:
        settings.health_file.unlink(missing_ok=True)
    kafka = Cluster.at(settings.kafka, settings)
    list_topics(kafka)
    consumer_options(kafka, settings.name, settings)  # for its errors
    if settings.is_lake_on_s3:
        S3.of(settings).require_bucket(settings.lake_root)
    with sole_writer(settings, settings.name):
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        threading.Thread(target=compile_decoder, daemon=True).start()  # while Java starts
        spark = start_session(settings.name, defaults_for(settings))
        signal.signal(signal.SIGINT, on_ctrl_c)  # PySpark has put in its own
        queries: dict[str, PipelineQuery] = {}
        for connectors in _connectors_at_each_tick(kafka, settings.name):
            if settings.health_file:
                with suppress(OSError):  # the check then fails, which is the right report
                    settings.health_file.touch()
            for name, query in list(queries.items()):
                if name not in connectors or connectors[name].lake_folder != query.connector.lake_folder:
                    query.stop.set()
                if query.ended.done():
                    queries.pop(name).ended.result()
            for name in connectors.keys() - queries.keys():
                queries[name] = PipelineQuery(spark, settings, kafka, connectors[name])


def _connectors_at_each_tick(kafka: Cluster, worker: str) -> Iterator[dict[str, Connector]]:
    admin, topic = AdminClient(client_config(kafka)), connectors_topic(worker)
    wanted = {TopicPartition(topic, 0): OffsetSpec.latest()}  # type: ignore[no-untyped-call]
    connectors, read_until = dict[str, Connector](), 0
    while True:
        yield connectors | {worker: Connector(worker)}
        with suppress(KafkaException, UnreachableError):
            if admin.list_topics(topic, REQUEST_SECONDS).topics[topic].partitions:
                (answer,) = admin.list_offsets(wanted, request_timeout=REQUEST_SECONDS).values()
                if (end := answer.result().offset) != read_until:
                    connectors, read_until = stored_connectors(kafka, worker), end
                    continue
            else:
                connectors, read_until = {}, 0
        time.sleep(_TICK_SECONDS)


def _exit_at_once(*_: object) -> None:
    """Every commit is atomic, so there is nothing to finish first."""
    if jvm := getattr(SparkContext._gateway, "proc", None):  # left to notice by itself, it would log a failed batch
        jvm.kill()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Applies Walbrook's events to Delta tables.")
    parser.add_argument("--config", type=Path, help="A TOML file of settings.")
    for name in APPLY_SETTINGS:
        parser.add_argument(f"--{name.replace('_', '-')}", help=describe(SIMPLE_SETTINGS[name]))
    flags = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, _exit_at_once)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit_at_once)
    try:
        config = flags.pop("config")
        settings = load_settings(flags, config)
        start_logging(settings)
        run(settings)
    except WalbrookError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
