"""One end of a transfer of scattered pages, for each system. table.py starts two, and calls them through pipes."""

import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy

BLOCK = 512  # pages that are filled or checked at once


class Gpurdma:
    def __init__(self, role, fill, shape, memory, key_file):
        import gpurdma

        self.daemon = gpurdma.Daemon("127.0.0.1:0", key_file, ["--verbs", "no"])
        self.client = self.daemon.client()
        if memory == "shared":
            self.region = self.client.alloc(shape, "uint64")
            self.pool = fill(self.region.numpy())
        else:
            self.pool = fill(numpy.empty(shape, numpy.uint64))
            self.region = self.client.register(self.pool)

    def card(self):
        return self.region.share()

    def meet(self, card):
        self.theirs = self.client.attach(card)

    def start(self, dst, src):
        return self.theirs[dst].copy_from(self.region[src])

    def finish(self, request):
        request.wait()


class Nixl:
    """The pools' descriptor lists are prepared once, and a request names pages by index."""

    def __init__(self, role, fill, shape, threads):
        from nixl import nixl_agent, nixl_agent_config

        self.pool = fill(numpy.empty(shape, numpy.uint64))
        self.agent = nixl_agent(role, nixl_agent_config(backends=["UCX"], num_threads=threads))
        self.agent.register_memory([(self.pool.ctypes.data, self.pool.nbytes, 0, "")], "DRAM")

    def card(self):
        return self.agent.get_agent_metadata(), self.pool.ctypes.data

    def _pages(self, agent, base):
        rows = numpy.zeros((len(self.pool), 3), numpy.uint64)
        rows[:, 0], rows[:, 1] = base + numpy.arange(len(rows)) * self.pool.strides[0], self.pool.strides[0]
        return self.agent.prep_xfer_dlist(agent, rows, "DRAM")

    def meet(self, card):
        self.theirs = self._pages(self.agent.add_remote_agent(card[0]), card[1])
        self.ours = self._pages("NIXL_INIT_AGENT", self.pool.ctypes.data)

    def start(self, dst, src):
        handle = self.agent.make_prepped_xfer("WRITE", self.ours, src.astype("int32"), self.theirs, dst.astype("int32"))
        self.agent.transfer(handle)
        return handle

    def finish(self, handle):
        while (state := self.agent.check_xfer_state(handle)) == "PROC":
            time.sleep(0.001)  # its progress thread needs the core
        if state != "DONE":
            raise RuntimeError(f"the transfer ended in state {state}")
        handle.release()


class Mooncake:
    def __init__(self, role, fill, shape):
        from mooncake.engine import TransferEngine

        self.pool, self.engine = fill(numpy.empty(shape, numpy.uint64)), TransferEngine()
        self._must(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), "initialize")
        self._must(self.engine.register_memory(self.pool.ctypes.data, self.pool.nbytes), "register_memory")

    @staticmethod
    def _must(status, call):
        if status:
            raise RuntimeError(f"{call} returned {status}")

    def card(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.ctypes.data

    def meet(self, card):
        """Its wait spins, so that is done at the lowest priority, and leaves the core to its I/O thread."""
        self.session, self.base = card
        self.waiter = ThreadPoolExecutor(1)
        self.waiter.submit(os.sched_setscheduler, 0, os.SCHED_IDLE, os.sched_param(0)).result()

    def start(self, dst, src):
        page = self.pool.strides[0]
        ours, theirs = (self.pool.ctypes.data + src * page).tolist(), (self.base + dst * page).tolist()
        batch = self.engine.batch_transfer_async_write(self.session, ours, theirs, [page] * len(ours))
        self._must(batch == 0, "batch_transfer_async_write")
        return batch

    def finish(self, batch):
        self._must(self.waiter.submit(self.engine.get_batch_transfer_status, [batch]).result(), "the transfer")


class End:
    def open(self, system, role, shape, *settings):
        kind = {kind.__name__: kind for kind in (Gpurdma, Nixl, Mooncake)}[system]
        self.system = kind(role, self._fill, shape, *settings)
        return self.system.card()

    def _fill(self, pool):
        self.pool = pool
        for first in range(0, len(pool), BLOCK):
            block = pool[first : first + BLOCK]
            block[:] = self._contents(numpy.arange(first, first + len(block)))
        return pool

    def _contents(self, pages):
        words = self.pool.shape[1]
        return (pages[:, None] * words + numpy.arange(1, words + 1)).view(numpy.uint64)

    def _pages(self, seed):
        chance = numpy.random.default_rng(seed)
        return chance.permutation(len(self.pool)), chance.permutation(len(self.pool))

    def meet(self, card):
        self.system.meet(card)

    def clear(self):
        self.pool.fill(0)

    def write(self, seed):
        """The seconds until the call had returned, and until the bytes were there."""
        dst, src = self._pages(seed)
        began = time.perf_counter()
        request = self.system.start(dst, src)
        held = time.perf_counter() - began
        self.system.finish(request)
        return held, time.perf_counter() - began

    def check(self, seed):
        dst, src = self._pages(seed)
        origins = src[numpy.argsort(dst)]
        blocks = (slice(first, first + BLOCK) for first in range(0, len(dst), BLOCK))
        if not all(numpy.array_equal(self.pool[block], self._contents(origins[block])) for block in blocks):
            raise RuntimeError("wrong bytes arrived")


def serve():
    answers, end = os.fdopen(os.dup(1), "wb", 0), End()
    os.dup2(2, 1)  # the peers log to standard output
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            answers.write(pickle.dumps((None, getattr(end, name)(*arguments))))
        except Exception as error:
            answers.write(pickle.dumps((f"{type(error).__name__}: {error}", None)))


if __name__ == "__main__":
    serve()
