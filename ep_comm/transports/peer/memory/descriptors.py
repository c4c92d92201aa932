"""Hands a file descriptor to other processes of the same user, through a socket that has no file.

The socket's name is random, so a rank on another host or in another network namespace simply doesn't find it.
"""

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Iterator


class Offer:
    """Serves `descriptor`, which it owns, until `close`."""

    def __init__(self, descriptor: int) -> None:
        self.name, self._descriptor = f"ep_comm-{secrets.token_hex(16)}", descriptor
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(socket.SOMAXCONN)
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._open = True
        self._server.start()

    def _serve(self) -> None:
        while self._open:
            with self._listener.accept()[0] as guest, contextlib.suppress(OSError):
                _, user, _ = struct.unpack("iII", guest.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user == os.geteuid():
                    socket.send_fds(guest, [b"!"], [self._descriptor], socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._open = False
        with socket.socket(socket.AF_UNIX) as last_guest:
            last_guest.connect(f"\0{self.name}")
        self._server.join()
        self._listener.close()
        os.close(self._descriptor)


@contextlib.contextmanager
def fetch(name: str, timeout_s: float) -> Iterator[int]:
    """This process's copy of an offered descriptor, for the length of the block."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        try:
            connection.connect(f"\0{name}")
        except ConnectionRefusedError:
            raise OSError("it is on another host or in another network namespace, or has died") from None
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    if not descriptors:
        raise OSError("it belongs to another user, or this process has too many open files")
    try:
        yield descriptors[0]
    finally:
        os.close(descriptors[0])
