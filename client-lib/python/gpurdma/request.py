"""Requests, which are waited for or awaited."""

from __future__ import annotations

import asyncio
import ctypes
import errno
import itertools
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from . import _structs as c
from ._native import check, decode, lib
from ._resource import Resource, slices, using
from .errors import Error, _error

_POLL_BATCH = 64
_UNWATCHED_MAX = 1024  # requests, past which those that have ended are retired though nobody asks
_CHANNEL_NAMES = {bit: name for name, bit in c.CHANNELS.items()}


class Result(NamedTuple):
    """What a request has done. The last three are a message's, but `data` is also an atomic's previous value."""

    nbytes: int
    path: tuple[str, ...]
    seconds: float
    peer: int
    tag: int
    data: int | None


class Request:
    """Work that runs in the background. It keeps its arrays alive until it has ended."""

    def __init__(self, tracker: Tracker, holds: tuple[object, ...], let_go: Callable[[], None] | None) -> None:
        self._tracker = tracker
        self._holds = holds
        self._let_go = let_go
        self._key = next(tracker.keys)
        self._id = 0
        self._completion = c.Completion()
        self._previous: ctypes.c_uint64 | None = None
        self._outcome: Result | Error | None = None
        self._callbacks: list[Callable[[Request], object]] = []

    def _describe(self, done: c.Completion, message: str | None) -> Result | Error:
        if done.status:
            error = _error(-done.status, message or decode(done.cause))
            error.outcome_unknown = bool(done.flags & c.OUTCOME_UNKNOWN)
            return error
        path = tuple(_CHANNEL_NAMES.get(hop, "unknown") for hop in done.path if hop)
        data = done.data if done.flags & c.HAS_DATA else None
        if self._previous is not None:
            data = self._previous.value or done.data
        return Result(done.bytes, path, (done.finished_ns - done.started_ns) / 1e9, done.peer, done.tag, data)

    def _finish(self, outcome: Result | Error) -> None:
        with self._tracker.lock:
            if self._outcome is not None:
                return
            self._outcome = outcome
            self._tracker.running.pop(self._key, None)
        if self._let_go:
            self._let_go()
        self._holds, self._let_go = (), None
        for callback in self._callbacks:
            callback(self)

    def _look(self, timeout_ms: int) -> None:
        """The completion is the request's own, so a KeyboardInterrupt just after the call loses nothing."""
        done, message, client = self._completion, None, self._tracker.client
        if not done.request:
            try:
                with using(client):
                    status = lib.gpurdma_wait_completion(client._pointer, self._id, timeout_ms, ctypes.byref(done))
                    if done.request:
                        message = decode(lib.gpurdma_last_error()) if status else ""
            except Error:
                if client._inherited:
                    raise
                status = 0
            if not done.request and status != -errno.EINPROGRESS:
                time.sleep(0)  # another thread has retired it, or is closing the client, and will finish it
        if done.request:
            self._finish(self._describe(done, message))

    def done(self) -> bool:
        """Whether it has ended, in success or not."""
        if self._outcome is None:
            self._look(0)
        return self._outcome is not None

    def wait(self, timeout: float | None = None) -> Result:
        """Returns its result or raises its error. After `timeout` seconds it raises StillRunningError."""
        for timeout_ms in slices(timeout):
            if self._outcome is None:
                self._look(timeout_ms)
            if isinstance(self._outcome, Error):
                raise self._outcome
            if self._outcome is not None:
                return self._outcome
        raise _error(errno.EINPROGRESS, f"the request still runs after {timeout} s; wait again, or cancel it")

    def cancel(self) -> None:
        """Asks that it end soon. It may still succeed."""
        client = self._tracker.client
        if self._outcome is None and not client.closed:
            with using(client):
                lib.gpurdma_cancel(client._pointer, self._id)

    def add_done_callback(self, callback: Callable[[Request], object]) -> None:
        """Calls it once, on whichever thread finds that the request has ended: see Client.poll."""
        with self._tracker.lock:
            if self._outcome is None:
                self._callbacks.append(callback)
                return
        callback(self)

    def __await__(self) -> Generator[Any, None, Result]:
        """Cancelling the task that awaits it cancels the request."""
        if not self.done():
            yield from self._tracker.await_end(self).__await__()
        return self.wait()


class Tracker:
    """A client's running requests, by the key that comes back as their completions' context."""

    def __init__(self, client: Resource) -> None:
        self.client = client
        self.lock = threading.RLock()
        self.keys = itertools.count(1)
        self.running: dict[int, Request] = {}
        self._queue = lib.gpurdma_default_queue(client._pointer)
        self._sweep_at = _UNWATCHED_MAX
        self._watchers: dict[asyncio.AbstractEventLoop, int] = {}

    def submit(self, requests: list[Request], call: Callable[[Any], int]) -> None:
        """`call` takes an array for the ids. The requests are known first, since any thread may retire them."""
        ids = (ctypes.c_uint64 * len(requests))()
        if len(self.running) >= self._sweep_at:
            self.retire(0)
            self._sweep_at = len(self.running) + _UNWATCHED_MAX
        for request in requests:
            self.running[request._key] = request
        try:
            status = call(ids)
            if status == -errno.EAGAIN:
                self.retire(0)
                status = call(ids)
            check(status)
        finally:
            for request, number in zip(requests, ids):
                request._id = number
                if not number:
                    del self.running[request._key]

    def retire(self, timeout_ms: int) -> int:
        """Finishes all that have ended, after waiting for the first. The client must be in use."""
        total = count = self._retire_batch(timeout_ms)
        while count:
            count = self._retire_batch(0)
            total += count
        return total

    def _retire_batch(self, timeout_ms: int) -> int:
        batch = (c.Completion * _POLL_BATCH)(c.Completion())
        try:
            return check(lib.gpurdma_queue_poll(self._queue, batch, _POLL_BATCH, timeout_ms))
        finally:
            for done in itertools.takewhile(lambda entry: entry.request, batch):
                if request := self.running.get(done.context):
                    request._finish(request._describe(done, None))

    def end_all(self, chosen: Callable[[Request], bool]) -> None:
        """Cancels and awaits them, for something that is being closed."""
        requests = [request for request in list(self.running.values()) if request._id and chosen(request)]
        for request in requests:
            lib.gpurdma_cancel(self.client._pointer, request._id)
        for request in requests:
            while request._outcome is None and not request._completion.request:
                self.retire(1)
            if request._outcome is None:
                request._finish(request._describe(request._completion, None))

    def _retire_for_loop(self) -> None:
        if not self.client.closed:
            with using(self.client):
                self.retire(0)

    async def await_end(self, request: Request) -> None:
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: Request) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(ended.set)

        with using(self.client):
            descriptor = check(lib.gpurdma_queue_fd(self._queue))
        request.add_done_callback(wake)
        if loop not in self._watchers:
            loop.add_reader(descriptor, self._retire_for_loop)
        self._watchers[loop] = self._watchers.get(loop, 0) + 1
        try:
            self._retire_for_loop()
            await ended.wait()
        except asyncio.CancelledError:
            request.cancel()
            raise
        finally:
            self._watchers[loop] -= 1
            if not self._watchers[loop]:
                del self._watchers[loop]
                loop.remove_reader(descriptor)
