import pytest
import safetensors.torch
import torch

from derainmodels.cli.main import main


@pytest.fixture
def run_derain(capsys):
    """Runs the command. Returns its output or, if it is expected to fail, its one-line error."""

    def run_command(*arguments, status=0):
        assert main([str(x) for x in arguments]) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        assert not status or err.count("\n") == 1
        return err if status else out

    return run_command


@pytest.fixture(scope="session")
def paired_directory(tmp_path_factory):
    from tests.samples import write_pairs

    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="session")
def vgg_path(tmp_path_factory):
    """Random weights in VGG-16's layout, with a later layer that must be left unread."""
    state = {"classifier.weight": torch.zeros(1)}
    for index, shape in {0: (64, 3), 2: (64, 64), 5: (128, 64), 7: (128, 128)}.items():
        state[f"features.{index}.weight"] = torch.randn(*shape, 3, 3) / (2 * shape[1] ** 0.5)
        state[f"features.{index}.bias"] = torch.randn(shape[0]) / 10
    path = tmp_path_factory.mktemp("vgg") / "model.safetensors"
    safetensors.torch.save_file(state, path)
    return path
