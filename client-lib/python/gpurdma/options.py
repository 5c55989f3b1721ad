"""The keyword options of requests, and the one way in which requests are made."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from . import _structs as c
from ._arrays import Array, finish_pending_work
from ._native import word
from ._resource import Resource, Using, milliseconds, require_kind
from .errors import _invalid
from .request import Request

if TYPE_CHECKING:
    from .client import Client
    from .endpoint import Endpoint
    from .region import Region


class Signal(NamedTuple):
    """Sets, or adds to, an aligned 64-bit word of a host region once a copy's bytes are visible."""

    region: Region
    offset: int = 0
    value: int = 1
    add: bool = False


class Message(NamedTuple):
    """Up to 4 KiB that are sent once a copy's bytes have landed and its source is no longer read."""

    endpoint: Endpoint
    to: int | bytes
    payload: bytes = b""
    tag: int = 0


class Options(TypedDict, total=False):
    """As struct gpurdma_copy_opts. A `stream` is a PyTorch or CuPy stream, or a handle."""

    priority: Literal["bulk", "normal", "urgent"]
    timeout: float | None
    stream: Any
    lease: int
    signal: Signal
    message: Message
    durable: bool
    require: Iterable[str]
    avoid: Iterable[str]
    pack_src: bool
    pack_dst: bool
    chunk_bytes: int
    topic: int
    data: int
    buffered: bool
    until_matched: bool


_FLAGS = {
    "durable": (0, c.DURABLE),
    "buffered": (0, c.BUFFERED),
    "until_matched": (0, c.UNTIL_MATCHED),
    "pack_src": (c.NO_PACK_SRC, c.PACK_SRC),
    "pack_dst": (c.NO_PACK_DST, c.PACK_DST),
}


def choose(table: dict[str, int], name: str, what: str) -> int:
    if name not in table:
        raise _invalid(f"{name!r} is no {what}; choose from {', '.join(table)}")
    return table[name]


def _channels(names: Iterable[str]) -> int:
    return sum({choose(c.CHANNELS, name, "channel") for name in ([names] if isinstance(names, str) else names)})


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise TypeError(f"a {type(stream).__name__} is no CUDA stream; pass a PyTorch or CuPy one, or a handle")
    return word(handle, "stream")


class Submission:
    """Gathers what a call uses: resources to keep open, arrays to keep alive, and regions made for it alone."""

    def __init__(self, client: Client) -> None:
        require_kind(client, "client")
        self.client = client
        self.resources: list[Resource] = [client]
        self.temporaries: list[Resource] = []
        self.arrays: list[Array] = []
        self._keep: list[object] = []
        self._on_stream = False

    def __enter__(self) -> Submission:
        return self

    def __exit__(self, *exception: object) -> None:
        for resource in self.temporaries:
            resource.close()

    def use(self, resource: Resource, kind: str = "region") -> int:
        require_kind(resource, kind)
        resource._check()
        if resource._parent is not self.client:
            raise _invalid(f"the {resource._kind} belongs to another client; share it, and attach its token")
        self.resources.append(resource)
        return resource._pointer

    def keep(self, value: object) -> None:
        """Until the call has returned."""
        self._keep.append(value)

    def _read_option(self, opts: c.CopyOpts, name: str, value: Any) -> None:
        if name in _FLAGS:
            opts.flags |= _FLAGS[name][bool(value)]
        elif name == "priority":
            opts.priority = choose(c.PRIORITIES, value, name)
        elif name == "timeout":
            opts.timeout_ms = milliseconds(value)
        elif name in ("lease", "data", "topic", "chunk_bytes"):
            setattr(opts, name, word(value, name, 64 if name in ("lease", "data") else 32))
            opts.flags |= c.WITH_DATA if name == "data" else 0
        elif name in ("require", "avoid"):
            setattr(opts, f"{name}_channels", _channels(value))
        elif name == "stream":
            opts.stream = _stream_handle(value)
            opts.flags |= c.ON_STREAM
            self._on_stream = True
        elif name == "signal":
            opts.signal = c.SIGNAL_ADD if value.add else c.SIGNAL_SET
            opts.signal_region = self.use(value.region)
            value.region._require_writable("signal's region")
            opts.signal_offset = word(value.offset, "signal's offset")
            opts.signal_value = word(value.value, "signal's value")
        else:
            payload = bytes(memoryview(value.payload))
            message = c.Message(endpoint=self.use(value.endpoint, "endpoint"), to=value.endpoint._peer(value.to))
            message.tag, message.buffer, message.bytes = word(value.tag, "tag"), payload, len(payload)
            self.keep(message)
            opts.message = ctypes.addressof(message)

    def read(self, options: Options) -> c.CopyOpts:
        opts = c.CopyOpts()
        for name, value in options.items():
            if name not in Options.__annotations__:
                raise TypeError(f"there is no option {name!r}; choose from {', '.join(Options.__annotations__)}")
            if value is not None:
                self._read_option(opts, name, value)
        return opts

    def submit_all(
        self,
        options: Sequence[Options],
        call: Callable[[list[c.CopyOpts], Any], int],
        value: ctypes.c_uint64 | None = None,
    ) -> list[Request]:
        """`call` takes the C options and an array for the ids."""
        all_opts = [self.read(each) for each in options]
        if self.arrays and not self._on_stream:
            finish_pending_work(self.arrays)
        tracker = self.client._tracker
        shared = _Shared(self.temporaries, len(options)) if self.temporaries else None
        holds = (*self.resources, *self.arrays)
        requests = [Request(tracker, holds, shared) for _ in options]
        for request, opts in zip(requests, all_opts):
            opts.context, request._previous = request._key, value
        try:
            with Using(self.resources):
                tracker.submit(requests, lambda ids: call(all_opts, ids))
        finally:
            if requests[0]._id:
                self.temporaries = []
        return requests

    def submit(self, options: Options, function: Any, *arguments: Any, value: ctypes.c_uint64 | None = None) -> Request:
        """For a C function whose last arguments are the options and the request, and that may set `value`."""
        return self.submit_all([options], lambda opts, ids: function(*arguments, ctypes.byref(opts[0]), ids), value)[0]


class _Shared:
    """Closes a call's own regions once it has been called for each of the call's requests."""

    def __init__(self, resources: list[Resource], requests: int) -> None:
        self._resources = resources
        self._turns = list(range(requests))

    def __call__(self) -> None:
        if self._turns.pop() == 0:
            for resource in self._resources:
                resource.close()
