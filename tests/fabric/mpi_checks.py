"""MPI's point-to-point rules, collectives and windows, on four ranks."""

import importlib
import random
from array import array

import mpi4py  # type: ignore[import-not-found,unused-ignore]

mpi4py.rc.thread_level = "single"  # Open MPI 4 has windows over messages only without threads
MPI = importlib.import_module("mpi4py.MPI")

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT, ACROSS = (RANK - 1) % SIZE, (RANK + 1) % SIZE, (RANK + SIZE // 2) % SIZE


def pattern(seed: int, size: int) -> bytes:
    return random.Random(seed).randbytes(size)


def sizes_go_round_the_ring() -> None:
    for size in (0, 1, 1024, 1025, 70_001, 4 << 20):
        got = bytearray(size)
        WORLD.Sendrecv(pattern(RANK, size), RIGHT, 1, got, LEFT, 1)
        assert got == pattern(LEFT, size)


def small_messages_do_not_overtake_large_ones() -> None:
    sizes = [8, 300_000, 16, 5_000] * 5
    sends = [WORLD.Isend(pattern(i, size), ACROSS, i) for i, size in enumerate(sizes)]
    status, got = MPI.Status(), bytearray(max(sizes))
    for i, size in enumerate(sizes):
        WORLD.Recv(got, MPI.ANY_SOURCE, MPI.ANY_TAG, status)
        assert (status.source, status.tag, status.count) == (ACROSS, i, size)
        assert got[:size] == pattern(i, size)
    MPI.Request.Waitall(sends)


def a_synchronous_send_waits_for_its_probed_receive() -> None:
    send = WORLD.Issend(pattern(RANK, 8), ACROSS, 2)
    status, got = MPI.Status(), bytearray(8)
    WORLD.Probe(ACROSS, MPI.ANY_TAG, status)
    assert status.tag == 2
    assert not send.Test()
    WORLD.Barrier()
    WORLD.Recv(got, ACROSS, 2)
    assert got == pattern(ACROSS, 8)
    send.Wait()
    WORLD.Barrier()


def a_claimed_message_is_received() -> None:
    send = WORLD.isend(pattern(RANK, 500_000), ACROSS, 2)
    assert WORLD.mprobe(MPI.ANY_SOURCE, 2).recv() == pattern(ACROSS, 500_000)
    send.Wait()
    assert not WORLD.Iprobe(ACROSS, 2)


def receives_are_cancelled_and_truncated() -> None:
    status, got = MPI.Status(), bytearray(8)
    receive = WORLD.Irecv(got, ACROSS, 3)
    receive.Cancel()
    receive.Wait(status)
    assert status.Is_cancelled()

    send = WORLD.Isend(b"12345678", ACROSS, 4)
    error = MPI.SUCCESS
    try:
        WORLD.Recv(memoryview(got)[:4], ACROSS, 4)
    except MPI.Exception as exception:
        error = exception.Get_error_class()
    assert error == MPI.ERR_TRUNCATE
    assert got[4:] == bytes(4)
    send.Wait()


def collectives_agree() -> None:
    count = 100_000
    total = array("q", bytes(8 * count))
    WORLD.Allreduce(array("q", range(RANK, RANK + count)), total)
    assert total == array("q", (SIZE * i + sum(range(SIZE)) for i in range(count)))
    assert WORLD.alltoall([(RANK, to) for to in range(SIZE)]) == [(source, RANK) for source in range(SIZE)]
    half = WORLD.Split(RANK % 2)
    assert half.allgather(RANK) == list(range(RANK % 2, SIZE, 2))
    half.Free()


def windows_are_written() -> None:
    memory, source = bytearray(100_000), pattern(RANK, 100_000)
    window = MPI.Win.Create(memory, comm=WORLD)
    window.Fence()
    window.Put(source, ACROSS)
    window.Fence()
    assert memory == pattern(ACROSS, len(memory))
    window.Free()


for check in (
    sizes_go_round_the_ring,
    small_messages_do_not_overtake_large_ones,
    a_synchronous_send_waits_for_its_probed_receive,
    a_claimed_message_is_received,
    receives_are_cancelled_and_truncated,
    collectives_agree,
    windows_are_written,
):
    check()
    WORLD.Barrier()
print("all checks passed")
