"""One place on S3, as each of the three clients wants to be told of it. All take their keys from AWS's own sources."""

import os
from dataclasses import dataclass
from functools import cache, cached_property

from pyarrow import fs

from schemas.errors import UnreachableError, UsageError
from schemas.names import S3_SCHEME
from schemas.settings import Settings

_HADOOP_LOGINS = (
    # Spark passes the driver's AWS_* keys on to its executors as Hadoop's settings.
    "org.apache.hadoop.fs.s3a.TemporaryAWSCredentialsProvider",
    "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider",
)
_REFUSALS = (
    "ACCESS_DENIED",
    "INVALID_ACCESS_KEY_ID",
    "SIGNATURE_DOES_NOT_MATCH",
    "status 301",
    "status 400",
    "status 403",
)


@dataclass(frozen=True)
class S3:
    endpoint: str | None
    region: str

    @staticmethod
    def of(settings: Settings) -> S3:
        if settings.s3_endpoint:  # not Amazon's, so its clients have no business with EC2's metadata service
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        return _shared(settings.s3_endpoint, settings.s3_region or os.environ.get("AWS_REGION") or "us-east-1")

    @cached_property
    def files(self) -> fs.FileSystem:
        return fs.S3FileSystem(endpoint_override=self.endpoint, region=self.region, request_timeout=60)

    @property
    def for_spark(self) -> dict[str, str]:
        options = {"endpoint.region": self.region, "aws.credentials.provider": ",".join(_HADOOP_LOGINS)}
        # It reads only the log, whose files are small.
        options |= {"input.stream.type": "classic", "fast.upload.buffer": "array"}
        if self.endpoint:
            options |= {"endpoint": self.endpoint, "path.style.access": "true"}
        return {f"spark.hadoop.fs.s3a.{name}": value for name, value in options.items()}

    @property
    def for_deltalake(self) -> dict[str, str]:
        elsewhere = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ALLOW_HTTP": "true"} if self.endpoint else {}
        return {"AWS_REGION": self.region} | elsewhere

    def require_bucket(self, lake: str) -> None:
        bucket = lake.removeprefix(S3_SCHEME).partition("/")[0]
        try:
            is_there = self.files.get_file_info(bucket).type != fs.FileType.NotFound
        except OSError as error:
            if any(refusal in str(error) for refusal in _REFUSALS):
                raise UsageError(
                    f"S3 refuses to show the bucket {bucket}: "
                    "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, their rights, and --s3-region."
                ) from None
            where = self.endpoint or "Amazon"
            raise UnreachableError(f"S3 does not answer at {where}: check the network, or --s3-endpoint.") from None
        if not is_there:
            raise UsageError(f"There is no bucket {bucket}: make it, or correct --lake.")


_shared = cache(S3)
