"""The process group behind torch.distributed.init_process_group("gpurdma")."""

from __future__ import annotations

import atexit
import contextlib
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._torch_work import Job, Launcher, Work, as_torch_errors, seconds
from .client import Client
from .group import Group, Operation
from .request import Request

_ADDRESS_KEY = "gpurdma/rank-zero"
_OPERATIONS: dict[str, Operation] = {"SUM": "sum", "PRODUCT": "product", "MIN": "min", "MAX": "max", "AVG": "average"}
_ON_BOOLS: dict[str, Operation] = dict(SUM="max", MAX="max", BOR="max", PRODUCT="min", MIN="min", BAND="min")
_ON_COMPLEX: dict[str, Operation] = {"SUM": "sum", "AVG": "average"}
_REDUCED_AS = {torch.bool: torch.uint8, torch.int16: torch.int32}


def _operation(opts: Any, dtype: torch.dtype) -> Operation:
    chosen = getattr(opts, "reduceOp", opts)
    name = "SUM" if chosen is None else getattr(chosen, "op", chosen).name
    known = _ON_BOOLS if dtype == torch.bool else _ON_COMPLEX if dtype.is_complex else _OPERATIONS
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise NotImplementedError(f"gpurdma does not reduce {dtype}; convert it to bfloat16")
    if name not in known:
        raise NotImplementedError(f"gpurdma has no ReduceOp.{name} for {dtype}; choose from {', '.join(known)}")
    return known[name]


def _operand(stage: Callable[[Tensor, Any], Tensor], tensor: Tensor) -> Tensor:
    dense = stage(tensor, _REDUCED_AS.get(tensor.dtype))
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _only(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values
    if len(values) != 1:
        raise NotImplementedError(f"gpurdma takes one tensor a rank, not {len(values)}; run one process for each GPU")
    return values[0]


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """It has a client of its own, of the daemon that $GPURDMA_SOCKET names or else the system's."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._timeout = seconds(timeout)
        self._name = self._description = ""
        self._launcher = Launcher()
        self._latest: Work | None = None
        with as_torch_errors(), contextlib.ExitStack() as on_failure:
            self._client = on_failure.enter_context(Client())
            self._group = Group(self._client, rank, size, join_timeout=self._timeout, timeout=self._timeout)
            self._meet(store)
            on_failure.pop_all()
        atexit.register(self._close)

    def _meet(self, store: Any) -> None:
        """The store outlives the group, so the address is removed before any rank can look for the next one."""
        if self._group.rank == 0:
            store.set(_ADDRESS_KEY, self._group.address.hex())
        try:
            self._group.connect(bytes.fromhex(store.get(_ADDRESS_KEY).decode()))
        finally:
            if self._group.rank == 0:
                store.delete_key(_ADDRESS_KEY)
        self._group.barrier().wait()

    def _close(self) -> None:
        atexit.unregister(self._close)
        self._client.close()
        self._launcher.close()
        self._latest = None

    def shutdown(self) -> None:
        """Lets the collectives that were called end first."""
        if self._latest:
            self._latest._failure()
        self._close()

    def abort(self) -> None:
        self._group.abort()
        self._close()

    def getBackendName(self) -> str:
        return "gpurdma"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _add(self, job: Job, opts: Any, call: Callable[..., Request], *arguments: Any) -> Job:
        timeout = seconds(getattr(opts, "timeout", None)) or self._timeout
        job.starts.append(partial(call, *arguments, timeout=timeout))
        return job

    def _collective(self, job: Job) -> Work:
        work = self._latest = self._launcher.launch(job)
        return work

    def _run(self, job: Job, opts: Any, call: Callable[..., Request], *arguments: Any) -> Work:
        return self._collective(self._add(job, opts, call, *arguments))

    def _each_rank(self, tensors: Sequence[Tensor]) -> list[int]:
        if len(tensors) != self._group.size:
            raise ValueError(f"the list has {len(tensors)} tensors; give one for each of {self._group.size} ranks")
        return [tensor.numel() for tensor in tensors]

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        job = Job(tensors)
        for tensor in tensors:
            self._add(job, opts, self._group.allreduce, _operand(job.write, tensor), _operation(opts, tensor.dtype))
        return self._collective(job)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor, job = _only(tensors), Job(tensors)
        operand = _operand(job.write if _root(opts) == self._group.rank else job.read, tensor)
        return self._run(job, opts, self._group.reduce, operand, _root(opts), _operation(opts, tensor.dtype))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        output, job, counts = _only(outputs), Job(outputs), self._each_rank(_only(inputs))
        flat = job.read_all(_only(inputs))
        if len(set(counts)) == 1:
            return self.reduce_scatter_single(output, flat, opts)
        if output.numel() != counts[self._group.rank] or output.dtype != flat.dtype:
            raise ValueError("the output must have the size and the type of this rank's input")
        operation, flat = _operation(opts, flat.dtype), job.read(flat, _REDUCED_AS.get(flat.dtype))
        job.copies_back.append((output.detach(), flat.split(counts)[self._group.rank].view(output.shape)))
        return self._run(job, opts, self._group.allreduce, _operand(job.read, flat), operation)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None) -> Work:
        job = Job(outputs)
        for output, source in zip(outputs, sources, strict=True):
            operands = (_operand(job.write, output), _operand(job.read, source))
            self._add(job, opts, self._group.reduce_scatter, *operands, _operation(opts, source.dtype))
        return self._collective(job)

    # Collectives that only move

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        job = Job([_only(tensors)])
        stage = job.read if _root(opts) == self._group.rank else job.write
        return self._run(job, opts, self._group.broadcast, stage(_only(tensors)), _root(opts))

    def _add_allgather(self, job: Job, opts: Any, outputs: list[Tensor], source: Tensor) -> None:
        counts, size = self._each_rank(outputs), self._group.size
        flat, mine = job.write_all(outputs), job.read(source).view(-1)
        if len(set(counts)) == 1:
            self._add(job, opts, self._group.allgather, flat, mine)
        else:
            self._add(job, opts, self._group.alltoallv, flat, counts, mine.repeat(size), [mine.numel()] * size)

    def allgather(self, outputs: list[list[Tensor]], sources: list[Tensor], opts: Any = None) -> Work:
        job = Job(_only(outputs))
        self._add_allgather(job, opts, _only(outputs), _only(sources))
        return self._collective(job)

    def allgather_coalesced(self, outputs: list[list[Tensor]], sources: list[Tensor], opts: Any = None) -> Work:
        job = Job([tensor for of_rank in outputs for tensor in of_rank])
        for index, source in enumerate(sources):
            self._add_allgather(job, opts, [of_rank[index] for of_rank in outputs], source)
        return self._collective(job)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None) -> Work:
        job = Job(outputs)
        for output, source in zip(outputs, sources, strict=True):
            self._add(job, opts, self._group.allgather, job.write(output), job.read(source))
        return self._collective(job)

    def gather(self, outputs: list[list[Tensor]], sources: list[Tensor], opts: Any = None) -> Work:
        is_root = _root(opts) == self._group.rank
        job = Job(_only(outputs) if is_root else [])
        flat = job.write_all(_only(outputs)) if is_root else None
        return self._run(job, opts, self._group.gather, flat, job.read(_only(sources)), _root(opts))

    def scatter(self, outputs: list[Tensor], sources: list[list[Tensor]], opts: Any = None) -> Work:
        job = Job(outputs)
        flat = job.read_all(_only(sources)) if _root(opts) == self._group.rank else None
        return self._run(job, opts, self._group.scatter, job.write(_only(outputs)), flat, _root(opts))

    def alltoall(self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None) -> Work:
        job, into, out_of = Job(outputs), self._each_rank(outputs), self._each_rank(sources)
        return self._run(job, opts, self._group.alltoallv, job.write_all(outputs), into, job.read_all(sources), out_of)

    def _counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        rows = rows or [len(tensor) // self._group.size] * self._group.size
        if sum(rows) != len(tensor):
            raise ValueError(f"the split sizes {rows} do not add up to the tensor's {len(tensor)} rows")
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int], opts: Any = None
    ) -> Work:
        job, into, out_of = Job([output]), self._counts(output, output_rows), self._counts(source, source_rows)
        if not output_rows and not source_rows:
            return self._run(job, opts, self._group.alltoall, job.write(output), job.read(source))
        return self._run(job, opts, self._group.alltoallv, job.write(output), into, job.read(source), out_of)

    def barrier(self, opts: Any = None) -> Work:
        return self._run(Job([]), opts, self._group.barrier)

    # The names up to PyTorch 2.12
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Messages

    def send(self, tensors: list[Tensor], to: int, tag: int = 0) -> Work:
        job = Job(tensors)
        return self._launcher.launch(self._add(job, None, self._group.send, to, job.read(_only(tensors)), tag))

    def recv(self, tensors: list[Tensor], source: int | None, tag: int = 0) -> Work:
        job = Job(tensors)
        return self._launcher.launch(self._add(job, None, self._group.recv, job.write(_only(tensors)), source, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)
