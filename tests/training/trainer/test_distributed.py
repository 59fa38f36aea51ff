import os
import signal

import pytest
import torch

from pcir.errors import InputError, PcirError
from pcir_training.trainer.distributed import ALONE, count_processes, run_together
from pcir_training.trainer.loop import run_loop
from tests.training.tiny import CPU, ROWS, SIDE, options, seeded


def gradients(options, world):
    """At each step, for a loss that is a mean, one that stands for a sum, and no penalty."""
    found = []
    for summed, weight in [(False, 1), (True, 1), (False, 0)]:
        detector = seeded(noise=0, summed=summed)
        optimizer = torch.optim.SGD(detector.parameters(), 0.01)
        optimizer.register_step_post_hook(
            lambda *_, encoder=detector.encoder: found.append(encoder.weight.grad.cpu().clone())
        )
        detector.optimizer = lambda _, optimizer=optimizer: optimizer
        chosen = options.model_copy(update={"pcir_weight": weight})
        run_loop(detector, ROWS, SIDE, chosen, torch.device(options.device), None, world)
    return torch.stack(found).unflatten(0, (3, -1))


two_gpus = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=two_gpus)])
def test_two_processes_have_the_gradient_of_one(device):
    given = {"epochs": 1, "precision": "fp32", "device": device}
    environment = dict(os.environ)
    two = run_together(gradients, options(processes=2, **given), torch.device(device))
    assert os.environ.keys() - environment.keys() <= {"OMP_NUM_THREADS"}
    one = gradients(options(**given), ALONE)
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-5)
    assert (one[1, 0] - one[2, 0]).abs().max() > 1e-3  # The penalty's part is far above that.


def die_if_following(options, world):
    if not world.leads:
        os.kill(os.getpid(), signal.SIGKILL)
    world.gather(torch.ones(1))


@pytest.mark.system
def test_a_follower_that_dies_ends_the_run_with_the_cause():
    with pytest.raises(PcirError, match="1: killed by signal 9"):
        run_together(die_if_following, options(processes=2), CPU)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(("batch", "processes"), [(32, 3), (8, 4)])
def test_the_batch_must_go_round(batch, processes):
    with pytest.raises(InputError, match=f"multiple of {processes} .* at least {4 * processes}"):
        count_processes(options(batch_size=batch, processes=processes), CPU)


def test_the_gpus_must_go_round():
    with pytest.raises(InputError, match="need 64 CUDA devices"):
        count_processes(options(batch_size=256, processes=64), torch.device("cuda"))
