"""What both stages agree on: events, control records, the type map, names and settings."""
