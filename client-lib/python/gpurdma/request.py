"""Requests, which are waited for or awaited."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import errno
import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from . import _structs as c
from ._native import check, decode, lib
from ._resource import Resource, outside_calls, slices, using
from .errors import ClosedError, Error, _error

_POLL_BATCH = 64
_UNWATCHED_MAX = 1024  # requests, past which those that have ended are retired though nobody asks
_CHANNEL_NAMES = {bit: name for name, bit in c.CHANNELS.items()}


@dataclass(frozen=True, slots=True)
class Result:
    """What a request has done. From `peer` on they are a message's, but `data` is also an atomic's previous value.
    Endpoint.info says why a large message fell back to a slower way."""

    nbytes: int
    path: tuple[str, ...]
    seconds: float
    peer: int
    tag: int
    data: int | None
    fell_back: bool


class Request:
    """Work that runs in the background. It keeps its arrays alive until it has ended."""

    def __init__(self, tracker: Tracker, holds: tuple[object, ...], let_go: Callable[[], None] | None) -> None:
        self._tracker = tracker
        self._holds = holds
        self._let_go = let_go
        self._key = next(tracker.keys)
        self._ids: Any = (0,)  # that the library fills in for the whole call
        self._place = 0
        self._previous: ctypes.c_uint64 | None = None
        self._outcome: Result | Error | None = None
        self._callbacks: list[Callable[[Request], object]] = []

    @property
    def _id(self) -> int:
        return int(self._ids[self._place])

    def _describe(self, done: c.Completion, message: str) -> Result | Error:
        if done.status:
            error = _error(-done.status, message or decode(done.cause))
            error.outcome_unknown = bool(done.flags & c.OUTCOME_UNKNOWN)
            return error
        path = tuple(_CHANNEL_NAMES.get(hop, "unknown") for hop in done.path if hop)
        data = done.data if done.flags & c.HAS_DATA else None
        if self._previous is not None:
            data = self._previous.value or done.data
        seconds = (done.finished_ns - done.started_ns) / 1e9
        return Result(done.bytes, path, seconds, done.peer, done.tag, data, bool(done.flags & c.FELL_BACK))

    def _finish(self, done: c.Completion, message: str) -> None:
        """May run twice, also on two threads at once."""
        outcome = self._describe(done, message)
        with self._tracker.lock:
            if self._outcome is None:
                self._outcome = outcome
            let_go, self._let_go, self._holds = self._let_go, None, ()
        if let_go:
            let_go()
        with contextlib.suppress(IndexError):
            while self._callbacks:
                outside_calls(functools.partial(self._call_back, self._callbacks.pop(0)))
        self._tracker.running.pop(self._key, None)

    def _call_back(self, callback: Callable[[Request], object]) -> None:
        """Its failure is not that of the call which happened to find that the request has ended."""
        try:
            callback(self)
        except Exception:
            logging.getLogger("gpurdma").exception("a request's callback failed")

    def _look(self, timeout_ms: int) -> None:
        tracker = self._tracker
        try:
            with using(tracker.client):
                status = tracker.retire_one(self._id, timeout_ms)
        except ClosedError:
            tracker.client.close()  # which may have been interrupted, and ends every request
            return
        if self._outcome is None and status != -errno.EINPROGRESS:
            time.sleep(0)  # another thread is just retiring it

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
        if self._outcome is None:
            with contextlib.suppress(ClosedError), using(client):
                lib.gpurdma_cancel(client._pointer, self._id)

    def add_done_callback(self, callback: Callable[[Request], object]) -> None:
        """Calls it once, on whichever thread finds that the request has ended: see Client.poll. It may call anything.
        An exception from it is logged."""
        with self._tracker.lock:
            if self._outcome is None:
                self._callbacks.append(callback)
                return
        self._call_back(callback)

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
        self._harvests: dict[int, tuple[int, Any]] = {}  # what calls have retired, until its requests know
        self._watchers: dict[asyncio.AbstractEventLoop, tuple[int, int]] = {}  # a descriptor, and its waiters

    def submit(self, requests: list[Request], call: Callable[[Any], int]) -> None:
        """`call` takes an array for the ids. The requests are known first, since any thread may retire them."""
        ids = (ctypes.c_uint64 * len(requests))()
        if len(self.running) >= self._sweep_at:
            self.retire(0)
            self._sweep_at = len(self.running) + _UNWATCHED_MAX
        try:
            for place, request in enumerate(requests):
                request._ids, request._place = ids, place
                self.running[request._key] = request
            status = call(ids)
            if status == -errno.EAGAIN:
                self.retire(0)
                status = call(ids)
            check(status)
        finally:
            for request in requests:
                if not request._id:
                    self.running.pop(request._key, None)

    def _harvest(self, completions: Any, function: Callable[..., int], *arguments: Any) -> int:
        """No Python code runs between the call and the note of its completions, so KeyboardInterrupt loses none:
        the next caller hands them out."""
        statuses, noted = itertools.tee(itertools.starmap(function, [arguments]))
        self._harvests.update(zip([id(completions)], zip(noted, [completions])))
        status = next(statuses)
        message = decode(lib.gpurdma_last_error()) if status < 0 and completions[0].request else ""  # names the peer
        for key, (_, harvest) in self._harvests.copy().items():
            for done in harvest:
                if not done.request:
                    break
                if request := self.running.get(done.context):
                    request._finish(done, message if harvest is completions else "")
            self._harvests.pop(key, None)
        return status

    def retire_one(self, number: int, timeout_ms: int) -> int:
        done = (c.Completion * 1)(c.Completion())
        timeout_ms = 0 if self._harvests else timeout_ms
        return self._harvest(done, lib.gpurdma_wait_completion, self.client._pointer, number, timeout_ms, done)

    def retire(self, timeout_ms: int) -> int:
        """Finishes all that have ended, after waiting for the first. The client must be in use."""
        total = count = self._retire_batch(timeout_ms)
        while count:
            count = self._retire_batch(0)
            total += count
        return total

    def _retire_batch(self, timeout_ms: int) -> int:
        batch = (c.Completion * _POLL_BATCH)(c.Completion())
        return check(self._harvest(batch, lib.gpurdma_queue_poll, self._queue, batch, _POLL_BATCH, timeout_ms))

    def end_all(self, chosen: Callable[[Request], bool]) -> None:
        """Cancels and awaits them, for something that is being closed."""
        requests = [request for request in self.running.copy().values() if request._id and chosen(request)]
        for request in requests:
            lib.gpurdma_cancel(self.client._pointer, request._id)
        for request in requests:
            while request._key in self.running:
                self.retire(1)

    def _retire_for_loop(self) -> None:
        with contextlib.suppress(ClosedError), using(self.client):
            self.retire(0)

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """The loop gets a descriptor of its own, since the library's goes with the client."""
        if loop not in self._watchers:
            with using(self.client):
                descriptor = os.dup(check(lib.gpurdma_queue_fd(self._queue)))
            loop.add_reader(descriptor, self._retire_for_loop)
            self._watchers[loop] = descriptor, 0
        descriptor, waiters = self._watchers[loop]
        self._watchers[loop] = descriptor, waiters + 1

    def _unwatch(self, loop: asyncio.AbstractEventLoop) -> None:
        descriptor, waiters = self._watchers.pop(loop)
        if waiters > 1:
            self._watchers[loop] = descriptor, waiters - 1
        else:
            loop.remove_reader(descriptor)
            os.close(descriptor)

    async def await_end(self, request: Request) -> None:
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: Request) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(ended.set)

        request.add_done_callback(wake)
        try:
            self._watch(loop)
        except ClosedError:
            return  # closing ends the request
        try:
            self._retire_for_loop()
            await ended.wait()
        except asyncio.CancelledError:
            request.cancel()
            raise
        finally:
            self._unwatch(loop)
