"""What `fine-tune` trains on, for each kind of unlabeled input."""

from pathlib import Path

import av
import numpy as np
import pytest
import torch

import derainmodels
from derainmodels.data.image_pairs import ImageSource
from derainmodels.data.video_frames import extract_frames
from derainmodels.io.images import read_rgb, write_image
from derainmodels.training.api import train_model
from derainmodels.training.pseudo_labels import plan_pseudo_labels
from tests.samples import load_photo
from tests.training.helpers import create_objective, read_log


def fine_tune(unlabeled, output_directory):
    """From initial weights that return their input, and so remove no rain from a single frame."""
    identity = create_objective("dr-net-gen")[1].generator
    for parameter in identity.head.parameters():
        parameter.data.zero_()
    derainmodels.save(identity, output_directory.with_suffix(".safetensors"))
    train_model(
        model=output_directory.with_suffix(".safetensors"),
        unlabeled=unlabeled,
        output_directory=output_directory,
        overrides=["batch=2", "data.crop=32", "steps=2"],
        accelerator="cpu",
        workers=0,
    )
    return sorted((output_directory / ".pseudo_labels").iterdir())


def test_consecutive_frames_become_pairs_with_temporal_labels(tmp_path):
    clean = load_photo(96, 128)
    for index in range(7, 13):
        streaks = (torch.rand(1, 12, 128) < 0.03).repeat_interleave(8, 1)
        write_image(tmp_path / "frames" / f"{index}.png", clean + 0.2 * streaks)
    labels = fine_tune(tmp_path / "frames", tmp_path / "run")
    rainy_error = (read_rgb(tmp_path / "frames" / "9.png") - clean).square().mean()
    assert (read_rgb(labels[2]) - clean).square().mean() < rainy_error / 2
    assert "psnr_pairs" in read_log(tmp_path / "run")[0]


def test_unrelated_photos_become_backgrounds(tmp_path):
    for index in range(6):
        write_image(tmp_path / "photos" / f"{index}.png", torch.full((3, 40, 40), index / 6))
    assert len(fine_tune(tmp_path / "photos", tmp_path / "run")) == 6
    columns = read_log(tmp_path / "run")[0]
    assert "psnr_dry" in columns and "psnr_pairs" not in columns


def test_long_frame_sequence_is_labeled_in_short_runs():
    frames = [ImageSource(Path(f"{index}.png")) for index in range(1000)]
    labels = plan_pseudo_labels(frames, [frames], Path("labels"))
    expected = [frames[start : start + 10] for start in range(0, 1000, 50)]
    assert [[pair.rainy for pair in clip] for clip in labels.clips] == expected


@pytest.mark.parametrize(
    ("clip_length", "expected"), [(1, [0, 3, 6, 9]), (2, [0, 1, 5, 6, 10, 11])]
)
def test_video_is_sampled_in_evenly_spaced_runs(clip_length, expected, tmp_path, monkeypatch):
    with av.open(tmp_path / "video.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=16, height=16)
        for index in range(12):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 20 * index, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    monkeypatch.setattr("derainmodels.data.video_frames.MAX_FRAME_COUNT", 5)
    frames = extract_frames(tmp_path / "video.mkv", tmp_path, clip_length)
    assert [round(frame.read().mean().item() * 255 / 20) for frame in frames] == expected
