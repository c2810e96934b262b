"""`walbrook jars`."""

from infra.jars import KAFKA, S3, SPARK
from schemas.settings import Settings
from walbrook.options import with_settings
from walbrook.terminal import fetch_jars


@with_settings("maven_mirror")
def jars(settings: Settings) -> None:
    """Download every jar now, for an image or a machine that goes offline."""
    for each in (KAFKA, SPARK, S3):
        print(fetch_jars(each, settings))
