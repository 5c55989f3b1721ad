"""A connection to this node's daemon, and all that is made through it."""

from __future__ import annotations

import atexit
import bisect
import contextlib
import ctypes
import errno
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import _structs as c
from ._arrays import Array, describe, forbid_resizing, span
from ._native import check, decode, encode, lib, word
from ._resource import Resource, Using, free_once, slices, using
from .endpoint import Endpoint
from .errors import _error, _invalid
from .layouts import _encode, _explain
from .options import Options, Submission, choose
from .prepared import Prepared, _options_of_each, _pointers
from .region import _ACCESS, Access, Form, Region, Token, _Exported, _form
from .request import Request, Tracker

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LOOKUP_SLICE_MS = 250  # each asks the other node anew
_start = operator.itemgetter(0)
_open_clients: set[Client] = set()


@atexit.register
def _close_all() -> None:
    """The library's threads must be done with registered arrays before the interpreter frees them."""
    for client in list(_open_clients):
        client.close()


class _Handle:
    """The C client, which owns the allocations, and so stays open while any tensor views one."""

    def __init__(self, pointer: int) -> None:
        self.pointer, self._pid = pointer, os.getpid()
        weakref.finalize(self, _Handle._close, self._pid, pointer).atexit = False

    @staticmethod
    def _close(pid: int, pointer: int) -> None:
        if pid == os.getpid():
            lib.gpurdma_close(pointer)

    def release(self, region: Iterator[int]) -> None:
        if self._pid == os.getpid():
            free_once(lib.gpurdma_release, region)


def _optional(text: str | None, what: str) -> bytes | None:
    return None if text is None else encode(text, what)


class Client(Resource):
    """Safe to use from many threads. The socket defaults to $GPURDMA_SOCKET, then the system's."""

    _kind = "client"

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, *, job: str | None = None, namespace: str | None = None
    ) -> None:
        opts = c.OpenOpts(job=_optional(job, "job"), name_space=_optional(namespace, "namespace"))
        opts.socket = None if socket is None else encode(os.fspath(socket), "socket")
        pointer = ctypes.c_void_p()
        check(lib.gpurdma_open(ctypes.byref(opts), ctypes.byref(pointer)))
        super().__init__(pointer.value or 0, None)
        self._handle = _Handle(self._pointer)
        self._tracker = Tracker(self)
        self._names: set[str] = set()
        self._index_lock = threading.RLock()
        self._by_address: list[tuple[int, Region]] = []
        _open_clients.add(self)

    def _free(self) -> None:
        self._tracker.end_all(lambda request: True)
        while self._names:
            lib.gpurdma_unpublish(self._pointer, encode(self._names.pop(), "name"))
        vars(self).pop("_handle", None)
        _open_clients.discard(self)

    def _adopt(self, pointer: int, array: Array, findable: bool = True) -> Region:
        region = Region(self, pointer, Form(array.shape, array.strides, array.dtype, array.typed), array.writable)
        region._array, region._findable = array, findable
        if findable:
            with self._index_lock:
                bisect.insort(self._by_address, (array.address, region), key=_start)
        return region

    def _forget(self, region: Region) -> None:
        if region._array is None or not region._findable:
            return
        with self._index_lock:
            place = bisect.bisect_left(self._by_address, region._array.address, key=_start)
            with contextlib.suppress(ValueError):
                del self._by_address[self._by_address.index((region._array.address, region), place)]

    def _region_around(self, array: Array, temporaries: list[Resource]) -> tuple[Region, int]:
        self._check()  # a fork may have left the lock taken
        with self._index_lock:
            place = bisect.bisect(self._by_address, array.address, key=_start)
            nearest = self._by_address[max(place - 1, 0) : place]
        for start, region in nearest:
            fits = start <= array.address and array.address + array.span <= start + region._size
            if fits and region._writable >= array.writable and region._is_current():
                return region, array.address - start
        (region,) = self._register([array if array.span else describe(bytearray(1))], 0, False)
        temporaries.append(region)
        return region, 0

    def _register(self, arrays: list[Array], flags: int, findable: bool) -> list[Region]:
        ranges = (c.Range * len(arrays))(*[c.Range(array.address, array.span) for array in arrays])
        pointers = (ctypes.c_void_p * len(arrays))()
        with using(self):
            check(lib.gpurdma_register_batch(self._pointer, ranges, len(arrays), flags, pointers))
            return [self._adopt(pointer, array, findable) for pointer, array in zip(pointers, arrays)]

    # Regions

    def alloc(self, shape: int | Sequence[int], dtype: Any = None, device: Any = None) -> Region:
        """Zeroed memory that takes the fastest way. `device` is a CUDA ordinal, "cuda:N", "cuda" for the framework's
        current one, or None for the host."""
        form, ordinal = _form(shape, dtype), _ordinal(device)
        size = word(span(form.shape, form.strides, form.dtype.itemsize), "size")
        address, pointer = ctypes.c_void_p(), ctypes.c_void_p()
        with using(self):
            check(lib.gpurdma_alloc(self._pointer, ordinal, size, ctypes.byref(address), ctypes.byref(pointer)))
            array = Array(address.value or 0, form.shape, form.strides, form.dtype, ordinal, True, None, form.typed)
            region = self._adopt(pointer.value or 0, array)
            region._exported = _Exported(array.address, size, ordinal)
        return region

    def register(self, array: Any, *, allow_staged: bool = True) -> Region:
        """Takes a PyTorch, CuPy or NumPy array, or any buffer. The region spans its first byte to its last.
        A CPU tensor can no longer be resized, as after its numpy()."""
        return self.register_batch([array], allow_staged=allow_staged)[0]

    def register_batch(self, arrays: Sequence[Any], *, allow_staged: bool = True) -> list[Region]:
        """All in one call to the daemon, or none."""
        flags = 0 if allow_staged else c.REGISTER_NO_STAGED
        described = [describe(array) for array in arrays]
        regions = self._register(described, flags, True)
        for array in described:
            forbid_resizing(array)
        return regions

    def register_file(self, file: Any, offset: int = 0, size: int = 0) -> Region:
        """Takes an open file or a descriptor, whose mode gives the access. A size of 0 is all up to its end."""
        descriptor = word(file if isinstance(file, int) else file.fileno(), "descriptor", 31)
        pointer = ctypes.c_void_p()
        with using(self):
            range_in_file = (word(offset, "offset"), word(size, "size"))
            check(lib.gpurdma_register_file(self._pointer, descriptor, *range_in_file, ctypes.byref(pointer)))
            return self._of_others(pointer.value or 0, None)

    def _of_others(self, pointer: int, form: Form | None) -> Region:
        info = c.RegionInfo()
        status = lib.gpurdma_query(pointer, ctypes.byref(info))
        region = Region(self, pointer, form or _form(info.bytes, None), bool(info.access & c.WRITE))
        if status < 0:
            error = _error(-status, decode(lib.gpurdma_last_error()))
            region.close()
            raise error
        return region

    def share_set(self, regions: Sequence[Region], access: Access = "rw") -> Token:
        """One token for an ordered set of regions."""
        submission = Submission(self)
        pointers = (ctypes.c_void_p * len(regions))(*map(submission.use, regions))
        rights, text = choose(_ACCESS, access, "access"), ctypes.create_string_buffer(c.TOKEN_MAX)
        if rights & c.WRITE and not all(region._writable for region in regions):
            raise _error(errno.EACCES, "the region is read-only; share it with access 'r'")
        with Using(submission.resources):
            check(lib.gpurdma_share_set(pointers, len(regions), rights, text))
            token = Token(decode(text.value))
            token._forms = tuple(Form(r.shape, r.strides, r._dtype, r._typed) for r in regions)
            for region in regions:
                region._tokens.add(token)
        return token

    def attach_set(self, token: str) -> list[Region]:
        text = encode(token, "token")
        pointers = (ctypes.c_void_p * check(lib.gpurdma_token_regions(text)))()
        forms = getattr(token, "_forms", None) or [None] * len(pointers)
        with using(self):
            check(lib.gpurdma_attach_set(self._pointer, text, 0, pointers, len(pointers)))
            return [self._of_others(pointer, form) for pointer, form in zip(pointers, forms)]

    def attach(self, token: str) -> Region:
        if (count := check(lib.gpurdma_token_regions(encode(token, "token")))) != 1:
            raise _invalid(f"the token grants {count} regions; use attach_set")
        return self.attach_set(token)[0]

    # Copies

    def copy(self, destination: Any, source: Any, **options: Unpack[Options]) -> Request:
        """Each side is a region, a view, Pages, Pieces, Fields or an array. A GPU array's current stream is waited
        for unless `stream` is given; for the others, order your own kernels."""
        with Submission(self) as submission:
            layouts, origin = _encode(submission, [destination], source)
            return submission.submit(options, lib.gpurdma_copy_layout, layouts[0], origin)

    def fan_out(
        self,
        destinations: Sequence[Any],
        source: Any,
        each: Sequence[Options] | None = None,
        **options: Unpack[Options],
    ) -> list[Request]:
        """This node sends the bytes once. `each` has options for one destination, such as its signal."""
        with Submission(self) as submission:
            layouts, origin = _encode(submission, destinations, source)
            return submission.submit_all(
                _options_of_each(len(layouts), each, options),
                lambda all_opts, ids: lib.gpurdma_fan_out(layouts, len(layouts), origin, _pointers(all_opts), ids),
            )

    def prepare(self, destinations: Sequence[Any], source: Any) -> Prepared:
        if not isinstance(destinations, list | tuple):
            raise TypeError("prepare takes a list of destinations; put a single one in brackets")
        return Prepared(self, destinations, source)

    def explain(self, destination: Any, source: Any, **options: Unpack[Options]) -> str:
        """The plan that this copy would get, with its reasons. Nothing is copied."""
        return str(_explain(self, destination, source, False, options))

    def plan(self, destination: Any, source: Any, **options: Unpack[Options]) -> dict[str, Any]:
        """The same as data."""
        return dict(_explain(self, destination, source, True, options))

    def open_lease(self) -> int:
        """An id for others to name in their copies to and from this client's regions."""
        lease = ctypes.c_uint64()
        with using(self):
            check(lib.gpurdma_lease_open(self._pointer, ctypes.byref(lease)))
        return lease.value

    def close_lease(self, number: int, /, **options: Unpack[Options]) -> Request:
        """Once the request has succeeded, copies that name the lease touch nothing."""
        return Submission(self).submit(options, lib.gpurdma_lease_close, self._pointer, word(number, "lease"))

    def poll(self, timeout: float | None = 0) -> int:
        """Finishes the requests that have ended, which runs their callbacks, and returns how many."""
        for timeout_ms in slices(timeout):
            with using(self):
                if count := self._tracker.retire(timeout_ms):
                    return count
        return 0

    # Endpoints and names

    def endpoint(self, *, unmatched_bytes: int = 0) -> Endpoint:
        return Endpoint(self, unmatched_bytes)

    @property
    def node_address(self) -> str:
        """The HOST:PORT at which other nodes reach this daemon; empty if it serves its own node only."""
        text = ctypes.create_string_buffer(c.NODE_ADDRESS_MAX)
        with using(self):
            check(lib.gpurdma_node_address(self._pointer, text))
        return decode(text.value)

    def publish(self, name: str, value: str | Endpoint) -> None:
        """Publishes a token or an endpoint, which others find as "HOST:PORT/name", or on this node as "name"."""
        if isinstance(value, Endpoint):
            with using(self, value):
                check(lib.gpurdma_publish_endpoint(Submission(self).use(value, "endpoint"), encode(name, "name")))
                self._names.add(name)
        else:
            with using(self):
                check(lib.gpurdma_publish_token(self._pointer, encode(name, "name"), encode(value, "token")))
                self._names.add(name)

    def unpublish(self, name: str) -> None:
        with using(self):
            check(lib.gpurdma_unpublish(self._pointer, encode(name, "name")))
            self._names.discard(name)

    def _look_up(self, function: Callable[..., int], name: str, timeout: float | None, answer: Any) -> None:
        status = 0
        for timeout_ms in slices(timeout, _LOOKUP_SLICE_MS):
            with using(self):
                status = function(self._pointer, encode(name, "name"), timeout_ms, answer)
            if status not in (-errno.ENOENT, -errno.EHOSTUNREACH):
                break
        check(status)

    def lookup_token(self, name: str, timeout: float | None = None) -> Token:
        """Waits for the name to appear. The token attaches as plain bytes: see Region.view."""
        text = ctypes.create_string_buffer(c.TOKEN_MAX)
        self._look_up(lib.gpurdma_lookup_token, name, timeout, text)
        return Token(decode(text.value))

    def lookup_endpoint(self, name: str, timeout: float | None = None) -> bytes:
        address = c.Address()
        self._look_up(lib.gpurdma_lookup_endpoint, name, timeout, ctypes.byref(address))
        return bytes(address)


def _ordinal(device: Any) -> int:
    kind, _, number = str(device).partition(":")
    if device is None or kind == "cpu":
        return c.HOST
    if kind == "cuda" and not number:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and torch.cuda.is_initialized():
            return int(torch.cuda.current_device())
        return int(cupy.cuda.Device().id) if cupy else 0
    if (digits := number if kind == "cuda" else str(device)).isdecimal():
        return word(int(digits), "device", 31)
    raise _invalid(f"{device!r} is no device; give a CUDA ordinal, 'cuda:N', 'cpu' or None")
