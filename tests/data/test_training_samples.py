"""Training samples, their loader and the device buffer."""

import itertools
import multiprocessing
import os
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from derainmodels import DerainError
from derainmodels.data.dataloader import open_batch_loader
from derainmodels.data.layouts import find_pairs
from derainmodels.data.sample_buffer import SampleBuffer
from derainmodels.data.training_dataset import (
    DataSettings,
    TrainingDataset,
    decode_batch,
    encode_sample,
)

CPU = torch.device("cpu")


def test_encoding_keeps_8_bit_images_faint_streaks_and_unknown_depth():
    rainy, clean, unlabeled = torch.randint(256, (3, 3, 4, 5)) / 255
    streaks, depth = (
        torch.rand(1, 4, 5) / 100,
        torch.tensor([0, 0.5, 1, torch.nan, 1]).expand(1, 4, 5),
    )
    batch = decode_batch(encode_sample(rainy, clean, streaks, depth, unlabeled)[None])
    expected = [x[None] for x in (rainy, clean, streaks, depth, unlabeled)]
    assert_close(list(batch), expected, rtol=0, atol=4e-4, equal_nan=True)


@pytest.mark.parametrize("resize", [False, True])
def test_small_images_are_padded_or_resized_and_stay_aligned(resize, paired_directory):
    settings = DataSettings(crop=(60, 80), resize_pairs=resize, missing_depth=0.5)
    dataset = TrainingDataset(settings, 0, find_pairs(paired_directory, "train"))
    rainy, clean, _, depth, _ = decode_batch(dataset[3][None])
    assert rainy.shape == clean.shape == (1, 3, 60, 80)
    assert (rainy - clean).abs().median() < 0.03
    assert torch.equal(clean[:, :, -1], clean[:, :, -10]) != resize
    assert (depth == 0.5).all()


def test_workers_keep_the_order_survive_ctrl_c_and_report_their_death(paired_directory, capfd):
    dataset = TrainingDataset(DataSettings(crop=16), 0, find_pairs(paired_directory, "train"))
    batch_indices = ([index, index + 100] for index in itertools.count())
    other_children = set(multiprocessing.active_children())
    with open_batch_loader(dataset, batch_indices, worker_count=2) as loader:
        workers = set(multiprocessing.active_children()) - other_children
        for worker in workers:
            os.kill(worker.pid, signal.SIGINT)  # They are still importing torch.
        assert list(loader.get_ready_batches()) == []
        for index in range(15):
            expected = torch.stack([dataset[index], dataset[index + 100]])
            assert torch.equal(loader.get_batch(), expected)
        next(iter(workers)).kill()
        with pytest.raises(DerainError, match="worker died"):
            for _ in range(100_000):
                loader.get_batch()
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)
    assert capfd.readouterr().err == ""


def test_buffer_draws_flipped_recent_samples_without_waiting():
    def create_batch(first):
        return torch.tensor([[first, 0], [first + 1, 0]], dtype=torch.uint8).view(2, 1, 1, 2)

    def draw_samples():
        return {tuple(x.flatten().tolist()) for _ in range(40) for x in buffer.get_batch()}

    blocking, ready = [create_batch(1)], []
    loader = SimpleNamespace(
        get_batch=blocking.pop, get_ready_batches=lambda: [ready.pop(0) for _ in ready[:]]
    )
    buffer = SampleBuffer(loader, capacity=4, device=CPU, seed=0)
    assert draw_samples() == {(1, 0), (0, 1), (2, 0), (0, 2)}
    ready += [create_batch(3), create_batch(5)]
    assert {sum(sample) for sample in draw_samples()} == {3, 4, 5, 6}
