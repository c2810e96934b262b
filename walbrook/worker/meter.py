"""Rates and estimates, from samples of a pipeline's state."""

import math
import time
from collections import deque
from typing import NamedTuple

from pydantic import BaseModel

from producer.reporting import oldest_queued
from schemas.control import Table
from schemas.control_state import ControlState
from schemas.status import PipelineStatus, TableStatus
from walbrook.worker.probe import Retention

_STEP_SECONDS, _RATE_STEPS, _HISTORY_STEPS = 2, 5, 900


class Moment(BaseModel):
    time: float
    lag_seconds: float
    events_per_second: float


class _Counts(NamedTuple):
    events: float = 0
    size: float = 0
    copied_rows: float = 0


def _counts(table: Table, control: ControlState) -> _Counts:
    position = control.positions[table.id]
    return _Counts(position.events, position.size, sum(copy.rows for copy in table.live_copies.values()))


class Meter:
    def __init__(self) -> None:
        self._samples = deque[tuple[float, dict[int, _Counts]]](maxlen=_RATE_STEPS + 1)
        self._rates: dict[int, _Counts] = {}
        self.history = deque[Moment](maxlen=_HISTORY_STEPS)

    def sample(self, control: ControlState, status: PipelineStatus) -> None:
        now = time.monotonic()
        if control.cut is None or (self._samples and now < self._samples[-1][0] + _STEP_SECONDS):
            return
        self._samples.append((now, {oid: _counts(table, control) for oid, table in control.tables.items()}))
        self._rates = {oid: self._rate_of(oid) for oid in control.tables}
        rate = sum(each.events for each in self._rates.values())
        self.history.append(Moment(time=time.time(), lag_seconds=status.lag_seconds, events_per_second=rate))

    def _rate_of(self, oid: int) -> _Counts:
        (began, earlier), (now, later) = self._samples[0], self._samples[-1]
        first, last = earlier.get(oid, _Counts()), later[oid]
        return _Counts(*(max(new - old, 0) / (now - began or 1) for old, new in zip(first, last, strict=True)))

    def complete(self, status: TableStatus, control: ControlState, retention: Retention | None) -> TableStatus:
        rates = self._rates.get(status.id, _Counts())
        status.events_per_second = round(rates.events, 1)
        if (copy := status.copying) and rates.copied_rows:
            copy.rows_per_second = round(rates.copied_rows)
            if copy.expected_rows:
                copy.seconds_left = round(max(copy.expected_rows - copy.rows, 0) / rates.copied_rows)
        if retention:
            oldest = oldest_queued(control.tables[status.id], control)
            by_age = retention.seconds - (time.time() - oldest.sent_at if oldest else 0)
            room = retention.partition_bytes * len(control.positions[status.id].offsets) - status.queued_bytes
            left = min(by_age, room / rates.size if rates.size else math.inf)
            status.retention_seconds_left = round(max(left, 0)) if math.isfinite(left) else None
        return status
