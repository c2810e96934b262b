"""Registers lake tables in Spark's catalog, for the engines that share its metastore."""

import logging
import re
import threading
from pathlib import PurePosixPath
from typing import Any

from pyspark.sql import SparkSession

from schemas.names import short_hash
from spark_apply.table_folder import TableFolder

log = logging.getLogger(__name__)

_turn = threading.Lock()  # two tables may need the same new database


def catalog_name(path: str) -> tuple[str, str]:
    """A database and a table, for a path below the lake's root. A Hive metastore takes only these characters."""

    def legal(name: str) -> str:
        plain = re.sub(r"[^a-z0-9_]", "_", name.lower())[:100]
        return name if plain == name else f"{plain}_{short_hash(name)}"

    *folders, table = PurePosixPath(path).parts
    return legal("__".join(folders)), legal(table)


def register(spark: SparkSession, folder: TableFolder, path: str) -> None:
    """An entry that points elsewhere is someone else's, and stays."""
    database, table = catalog_name(path)
    jvm: Any = spark._jvm
    location, name = jvm.org.apache.hadoop.fs.Path(*folder.hadoop_parts), f"`{database}`.`{table}`"
    with _turn:
        if not spark.catalog.databaseExists(f"`{database}`"):
            # Not the tables' own folder, which dropping the database would delete.
            home = re.sub(r"['\\]", r"\\\g<0>", f"{location.getParent().toString()}/.catalog")
            spark.sql(f"create database if not exists `{database}` location '{home}'")
        if not spark.catalog.tableExists(name):
            spark.catalog.createTable(name, location.toString(), "delta")
            return
    identifier = jvm.org.apache.spark.sql.catalyst.TableIdentifier(table, jvm.scala.Option.apply(database))
    entry = spark._jsparkSession.sessionState().catalog().getTableMetadata(identifier).storage().locationUri()
    if entry.isEmpty() or not location.equals(jvm.org.apache.hadoop.fs.Path(entry.get())):
        log.warning("%s is not registered, since the catalog's %s.%s is another table", folder.path, database, table)
