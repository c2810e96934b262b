"""PostgreSQL to Kafka."""
