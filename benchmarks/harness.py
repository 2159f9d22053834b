"""Times one implementation on one workload, after checking its result."""

import ctypes
import re
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

import derainops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
PASSES = ("forward", "with backward")


@contextmanager
def use_implementation(implementation):
    """Eager and compiled PyTorch run the references; "cuda" is our CUDA C++ IRNN."""
    with ExitStack() as stack:
        if implementation in ("eager", "autocast", "compiled", "cuda"):
            stack.enter_context(
                derainops.backend("cuda" if implementation == "cuda" else "reference")
            )
        if implementation == "compiled":
            torch.compiler.reset()
        if implementation == "autocast":
            if DEVICE == "cpu" and not torch.cpu._is_avx512_bf16_supported():
                pytest.skip("this CPU has no bfloat16 instructions")
            stack.enter_context(torch.autocast(DEVICE, torch.bfloat16))
        yield


def measure_peak_memory_and_time(run):
    """The most memory that `run` holds at once, its results included; and roughly its time."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    before, start_time = get_peak_megabytes(), time.perf_counter()
    run()
    seconds = time.perf_counter() - start_time
    return get_peak_megabytes() - before, seconds


def get_peak_megabytes():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def record_benchmark(benchmark, workload, implementation, run, layout="channels-last"):
    """`run` has already been called once, to check it and to warm it up."""

    def run_and_synchronize():
        run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    benchmark.group = workload
    benchmark.extra_info.update(implementation=implementation, layout=layout)
    if benchmark.disabled:
        return
    benchmark.extra_info["megabytes"], seconds = measure_peak_memory_and_time(run_and_synchronize)
    # The first calls after `malloc_trim` pay for page faults, so three rounds are often too few.
    rounds = max(int(0.4 / seconds), min(int(3 / seconds), 11))
    benchmark.pedantic(run_and_synchronize, rounds=max(3, rounds), warmup_rounds=min(rounds, 2))


def assert_results_match(result, expected, tolerance=1e-3):
    assert (result - expected).abs().max() <= tolerance * expected.abs().max().clamp_min(1)


def parametrize_cases(*shapes, compiled=(), extra_implementations=()):
    """Each shape, layout, pass and implementation. torch.compile runs the `compiled` shapes."""
    parameters = [
        pytest.param(
            (shape, layout, pass_name, implementation),
            id="-".join(["x".join(map(str, shape)), layout, pass_name, implementation]),
        )
        for shape in shapes
        for layout in LAYOUTS
        for pass_name in PASSES
        for implementation in (
            "derainops",
            "eager",
            *["compiled"] * (shape in compiled),
            *extra_implementations,
        )
    ]
    return pytest.mark.parametrize("case", parameters)


def benchmark_call(benchmark, name, case, function, shapes):
    """Time a function or layer on random tensors of `shapes`."""
    shape, layout, pass_name, implementation = case
    torch.manual_seed(0)
    tensors = [torch.rand(size, device=DEVICE) - 0.3 for size in shapes]
    tensors = [x.contiguous(memory_format=LAYOUTS[layout]) if x.dim() == 4 else x for x in tensors]
    sources = [x.requires_grad_() for x in tensors]
    if isinstance(function, torch.nn.Module):
        sources += function.to(DEVICE, memory_format=LAYOUTS[layout]).parameters()
    with torch.no_grad(), derainops.backend("reference"):
        expected = function(*tensors)
    grad = torch.randn_like(expected)
    with use_implementation(implementation), torch.set_grad_enabled(pass_name != "forward"):
        call = torch.compile(function) if implementation == "compiled" else function

        def run():
            result = call(*tensors)
            return result, pass_name != "forward" and torch.autograd.grad(result, sources, grad)

        assert_results_match(run()[0], expected)
        del expected
        record_benchmark(
            benchmark,
            f"{name} {'×'.join(map(str, shape))}, {pass_name}",
            implementation,
            run,
            layout,
        )
