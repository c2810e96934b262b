"""How the apply job is started: on a local Spark, or with `spark-submit`."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import SecretStr

from infra.jars import spark_home
from infra.processes import LOOPBACK
from schemas.errors import UsageError
from schemas.references import REFERENCE, resolve_all
from schemas.settings import APPLY_SETTINGS, ENV_PREFIX, SIMPLE_SETTINGS, Settings

_LOG_CONFIG = Path(__file__).with_name("spark-log4j2.properties")
_JAVA_OPTIONS = ("-Duser.timezone=UTC", "-XX:+ExitOnOutOfMemoryError")
# No rows pass through this JVM. Optimising its lukewarm code would take more CPU than it saves.
_LIGHT_WORK = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=256m")
_QUIET = {"spark.log.level": "WARN"}  # or each poll of Kafka writes several lines
_SECRET_NAME = re.compile(r"password|secret|token$|jaas|key\.pem|keystore\.key|user\.info", re.IGNORECASE)


def _job_flags(settings: Settings, kafka: str) -> list[str]:
    """Without the options, which may hold secrets."""
    given = {name: getattr(settings, name) for name in APPLY_SETTINGS} | {"kafka": kafka, "name": settings.name}
    return [
        f"--{name.replace('_', '-')}={value}"
        for name, value in given.items()
        if not isinstance(value, dict) and value != SIMPLE_SETTINGS[name].default
    ]


def _options(settings: Settings) -> dict[str, dict[str, SecretStr]]:
    return {name: value for name in APPLY_SETTINGS if isinstance(value := getattr(settings, name), dict) and value}


def _with_whole_paths(options: Mapping[str, str]) -> dict[str, str]:
    """The job runs in another folder."""
    return {
        name: str(Path(value).resolve()) if name.endswith(".location") else value for name, value in options.items()
    }


def _heap(settings: Settings) -> str:
    return f"{settings.spark_memory >> 20}m"


def local_command(settings: Settings, kafka: str) -> list[str]:
    return [sys.executable, "-P", "-m", "spark_apply.job", *_job_flags(settings, kafka)]


def local_environment(
    settings: Settings, jars: Sequence[Path], scratch: Path, java_options: Sequence[str] = _LIGHT_WORK
) -> dict[str, str]:
    """Ours, without the databases' credentials or another Spark's settings."""
    if "spark.master" in settings.spark_options:
        raise UsageError(
            "This Spark is a local one: for spark.master, run the line of `walbrook apply --print-submit`."
        )
    paths = f"-Djava.io.tmpdir={scratch}", f"-Dlog4j2.configurationFile={_LOG_CONFIG.as_uri()}"
    submit = [
        *("--master", "local[*]"),
        *("--driver-memory", _heap(settings)),
        *("--driver-class-path", os.pathsep.join(f"{folder}/*" for folder in jars)),
        *("--driver-java-options", shlex.join([*_JAVA_OPTIONS, *java_options, *paths])),
        *("--conf", "spark.ui.enabled=false"),
        *("--conf", "spark.ui.showConsoleProgress=false"),
        "pyspark-shell",
    ]
    withheld = [f"{start}*" for start in (ENV_PREFIX, "PG", "SPARK_", "PYSPARK_", "HADOOP_")]
    withheld += settings.secret_variables
    secrets = " ".join(each.get_secret_value() for each in (settings.source, settings.hash_key) if each)
    withheld += filter(None, (each["variable"] for each in REFERENCE.finditer(secrets)))
    kept = {name: value for name, value in os.environ.items() if not any(fnmatchcase(name, each) for each in withheld)}
    for name, options in _options(settings).items():
        kept[ENV_PREFIX + name.upper()] = json.dumps(_with_whole_paths(resolve_all(options)))
    return kept | {
        "PYSPARK_SUBMIT_ARGS": shlex.join(submit),
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_HOME": str(spark_home()),
        "SPARK_LOCAL_IP": LOOPBACK,
        "LC_ALL": "C.UTF-8",  # Java spells file names in the locale's encoding
    }


def submit_command(settings: Settings, kafka: str, jars: Sequence[Path]) -> list[str]:
    """Secrets stay references, which the job resolves."""
    job = importlib.util.find_spec("spark_apply.job")
    assert job and job.origin
    options = {setting: _printable(setting, values) for setting, values in _options(settings).items()}
    # Spark must know some of its settings before it starts the job.
    early = {name: value for name, value in options.get("spark_options", {}).items() if not REFERENCE.search(value)}
    for name in early:
        del options["spark_options"][name]
    return [
        "env",
        "LC_ALL=C.UTF-8",
        f"PYSPARK_PYTHON={sys.executable}",
        f"SPARK_HOME={spark_home()}",
        str(spark_home() / "bin" / "spark-submit"),
        f"--driver-memory={_heap(settings)}",
        "--jars=" + ",".join(f"{folder}/*.jar" for folder in jars),
        *(f"--conf={name}={value}" for name, value in (_QUIET | early).items()),
        job.origin,
        *_job_flags(settings, kafka),
        *(f"--{setting.replace('_', '-')}={json.dumps(values)}" for setting, values in options.items() if values),
    ]


def _printable(setting: str, options: Mapping[str, SecretStr]) -> dict[str, str]:
    texts = {name: value.get_secret_value() for name, value in options.items()}
    for name, text in texts.items():
        if _SECRET_NAME.search(name) and not REFERENCE.search(text):
            raise UsageError(f"{name} would show in the process list: write it as ${{env:NAME}} in {setting}.")
    return texts | _with_whole_paths({name: text for name, text in texts.items() if not REFERENCE.search(text)})


def fresh_scratch(state: Path) -> Path:
    """A folder for Spark's temporary files, which hold rows. Those of jobs that were killed are removed."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch = state / f"spark-{os.getpid()}"
    shutil.rmtree(scratch, ignore_errors=True)  # in a container, each start has the same process id
    for old in state.glob("spark-*"):
        try:
            os.kill(int(old.name.removeprefix("spark-")), 0)
        except ProcessLookupError:
            shutil.rmtree(old, ignore_errors=True)
        except ValueError, PermissionError:
            continue
    scratch.mkdir(mode=0o700, exist_ok=True)
    return scratch
