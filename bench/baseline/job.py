"""The job that teams write by hand: for each table of a micro-batch, keep each key's last change, and MERGE.

It runs in a folder with `schemas`, and writes `lake` and `checkpoint` there.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql.avro.functions import from_avro
from pyspark.sql.functions import expr

from bench.spark_script import rival_session
from schemas.kafka import Cluster
from schemas.settings import Settings
from spark_apply.java_kafka import consumer_options

_CONVERSIONS = {
    "io.debezium.time.Date": "date_from_unix_date({})",
    "io.debezium.time.MicroTimestamp": "cast(timestamp_micros({}) as timestamp_ntz)",
    "io.debezium.time.ZonedTimestamp": "cast({} as timestamp)",
}
_SCHEMA_ID = "int(conv(hex(substring({}, 2, 4)), 16, 10))"
_THREADS = 4
_EVENTS_PER_TASK = 100_000


def _schema(number: int) -> Any:
    return json.loads(Path(f"schemas/{number}.avsc").read_text())


def _column(field: dict[str, Any]) -> str:
    kinds = field["type"] if isinstance(field["type"], list) else [field["type"]]
    name = next((kind.get("connect.name", "") for kind in kinds if isinstance(kind, dict)), "")
    return f"{_CONVERSIONS.get(name, '{}').format('record.' + field['name'])} as {field['name']}"


def _apply_table(batch: DataFrame, number: int, content: Row) -> None:
    spark, schema = batch.sparkSession, _schema(content.value_schema)
    table = content.topic.rpartition(".")[2]
    path, columns = Path("lake/public", table).absolute(), [field["name"] for field in schema["fields"][:-2]]
    changes = (
        batch.where(f"topic = '{content.topic}'")
        .select("offset", from_avro(expr("substring(value, 6)"), json.dumps(schema)).alias("record"))
        .selectExpr("offset", *map(_column, schema["fields"]))
    )
    changes = changes.coalesce(1) if content.events < _EVENTS_PER_TASK else changes

    def append(rows: DataFrame) -> None:
        rows.select(columns).write.save(str(path), "delta", "append", txnAppId="baseline", txnVersion=number)

    if content.key_schema is None or content.is_snapshot:
        append(changes)
        return
    key = _schema(content.key_schema)["fields"][0]["name"]
    newest = f"row_number() over (partition by {key} order by offset desc) as age"
    latest = changes.selectExpr("*", newest).where("age = 1")
    if not (path / "_delta_log").exists():
        append(latest.where("__op <> 'd'"))
        return
    latest.persist().createOrReplaceTempView(f"new_{table}")
    # Only literals let Delta skip files.
    low, high = latest.selectExpr(f"min({key})", f"max({key})").collect()[0]
    spark.sql(
        f"""merge into delta.`{path}` t using new_{table} s
            on t.{key} = s.{key} and t.{key} between {low!r} and {high!r}
            when matched and s.__op = 'd' then delete
            when matched then update set *
            when not matched and s.__op <> 'd' then insert *"""
    )
    latest.unpersist()


def _apply_batch(pool: ThreadPoolExecutor, batch: DataFrame, number: int) -> None:
    batch.persist()
    # The operation is the record's last byte, so this needs no decoding.
    contents = batch.groupBy("topic").agg(
        expr("count(*) as events"),
        expr(f"max({_SCHEMA_ID.format('key')}) as key_schema"),
        expr(f"max({_SCHEMA_ID.format('value')}) as value_schema"),
        expr("every(substring(value, -1) = binary('r')) as is_snapshot"),
    )
    list(pool.map(partial(_apply_table, batch, number), contents.collect()))
    batch.unpersist()


def follow(spark: SparkSession, kafka: str, prefix: str, trigger_seconds: str) -> None:
    options = consumer_options(Cluster(kafka), prefix, Settings()) | {
        "minPartitions": str(spark.sparkContext.defaultParallelism)
    }
    with ThreadPoolExecutor(_THREADS) as pool:
        (
            spark.readStream.format("kafka")
            .options(subscribePattern=rf"{prefix}\..*", startingOffsets="earliest", **options)
            .load()
            .select("topic", "offset", "key", "value")
            .writeStream.foreachBatch(partial(_apply_batch, pool))
            .trigger(processingTime=f"{trigger_seconds} seconds")
            .start(checkpointLocation="checkpoint")
            .awaitTermination()
        )


if __name__ == "__main__":
    follow(rival_session(), *sys.argv[1:])
