"""The other ways to run a network in inference."""

import sys

import pytest
import torch

from benchmarks.harness import DEVICE

IMPLEMENTATIONS = ("derainops", "eager", "autocast", "compiled", "onnxruntime", "openvino")


def get_tolerance(implementation):
    """Autocast uses bfloat16, and so does OpenVINO on a CPU that supports it."""
    return 5e-2 if implementation in ("autocast", "openvino") else 1e-3


def load_onnx_model(implementation, get_path):
    """A function from tensor to tensor. `get_path()` exports the model if necessary."""
    if DEVICE != "cpu":
        pytest.skip(f"{implementation} is installed for CPUs only")
    sys.modules["openvino_telemetry"] = None  # OpenVINO then sends no usage statistics.
    runtime, thread_count = pytest.importorskip(implementation), torch.get_num_threads()
    if implementation == "openvino":
        options = {"INFERENCE_NUM_THREADS": thread_count}
        model = runtime.Core().compile_model(get_path(), "CPU", options)
        return lambda x: torch.from_numpy(model(x.numpy(), share_outputs=True)[0])
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = runtime.InferenceSession(get_path(), options)
    input_name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {input_name: x.numpy()})[0])
