"""A TCP relay that stands for the network between a member and its coordinator."""

import contextlib
import math
import socket
import threading
import time

_BULK_BYTES = 16 << 10


class SharedLink:
    """A link of one speed in each direction, for which the connections of several relays take turns."""

    def __init__(self, bytes_per_s):
        self.bytes_per_s = bytes_per_s
        self._free_at = {True: 0.0, False: 0.0}
        self._lock = threading.Lock()

    def carry(self, size, is_upward):
        with self._lock:
            now = time.monotonic()
            self._free_at[is_upward] = done_at = max(now, self._free_at[is_upward]) + size / self.bytes_per_s
        time.sleep(done_at - now)


class Relay:
    def __init__(self, port, bytes_per_s=None, link=None):
        self._link = link
        self.bytes_per_s = bytes_per_s
        self.bytes_up = self.bytes_down = 0
        self.overheard = bytearray()
        """The first megabyte."""
        self.deaf_after_bytes_up = None
        """Once this much has gone up, replies are lost."""
        self.is_dammed_up = False
        self._dams = {True: math.inf, False: math.inf}
        self._dam_is_open = threading.Event()
        self._target = port
        self._is_up = True
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_up = False
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._is_up, self.deaf_after_bytes_up = True, None

    def dam(self, after_bytes, *, upward):
        """Once so many more have passed that way, bulk data waits. Small messages go on."""
        self.is_dammed_up = False
        self._dam_is_open = threading.Event()
        self._dams[upward] = self._passed(upward) + after_bytes

    def open_dam(self):
        self._dam_is_open.set()

    def close(self):
        self.open_dam()
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _passed(self, is_upward):
        return self.bytes_up if is_upward else self.bytes_down

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self._target)) as far:
            self._sockets += [near, far]
            if self._is_up:
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                downward = threading.Thread(target=self._pump, args=(far, near, False), daemon=True)
                downward.start()
                self._pump(near, far, True)
                downward.join()

    def _pump(self, source, sink, is_upward):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if len(data) > _BULK_BYTES and self._passed(is_upward) >= self._dams[is_upward]:
                    self.is_dammed_up = True
                    self._dam_is_open.wait()
                if len(self.overheard) < 1 << 20:
                    self.overheard += data
                if is_upward:
                    self.bytes_up += len(data)
                elif self.deaf_after_bytes_up is not None and self.bytes_up >= self.deaf_after_bytes_up:
                    continue
                else:
                    self.bytes_down += len(data)
                if self._link:
                    self._link.carry(len(data), is_upward)
                sink.sendall(data)
                if self.bytes_per_s:
                    time.sleep(len(data) / self.bytes_per_s)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
