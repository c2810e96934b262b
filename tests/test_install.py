"""Walbrook works outside the checkout: installed from a wheel, and from a git URL."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from tests.support.pipeline import eventually, walbrook

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def install(requirement, folder):
    subprocess.run([find_uv_bin(), "venv", "-q", "-p", sys.executable, folder], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "-p", folder, requirement], check=True)
    return folder


def shipped(environment):
    (packages,) = environment.glob("lib/*/site-packages")
    (record,) = packages.glob("walbrook-*.dist-info/RECORD")
    return {line for line in record.read_text().splitlines() if ".dist-info/" not in line and not line.startswith("..")}


def test_the_demo_runs_from_a_wheel_and_the_producer_from_git_without_spark(tmp_path, database, new_pipeline):
    repository = tmp_path / "repository"
    shutil.copytree(
        ROOT, repository, ignore=shutil.ignore_patterns(".git", ".venv", ".tools", ".*_cache", "__pycache__", "lake")
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run(["git", *identity, *step], cwd=repository, check=True)
    subprocess.run([find_uv_bin(), "build", "-q", "--wheel", "-o", tmp_path, repository], check=True)
    from_wheel = install(f"{next(tmp_path.glob('*.whl'))}[spark]", tmp_path / "from-wheel")
    without_spark = install(f"git+{repository.as_uri()}", tmp_path / "from-git")
    assert shipped(without_spark) == shipped(from_wheel)
    assert not list(without_spark.glob("lib/*/site-packages/pyspark"))

    database.run("create table t (id int primary key); insert into t values (1)")
    pipeline = new_pipeline("public.t")
    refused = walbrook("run", *pipeline.flags, program=without_spark / "bin/walbrook", env=ENVIRONMENT)
    assert (refused.returncode, "'.[spark]'" in refused.stderr) == (2, True)
    pipeline.start("produce", program=without_spark / "bin/walbrook", env=ENVIRONMENT)
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])
    pipeline.stop()

    # PostgreSQL may run as another user, who must be able to enter it.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        environment = ENVIRONMENT | {"TMPDIR": scratch}
        done = walbrook("demo", "--seconds", 1, program=from_wheel / "bin/walbrook", cwd=scratch, env=environment)
        assert (done.returncode, done.stdout.count("rows, equal")) == (0, 4), done.stderr
        assert list(Path(scratch).iterdir()) == []
