"""PostgreSQL text values to Avro, a batch at a time, in compiled code."""
