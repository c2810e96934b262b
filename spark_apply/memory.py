"""Makes room for very large rows. Running out of heap would end the job, and with it every other table's flow."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

from schemas.errors import WalbrookError

LARGE_ROW_BYTES = 8 << 20
# Each of Spark's operators keeps a buffer of up to twice the largest row that it has met.
_HEAP_PER_BYTE = 36
_READ_AHEAD_BYTES = 256 << 20
_BATCH_ROWS = "spark.sql.parquet.columnarReaderBatchSize"


class TooLittleMemoryError(WalbrookError):
    pass


class Memory:
    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._one_at_a_time = threading.Lock()
        context = spark.sparkContext
        is_local = context.master.startswith("local")
        runtime = context._jvm.Runtime.getRuntime()  # type: ignore[union-attr]
        self._heap = int(runtime.maxMemory() if is_local else context._jsc.sc().executorMemory() << 20)
        self._flag = "--spark-memory" if is_local else "--executor-memory"

    def fits_side_by_side(self, largest_row: int) -> bool:
        return _HEAP_PER_BYTE * largest_row * self._spark.sparkContext.defaultParallelism <= self._heap

    @contextmanager
    def room_for(self, largest_row: int) -> Iterator[None]:
        if largest_row <= LARGE_ROW_BYTES:
            yield
            return
        if (needed := _HEAP_PER_BYTE * largest_row) > self._heap:
            raise TooLittleMemoryError(
                f"A row of {largest_row >> 20} MiB needs more memory than Spark has: restart with {self._flag} "
                f"{math.ceil(needed / 1e9) + 1}GB, or shrink the row and resync the table."
            )
        with self._one_at_a_time:
            usual = self._spark.conf.get(_BATCH_ROWS) or ""
            self._spark.conf.set(_BATCH_ROWS, max(1, _READ_AHEAD_BYTES // largest_row))
            try:
                yield
            finally:
                self._spark.conf.set(_BATCH_ROWS, usual)
