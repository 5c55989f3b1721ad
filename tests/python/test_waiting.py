import asyncio
import os
import signal
import threading

import numpy as np
import pytest

import gpurdma


def test_a_wait_lets_other_threads_run_and_can_time_out(near):
    endpoint, buffer = near.endpoint(), bytearray(2)
    request = endpoint.recv(buffer)
    with pytest.raises(gpurdma.StillRunningError):
        request.wait(0.01)
    threading.Timer(0.02, endpoint.send, (endpoint.address, b"hi")).start()
    assert request.wait().nbytes == 2 and buffer == b"hi" and request.done()
    with pytest.raises(gpurdma.DeadlineError):
        endpoint.recv(buffer, timeout=0.01).wait()


def test_ctrl_c_ends_every_kind_of_wait(near):
    endpoint = near.endpoint()
    request = endpoint.recv(bytearray(1), tag=1)
    waits = [
        request.wait,
        endpoint.recv_bytes,
        lambda: near.poll(None),
        lambda: near.lookup_token("never"),
        lambda: (group := gpurdma.Group(near, 0, 2)).connect(group.address),
    ]
    for wait in waits:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
    endpoint.send(endpoint.address, b"x", 1)
    assert request.wait().nbytes == 1


def test_requests_are_awaitable(near, far):
    target = far.alloc((50, 100), "int64")
    dst, ours, theirs = near.attach(target.share()), near.endpoint(), far.endpoint()

    async def answer():
        question = bytearray(4)
        result = await theirs.recv(question)
        assert target.numpy()[0, 0] == -1
        await theirs.send(result.peer, question.upper())

    async def main():
        await asyncio.gather(*[dst[row].copy_from(np.full(100, row)) for row in range(50)])
        reply = bytearray(4)
        carried = gpurdma.Message(ours, theirs.address, b"done")
        await asyncio.gather(answer(), ours.recv(reply), dst[0].copy_from(np.full(100, -1), message=carried))
        assert reply == b"DONE"

        forgotten = ours.recv(reply)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(forgotten, 0.01)
        with pytest.raises(gpurdma.CancelledError):
            await forgotten

    asyncio.run(main())
    assert target.numpy()[1:, 7].tolist() == list(range(1, 50))
