"""How the torch.distributed back end starts its requests, and tells that they have ended."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .errors import Error, StillRunningError
from .request import Request

Start = Callable[[], Request]


@contextlib.contextmanager
def as_torch_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise dist.DistBackendError(f"gpurdma: {error}") from error


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch spells "none" as zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


class Job:
    """One call's requests, and the dense tensors that stand in for those that the library cannot take."""

    def __init__(self, result: Sequence[torch.Tensor]) -> None:
        self.result = list(result)
        self.starts: list[Start] = []
        self.copies_back: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.gpus: set[torch.device] = set()

    def choose_gpu(self) -> None:
        """For threads of our own, which would otherwise make a context on GPU 0."""
        for gpu in self.gpus:
            torch.cuda.set_device(gpu)

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
            raise NotImplementedError(
                f"gpurdma takes dense CPU and CUDA tensors, and this is {tensor.layout} on {tensor.device}"
            )
        if tensor.is_cuda:
            self.gpus.add(tensor.device)
        return tensor.detach()

    def read(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._note(tensor).resolve_conj().resolve_neg().to(dtype or tensor.dtype).contiguous()

    def write(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        dense = self.read(tensor, dtype)
        if dense.data_ptr() != tensor.data_ptr():
            self.copies_back.append((tensor.detach(), dense))
        return dense

    def read_all(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        _require_one_type(tensors)
        return torch.cat([self._note(tensor).reshape(-1) for tensor in tensors])

    def write_all(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        _require_one_type(tensors)
        counts = [self._note(tensor).numel() for tensor in tensors]
        flat = tensors[0].new_empty(sum(counts))
        self.copies_back += [(t.detach(), part.view(t.shape)) for t, part in zip(tensors, flat.split(counts))]
        return flat


def _require_one_type(tensors: Sequence[torch.Tensor]) -> None:
    if len(types := {str(tensor.dtype) for tensor in tensors}) != 1:
        raise ValueError(f"the tensors of a list must have one type, and these have {sorted(types)}")


class Launcher:
    """Starts jobs in the order of their calls. A job with CUDA tensors is started by a thread, once the caller's
    stream has reached it, so the caller goes on, no stream is held, and the data stays on the GPU."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "gpurdma-launch")
        self._latest: concurrent.futures.Future[list[Request]] | None = None
        self._streams: dict[torch.device, Any] = {}
        self._waiters: list[threading.Thread] = []

    @contextlib.contextmanager
    def on_own_streams(self, job: Job) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for gpu in job.gpus:
                stack.enter_context(torch.cuda.stream(self._streams[gpu]))
            yield
            for gpu in job.gpus:
                self._streams[gpu].synchronize()

    def _start_after(self, events: list[Any], job: Job) -> list[Request]:
        job.choose_gpu()
        for event in events:
            event.synchronize()
        with self.on_own_streams(job):
            return [start() for start in job.starts]

    def launch(self, job: Job) -> Work:
        with self._lock, as_torch_errors():
            for gpu in job.gpus - self._streams.keys():
                self._streams[gpu] = torch.cuda.Stream(gpu)
            if job.gpus or (self._latest and not self._latest.done()):
                events = [torch.cuda.current_stream(gpu).record_event() for gpu in job.gpus]
                self._latest = self._thread.submit(self._start_after, events, job)
                return Work(self, job, self._latest)
            started: concurrent.futures.Future[list[Request]] = concurrent.futures.Future()
            started.set_result([start() for start in job.starts])
        return Work(self, job, started)

    def in_background(self, wait: Callable[[], None]) -> None:
        """A thread each, since a future's callback may wait for a later future."""
        thread = threading.Thread(target=wait, name="gpurdma-future", daemon=True)
        with self._lock:
            thread.start()
            self._waiters = [*(other for other in self._waiters if other.is_alive()), thread]

    def close(self) -> None:
        """The requests must have ended."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        for thread in self._waiters:
            if thread is not threading.current_thread():
                thread.join()


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, launcher: Launcher, job: Job, started: concurrent.futures.Future[list[Request]]) -> None:
        super().__init__()
        self._launcher, self._job, self._started = launcher, job, started
        self._lock = threading.Lock()
        self._future: Any = None

    def _await_requests(self, timeout: float | None) -> None:
        began = time.monotonic()
        try:
            requests = self._started.result(timeout)
        except concurrent.futures.CancelledError:
            raise dist.DistBackendError("gpurdma: the process group was closed before the work began") from None
        for request in requests:
            request.wait(None if timeout is None else max(0.0, began + timeout - time.monotonic()))

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Blocks the calling thread. The outputs are then complete on every stream."""
        with as_torch_errors():
            try:
                self._await_requests(seconds(timeout))
            except (StillRunningError, concurrent.futures.TimeoutError) as error:
                if isinstance(error, Error) and not isinstance(error, StillRunningError):
                    raise
                raise dist.DistBackendError(f"gpurdma: the work still runs after {timeout}; wait again") from None
        with self._lock:
            if self._job.copies_back:
                with torch.inference_mode(), self._launcher.on_own_streams(self._job):
                    for tensor, dense in self._job.copies_back:
                        tensor.copy_(dense)
                self._job.copies_back = []
        return True

    def is_completed(self) -> bool:
        started = self._started
        if not started.done():
            return False
        if not started.cancelled() and not started.exception() and not all(r.done() for r in started.result()):
            return False
        self._failure()
        return True

    def _failure(self) -> Exception | None:
        try:
            self.wait()
        except Exception as error:
            return error
        return None

    def exception(self) -> Exception | None:
        return self._failure() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._job.result

    def _source_rank(self) -> int:
        self.wait()
        return self._started.result()[0].wait().peer

    source_rank = _source_rank

    def get_future(self) -> Any:
        """Only an exception from a callback fails a future in a way that C++, and so DDP, sees."""
        with self._lock:
            if self._future is None:
                ended = torch.futures.Future(devices=list(self._job.gpus))
                self._future = ended.then(lambda _: self.result())

                def wait() -> None:
                    self._job.choose_gpu()
                    self._failure()
                    ended.set_result(None)

                self._launcher.in_background(wait)
            return self._future
