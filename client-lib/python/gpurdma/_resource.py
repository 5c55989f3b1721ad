"""C handles that Python code cannot use after they are freed, whichever thread closes them."""

from __future__ import annotations

import errno
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from .errors import _error, _invalid

SLICE_MS = 50  # of a wait, after which it sees Ctrl-C and a close

_lock = threading.RLock()  # guards the counts of users; a finaliser may come in while it is held
_forks = 0
Self = TypeVar("Self", bound="Resource")


def _count_fork() -> None:
    global _forks, _lock
    _forks += 1
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_count_fork)


class Resource:
    _kind = "object"

    def __init__(self, pointer: int, parent: Resource | None) -> None:
        self._pointer = pointer
        self._parent = parent
        self._forks = _forks
        self._users = 0
        self._closed = False
        self._children: dict[Resource, None] = {}
        if parent:
            parent._children[self] = None

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def _inherited(self) -> bool:
        return self._forks != _forks

    def _check(self) -> None:
        if self._forks != _forks:
            raise _error(errno.ECHILD, f"this {self._kind} was made before a fork; open a new Client in the child")
        if self._closed:
            raise _error(errno.EBADF, f"the {self._kind} is closed; it cannot be used after close() or its with block")

    def _interrupt(self) -> None:
        """Hurries the threads that are in a call on it."""

    def _free(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Cancels and awaits the requests that use it. Closing twice, or in a forked child, does nothing."""
        with _lock:
            if self._closed or self._inherited:
                return
            self._closed = True
            if self._users:
                self._interrupt()
        while self._users:
            time.sleep(0.001)
        try:
            for child in reversed(list(self._children)):
                child.close()
            while self._children:  # another thread is closing one
                time.sleep(0.001)
            self._free()
        finally:
            if self._parent:
                del self._parent._children[self]

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(f"a {self._kind} cannot leave its process; send a token or an address instead")


class Using:
    """Keeps resources from being freed for the length of a call."""

    __slots__ = ("_resources",)

    def __init__(self, resources: Iterable[Resource]) -> None:
        self._resources = tuple(resources)

    def __enter__(self) -> None:
        with _lock:
            for resource in self._resources:
                resource._check()
            for resource in self._resources:
                resource._users += 1

    def __exit__(self, *exception: object) -> None:
        with _lock:
            for resource in self._resources:
                resource._users -= 1


def using(*resources: Resource) -> Using:
    return Using(resources)


def milliseconds(seconds: float | None) -> int:
    """For the C library's deadlines, where 0 is none."""
    if seconds is None or seconds == math.inf:
        return 0
    if not seconds >= 0:
        raise _invalid(f"the timeout is {seconds}; give seconds from 0 on, or None")
    return min(max(1, math.ceil(seconds * 1000)), 2**62)


def slices(timeout: float | None, longest: int = SLICE_MS) -> Iterator[int]:
    """Cuts a wait into short ones, in milliseconds. There is at least one."""
    end = math.inf if timeout is None else time.monotonic() + timeout
    while (left := (end - time.monotonic()) * 1000) > longest:
        yield longest
    yield max(0, math.ceil(left))
