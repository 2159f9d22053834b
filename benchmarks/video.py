"""Reproduces the figures and the image of docs/video.md.

python -m benchmarks.video speed CLIP --baseline CHECKOUT   frames a second, file to file
python -m benchmarks.video quality CLIP...                  PSNR under synthetic rain
python -m benchmarks.video dry CLIP...                      the lowest PSNR of any frame
python -m benchmarks.video flicker VIDEO_OR_PHOTO...        brightness steps; a photo is panned
python -m benchmarks.video memory                           peak memory at 300 and 3,000 frames
python -m benchmarks.video strip docs/images/video.jpg      the before-and-after strip

A CLIP is a rain-free video.
"""

import argparse
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np
import torch

from derainmodels import Derainer, derain_frames, metrics
from derainmodels.io.files import is_video
from derainmodels.io.video_reader import VideoReader

REPOSITORY = Path(__file__).parent.parent


def read_frames(path, start=0, count=None):
    stop = None if count is None else start + count
    for frame in itertools.islice(VideoReader(path), start, stop):
        yield frame.pixels.permute(1, 2, 0).contiguous().numpy()


def add_thin_rain(frames, seed=0):
    """Independent streaks on each frame: about 1 pixel wide, 20 to 50 long, at 28 to 29 dB."""
    rng = np.random.default_rng(seed)
    for frame in frames:
        layer = np.zeros(frame.shape[:2], np.uint8)
        for x, y in rng.integers(-40, frame.shape[1::-1], (layer.size // 800, 2)):
            length, level = int(rng.integers(20, 50)), int(rng.integers(30, 110))
            cv2.line(layer, (x, y), (x + length // 6, y + length), level, 1, cv2.LINE_AA)
        yield cv2.add(frame, cv2.merge([cv2.GaussianBlur(layer, (0, 0), 0.5)] * 3))


def create_pan(photo, frame_count, size, speed):
    height, width = size
    lefts = (speed * index % (photo.shape[1] - width) for index in range(frame_count))
    return (photo[:height, left : left + width].copy() for left in lefts)


def compute_psnrs(frames, references):
    def convert_to_luma(frame):
        return metrics.luma(torch.from_numpy(frame).permute(2, 0, 1)[None] / 255)

    pairs = zip(frames, references, strict=True)
    return np.array([metrics.psnr(*map(convert_to_luma, pair)).item() for pair in pairs])


def measure_speed(options):
    """Start-up is timed on a clip of one frame, and is subtracted in the second figure."""
    checkouts = {"this checkout": REPOSITORY}
    checkouts |= {"baseline": options.baseline} if options.baseline else {}
    frame_count = options.frames or 120
    with tempfile.TemporaryDirectory() as directory:
        for count in (1, frame_count):
            frames = (cv2.resize(x, (1280, 720)) for x in read_frames(options.paths[0], 0, count))
            with av.open(f"{directory}/{count}.mp4", "w") as container:
                stream = container.add_stream("libx264", 30, {"crf": "18", "preset": "veryfast"})
                stream.codec_context.width, stream.codec_context.height = 1280, 720
                for frame in add_thin_rain(frames):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                container.mux(stream.encode(None))

        def time_run(checkout, count):
            command = f"-m derainmodels run {count}.mp4 -o out.mp4 --overwrite".split()
            environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
            start, cpu_start = time.perf_counter(), sum(os.times()[2:4])
            subprocess.check_output([sys.executable, *command], cwd=directory, env=environment)
            return np.array([time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start])

        for name, checkout in checkouts.items():
            startup, total = time_run(checkout, 1), time_run(checkout, frame_count)
            seconds, cpu_seconds = (total - startup) / (frame_count - 1)
            print(
                f"{name}: {frame_count / total[0]:.2f} frames/s; without start-up "
                f"{1 / seconds:.2f} frames/s and {1e3 * cpu_seconds:.0f} ms of CPU time a frame"
            )


def measure_quality(options):
    derainer = Derainer()
    for path in options.paths:
        clean = list(read_frames(path, options.start, options.frames or 24))
        rainy = list(add_thin_rain(clean))
        results = {
            "input": rainy,
            "frame by frame": map(derainer, rainy),
            "look-ahead 0": derain_frames(rainy, derainer, lookahead=0),
            "default": derain_frames(rainy, derainer),
        }
        scores = (f"{name} {compute_psnrs(x, clean).mean():.2f}" for name, x in results.items())
        print(f"{path.name}: {', '.join(scores)} dB")


def measure_dry(options):
    def read_all():
        clips = (read_frames(path, options.start, options.frames) for path in options.paths)
        return (cv2.resize(frame, (1280, 720)) for frame in itertools.chain(*clips))

    pairs = zip(derain_frames(read_all()), read_all(), strict=True)
    psnrs = [100 if np.array_equal(x, y) else compute_psnrs([x], [y])[0] for x, y in pairs]
    print(f"{psnrs.count(100)} of {len(psnrs)} frames unchanged; lowest {min(psnrs):.1f} dB")


def measure_flicker(options):
    for path in options.paths:
        if is_video(path):
            frames = list(read_frames(path, options.start, options.frames))
        else:
            photo = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
            count = options.frames or 60
            frames = list(create_pan(photo, count, (len(photo), photo.shape[1] - count), speed=1))
        for name, results in {"input": frames, "output": derain_frames(frames)}.items():
            steps = np.abs(np.diff([frame.mean() for frame in results]))
            print(f"{path.name} {name}: mean step {steps.mean():.3f}, largest {steps.max():.3f}")


def measure_memory(options):
    from skimage import data

    frames = add_thin_rain(create_pan(data.coffee(), 3000, (96, 128), speed=1))
    for count, _ in enumerate(derain_frames(frames), 1):
        if count in (300, 3000):
            print(f"{count} frames: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def write_strip(options):
    from skimage import data

    rainy = list(add_thin_rain(add_thin_rain(create_pan(data.coffee(), 17, (360, 400), 8)), 1))
    rows = [np.hstack(frames[2::6]) for frames in (rainy, list(derain_frames(rainy)))]
    cv2.imwrite(str(options.paths[0]), np.vstack(rows)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 88])


COMMANDS = {
    "speed": measure_speed,
    "quality": measure_quality,
    "dry": measure_dry,
    "flicker": measure_flicker,
    "memory": measure_memory,
    "strip": write_strip,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("paths", type=Path, nargs="*")
    parser.add_argument("--baseline", type=Path, help="another checkout, with its kernels built")
    parser.add_argument("--start", type=int, default=0, help="the first frame of each clip")
    parser.add_argument("--frames", type=int, help="the number of frames of each clip")
    arguments = parser.parse_args()
    COMMANDS[arguments.command](arguments)
