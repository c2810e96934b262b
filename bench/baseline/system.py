"""Debezium on a standalone Kafka Connect worker, tuned for throughput, and the MERGE job."""

import os
import sys
from pathlib import Path

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec
from psycopg.conninfo import conninfo_to_dict

from bench.baseline.registry import Registry
from bench.spark_script import DEBEZIUM, jars_of, spark_environment, write_plainly
from bench.system import Services, System
from infra.jars import JarSet
from infra.java import find_java
from infra.processes import LOOPBACK, Child, free_port
from producer.postgres import Connection

_CONNECT = JarSet("Connect", ("org.apache.kafka:connect-runtime:4.4.0", "org.slf4j:slf4j-simple:1.7.36"), True)
_AVRO = JarSet("Avro", ("io.apicurio:apicurio-registry-utils-converter:2.6.13.Final",), True)
_JAVA_OPTIONS = ("-Xms256m", "-Xmx2g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
_WORKER = {
    "plugin.discovery": "service_load",
    "offset.storage.file.filename": "offsets",
    "producer.compression.type": "lz4",
    "producer.batch.size": 512 << 10,
    "producer.linger.ms": 20,
    "producer.buffer.memory": 128 << 20,
    "producer.enable.idempotence": "true",
    "producer.max.in.flight.requests.per.connection": 5,
}
# What Walbrook chooses by itself.
_FOR_LARGE_ROWS = {
    "producer.override.compression.type": "zstd",
    "producer.override.compression.zstd.level": 1,
    "producer.override.batch.size": 4_000_000,
    "producer.override.max.request.size": 4_000_000,
    "topic.creation.default.max.message.bytes": 4 << 20,
}
_CONNECTOR = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "plugin.name": "pgoutput",
    "schema.include.list": "public",
    "message.prefix.exclude.list": ".*",  # Walbrook writes some into the same WAL
    "max.batch.size": 4096,
    "max.queue.size": 16384,
    "poll.interval.ms": 20,
    "snapshot.fetch.size": 10240,
    "tombstones.on.delete": "false",
    "extended.headers.enabled": "false",
    "topic.creation.default.partitions": 1,
    "topic.creation.default.replication.factor": 1,
    # The row and its operation, without the envelope.
    "transforms": "flat",
    "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.flat.delete.tombstone.handling.mode": "rewrite",
    "transforms.flat.add.fields": "op",
}
_CONVERTER = {
    "": "io.apicurio.registry.utils.converter.AvroConverter",
    ".apicurio.registry.auto-register": "true",
    ".apicurio.registry.as-confluent": "true",
    ".apicurio.registry.headers.enabled": "false",
    ".apicurio.registry.dereference-schema": "true",
    ".apicurio.registry.check-period-ms": 86_400_000,
}
# Back to back, the job's fixed costs would take the cores from Debezium.
_BULK_TRIGGER_SECONDS = 10


class Baseline(System):
    title = "Baseline"

    def __init__(self, services: Services, source: Connection) -> None:
        super().__init__(services, source)
        self._registry = Registry(self.home / "schemas")
        self._class_path = os.pathsep.join(f"{jars_of(jars)}/*" for jars in (_CONNECT, DEBEZIUM, _AVRO))
        self._snapshot_mode = "initial"

    def _launch_capture(self) -> Child:
        converter = _CONVERTER | {".apicurio.registry.url": self._registry.url}
        worker = _WORKER | {f"{side}.converter{key}": converter[key] for side in ("key", "value") for key in converter}
        worker |= {"bootstrap.servers": self.services.kafka, "listeners": f"http://{LOOPBACK}:{free_port()}"}
        login = conninfo_to_dict(self.services.dsn)
        connector = _CONNECTOR | dict.fromkeys(("name", "topic.prefix", "slot.name", "publication.name"), self.name)
        connector |= {f"database.{key}": login[key] for key in ("port", "user", "password", "dbname")}
        connector |= {"database.hostname": login["host"], "snapshot.mode": self._snapshot_mode}
        connector |= _FOR_LARGE_ROWS if self.has_large_rows else {}
        files = {"worker.properties": worker, "connector.properties": connector}
        for name, properties in files.items():
            (self.home / name).write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        java = [find_java(), *_JAVA_OPTIONS, "-cp", self._class_path, "org.apache.kafka.connect.cli.ConnectStandalone"]
        return Child("Kafka Connect", [*java, *files], self.home / "connect.log", cwd=self.home)

    def _launch_apply(self, *, bulk: bool) -> Child:
        job, trigger = Path(__file__).with_name("job.py"), _BULK_TRIGGER_SECONDS * bulk
        command = [sys.executable, "-P", str(job), self.services.kafka, self.name, str(trigger)]
        return Child("The MERGE job", command, self.home / "job.log", env=spark_environment(self.home), cwd=self.home)

    def start_loaded(self, table: str, rows: int) -> None:
        write_plainly(self.home, self.services.dsn, self.lake / "public" / table)
        self._snapshot_mode = "no_data"
        self.start()
        self.until(self.streaming_since)

    def has_copied(self) -> bool:
        return bool(self.streaming_since() and self.captured())

    def captured(self) -> int:
        ends = {TopicPartition(topic, 0): OffsetSpec.latest() for topic in self.topics()}
        try:
            return sum(end.result().offset for end in self.admin.list_offsets(ends).values()) if ends else 0
        except KafkaException:  # a new topic has no leader yet
            return 0

    def close(self) -> None:
        super().close()
        self._registry.close()
