"""A run over many files loses nothing, and accounts for each of them."""

import os
import stat
import subprocess
import sys

import pytest
import torch
from PIL import Image

import derainmodels
from derainmodels import Derainer, DerainError
from derainmodels.inference import file_jobs
from derainmodels.inference.output_paths import MANIFEST_NAME
from derainmodels.io.files import find_files, sort_naturally, write_atomically
from derainmodels.io.images import read_photo, read_rgb, write_image
from tests.io.helpers import DARKEN, MEDIA, Darken, read_tree
from tests.samples import load_photo

NAMES = {"a.png", "a.jpg", "trip [1]/IMG 2.JPG", "trip [1]/雨[Q=1].png"}


@pytest.fixture
def album(tmp_path):
    for name in NAMES:
        write_image(tmp_path / "album" / name, load_photo())
    return tmp_path / "album"


def test_each_camera_file_is_processed_or_named(run, tmp_path):
    messages = run(MEDIA, "-o", tmp_path, *DARKEN, status=1)
    missing = {x.stem for x in MEDIA.iterdir()} - {x.stem for x in tmp_path.iterdir()}
    assert missing == {"animated", "cut-short"}
    assert "animated.png: is an animation" in messages
    assert "cut-short.mkv: is truncated" in messages
    assert messages.endswith("24 written, 0 unchanged, 0 skipped, 2 failed\n")


def test_tree_is_kept_and_other_files_are_named(run, album, tmp_path):
    silent = (".DS_Store", "._a.jpg", "a.xmp", "a.jpg.json", "a.AAE", "Thumbs.db")
    for name in (*silent, "notes.txt", "raw.CR3"):
        (album / name).write_text("text")
    (album / "dangling.png").symlink_to("nowhere")
    os.mkfifo(album / "pipe.png")
    lines = run(album, "-o", tmp_path / "out", *DARKEN).splitlines()
    assert set(read_tree(tmp_path / "out")) == NAMES
    assert lines.pop() == "4 written, 0 unchanged, 4 skipped, 0 failed"
    named = {line.removeprefix(f"derain: {album}/").partition(":")[0] for line in lines}
    assert named == {"notes.txt", "raw.CR3", "dangling.png", "pipe.png"}


def test_shell_glob_with_other_files_is_processed(run, album, tmp_path):
    (album / "notes.txt").write_text("text")
    messages = run(album / "a.png", album / "notes.txt", "-o", tmp_path / "out", *DARKEN)
    assert "1 written, 0 unchanged, 1 skipped" in messages


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_photo_does_not_end_the_run(suffix, run, album, tmp_path):
    data = (album / f"a{suffix}").read_bytes()
    (album / f"0 cut{suffix}").write_bytes(data[: len(data) * 3 // 4])
    assert f"0 cut{suffix}: " in run(album, "-o", tmp_path / "out", *DARKEN, status=1)
    assert set(read_tree(tmp_path / "out")) == NAMES


@pytest.mark.parametrize("options", [DARKEN, (*DARKEN[:2], "--clip")], ids=["photos", "clip"])
def test_running_out_of_memory_does_not_end_the_run(options, run, album, tmp_path, monkeypatch):
    write_image(album / "0/large.png", load_photo(200, 300))
    select_scales = Derainer.select_scales

    def allocate(derainer, pixels, *arguments):
        torch.empty(2**60 if pixels.shape[1] == 200 else 1, dtype=torch.uint8)
        return select_scales(derainer, pixels, *arguments)

    monkeypatch.setattr(Derainer, "select_scales", allocate)
    messages = run(album, "-o", tmp_path / "out", *options, status=1)
    assert "large.png: out of memory" in messages
    assert set(read_tree(tmp_path / "out")) == NAMES


def test_unreadable_directory_is_named(run, album, tmp_path, monkeypatch):
    scandir = os.scandir

    def refuse_trip(path):  # Permission bits do not stop root.
        if str(path).rstrip("/").endswith("trip [1]"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_trip)
    messages = run(album, "-o", tmp_path / "out", *DARKEN, status=1)
    assert "trip [1]: cannot list the directory: Permission denied" in messages
    assert "2 written" in messages


def test_symlinks_are_followed_once(run, album, tmp_path):
    write_image(tmp_path / "elsewhere/b.png", load_photo())
    links = {"self": ".", "up": "..", "trip [1]/back": "..", "alias": "trip [1]"}
    for name, target in (links | {"linked": "../elsewhere"}).items():
        (album / name).symlink_to(target)
    assert len(find_files(album)) == 4 + 2 + 1
    messages = run(album, "-o", tmp_path / "out", *DARKEN)
    assert set(read_tree(tmp_path / "out")) == NAMES | {"linked/b.png"}
    assert "5 written, 0 unchanged, 4 skipped" in messages


def test_nothing_is_overwritten_unless_asked(run, album, tmp_path):
    before = read_tree(album)
    (tmp_path / "link").symlink_to(album)
    write_image(tmp_path / "A.png", load_photo())
    for arguments, cause in (
        ((album, "-o", album, "--overwrite"), "is an input"),
        ((album, "-o", tmp_path / "link", "--overwrite"), "is an input"),
        ((album / "a.png", "-o", album / "a.jpg"), "exists; pass --overwrite"),
        ((album / "a.png", tmp_path / "A.png", "-o", tmp_path / "out"), "both write"),
        ((album / "a.png", "-o", tmp_path / "a.gif"), "must end in"),
        ((album / "a.png", "-o", tmp_path / "a.mp4"), "must end in"),
        ((album, "-o", tmp_path / "a.png"), "need a directory"),
    ):
        assert cause in run(*arguments, *DARKEN, status=1)
    assert read_tree(album) == before


def test_original_inside_the_output_directory_is_never_replaced(run, album):
    write_image(album / "best/a.png", load_photo(index=1))
    before = read_tree(album)
    for policy in ((), ("--overwrite",)):
        assert "never overwritten" in run(album, "-o", album / "best", *policy, *DARKEN, status=1)
    assert read_tree(album) == before
    run(album, "-o", album / "best", "--skip-existing", *DARKEN)
    assert "never overwritten" in run(album, "-o", album / "best", "--overwrite", status=1)
    assert before.items() <= read_tree(album).items()


def test_rerun_skips_or_replaces_earlier_results(run, album):
    output = album / "clean"
    run(album, "-o", output, *DARKEN)
    done = read_tree(output)
    assert set(done) == NAMES | {MANIFEST_NAME}
    (output / "a.jpg").unlink()
    (output / "a.png").write_text("edited")
    assert "1 written, 0 unchanged, 3 skipped" in run(
        album, "-o", output, "--skip-existing", *DARKEN
    )
    assert read_tree(output) == done | {"a.png": b"edited"}
    run(album, "-o", output, "--overwrite", *DARKEN)
    assert read_tree(output) == done


def test_substitute_format_does_not_collide(run, album, tmp_path):
    Image.open(album / "a.png").save(album / "a.bmp")
    run(album, "-o", tmp_path / "out", *DARKEN)
    assert set(read_tree(tmp_path / "out")) == NAMES | {"a.bmp.png"}


@pytest.mark.parametrize("name", ["turned.jpg", "phone.MOV"])
def test_output_that_appears_during_the_run_is_kept(name, convert, tmp_path, monkeypatch):
    def finish_other_run(directory):
        directory.mkdir()
        (directory / name).write_text("the other run's result")

    monkeypatch.setattr(file_jobs, "remove_stale_temporary_files", finish_other_run)
    target, messages = convert(name, status=1)
    assert f"{target}: another process created it" in messages
    assert read_tree(target.parent) == {name: b"the other run's result"}


def test_second_writer_of_one_output_is_refused(convert, tmp_path):
    with write_atomically(tmp_path / "output/turned.jpg") as temporary_path:
        temporary_path.write_text("first")
        target, messages = convert("turned.jpg", options=(*DARKEN, "--overwrite"), status=1)
    assert "another process is writing it" in messages
    assert target.read_text() == "first"


def test_temporary_file_of_a_killed_run_is_removed(convert, tmp_path):
    code = (
        "import os, pathlib, sys; from derainmodels.io.files import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])): os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "output/other.mp4"])
    assert len(read_tree(tmp_path / "output")) == 1
    assert list(read_tree(convert("turned.jpg")[0].parent)) == ["turned.jpg"]


@pytest.mark.parametrize("name", ["turned.jpg", "phone.MOV"])
def test_failed_write_names_the_output_and_keeps_the_old_file(name, convert, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    target, _ = convert(name)
    before = read_tree(target.parent)
    monkeypatch.setattr(os, "fsync", fail)
    _, messages = convert(name, options=(*DARKEN, "--overwrite"), status=1)
    assert messages.startswith(f"derain: {target}: cannot write: No space left on device\n")
    assert read_tree(target.parent) == before


@pytest.mark.parametrize("name", ["turned.jpg", "phone.MOV"])
def test_private_input_gives_private_outputs(name, convert, tmp_path):
    (source := tmp_path / name).write_bytes((MEDIA / name).read_bytes())
    source.chmod(0o600)
    target, _ = convert(source, options=(*DARKEN, "--compare"))
    assert [stat.S_IMODE(x.stat().st_mode) for x in target.parent.iterdir()] == [0o600] * 2


def test_compare_and_maps(run, album, tmp_path):
    run(album / "a.png", "-o", tmp_path / "b.png", "--compare", "--maps", "--scale", 2)
    halves = read_rgb(album / "a.png"), read_rgb(tmp_path / "b.png")
    assert not torch.equal(*halves)
    assert torch.equal(read_rgb(tmp_path / "b.compare.png"), torch.cat(halves, 2))
    for name in ("attention", "depth"):
        assert read_photo(tmp_path / f"b.{name}.png").pixels.shape == (1, 48, 64)


def test_strength_scales_the_change(convert, album):
    target, _ = convert(album / "a.png", options=(*DARKEN, "--strength", 0.5))
    assert (read_rgb(target) - 0.875 * read_rgb(album / "a.png")).abs().max() < 0.51 / 255


@pytest.mark.parametrize("name", ["motion.jpg", "ultra-hdr.jpg", "phone.HEIC", "cicp.png"])
def test_rain_free_photo_keeps_its_bytes(name, convert, rain_free):
    target, messages = convert(name, options=("--compare", "--maps"))
    assert target.read_bytes() == (MEDIA / name).read_bytes()
    assert len(list(target.parent.iterdir())) == 4
    assert "no rain detected; copied unchanged" in messages
    assert "pass --scale 1" in messages
    assert messages.endswith("0 written, 1 unchanged, 0 skipped, 0 failed\n")


def test_rain_free_photo_is_encoded_when_its_bytes_would_be_wrong(convert, rain_free):
    target, _ = convert("motion.jpg", ".png")
    assert torch.equal(read_photo(target).pixels, read_photo(MEDIA / "motion.jpg").pixels)
    assert read_photo(convert("turned.jpg")[0]).header.width == 96
    target, _ = convert("motion.jpg", options=("--strip-metadata",))
    assert b"xmpmeta" not in target.read_bytes()


def test_python_interface_returns_the_output_and_raises_failures(album, caplog):
    assert derainmodels.derain(album / "a.png", model=Darken()) == album / "a-derained.png"
    with pytest.raises(DerainError, match="exists; pass overwrite=True"):
        derainmodels.derain(album / "a.png", model=Darken())
    result = derainmodels.derain(MEDIA / "raw.h264", album / "b.h264", model=Darken())
    assert result == album / "b.mp4"
    assert "read but not written" in caplog.text
    (album / "empty.png").touch()
    with pytest.raises(DerainError, match=r"empty\.png"):
        derainmodels.derain(album, model=Darken())
    assert set(read_tree(album.with_name("album-derained"))) >= NAMES


def test_natural_order_compares_numbers(tmp_path):
    names = ["2.png", "10.png", "a1-2.png", "a1-10.png", "a2.png"]
    assert [x.name for x in sort_naturally(tmp_path / x for x in sorted(names))] == names
