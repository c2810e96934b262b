"""The form of a line in the log, in both stages."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from schemas.settings import Settings
from schemas.wording import printable

# Of the pipeline that this thread works for.
pipeline_name = ContextVar[str | None]("pipeline_name", default=None)


class LogFormatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        pipeline = getattr(record, "pipeline", pipeline_name.get())
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._settings.log_format == "json":
            fields = {"time": datetime.fromtimestamp(record.created, UTC).isoformat(), "level": record.levelname}
            fields |= {"logger": record.name, "message": record.getMessage()}
            return json.dumps(
                fields | {key: value for key, value in (("pipeline", pipeline), ("trace", trace)) if value}
            )
        label = "" if pipeline in (None, self._settings.name) else f"[{pipeline}] "
        line = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {label}{printable(record.getMessage())}"
        return f"{line}\n{trace}" if trace else line


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: while progress bars show, Rich puts its own stream here.
        print(self.format(record), file=sys.stderr, flush=True)


def start_logging(settings: Settings) -> None:
    handler = _Handler()
    handler.setFormatter(LogFormatter(settings))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("walbrook", "producer", "spark_apply"):
        logging.getLogger(package).setLevel(logging.INFO)
    # It reports every failed attempt to connect; we say once that Kafka is away.
    logging.getLogger("librdkafka").setLevel(logging.CRITICAL)
