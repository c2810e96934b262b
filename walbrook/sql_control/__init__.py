"""The schema `walbrook` in the source, through which SQL can drive a pipeline."""
