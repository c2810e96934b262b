"""The side of `verify` and `versions` that runs beside the producer."""
