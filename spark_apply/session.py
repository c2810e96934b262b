"""The Spark session of the apply job."""

from collections.abc import Mapping
from typing import Any

from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from schemas.references import resolve_all
from schemas.settings import Settings
from spark_apply.s3 import S3

# The lake is only right with these.
_REQUIRED = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.caseSensitive": "false",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # for statistics in checkpoints
    "spark.sql.streaming.forceDeleteTempCheckpointLocation": "true",
    # Each commit names its own version, so none may be moved behind another writer's, or be made by the way.
    "spark.databricks.delta.maxCommitAttempts": "0",
    "spark.databricks.delta.vacuum.logging.enabled": "false",
}
# `--conf` overrides the rest.
TUNING = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.catalogImplementation": "in-memory",
    "spark.redaction.regex": r"(?i)secret|password|token|access[.]?key|jaas|keystore[.]key",
    "spark.scheduler.mode": "FAIR",
    # Its queries are small, so fixed costs are what counts.
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.ui.retainedExecutions": "20",
    "spark.ui.retainedJobs": "50",
    "spark.ui.retainedStages": "50",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.streaming.pollingDelay": "50ms",
    "spark.sql.streaming.minBatchesToRetain": "2",
    "spark.databricks.delta.snapshotPartitions": "1",
    # Listing a new table's files for its checksum takes a Spark job.
    "spark.databricks.delta.allFilesInCrc.enabled": "false",
    "spark.databricks.delta.history.metricsEnabled": "false",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "4",
    # To rename a local file, the usual classes start a dozen processes. They lock out other writers no better.
    "spark.delta.logStore.file.impl": "io.delta.storage.LocalLogStore",
    "spark.sql.streaming.checkpointFileManagerClass": (
        "org.apache.spark.sql.execution.streaming.checkpointing.FileSystemBasedCheckpointFileManager"
    ),
}


def defaults_for(settings: Settings) -> dict[str, str]:
    defaults = TUNING | (S3.of(settings).for_spark if settings.is_lake_on_s3 else {})
    if settings.register_tables:
        defaults["spark.sql.catalogImplementation"] = "hive"
    return defaults | resolve_all(settings.spark_options)


def start_session(pipeline: str, defaults: Mapping[str, str] = TUNING) -> SparkSession:
    # Only with the JVM up does SparkConf show what spark-submit was given.
    SparkContext._ensure_initialized()
    conf = SparkConf().setAll(list(_REQUIRED.items()))
    for key, value in defaults.items():
        conf.setIfMissing(key, value)
    spark = SparkSession.builder.config(conf=conf).appName(f"walbrook-{pipeline}").getOrCreate()
    if not spark.sparkContext.getConf().contains("spark.sql.shuffle.partitions"):
        spark.conf.set("spark.sql.shuffle.partitions", 2 * spark.sparkContext.defaultParallelism)
    _trim_hadoop_defaults(spark)
    # PySpark looks this class up in most calls, each time through all jars for each package that it has imported.
    jvm: Any = spark._jvm
    jvm.PythonUtils = jvm.PythonUtils
    return spark


def _trim_hadoop_defaults(spark: SparkSession) -> None:
    """Each job serialises Hadoop's settings several times, at a gzip each. Most are defaults of MapReduce and YARN."""
    jvm: Any = spark._jvm
    jvm.org.apache.hadoop.mapred.JobConf()  # the first one loads them
    settings = spark._jsc.hadoopConfiguration()
    for name in list(settings.getValByRegex(r"^(yarn|mapreduce)\.")):
        if settings.getPropertySources(name)[0].endswith("-default.xml"):
            settings.unset(name)
