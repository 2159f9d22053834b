"""Whole runs: they learn, resume exactly, and lose nothing."""

import errno
import itertools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import derainmodels
from derainmodels import DerainError
from derainmodels.io.images import write_image
from derainmodels.models import serialization
from derainmodels.training import api, trainer, validation
from derainmodels.training.api import train_model
from derainmodels.training.optimizers import Optimizers
from derainmodels.training.run_directory import RunDirectory
from tests.samples import EvenSizeNetwork, load_photo
from tests.training.helpers import (
    create_objective,
    get_overrides,
    read_log,
    read_trainer_state,
    train_tiny,
)

CPU = {"accelerator": "cpu", "workers": 0}


def read_weights(path):
    return derainmodels.load(path).state_dict()


def build_command(data, output_directory, *arguments):
    overrides = get_overrides("dr-net-gen", "data.validation=0", "log_every=1")
    options = ["--data", data, "--out", output_directory, "--accelerator", "cpu"]
    return list(map(str, ["train", "dr-net-gen", *options, "--set", *overrides, *arguments]))


@pytest.fixture
def set_scores(monkeypatch):
    """Replaces validation with the given sequence of scores."""

    def install(*scores):
        results = (validation.ValidationResult({}, x, torch.zeros(3, 2, 2)) for x in scores)
        monkeypatch.setattr(validation.ValidationSet, "evaluate", lambda *_: next(results))

    return install


def test_run_learns_and_writes_its_records(paired_directory, tmp_path, caplog):
    caplog.set_level("INFO")
    overrides = "steps=40", "batch=8", "save_every=20", "optimizer.warmup=0", "optimizer.rate=3e-3"
    result = train_tiny(
        "semi-raingan-lite", tmp_path, *overrides, data=paired_directory, tensorboard=True
    )
    assert result.final_score > result.initial_score + 0.3
    assert f"{result.initial_score:.2f} dB before training, {result.final_score:.2f}" in caplog.text
    assert [row["step"] for row in read_log(tmp_path) if row["psnr_storm"]] == ["20", "40"]
    assert len(list((tmp_path / "samples").iterdir())) == 2
    assert any((tmp_path / "tensorboard").iterdir())
    assert_close(read_weights(result.weights_path), read_trainer_state(tmp_path)["average"])


@pytest.mark.parametrize("recipe_name", ["semi-raingan", "semi-raingan-lite", "dr-net"])
def test_resume_matches_uninterrupted_run(recipe_name, paired_directory, vgg_path, tmp_path):
    overrides = "steps=6", f"vgg={vgg_path}", f"loss.perceptual={int(recipe_name == 'dr-net')}"
    options = {"data": paired_directory, "unlabeled": paired_directory / "input"}
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    train_tiny(recipe_name, straight, *overrides, steps=4, **options)
    train_tiny(recipe_name, resumed, *overrides, steps=2, **options)
    train_model(output_directory=resumed, steps=4, resume=True, **options, **CPU)
    assert read_trainer_state(resumed)["step"] == 4
    assert_close(read_trainer_state(resumed), read_trainer_state(straight), rtol=0, atol=0)


def test_any_module_trains_and_resumes_exactly(paired_directory, tmp_path):
    network = nn.Sequential(nn.Dropout(0.1), EvenSizeNetwork())
    initial_weight = network[1].up.weight.detach().clone()

    def train(name, **options):
        overrides = {"batch": 2, "data.crop": 33, "optimizer.warmup": 0}
        options |= {"output_directory": tmp_path / name, "data": paired_directory} | CPU
        return train_model(model=network, overrides=overrides, **options)

    straight = train("straight", steps=12)
    train("resumed", steps=5)
    resumed = train("resumed", steps=12, resume=True)
    assert straight.final_score > straight.initial_score
    assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(network[1].up.weight, initial_weight)
    with pytest.raises(DerainError, match="give its `model` again"):
        train_model(output_directory=tmp_path / "resumed", resume=True, **CPU)


def test_class_trains_from_the_command_line_with_no_recipe(run_derain, paired_directory, tmp_path):
    model = "tests.samples:EvenSizeNetwork"
    options = "--backgrounds", paired_directory / "target", "--workers", 0, "--steps", 3
    run_derain("train", "--model", model, *options, "--out", tmp_path, "--set", "data.crop=32")
    assert {"charbonnier", "psnr_dry"} <= read_log(tmp_path)[0].keys()
    derainer = derainmodels.Derainer(model, weights=tmp_path / "model.safetensors")
    assert derainer.process_pixels(load_photo(31, 33)).pixels.shape == (3, 31, 33)


def test_time_budget_drives_the_schedule_across_a_resume(paired_directory, tmp_path, monkeypatch):
    factors, clock = [], SimpleNamespace(perf_counter=time.perf_counter)
    clock.monotonic = lambda: 10.0 * len(factors)
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(api, "time", clock)
    monkeypatch.setattr(Optimizers, "set_learning_rates", lambda _, x: factors.append(x))
    overrides = "max_seconds=50", "optimizer.decay_power=1.0", "data.buffer=8"
    train_tiny("dr-net-gen", tmp_path, *overrides, data=paired_directory, steps=2)
    train_tiny("dr-net-gen", tmp_path, data=paired_directory, resume=True)
    assert factors == pytest.approx([1, 0.8, 0.6, 0.4, 0.2])
    assert read_trainer_state(tmp_path)["step"] == 5


def test_time_budget_too_short_for_one_step_is_an_error(paired_directory, tmp_path):
    with pytest.raises(DerainError, match="start-up used all of max_seconds"):
        train_tiny("dr-net-gen", tmp_path, "max_seconds=1e-6", data=paired_directory)


@pytest.mark.parametrize(("name", "count"), [("steps", 0), ("workers", -1)])
def test_invalid_count_is_named(name, count, tmp_path):
    with pytest.raises(DerainError, match=f"{name} is {count}, expected at least"):
        train_model(output_directory=tmp_path, **{name: count})


def test_step_count_drives_the_schedule(paired_directory, tmp_path, monkeypatch):
    factors = []
    monkeypatch.setattr(Optimizers, "set_learning_rates", lambda _, x: factors.append(x))
    train_tiny("dr-net-gen", tmp_path, "steps=4", "optimizer.decay_power=1", data=paired_directory)
    assert factors == [1, 0.75, 0.5, 0.25]


def test_weights_never_validate_worse_than_at_the_start(paired_directory, tmp_path, set_scores):
    set_scores(30, 29.9, 31, 29)
    exported = []
    for step in (1, 2, 3):
        result = train_tiny(
            "dr-net-gen", tmp_path, data=paired_directory, steps=step, resume=step > 1
        )
        exported.append(read_weights(result.weights_path))
        assert (tmp_path / "last.safetensors").exists() == (step != 2)
    assert_close(exported[0], create_objective("dr-net-gen")[1].generator.state_dict())
    assert not torch.equal(exported[1]["head.weight"], exported[0]["head.weight"])
    assert_close(exported[2], exported[1], rtol=0, atol=0)
    assert_close(result.model.state_dict(), exported[1], rtol=0, atol=0)
    assert result.final_score == 31


def test_collapsed_run_keeps_its_last_good_checkpoint(paired_directory, tmp_path, set_scores):
    set_scores(10, 30, 15, 14)
    result = train_tiny("dr-net-gen", tmp_path, "save_every=1", data=paired_directory, steps=3)
    assert result.final_score == 30
    assert torch.load(tmp_path / "checkpoint-last-good.pt")["trainer"]["step"] == 1


@pytest.mark.parametrize(
    ("recipe_name", "rate"), [("dr-net-gen", 1e30), ("semi-raingan-lite", 1e4)]
)
def test_diverged_run_resumes_at_a_lower_rate(recipe_name, rate, paired_directory, tmp_path):
    overrides = "save_every=1", "optimizer.warmup=0", "data.validation=0"
    options = {"data": paired_directory, "steps": 6}
    with pytest.raises(DerainError, match="the last checkpoint is untouched"):
        train_tiny(recipe_name, tmp_path, *overrides, f"optimizer.rate={rate}", **options)
    assert derainmodels.load(tmp_path / "model.safetensors")(load_photo()[None]).isfinite().all()
    train_tiny(recipe_name, tmp_path, *overrides, "optimizer.rate=1e-4", resume=True, **options)
    assert read_trainer_state(tmp_path)["step"] == 6


def test_resume_rewrites_weights_after_a_kill_during_the_last_save(paired_directory, tmp_path):
    options = {"data": paired_directory, "steps": 2}
    train_tiny("dr-net-gen", tmp_path, "data.validation=0", **options)
    serialization.save(create_objective("dr-net-gen")[1].generator, tmp_path / "model.safetensors")
    train_tiny("dr-net-gen", tmp_path, "data.validation=0", resume=True, **options)
    expected = read_trainer_state(tmp_path)["average"]
    assert_close(read_weights(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)


def test_resume_needs_neither_init_nor_teacher(paired_directory, tmp_path):
    init_path = tmp_path / "init.safetensors"
    derainmodels.save(create_objective("dr-net-gen")[1].generator, init_path)
    overrides = f"init={init_path}", f"teacher={init_path}", "data.taught=0.5"
    options = {"data": paired_directory, "unlabeled": paired_directory / "input"}
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    train_tiny("dr-net-gen", straight, *overrides, steps=3, **options)
    train_tiny("dr-net-gen", resumed, *overrides, steps=1, **options)
    init_path.unlink()
    train_tiny("dr-net-gen", resumed, *overrides, steps=3, resume=True, **options)
    assert_close(read_trainer_state(resumed), read_trainer_state(straight), rtol=0, atol=0)


def test_resume_compares_image_contents_and_not_paths(paired_directory, tmp_path):
    moved = shutil.copytree(paired_directory, tmp_path / "moved")
    train_tiny("dr-net-gen", tmp_path / "run", data=paired_directory, steps=1)
    train_tiny("dr-net-gen", tmp_path / "run", data=moved, steps=2, resume=True)
    write_image(moved / "input" / "3.png", load_photo(index=9))
    with pytest.raises(DerainError, match="was trained on different pairs"):
        train_tiny("dr-net-gen", tmp_path / "run", data=moved, steps=3, resume=True)


@pytest.mark.parametrize("position", [0, 0.3, 0.7, 0.999])
def test_damaged_checkpoint_is_refused(position, paired_directory, tmp_path):
    train_tiny("dr-net-gen", tmp_path, data=paired_directory, steps=1)
    with (tmp_path / "checkpoint.pt").open("r+b") as file:
        file.seek(int(position * (tmp_path / "checkpoint.pt").stat().st_size))
        file.write(b"\1" * 4096)
    with pytest.raises(DerainError, match=r"checkpoint\.pt: is damaged"):
        train_tiny("dr-net-gen", tmp_path, data=paired_directory, steps=2, resume=True)


def test_run_leaves_another_run_untouched(paired_directory, tmp_path):
    options = {"data": paired_directory, "steps": 1}
    train_tiny("dr-net-gen", tmp_path, **options)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    for recipe_name, override, resume, message in (
        ("dr-net-gen", "seed=0", False, "is not empty"),
        ("dr-net-3x3", "seed=0", True, "the run was trained with dr-net-gen"),
        ("dr-net-gen", "model.width=10", True, "model.width = 10: the run was trained with 8"),
    ):
        with pytest.raises(DerainError, match=message):
            train_tiny(recipe_name, tmp_path, override, resume=resume, **options)
    with RunDirectory(tmp_path).acquire_lock(), pytest.raises(DerainError, match="another run"):
        train_tiny("dr-net-gen", tmp_path, resume=True, **options)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


def test_bad_data_is_refused_before_anything_is_written(run_derain, paired_directory, tmp_path):
    damaged = shutil.copytree(paired_directory, tmp_path / "pairs") / "input" / "4.png"
    damaged.write_bytes(damaged.read_bytes()[:-2000])
    for data, name in ((tmp_path / "missing", "missing"), (tmp_path / "pairs", str(damaged))):
        assert name in run_derain(*build_command(data, tmp_path / "run", "--steps", 1), status=1)
    assert not (tmp_path / "run").exists()


def test_full_disk_keeps_the_previous_checkpoint(paired_directory, tmp_path, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_tiny("dr-net-gen", tmp_path, data=paired_directory, steps=1)
    monkeypatch.setattr(serialization, "save", lambda *_: None)
    monkeypatch.setattr(Path, "write_bytes", fail_write)
    with pytest.raises((DerainError, OSError), match="No space left"):
        train_tiny("dr-net-gen", tmp_path, data=paired_directory, steps=2, resume=True)
    assert read_trainer_state(tmp_path)["step"] == 1


@pytest.mark.parametrize(
    ("number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_saves_the_current_step(number, exception, paired_directory, tmp_path, monkeypatch):
    steps = itertools.count(1)
    monkeypatch.setattr(
        Optimizers, "step", lambda *_: next(steps) == 3 and signal.raise_signal(number)
    )
    with pytest.raises(exception):
        train_tiny("dr-net-gen", tmp_path, data=paired_directory, steps=9)
    assert read_trainer_state(tmp_path)["step"] == 3


def test_killed_run_resumes_with_a_consistent_log(run_derain, paired_directory, tmp_path):
    command = build_command(paired_directory, tmp_path, "save_every=3", "--workers", 0)
    with subprocess.Popen([sys.executable, "-m", "derainmodels", *command]) as process:
        while not (tmp_path / "log.csv").exists() or len(read_log(tmp_path)) < 5:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    stop_step = read_trainer_state(tmp_path)["step"] + 2
    run_derain(*command, "--resume", "--steps", stop_step)
    assert [int(row["step"]) for row in read_log(tmp_path)] == list(range(1, stop_step + 1))


def test_two_processes_in_one_slurm_task_match_one_process(
    run_derain, paired_directory, tmp_path, monkeypatch
):
    arguments = "batch=3", "--workers", 0, "--steps", 3
    run_derain(*build_command(paired_directory, tmp_path / "one", *arguments))
    for name, value in {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_ID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    command = build_command(paired_directory, tmp_path / "two", *arguments, "--devices", 2)
    output = subprocess.check_output(
        [sys.executable, "-m", "derainmodels", *command], stderr=subprocess.STDOUT, text=True
    )
    assert "in 2 processes" in output
    actual, expected = (read_trainer_state(tmp_path / name) for name in ("two", "one"))
    assert_close(actual, expected, rtol=1e-3, atol=1e-6)
