"""What can be done with a run: sample, evaluate, plot and export."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import relfast
from relfast import evaluate, export, plot, sample
from relfast.recipes.config import Config
from relfast.runs.advice import Adviser
from relfast.runs.log import Summary
from relfast.scores import nearest
from tests.helpers import RUN, error_of, losses, start

pytestmark = pytest.mark.usefixtures("data")


def drawn(*flags):
    sample.main(["run", "--device=cpu", *flags])


def pixels(path):
    return torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)


def test_sample_draws_what_load_generator_does():
    start("--steps=2", "--conditional")
    generator = relfast.load_generator(RUN)
    drawn("--count=5", "--seed=3", "--out=new/grid.png")
    assert torch.equal(pixels("new/grid.png")[:, 118:214:6, 100:196:6], generator.sample(5, seed=3)[4])
    drawn("--count=3", "--class=dog", "--truncation=0.5", "--out=files")
    assert torch.equal(pixels("files/seed0-000002.png"), generator.sample(3, label="dog", truncation=0.5)[2])
    drawn("--seeds=4,7-8", "--out=files")
    assert torch.equal(pixels("files/seed8.png"), generator.sample(1, seed=8)[0])
    assert generator.sample(4, label=0, truncation=0).float().std(0).max() < 1
    for _ in range(2):
        drawn()
    assert sorted(path.name for path in RUN.glob("grid*")) == ["grid-2.png", "grid.png"]


def test_an_animation_passes_through_the_chosen_seeds():
    start("--steps=2")
    drawn("--interpolate", "--seeds=1,2", "--out=loop.gif")
    with Image.open("loop.gif") as animation:
        assert animation.n_frames == 60
        animation.seek(30)
        frame = torch.from_numpy(np.array(animation.convert("RGB"))).permute(2, 0, 1)[:, ::4, ::4]
    assert (frame.float() - relfast.load_generator(RUN).sample(1, seed=2)[0]).abs().mean() < 4


def test_the_nearest_images_are_found_across_batches_and_mirrors(data):
    images = torch.from_numpy(data).permute(0, 3, 1, 2)
    copies = torch.stack([images[17], images[4].flip(2)])
    distances, positions = nearest.neighbours(copies, images.split(7), 3, mirrored=True)
    assert positions[:, 0].tolist() == [17, 4]
    assert distances[:, 0].max() < 0.01
    assert distances[0, 1] <= (images[17].double() - images[:17]).square().mean((1, 2, 3)).sqrt().min() + 1e-6

    start("--steps=2")
    drawn("--nearest", "--count=2", "--out=nearest.png")
    assert any(torch.equal(pixels("nearest.png")[:, 40:136:6, 100:196:6], image) for image in images)


def test_bad_input_gets_one_line(capsys):
    start("--steps=2")
    drawn("--count=1", "--out=files")
    for main, flags, message in [
        (sample.main, "nowhere", "does not exist"),
        (sample.main, "run/checkpoints/0000002.safetensors", "does not hold a generator"),
        (sample.main, "data.npz", "was not written by relfast"),
        (sample.main, "run --count 0", "--count must be"),
        (sample.main, "run --count 99999999", "--count must be"),
        (sample.main, "run --seed -1", "seed at least 0"),
        (sample.main, "run --seeds 1-99999999999", "invalid seeds"),
        (sample.main, "run --truncation nan", "truncation must be"),
        (sample.main, "run --class 1", "has no classes"),
        (sample.main, "run --out run/config.json", "must end in"),
        (sample.main, "run --out files", "exists"),
        (sample.main, "run --interpolate --out a.png", "must end in .gif"),
        (evaluate.main, "data.npz", "not a run's folder"),
        (evaluate.main, "run data.npz --metric swd", "real images come first"),
        (evaluate.main, "run --metric fdi", "unknown metric"),
        (evaluate.main, "run --metric kid", "RELFAST_OFFLINE"),
        (evaluate.main, "run --samples 1", "--samples must be"),
        (evaluate.main, "data.npz files --metric swd", "at least 2 images"),
        (evaluate.main, "data.npz data.npz --metric swd --samples 99", "has 30 images"),
        (plot.main, "files", "not a run's folder"),
        (plot.main, "run --out run/config.json", "must end in"),
        (export.main, "run --out run/config.json", "must end in"),
    ]:
        assert message in error_of(main, flags.split(), capsys), flags


def test_evaluate_agrees_with_the_run_and_with_its_files(capsys):
    def score(*flags):
        capsys.readouterr()
        evaluate.main([*flags, "--json", "--device=cpu"])
        return json.loads(capsys.readouterr().out)["score"]

    start("--steps=2")
    drawn("--count=16", "--seed=1", "--out=fakes")
    logged = losses(RUN)[-1]["score"]
    assert score("run", "--samples=16") == score("data.npz", "fakes", "--metric=swd") == pytest.approx(logged)
    assert score("data.npz", "run/generator.safetensors", "--samples=16") == pytest.approx(logged)
    evaluate.main(["run", "--samples=16", "--device=cpu"])
    assert capsys.readouterr().out.splitlines()[1].split() == [
        "swd",
        f"{logged:.5g}",
        "lower",
        "16",
        "16",
        "16x16",
    ]


def write_log(name, scores, metric="swd"):
    Path(name).mkdir()
    lines = (
        {
            "step": i,
            "train_seconds": 10 * i,
            "wall_seconds": 12 * i,
            "metric": metric,
            "score": x,
            "score_samples": 8,
        }
        for i, x in enumerate(scores, 1)
    )
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_plot_times_each_run_and_keeps_names_as_text(capsys):
    odd = r"_$\frac{$ <b>"
    write_log("slow", [90, 60, 40, 45])
    write_log(odd, [80, 30, 20])
    plot.main(["slow", odd])
    slow, quick = capsys.readouterr().out.splitlines()[1:3]
    assert "30.0 s of training, 36.0 s in all, step 3; best 40" in slow
    assert f"{odd}  20.0 s of training" in quick
    assert Image.open("comparison.png").size == (1500, 800)
    plot.main(["slow", odd, "--score=25"])
    assert capsys.readouterr().out.count("not reached") == 1
    write_log("other", [5], metric="fid")
    assert "do not compare" in error_of(plot.main, ["slow", "other"], capsys)


@pytest.mark.parametrize("flags", [[], ["--arch=resnet", "--conditional", "--size=24x16"]], ids=str)
def test_the_onnx_file_draws_the_same_images_at_any_batch_size(flags):
    start("--steps=5", *flags)
    export.main(["run"])
    generator, session = relfast.load_generator(RUN), onnxruntime.InferenceSession("run/generator.onnx")
    for count in (1, 7):
        ((noise, labels),) = generator.inputs(count, seed=count)
        (images,) = session.run(
            None, {"noise": noise.numpy()} | ({"labels": labels.numpy()} if flags else {})
        )
        np.testing.assert_allclose(images, generator(noise, labels), atol=1e-5)
    assert str(Path(relfast.__file__).parent).encode() not in (RUN / "generator.onnx").read_bytes()


@pytest.mark.parametrize(
    ("scores", "facts", "said"),
    [
        ([90, 50, 40, 30, 31, 29], {}, None),
        ([90, 50, 40, 30, 31, 29], {"variety": 0.05}, "has collapsed"),
        ([90, 90, 90, 90, 90, 90], {"tv_bound": 1.0}, "has won outright"),
        ([90, 80, 70, 60, 50, 40], {"tv_bound": 1.0}, None),
        ([90, 30, 20, 30, 40, 50], {}, "it was 20.0 at step 3,000"),
    ],
)
def test_a_run_says_once_what_has_gone_wrong(scores, facts, said):
    adviser, log, news = Adviser(Config()), Summary(), []
    for number, score in enumerate(scores, 1):
        log.add({"step": 1000 * number, "score": score, "tv_bound": 0.3, "variety": 0.9} | facts)
        news += adviser.news(log)
    assert [said in text and "In a new run" in text for text in news] == [True] * bool(said)


def test_a_generator_that_draws_one_image_is_noticed(capsys, monkeypatch):
    monkeypatch.setattr("relfast.runs.advice._FIRST_STEP", 0)
    start("--steps=1", "--lr-generator=0", "--generator-norm=none")
    assert "The generator has collapsed" in capsys.readouterr().out
