"""Times the `derain` command end to end: `python -m benchmarks.commands`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import derainmodels
from derainmodels.data.transforms import resize_image
from derainmodels.io.images import write_image
from tests.samples import add_test_rain, load_photo

PHOTO_COUNT = 200
# An intermediate process, since a direct child would inherit this process's peak memory as its own.
PRINT_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_derain(*arguments):
    """Seconds, and peak gigabytes."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "derainmodels", *arguments]
    kilobytes = subprocess.check_output([sys.executable, "-c", PRINT_PEAK_MEMORY, *command])
    return time.perf_counter() - start_time, int(kilobytes) * 1024 / 1e9


def measure_throughput(directory, image):
    for index in range(PHOTO_COUNT + 1):
        write_image(directory / "many" / f"{index}.jpg", image)
    start_up, _ = run_derain("run", directory / "many" / "0.jpg", "-o", directory / "one.jpg")
    total_seconds, _ = run_derain("run", directory / "many", "-o", directory / "all")
    photo_seconds = (total_seconds - start_up) / PHOTO_COUNT
    model, start_time = derainmodels.load(), time.perf_counter()
    with torch.no_grad():
        for _ in range(PHOTO_COUNT):
            model(image[None])
    relative_rate = (time.perf_counter() - start_time) / PHOTO_COUNT / photo_seconds
    yield "One 480×320 photo, start-up included", f"{start_up:.1f} s"
    yield (
        "Each further photo of a directory",
        f"{1e3 * photo_seconds:.0f} ms, {relative_rate:.0%} of the bare model's rate",
    )


def measure_large_photos(directory, image):
    for height, width in ((1500, 2000), (3000, 4000), (8660, 11550)):
        write_image(source := directory / f"{height}.jpg", resize_image(image, (height, width)))
        seconds, gigabytes = run_derain("run", source, "-o", directory / "large", "--scale", "1")
        yield (
            f"{height * width / 1e6:.0f} megapixels, `--scale 1`",
            f"{seconds:.1f} s, {gigabytes:.1f} GB",
        )


def main():
    image = add_test_rain(load_photo(320, 480))
    print("| Command | Measured |\n|---|---|")
    print(f"| `derain --help` | {run_derain('--help')[0]:.2f} s |")
    with tempfile.TemporaryDirectory() as directory:
        for measure in (measure_throughput, measure_large_photos):
            for workload, figure in measure(Path(directory), image):
                print(f"| {workload} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
