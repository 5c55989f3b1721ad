"""Signal handlers run, and KeyboardInterrupt comes, between any two lines. A tracer stands in for them."""

import faulthandler
import itertools
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import gpurdma

PACKAGE = Path(gpurdma.__file__).parent
TRACED = {str(PACKAGE / name) for name in ("_resource.py", "request.py", "client.py", "region.py")}


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(240, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def at_line(number, handler, work):
    """Calls the handler at the first visit to the nth distinct line, and says whether the work had so many. Leaving a
    with statement is no new line: Python handles no signal before a lock's __exit__."""
    seen = set()

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in TRACED or len(seen) > number:
            return None
        if event == "line":
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) > number:
                handler()
        return trace

    sys.settrace(trace)
    try:
        work()
    except (KeyboardInterrupt, gpurdma.ClosedError, gpurdma.CancelledError):
        assert len(seen) > number
    finally:
        sys.settrace(None)
    return len(seen) > number


def ctrl_c(client):
    raise KeyboardInterrupt


@pytest.mark.parametrize("handler", [ctrl_c, gpurdma.Client.close])
def test_a_handler_at_any_line_loses_no_request_and_hangs_no_close(daemons, handler):
    for number in itertools.count():
        with daemons[0].client() as client:
            region, source, requests = client.alloc(2, "uint64"), np.uint64([0, 7]), []
            tensor, waiting = region.numpy(), region.wait_signal(0, 1)

            def work(client=client, region=region, source=source, requests=requests):
                requests.append(region.copy_from(source))
                client.poll(None)
                requests.append(client.register(source).copy_to(region))
                requests[1].wait()
                client.close()

            reached = at_line(number, lambda client=client: handler(client), work)
            if not client.closed:
                assert all(request.wait(60).nbytes == 16 for request in requests)
        assert all(request.done() for request in requests) and tensor[0] == 0
        with pytest.raises(gpurdma.CancelledError):
            waiting.wait(0)
        if not reached:
            break
    assert number > 100 and tensor[1] == 7


def test_a_callback_may_fail_wait_or_close(near, caplog):
    word, seen = near.alloc(1, "uint64"), []
    requests = [word.wait_signal(0, 1) for _ in range(3)]
    for request in requests:
        request.add_done_callback(lambda _: 1 / 0)
        request.add_done_callback(lambda _: seen.append([other.wait().data for other in requests]))
    word.numpy()[0] = 1
    word.fetch_add(0, 0).wait()
    while len(seen) < 3:
        near.poll(1)
    assert seen == [[1, 1, 1]] * 3 and caplog.text.count("a request's callback failed") == 3

    word.wait_signal(0, 2).add_done_callback(lambda _: seen.append(near.close()))
    word.close()
    assert len(seen) == 4 and near.closed


def test_closing_the_client_ends_a_join(near):
    threading.Timer(0.05, near.close).start()
    with pytest.raises(gpurdma.ClosedError):
        gpurdma.Group.join(near, "lonely", 0, 2, join_timeout=5)
