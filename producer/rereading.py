"""Sends rows again as they are at a cut: those of touches, and those whose keys are open under a `where`.

They are read under a snapshot that is true just there (alignment.py). So each event is as exact as one from the WAL,
and none is sent while the stream is behind.
"""

import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psycopg

from producer.follower import Follower
from producer.postgres import is_outage, without_values
from producer.registry import Registry
from producer.router import Router
from producer.row_reader import RowReader, TableBusyError
from producer.touches import read_keys, touch_file
from schemas.control import Touch
from schemas.lsn import Lsn
from schemas.settings import Settings

log = logging.getLogger(__name__)

_BATCH_KEYS = 5000


def _next_touch(follower: Follower) -> Touch | None:
    return next((touch for touch in follower.table.touches if not touch.error), None)


class Rereader:
    def __init__(self, settings: Settings, registry: Registry, router: Router, reader: RowReader) -> None:
        self._settings = settings
        self._registry = registry
        self._router = router
        self._reader = reader
        self._files: set[Path] = set()

    @property
    def wanted_tables(self) -> set[int]:
        return {
            key
            for key, each in self._registry.followers.items()
            if (each.open_keys or _next_touch(each)) and not (each.refusals or each.notes.stop)
        }

    def send(self, tables: Collection[int], lsn: Lsn) -> None:
        """Call when every change to these tables before `lsn` has been sent, and no other."""
        # Live changes wait for this, so touches get at most half of the time.
        deadline = time.monotonic() + self._settings.cut_interval / 2
        for follower in map(self._registry.followers.__getitem__, self.wanted_tables.intersection(tables)):
            if follower.is_settled_at(lsn):
                with suppress(TableBusyError):
                    self._send_table(follower, lsn, deadline)

    def _send_table(self, follower: Follower, lsn: Lsn, deadline: float) -> None:
        try:
            with self._reader.reading(follower):
                keys = sorted(follower.open_keys)
                for start in range(0, len(keys), _BATCH_KEYS):
                    self._reader.send_keys(follower, keys[start : start + _BATCH_KEYS])
                follower.open_keys.clear()
                if touch := _next_touch(follower):
                    self._advance(follower, touch, lsn, deadline)
        except psycopg.Error as error:
            if is_outage(error):
                raise
            if follower.open_keys:
                follower.renew(f"rows that entered its `where` could not be read ({without_values(error)})")
            elif touch := _next_touch(follower):
                self._update(follower, replace(touch, error=f"Its rows could not be read ({without_values(error)})."))

    def _advance(self, follower: Follower, touch: Touch, lsn: Lsn, deadline: float) -> None:
        path, count = touch_file(self._settings, follower.table.id, touch.id), 1
        self._files.add(path)
        if touch.key != follower.table.shape.key or not path.exists():
            cause = "The table's key changed" if path.exists() else "Its keys are not in this worker's state folder"
            self._update(follower, replace(touch, error=f"{cause}: touch the rows again."))
            return
        if touch.offset is None:
            self._router.send_marker(follower, "touch_start", self._reader.next_facts(1, touch.id)[0])
            self._update(follower, touch := replace(touch, offset=0))
        while touch.sent < touch.rows and (count == 1 or time.monotonic() < deadline):
            keys, offset = read_keys(path, touch.offset or 0, count)
            if not keys:
                self._update(follower, replace(touch, error="The file of its keys ends early: touch the rows again."))
                return
            self._reader.send_keys(follower, keys, touch.id)
            self._update(follower, touch := replace(touch, sent=touch.sent + len(keys), offset=offset))
            count = min(2 * len(keys), _BATCH_KEYS)
        if touch.sent == touch.rows:
            self._router.send_marker(follower, "touch_end", self._reader.next_facts(1, touch.id)[0])
            others = tuple(each for each in follower.table.touches if each.id != touch.id)
            follower.table = replace(follower.table, touches=others, touched_until=lsn)

    def _update(self, follower: Follower, touch: Touch) -> None:
        if touch.error:
            log.warning("A touch of %s was given up. %s", follower, touch.error)
        touches = tuple(touch if each.id == touch.id else each for each in follower.table.touches)
        follower.table = replace(follower.table, touches=touches)

    def sweep(self) -> None:
        """Call after a cut. Deletes the files of the touches that it has stored as over."""
        needed = {
            touch_file(self._settings, key, touch.id)
            for key, follower in self._registry.followers.items()
            for touch in follower.table.touches
            if not touch.error
        }
        for path in self._files - needed:
            path.unlink(missing_ok=True)
        self._files = needed
