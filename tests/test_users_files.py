"""Users' own files are kept, and their names and edits get a result or one line."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from relfast import evaluate, export, plot, project, sample, train
from relfast.runs.folder import RunFolder
from relfast.system import console
from tests.helpers import RUN, contents, error_of, losses, start

pytestmark = pytest.mark.usefixtures("data")
CONFIG = RUN / "config.json"


@pytest.mark.parametrize(
    ("main", "flags", "names"),
    [
        (sample.main, ["--count=1"], ["a.png", "a.JPG"]),
        (sample.main, ["--count=1", "--nearest"], ["a.png"]),
        (sample.main, ["--seeds=1", "--interpolate", "--frames=2"], ["a.gif", "a.webp", "a.mp4"]),
        (sample.main, ["--timelapse", "--frames=2"], ["a.mp4"]),
        (project.main, ["data.npz", "--steps=1"], ["a.npy"]),
        (plot.main, [], ["a.png", "a.svg", "a.pdf"]),
        (export.main, [], ["a.onnx"]),
    ],
)
def test_a_command_replaces_only_its_own_output_unless_it_is_asked(capsys, main, flags, names):
    start("--steps=1")
    for name in names:
        argv = ["run", *flags, f"--out={name}"]
        shutil.copy(RUN / "reals.png", name)
        assert "--overwrite" in error_of(main, argv, capsys)
        assert Path(name).read_bytes() == (RUN / "reals.png").read_bytes()
        main([*argv, "--overwrite"])
        os.utime(name, (0, 0))
        main(argv)
        assert Path(name).stat().st_mtime > 0


@pytest.mark.curves
def test_one_commands_output_is_not_anothers(capsys):
    start("--steps=1")
    sample.main(["run", "--count=1", "--out=a.png"])
    (RUN / "generator.onnx").write_text("mine")
    assert "did not write it" in error_of(plot.main, ["run", "--out=a.png"], capsys)
    assert "did not write it" in error_of(plot.main, ["run", "--out=run/curves.png"], capsys)
    assert "did not write it" in error_of(export.main, ["run"], capsys)


def test_a_folder_of_samples_may_have_a_dot_in_its_name(capsys):
    start("--steps=1")
    for name in ("fakes_0.7/", "fakes_0.8", "v1.2-final", "best.png/"):
        sample.main(["run", "--count=1", "--out", name])
        assert Image.open(Path(name, "seed0-000000.png")).size == (16, 16)
    assert "must end in" in error_of(sample.main, ["run", "--out=grid.bmp"], capsys)


@pytest.mark.parametrize(
    "flags", ["--nearest --count=600 --out=a.jpg", "--nearest --count=600 --out=a.JPEG"], ids=str
)
def test_a_sheet_too_tall_for_its_format_is_refused_with_a_count_that_fits(capsys, flags):
    start("--steps=1")
    message = error_of(sample.main, ["run", *flags.split()], capsys)
    most = int(message.split("from 1 to ")[1].split()[0])
    sample.main(["run", *flags.split(), f"--count={most}"])
    assert 65_000 < Image.open(flags.rpartition("=")[2]).height <= 65_500


def test_a_run_starts_beside_hidden_files_and_its_own_log_and_keeps_what_is_added():
    RUN.mkdir()
    for name in (".DS_Store", "Thumbs.db", "train.log", "slurm-7.out"):
        (RUN / name).write_text("mine")
    start("--steps=2")
    for name in ("notes.txt", "checkpoints/2024.safetensors", "checkpoints/._0000002.safetensors"):
        (RUN / name).write_text("mine")
    (RUN / "samples/download.partial").write_text("mine")
    shutil.copy(RUN / "checkpoints/0000002.safetensors", RUN / "checkpoints/2.safetensors")
    shutil.copy(RUN / "generator.safetensors", RUN / "best.safetensors")
    start("--steps=5", "--checkpoint-every=1")
    assert list(contents(RUN).values()).count(b"mine") == 8
    assert (RUN / "checkpoints/2.safetensors").exists()


def test_a_path_that_is_not_utf8_serves_every_command(capsys):
    name = os.fsdecode(b"f\xeate's")
    try:
        shutil.copy("data.npz", f"{name}.npz")
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    assert "UTF-8" in error_of(lambda _: start("--tensorboard", out=name), [], capsys)
    start("--steps=1", f"--data={name}.npz", out=name)
    train.main(["--out", name, "--steps=2"])
    sample.main([name, "--count=1", "--nearest"])
    sample.main([name, "--timelapse", "--frames=1", "--out", f"{name}.mp4"])
    shutil.copy(Path(name, "reals.png"), f"{name}.png")
    project.main([name, f"{name}.png", "--steps=1"])
    plot.main([name])
    evaluate.main([name, "--samples=16"])
    start("--steps=1", "--init-from", name)
    assert losses(Path(name))[-1]["step"] == 2
    assert r"f\udceate's" in capsys.readouterr().out
    assert subprocess.check_output(["bash", "-c", f"printf %s {console.quoted(name)}"]) == b"f\xeate's"


def edited(**changes):
    CONFIG.write_text(json.dumps(json.loads(CONFIG.read_text()) | changes, indent=2), "utf-8-sig")


def test_an_edited_config_is_followed_and_its_notes_are_kept():
    start("--steps=1")
    choices = dict.fromkeys(["device", "precision", "metric", "loader", "compile", "full_score"], "auto")
    edited(steps=2, size=16, note="the first try", **choices)
    assert train.main(["--out=run"]) == 0
    stored = json.loads(CONFIG.read_text())
    assert (losses(RUN)[-1]["step"], stored["note"]) == (2, "the first try")
    assert "auto" not in stored.values()
    edited(steps=3, device="gpu")
    assert train.main(["--out=run"]) == 0


def test_a_mistake_in_the_config_is_named(capsys):
    start("--steps=1")
    clean = CONFIG.read_text()
    for mistake, message in [
        (lambda: edited(steps="5000"), "--steps must be a whole number, not '5000'"),
        (lambda: edited(steps=True), "--steps must be a whole number"),
        (lambda: edited(steps=None), "cannot both be null"),
        (lambda: edited(flip=True), "--flip must be off or on"),
        (lambda: edited(size=[16, 16]), "--size must be like"),
        (lambda: edited(lr_critic=10**400), "finite"),
        (lambda: edited(data=None), "--data must be text"),
        (lambda: edited(data_nearby=3), "data_nearby"),
        (lambda: edited(format_version="1"), "format_version"),
        (lambda: edited(optimiser="adam"), "does not fit"),
        (lambda: CONFIG.write_text(clean.replace('"seed"', '"sead"')), '"seed" is missing'),
        (lambda: CONFIG.write_text(clean.replace('"arch"', '// mine\n"arch"')), "not valid JSON at line 3"),
        (lambda: CONFIG.write_text(f"[{clean}]"), "one JSON object"),
        (lambda: CONFIG.write_text(""), "not valid JSON"),
        (lambda: CONFIG.unlink(), "is missing"),
    ]:
        CONFIG.write_text(clean)
        mistake()
        line = error_of(train.main, ["--out=run"], capsys)
        assert message in line
        assert "config.json" in line
    assert RunFolder(RUN).checkpoints.load().progress.step == 1
