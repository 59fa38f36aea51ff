import re
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pcir.errors import InputError
from pcir_training.trainer import checkpoints, loop
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.devices import choose_precision
from pcir_training.trainer.guards import GPU_STEPS_AHEAD, PATIENCE, Monitor, TrainingFailed
from tests.training.tiny import ROWS, Tiny, fit, options, seeded, weights

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


class Scripted(Tiny):
    """Lets a test change what each step gives."""

    def __init__(self, script=lambda number, step: step):
        super().__init__()
        self.script, self.steps = script, 0

    def step(self, images, sites):
        self.steps += 1
        return self.script(self.steps, super().step(images, sites))


def interrupt(run, after, **given):
    def script(number, step):
        if number > after:
            raise KeyboardInterrupt
        return step

    with pytest.raises(KeyboardInterrupt):
        fit(seeded(Scripted, script=script), run, checkpoint_minutes=0, **given)


@pytest.fixture
def run(tmp_path):
    return RunFolder.beside(tmp_path / "bundle", options(), "data")


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("after", [3, 4, 7])
def test_a_resumed_run_ends_as_the_unbroken_one(run, optimizer, after):
    interrupt(run, after, optimizer=optimizer)
    resumed = fit(seeded(Scripted), run, optimizer=optimizer)
    assert resumed.steps == 8 - after
    assert torch.equal(weights(resumed), weights(fit(seeded(), optimizer=optimizer)))


def test_a_part_with_no_saved_state_starts_afresh(run):
    """As the loss scaler does, in a run that began without fp16."""
    interrupt(run, 3)
    run.save(run.load() | {"optimizer": {}})
    assert fit(seeded(Scripted), run).steps == 5


def test_a_resumed_run_remembers_how_wide_its_representation_was(run):
    interrupt(run, 3)
    run.save(run.load() | {"guard": {"widest": [1e9], "strikes": PATIENCE - 1}})
    with pytest.raises(TrainingFailed, match="collapsed by step 4"):
        fit(seeded(), run)


def test_a_decaying_rate_resumes_where_it_was(run):
    interrupt(run, 3, schedule="cosine")
    resumed = weights(fit(seeded(), run, schedule="cosine"))
    assert torch.equal(resumed, weights(fit(seeded(), schedule="cosine")))
    assert not torch.equal(resumed, weights(fit(seeded())))


def test_the_rate_warms_up_and_then_falls_to_nearly_nothing():
    factors = [loop.rate_factor("cosine", step, 200) for step in range(1, 201)]
    assert factors[:10] == sorted(factors[:10])
    assert factors[9:] == sorted(factors[9:], reverse=True)
    assert (factors[0], factors[9], factors[-1]) == pytest.approx((0.1, 1, 0), abs=0.01)


@pytest.mark.parametrize(("min_steps", "steps"), [(5, 8), (9, 12)])
def test_whole_epochs_are_added_to_reach_the_floor_on_steps(min_steps, steps):
    assert fit(seeded(Scripted), min_steps=min_steps).steps == steps


def test_batch_norms_can_have_their_own_rate():
    detector = seeded()
    detector.norm = torch.nn.BatchNorm2d(3)
    groups = loop.make_optimizer(detector, options(norm_rate_factor=16)).param_groups
    assert [(len(group["params"]), group["lr"]) for group in groups] == [(6, 0.01), (2, 0.16)]


def test_no_step_reads_a_value_back_from_the_device():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step = Tiny().step(torch.rand(8, 3, 32, 32), torch.arange(8) % 2)
        loop._objective(step, 1.0)[0].backward()  # noqa: SLF001
    operations = {event.name for event in profile.events()}
    assert "aten::mm" in operations
    assert not [name for name in operations if re.search("item|nonzero|unique", name)]


def test_a_gpus_metrics_are_read_some_steps_later():
    on_gpu = SimpleNamespace(is_cpu=False, tolist=lambda: [torch.nan, 0, 1])
    with Monitor(0, 1, 40, None) as history:
        for step in range(1, GPU_STEPS_AHEAD):
            history.record(step, on_gpu)
        with pytest.raises(TrainingFailed, match="at step 1:"):
            history.record(GPU_STEPS_AHEAD, on_gpu)


@pytest.mark.parametrize(("flags", "chosen"), [({}, "fp32"), ({"avx512_bf16": True}, "bf16")])
def test_a_cpu_trains_in_bf16_only_if_it_has_it(monkeypatch, flags, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert choose_precision("auto", torch.device("cpu")) == chosen


def test_a_run_killed_after_its_last_step_trains_no_more(run):
    interrupt(run, 3)
    finished = fit(seeded(), run)
    again = fit(seeded(Scripted), run)
    assert again.steps == 0
    assert torch.equal(weights(again), weights(finished))


def test_a_short_run_writes_no_checkpoint(run):
    fit(seeded(), run, checkpoint_minutes=60)
    assert [path.name for path in run.folder.iterdir()] == ["tensorboard"]


def test_whatever_changes_the_model_changes_the_run(tmp_path):
    def key(digest="data", **given):
        return RunFolder.beside(tmp_path, options(**given), digest).key

    file = tmp_path / "weights"
    file.write_text("one")
    keys = [key(), key("other"), key(seed=1), key(epochs=3), key(processes=2), key(weights=file)]
    file.write_text("two")
    assert len({*keys, key(weights=file)}) == 7
    assert key(workers=3, checkpoint_minutes=9, name="new", auroc_checks=2) == key()
    assert len({key(), key(schedule="cosine"), key(min_steps=99)}) == 3


def test_another_runs_checkpoint_is_mentioned_and_neither_used_nor_deleted(run, caplog):
    interrupt(run, 3)
    other = replace(run, key="other")
    other.warn_of_other_runs()
    assert "other options or data" in caplog.text
    assert fit(seeded(Scripted), other, checkpoint_minutes=0).steps == 8
    other.named("sweep").save({})
    other.remove_checkpoints()
    assert list(run.folder.glob("*checkpoint")) == [run.checkpoint]


def test_a_newer_checkpoint_is_refused(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 2)
        run.save({})
    with pytest.raises(InputError, match="format 2, and this pcir reads up to 1"):
        run.load()


def test_a_cut_checkpoint_is_refused(run):
    interrupt(run, 1)
    run.checkpoint.write_bytes(run.checkpoint.read_bytes()[:500])
    with pytest.raises(InputError, match=r"is damaged.*Delete it"):
        run.load()


def test_a_checkpoint_may_hold_no_objects(run):
    run.save({"done": Path("an object")})
    with pytest.raises(InputError, match="UnpicklingError"):
        run.load()


def test_tensorboard_has_every_step_once_across_a_resumption(run):
    interrupt(run, 3)
    fit(seeded(), run)
    events = EventAccumulator(str(run.tensorboard)).Reload()
    for name in ("loss", "penalty", "spread/0"):
        assert [event.step for event in events.Scalars(name)] == list(range(1, 9))
        assert all(event.value > 0 for event in events.Scalars(name))


def test_sigterm_is_left_to_the_caller():
    handlers = []
    script = lambda _, step: handlers.append(signal.getsignal(signal.SIGTERM)) or step  # noqa: E731
    fit(seeded(Scripted, script=script))
    assert set(handlers) == {signal.getsignal(signal.SIGTERM)}


def test_a_run_that_diverges_stops_with_the_cause():
    with pytest.raises(TrainingFailed, match=r"step \d: the loss is (inf|nan).*Lower --learning"):
        fit(seeded(), optimizer="sgd", learning_rate=1e12)


def test_a_last_step_that_ruins_the_weights_is_caught():
    def script(number, step):  # The root of zero is finite, and its gradient is not.
        return step._replace(loss=(0 * step.loss).sqrt()) if number == 8 else step

    with pytest.raises(TrainingFailed, match=r"encoder\.weight is not finite"):
        fit(seeded(Scripted, script=script))


def test_a_collapse_stops_the_run_with_the_cause():
    def script(number, step):
        return step._replace(representations=[1 + step.representations[0] / 2**number])

    with pytest.raises(TrainingFailed, match=r"collapsed by step [12]\d.*Lower --pcir-weight"):
        fit(seeded(Scripted, script=script), epochs=10)


@pytest.mark.parametrize(
    ("spreads", "stops"),
    [
        ([1e-7] * 50, False),  # A random network.
        ([0.5] + [2e-5] * 50, False),
        (([0.5] + [0] * (PATIENCE - 1)) * 5, False),  # Some batches of bare glass.
        ([0.5] + [1e-7] * PATIENCE, True),
        ([0] * PATIENCE, True),
    ],
)
def test_only_a_deep_and_lasting_fall_is_a_collapse(spreads, stops):
    stopped = False
    try:
        with Monitor(0, 1, len(spreads), None) as monitor:
            for step, spread in enumerate(spreads, 1):
                monitor.record(step, torch.tensor([1, 1, 0.5, spread]))
    except TrainingFailed:
        stopped = True
    assert stopped == stops


def assert_trains_as_in_fp32(dtype, **given):
    mixed = fit(seeded(noise=0), optimizer="sgd", **given)
    start, exact = weights(seeded()), weights(fit(seeded(noise=0), optimizer="sgd"))
    assert (mixed.computed_in, weights(mixed).dtype) == (dtype, torch.float32)
    assert (weights(mixed) - exact).norm() < 0.1 * (exact - start).norm()


def test_bf16_trains_as_fp32_does():
    assert_trains_as_in_fp32(torch.bfloat16, precision="bf16")


@pytest.mark.gpu
@needs_cuda
def test_cuda_mixes_precision_by_default():
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    assert_trains_as_in_fp32(dtype, device=torch.device("cuda"), precision="auto")


@pytest.mark.gpu
@needs_cuda
def test_fp16_resumes_with_its_loss_scale(run):
    given = {"device": torch.device("cuda"), "precision": "fp16"}
    interrupt(run, 5, **given)
    assert run.load()["loss_scaler"]["scale"] > 0
    resumed, unbroken = fit(seeded(), run, **given), fit(seeded(), **given)
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=1e-3, rtol=0)


def test_workers_do_not_change_the_model():
    assert torch.equal(weights(fit(seeded(), workers=1)), weights(fit(seeded())))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_that_vanishes_in_the_run_is_named(tmp_path, workers):
    rows = [replace(ROWS[0], path="gone.png", image=tmp_path / "gone.png"), *ROWS[1:]]
    with pytest.raises(InputError, match=r"^gone\.png was readable when the run began"):
        fit(seeded(), rows=rows, workers=workers)
