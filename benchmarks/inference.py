"""Times `Derainer` on uint8 pixels in host memory: `python -m benchmarks.inference [--profile]`."""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Callable

import torch

from derainmodels import Derainer

# (height, width, scale)
CPU_CASES = [(32, 32, 1), (320, 480, 1), (1080, 1920, 1), (3000, 4000, 4)]
GPU_CASES = [*CPU_CASES, (1080, 1920, 2), (2160, 3840, 1), (3000, 4000, 1)]


def measure_milliseconds(function: Callable[[], object], warm_up_count: int) -> float:
    """The median time of the calls that fit in one second, and of at least three."""
    for _ in range(warm_up_count):
        function()
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < 1:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def create_frame(height: int, width: int) -> torch.Tensor:
    return torch.randint(256, (height, width, 3), dtype=torch.uint8).permute(2, 0, 1)


def measure_case(derainer: Derainer, height: int, width: int, scale: float) -> list[float]:
    """Milliseconds per frame: for one call and, on a GPU, in a stream and without transfers."""
    frame, is_gpu = create_frame(height, width), derainer.device.type == "cuda"
    single = measure_milliseconds(
        lambda: derainer.process_pixels(frame, scales=[scale]), 4 if is_gpu else 1
    )
    if not is_gpu:
        return [single]

    def measure_stream(frames: list[torch.Tensor]) -> float:
        def process_stream() -> None:
            deque(derainer.process_frames(frames, scales=[scale]), maxlen=0)

        return measure_milliseconds(process_stream, 1) / len(frames)

    return [single, *(measure_stream([x] * 64) for x in (frame, frame.to(derainer.device)))]


def print_profile(derainer: Derainer) -> None:
    pixels = create_frame(1080, 1920)[None].to(derainer.device)
    derainer.derain_batch(pixels, False, (1.0,), 1.0)
    with torch.profiler.profile(record_shapes=True) as profile:
        derainer.derain_batch(pixels, False, (1.0,), 1.0)["checksum"].item()
    key = "self_device_time_total" if pixels.is_cuda else "self_cpu_time_total"
    averages = profile.key_averages(group_by_input_shape=True)
    print(averages.table(key, 60, max_name_column_width=70, max_shapes_column_width=50))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="semi-raingan-lite")
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a 1080p frame")
    options = parser.parse_args()
    derainer = Derainer(options.model, device=options.device, precision=options.precision)
    is_gpu = derainer.device.type == "cuda"
    print(f"{options.model}, {derainer.device}, {derainer.precision}; milliseconds per frame\n")
    columns = ["Size", "Scale", "One call", *["Stream", "Stream, on the device"] * is_gpu]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for height, width, scale in GPU_CASES if is_gpu else CPU_CASES:
        cells = " | ".join(f"{x:.2f}" for x in measure_case(derainer, height, width, scale))
        print(f"| {width}×{height} | {scale} | {cells} |", flush=True)
    if options.profile:
        print_profile(derainer)


if __name__ == "__main__":
    main()
