"""Local Kafka, PostgreSQL and jars."""
