"""Letters between ranks that need no store, and no rank but their sender and their reader.

A letter waits in its reader's kernel, so it outlives a sender that exits. A rank that is stopped still takes letters,
and one that has died or closed refuses them, which tells the two apart.
"""

import abc
import collections
import contextlib
import datetime
import json
import os
import secrets
import socket
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from ep_comm.ranks import machine

LOOPBACK = "127.0.0.1"
_PATIENCE_S = 1.0
_STORE_PATIENCE = datetime.timedelta(seconds=5)
_MOST_BYTES = 2**17
Letter = dict[str, Any]


class Address(NamedTuple):
    host: str
    port: int
    key: str
    """Known only to the ranks. A letter that lacks it is thrown away."""


class Mailbox(abc.ABC):
    address: Address

    @abc.abstractmethod
    def send(self, address: Address, letter: Letter | None) -> bool:
        """False if its owner has died or closed. With no `letter`, only asks that."""

    @abc.abstractmethod
    def take(self) -> Iterator[Letter]:
        """Those that have come, in order."""

    @abc.abstractmethod
    def host_store(self) -> tuple[dist.Store, int]:
        """An empty store, and the number by which the others reach it."""

    @abc.abstractmethod
    def reach_store(self, address: Address, number: int) -> dist.Store: ...

    @abc.abstractmethod
    def close(self) -> None: ...


_LISTENERS: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
# Or a forked child would hide its parent's death.
os.register_at_fork(after_in_child=lambda: list(map(socket.socket.close, _LISTENERS)))


class SocketMailbox(Mailbox):
    def __init__(self, on_one_host: bool) -> None:
        self._on_one_host = on_one_host
        self._listener = self._listen()
        self._listener.setblocking(False)
        weakref.finalize(self, self._listener.close)
        _LISTENERS.add(self._listener)
        host = LOOPBACK if on_one_host else machine.reachable_name()
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_hex(16))

    def _listen(self) -> socket.socket:
        if self._on_one_host or not socket.has_dualstack_ipv6():
            return socket.create_server((LOOPBACK if self._on_one_host else "", 0), backlog=socket.SOMAXCONN)
        return socket.create_server(("", 0), family=socket.AF_INET6, backlog=socket.SOMAXCONN, dualstack_ipv6=True)

    def send(self, address: Address, letter: Letter | None) -> bool:
        try:
            with socket.create_connection(address[:2], _PATIENCE_S) as line:
                if letter is not None:
                    line.sendall(address.key.encode() + json.dumps(letter).encode())
        except ConnectionRefusedError:
            return False
        except OSError:
            pass  # It may be out of reach only for now. Whoever waits for its answer has a timeout.
        return True

    def take(self) -> Iterator[Letter]:
        key = self.address.key.encode()
        while True:
            try:
                line = self._listener.accept()[0]
            except OSError:
                return
            line.settimeout(_PATIENCE_S)
            with line, line.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
                if secrets.compare_digest(lines.read(len(key)), key):
                    yield json.loads(lines.read(_MOST_BYTES))

    def host_store(self) -> tuple[dist.Store, int]:
        listener = self._listen()
        port = listener.getsockname()[1]
        return dist.TCPStore(
            LOOPBACK, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        ), port

    def reach_store(self, address: Address, number: int) -> dist.Store:
        # torch would try a closed port again and again.
        if not self.send(address._replace(port=number), None):
            raise RuntimeError("its host has closed it")
        return dist.TCPStore(address.host, number, timeout=_STORE_PATIENCE)

    def close(self) -> None:
        self._listener.close()


class InProcessMailbox(Mailbox):
    def __init__(self, neighbours: dict[Any, Any]) -> None:
        self._neighbours, self.address = neighbours, Address("", 0, secrets.token_hex(16))
        self._letters = neighbours["letters", self.address.key] = collections.deque[Letter]()

    def send(self, address: Address, letter: Letter | None) -> bool:
        letters = self._neighbours.get(("letters", address.key))
        if letters is not None and letter is not None:
            letters.append(letter)
        return letters is not None

    def take(self) -> Iterator[Letter]:
        while self._letters:
            yield self._letters.popleft()

    def host_store(self) -> tuple[dist.Store, int]:
        store = self._neighbours["store", self.address.key] = dist.HashStore()
        return store, 0

    def reach_store(self, address: Address, number: int) -> dist.Store:
        return self._neighbours["store", address.key]

    def close(self) -> None:
        self._neighbours.pop(("letters", self.address.key), None)
