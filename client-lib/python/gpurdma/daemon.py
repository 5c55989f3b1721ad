"""A private daemon, for notebooks and tests, and the wheel's two commands."""

from __future__ import annotations

import atexit
import concurrent.futures
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ._native import libc, program, program_environment
from .client import Client
from .errors import UnreachableError, _error

_START_LIMIT, _STOP_LIMIT = 60, 10  # seconds
_PR_SET_PDEATHSIG = 1


def _spawn(command: list[str], log: Path) -> subprocess.Popen[bytes]:
    """The kernel ends the daemon with the thread that started it, so that is one which lasts as long as it does.
    In a session of its own, it is out of the reach of Ctrl-C."""
    started: concurrent.futures.Future[subprocess.Popen[bytes]] = concurrent.futures.Future()
    prctl, environment = libc.prctl, program_environment()

    def keep() -> None:
        try:
            with log.open("ab") as output:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    start_new_session=True,
                    preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGINT), 0, 0, 0),
                )
        except (OSError, subprocess.SubprocessError) as problem:
            started.set_exception(problem)
            return
        started.set_result(process)
        process.wait()

    threading.Thread(target=keep, name="gpurdmad", daemon=True).start()
    return started.result()


class Daemon:
    """Runs gpurdmad until it is closed or this process ends.

    With `listen`, such as "127.0.0.1:0", it serves other nodes too; daemons that are to meet need the same
    `key_file`, and without one it makes its own. Within its `with` block $GPURDMA_SOCKET names it, so that
    Client() and child processes find it."""

    def __init__(
        self, listen: str | None = None, key_file: str | os.PathLike[str] | None = None, arguments: Sequence[str] = ()
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gpurdma-"))
        self._owner = os.getpid()
        self._clients: list[Client] = []
        self._outer_socket: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self.socket = str(self._folder / "sock")
        self.key_file = None if key_file is None else os.fspath(key_file)
        atexit.register(self.close)
        try:
            command = [program("gpurdmad"), "--socket", self.socket, *self._network(listen), *arguments]
            self._process = _spawn(command, self._folder / "log")
            self.pid = self._process.pid
            self.address = self._await_service(self._process)
        except BaseException:
            self.close()
            raise

    def _network(self, listen: str | None) -> list[str]:
        if listen is None:
            return []
        if self.key_file is None:
            self.key_file = str(self._folder / "key")
            command = [program("gpurdmactl"), "keygen", self.key_file]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=program_environment())
        return ["--listen", listen, "--key-file", self.key_file]

    def _await_service(self, process: subprocess.Popen[bytes]) -> str:
        limit = time.monotonic() + _START_LIMIT
        while process.poll() is None and time.monotonic() < limit:
            try:
                with Client(self.socket) as client:
                    return client.node_address
            except UnreachableError:
                time.sleep(0.005)
        raise _error(errno.ECONNREFUSED, f"gpurdmad did not start: {self.log.strip()[-2000:]}")

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def client(self, *, job: str | None = None, namespace: str | None = None) -> Client:
        """A client that is closed with the daemon at the latest."""
        client = Client(self.socket, job=job, namespace=namespace)
        self._clients = [*(other for other in self._clients if not other.closed), client]
        return client

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        atexit.unregister(self.close)
        for client in self._clients:
            client.close()
        if self._process:
            self._process.send_signal(signal.SIGINT)
            try:
                self._process.wait(_STOP_LIMIT)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Daemon:
        self._outer_socket = os.environ.get("GPURDMA_SOCKET")
        os.environ["GPURDMA_SOCKET"] = self.socket
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outer_socket is None:
            os.environ.pop("GPURDMA_SOCKET", None)
        else:
            os.environ["GPURDMA_SOCKET"] = self._outer_socket
        self.close()


def _run(name: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(program(name), [name, *sys.argv[1:]], program_environment())


def _run_gpurdmad() -> None:
    _run("gpurdmad")


def _run_gpurdmactl() -> None:
    _run("gpurdmactl")
