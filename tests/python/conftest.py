import ctypes
import os

import pytest

import gpurdma
from gpurdma._native import PREFIX

DOUBLE = PREFIX / "tests/cuda/libcuda.so.1"
if DOUBLE.exists():
    ctypes.CDLL(str(DOUBLE))
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(DOUBLE.parent), os.environ.get("LD_LIBRARY_PATH")]))

_reports = []


def _tell_the_runner(*lines):
    """tests/run counts cases in cmocka's words."""
    if "CMOCKA_MESSAGE_OUTPUT" in os.environ:
        print("", *lines, sep="\n", flush=True)


def pytest_runtest_logstart(nodeid):
    _reports.clear()
    _tell_the_runner(f"[ RUN      ] {nodeid}")


def pytest_runtest_logreport(report):
    _reports.append(report)


def pytest_runtest_logfinish(nodeid):
    if any(report.failed for report in _reports):
        _tell_the_runner(f"[  FAILED  ] {nodeid}")
    elif reasons := [report.longrepr[2].removeprefix("Skipped: ") for report in _reports if report.skipped]:
        _tell_the_runner(reasons[0], f"[  SKIPPED ] {nodeid}")
    else:
        _tell_the_runner(f"[       OK ] {nodeid}")


@pytest.fixture(scope="session")
def cuda():
    if not DOUBLE.exists():
        pytest.skip("the CUDA double is not built")
    return ctypes.CDLL(str(DOUBLE))


@pytest.fixture(scope="session")
def daemons():
    first = gpurdma.Daemon("127.0.0.1:0", arguments=["--verbs", "no"])
    second = gpurdma.Daemon("127.0.0.1:0", first.key_file, ["--verbs", "no"])
    yield first, second
    second.close()
    first.close()


@pytest.fixture
def near(daemons):
    with daemons[0].client() as client:
        yield client


@pytest.fixture
def far(daemons):
    with daemons[1].client() as client:
        yield client
