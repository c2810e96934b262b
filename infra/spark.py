"""How the apply job is started: on a local Spark, or with `spark-submit`."""

import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from infra.jars import spark_home
from infra.processes import LOOPBACK
from schemas.settings import ENV_PREFIX, Settings

_LOG_CONFIG = Path(__file__).with_name("spark-log4j2.properties")
_JAVA_OPTIONS = ("-Duser.timezone=UTC", "-XX:+ExitOnOutOfMemoryError")
# No rows pass through this JVM. Optimising its lukewarm code would take more CPU than it saves.
_LIGHT_WORK = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=256m")


def _job_flags(settings: Settings, kafka: str) -> list[str]:
    flags = {
        "kafka": kafka,
        "lake": settings.lake_root,
        "name": settings.name,
        "apply-threads": settings.apply_threads,
        "lake-history": settings.lake_history,
    }
    return [f"--{name}={value}" for name, value in flags.items()]


def _heap(settings: Settings) -> str:
    return f"{settings.spark_memory >> 20}m"


def local_command(settings: Settings, kafka: str) -> list[str]:
    return [sys.executable, "-P", "-m", "spark_apply.job", *_job_flags(settings, kafka)]


def local_environment(
    settings: Settings, jars: Path, scratch: Path, java_options: Sequence[str] = _LIGHT_WORK
) -> dict[str, str]:
    """Ours, without the database's credentials or another Spark's settings."""
    paths = f"-Djava.io.tmpdir={scratch}", f"-Dlog4j2.configurationFile={_LOG_CONFIG.as_uri()}"
    submit = [
        *("--master", "local[*]"),
        *("--driver-memory", _heap(settings)),
        *("--driver-class-path", f"{jars}/*"),
        *("--driver-java-options", shlex.join([*_JAVA_OPTIONS, *java_options, *paths])),
        *("--conf", "spark.ui.enabled=false"),
        *("--conf", "spark.ui.showConsoleProgress=false"),
        "pyspark-shell",
    ]
    withheld = (ENV_PREFIX, "PG", "SPARK_", "PYSPARK_", "HADOOP_")
    return {name: value for name, value in os.environ.items() if not name.startswith(withheld)} | {
        "PYSPARK_SUBMIT_ARGS": shlex.join(submit),
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_HOME": str(spark_home()),
        "SPARK_LOCAL_IP": LOOPBACK,
        "LC_ALL": "C.UTF-8",  # Java spells file names in the locale's encoding
    }


def submit_command(settings: Settings, kafka: str, jars: Path) -> list[str]:
    job = importlib.util.find_spec("spark_apply.job")
    assert job and job.origin
    return [
        "env",
        "LC_ALL=C.UTF-8",
        f"PYSPARK_PYTHON={sys.executable}",
        f"SPARK_HOME={spark_home()}",
        str(spark_home() / "bin" / "spark-submit"),
        f"--driver-memory={_heap(settings)}",
        f"--jars={jars}/*.jar",
        job.origin,
        *_job_flags(settings, kafka),
    ]


def fresh_scratch(state: Path) -> Path:
    """A folder for Spark's temporary files, which hold rows. Those of jobs that were killed are removed."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    for old in state.glob("spark-*"):
        try:
            os.kill(int(old.name.removeprefix("spark-")), 0)
        except ProcessLookupError:
            shutil.rmtree(old, ignore_errors=True)
        except ValueError, PermissionError:
            continue
    scratch = state / f"spark-{os.getpid()}"
    scratch.mkdir(mode=0o700, exist_ok=True)
    return scratch
