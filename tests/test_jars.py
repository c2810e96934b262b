"""Jars come through the user's mirror, once."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from infra.jars import JarSet, resolve
from schemas.errors import UnreachableError
from schemas.settings import Settings

JARS = JarSet("Sample", ("org.example:sample:1.0",), transitive=False)
POM = b"<project><groupId>org.example</groupId><artifactId>sample</artifactId><version>1.0</version></project>"
FILES = {"/maven/org/example/sample/1.0/sample-1.0.pom": POM, "/maven/org/example/sample/1.0/sample-1.0.jar": b"jar"}


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_allowed = self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:open@sesame').decode()}"
        body = FILES.get(self.path, b"") if is_allowed else b""
        self.send_response(200 if body else 404 if is_allowed else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="Company repository"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "DEFAULT_ARTIFACT_REPOSITORY"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_mavens_own_mirror_and_login_are_used_and_later_starts_work_offline(mirror, tmp_path):
    (tmp_path / ".m2").mkdir()
    (tmp_path / ".m2/settings.xml").write_text(
        f"""<settings xmlns="urn:maven">
              <mirrors><mirror><id>ours</id><mirrorOf>*</mirrorOf>
                <url>http://127.0.0.1:{mirror.server_port}/maven</url></mirror></mirrors>
              <servers><server><id>ours</id><username>me</username><password>open@sesame</password></server></servers>
            </settings>"""
    )
    reported = []
    folder = resolve(JARS, Settings(), reported.append)
    assert (reported, (folder / "sample-1.0.jar").read_bytes()) == (["sample-1.0.jar"], b"jar")
    mirror.shutdown()
    assert resolve(JARS, Settings(), reported.append) == folder


def test_a_failed_download_leaves_no_half_of_a_set_and_no_password(mirror, tmp_path):
    settings = Settings(maven_mirror=f"http://me:wrong-sesame@127.0.0.1:{mirror.server_port}/maven")
    with pytest.raises(UnreachableError, match="--maven-mirror") as raised:
        resolve(JARS, settings, print)
    assert not JARS.folder.exists()
    assert "sesame" not in str(raised.value) + "".join(path.read_text() for path in JARS.folder.parent.iterdir())
