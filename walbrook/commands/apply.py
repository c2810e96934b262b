"""`walbrook apply`."""

import os
import shlex
from typing import Annotated

import typer

from infra import spark
from infra.jars import spark_home, spark_jars
from infra.java import find_java
from infra.kafka_node import running_address, with_login
from schemas.errors import UnreachableError
from schemas.settings import SIMPLE_SETTINGS, Settings
from walbrook.options import with_settings
from walbrook.terminal import fetch_jars


@with_settings(*SIMPLE_SETTINGS)
def apply(
    settings: Settings,
    print_submit: Annotated[
        bool, typer.Option("--print-submit", help="Only print the job's spark-submit line.")
    ] = False,
) -> None:
    """Run only the apply job: Kafka to Delta."""
    assert settings.lake_root and spark_home() and find_java()
    kafka = settings.kafka or running_address(settings.state_folder)
    if kafka is None:
        raise UnreachableError(
            f"No Kafka node runs in {settings.state_folder}: start `walbrook produce`, or give --kafka."
        )
    settings = with_login(settings, kafka, by_reference=print_submit)
    jars = [fetch_jars(each, settings) for each in spark_jars(settings)]
    if print_submit:
        print(shlex.join(spark.submit_command(settings, kafka, jars)))
        return
    command, scratch = spark.local_command(settings, kafka), spark.fresh_scratch(settings.state_folder)
    os.chdir(scratch)
    os.execve(command[0], command, spark.local_environment(settings, jars, scratch))
