"""`capture = "trigger"`: triggers queue the keys of changed rows, and the producer reads those rows."""
