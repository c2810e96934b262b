"""The options of Spark's Kafka client, which is Java's. They follow from those of librdkafka."""

import json
from pathlib import Path

from schemas.errors import UsageError
from schemas.kafka import Cluster
from schemas.references import resolve_all
from schemas.settings import Settings

_SAME = {
    "security.protocol": "security.protocol",
    "sasl.mechanism": "sasl.mechanism",
    "sasl.mechanisms": "sasl.mechanism",
    "client.id": "client.id",
    "client.rack": "client.rack",
    "ssl.key.password": "ssl.key.password",
    "ssl.endpoint.identification.algorithm": "ssl.endpoint.identification.algorithm",
}
# Given as text, so that executors need no files.
_PEM = {"ca": "truststore.certificates", "certificate": "keystore.certificate.chain", "key": "keystore.key"}
_LOGIN_MODULES = {"PLAIN": "plain.PlainLoginModule", "SCRAM": "scram.ScramLoginModule"}


def consumer_options(kafka: Cluster, pipeline: str, settings: Settings) -> dict[str, str]:
    options = {
        "bootstrap.servers": kafka.address,
        # With a fixed group, executors reuse their consumers.
        "group.id": f"{pipeline}.reader",
        "isolation.level": "read_committed",
        "allow.auto.create.topics": "false",
        "enable.metrics.push": "false",
        "max.poll.records": "20000",
        "fetch.max.wait.ms": "10",
        "receive.buffer.bytes": "-1",
    }
    options |= _security(kafka) | resolve_all(settings.spark_kafka_options)
    return {f"kafka.{name}": value for name, value in options.items()} | {"kafkaConsumer.pollTimeoutMs": "30000"}


def _security(kafka: Cluster) -> dict[str, str]:
    given = kafka.options
    options = {theirs: given[ours] for ours, theirs in _SAME.items() if ours in given}
    if options.get("ssl.endpoint.identification.algorithm") == "none":
        options["ssl.endpoint.identification.algorithm"] = ""
    for ours, theirs in _PEM.items():
        path = given.get(f"ssl.{ours}.location")
        if pem := given.get(f"ssl.{ours}.pem") or (path and _read(path)):
            options |= {f"ssl.{theirs}": pem, f"ssl.{theirs.partition('.')[0]}.type": "PEM"}
    if module := _LOGIN_MODULES.get(options.get("sasl.mechanism", "").upper()[:5]):
        user, password = (
            json.dumps(given.get(f"sasl.{part}", ""), ensure_ascii=False) for part in ("username", "password")
        )
        options["sasl.jaas.config"] = (
            f"org.apache.kafka.common.security.{module} required username={user} password={password};"
        )
    return options


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError, UnicodeDecodeError:
        raise UsageError(f"Spark's Kafka client cannot use {path}: give one PEM file in kafka_options.") from None
