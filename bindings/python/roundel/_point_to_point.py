"""Send and receive, for any framework whose tensors can be written in place."""

from typing import Any

from roundel import _native
from roundel._adapter import Functions, Tensor
from roundel._native import RECV, SEND
from roundel._process_sets import ProcessSet, global_process_set, id_of


class PointToPoint(Functions[Tensor]):
    def send(
        self,
        tensor: Tensor,
        dst: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> None:
        """Sends `tensor` to rank `dst`, waiting for its `recv`. `tensor` may then be reused."""
        inputs = (self._adapter.to_input(tensor),)
        _native.run(self._framework, SEND, name, id_of(process_set), inputs, None, dst, timeout)

    def send_async(
        self,
        tensor: Tensor,
        dst: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `send`, and returns a handle for `synchronize`."""
        inputs = (self._adapter.to_input(tensor),)
        return _native.submit(
            self._framework, SEND, name, id_of(process_set), inputs, None, dst, lambda _: None
        )

    def recv(
        self,
        tensor: Tensor,
        src: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Overwrites `tensor` with the one that rank `src` sends, and returns it."""
        return _native.run(
            self._framework, RECV, name, id_of(process_set), (tensor,), None, src, timeout
        )[0]

    def recv_async(
        self,
        tensor: Tensor,
        src: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `recv`, and returns a handle for `synchronize`."""
        return _native.submit(
            self._framework, RECV, name, id_of(process_set), (tensor,), None, src, None
        )
