"""Compares one version of a lake table with one snapshot of its source."""
