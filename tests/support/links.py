"""Ports that stay a test's own, and connections that it can record and cut."""

import math
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from select import select


@contextmanager
def reserved_port():
    """A daemon can listen on it, again after a restart, and meanwhile the kernel gives it to no other test."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # only there can another socket bind a port that is held without listening
            holder.close()
        yield port


class Link:
    """A TCP proxy on loopback. With `record`, `streams` has the bytes of each connection and direction."""

    def __init__(self, port, record=False):
        self._target, self._listener = ("127.0.0.1", port), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._open, self._lingering, self._threads = set(), {}, []
        self._up, self.carried = True, 0
        self._record, self.streams = record, []
        self._limit, self._on_limit = math.inf, None

    def __enter__(self):
        self._stop, self._stopped = socket.socketpair()
        self._start(self._accept)
        return self

    def __exit__(self, *exception):
        self._stop.close()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in (self._stopped, self._listener, *self._lingering.values()):
            end.close()

    def cut(self):
        self._up = False
        for end in list(self._open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._up = True

    def after(self, count, callback):
        """Call `callback` once, when `count` more bytes have passed."""
        self._on_limit, self._limit = callback, self.carried + count

    def linger(self):
        """From now on the target never learns that one of the present connections has ended."""
        for far in list(self._open):
            with suppress(OSError):
                self._lingering[far] = far.dup()

    def _start(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        while self._stopped not in select([self._listener, self._stopped], [], [])[0]:
            self._start(self._carry, self._listener.accept()[0])

    def _carry(self, near):
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            self._open.add(far)
            streams = {near: bytearray(), far: bytearray()} if self._record else {}
            self.streams += streams.values()
            try:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self._up:
                    for source in select([near, far], [], [])[0]:
                        if not (data := source.recv(2**16)):
                            return
                        if streams:
                            streams[source] += data
                        (far if source is near else near).sendall(data)
                        self.carried += len(data)
                    if self.carried >= self._limit:
                        self._limit = math.inf
                        self._on_limit()
            finally:
                self._open.remove(far)
