"""Cases for two ranks under torchrun, with tensors on the device that the argument names. It needs no pytest, since
the GPU bundle runs it too. Rank 0 prints each case as cmocka would."""

import contextlib
import os
import subprocess
import sys
import warnings
from datetime import timedelta

RANK = int(os.environ.get("RANK", 0))
if RANK == 0:  # the back end must be known whichever is imported first
    import gpurdma

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed import _functional_collectives as functional  # noqa: E402

import gpurdma  # noqa: E402

OTHER = 1 - RANK


def launch(device, **environment):
    """Each rank can reach two daemons; the second is rank 1's node of its own."""
    quiet = ["--verbs", "no"]
    with (
        gpurdma.Daemon("127.0.0.1:0", None, quiet) as first,
        gpurdma.Daemon("127.0.0.1:0", first.key_file, quiet) as second,
    ):
        environment.update(GPURDMA_SOCKET=first.socket, SECOND_SOCKET=second.socket, GLOO_SOCKET_IFNAME="lo")
        loopback = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1".split()
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *loopback, __file__, device]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
        return subprocess.run(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} about {text!r}")


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def lists(tensors):
    return [each.tolist() for each in tensors]


def reduced(values, op, dtype=None):
    operand = tensor(values[RANK], dtype)
    dist.all_reduce(operand, op)
    return operand.tolist()


def on_two_nodes():
    first = os.environ["GPURDMA_SOCKET"]
    os.environ["GPURDMA_SOCKET"] = os.environ["SECOND_SOCKET"] if RANK else first
    try:
        return dist.new_group([0, 1])
    finally:
        os.environ["GPURDMA_SOCKET"] = first


def reductions():
    op = dist.ReduceOp
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.int64):
        results = [reduced([[2, 6], [4, -2]], each, dtype) for each in (op.SUM, op.PRODUCT, op.MIN, op.MAX, op.AVG)]
        assert results == [[6, 4], [8, -12], [2, -2], [4, 6], [3, 2]], dtype
    flags = [[True, True, False], [True, False, False]]
    assert reduced(flags, op.SUM) == [True, True, False] and reduced(flags, op.BAND) == [True, False, False]
    assert reduced([[1j], [2 + 1j]], op.SUM) == [2 + 2j] and reduced([[], []], op.SUM) == []

    mine = tensor([RANK + 1, 5])
    dist.reduce(mine, 1)
    assert mine.tolist() == [[1, 5], [3, 10]][RANK]
    out = zeros(2)
    dist.reduce_scatter_tensor(out, tensor([1, 2, 3, 4]) * (RANK + 1))
    assert out.tolist() == [[3, 6], [9, 12]][RANK]
    dist.reduce_scatter(out, [tensor([1, 2]), tensor([RANK, 0])])
    assert out.tolist() == [[2, 4], [1, 0]][RANK]
    dist.reduce_scatter(out[: RANK + 1], [tensor([7]), tensor([RANK, 4])])
    assert out.tolist() == [[14, 4], [1, 8]][RANK]


def moves():
    flags = tensor([RANK == 1, False])
    dist.broadcast(flags, 1)
    assert flags.tolist() == [True, False]
    outs, flat = [zeros(1), zeros(1)], zeros(2)
    dist.all_gather(outs, tensor([RANK + 1]))
    dist.all_gather_into_tensor(flat, tensor([RANK + 3]))
    assert lists(outs) == [[1], [2]] and flat.tolist() == [3, 4]
    dist.gather(tensor([RANK + 5]), outs if RANK else None, 1)
    assert lists(outs) == [[[1], [2]], [[5], [6]]][RANK]
    dist.scatter(flat, None if RANK else [tensor([1, 2]), tensor([8, 9])], 0)
    assert flat.tolist() == [[1, 2], [8, 9]][RANK]
    dist.all_to_all_single(flat, tensor([10, 20]) + RANK)
    dist.all_to_all(outs, [tensor([RANK]), tensor([RANK + 2])])
    assert flat.tolist() == [[10, 11], [20, 21]][RANK] and lists(outs) == [[[0], [1]], [[2], [3]]][RANK]

    uneven, rows = [zeros(1), zeros(2)], zeros(3, 2)
    dist.all_gather(uneven, tensor([7] * (RANK + 1)) + RANK)
    dist.all_to_all_single(rows, zeros(2 * RANK + 2, 2) + RANK, [1, 2], [RANK + 1] * 2)
    assert lists(uneven) == [[7], [8, 8]] and rows.tolist() == [[0, 0], [1, 1], [1, 1]]
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": RANK})
    assert objects == [{"rank": 0}, {"rank": 1}]


def strided_tensors():
    matrix = torch.arange(12, device=DEVICE).view(3, 4) + RANK
    dist.all_reduce(matrix[:, 1])
    dist.broadcast(matrix.T[2], 1)
    assert matrix.tolist() == [[4 * row + RANK, 8 * row + 3, 4 * row + 3, 4 * row + 3 + RANK] for row in range(3)]


def messages():
    large, landed = torch.full((1 << 20,), RANK + 1.0, device=DEVICE), zeros(1 << 20, 2, dtype=torch.float32)
    exchange = [dist.P2POp(dist.isend, large, OTHER), dist.P2POp(dist.irecv, landed[:, 1], OTHER)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert (landed == tensor([0, OTHER + 1])).all()
    if RANK:
        for work in [dist.isend(tensor([tag]), 0, tag=tag) for tag in (1, 2)]:
            work.wait()
    else:
        first, second = zeros(1), zeros(1)
        assert dist.recv(second, tag=2) == 1 == dist.recv(first, 1, tag=1)
        assert lists([first, second]) == [[1], [2]]


def futures_and_groups():
    values = [tensor([[RANK + step, 0]] * 2)[:, 0] for step in range(8)]
    works = [dist.all_reduce(value, async_op=True) for value in values]
    again = works[3].get_future().then(lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait())
    assert lists(again.wait()) == [[14, 14]]
    while not works[-1].is_completed():
        pass
    assert values[-1].tolist() == [15, 15] and works[-1].is_success()
    assert functional.all_gather_tensor(tensor([RANK]), 0, dist.group.WORLD).tolist() == [0, 1]

    alone = dist.new_group([1])
    if RANK:
        dist.all_reduce(values[-1], group=alone)
        assert values[-1].tolist() == [15, 15] and dist.get_backend(alone) == alone.name() == "gpurdma"
    dist.barrier()


def trained(group, **options):
    torch.manual_seed(RANK)
    layers = [torch.nn.Linear(64, 512), torch.nn.BatchNorm1d(512), torch.nn.ReLU(), torch.nn.Linear(512, 64)]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        batch = torch.randn(16, 64).to(DEVICE)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    return model


def weights(model):
    return torch.cat([parameter.detach().view(-1) for parameter in model.parameters()])


def ddp_matches_gloo():
    wanted = weights(trained(dist.new_group(backend="gloo")))
    assert torch.equal(weights(trained(None)), wanted)
    assert torch.equal(weights(trained(on_two_nodes(), find_unused_parameters=True)), wanted)


def what_is_unsupported():
    with raises(NotImplementedError, "ReduceOp.BXOR"):
        dist.all_reduce(zeros(1), dist.ReduceOp.BXOR)
    with raises(NotImplementedError, "dense"):
        dist.all_reduce(zeros(2).to_sparse())
    with raises(dist.DistBackendError, "equal blocks"):
        dist.all_gather_into_tensor(zeros(3), zeros(1))
    assert reduced([[1], [2]], dist.ReduceOp.SUM) == [3]


def timeouts_and_abort():
    group = dist.new_group()
    if RANK == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.3)
        with raises(dist.DistBackendError, "rank 1"):
            group.allreduce([zeros(1)], options).wait()
    dist.barrier()

    group = dist.new_group()
    model = trained(group)
    model.require_forward_param_sync = False
    loss = model(torch.ones(2, 64, device=DEVICE)).sum()
    if RANK == 0:
        work = dist.barrier(group, async_op=True)
        with raises(dist.DistBackendError, "still runs"):
            work.wait(timedelta(milliseconds=20))
        release = dist.barrier(async_op=True)
        with raises(RuntimeError, "rank 1"):
            loss.backward()
        with raises(RuntimeError, "rank 1"):
            work.get_future().wait()
        release.wait()
    else:
        dist.barrier()
        dist.distributed_c10d._abort_process_group(group)
    dist.barrier()


def copies_between_processes():
    """The allocator's blocks, as slices, on a stream, and in memory from alloc."""
    with gpurdma.Client() as client:
        inbox, own = zeros(2048, 1024, dtype=torch.float32), client.alloc((2048, 2), "float32", DEVICE)
        region, tokens = client.register(inbox), [None, None]
        if DEVICE != "cpu":
            torch.cuda.synchronize()
            print(f"rank {RANK}: {region.info()}", flush=True)
        dist.all_gather_object(tokens, client.share_set([region, own]))
        their_inbox, their_own = client.attach_set(tokens[OTHER])
        counting = torch.arange(inbox.numel(), dtype=torch.float32, device=DEVICE).view_as(inbox)
        their_inbox.copy_from(counting + RANK).wait()
        on_stream = {} if DEVICE == "cpu" else {"stream": torch.cuda.current_stream()}
        their_own.copy_from((counting * 2)[:, 2:4], **on_stream).wait()
        dist.barrier()
        assert torch.equal(inbox, counting + OTHER) and torch.equal(own.torch(), counting[:, 2:4] * 2)
        pages = torch.tensor([2047, 0, 77], device=DEVICE)
        pulled = zeros(3, 1024, dtype=torch.float32)
        their_inbox[pages].copy_to(pulled).wait()
        assert torch.equal(pulled, counting[pages] + RANK)
        dist.barrier()


def the_current_stream_is_followed():
    with torch.cuda.stream(torch.cuda.Stream()):
        late = zeros(1 << 22)
        torch.cuda._sleep(200_000_000)
        late += RANK + 1
        dist.all_reduce(late)
        assert (late == 3).all()


def a_second_init():
    dist.destroy_process_group()
    dist.init_process_group("gpurdma", timeout=timedelta(seconds=60))
    assert reduced([[1], [2]], dist.ReduceOp.SUM) == [3]


CASES = [
    reductions,
    moves,
    strided_tensors,
    messages,
    futures_and_groups,
    ddp_matches_gloo,
    copies_between_processes,
    timeouts_and_abort,
    a_second_init,
]

if __name__ == "__main__":
    DEVICE = sys.argv[1]
    warnings.simplefilter("ignore", FutureWarning)  # the names that PyTorch 2.11 has too
    dist.init_process_group("gpurdma", timeout=timedelta(seconds=60))
    for case in [what_is_unsupported if DEVICE == "cpu" else the_current_stream_is_followed, *CASES]:
        if RANK == 0:
            print(f"[ RUN      ] {case.__name__}", flush=True)
        case()
        dist.barrier()
        if RANK == 0:
            print(f"[       OK ] {case.__name__}", flush=True)
    dist.destroy_process_group()
