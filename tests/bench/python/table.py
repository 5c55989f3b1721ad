"""make bench B=python: writes of scattered pages over TCP on loopback, beside NIXL and Mooncake.

A trial at each of a peer's settings keeps its fastest and the one that holds the caller least. Those then take turns
with gpurdma. A missed target leaves the status 0; a failure of gpurdma's makes it 1.
BENCH_VERBOSE=1 prints every measurement to standard error."""

import argparse
import contextlib
import ctypes
import os
import pickle
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gpurdma

COLUMNS = "{:<44} {:>14} {:>26} {:>7} {:>12}  {}"
SHAPES = [(32_000, 16, 1.5), (100_000, 4, 3)]  # pages, KiB, target
PAIRS, LIMIT, PR_SET_PDEATHSIG = 5, 60, 1
HELD, TOTAL = 0, 1
CORES = sorted(os.sched_getaffinity(0))

UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
UCX_LARGE = {**UCX, "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
# With its default of 1,024 queued transfers, Mooncake refuses such batches.
MOONCAKE = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TRANSFER_TIMEOUT": str(LIMIT),
    "MC_TCP_ADMISSION_TIMEOUT_MS": "60000",
}


class Setting(NamedTuple):
    name: str
    detail: str
    environment: dict
    arguments: tuple = ()


PEERS = [
    Setting("NIXL", "defaults", UCX, (0,)),
    Setting("NIXL", "256 KiB segments", UCX_LARGE, (0,)),
    Setting("NIXL", "256 KiB segments, a posting thread", UCX_LARGE, (1,)),
    Setting("Mooncake", "4 lanes", MOONCAKE),
    Setting("Mooncake", "16 lanes", {**MOONCAKE, "MC_TCP_LANES_PER_PEER": "16"}),
]


class Stopped(Exception):
    """Says why a system did not run."""


class Process:
    def __init__(self, setting, cores, stack):
        def prepare():
            os.sched_setaffinity(0, cores)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell has its background jobs ignore it
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)

        self.log, self.is_ours = stack.enter_context(tempfile.TemporaryFile()), setting.name == "gpurdma"
        self.child = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("ends.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **setting.environment},
            preexec_fn=prepare,
        )
        stack.callback(self.close)

    def close(self):
        self.child.send_signal(signal.SIGINT if self.is_ours else signal.SIGKILL)
        self.child.wait()

    def ask(self, name, *arguments):
        with contextlib.suppress(BrokenPipeError):
            os.write(self.child.stdin.fileno(), pickle.dumps((name, arguments)))

    def call(self, name, *arguments):
        self.ask(name, *arguments)
        return self.answer(name)

    def answer(self, name):
        try:
            if not select.select([self.child.stdout], [], [], LIMIT)[0]:
                raise Stopped(f"no answer to '{name}' in {LIMIT} s")
            problem, value = pickle.load(self.child.stdout)
        except EOFError:
            self.log.seek(0)
            raise Stopped(f"it ended with status {self.child.wait()}: {self.log.read()[-200:]!r}") from None
        if problem:
            raise Stopped(problem)
        return value


class Contender(contextlib.ExitStack):
    def __init__(self, setting):
        super().__init__()
        self.setting, self.samples, self.ends = setting, [], []

    def open(self, shape, pinned):
        """As in the other groups, the second node avoids the first one's sibling thread."""
        nodes = [[CORES[0]], [CORES[min(len(CORES) // 2 + 1, len(CORES) - 1)]]] if pinned else [CORES] * 2
        self.ends = [Process(self.setting, cores, self) for cores in nodes]
        self.source, self.target = self.ends
        system = self.setting.name.capitalize()
        self.target.ask("open", system, "target", shape, *self.setting.arguments)
        self.source.call("open", system, "source", shape, *self.setting.arguments)
        self.source.call("meet", self.target.answer("open"))
        self.measure(0)

    def _signal_peers(self, number):
        """They poll while idle, which would slow the others."""
        for end in self.ends:
            if not end.is_ours:
                end.child.send_signal(number)

    def measure(self, seed):
        self._signal_peers(signal.SIGCONT)
        self.target.call("clear")
        self.samples.append(self.source.call("write", seed))
        self.target.call("check", seed)
        if os.environ.get("BENCH_VERBOSE"):
            held, total = self.samples[-1]
            print(f"    {self.setting.name}, {self.setting.detail}: {total:.4f} s, held {held:.6f} s", file=sys.stderr)
        self._signal_peers(signal.SIGSTOP)

    def median(self, what):
        return statistics.median(sample[what] for sample in self.samples)


def try_peers(settings, shape, pinned, stack, problems):
    tried = []
    for setting in settings:
        peer = stack.enter_context(Contender(setting))
        try:
            peer.open(shape, pinned)
            tried.append(peer)
        except Stopped as problem:
            problems.append(f"{setting.name} with {setting.detail} did not run: {problem}")
            peer.close()
    kept = []
    for name in dict.fromkeys(peer.setting.name for peer in tried):
        own = [peer for peer in tried if peer.setting.name == name]
        kept += dict.fromkeys(min(own, key=lambda peer: peer.median(what)) for what in (TOTAL, HELD))
    for peer in set(tried) - set(kept):
        peer.close()
    return kept


def run_series(settings, shape, pinned, options):
    """Returns gpurdma's two contenders, the peers that ran, and what stopped the others."""
    problems = []
    with contextlib.ExitStack() as stack:
        key_file = stack.enter_context(gpurdma.Daemon("127.0.0.1:0", None, ["--verbs", "no"])).key_file
        peers = try_peers(settings, shape, pinned, stack, problems)
        ours = [Contender(Setting("gpurdma", memory, {}, (memory, key_file))) for memory in ("shared", "plain")]
        for contender in ours:
            stack.enter_context(contender).open(shape, pinned)
        for contender in ours + peers:
            contender.samples.clear()
        for seed in range(1, options.pairs + 1):
            for contender in ours + peers:
                try:
                    contender.measure(seed)
                except Stopped as problem:
                    if contender in ours:
                        raise
                    problems.append(f"{contender.setting.name} with {contender.setting.detail} failed: {problem}")
                    peers.remove(contender)
                    contender.close()
    return ours, peers, problems


def best(peers, what):
    return min(peers, key=lambda peer: peer.median(what), default=None)


def print_row(title, ours, peers, what, mebibytes, target=None, judged=False):
    def text(contender):
        seconds = contender.median(what)
        return f"{mebibytes / seconds:.0f} MiB/s" if what == TOTAL else f"{seconds * 1e6:.1f} us"

    peer, theirs, ratio, verdict = best(peers, what), "-", "-", "not measured"
    if peer:
        times = (ours.median(what) / peer.median(what)) ** (-1 if what == TOTAL else 1)
        theirs, ratio = f"{peer.setting.name} {text(peer)}", f"{times:.{4 if times < 0.1 else 2}f}x"
        if judged:
            verdict = "met" if (times >= target if what == TOTAL else times <= target) else "MISSED"
    goal = (f"{'>=' if what == TOTAL else '<='} {target:g}x", verdict) if target else ("", "")
    print(COLUMNS.format(title, text(ours), theirs, ratio, *goal).rstrip())
    if target and ours.setting.detail == "shared":
        for peer in peers:
            print(f"  ({peer.setting.name} with {peer.setting.detail}: {text(peer)})")


def measure_shape(pages, kibibytes, target, options):
    shape, mebibytes, name = (pages, kibibytes * 128), pages * kibibytes / 1024, f"{pages:,} x {kibibytes} KiB pages"
    ours, peers, problems = run_series(PEERS, shape, True, options)
    if options.pairs < PAIRS:
        problems.append("too few pairs for a verdict")
    judged = options.pairs >= PAIRS and len({peer.setting.name for peer in peers}) == 2
    free = None if options.pinned else run_series([best(peers, TOTAL).setting] if peers else [], shape, False, options)
    for index, (memory, goal) in enumerate([("shared memory", target), ("plain NumPy array", 1)]):
        print_row(f"{name}, {memory}", ours[index], peers, TOTAL, mebibytes, goal, judged)
        if free:
            print_row("  unpinned", free[0][index], free[1], TOTAL, mebibytes)
    print_row(f"{name}, the caller is held", ours[0], peers, HELD, mebibytes, 0.1, judged)
    for problem in problems + (free[2] if free else []):
        print(f"  ({problem})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the shape whose page size contains this, such as '4 KiB'")
    parser.add_argument("--pairs", type=int, choices=range(1, 100), metavar="N", default=PAIRS)
    parser.add_argument("--pinned", action="store_true", help="leave out the unpinned runs")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if (load := os.getloadavg()[0]) > len(CORES) / 2:
        print(f"The load average is {load:.1f}; other work on this machine distorts the figures.")
    print(COLUMNS.format("work", "gpurdma", "peer", "ratio", "target", "").rstrip())
    for pages, kibibytes, target in SHAPES:
        if options.only in f"{kibibytes} KiB":
            try:
                measure_shape(pages, kibibytes, target, options)
            except Stopped as problem:
                sys.exit(f"gpurdma failed: {problem}")


if __name__ == "__main__":
    main()
