"""Regions, their tokens, and tensors on their memory."""

from __future__ import annotations

import ctypes
import errno
import importlib
import mmap
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy

from . import _structs as c
from ._arrays import Array, DType, dense_strides, dtype_of, has_moved, span
from ._native import check, decode, encode, lib, libc, word
from ._resource import Resource, free_once, using
from .errors import _error, _invalid
from .layouts import View
from .options import Options, Submission
from .request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .client import Client

Access = Literal["r", "w", "rw"]
_ACCESS = {"r": c.READ, "w": c.WRITE, "rw": c.READ | c.WRITE}


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    typed: bool


def _form(shape: int | Sequence[int], dtype: Any) -> Form:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if any(size < 0 for size in sizes):
        raise _invalid(f"the shape {sizes} has a negative size")
    kind = dtype_of("uint8" if dtype is None else dtype)
    return Form(sizes, dense_strides(sizes, kind.itemsize), kind, dtype is not None)


class Token(str):
    """All that another process on any node needs. As text it works anywhere, also in C, and attaches as plain
    bytes; pickled, it also brings its regions' shapes and types."""

    _forms: tuple[Form, ...] = ()

    def __repr__(self) -> str:
        return "<gpurdma.Token>"  # it gives access, so it stays out of logs


@dataclass(frozen=True, slots=True)
class RegionInfo:
    nbytes: int
    device: int | None
    ways: tuple[str, ...]
    why: str
    remote: bool


class _Exported:
    """What tensors on an allocation refer to. It is freed only after the last of them."""

    def __init__(self, address: int, size: int, device: int) -> None:
        if device == c.HOST:  # else a forked child, such as a data loader's, would crash on the tensors
            libc.madvise(address, size, mmap.MADV_DOFORK)
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        setattr(self, "__array_interface__" if device == c.HOST else "__cuda_array_interface__", interface)


class Region(Resource, View):
    """Bytes somewhere, seen as an array. It lasts, and keeps its array alive, until it or its client is closed."""

    _kind = "region"

    def __init__(self, client: Client, pointer: int, form: Form, writable: bool) -> None:
        View.__init__(self, self, 0, *form)
        self._client = client
        self._writable = writable
        self._size = span(form.shape, form.strides, form.dtype.itemsize)
        self._array: Array | None = None  # of this process's memory
        self._findable = False  # by the address of an array inside it
        self._exported: _Exported | None = None  # of an allocation
        self._tokens: set[str] = set()
        Resource.__init__(self, pointer, client)

    def _check(self) -> None:
        super()._check()
        if (array := self._array) and has_moved(array):
            raise _invalid("the region's tensor has been resized or moved; close the region, and register it again")

    def _is_current(self) -> bool:
        array = self._array
        return not self._closed and array is not None and not has_moved(array)

    def _free(self) -> None:
        client, pointer = self._client, self._pointer
        client._forget(self)
        if self._exported is None:
            free_once(lib.gpurdma_release, self._unfreed)
        else:
            for token in self._tokens:
                lib.gpurdma_revoke(pointer, token.encode())
            client._tracker.end_all(lambda request: any(held is self for held in request._holds))
            weakref.finalize(self._exported, client._handle.release, self._unfreed).atexit = False
        self._array = None
        self._unfreed = iter(())
        self._exported = None

    def _require_writable(self, role: str) -> None:
        """The library cannot know that Python holds an array read-only."""
        self._check()
        if not self._writable:
            raise _error(errno.EACCES, f"the {role} is read-only; it needs a writable array or token")

    def info(self) -> RegionInfo:
        """How the daemon reaches it, and why in no faster way."""
        info = c.RegionInfo()
        with using(self):
            check(lib.gpurdma_query(self._pointer, ctypes.byref(info)))
        ways = tuple(name for name, bit in c.WAYS.items() if info.ways & bit)
        device = None if info.device == c.HOST else info.device
        return RegionInfo(info.bytes, device, ways, decode(info.why), bool(info.remote))

    def view(self, shape: int | Sequence[int], dtype: Any = None, offset: int = 0) -> View:
        """A contiguous array that begins `offset` bytes into the region."""
        self._check()
        view = View(self, word(offset, "offset"), *_form(shape, dtype))
        if offset + view.nbytes > self._size:
            raise _error(errno.ERANGE, f"{view.nbytes} bytes from {offset} on leave the region's {self._size}")
        return view

    def share(self, access: Access = "rw") -> Token:
        return self._client.share_set([self], access)

    def revoke(self, token: str) -> None:
        """Once it returns, nobody reads or writes through the token."""
        with using(self):
            check(lib.gpurdma_revoke(self._pointer, encode(token, "token")))
            self._tokens.discard(token)

    def _memory(self, on_gpu: bool | None, remedy: str) -> tuple[_Exported, int]:
        with using(self):
            exported, array = self._exported, self._array
        if exported is None or array is None:
            raise _invalid("only memory from Client.alloc can be viewed; use the array that you registered")
        if on_gpu is not None and on_gpu != (array.device != c.HOST):
            raise _invalid(f"the region is {'not ' if on_gpu else ''}on a GPU; {remedy}")
        return exported, array.device

    def numpy(self) -> Any:
        """The allocation as an array, without a copy. It stays valid after the region and the client are closed."""
        memory, _ = self._memory(False, "use torch() or cupy()")
        try:
            return numpy.asarray(memory).view(self._dtype.name).reshape(self.shape)
        except TypeError:
            raise _invalid(f"NumPy has no type {self._dtype.name}; use torch()") from None

    def torch(self) -> Any:
        """As numpy(), for the host or a GPU."""
        torch = importlib.import_module("torch")
        memory, device = self._memory(None, "")
        flat = torch.from_numpy(numpy.asarray(memory)) if device == c.HOST else torch.as_tensor(memory, device=device)
        return flat.view(getattr(torch, self._dtype.name)).reshape(self.shape)

    def cupy(self) -> Any:
        """As numpy(), for a GPU."""
        memory, _ = self._memory(True, "use numpy() or torch()")
        return importlib.import_module("cupy").asarray(memory).view(self._dtype.name).reshape(self.shape)

    def _word_request(self, options: Options, function: Any, offset: int, *operands: int) -> Request:
        self._require_writable("atomic's region")
        previous = ctypes.c_uint64()
        submission = Submission(self._client)
        numbers = (word(operand % 2**64 if -(2**63) <= operand < 0 else operand, "operand") for operand in operands)
        arguments = (submission.use(self), word(offset, "offset"), *numbers, ctypes.byref(previous))
        return submission.submit(options, function, *arguments, value=previous)

    def fetch_add(self, offset: int, addend: int, **options: Unpack[Options]) -> Request:
        """On an aligned 64-bit word of a host region. The result's data is its previous value."""
        return self._word_request(options, lib.gpurdma_fetch_add, offset, addend)

    def compare_swap(self, offset: int, expected: int, desired: int, **options: Unpack[Options]) -> Request:
        return self._word_request(options, lib.gpurdma_compare_swap, offset, expected, desired)

    def wait_signal(self, offset: int, value: int, sender: Region | None = None, **options: Unpack[Options]) -> Request:
        """Ends once the word is at least `value`, or fails when the owner of the attached `sender` is gone."""
        submission = Submission(self._client)
        arguments = (submission.use(self), word(offset, "offset"), word(value, "value"))
        watched = None if sender is None else submission.use(sender)
        return submission.submit(options, lib.gpurdma_wait_signal, *arguments, watched, value=ctypes.c_uint64())

    def watch(self, **options: Unpack[Options]) -> Request:
        """Fails once this attached region can no longer be used."""
        submission = Submission(self._client)
        return submission.submit(options, lib.gpurdma_watch, submission.use(self))
