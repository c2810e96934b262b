"""Finds the Java that Spark's launcher will use."""

import os
import re
import shutil
import subprocess
from functools import cache

from schemas.errors import UsageError

_OLDEST = 25
_REMEDY = f"install Java {_OLDEST} or later (on Debian, openjdk-{_OLDEST}-jre-headless), or point JAVA_HOME at it."


@cache
def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(f"{home}/bin/java" if home else "java")
    if java is None:
        raise UsageError(f"Kafka and Spark need Java, and {'JAVA_HOME' if home else 'PATH'} has none: {_REMEDY}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if not version or int(version[1]) < _OLDEST:
        raise UsageError(f"{java} is too old, or does not run: {_REMEDY}")
    return java
