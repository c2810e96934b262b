"""Finds which rows of the suspect ranges differ, from the digests of the exact rows.

All digests are summed by bucket of the key. Only those of as many buckets as fit a budget are kept one by one, so
memory is flat, and each side is read at most twice. A key's rows share a bucket on both sides, if not always a range.
"""

from dataclasses import dataclass

import numpy as np

from schemas.arrow_rows import Rows
from schemas.columns import Shape
from schemas.decoding import Mask
from schemas.kernel import Ints
from walbrook.comparison.canonical import exact_digests
from walbrook.comparison.sides import Side

MOST_ROWS_KEPT = 500_000
_BUCKETS = 1 << 16
# A tally has a line for each distinct row. Its count is that of the source less that of the lake.
KEY, ROW, RANGE, COUNT = range(4)


@dataclass(frozen=True)
class Settled:
    tally: Ints  # of rows that differ, in the order of KEY
    missing: int
    extra: int
    changed: int
    is_complete: bool


def settle(
    shape: Shape, source: Side, lake: Side, suspect: Mask, suspect_rows: int, wanted: int, *, allows_extra: bool = False
) -> Settled:
    """Looks on until it has `wanted` differences, as far as the budget allows.

    With `allows_extra`, a key that only the lake has is no difference. Sums cannot show that, so all buckets are read.
    """

    def tally_of(rows: Rows, ranges: Ints) -> Ints:
        return _merged(np.column_stack([*exact_digests(rows, shape), ranges, np.ones(len(rows), np.int64)]))

    def read(kept: Mask) -> tuple[Ints, Ints]:
        """The differences in the kept buckets. For all: their size, and the balance of rows and of digests."""
        tallies, sums = [np.empty((0, 4), np.int64)], np.zeros((3, _BUCKETS), np.int64)
        for side, sign in (source, 1), (lake, -1):
            for tally in side.read(suspect, tally_of):
                tally[:, COUNT] *= sign
                buckets, counts = tally[:, KEY] % _BUCKETS, tally[:, COUNT]
                for total, values in zip(sums, (np.ones_like(counts), counts, counts * tally[:, ROW]), strict=True):
                    np.add.at(total, buckets, values)
                if (chosen := kept[buckets]).any():
                    tallies.append(tally[chosen])
        tally = _merged(np.concatenate(tallies))
        return tally[np.isin(tally[:, KEY], tally[tally[:, COUNT] > 0, KEY])] if allows_extra else tally, sums

    kept = np.arange(_BUCKETS) < _BUCKETS * MOST_ROWS_KEPT // suspect_rows
    tally, (sizes, surplus, balance) = read(kept)
    unsettled = np.flatnonzero(((surplus != 0) | (balance != 0)) & ~kept)
    unsettled = unsettled[np.argsort(sizes[unsettled])]
    is_first = True
    while len(unsettled) and (is_first or (allows_extra and not len(tally))):
        fitting, is_first = max(1, int(np.searchsorted(np.cumsum(sizes[unsettled]), MOST_ROWS_KEPT, "right"))), False
        if fitting < len(unsettled) and len(np.unique(tally[:, KEY])) >= max(wanted, 1):
            break
        more = read(np.isin(np.arange(_BUCKETS), unsettled[:fitting]))[0]
        tally, unsettled = _merged(np.concatenate([tally, more])), unsettled[fitting:]

    starts, counts, rest = _starts(tally[:, KEY]), tally[:, COUNT], surplus[unsettled]
    only_source, only_lake = (np.add.reduceat(np.maximum(sign * counts, 0), starts) for sign in (1, -1))
    changed = int(np.minimum(only_source, only_lake).sum())
    missing = int(only_source.sum() + rest[rest > 0].sum()) - changed
    extra = int(only_lake.sum() - rest[rest < 0].sum() * (not allows_extra)) - changed
    return Settled(tally, missing, extra, changed, not len(unsettled))


def _starts(values: Ints) -> Ints:
    """Of the runs of equal values."""
    return np.flatnonzero(np.diff(values, prepend=~values[:1]))


def _merged(tally: Ints) -> Ints:
    """Adds up the lines of equal rows, and drops those that come to nothing."""
    tally = tally[np.lexsort((tally[:, COUNT], tally[:, ROW], tally[:, KEY]))]
    starts = _starts(tally[:, ROW])
    counts = np.add.reduceat(tally[:, COUNT], starts)
    # An odd key has another range on each side. Keep that of the side which has more: the source's lines come last.
    tally = tally[np.where(counts > 0, np.append(starts[1:], len(tally)) - 1, starts)]
    tally[:, COUNT] = counts
    return tally[np.flatnonzero(counts)]
