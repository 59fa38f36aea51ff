import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from pcir.errors import InputError, PcirError
from pcir_training.trainer.distributed import (
    count_processes,
    gather,
    is_rank_zero,
    run_in_processes,
)
from pcir_training.trainer.loop import run_loop
from tests.training.tiny import CPU, ROWS, SIDE, options, seeded


def gradients(options):
    """At each step, for a loss that is a mean, one that stands for a sum, and no penalty."""
    found = []
    for summed, weight in [(False, 1), (True, 1), (False, 0)]:
        detector = seeded(noise=0, summed=summed)
        optimizer = torch.optim.SGD(detector.parameters(), 0.01)
        optimizer.register_step_post_hook(
            lambda *_, encoder=detector.encoder: found.append(encoder.weight.grad.cpu().clone())
        )
        detector.optimizer = lambda *_, optimizer=optimizer: optimizer
        chosen = options.model_copy(update={"pcir_weight": weight})
        run_loop(detector, ROWS, SIDE, chosen, torch.device(options.device))
    return torch.stack(found).unflatten(0, (3, -1))


two_gpus = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
]


@pytest.mark.system
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=two_gpus)])
def test_two_processes_have_the_gradient_of_one(device):
    given = {"epochs": 1, "precision": "fp32", "device": device}
    environment = dict(os.environ)
    two = run_in_processes(gradients, options(processes=2, **given), torch.device(device))
    assert os.environ.keys() - environment.keys() == set()
    one = gradients(options(**given))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-5)
    assert (one[1, 0] - one[2, 0]).abs().max() > 1e-3  # The penalty's part is far above that.


def die_unless_rank_zero(options):
    if not is_rank_zero():
        os.kill(os.getpid(), signal.SIGKILL)
    gather(torch.ones(1))


@pytest.mark.system
def test_a_worker_that_dies_ends_the_run_with_the_cause():
    with pytest.raises(PcirError, match="A training process failed, or ran out of memory"):
        run_in_processes(die_unless_rank_zero, options(processes=2), CPU)
    assert not torch.distributed.is_initialized()


def refuse(options):
    if not is_rank_zero():
        raise InputError("A message for the user.")
    gather(torch.ones(1))


@pytest.mark.system
def test_a_workers_error_reaches_the_caller_as_it_was():
    with pytest.raises(InputError, match=r"^A message for the user\.$"):
        run_in_processes(refuse, options(processes=2), CPU)


def listening_addresses(options):
    gather(torch.ones(1))
    sockets = (
        s for p in (psutil.Process(), psutil.Process().parent()) for s in p.net_connections()
    )
    return {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}


@pytest.mark.system
def test_a_script_needs_no_main_guard_and_nothing_listens_beyond_loopback(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from tests.training.trainer.test_distributed import *\n"
        "print('started')\n"
        "print(run_in_processes(listening_addresses, options(processes=2), CPU))\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, script], text=True, env=environment)
    assert printed.splitlines() == ["started", "{'127.0.0.1'}"]


@pytest.mark.parametrize(("batch", "processes"), [(32, 3), (8, 4)])
def test_the_batch_must_go_round(batch, processes):
    with pytest.raises(InputError, match=f"multiple of {processes} .* at least {4 * processes}"):
        count_processes(options(batch_size=batch, processes=processes), CPU)


def test_the_gpus_must_go_round():
    with pytest.raises(InputError, match="need 64 CUDA devices"):
        count_processes(options(batch_size=256, processes=64), torch.device("cuda"))
