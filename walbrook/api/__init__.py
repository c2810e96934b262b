"""A worker's HTTP interface: Kafka Connect's API, that of the commands, metrics and the status page."""
