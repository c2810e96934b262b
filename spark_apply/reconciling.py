"""Takes a new copy into a lake table that keeps rows: only what differs changes, and nothing is erased."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from schemas.arrow_rows import Rows
from schemas.control import Copy
from schemas.kernel import Ints
from schemas.policy import Mode
from spark_apply.added_columns import DELETE, RESET, SNAPSHOT, mode_of, same_facts
from spark_apply.data_files import DataFile
from spark_apply.draft import Draft
from spark_apply.events import Events
from spark_apply.identity import row_digests
from spark_apply.lake_schema import Form
from spark_apply.modes import EVERY_EVENT, Moment, apply_events, empty_part, end_rows, files_of, open_positions
from spark_apply.rows import concat, conform

# Past those of a transaction's changes, and of a touch.
RESET_ORDINAL = 1 << 41
_BATCH_BYTES = 128 << 20


def moment_of(copy: Copy, operation: int) -> Moment:
    """Just before the first commit that the copy does not show."""
    assert copy.points
    return operation, copy.points[0] - 1, RESET_ORDINAL + (operation == SNAPSHOT), 0, copy.taken_at


def reconcile(draft: Draft, part: int, copy: Copy, files: Sequence[DataFile], form: Form, *, only_adds: bool) -> None:
    """`files`, of that form, have the copy's rows of the part."""
    earlier = files_of(draft, part)
    if not earlier or mode_of(draft.shape) is Mode.CHANGELOG:
        if earlier and not only_adds:
            empty_part(draft, part, moment_of(copy, RESET))
        draft.take_over(files, form)
        return
    staged = draft.of_form(draft.form)
    staged.take_over(files, form)
    ours, theirs = _Digests(draft, earlier), _Digests(staged, staged.files)
    if not only_adds:
        gone = moment_of(copy, DELETE)
        end_rows(draft, ((file, rows, same_facts(len(rows), *gone)) for file, rows in ours.not_in(theirs)))
    shape = draft.shape
    new = (rows for file, places in theirs.not_in(ours) for rows in staged.rows_at(file, shape.all_columns, places))
    if mode_of(shape) is Mode.HISTORY and not only_adds:  # their earlier versions have just ended
        draft.add((part, rows) for rows in new)
        return
    for rows in _in_large_batches(new):
        operations, lsns, ordinals, xids, times = (np.full(len(rows), n) for n in moment_of(copy, SNAPSHOT))
        facts, places = (operations, lsns, ordinals, xids, times), np.arange(len(rows))
        no_rows = conform(rows[:0], shape.all_columns, shape.identity)
        events = Events(np.full(len(rows), part), *facts, no_rows, places[:0], rows, places, {})
        apply_events(draft, events, EVERY_EVENT)


def _in_large_batches(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Each takes a search through the table's keys."""
    waiting: list[Rows] = []
    size = 0
    for rows in batches:
        waiting.append(rows)
        if (size := size + rows.nbytes) >= _BATCH_BYTES:
            yield concat(waiting)
            waiting, size = [], 0
    if waiting:
        yield concat(waiting)


class _Digests:
    """Of the rows that some files take the source to have."""

    def __init__(self, draft: Draft, files: Sequence[DataFile]) -> None:
        self._by_file: list[tuple[DataFile, Ints, NDArray[np.bytes_]]] = []
        for file in files:
            if len(positions := open_positions(draft, file)):
                batches = draft.rows_at(file, draft.shape.columns, positions)
                digests = [row_digests(rows, np.zeros(len(rows), np.int64), draft.shape) for rows in batches]
                self._by_file.append((file, positions, np.concatenate(digests)))

    def not_in(self, other: _Digests) -> Iterator[tuple[DataFile, Ints]]:
        known = np.concatenate([np.array([b"\xff" * 16]), *(digests for _, _, digests in other._by_file)])
        known.sort()
        for file, positions, digests in self._by_file:
            if len(missing := positions[known[known.searchsorted(digests)] != digests]):
                yield file, missing
