"""`resolve_model` on every kind of model reference."""

import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import derainmodels
from derainmodels import DerainError
from derainmodels.models.registry import resolve_model
from tests.samples import EvenSizeNetwork, write_pairs

NETWORK = "tests.samples:EvenSizeNetwork"


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, image):
        return self.function(image)


@pytest.fixture(autouse=True)
def isolate_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.parametrize("multiple", [1, 2, 3, 8, 32])
def test_size_constraints_are_measured(multiple):
    network = nn.Sequential(
        nn.PixelUnshuffle(multiple),
        nn.ReflectionPad2d(1),
        nn.AvgPool2d(3, 1),
        nn.PixelShuffle(multiple),
    )
    size_multiple = resolve_model(network)[1].size_multiple
    assert size_multiple == (96 if multiple == 3 else multiple)
    for size in ((1, 1), (37, 70)):
        assert derainmodels.derain(torch.rand(3, *size), model=network).shape == (3, *size)


def test_a_class_in_a_file_can_import_its_siblings():
    Path("project").mkdir()
    Path("project/sibling_layers.py").write_text("from torch.nn import Identity as Layer")
    Path("project/json.py").write_text("from sibling_layers import Layer\nclass Net(Layer): pass")
    module, spec = resolve_model("project/json.py:Net")
    assert (type(module).__name__, spec.name) == ("Net", "project/json.py:Net")
    assert not module.training


@pytest.mark.parametrize(
    "write_weights",
    [
        derainmodels.save,
        lambda module, path: torch.save(module.state_dict(), path),
        lambda module, path: torch.save({"params": module.state_dict(), "epoch": 3}, path),
        lambda module, path: torch.save(nn.DataParallel(module).state_dict(), path),
        lambda module, path: safetensors.torch.save_file(module.state_dict(), path),
    ],
)
def test_weights_fill_a_class(write_weights):
    network = EvenSizeNetwork()
    write_weights(network, "weights.pth")
    assert_close(resolve_model(NETWORK, "weights.pth")[0].state_dict(), network.state_dict())
    with pytest.raises(DerainError, match=r"weights\.pth: does not match the model"):
        resolve_model("torch.nn:Identity", "weights.pth")


def test_a_weights_file_never_imports_code():
    derainmodels.save(EvenSizeNetwork(), "custom.safetensors")
    with pytest.raises(DerainError, match=r"give file\.py:EvenSizeNetwork as the model"):
        resolve_model("custom.safetensors")
    torch.save(EvenSizeNetwork(), "whole.pth")
    with pytest.raises(DerainError, match="pickled code"):
        resolve_model("whole.pth")


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("missing.py:Net", "missing.py:Net: FileNotFoundError"),
        ("broken.py", "name the class too"),
        ("broken.py:Net", "broken.py:Net: SyntaxError"),
        ("no_such_package.net:Net", "No module named"),
        ("torch.nn:Missing", "has no attribute 'Missing'"),
        ("torch.nn:Conv2d", "required positional"),
        ("builtins:dict", "returned dict, expected an nn.Module"),
        ("missing.onnx", "neither a file nor a bundled model"),
        (EvenSizeNetwork, "an nn.Module instance"),
        (
            nn.Conv2d(3, 1, 1),
            r"Conv2d: returned shape \(1, 1, 64, 192\), expected \(1, 3, 64, 192\)",
        ),
        (nn.Conv2d(1, 1, 1), "Conv2d: failed on an input of shape"),
        (Lambda(lambda image: None), "Lambda: returned NoneType"),
    ],
    ids=str,
)
def test_a_faulty_model_is_named_in_one_line(reference, cause):
    Path("broken.py").write_text("class Net(:")
    with pytest.raises(DerainError, match=cause) as caught:
        resolve_model(reference)
    assert "\n" not in str(caught.value)


def test_the_first_of_several_outputs_is_the_result():
    image = torch.rand(3, 8, 8)
    assert_close(derainmodels.derain(image, model=Lambda(lambda x: [x / 2, x])), image / 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_network_with_weight_norm_runs():
    network, image = nn.utils.weight_norm(nn.Conv2d(3, 3, 1)), torch.rand(1, 3, 8, 8)
    network.spec = derainmodels.ModelSpec()
    assert_close(derainmodels.derain(image, model=network), network(image).clamp(0, 1))


def test_a_spandrel_checkpoint_runs_and_is_scored(run_derain):
    pytest.importorskip("spandrel")
    from spandrel.architectures.NAFNet import NAFNet

    network = NAFNet(width=8, enc_blk_nums=[1], dec_blk_nums=[1]).eval()
    torch.save({"params": network.state_dict()}, "nafnet.pth")
    image = torch.rand(2, 3, 24, 32)
    result = derainmodels.derain(image, model="nafnet.pth")
    assert_close(result, network(image).clamp(0, 1), atol=1e-4, rtol=0)
    assert "psnr" in run_derain(
        "eval", write_pairs(Path("pairs"), 1), "--model", "nafnet.pth", "--json"
    )
    torch.save(EvenSizeNetwork().state_dict(), "unknown.pth")
    with pytest.raises(DerainError, match="spandrel does not recognise"):
        resolve_model("unknown.pth")
