"""A TCP proxy on loopback, whose connections can be cut or left to hang."""

import select
import socket
import threading
from contextlib import suppress

from infra.processes import LOOPBACK


class Link(threading.Thread):
    def __init__(self, client, server):
        super().__init__(daemon=True)
        self._peers = {client: server, server: client}
        self._closed = threading.Event()
        self.is_stalled = False
        self.traffic = 0

    def run(self):
        with suppress(OSError):
            while not self._closed.is_set():
                for end in select.select(self._peers, [], [], 0.05)[0]:
                    if self.is_stalled:
                        self._closed.wait()  # neither side hears of the other again, not even that it hung up
                    elif data := end.recv(1 << 16):
                        self._peers[end].sendall(data)
                        self.traffic += len(data)
                    else:
                        self._closed.set()
        for end in self._peers:
            end.close()

    def cut(self):
        self._closed.set()


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._links = []
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def links(self):
        return [link for link in self._links if link.is_alive()]

    @property
    def traffic(self):
        return sum(link.traffic for link in self._links)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection((LOOPBACK, self.target_port))
                except OSError:
                    client.close()
                    continue
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link = Link(client, server)
                link.start()
                self._links.append(link)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for link in self.links:
            link.cut()
