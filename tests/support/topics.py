"""What Kafka holds, as any consumer sees it."""

from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient

from schemas.kafka import Cluster, client_config, new_consumer


def messages_in(kafka, topic, partition=0):
    with closing(new_consumer(Cluster(kafka), "test")) as consumer:
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING)])
        while not (message := consumer.poll(60)).error():
            yield message
        assert message.error().code() == KafkaError._PARTITION_EOF


def all_bytes(kafka, prefix):
    topics = AdminClient(client_config(Cluster(kafka))).list_topics(timeout=60).topics
    places = [(name, n) for name, topic in topics.items() if name.startswith(prefix) for n in topic.partitions]
    assert places
    return b"".join((each.key() or b"") + (each.value() or b"") for at in places for each in messages_in(kafka, *at))
