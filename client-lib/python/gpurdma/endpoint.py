"""Tagged messages and byte pipes."""

from __future__ import annotations

import ctypes
import errno
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _structs as c
from ._arrays import dense, finish_pending_work
from ._native import check, decode, lib, word
from ._resource import Resource, free_once, require_kind, slices, using
from .errors import _error, _invalid
from .options import Options, Submission
from .request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .client import Client


@dataclass(frozen=True, slots=True)
class Envelope:
    """A message that waits. `claim` is not 0 if only Endpoint.recv_claimed can take it."""

    peer: int
    tag: int
    nbytes: int
    data: int | None
    claim: int


@dataclass(frozen=True, slots=True)
class EndpointInfo:
    """Messages that no receive has taken, large ones that went as copies, and those that could not, with the latest
    cause."""

    waiting: int
    waiting_bytes: int
    copied: int
    fell_back: int
    why: str


def _address(address: bytes) -> Any:
    if len(address) != c.ADDRESS_BYTES:
        raise _invalid(f"an address has {c.ADDRESS_BYTES} bytes, and this has {len(address)}")
    return ctypes.byref(c.Address.from_buffer_copy(address))


def _selector(tag: int | None, mask: int) -> tuple[int, int]:
    return (0, 0) if tag is None else (word(tag, "tag"), word(mask, "mask"))


def _ranges(submission: Submission, buffers: Any, written: bool) -> tuple[Any, int]:
    """A list or tuple is a vector of buffers."""
    each = buffers if isinstance(buffers, list | tuple) else [buffers]
    arrays = [dense(buffer, "buffer", written) for buffer in each]
    submission.arrays += arrays
    return (c.Range * len(arrays))(*[c.Range(array.address, array.span) for array in arrays]), len(arrays)


class Endpoint(Resource):
    """A peer is another endpoint's address, or the number that a result or peer_of() gave for it. Buffers are
    contiguous arrays, GPU or host, or lists of them. A tag of None matches any."""

    _kind = "endpoint"

    def __init__(self, client: Client, unmatched_bytes: int) -> None:
        require_kind(client, "client")
        opts = c.EndpointOpts(unmatched_bytes=word(unmatched_bytes, "unmatched_bytes"))
        pointer, address = ctypes.c_void_p(), c.Address()
        with using(client):
            check(lib.gpurdma_endpoint_open(client._pointer, ctypes.byref(opts), ctypes.byref(pointer)))
            super().__init__(pointer.value or 0, client)
            check(lib.gpurdma_endpoint_address(pointer, ctypes.byref(address)))
        self._client = client
        self.address = bytes(address)

    def _free(self) -> None:
        free_once(lib.gpurdma_endpoint_close, self._unfreed)

    def info(self) -> EndpointInfo:
        info = c.EndpointInfo()
        with using(self):
            check(lib.gpurdma_endpoint_query(self._pointer, ctypes.byref(info)))
        return EndpointInfo(info.waiting, info.waiting_bytes, info.copied, info.fell_back, decode(info.why))

    def peer_of(self, address: bytes) -> int:
        number = ctypes.c_uint64()
        with using(self):
            check(lib.gpurdma_peer_of(self._pointer, _address(address), ctypes.byref(number)))
        return number.value

    def peer_address(self, peer: int) -> bytes:
        address = c.Address()
        with using(self):
            check(lib.gpurdma_peer_address(self._pointer, word(peer, "peer"), ctypes.byref(address)))
        return bytes(address)

    def peer_forget(self, peer: int) -> None:
        """Undoes peer_of, or a call that was given the address, so that the number can go once its peer has."""
        with using(self):
            check(lib.gpurdma_peer_forget(self._pointer, word(peer, "peer")))

    def _peer(self, peer: int | bytes | None) -> int:
        return 0 if peer is None else self.peer_of(peer) if isinstance(peer, bytes) else word(peer, "peer")

    def send(self, to: int | bytes, buffer: Any, tag: int = 0, **options: Unpack[Options]) -> Request:
        submission = Submission(self._client)
        arguments = (
            submission.use(self, self._kind),
            self._peer(to),
            word(tag, "tag"),
            *_ranges(submission, buffer, False),
        )
        return submission.submit(options, lib.gpurdma_sendv, *arguments)

    def recv(
        self,
        buffer: Any,
        sender: int | bytes | None = None,
        tag: int | None = None,
        mask: int = c.EXACT_TAG,
        **options: Unpack[Options],
    ) -> Request:
        submission = Submission(self._client)
        arguments = (submission.use(self, self._kind), self._peer(sender), *_selector(tag, mask))
        return submission.submit(options, lib.gpurdma_recvv, *arguments, *_ranges(submission, buffer, True))

    def probe(
        self,
        sender: int | bytes | None = None,
        tag: int | None = None,
        mask: int = c.EXACT_TAG,
        *,
        topic: int = 0,
        claim: bool = False,
        timeout: float | None = 0,
    ) -> Envelope | None:
        """The message that such a receive would take, or None if there is none after `timeout` seconds."""
        found, flags = c.Envelope(), c.PROBE_CLAIM if claim else 0
        selector = (self._peer(sender), *_selector(tag, mask), word(topic, "topic", 32))
        for timeout_ms in slices(timeout):
            with using(self):
                status = lib.gpurdma_probe(self._pointer, *selector, flags, timeout_ms, ctypes.byref(found))
            if status != -errno.ENOMSG:
                check(status)
                data = found.data if found.flags & c.HAS_DATA else None
                return Envelope(found.peer, found.tag, found.bytes, data, found.claim)
        return None

    def recv_claimed(self, envelope: Envelope, buffer: Any, **options: Unpack[Options]) -> Request:
        submission = Submission(self._client)
        arguments = (
            submission.use(self, self._kind),
            word(envelope.claim, "claim"),
            *_ranges(submission, buffer, True),
        )
        return submission.submit(options, lib.gpurdma_recv_claimed, *arguments)

    def recv_bytes(
        self, sender: int | bytes | None = None, tag: int | None = None, *, timeout: float | None = None
    ) -> tuple[bytes, Envelope]:
        """Waits for a message of any size."""
        envelope = self.probe(sender, tag, claim=True, timeout=timeout)
        if envelope is None:
            raise _error(errno.ETIMEDOUT, f"no such message has come in {timeout} s; check the sender and the tag")
        payload = bytearray(envelope.nbytes)
        self.recv_claimed(envelope, payload).wait()
        return bytes(payload), envelope

    def _pipe(self, function: Any, peer: int | bytes, buffer: Any, written: bool) -> int:
        submission = Submission(self._client)
        ranges = _ranges(submission, buffer, written)
        finish_pending_work(submission.arrays)
        with using(self):
            return check(function(self._pointer, self._peer(peer), *ranges))

    def pipe_put(self, to: int | bytes, buffer: Any) -> int:
        """Writes to the pair's byte stream without waiting, and returns how many bytes it took."""
        return self._pipe(lib.gpurdma_pipe_put, to, buffer, False)

    def pipe_get(self, sender: int | bytes, buffer: Any) -> int:
        return self._pipe(lib.gpurdma_pipe_get, sender, buffer, True)
