"""The control flow around CUDA graph capture, with torch.cuda mocked. test_gpu.py has the rest."""

from unittest import mock

import pytest
import torch

from derainmodels.training.step_graph import StepGraph


@pytest.fixture
def cuda():
    with mock.patch.object(torch, "cuda", mock.create_autospec(torch.cuda)) as module:
        for context in (module.stream, module.graph):
            context.return_value = mock.MagicMock(**{"__exit__.return_value": False})
        yield module


def test_steps_after_the_warm_up_replay_with_their_own_input(cuda):
    inputs, replayed_values = [], []
    cuda.CUDAGraph.return_value.replay = lambda: replayed_values.append(inputs[-1].item())
    step_graph = StepGraph(inputs.append)
    for value in range(6):
        step_graph(torch.tensor(value))
    assert len(inputs) == 4  # Three eager steps and the capture, which executes nothing.
    assert replayed_values == [3, 4, 5]


def test_failed_capture_runs_every_step_eagerly_with_one_warning(cuda, caplog):
    def run_step(x):
        if cuda.set_sync_debug_mode.call_args == mock.call("error"):
            raise RuntimeError("called a synchronizing CUDA operation")
        return 2 * x

    step_graph = StepGraph(run_step)
    assert [step_graph(torch.tensor(value)).item() for value in range(6)] == [0, 2, 4, 6, 8, 10]
    assert caplog.text.count("capture failed") == 1
