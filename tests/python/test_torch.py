import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch_ranks

from gpurdma._torch_work import Job, Launcher


@pytest.fixture(scope="module")
def run():
    return torch_ranks.launch("cpu")


@pytest.mark.parametrize("case", [case.__name__ for case in (torch_ranks.what_is_unsupported, *torch_ranks.CASES)])
def test_two_ranks_under_torchrun(run, case):
    assert f"OK ] {case}\n" in run.stdout, run.stdout


def test_the_ranks_end_cleanly(run):
    assert run.returncode == 0, run.stdout


def test_a_missing_daemon_is_a_back_end_error(monkeypatch):
    monkeypatch.setenv("GPURDMA_SOCKET", "absent.sock")
    with pytest.raises(torch.distributed.DistBackendError, match="gpurdma: .*absent.sock"):
        torch.distributed.init_process_group("gpurdma", world_size=1, rank=0, store=torch.distributed.HashStore())


def test_jobs_wait_for_their_stream_and_keep_their_order(near):
    """This PyTorch has no CUDA, so its streams are mocks."""
    reached, counter, launcher = threading.Event(), near.alloc(1, "uint64"), Launcher()
    strided = torch.zeros(2, 2, dtype=torch.int64)[:, 0]
    on_gpu, on_host = Job([strided]), Job([])
    on_gpu.gpus.add(torch.device("cuda:0"))
    on_gpu.write(strided).fill_(7)
    order = []
    for job in (on_gpu, on_host):
        job.starts.append(lambda job=job: order.append(job) or counter.fetch_add(0, 1))
    with mock.patch("torch.cuda") as cuda:
        cuda.current_stream().record_event().synchronize = reached.wait
        try:
            first, second = launcher.launch(on_gpu), launcher.launch(on_host)
            with pytest.raises(torch.distributed.DistBackendError, match="still runs"):
                second.wait(timedelta(milliseconds=20))
            assert not first.is_completed() and not order
        finally:
            reached.set()
        assert first.result()[0].tolist() == [7, 7] and second.wait() and counter.numpy()[0] == 2
    assert order == [on_gpu, on_host]
    launcher.close()
