"""What Kafka holds, as any consumer sees it."""

from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, KafkaError, TopicPartition

from schemas.kafka import Cluster, list_topics, new_consumer


def messages_in(kafka, topic):
    """Of its first partition."""
    with closing(new_consumer(Cluster(kafka), "test")) as consumer:
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
        while not (message := consumer.poll(60)).error():
            yield message
        assert message.error().code() == KafkaError._PARTITION_EOF


def all_bytes(kafka, prefix):
    topics = [topic for topic in list_topics(Cluster(kafka)) if topic.startswith(prefix)]
    assert topics
    return b"".join(
        (each.key() or b"") + (each.value() or b"") for topic in topics for each in messages_in(kafka, topic)
    )
