"""Finds the lake's rows that a chunk of events replaces."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from schemas.columns import INTEGERS, Column, Kind
from schemas.kernel import Ints
from spark_apply.data_files import DataFile, count_rows
from spark_apply.draft import Draft
from spark_apply.fold import Wanted, first_few
from spark_apply.identity import identities
from spark_apply.lake_schema import Form

_ORDERED_KINDS = (Kind.SHORT, Kind.INTEGER, Kind.LONG, Kind.STRING)  # their statistics compare as Arrow does
_MOST_COLUMNS_TRIED = 8
_ROWS_PER_THREAD = 500_000


@dataclass(frozen=True)
class Match:
    file: DataFile
    positions: Ints  # of rows in the file, rising
    wanted: Ints  # for each, its place in `Wanted`


def find(draft: Draft, wanted: Wanted, if_null: Column | None = None) -> list[Match]:
    """With `if_null`, only among the rows that have no value in that column."""
    shape = draft.shape
    # Arrow's sets take no lists, and tell one NaN from another.
    plain = [
        place
        for place, column in enumerate(shape.identity)
        if not column.type.array and column.type.kind not in (Kind.FLOAT, Kind.DOUBLE)
    ][:_MOST_COLUMNS_TRIED]
    telling = max(plain, key=lambda place: len(pc.unique(wanted.rows.column(place))), default=None)
    files = _candidates(draft.files, draft.form, wanted, plain)
    files = [file for file in files if not if_null or file.may_have_null(if_null.name)]
    # A pool of its own, so that a small table never queues behind a large one.
    threads = min(os.process_cpu_count() or 1, count_rows(files) // _ROWS_PER_THREAD + 1)
    with ThreadPoolExecutor(threads, "scan") as pool:
        matches = list(pool.map(partial(_scan, draft, wanted, telling, if_null), files))
    if wanted.counts is not None and matches:
        chosen = first_few(np.concatenate([match.wanted for match in matches]), wanted.counts)
        masks = np.split(chosen, np.cumsum([len(match.wanted) for match in matches[:-1]], dtype=np.int64))
        matches = [Match(m.file, m.positions[mask], m.wanted[mask]) for m, mask in zip(matches, masks, strict=True)]
    return [match for match in matches if len(match.positions)]


def _candidates(files: list[DataFile], form: Form, wanted: Wanted, places: list[int]) -> list[DataFile]:
    parts = set(np.unique(wanted.parts).tolist())
    files = [file for file in files if file.part is None or file.part in parts]
    for place in places:
        column, values = form.shape.identity[place], wanted.rows.column(place)
        field = form.field_of[column.id]
        is_comparable = field.type == column.type or {field.type.kind, column.type.kind} <= INTEGERS.keys()
        if column.type.kind in _ORDERED_KINDS and is_comparable and not values.null_count:
            files = [file for file in files if _may_hold(file.bounds(field.name), values)]
    return files


def _may_hold(bounds: tuple[object, object], values: pa.Array) -> bool:
    if None in bounds:
        return True
    lowest, highest = (pa.scalar(bound, values.type) for bound in bounds)
    return bool(pc.any(pc.and_(pc.greater_equal(values, lowest), pc.less_equal(values, highest))).as_py())


def _scan(draft: Draft, wanted: Wanted, telling: int | None, if_null: Column | None, file: DataFile) -> Match:
    """One column rules out most rows cheaply, and whole identities decide about the rest."""
    found = [np.empty((2, 0), np.int64)]
    identity = draft.shape.identity
    for start, rows in draft.scan(file, (*identity, if_null) if if_null else identity):
        places = np.arange(len(rows))
        if telling is not None:
            places = pc.indices_nonzero(pc.is_in(rows.column(telling), wanted.rows.column(telling))).to_numpy()
            rows = rows.take(places)
        if if_null:
            is_null = np.array(rows.column(len(identity)).is_null())
            places, rows = places[is_null], rows.remove_column(len(identity)).filter(is_null)
        if len(rows):
            which = pc.index_in(identities(rows, np.full(len(rows), file.part or 0), draft.shape), wanted.identities)
            found.append(np.array([start + places[np.array(which.is_valid())], which.drop_null()], np.int64))
    positions, which = np.concatenate(found, axis=1)
    is_there = draft.has(file, positions)
    return Match(file, positions[is_there], which[is_there])
