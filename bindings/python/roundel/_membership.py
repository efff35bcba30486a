"""A worker's connection to an elastic launcher, which assigns it a rank in each epoch.

An epoch is a period with a fixed set of workers. launcher/elastic defines the JSON messages.
"""

from __future__ import annotations

import functools
import json
import os
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

from roundel._process_sets import ProcessSet
from roundel.common.exceptions import HorovodInternalError, PeerError

_HEADER = struct.Struct("<Ix")
"""A frame's header: the payload's size, and a channel number that is unused here."""
_RECALL_VARIABLE = "ROUNDEL_RECALL"
"""Gives `init` the connection's descriptor, so that the launcher can cancel a rendezvous."""


def is_elastic() -> bool:
    """Whether the launcher continues the job after it loses or gains a worker."""
    return bool(os.environ.get("ROUNDEL_LOBBY"))


def keeps_ranks() -> bool:
    """Whether the launcher gives a lost worker's rank to a replacement."""
    return bool(os.environ.get("ROUNDEL_RESPAWN"))


def report(kind: str, **details: object) -> None:
    send_frame(_connection(), json.dumps({"kind": kind, **details}))


def poll(kind: str) -> dict[str, Any] | None:
    """Returns the next message of this kind if it has arrived, and drops all earlier messages."""
    while _has_arrived():
        if (message := _receive())["kind"] == kind:
            return message
    return None


def wait_for(*kinds: str) -> dict[str, Any]:
    """Waits for a message of these kinds. Raises if the worker is dismissed or the job fails."""
    while (message := _receive())["kind"] not in kinds:
        if message["kind"] == "leave":
            raise SystemExit(0)
        if message["kind"] == "end":
            raise PeerError(f"the job cannot go on: {message['reason']}")
    return message


class _ElasticRendezvous:
    """Joins each epoch of an elastic job with the arguments of the program's call to `init`."""

    _init: Callable[[list[ProcessSet]], None]
    _sets: Sequence[ProcessSet]
    is_catching_up = False
    """Whether other workers may be at another point of the program: from the start of any epoch
    but the first, until all have met in the elastic function."""

    def join(self, init: Callable[[list[ProcessSet]], None], sets: Sequence[ProcessSet]) -> None:
        """Joins the first epoch. `init` joins the job that the environment describes."""
        self._init, self._sets = init, sets
        self._join_with_retries(PeerError)

    def rejoin(self) -> None:
        """If a new worker's settings differ, all ranks get a ValueError, and the old ones retry."""
        self._join_with_retries(HorovodInternalError, ValueError)

    def _join_with_retries(self, *retried: type[Exception]) -> None:
        """Asks the launcher for a rank until a rendezvous succeeds."""
        while True:
            report("waiting")
            os.environ.update(wait_for("place")["variables"])
            self.is_catching_up = os.environ["ROUNDEL_ELASTIC_EPOCH"] != "1"
            os.environ[_RECALL_VARIABLE] = str(_connection().fileno())
            try:
                return self._init_with_size(int(os.environ["ROUNDEL_SIZE"]))
            except retried as error:
                suspects = error.ranks if isinstance(error, PeerError) else []
                report("leaving", error=f"{type(error).__name__}: {error}", suspects=suspects)
            finally:
                del os.environ[_RECALL_VARIABLE]

    def _init_with_size(self, size: int) -> None:
        """Leaves out the process sets that have a rank beyond the new size."""
        all_ranks = list(range(size))
        for each in self._sets:
            each.process_set_id = 0 if each.ranks == all_ranks else None
        fitting = [each for each in self._sets if all(rank < size for rank in each.ranks)]
        self._init([each for each in fitting if each.ranks != all_ranks])


rendezvous = _ElasticRendezvous()


@functools.cache
def _connection() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    connection.connect(os.environ["ROUNDEL_LOBBY"].replace("@", "\0", 1))
    send_frame(connection, os.environ["ROUNDEL_WORKER"])
    return connection


def send_frame(connection: socket.socket, text: str) -> None:
    payload = text.encode()
    connection.sendall(_HEADER.pack(len(payload)) + payload)


def _has_arrived() -> bool:
    try:
        _connection().recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    return True


def _receive() -> dict[str, Any]:
    message: dict[str, Any] = json.loads(read_frame(_connection()))
    return message


def read_frame(connection: socket.socket) -> str:
    (size,) = _HEADER.unpack(_read(connection, _HEADER.size))
    return _read(connection, size).decode()


def _read(connection: socket.socket, size: int) -> bytes:
    """Reads without buffering, because `init` must see any later message on the socket."""
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionError("roundelrun's agent on this host has gone")
        data += part
    return data
