"""The status, as Prometheus's metrics. One that is not known just now has no sample."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from schemas.errors import UnreachableError
from schemas.lsn import parse_lsn
from schemas.status import PipelineState, PipelineStatus, TableState, TableStatus
from walbrook.api.worker import ThisWorker, Worker

router = APIRouter()


@dataclass(frozen=True)
class Measure[Subject]:
    name: str
    meaning: str
    read: Callable[[Subject], float | Mapping[str, float | None] | None]
    label: str | None = None  # whose values are the keys of what `read` gives

    def family(self, labels: list[str], subjects: Iterable[tuple[list[str], Subject]]) -> Metric:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        family = kind(self.name, self.meaning, labels=[*labels, *filter(None, [self.label])])
        for names, subject in subjects:
            found = self.read(subject)
            for last, value in found.items() if isinstance(found, Mapping) else [(None, found)]:
                if value is not None:
                    family.add_metric([*names, *filter(None, [last])], value)
        return family


def _field(subject: type[Any], name: str, field: str) -> Measure[Any]:
    return Measure(name, subject.model_fields[field].description, lambda status: getattr(status, field))


def _of_copy(name: str, meaning: str, field: str) -> Measure[TableStatus]:
    return Measure(name, meaning, lambda table: getattr(table.copying, field, None))


def _positions(pipeline: PipelineStatus) -> dict[str, float | None]:
    texts = {"written": pipeline.written_lsn, "flushed": pipeline.cut_lsn, "applied": pipeline.applied_lsn}
    return {name: parse_lsn(text) for name, text in (texts | {"confirmed": pipeline.confirmed_lsn}).items() if text}


def _failures(status: PipelineStatus | TableStatus) -> dict[str, float | None]:
    return {status.problem.code: status.problem.failures} if status.problem else {}


OF_WORKER: list[Measure[Worker]] = [
    Measure("walbrook_worker_leading", "1 unless it stands by.", lambda worker: not worker.leader_url),
]
OF_PIPELINE: list[Measure[PipelineStatus]] = [
    Measure("walbrook_pipeline_state", "1 for its state.", lambda p: {s: s is p.state for s in PipelineState}, "state"),
    Measure("walbrook_pipeline_failures", "Failures in a row, by the last one's code.", _failures, "code"),
    Measure("walbrook_pipeline_lsn", "Its written, flushed, applied and confirmed positions.", _positions, "position"),
    _field(PipelineStatus, "walbrook_pipeline_held_wal_bytes", "held_wal_bytes"),
    _field(PipelineStatus, "walbrook_pipeline_unread_wal_bytes", "unread_wal_bytes"),
    _field(PipelineStatus, "walbrook_pipeline_queue_keys", "queue_depth"),
    _field(PipelineStatus, "walbrook_pipeline_queue_age_seconds", "queue_age_seconds"),
    _field(PipelineStatus, "walbrook_pipeline_lag_seconds", "lag_seconds"),
]
OF_TABLE: list[Measure[TableStatus]] = [
    Measure("walbrook_table_state", "1 for its state.", lambda t: {s: s is t.state for s in TableState}, "state"),
    Measure("walbrook_table_failures", "Failures in a row, by the last one's code.", _failures, "code"),
    _field(TableStatus, "walbrook_table_rows", "rows"),
    _field(TableStatus, "walbrook_table_events_total", "events"),
    _field(TableStatus, "walbrook_table_lag_seconds", "lag_seconds"),
    _field(TableStatus, "walbrook_table_queued_events", "queued_events"),
    _field(TableStatus, "walbrook_table_queued_bytes", "queued_bytes"),
    _field(TableStatus, "walbrook_table_retention_left_seconds", "retention_seconds_left"),
    _field(TableStatus, "walbrook_table_rescued_values", "rescued_values"),
    _field(TableStatus, "walbrook_table_copies_total", "copies"),
    _of_copy("walbrook_table_copy_rows", "Rows that its copy has read.", "rows"),
    _of_copy("walbrook_table_copy_expected_rows", "The planner's estimate of that copy's rows.", "expected_rows"),
    _of_copy("walbrook_table_copy_bytes", "The size in Kafka of what its copy has read.", "bytes"),
    _of_copy("walbrook_table_copy_left_seconds", "Estimated time until its copy has read all.", "seconds_left"),
]


@dataclass(frozen=True)
class _Collector:
    worker: Worker

    def collect(self) -> Iterator[Metric]:
        pipelines: list[PipelineStatus] = []
        with suppress(UnreachableError):
            pipelines = list(map(self.worker.status_of, self.worker.pipelines))
        tables = [([pipeline.name, str(table)], table) for pipeline in pipelines for table in pipeline.tables]
        yield from (each.family(["worker"], [([self.worker.settings.name], self.worker)]) for each in OF_WORKER)
        yield from (each.family(["pipeline"], (([p.name], p) for p in pipelines)) for each in OF_PIPELINE)
        yield from (each.family(["pipeline", "table"], tables) for each in OF_TABLE)


@router.get("/metrics")
def metrics(worker: ThisWorker) -> Response:
    """For Prometheus. A worker that stands by reports no pipelines."""
    return Response(generate_latest(_Collector(worker)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
