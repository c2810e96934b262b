"""Walbrook works outside the checkout: installed from a wheel, and from a git URL."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from tests.support.pipeline import walbrook

ROOT = Path(__file__).parent.parent


def install(requirement, folder):
    subprocess.run([find_uv_bin(), "venv", "-q", "-p", sys.executable, folder], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "-p", folder, requirement], check=True)
    return folder


def shipped(environment):
    (packages,) = environment.glob("lib/*/site-packages")
    (record,) = packages.glob("walbrook-*.dist-info/RECORD")
    return {line for line in record.read_text().splitlines() if ".dist-info/" not in line and not line.startswith("..")}


def test_the_demo_runs_from_a_wheel_and_git_gives_the_same_files(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "lake"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run(["git", *identity, *step], cwd=repository, check=True)
    subprocess.run([find_uv_bin(), "build", "-q", "--wheel", "-o", tmp_path, repository], check=True)
    from_wheel = install(next(tmp_path.glob("*.whl")), tmp_path / "from-wheel")
    assert shipped(install(f"git+{repository.as_uri()}", tmp_path / "from-git")) == shipped(from_wheel)

    # PostgreSQL may run as another user, who must be able to enter it.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"TMPDIR": scratch}
        done = walbrook("demo", "--seconds", 1, program=from_wheel / "bin/walbrook", cwd=scratch, env=environment)
        assert (done.returncode, done.stdout.count("rows, equal")) == (0, 4), done.stderr
        assert list(Path(scratch).iterdir()) == []
