"""Exported graphs match PyTorch in ONNX Runtime, OpenVINO and OpenCV."""

import re
import sys
from pathlib import Path

import onnx
import onnx_ir
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import derainmodels
import derainops
from derainmodels import DerainError
from derainmodels.runtime import onnx_export
from derainmodels.runtime.fx_export import convert_with_fx
from derainops.onnx import TRANSLATIONS
from tests.samples import EvenSizeNetwork, create_tiny_model, set_nonzero_gates

DYNAMIC_SHAPES = [(1, 3, 1, 1), (2, 3, 37, 53), (1, 3, 530, 135)]
PRODUCT_FUSION = ["model.cfrn.attention_fusion=product", "model.cfrn.depth_fusion=product"]
# (architecture, overrides, size)
CASES = {
    "lite": ("semi-raingan-lite", [], None),
    "lite-fixed": ("semi-raingan-lite", [], (45, 530)),
    "paper": ("semi-raingan", ["model.mapn.pooling=[8]"], None),
    "paper-fixed": ("semi-raingan", ["model.mapn.pooling=[8]"], (45, 70)),
    "product": ("semi-raingan", [*PRODUCT_FUSION, "model.mapn.pooling=[128]"], None),
    "unguided": ("semi-raingan", [x.replace("product", "none") for x in PRODUCT_FUSION], None),
    "dr-net": ("dr-net", [], None),
}


def assert_no_local_paths(path):
    for directory in (path.parent, Path(torch.__file__).parent, Path(__file__).parents[2]):
        assert bytes(directory) not in path.read_bytes()


def load_graph(runtime, path):
    """A function from an array to an array."""
    if runtime == "onnxruntime":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        return lambda x: session.run(None, {"rainy": x})[0]
    if runtime == "openvino":
        sys.modules["openvino_telemetry"] = None  # Importing openvino would send an event.
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        compiled = pytest.importorskip("openvino").Core().compile_model(path, "CPU", options)
        return lambda x: compiled(x)[0]
    network = pytest.importorskip("cv2").dnn.readNetFromONNX(str(path))

    def run_opencv(x):
        network.setInput(x)
        return network.forward()

    return run_opencv


@pytest.mark.parametrize("case", CASES)
def test_graphs_match_pytorch_in_each_runtime(case, tmp_path, subtests):
    name, overrides, size = CASES[case]
    model, path = create_tiny_model(name, *overrides), tmp_path / "model.onnx"
    for key, parameter in model.named_parameters():
        # Large weights in the guidance, so that the result depends on each of its layers.
        is_guide = re.search("mapn|gdpn|guidance", key)
        parameter.data += (0.2 if is_guide else 0.03) * torch.randn_like(parameter)
    onnx_export.export_onnx(model, path, size=size)
    assert not {"If", "Loop", "Scan"} & {node.op_type for node in onnx.load(path).graph.node}
    assert_no_local_paths(path)
    images = [torch.rand(shape) for shape in ([(1, 3, *size)] if size else DYNAMIC_SHAPES)]
    for runtime in ("onnxruntime", "openvino", "opencv"):
        with subtests.test(runtime):
            run_graph = load_graph(runtime, path)
            for image in images:
                result = torch.from_numpy(run_graph(image.numpy()))
                assert_close(result, model(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layer", "channel_counts"),
    [
        (derainops.PositionAttention(16), [16]),
        (derainops.ChannelFusion(16), [16, 1]),
        (derainops.DepthGuidedCrissCross(16, "paper"), [16, 1]),
        (derainops.DepthGuidedCrissCross(16, "distance"), [16, 1]),
    ],
    ids=["position", "fusion", "paper", "distance"],
)
def test_attention_translations_match_their_layers(layer, channel_counts, tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = set_nonzero_gates(layer)
            self.stems = nn.ModuleList(nn.Conv2d(3, count, 1) for count in channel_counts)
            self.head = nn.Conv2d(16, 3, 1)

        def forward(self, image):
            return self.head(self.layer(*[stem(image) for stem in self.stems]))

    block, image = Block().eval(), 4 * torch.randn(1, 3, 5, 7)
    onnx_ir.save(convert_with_fx(block, (5, 7)), tmp_path / "block.onnx")
    result = load_graph("onnxruntime", tmp_path / "block.onnx")(image.numpy())
    assert_close(torch.from_numpy(result), block(image), atol=1e-4, rtol=0)


def test_the_prefix_scan_matches_the_irnn_for_any_weight(tmp_path):
    layer = derainops.IRNN(6).eval()
    for name, parameter in layer.named_parameters():
        weights = torch.tensor([-1.1, -0.6, 0, 0.5, 1, 1.02]).view(6, 1, 1, 1)
        parameter.data = weights if name.endswith(".weight") else torch.randn(6) / 4
    torch.onnx.export(
        layer,
        (torch.zeros(2, 6, 5, 7),),
        tmp_path / "irnn.onnx",
        input_names=["rainy"],
        dynamic_shapes=({2: "height", 3: "width"},),
        custom_translation_table=TRANSLATIONS,
        optimize=False,
        verbose=False,
    )
    run_graph = load_graph("onnxruntime", tmp_path / "irnn.onnx")
    for size in ((1, 2), (3, 64), (65, 17)):
        x = torch.randn(2, 6, *size)
        assert_close(torch.from_numpy(run_graph(x.numpy())), layer(x), atol=1e-3, rtol=1e-4)


def test_a_fixed_size_graph_runs_on_any_image(run_derain, tmp_path):
    pytest.importorskip("onnxruntime")
    network, weights, path = EvenSizeNetwork(), tmp_path / "w.safetensors", tmp_path / "m.onnx"
    derainmodels.save(network, weights)
    command = "export", "--model", "tests.samples:EvenSizeNetwork", "--weights", weights, "-o", path
    assert "scale selection" in run_derain(*command, "--size", "96x129")
    assert_no_local_paths(path)
    assert "exists" in run_derain(*command, status=1)
    assert "input model" in run_derain(
        "export", "--model", path, "-o", path, "--overwrite", status=1
    )
    for size in ((96, 129), (30, 40), (201, 300)):
        image = torch.rand(3, *size)
        result, expected = (derainmodels.derain(image, model=x) for x in (path, network))
        # A smaller image is padded by replication, where the network itself pads with zeros.
        assert_close(result[:, :-4, :-4], expected[:, :-4, :-4], atol=1e-5, rtol=0)


class DiffersWhenExported(nn.Module):
    def forward(self, image):
        return image * (0.9 if torch.compiler.is_exporting() else 0.8)


class BranchesOnValues(nn.Module):
    def forward(self, image):
        return image if image.mean() > 0.5 else 1 - image


@pytest.mark.parametrize(
    ("network", "cause"),
    [(DiffersWhenExported, "differs from PyTorch"), (BranchesOnValues, "cannot be exported")],
)
def test_a_wrong_graph_is_not_written(network, cause, tmp_path):
    pytest.importorskip("onnxruntime")
    with pytest.raises(DerainError, match=f"{network.__name__}: .*{cause}"):
        onnx_export.export_onnx(network(), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_torch_export_with_dynamic_shapes():
    model = create_tiny_model(
        "semi-raingan-lite", "model.mapn.pooling=[2]", "model.cfrn.outer_blocks=0"
    )
    dynamic = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        model, (torch.rand(1, 3, 100, 132),), dynamic_shapes=({2: dynamic, 3: dynamic},)
    )
    x = torch.rand(1, 3, 77, 90)
    assert_close(program.module()(x), model(x))
