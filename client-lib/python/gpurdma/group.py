"""Groups and their collectives."""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from . import _structs as c
from ._arrays import Array, dense, dtype_of, integers
from ._native import check, decode, encode, lib, word
from ._resource import SLICE_MS, Resource, free_once, milliseconds, require_kind, using
from .endpoint import _address, _selector
from .errors import ClosedError, _invalid
from .options import Options, Submission, choose
from .request import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .client import Client

Operation = Literal["sum", "product", "min", "max", "average"]


def _numbered(names: str, first: int = 1) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), first)}


_TYPES = _numbered("float64 float32 float16 bfloat16 int8 uint8 int32 uint32 int64 uint64")
_OPERATIONS = _numbered("sum product min max average")
_WITHIN = _numbered("automatic shared-buffer binomial slices", 0)
_ACROSS = {"automatic": 0, **_numbered("latency bandwidth", 4)}


@dataclass(frozen=True, slots=True)
class GroupInfo:
    node: int
    nodes: int
    local_rank: int
    local_size: int
    culprit: int | None
    scratch_bytes: int
    why: str


def _interruptibly(client: Client, call: Callable[[], object], on_interrupt: Callable[[], object]) -> None:
    """Runs a call that waits for other ranks on a thread of its own, so that this one sees Ctrl-C and a close."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            call()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="gpurdma-join", daemon=True)
    try:
        thread.start()
        while thread.is_alive():
            client._check()
            thread.join(SLICE_MS / 1000)
    except BaseException:
        on_interrupt()
        raise
    if errors:
        raise errors[0]


def _group_opts(join_timeout: float | None, timeout: float | None, mapping: bool) -> c.GroupOpts:
    flags = 0 if mapping else c.GROUP_NO_MAPPING
    return c.GroupOpts(join_timeout_ms=milliseconds(join_timeout), timeout_ms=milliseconds(timeout), flags=flags)


def _count(array: Array) -> int:
    return math.prod(array.shape)


class Group(Resource):
    """Every rank calls the same collectives in the same order. Buffers are contiguous arrays, GPU or host. Without
    an `out`, a collective works in place. The reductions take floats and 8-, 32- and 64-bit integers, and the others
    any type.

    The constructor only opens this rank: rank 0 then hands its `address` to the others, and all call connect().
    Group.join does both by name."""

    _kind = "group"

    def __init__(
        self,
        client: Client,
        rank: int,
        size: int,
        *,
        join_timeout: float | None = None,
        timeout: float | None = None,
        mapping: bool = True,
    ) -> None:
        require_kind(client, "client")
        opts = _group_opts(join_timeout, timeout, mapping)
        pointer, address = ctypes.c_void_p(), c.Address()
        place = (word(rank, "rank", 31), word(size, "size", 31))
        with using(client):
            check(lib.gpurdma_group_open(client._pointer, *place, ctypes.byref(opts), ctypes.byref(pointer)))
            self._adopt(client, pointer.value or 0)
            check(lib.gpurdma_group_address(pointer, ctypes.byref(address)))
        self.address = bytes(address)

    def _adopt(self, client: Client, pointer: int) -> None:
        Resource.__init__(self, pointer, client)
        self._client = client
        info = c.GroupInfo()
        check(lib.gpurdma_group_query(pointer, ctypes.byref(info)))
        self.rank: int = info.rank
        self.size: int = info.ranks

    def connect(self, rank_zero: bytes) -> None:
        def call() -> None:
            with using(self):
                check(lib.gpurdma_group_connect(self._pointer, _address(rank_zero)))

        _interruptibly(self._client, call, self.abort)

    @classmethod
    def join(
        cls,
        client: Client,
        name: str | None = None,
        rank: int | None = None,
        size: int | None = None,
        *,
        join_timeout: float | None = None,
        timeout: float | None = None,
        mapping: bool = True,
    ) -> Group:
        """Waits for all ranks. Without a rank and a size, it reads what torchrun, mpirun or Slurm has set.

        Ctrl-C or closing the client ends the wait, but the rank stays claimed until `join_timeout`."""
        require_kind(client, "client")
        opts = _group_opts(join_timeout, timeout, mapping)
        group, pointer = cls.__new__(cls), ctypes.c_void_p()
        text = None if name is None else encode(name, "name")
        if (rank is None) != (size is None):
            raise _invalid("give both a rank and a size, or neither")

        abandoned = threading.Event()

        def call() -> None:
            """Nothing can hurry it, so it keeps the C client open, and lets the Python one close."""
            last = (ctypes.byref(opts), ctypes.byref(pointer))
            with using(client):
                handle = client._handle
            if rank is None or size is None:
                check(lib.gpurdma_group_join_env(handle.pointer, text, *last))
            else:
                place = (word(rank, "rank", 31), word(size, "size", 31))
                check(lib.gpurdma_group_join(handle.pointer, text, *place, *last))
            try:
                with using(client):
                    group._adopt(client, pointer.value or 0)
            except ClosedError:
                lib.gpurdma_group_close(pointer)
                raise
            if abandoned.is_set():
                group.close()

        _interruptibly(client, call, abandoned.set)
        return group

    def _interrupt(self) -> None:
        lib.gpurdma_group_abort(self._pointer)

    def _free(self) -> None:
        free_once(lib.gpurdma_group_close, self._unfreed)

    def abort(self) -> None:
        """Breaks the group on every rank, at once."""
        with contextlib.suppress(ClosedError), using(self):
            self._interrupt()

    def info(self) -> GroupInfo:
        info = c.GroupInfo()
        with using(self):
            check(lib.gpurdma_group_query(self._pointer, ctypes.byref(info)))
        culprit = None if info.culprit < 0 else info.culprit
        place = (info.node, info.nodes, info.local_rank, info.local_ranks)
        return GroupInfo(*place, culprit, info.scratch_bytes, decode(info.why))

    def force(self, within: str = "automatic", across: str = "automatic") -> None:
        """Fixes the reductions' algorithms, which must be the same on every rank."""
        algorithm = c.Algorithm(within=choose(_WITHIN, within, "algorithm"))
        algorithm.across = choose(_ACROSS, across, "algorithm")
        with using(self):
            check(lib.gpurdma_group_force(self._pointer, ctypes.byref(algorithm)))

    def algorithm(self, count: int, dtype: Any) -> tuple[str, str]:
        """What a reduction would take within a node, and across nodes."""
        algorithm, kind = c.Algorithm(), choose(_TYPES, dtype_of(dtype).name, "type of a reduction")
        with using(self):
            check(lib.gpurdma_group_algorithm(self._pointer, word(count, "count"), kind, ctypes.byref(algorithm)))
        names = {number: name for table in (_WITHIN, _ACROSS) for name, number in table.items()}
        return names[algorithm.within], names[algorithm.across]

    def _start(self, function: Any, arrays: list[Array | None], options: Options, *arguments: Any) -> Request:
        submission = Submission(self._client)
        submission.arrays += [array for array in arrays if array]
        return submission.submit(options, function, submission.use(self, self._kind), *arguments)

    def _run(
        self, function: Any, out: Any, source: Any, blocks: tuple[int, int], options: Options, *rest: int, op: str = ""
    ) -> Request:
        """The output and the input have so many equal blocks; one with none is not used on this rank."""
        arrays = [
            dense(buffer, role, role == "output") if count else None
            for buffer, role, count in zip((out, source), ("output", "input"), blocks)
        ]
        used = [(array, count) for array, count in zip(arrays, blocks) if array]
        dtype, each = used[0][0].dtype, _count(used[0][0]) // used[0][1]
        if used[-1][0].dtype != dtype:
            raise _invalid(f"the types differ: the output is {dtype.name}, the input {used[-1][0].dtype.name}")
        if any(_count(array) != each * count for array, count in used):
            sizes = " and ".join(f"{array.shape} for {count}" for array, count in used)
            raise _invalid(f"the shapes do not give equal blocks: {sizes}")
        if op:
            how = (each, choose(_TYPES, dtype.name, "type of a reduction"), choose(_OPERATIONS, op, "operation"))
            rest = (*how, *rest)
        else:
            rest = (each * dtype.itemsize, _TYPES["uint8"], *rest)
        return self._start(function, arrays, options, *(array and array.address for array in arrays), *rest)

    def _is_root(self, root: int) -> bool:
        return word(root, "root", 31) == self.rank

    def allreduce(self, source: Any, op: Operation = "sum", *, out: Any = None, **options: Unpack[Options]) -> Request:
        return self._run(lib.gpurdma_allreduce, source if out is None else out, source, (1, 1), options, op=op)

    def reduce(
        self, source: Any, root: int, op: Operation = "sum", *, out: Any = None, **options: Unpack[Options]
    ) -> Request:
        blocks = (self._is_root(root), 1)
        return self._run(lib.gpurdma_reduce, source if out is None else out, source, blocks, options, root, op=op)

    def reduce_scatter(self, out: Any, source: Any, op: Operation = "sum", **options: Unpack[Options]) -> Request:
        return self._run(lib.gpurdma_reduce_scatter, out, source, (1, self.size), options, op=op)

    def broadcast(self, buffer: Any, root: int, **options: Unpack[Options]) -> Request:
        return self._run(lib.gpurdma_broadcast, buffer, buffer, (1, self._is_root(root)), options, root)

    def allgather(self, out: Any, source: Any, **options: Unpack[Options]) -> Request:
        return self._run(lib.gpurdma_allgather, out, source, (self.size, 1), options)

    def gather(self, out: Any, source: Any, root: int, **options: Unpack[Options]) -> Request:
        """Only the root has an `out`."""
        return self._run(lib.gpurdma_gather, out, source, (self.size * self._is_root(root), 1), options, root)

    def scatter(self, out: Any, source: Any, root: int, **options: Unpack[Options]) -> Request:
        """Only the root has `source`."""
        return self._run(lib.gpurdma_scatter, out, source, (1, self.size * self._is_root(root)), options, root)

    def alltoall(self, out: Any, source: Any, **options: Unpack[Options]) -> Request:
        return self._run(lib.gpurdma_alltoall, out, source, (self.size, self.size), options)

    def _block_bytes(self, array: Array, counts: Any) -> Any:
        counts = integers(counts, "counts")
        if counts.size != self.size or sum(counts.tolist()) > _count(array):
            raise _invalid(f"the counts {counts.view('int64')} are not one a rank, or leave the shape {array.shape}")
        return counts * array.dtype.itemsize

    def alltoallv(
        self, out: Any, out_counts: Any, source: Any, source_counts: Any, **options: Unpack[Options]
    ) -> Request:
        """The blocks lie end to end, and their counts are in elements."""
        output, origin = dense(out, "output", True), dense(source, "input", False)
        if output.dtype != origin.dtype:
            raise _invalid(f"the types differ: the output is {output.dtype.name}, the input {origin.dtype.name}")
        into, out_of = self._block_bytes(output, out_counts), self._block_bytes(origin, source_counts)
        sides = (output.address, into.ctypes.data, None, origin.address, out_of.ctypes.data, None)
        return self._start(lib.gpurdma_alltoallv, [output, origin], options, *sides, _TYPES["uint8"])

    def barrier(self, **options: Unpack[Options]) -> Request:
        return self._start(lib.gpurdma_barrier, [], options)

    def send(self, to: int, buffer: Any, tag: int = 0, **options: Unpack[Options]) -> Request:
        array = dense(buffer, "buffer", False)
        arguments = (word(to, "rank", 31), word(tag, "tag"), array.address, array.span)
        return self._start(lib.gpurdma_group_send, [array], options, *arguments)

    def recv(
        self,
        buffer: Any,
        sender: int | None = None,
        tag: int | None = None,
        mask: int = c.EXACT_TAG,
        **options: Unpack[Options],
    ) -> Request:
        """The result's peer is the sender's rank."""
        array, rank = dense(buffer, "buffer", True), -1 if sender is None else word(sender, "rank", 31)
        arguments = (rank, *_selector(tag, mask), array.address, array.span)
        return self._start(lib.gpurdma_group_recv, [array], options, *arguments)
