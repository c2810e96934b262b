"""The process behind `run` and `produce`: its pipelines, its children, and its turn as the leader."""
