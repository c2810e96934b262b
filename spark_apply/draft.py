"""The files that a lake table's next commit will name. No reader sees what is done to them until then."""

from collections.abc import Iterable, Iterator

import numpy as np
from pyroaring import BitMap64

from schemas.arrow_rows import Rows
from schemas.columns import Column
from schemas.decoding import Mask
from schemas.kernel import Ints
from spark_apply.data_files import ARROW_BYTES_PER_FILE, ROWS_PER_FILE, DataFile
from spark_apply.deletion_vectors import read_vector, write_vectors
from spark_apply.lake_schema import Form
from spark_apply.parquet_files import read_file, write_files
from spark_apply.rows import conform, fixed_bytes
from spark_apply.stored_rows import to_stored
from spark_apply.table_folder import TableFolder

_MOST_READ_ROWS = ROWS_PER_FILE // 4


class Draft:
    """Of one shard. Its rows have all columns of its shape, the added ones too."""

    def __init__(self, folder: TableFolder, form: Form, largest_row: int = 0) -> None:
        self.form = form
        self.shape = form.shape
        self.largest_row = largest_row
        self.files: list[DataFile] = []
        self._folder = folder
        self._deleted: dict[DataFile, BitMap64] = {}
        self._written: set[DataFile] = set()

    def add(self, batches: Iterable[tuple[int | None, Rows]]) -> None:
        """Each batch comes with its part."""
        stored = ((part if self.shape.partitioned else None, to_stored(rows, self.form)) for part, rows in batches)
        written = list(write_files(self._folder, self.form, stored))
        self.files += written
        self._written.update(written)

    def add_by_part(self, batches: Iterable[tuple[Ints, Rows]]) -> None:
        """Each batch comes with the part of each row."""
        self.add(
            (oid, rows.filter(parts == oid) if len(oids) > 1 else rows)
            for parts, rows in batches
            for oids in [np.unique(parts).tolist()]
            for oid in oids
        )

    def take_over(self, files: Iterable[DataFile], form: Form) -> None:
        """Files of that form."""
        if form == self.form or self.form.reads(form):
            self.files += files
        else:
            self.add_rewritten(files, form)

    def add_rewritten(self, files: Iterable[DataFile], form: Form) -> None:
        reader, columns = self.of_form(form), form.shape.all_columns
        self.add(
            (file.part, conform(rows, columns, self.shape.all_columns))
            for file in sorted(files, key=lambda file: str(file.partition))
            for rows in reader.rows_at(file, columns, reader.positions(file))
        )

    def of_form(self, form: Form) -> Draft:
        """An empty one, with which to read files of that form."""
        return Draft(self._folder, form, self.largest_row)

    def positions(self, file: DataFile) -> Ints:
        """Of the rows that have not been deleted."""
        positions = np.arange(file.rows + file.deleted_rows)
        return positions[self.has(file, positions)]

    def remove(self, file: DataFile, positions: Ints) -> None:
        deleted = self._deleted_from(file)
        deleted.update(positions.tolist())
        if len(deleted) == file.rows + file.deleted_rows:
            self.files.remove(file)

    def has(self, file: DataFile, positions: Ints) -> Mask:
        """Which of these rows have not been deleted."""
        if not len(positions):
            return np.empty(0, np.bool_)
        return ~np.isin(positions, np.asarray(self._deleted_from(file).to_array(), np.int64))

    def scan(self, file: DataFile, columns: tuple[Column, ...]) -> Iterator[tuple[int, Rows]]:
        """Deleted rows too. Each batch comes with its first row's position."""
        is_short = set(columns) <= {*self.shape.key_columns, *self.shape.added}
        return read_file(self._folder, file, self.form, columns, _MOST_READ_ROWS if is_short else self._at_once(file))

    def rows_at(self, file: DataFile, columns: tuple[Column, ...], positions: Ints) -> Iterator[Rows]:
        for start, rows in read_file(self._folder, file, self.form, columns, self._at_once(file), positions):
            first, end = positions.searchsorted([start, start + len(rows)])
            if first < end:
                yield rows if end - first == len(rows) else rows.take(positions[first:end] - start)

    def finish(self) -> list[DataFile]:
        """Returns once all that is new is on the disk."""
        self._folder.sync(file.path for file in self.files if file in self._written)
        thinned = [file for file in self.files if len(self._deleted.get(file, ())) > file.deleted_rows]
        if not thinned:
            return self.files
        vectors = write_vectors(self._folder, [self._deleted[file] for file in thinned])
        vector_of = dict(zip(thinned, vectors, strict=True))
        return [file.with_vector(vector_of[file]) if file in vector_of else file for file in self.files]

    def _at_once(self, file: DataFile) -> int:
        """One of our own files fits in memory. Another program's may be full of the largest rows."""
        row_bytes = fixed_bytes(self.shape) + (0 if file.arrow_bytes else self.largest_row)
        return min(_MOST_READ_ROWS, ARROW_BYTES_PER_FILE // row_bytes + 1)

    def _deleted_from(self, file: DataFile) -> BitMap64:
        if file not in self._deleted:
            self._deleted[file] = read_vector(self._folder, file.vector) if file.vector else BitMap64()
        return self._deleted[file]
