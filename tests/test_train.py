"""The commands, as a user meets them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import relfast
from relfast import info, train
from relfast.cli import command
from relfast.runs import log, tensor_file
from tests.helpers import (
    RUN,
    contents,
    error_of,
    losses,
    start,
    train_tiny,
    weights,
)

pytestmark = pytest.mark.usefixtures("data")


@pytest.mark.curves
def test_a_run_writes_its_folder_and_says_where_the_pictures_are(capsys):
    assert (
        train_tiny(
            "--steps=6", "--log-every=2", "--eval-every=4", "--loss=RaSGAN-GP", "--updates=alternating"
        )
        == 0
    )
    run = Path("runs/demo-rasgan-gp-1")
    names = {str(path.relative_to(run)) for path in contents(run)}
    assert names == {"config.json", "metrics.jsonl", "reals.png", "curves.png", "latest.png"} | {
        *(f"{name}.safetensors" for name in ("generator", "best", "checkpoints/0000006")),
        *(f"samples/000000{step}.png" for step in (1, 4, 6)),
    }
    lines = list(log.read(run / "metrics.jsonl"))
    assert [(x["step"], x["images"], x.get("metric")) for x in lines] == [
        (1, 8, "swd"),
        (2, 16, None),
        (4, 32, "swd"),
        (6, 48, "swd"),
    ]
    assert all(0 < x["train_seconds"] < x["wall_seconds"] and x["loss_d"] > 0 < x["loss_g"] for x in lines)
    assert tensor_file.load_tensors(run / "best.safetensors")[1]["score"] == min(
        x.get("score", np.inf) for x in lines
    )
    config = json.loads((run / "config.json").read_text())
    assert (config["loss"], config["format_version"]) == ("rasgan-gp", 2)
    assert "auto" not in config.values()
    assert (run / "latest.png").read_bytes() == (run / "samples/0000006.png").read_bytes()
    assert f"Pictures: {run}/latest.png" in capsys.readouterr().out


def test_the_default_recipe_learns_the_demo_set():
    assert train.main(["--steps=250", "--out=run", "--device=cpu"]) == 0
    scores = [line["score"] for line in losses(RUN) if "score" in line]
    assert scores[-1] < scores[0] / 2


def test_scoring_does_not_change_a_run():
    start("--steps=6", "--eval-every=1")
    start("--steps=6", "--metric=none", out=Path("unscored"))
    torch.testing.assert_close(weights(RUN), weights(Path("unscored")), rtol=0, atol=0)


def test_a_run_stops_at_the_first_limit_and_can_be_extended_past_it(capsys):
    start("--target-score=1e6")
    assert losses(RUN)[-1]["step"] == 1
    train.main(["--out=run"])
    assert "Already finished at step 1" in capsys.readouterr().out
    train.main(["--out=run", "--max-seconds=0.5"])
    last = list(log.read(RUN / "metrics.jsonl"))[-1]
    assert last["train_seconds"] >= 0.5
    assert "score" in last
    train.main(["--out=run", f"--steps={last['step'] + 2}"])
    assert losses(RUN)[-1]["step"] == last["step"] + 2


@pytest.mark.parametrize("loader", ["resident", "cache", "dali"])
def test_fewer_images_than_a_batch_train(data, loader):
    np.savez("data.npz", data[:1, :, :, 0])
    start("--steps=2", "--loader", loader)
    assert relfast.load_generator(RUN).sample(2).shape == (2, 1, 16, 16)


def test_custom_functions_train_from_python():
    start("--steps=2", "--loss=custom-r1", custom_loss=relfast.CustomLoss("plain", torch.sin, torch.cos))
    assert losses(RUN)[0]["loss_d"] == pytest.approx(1, abs=0.3)


def test_a_dry_run_prints_the_settings_and_writes_nothing(tmp_path, capsys):
    before = contents(tmp_path)
    train.main(
        [
            "--preset=paper-cat64",
            "--loss=ralsgan",
            "--batch-size=8",
            "--data=data.npz",
            "--dry-run",
            "--out=run",
        ]
    )
    settings = json.loads(capsys.readouterr().out)
    assert [settings[name] for name in ("size", "batch_size", "loss_weight", "images")] == [
        "64x64",
        8,
        0.5,
        30,
    ]
    assert contents(tmp_path) == before
    assert not RUN.exists()


@pytest.mark.parametrize(
    ("limit", "choice"), [("--steps=100", "off"), ("--steps=100000", "on"), ("--max-seconds=60", "off")]
)
def test_only_a_long_run_is_compiled(capsys, limit, choice):
    train.main(["--preset=paper-cifar10", "--data=data.npz", "--dry-run", limit])
    assert json.loads(capsys.readouterr().out)["compile"] == choice


@pytest.mark.parametrize(
    ("flags", "choice"),
    [("--precision=fp32", "on"), ("--precision=fp32 --max-seconds=600", "off"), ("--precision=bf16", "off")],
)
def test_a_cpu_compiles_photos_only_for_a_long_run_in_float32(capsys, flags, choice):
    train.main(
        ["--preset=photos", "--size=128", "--device=cpu", "--data=data.npz", "--dry-run", *flags.split()]
    )
    assert json.loads(capsys.readouterr().out)["compile"] == choice


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss rasgan_gpp", "unknown loss 'rasgan_gpp'. Did you mean 'rasgan-gp'?"),
        ("--loss custom", "custom_loss"),
        ("--preset paper", "unknown preset"),
        ("--data missing.npz", "'missing.npz': no such file"),
        ("--data other/notes.txt", "is not a folder, a zip or tar archive"),
        ("--data other/broken.npy", "other/broken.npy: it is"),
        ("--steps 0", "--steps must be at least 1"),
        ("--steps 1.5", "--steps: invalid int"),
        ("--batch-size -4", "--batch-size must be at least 2"),
        ("--lr-critic nan", "finite"),
        ("--beta2 1", "at most"),
        ("--size 100", "nearest is 96x96"),
        ("--size 0", "nearest is 16x16"),
        ("--size big", "--size must be like 128"),
        ("--channels 2", "1, 3 or 4"),
        ("--precision fp8", "unknown --precision"),
        ("--device cuda:99", "GPUs"),
        ("--device tpu", "--device must be"),
        ("--metric fd:", "unknown metric"),
        ("--metric fd:nothing", "unknown timm model"),
        ("--eval-samples 50000", "at most 16384"),
        ("--metric none --target-score 3", "needs a score"),
        ("--size 1024 --batch-size 60000", "lower --batch-size"),
        ("--augment color", "Did you mean 'colour'?"),
        ("--updates one-pass --critic-updates 2", "one update of each"),
        ("--metric fid", "RELFAST_OFFLINE is set"),
        ("--metric fid --metric-weights other/notes.txt", "not the standard Inception"),
        ("--full-score on", "is for fid"),
        ("--loader dali --channels 4", "alpha"),
        ("--init-from nowhere", "not a run's folder"),
        ("--classes 3", "unrecognized"),
        ("--stpes 3", "unrecognized"),
        ("--out other", "holds something other than a run"),
        ("--out other/notes.txt", "is a file"),
        ("--out other/notes.txt/run", "Not a directory"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_is_written(tmp_path, capsys, flags, message):
    Path("other").mkdir()
    for name, text in {"notes.txt": "mine", "broken.npy": "no array", "config.json": '{"lr": 1}'}.items():
        Path("other", name).write_text(text)
    before = set(tmp_path.rglob("*")), contents(tmp_path)
    assert message in error_of(train.main, flags.split(), capsys)
    assert (set(tmp_path.rglob("*")), contents(tmp_path)) == before


def test_info_reports_the_build(capsys):
    info.main([])
    facts = {
        key: value.strip()
        for key, value in (line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    }
    assert torch.__version__.startswith(facts["torch"])
    assert facts["fused ops on cpu"] == "working"


@pytest.mark.parametrize("metric", ["fid", "fd:resnet18.a1_in1k", "swd"])
def test_a_default_run_is_scored_several_times_on_the_way(capsys, metric):
    train.main(["--data=data.npz", "--size=64", "--device=cpu", "--dry-run", "--metric", metric])
    settings = json.loads(capsys.readouterr().out)
    assert 3 <= settings["steps"] / settings["eval_every"] <= 16
    assert (settings["eval_samples"], settings["full_score"]) == (256 if metric == "fid" else 1024, "off")


def test_without_the_weights_auto_says_that_it_is_not_fid(capsys):
    start("--steps=1", "--metric=auto")
    assert "Scoring with swd and not FID" in capsys.readouterr().err
    assert losses(RUN)[0]["metric"] == "swd"


@pytest.mark.parametrize(
    "flags",
    [
        "--arch=resnet --conditional",
        "--channels=4 --flip",
        "--precision=fp16 --micro-batch=3",
        "--size=48x24",
    ],
)
def test_each_kind_of_run_trains(flags):
    assert start("--steps=3", *flags.split()) == 0
    last = losses(RUN)[-1]
    assert last["step"] == 3
    assert last["loss_d"] > 0 < last["gradient_norm"]


def test_tensorboard_gets_the_log():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    start("--steps=4", "--log-every=2", "--tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    expected = [(line["step"], pytest.approx(line["loss_d"])) for line in losses(RUN)]
    assert [(event.step, event.value) for event in events.Scalars("loss_d")] == expected
    assert events.Images("samples")[-1].step == 4


def test_running_out_of_memory_names_the_setting_to_lower(capsys):
    with pytest.raises(SystemExit):
        command.run(lambda: torch.empty(2**50), train._TO_SAVE_MEMORY)
    assert capsys.readouterr().err.startswith("error: out of memory. Split the batch with --micro-batch")


@pytest.mark.parametrize(
    "flags", [["--conditional"], ["--generator-norm=spectral", "--critic-norm=spectral"]], ids=str
)
def test_a_run_can_start_from_anothers_weights_on_other_data(data, capsys, flags):
    start("--steps=20", *flags)
    np.savez("other.npz", images=255 - data[:12, :12, :12], labels=np.arange(12) % 3)
    frozen = [
        "--lr-critic=0",
        "--lr-generator=0",
        "--steps=1",
        "--metric=none",
        "--batch-size=4",
        "--device=cpu",
    ]
    again = ["--init-from=run", "--data=other.npz", "--out=tuned", *frozen, *set(flags) & {"--conditional"}]
    train.main(again)
    (old, old_generator), (new, new_generator) = weights(RUN), weights(Path("tuned"))
    assert torch.equal(new["critic.weights.0.weight"], old["critic.weights.0.weight"])
    stems = (generator["0.weight"][:128] for generator in (new_generator, old_generator))
    torch.testing.assert_close(*(stem / stem.norm() for stem in stems))  # Spectral norm may rescale it.
    assert losses(Path("tuned"))[-1]["step"] == new["critic.updates"] == 1
    assert "cannot change that" in error_of(train.main, ["--init-from=run", "--noise=32"], capsys)
    shutil.rmtree(RUN)
    assert train.main([*again, "--steps=2"]) == 0
