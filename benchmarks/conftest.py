import pytest
import torch


@pytest.fixture
def use_irnn_kernel_when_compiling(monkeypatch):
    """Gives the compiled baseline our IRNN kernel: compiling the reference's loops takes hours."""

    def irnn(x, weight, bias):
        return torch.ops.derainops.irnn(x, weight, bias, "auto")[0]

    return lambda: monkeypatch.setattr("derainops.layers.irnn.irnn", irnn)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["threads"] = torch.get_num_threads()
    machine_info["torch"] = torch.__version__
    gpu = torch.cuda.is_available()
    machine_info["device"] = (
        torch.cuda.get_device_name() if gpu else torch.backends.cpu.get_cpu_capability()
    )
