"""Makes room for very large rows. Running out of heap would end the job, and with it every other table's flow."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pyspark.sql import DataFrame, SparkSession

from schemas.problems import Code, Problem

type Breaker = Callable[[DataFrame], DataFrame]

LARGE_ROW_BYTES = 8 << 20
# Each of Spark's operators keeps a buffer of up to twice the largest row that it has met.
_HEAP_PER_BYTE = 36
_READ_AHEAD_BYTES = 64 << 20


class Memory:
    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._one_at_a_time = threading.Lock()
        context = spark.sparkContext
        is_local = str(context.master).startswith("local")
        runtime = context._jvm.Runtime.getRuntime()  # type: ignore[union-attr]
        self._heap = int(runtime.maxMemory() if is_local else context._jsc.sc().executorMemory() << 20)
        self._flag = "--spark-memory" if is_local else "--executor-memory"

    def breaker(self, largest_row: int) -> Breaker:
        """Where large rows may not fit side by side, it gives the next operators one task, and frees the buffers of
        those before."""
        if _HEAP_PER_BYTE * largest_row * self._spark.sparkContext.defaultParallelism <= self._heap:
            return lambda rows: rows
        return lambda rows: rows.repartition(1)

    @contextmanager
    def kept(self, rows: DataFrame, largest_row: int) -> Iterator[DataFrame]:
        """For several passes. A checkpoint keeps rows as they are, where `persist` would take them apart by column."""
        if largest_row > LARGE_ROW_BYTES:  # there would be several copies of it, and computing it again is cheaper
            yield self.breaker(largest_row)(rows)
            return
        kept = rows.localCheckpoint(eager=False)
        try:
            yield kept
        finally:
            kept._jdf.logicalPlan().rdd().unpersist(False)

    @contextmanager
    def room_for(self, largest_row: int) -> Iterator[None]:
        if largest_row <= LARGE_ROW_BYTES:
            yield
            return
        if (needed := _HEAP_PER_BYTE * largest_row) > self._heap:
            raise Problem(
                Code.SPARK_MEMORY,
                f"A row of {largest_row >> 20} MiB needs more memory than Spark has",
                f"restart with {self._flag} {math.ceil(needed / 1e9) + 1}GB, or shrink the row and resync the table.",
            ).error()
        # These bound, in rows, what Spark holds without counting it.
        frugal = {
            "spark.sql.parquet.columnarReaderBatchSize": max(1, _READ_AHEAD_BYTES // largest_row),
            "spark.sql.windowExec.buffer.in.memory.threshold": max(1, _READ_AHEAD_BYTES // largest_row),
            "spark.sql.execution.useObjectHashAggregateExec": False,
        }
        with self._one_at_a_time, ExitStack() as restore:
            for name, value in frugal.items():
                restore.callback(self._spark.conf.set, name, self._spark.conf.get(name) or "")
                self._spark.conf.set(name, value)
            yield
