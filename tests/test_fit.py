"""`relfast.fit` and `relfast.score`, as callers meet them."""

import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import relfast
from relfast.runs import log
from relfast.runs.folder import RunFolder
from relfast.system.errors import UserError
from tests.helpers import RUN, TINY, assert_same_run, start, weights
from tests.own_networks import IMAGES, Generator, fit, pair


def test_keywords_give_the_run_that_flags_do(data):
    start("--steps=3", "--flip", "--conditional", out=Path("flags"))
    settings = {"size": (16, 16), "flip": True, "conditional": True, "metric": "swd", "eval_samples": 16}
    run = relfast.fit(
        Path("data.npz"), out=RUN, steps=np.int64(3), device=torch.device("cpu"), **TINY, **settings
    )
    assert_same_run(RUN, "flags")
    assert (run.folder, run.step, run.log) == (RUN, 3, list(log.read(RUN / "metrics.jsonl")))
    assert torch.equal(
        run.generator.sample(2, label="dog"), relfast.load_generator(RUN).sample(2, label="dog")
    )
    assert torch.equal(run.critic[0].weight, weights(RUN)[0]["critic.weights.0.weight"])
    assert run.critic(torch.zeros(2, 3, 16, 16), torch.tensor([0, 1])).shape == (2,)
    assert relfast.fit(out=RUN, steps=4).step == 4


@pytest.mark.parametrize(
    "form",
    [
        lambda: IMAGES / 255,
        lambda: (IMAGES / 127.5 - 1).permute(0, 2, 3, 1).numpy(),
        lambda: TensorDataset(IMAGES / 127.5 - 1, torch.zeros(24)),
        lambda: [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in IMAGES],
    ],
    ids=["tensor", "array", "tuples", "pictures"],
)
def test_each_form_of_the_same_images_gives_the_same_run(form):
    fit(IMAGES, **pair(), out="plain")
    fit(form(), **pair())
    assert_same_run(RUN, "plain")


class Counted:
    def __init__(self, length, noise=lambda: 0):
        self.length, self.noise, self.asked = length, noise, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.asked.append((index, noise := self.noise()))
        return IMAGES[index % 24] / 510 + noise / 2, index % 3


def test_a_large_dataset_is_streamed():
    dataset = Counted(3_000_000)
    fit(dataset, **pair())
    assert len(dataset.asked) < 300
    assert not Path("cache/relfast/images").exists()


@pytest.mark.parametrize("noise", [lambda: torch.rand(()).item(), random.random, np.random.random])
def test_random_transforms_are_drawn_again_each_epoch_and_continue_exactly(noise):
    dataset, settings = Counted(8, noise), {"metric": "none", "eval_every": 2}
    fit(dataset, **pair(), **settings, out="whole", steps=4)
    assert len({noise for index, noise in dataset.asked[-24:] if index == 5}) == 3
    for steps in (2, 4):
        fit(Counted(8, noise), **pair(), **settings, steps=steps)
    assert_same_run(RUN, "whole")


def test_a_datasets_labels_are_its_classes():
    run = fit(Counted(25), **pair(classes=3), conditional=True)
    assert run.generator.classes == {"0": 9, "1": 8, "2": 8}
    assert not torch.equal(*(run.generator.sample(1, label=label) for label in (0, 2)))
    with pytest.raises(UserError, match="labels up to 2"):
        fit(Counted(25), **pair(classes=2), conditional=True, out="other")


def test_a_callback_gets_each_line_and_can_stop_the_run_with_a_save():
    seen = []

    def callback(line, run):
        seen.append((line, run.step, run.generator.sample(1).shape, torch.rand(())))
        return line["step"] < 4

    run = fit(**pair(), steps=6, log_every=2, callback=callback)
    assert [(line, step) for line, step, *_ in seen] == list(zip(run.log, [1, 2, 4], strict=True))
    assert RunFolder(RUN).checkpoints.load().progress.step == 4
    fit(**pair(), steps=6)
    fit(**pair(), steps=6, log_every=2, out="whole")
    assert_same_run(RUN, "whole")


@pytest.mark.parametrize(
    ("action", "error"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt)],
)
def test_an_error_or_ctrl_c_is_raised_after_a_save(action, error):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            fit(**pair(), steps=50, log_every=2, callback=lambda line, _: line["step"] != 2 or action())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert RunFolder(RUN).checkpoints.load().progress.step in (2, 3)


def test_the_callers_state_is_left_as_it_was():
    def state():
        return [
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
            (
                torch.get_default_dtype(),
                torch.is_grad_enabled(),
                torch.is_autocast_enabled("cpu"),
                sys.stdout,
            ),
        ]

    fit(**pair(), out="plain")
    networks = pair()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            before = state()
            fit(**networks)
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_run(RUN, "plain")


def test_a_notebook_gets_progress_and_pictures_that_change_in_place(monkeypatch):
    slots = []

    def display(content, **_):
        slots.append(shown := [content])
        return SimpleNamespace(update=lambda content, **_: shown.append(content))

    shell = SimpleNamespace(kernel=True)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: False)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    fit(**pair(), eval_every=2)
    pictures, progress = slots
    assert progress[-1]["text/plain"].startswith("step 3/3")
    assert len(pictures) == 3
    assert np.array_equal(pictures[-1], Image.open(RUN / "samples/0000003.png"))


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (IMAGES, {"bach_size": 4}, "unknown keyword 'bach_size'. Did you mean 'batch_size'"),
        (IMAGES, {"batch_size": 1}, "^batch_size must be at least 2"),
        (IMAGES, {"size": "big"}, "size must be like"),
        (IMAGES, {"conditional": True}, "TensorDataset"),
        (IMAGES, {"callback": 3}, "callback must be"),
        (IMAGES[0, 0], {}, r"has shape \[8, 8\]"),
        (DataLoader(IMAGES), {}, "Give its dataset"),
        ([], {}, "is empty"),
        (["a.png"], {}, "item 0 of <list> is a str"),
        (list(IMAGES / 50 - 2), {}, "black and white are unclear"),
    ],
)
def test_bad_input_raises_an_error_that_names_it(data, keywords, message):
    with pytest.raises(ValueError, match=message):
        fit(data, **pair(classes=2) | keywords)
    assert not RUN.exists()


def test_a_run_on_images_in_memory_asks_for_them_again():
    fit(**pair())
    with pytest.raises(UserError, match="was trained on a Tensor"):
        fit(None, **pair())
    with pytest.raises(UserError, match="other images"):
        fit(255 - IMAGES, **pair())


def test_each_kind_of_side_gives_the_same_score(data):
    start("--steps=1")
    generator, reals = relfast.load_generator(RUN), torch.from_numpy(data).permute(0, 3, 1, 2)
    expected = RunFolder(RUN).metrics.read_text()
    drawn = generator.sample(16, seed=1)
    sides = [("data.npz", RUN), (reals, generator), (TensorDataset(reals / 255), drawn), (data, list(drawn))]
    (score,) = {relfast.score(real, fake, "swd", samples=16, device="cpu") for real, fake in sides}
    assert f'"score": {score},' in expected
    assert relfast.score(generator, drawn, "swd", device="cpu") < 1e-3 * score
    assert relfast.score(IMAGES, Generator(), "swd", samples=16, noise=6, device="cpu") > 0
