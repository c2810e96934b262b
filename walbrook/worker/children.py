"""The local Kafka node and the apply job, as processes that a worker keeps running."""

import logging
import shutil
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from infra import spark
from infra.jars import KAFKA
from infra.kafka_node import KafkaNode, node_folder, with_login
from infra.processes import Child
from schemas.kafka import Cluster
from schemas.settings import Settings
from walbrook.terminal import fetch_jars

log = logging.getLogger(__name__)


def start_node(settings: Settings, stack: ExitStack, was_used: Callable[[], bool]) -> KafkaNode:
    """A new node that nothing has used leaves no data behind."""
    folder, jars = node_folder(settings.state_folder), fetch_jars(KAFKA, settings)
    is_new = not folder.exists()
    log.info("Starting a local Kafka node")
    node = KafkaNode(settings.state_folder, jars)
    stack.callback(lambda: is_new and not was_used() and shutil.rmtree(folder))
    return stack.enter_context(closing(node))


def start_apply_job(settings: Settings, kafka: Cluster, jars: Sequence[Path], stack: ExitStack) -> Child:
    log.info("Starting Spark")
    scratch = spark.fresh_scratch(settings.state_folder)
    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    command, environment = (
        spark.local_command(settings, kafka.address),
        spark.local_environment(with_login(settings, kafka.address), jars, scratch),
    )
    job_log = settings.state_folder / "apply.log"
    job = Child("The apply job", command, job_log, when_orphaned=signal.SIGKILL, env=environment, cwd=scratch)
    return stack.enter_context(closing(job))
