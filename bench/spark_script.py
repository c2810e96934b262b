"""Spark outside Walbrook, with its settings and more. As a program, it writes one table plainly."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from psycopg.conninfo import conninfo_to_dict
from pyspark.sql import DataFrame, SparkSession

from infra.jars import SPARK, JarSet, resolve
from infra.spark import local_environment
from schemas.settings import Settings
from spark_apply.data_files import ROWS_PER_FILE
from spark_apply.session import TUNING, start_session

DEBEZIUM = JarSet("Debezium", ("io.debezium:debezium-connector-postgres:3.8.0.Final",), transitive=True)
_DEFAULT_SETTINGS = Settings.model_validate({})
_SPARK_AVRO = JarSet("SparkAvro", ("org.apache.spark:spark-avro_2.13:4.3.0",), transitive=False)
# Twenty times Java's own thresholds, which leaves more of the cores to the job.
_JAVA_OPTIONS = (
    "-XX:+UseG1GC",
    "-XX:Tier4InvocationThreshold=100000",
    "-XX:Tier4MinInvocationThreshold=12000",
    "-XX:Tier4CompileThreshold=300000",
)
_FOR_MERGE = {
    "spark.sql.codegen.cache.maxEntries": "4000",
    "spark.sql.inMemoryColumnarStorage.compressed": "false",
    "spark.databricks.delta.properties.defaults.enableDeletionVectors": "true",
    "spark.databricks.delta.properties.defaults.checkpointInterval": "50",
    "spark.databricks.delta.merge.materializeSource": "none",
    "spark.databricks.delta.merge.failSourceCachedAfterMaterialization": "false",
    "spark.databricks.delta.autoCompact.enabled": "true",
    "spark.sql.autoBroadcastJoinThreshold": "64m",
    "spark.sql.join.preferSortMergeJoin": "false",
    "spark.sql.files.maxRecordsPerFile": str(ROWS_PER_FILE),
}


def jars_of(jars: JarSet) -> Path:
    return resolve(jars, _DEFAULT_SETTINGS, lambda _: None)


def spark_environment(scratch: Path) -> dict[str, str]:
    root = Path(__file__).parent.parent
    settings = Settings.model_validate({"spark_memory": psutil.virtual_memory().total // 2})
    jars = [*jars_of(_SPARK_AVRO).glob("*.jar"), *jars_of(DEBEZIUM).glob("postgresql-*.jar")]
    environment = local_environment(settings, [jars_of(SPARK)], scratch, _JAVA_OPTIONS)
    return environment | {"PYTHONPATH": str(root), "SPARK_DIST_CLASSPATH": os.pathsep.join(map(str, jars))}


def rival_session() -> SparkSession:
    return start_session("baseline", TUNING | _FOR_MERGE)


def write_plainly(scratch: Path, origin: str | Path, target: Path) -> float:
    """From another Delta table, or from the source table of the target's name. Gives the seconds after start-up."""
    command = [sys.executable, "-P", __file__, origin, target]
    return float(subprocess.check_output(command, env=spark_environment(scratch), cwd=scratch))


def _read(spark: SparkSession, origin: str, table: str) -> DataFrame:
    if "://" not in origin:
        return spark.read.load(origin, "delta")
    login = {key: str(value) for key, value in conninfo_to_dict(origin).items()}
    url = f"jdbc:postgresql://{login['host']}:{login['port']}/{login['dbname']}"
    return spark.read.jdbc(
        url, table, properties={"user": login["user"], "password": login["password"], "fetchsize": "10000"}
    )


def _main(origin: str, target: str) -> None:
    spark = rival_session()
    spark.conf.set("spark.databricks.delta.autoCompact.enabled", "false")
    began = time.monotonic()
    _read(spark, origin, Path(target).name).write.save(target, "delta")
    print(time.monotonic() - began)


if __name__ == "__main__":
    _main(*sys.argv[1:])
