"""Kafka to Delta."""
