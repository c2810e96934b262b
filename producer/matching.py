"""Finds out which column each field of a Relation message is.

The message has names and types, but no attnums, and the catalog is ahead of it: all we know are the columns at some
time before it (`settled`) and at some time after (`latest`). In between columns were added at the end, dropped and
renamed. A field is matched by the likeliest history, but every possible history is tracked. If one that disagrees is
still possible when the stream reaches `latest`, the match is in doubt, and the table is copied again.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice

from producer.pgoutput import Relation, RelationColumn
from producer.source import Attribute, PgType
from producer.typemap import prints_alike

type Numbers = tuple[int, ...]
_MOST_HISTORIES = 512


class Matcher:
    def __init__(self, settled: Sequence[Attribute], *, in_doubt: bool = False) -> None:
        self._settled = settled
        # Where each history stands, and whether it has disagreed with a match.
        self._histories = {(tuple(column.number for column in settled if column.published), in_doubt)}

    @property
    def in_doubt(self) -> bool:
        return any(disagreed for _, disagreed in self._histories)

    def match(self, relation: Relation, latest: Sequence[Attribute], types: Mapping[int, PgType]) -> Numbers | None:
        """The attnum of each field, or None if no history explains them."""
        candidates = list(islice(self._candidates(len(relation.columns), latest), _MOST_HISTORIES + 1))
        possible = {
            (numbers, disagreed)
            for numbers in candidates
            if all(self._fits(field, latest[n - 1], types) for field, n in zip(relation.columns, numbers, strict=True))
            for previous, disagreed in self._histories
            if _can_follow(previous, numbers)
        }
        if not possible or len(candidates) > _MOST_HISTORIES:
            return None

        def same_names(numbers: Numbers) -> int:
            known = (self._last_alive(latest[number - 1]).name for number in numbers)
            return sum(field.name == name for field, name in zip(relation.columns, known, strict=True))

        def surviving(numbers: Numbers) -> list[int]:
            return [0 if latest[number - 1].dropped else number for number in numbers]

        best = max(sorted(numbers for numbers, _ in possible), key=same_names)
        self._histories = {(each, disagreed or surviving(each) != surviving(best)) for each, disagreed in possible}
        return best

    def confirm(self, latest: Sequence[Attribute]) -> None:
        """The last Relation was still in force after `latest` was read. DDL would have ended it, so it shows those."""
        columns = tuple(column.number for column in latest if column.published)
        self._histories = {history for history in self._histories if history[0] == columns} or self._histories

    def _last_alive(self, now: Attribute) -> Attribute:
        return self._settled[now.number - 1] if now.dropped and now.number <= len(self._settled) else now

    def _candidates(self, count: int, latest: Sequence[Attribute]) -> Iterator[Numbers]:
        for existing in range(len(self._settled), len(latest) + 1):
            alive = [column.number for column in latest[:existing] if column.published]
            gone = [
                column.number
                for column in latest[:existing]
                if column.dropped and (column.number > len(self._settled) or self._last_alive(column).published)
            ]
            if count >= len(alive):
                for not_yet_dropped in combinations(gone, count - len(alive)):
                    yield tuple(sorted((*alive, *not_yet_dropped)))

    def _fits(self, field: RelationColumn, now: Attribute, types: Mapping[int, PgType]) -> bool:
        if now.dropped:
            # Its length is all that the catalog keeps. It could only have changed with a rewrite.
            return field.type_oid not in types or types[field.type_oid].length == now.length
        untouched = now.number <= len(self._settled) and self._settled[now.number - 1].xmin == now.xmin
        return prints_alike(field.type_oid, now.type_oid) and (field.name == now.name or not untouched)


def _can_follow(previous: Numbers, numbers: Numbers) -> bool:
    """A dropped column never comes back."""
    newest = max(previous, default=0)
    return all(number > newest for number in set(numbers) - set(previous))


def guess(relation: Relation, earlier: Sequence[Attribute], latest: Sequence[Attribute]) -> Numbers:
    """For events that precede a copy. A field is the column that had its name, or has it; 0 stands for none."""
    then, now = ({column.name: column.number for column in each if column.published} for each in (earlier, latest))
    names = [field.name for field in relation.columns]
    if names == list(now) != list(then):
        return tuple(now.values())
    numbers = [then.get(name) or now.get(name, 0) for name in names]
    return tuple(0 if numbers.count(number) > 1 else number for number in numbers)
