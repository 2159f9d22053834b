"""Training on a real GPU."""

import pytest
import torch

from derainmodels.training.step_graph import StepGraph
from tests.training.helpers import (
    create_samples,
    create_train_step,
    flatten_tensors,
    get_relative_error,
    read_log,
    read_trainer_state,
    train_tiny,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def get_weights(train_step):
    models = train_step.objective.generator, train_step.ema.model
    return flatten_tensors(parameter for model in models for parameter in model.parameters())


@pytest.mark.parametrize("recipe_name", ["semi-raingan-lite", "dr-net"])
def test_gradients_match_the_cpu(recipe_name):
    def compute_gradients(device):
        train_step = create_train_step(recipe_name, device=device)
        train_step(create_samples().to(device), 0)
        return flatten_tensors(x.grad for x in train_step.objective.get_generator_parameters())

    assert get_relative_error(compute_gradients("cuda"), compute_gradients("cpu")) < 0.01


@pytest.mark.parametrize("recipe_name", ["semi-raingan-lite", "dr-net"])
def test_graph_replay_matches_eager_steps(recipe_name):
    def compute_update(cuda_graph):
        overrides = "precision=bfloat16", "optimizer.warmup=0", f"cuda_graph={cuda_graph}"
        train_step = create_train_step(recipe_name, *overrides, device="cuda")
        initial = get_weights(train_step)
        for index in range(9):
            train_step(create_samples(index).cuda(), index / 9)
        assert cuda_graph == "false" or train_step.run.graph is not None
        return get_weights(train_step) - initial, train_step.read_metrics()["mse"]

    (update, loss), (expected_update, expected_loss) = map(compute_update, ("true", "false"))
    assert loss == pytest.approx(expected_loss, rel=0.01)
    # Atomic additions reorder sums, and both optimizers amplify that in near-zero gradients.
    assert get_relative_error(update, expected_update) < 0.2


def test_replayed_non_finite_step_changes_no_weights():
    train_step, gain = create_train_step("dr-net-bundled", device="cuda"), torch.ones(()).cuda()
    train_step.objective.generator.stem.register_forward_hook(lambda _, __, x: x * gain)
    for index in range(5):
        train_step(create_samples(index).cuda(), 0)
    before = get_weights(train_step)
    gain.fill_(torch.nan)
    train_step(create_samples().cuda(), 0)
    assert train_step.run.graph is not None
    assert torch.equal(get_weights(train_step), before)
    assert train_step.read_metrics()["skipped"] == 1


def test_failed_capture_falls_back_with_one_warning(caplog):
    step_graph = StepGraph(lambda x: x * x.sum().item())
    results = [step_graph(torch.full((1,), float(n), device="cuda")).item() for n in range(6)]
    assert results == [n * n for n in range(6)]
    assert caplog.text.count("capture failed") == 1
    assert torch.rand(1, device="cuda").isfinite().all()


def test_run_with_buffer_and_teacher_resumes(paired_directory, tmp_path, caplog):
    overrides = "precision=bfloat16", "data.buffer=64", "teacher=semi-raingan-lite"
    options = {
        "data": paired_directory,
        "unlabeled": paired_directory / "input",
        "accelerator": "cuda",
        "workers": 2,
    }
    for steps in (8, 16):
        train_tiny(
            "semi-raingan-lite", tmp_path, *overrides, steps=steps, resume=steps > 8, **options
        )
    assert read_trainer_state(tmp_path)["step"] == 16
    assert all("skipped" not in row for row in read_log(tmp_path))
    assert "capture failed" not in caplog.text
