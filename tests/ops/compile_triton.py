"""Compiles each kernel, as the ops would launch it, for a GPU that need not be present.

`python -m tests.ops.compile_triton sm_90 float32 contiguous` prints one JSON line for each.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import derainops
from derainops.backends import dispatch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def generate_calls(create):
    """Calls that reach the largest block sizes, with aligned and with unaligned image sides."""
    yield derainops.irnn, create(1, 32, 32, 48), create(4, 32), create(4, 32)
    attend = derainops.criss_cross_attention
    yield attend, create(1, 64, 17, 19), create(1, 64, 17, 19), create(1, 512, 17, 19)
    yield attend, *(create(1, channels, 32, 48) for channels in (16, 16, 128, 1))
    yield derainops.channel_fusion, create(1, 128, 32, 48), create(1, 128, 32, 48), create(1)

    def convolve(x, weight, bias):
        return derainops.conv2d(x, weight, bias, padding=1, residual=x, relu=True)

    yield convolve, create(1, 64, 17, 19), create(64, 64, 3, 3), create(64)


def get_resource_usage(compiled):
    if "amdgcn" in compiled.asm:
        assembly = report = compiled.asm["amdgcn"]
        spill_label, wide_load, tensor_core = r"\.vgpr_spill_count:\s+", "dwordx4", "v_mfma"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.check_output(command, text=True)
        assembly, spill_label = compiled.asm["ptx"], "STACK:"
        wide_load, tensor_core = r"cp\.async\.cg|ld\.global\S*\.v4\.b32", r"mma\.sync|wgmma\.mma"
    return {
        "kernel": compiled.name,
        "shared_bytes": compiled.metadata.shared,
        "spills": int(re.search(rf"{spill_label}(\d+)", report)[1]),
        "has_16_byte_loads": bool(re.search(wide_load, assembly)),
        "has_dot": "tt.dot" in compiled.asm["ttir"],
        "uses_tensor_cores": bool(re.search(tensor_core, assembly)),
    }


def compile_kernel(kernel, grid, arguments):
    if isinstance(kernel, triton.runtime.Autotuner):
        # The autotuner skips a later configuration that does not fit the GPU.
        kernel, arguments = kernel.fn, arguments | kernel.configs[0].all_kwargs()
    print(json.dumps(get_resource_usage(kernel.warmup(grid=(1,), **arguments))), flush=True)


def main(target, precision, layout):
    dtype = getattr(torch, precision.replace("tf32", "float32"))
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target],
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def create(*shape):
        memory_format = getattr(torch, layout) if len(shape) == 4 else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, memory_format=memory_format).requires_grad_()

    with (
        mock.patch.object(torch.version, "hip", "7" if target == "gfx942" else None),
        mock.patch("derainops.ops.triton_utils.run_kernel", compile_kernel),
        mock.patch.object(dispatch, "check_backend"),
        derainops.backend("triton"),
    ):
        for function, *tensors in generate_calls(create):
            result = function(*tensors)
            result.backward(torch.empty_like(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
