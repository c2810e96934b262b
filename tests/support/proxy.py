"""A TCP proxy on loopback, whose connections can be cut or left to hang."""

import socket
import threading
from contextlib import suppress

from infra.processes import LOOPBACK


class Link(threading.Thread):
    def __init__(self, client, server):
        super().__init__(daemon=True)
        self._ends = client, server
        self._closed = threading.Event()
        self.is_stalled = False
        self.traffic = 0

    def run(self):
        """Each direction has a thread, so that a side which does not read can still hang up."""
        pumps = [threading.Thread(target=self._pump, args=ends, daemon=True) for ends in (self._ends, self._ends[::-1])]
        for pump in pumps:
            pump.start()
        self._closed.wait()
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for pump in pumps:
            pump.join()
        for end in self._ends:
            end.close()

    def _pump(self, source, target):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_stalled:
                target.sendall(data)
                self.traffic += len(data)
        # When stalled, neither side hears of the other again, not even that it hung up.
        if not self.is_stalled:
            self.cut()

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
