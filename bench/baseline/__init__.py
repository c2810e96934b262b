"""The rival: Debezium on Kafka Connect, and a Spark job that windows and MERGEs."""
