"""The jars of Kafka and of Spark's connectors. Ivy resolves each set once into the user's cache."""

import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import platformdirs
from filelock import FileLock

from infra.java import find_java
from schemas.errors import UnreachableError, UsageError
from schemas.names import short_hash
from schemas.settings import Settings


@dataclass(frozen=True)
class JarSet:
    name: str
    coordinates: tuple[str, ...]
    transitive: bool
    excluded: tuple[str, ...] = ()  # each a group, or group:name

    @property
    def folder(self) -> Path:
        return (
            platformdirs.user_cache_path("walbrook") / f"{self.name}-{short_hash(' '.join(self.coordinates))}".lower()
        )


KAFKA = JarSet("Kafka", ("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36"), transitive=True)
# Listed one by one: the transitive set would repeat Hadoop, which PySpark has, and add a Unity Catalog client.
SPARK = JarSet(
    "Spark",
    (
        "io.delta:delta-spark_4.3_2.13:4.5.0",
        "io.delta:delta-storage:4.5.0",
        "io.delta:delta-kernel-api:4.5.0",
        "io.delta:delta-kernel-defaults:4.5.0",
        "io.delta:delta-kernel-unitycatalog:4.5.0",
        "org.apache.spark:spark-sql-kafka-0-10_2.13:4.3.0",
        "org.apache.spark:spark-token-provider-kafka-0-10_2.13:4.3.0",
        "org.apache.kafka:kafka-clients:3.9.2",
        "org.apache.commons:commons-pool2:2.13.1",
    ),
    transitive=False,
)
# The SDK's modules that Hadoop uses, in place of its bundle of 700 MB. Spark has the libraries that are left out.
S3 = JarSet(
    "S3",
    (
        "org.apache.hadoop:hadoop-aws:3.5.0",
        *(
            f"software.amazon.awssdk:{module}:2.59.7"
            for module in ("s3", "s3-transfer-manager", "sts", "kms", "apache-client", "netty-nio-client")
        ),
    ),
    transitive=True,
    excluded=(
        "software.amazon.awssdk:bundle",
        *("io.netty", "org.slf4j", "org.apache.httpcomponents", "commons-codec", "commons-logging"),
    ),
)


def spark_jars(settings: Settings) -> list[JarSet]:
    return [SPARK, S3] if settings.is_lake_on_s3 else [SPARK]


def spark_home() -> Path:
    found = importlib.util.find_spec("pyspark")
    if not (found and found.origin):
        raise UsageError(
            "The apply job and the local Kafka node need PySpark: install Walbrook with its extra, as '.[spark]'. "
            "`walbrook produce --kafka HOST:PORT` needs neither."
        )
    return Path(found.origin).parent


def resolve(jars: JarSet, settings: Settings, report: Callable[[str], None]) -> Path:
    """The folder that holds the jars. `report` is given each one's name as its download begins."""
    folder = jars.folder
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.exists():
            _run_ivy(jars, _mirror(settings), Path(scratch), report).rename(folder)
    return folder


def _run_ivy(jars: JarSet, mirror: str | None, scratch: Path, report: Callable[[str], None]) -> Path:
    ElementTree.ElementTree(_module(jars)).write(scratch / "ivy.xml")
    ElementTree.ElementTree(_ivy_settings(mirror)).write(scratch / "settings.xml")
    ivy = next((spark_home() / "jars").glob("ivy-*.jar"))
    options = "-ivy ivy.xml -settings settings.xml -cache cache -retrieve jars/[artifact]-[revision].[ext]"
    log = jars.folder.with_suffix(".log")
    with (
        log.open("w") as kept,
        subprocess.Popen(
            [find_java(), "-jar", ivy, *options.split()],
            cwd=scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                kept.write(line)
                if line.startswith("downloading "):
                    report(line.split()[1].rpartition("/")[2])
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        where = urlsplit(mirror).hostname if mirror else "Maven Central"
        raise UnreachableError(
            f"Cannot download the jars of {jars.name} from {where} (see {log}): check the network, or --maven-mirror."
        )
    return scratch / "jars"


def _module(jars: JarSet) -> Element:
    module = Element("ivy-module", version="2.0")
    SubElement(module, "info", organisation="walbrook", module="jars")
    dependencies = SubElement(module, "dependencies", defaultconfmapping="default->default")
    for coordinate in jars.coordinates:
        group, name, version = coordinate.split(":")
        SubElement(
            dependencies, "dependency", org=group, name=name, rev=version, transitive=str(jars.transitive).lower()
        )
    for group, _, name in (each.partition(":") for each in jars.excluded):
        SubElement(dependencies, "exclude", org=group, module=name or "*")
    return module


def _ivy_settings(mirror: str | None) -> Element:
    root = Element("ivysettings")
    SubElement(root, "settings", defaultResolver="maven")
    repository = {"name": "maven", "m2compatible": "true"}
    if mirror:
        url = urlsplit(mirror)
        repository["root"] = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        if url.username:
            login = {"username": unquote(url.username), "passwd": unquote(url.password or "")}
            SubElement(root, "credentials", login, host=url.hostname or "", realm=_realm(repository["root"]))
    SubElement(SubElement(root, "resolvers"), "ibiblio", repository)
    return root


def _realm(repository: str) -> str:
    """Ivy gives a login only to the realm that it was stored for. If the mirror is away, Ivy will say so."""
    import httpx  # late, for the sake of `status`

    with suppress(httpx.HTTPError):
        challenge = httpx.head(repository.rstrip("/") + "/org/any/1/any-1.pom").headers.get("www-authenticate", "")
        return "".join(re.findall(r'realm="([^"]*)"', challenge)[:1])
    return ""


def _mirror(settings: Settings) -> str | None:
    if settings.maven_mirror:
        return settings.maven_mirror.get_secret_value()
    # The variable that Spark's own --packages honours.
    return os.environ.get("DEFAULT_ARTIFACT_REPOSITORY") or _mirror_of_maven(Path.home() / ".m2" / "settings.xml")


def _mirror_of_maven(path: Path) -> str | None:
    if not path.exists():
        return None
    try:
        maven = ElementTree.parse(path)
    except ElementTree.ParseError as error:
        raise UsageError(f"{path} is not valid XML ({error}): correct it, or give --maven-mirror.") from None
    for mirror in maven.findall(".//{*}mirror"):
        covered = {name.strip() for name in mirror.findtext("{*}mirrorOf", "").split(",")}
        if covered & {"*", "external:*", "central"} and "!central" not in covered:
            url = mirror.findtext("{*}url", "").strip()
            for server in maven.findall(".//{*}server"):
                login = [quote(server.findtext(f"{{*}}{part}", ""), safe="") for part in ("username", "password")]
                if server.findtext("{*}id") == mirror.findtext("{*}id") and all(login):
                    return url.replace("://", f"://{':'.join(login)}@", 1)
            return url
    return None
