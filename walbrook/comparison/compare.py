"""A comparison in three passes, each over fewer rows: screening, settling and naming."""

from pathlib import Path
from tempfile import TemporaryDirectory

from producer.subject import Subject
from schemas.settings import Settings
from walbrook.comparison.lake import Lake, LakeError
from walbrook.comparison.naming import name_differences
from walbrook.comparison.ranges import plan_ranges
from walbrook.comparison.result import Comparison
from walbrook.comparison.scanner import Scanner
from walbrook.comparison.screening import screen
from walbrook.comparison.settling import settle
from walbrook.comparison.sides import LakeSide, SourceSide


def compare(subject: Subject, scanner: Scanner, most_named: int, settings: Settings) -> Comparison:
    try:
        with TemporaryDirectory() as scratch:
            return _compare_rows(subject, scanner, Lake(subject, settings, Path(scratch)), most_named)
    except LakeError as error:
        return Comparison(problem=str(error), is_complete=False)


def _compare_rows(subject: Subject, scanner: Scanner, lake: Lake, most_named: int) -> Comparison:
    ranges = plan_ranges(subject, lake)
    source_rows, lake_rows, suspect = screen(subject, scanner, lake, ranges)
    result = Comparison(source_rows=int(source_rows.sum()), lake_rows=int(lake_rows.sum()), problem=lake.damage)
    if suspect.any():
        sides = SourceSide(subject, scanner, ranges), LakeSide(lake, ranges)
        found = settle(
            subject.shape,
            *sides,
            suspect,
            int((source_rows + lake_rows)[suspect].sum()),
            most_named,
            allows_extra=subject.policy.ignore_truncate,
        )
        result.missing, result.extra, result.changed = found.missing, found.extra, found.changed
        result.is_complete = found.is_complete
        result.differences = name_differences(subject.shape, *sides, found.tally, most_named)
    return result
