"""C handles that Python code cannot use after they are freed, whichever thread closes them.

A signal handler or a finaliser can run between any two lines here, call close(), or raise. So nothing is counted,
a call is under way only while its frame is on a stack, and a close that was cut short can be taken up again."""

from __future__ import annotations

import errno
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TypeVar

from .errors import _error, _invalid

SLICE_MS = 50  # of a wait, after which it sees Ctrl-C and a close

Self = TypeVar("Self", bound="Resource")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.calls: dict[Using, None] = {}
        self.chores: list[Callable[[], object]] = []


_this_thread = _ThisThread()
_calls: dict[Using, None] = {}  # of all threads
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1
    _this_thread.chores.clear()


os.register_at_fork(after_in_child=_count_fork)


class Resource:
    """A subclass calls __init__ last, since its parent may close it from then on."""

    _kind = "object"

    def __init__(self, pointer: int, parent: Resource | None) -> None:
        self._pointer = pointer
        self._unfreed = iter([pointer])
        self._parent = parent
        self._forks = _forks
        self._closing = threading.Lock()
        self._closed = self._freed = False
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
        """Runs again if it was interrupted."""
        raise NotImplementedError

    def _is_in_use(self) -> bool:
        return any(self in call.resources and call.is_under_way() for call in _calls.copy())

    def _close_now(self) -> None:
        self._closed = True
        with using(), self._closing:
            if not self._freed:
                if self._is_in_use():
                    self._interrupt()
                    while self._is_in_use():
                        time.sleep(0.001)
                for child in reversed(self._children.copy()):
                    child._close_now()
                self._free()
                self._freed = True
            if self._parent:
                self._parent._children.pop(self, None)

    def close(self) -> None:
        """Cancels and awaits the requests that use it. Closing twice, or in a forked child, does nothing. In a signal
        handler that has interrupted a call of this package, it takes effect as that call is left."""
        if not self._inherited:
            self._closed = True
            outside_calls(self._close_now)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(f"a {self._kind} cannot leave its process; send a token or an address instead")


def free_once(function: Callable[[int], object], unfreed: Iterator[int]) -> None:
    """No Python code, and so no signal handler, runs between taking the pointer and freeing it."""
    list(map(function, unfreed))


def require_kind(value: object, kind: str) -> None:
    """To the C library, one kind's pointer looks like another's."""
    if not isinstance(value, Resource) or value._kind != kind:
        raise TypeError(f"a {type(value).__name__} is no {kind}; pass the {kind} itself")


class Using:
    """Keeps resources from being freed for the length of a call."""

    __slots__ = ("resources", "_frame", "_thread")

    def __init__(self, resources: Iterable[Resource]) -> None:
        self.resources = tuple(resources)

    def __enter__(self) -> None:
        """It is listed before it checks, and a close marks before it reads the list, so one sees the other."""
        self._frame: FrameType | None = sys._getframe(1)
        self._thread = threading.get_ident()
        _this_thread.calls[self] = _calls[self] = None
        try:
            for resource in self.resources:
                resource._check()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        _calls.pop(self, None)
        _this_thread.calls.pop(self, None)
        self._frame = None
        if _this_thread.chores:
            _do_chores()

    def is_under_way(self) -> bool:
        """Not if KeyboardInterrupt has cut __enter__ or __exit__ short."""
        if self._thread != threading.get_ident():
            return self._is_below(sys._current_frames().get(self._thread))
        if self._is_below(sys._getframe(1)):
            return True
        _calls.pop(self, None)
        _this_thread.calls.pop(self, None)
        return False

    def _is_below(self, frame: FrameType | None) -> bool:
        while frame and frame is not self._frame:
            frame = frame.f_back
        return frame is not None


def using(*resources: Resource) -> Using:
    return Using(resources)


def outside_calls(chore: Callable[[], object]) -> None:
    """Runs it now, or as this thread leaves the call that it is in, for which a close would wait for ever."""
    _this_thread.chores.append(chore)
    _do_chores()


def _do_chores() -> None:
    if any(call.is_under_way() for call in _this_thread.calls.copy()):
        return
    chores, _this_thread.chores = _this_thread.chores[::-1], []
    try:
        while chores:
            chores.pop()()
    finally:
        _this_thread.chores += chores[::-1]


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
