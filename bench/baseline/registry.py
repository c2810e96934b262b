"""Stands in for a schema registry: the converter calls it once for each schema, and the job reads the files."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from infra.processes import LOOPBACK


class Registry:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        ids: dict[bytes, int] = {}

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                schema = self.rfile.read(int(self.headers["Content-Length"]))
                if schema not in ids:
                    ids[schema] = len(ids) + 1
                    (folder / f"{ids[schema]}.avsc").write_bytes(schema)
                subject = self.headers["X-Registry-ArtifactId"]
                answer = {"id": subject, "version": "1", "globalId": ids[schema], "contentId": ids[schema]}
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_: object) -> None:
                pass

        self._server = HTTPServer((LOOPBACK, 0), Handler)
        self.url = f"http://{LOOPBACK}:{self._server.server_port}/apis/registry/v2"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
