import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = os.environ["DERAINOPS_EMULATE_CUDA"] = "1"
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)  # For the tensors that test modules make as they are imported.

pytest_plugins = ["tests.model_fixtures"]

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", "12")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With a GPU, mark the tests that use it. Without one, skip those that are marked."""
    has_gpu = torch.cuda.is_available()
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        in_gpu_module = item.path.name.startswith(("test_gpu", "test_torch_integration"))
        if has_gpu and (backend in ("triton", "cuda") or in_gpu_module):
            if "compile_within" not in item.name:
                item.add_marker(pytest.mark.gpu)
        elif not has_gpu and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="requires a GPU"))


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture
def launched_kernels(monkeypatch):
    """The names of the native CPU kernels that have run, in order."""
    from derainops.backends import cpu

    names, launch = [], cpu.launch

    def record_launch(kernel_name, *arguments):
        names.append(kernel_name)
        launch(kernel_name, *arguments)

    monkeypatch.setattr(cpu, "launch", record_launch)
    return names


@pytest.fixture(autouse=True, scope="session")
def fast_triton_interpreter():
    """Triton's interpreter patches its language anew for each helper that a kernel calls.

    That is nine tenths of its time, and once for each helper is enough.
    """
    if "TRITON_INTERPRET" not in os.environ or not find_spec("triton"):
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction

    first_call, seen = InterpretedFunction.__call__, set()

    def call_function(self, *args, **kwargs):
        if self.fn in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn)
        return first_call(self, *args, **kwargs)

    with mock.patch.object(InterpretedFunction, "__call__", call_function):
        yield
