from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpurdma


def test_messages_by_name_tag_and_claim(near, far):
    ours, theirs = near.endpoint(), far.endpoint()
    far.publish("inbox", theirs)
    peer = ours.peer_of(near.lookup_endpoint(f"{far.node_address}/inbox", timeout=30))
    large, landed = torch.randn(1 << 20), torch.zeros(1 << 20)
    sends = [ours.send(peer, [b"two ", b"parts"], 1, data=9), ours.send(peer, large, 2), ours.send(peer, b"long", 3)]
    result = theirs.recv(landed, tag=2).wait()
    assert (result.nbytes, result.fell_back) == (4 << 20, False) and torch.equal(landed, large)
    payload, envelope = theirs.recv_bytes(tag=1, timeout=30)
    assert (payload, envelope.data, theirs.peer_address(envelope.peer)) == (b"two parts", 9, ours.address)
    with pytest.raises(gpurdma.TruncatedError):
        theirs.recv(bytearray(2)).wait()
    for send in sends:
        send.wait()
    assert theirs.probe() is None
    assert theirs.info() == gpurdma.EndpointInfo(waiting=0, waiting_bytes=0, copied=1, fell_back=0, why="")

    assert ours.pipe_put(peer, b"stream") == 6
    got, count = bytearray(6), 0
    while count < 6:
        count += theirs.pipe_get(ours.address, memoryview(got)[count:])
    assert got == b"stream"
    ours.peer_forget(peer)
    with pytest.raises(gpurdma.ArgumentError):
        ours.peer_forget(peer + 99)


def test_a_message_that_falls_back_says_why(near, far):
    ours, theirs = near.endpoint(), far.endpoint()
    large, landed = np.arange(1 << 20), np.zeros(1 << 20, np.int64)
    received, sent = theirs.recv(np.split(landed, 128)), ours.send(theirs.address, large)
    assert received.wait().fell_back and sent.wait().fell_back and (landed == large).all()
    assert theirs.info().fell_back == 1 and "buffers" in theirs.info().why


def every_collective(client, name, rank):
    with gpurdma.Group.join(client, name, rank, 3, join_timeout=60, timeout=60) as group:
        ranks, mine = np.arange(3), np.full(3, rank + 1)

        def into(shape, start):
            out = np.zeros(shape, np.int64)
            start(out).wait()
            return out.tolist()

        half = torch.full((5,), [256.0, 1, 1][rank], dtype=torch.bfloat16)
        group.allreduce(half).wait()
        assert (half == 258).all()
        assert into(3, lambda out: group.allreduce(mine, "product", out=out)) == [6] * 3
        assert into(3, lambda out: group.reduce(mine, 1, "max", out=out)) == [3 * (rank == 1)] * 3
        assert into(1, lambda out: group.reduce_scatter(out, mine * ranks)) == [6 * rank]
        assert into((3, 3), lambda out: group.allgather(out, mine)) == [[1] * 3, [2] * 3, [3] * 3]
        assert into(3, lambda out: group.gather(out, mine[:1], 2)) == ([1, 2, 3] if rank == 2 else [0] * 3)
        assert into(1, lambda out: group.scatter(out, ranks + 5 if rank == 0 else None, 0)) == [rank + 5]
        assert into(3, lambda out: group.alltoall(out, 10 * mine + ranks)) == [10 + rank, 20 + rank, 30 + rank]
        assert into(6, lambda out: group.alltoallv(out, [1, 2, 3], np.full(3 * rank + 3, rank), mine)) == [
            0,
            1,
            1,
            2,
            2,
            2,
        ]
        flags = torch.tensor([rank == 2, False])
        group.broadcast(flags, 2).wait()
        assert flags.tolist() == [True, False]
        sent = group.send((rank + 1) % 3, mine, 4)
        assert group.recv(np.zeros(3, np.int64), tag=5, mask=6).wait().peer == (rank - 1) % 3
        sent.wait()

        group.force(within="binomial")
        assert group.algorithm(1000, "float32")[0] == "binomial" and group.info().nodes == 2
        with pytest.raises(gpurdma.ArgumentError, match="equal blocks"):
            group.allgather(np.zeros(8, np.int64), mine)
        with pytest.raises(gpurdma.ArgumentError, match="'int16' is no type of a reduction"):
            group.allreduce(np.zeros(1, np.int16))
        group.barrier().wait()


def test_every_collective(daemons):
    with ThreadPoolExecutor(3) as pool:
        name = f"{daemons[0].address}/every"
        for rank in [pool.submit(every_collective, daemons[rank // 2].client(), name, rank) for rank in range(3)]:
            rank.result()
