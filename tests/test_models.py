"""The presets' networks against the paper's tables of layers."""

import pytest
import torch
from torch import nn

import relfast
from relfast import models
from relfast.models.architecture import Architecture
from relfast.models.sampler import Sampler
from relfast.recipes import costs, presets
from relfast.recipes.config import Config
from relfast.runs import generator_file
from relfast.system.size import Size
from tests.helpers import advance, tiny_step


def preset(name, **flags):
    situation = presets.Situation(flags, torch.device("cpu"), Size(32, 32), 50_000)
    return Config(**presets.PRESETS[name](situation) | flags)


def spelled(network):
    def word(layer):
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            shape = f"{layer.kernel_size[0]}/{layer.stride[0]}/{layer.padding[0]}"
            return f"{shape}:{layer.out_channels}" + "+" * (layer.bias is not None)
        if isinstance(layer, nn.Linear):
            return f"linear:{layer.out_features}+"
        if isinstance(layer, nn.LeakyReLU):
            return f"leak{layer.negative_slope}"
        return {nn.BatchNorm2d: "bn", nn.ReLU: "relu", nn.Tanh: "tanh"}.get(type(layer))

    return " ".join(filter(None, map(word, network)))


def standard(norm, gate, critic_norm, critic_gate):
    generator = "".join(f"4/2/1:{c}+ {norm}{gate} " for c in (256, 128, 64))
    critic = "".join(
        f"{k}/1:{c}+ {critic_norm}{critic_gate} " for c in (64, 128, 256) for k in ("3/1", "4/2")
    )
    return f"linear:8192+ {generator}3/1/1:3+ tanh", f"{critic}3/1/1:512+ {critic_gate} 4/1/0:1+"


def dcgan(*widths):
    generator = "".join(f"4/2/1:{c} bn relu " for c in widths[-2::-1])
    critic = "".join(f"4/2/1:{c} bn leak0.2 " for c in widths[1:])
    return f"4/1/0:{widths[-1]} bn relu {generator}4/2/1:3 tanh", f"4/2/1:{widths[0]} leak0.2 {critic}4/1/0:1"


PAPER = {
    "paper-cifar10": standard("bn ", "relu", "", "leak0.1"),
    "paper-cifar10-wgangp": standard("bn ", "relu", "", "leak0.1"),
    "paper-cifar10-lr": standard("bn ", "relu", "bn ", "leak0.1"),
    "paper-cifar10-beta": standard("bn ", "relu", "bn ", "leak0.1"),
    "paper-cifar10-nonorm": standard("", "relu", "", "leak0.1"),
    "paper-cifar10-tanh": standard("bn ", "tanh", "bn ", "tanh"),
    "paper-cat64": dcgan(64, 128, 256, 512),
    "paper-cat128": dcgan(64, 128, 256, 512, 1024),
    "paper-cat256": dcgan(32, 64, 128, 256, 512, 1024),
}


@pytest.mark.parametrize("name", PAPER)
def test_a_presets_layers_are_the_papers(name):
    generator, critic = models.build(preset(name), seed=0)
    assert (spelled(generator), spelled(critic)) == PAPER[name]
    assert critic[0].in_channels == (6 if name == "paper-cat256" else 3)
    assert critic[0].weight.std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("paper-cifar10", (2e-4, 0.5, 0.999, 1, "spectral")),
        ("paper-cifar10-wgangp", (1e-4, 0.5, 0.9, 5, "spectral")),
        ("paper-cifar10-lr", (1e-3, 0.5, 0.999, 1, "batch")),
        ("paper-cifar10-beta", (2e-4, 0.9, 0.9, 1, "batch")),
        ("paper-cat128", (2e-4, 0.5, 0.999, 1, "batch")),
    ],
)
def test_a_presets_settings_are_the_papers(name, expected):
    c = preset(name)
    assert (c.lr_critic, c.beta1, c.beta2, c.critic_updates, c.critic_norm) == expected
    assert (c.lr_generator, c.batch_size, c.seed, c.steps) == (c.lr_critic, 32, 1, 100_000)
    assert (c.precision, c.average, c.penalty_weight) == ("fp32", 0, 10)


def test_the_authors_quirks_are_kept():
    assert [preset("paper-cifar10", loss=loss).loss_weight for loss in ("rahinge", "rsgan-gp", "sgan")] == [
        0.5,
        1,
        1,
    ]
    assert [preset("paper-cat64", loss=loss).batch_size for loss in ("sgan", "lsgan", "rsgan")] == [
        64,
        64,
        32,
    ]


def test_the_papers_step_is_117_gflop():
    assert costs.Costs.of(preset("paper-cifar10")).step_flops == pytest.approx(117e9, rel=0.005)


def test_a_size_that_cannot_be_made_names_the_nearest():
    with pytest.raises(ValueError, match="nearest is 96x96"):
        Architecture(arch="dcgan", size=Size(100, 100))


def trained_sampler(**settings):
    step = tiny_step(average=0.5, lr_generator=0.01, **settings)
    advance(step, range(10))
    sampler = Sampler(step.recipe)
    sampler.adopt(step.generator.result())
    return step, sampler


@pytest.mark.parametrize("norm", ["batch", "spectral"])
def test_the_averaged_generator_is_valid_in_eval_mode(norm):
    step, sampler = trained_sampler(generator_norm=norm)
    noise = torch.randn(512, 128)
    with torch.no_grad():
        expected = torch.func.functional_call(step.generator.module, step.generator.result(), noise)
    assert (sampler(noise) - expected).abs().mean() < 0.05 * expected.std()


def test_a_seeds_image_does_not_depend_on_its_batch():
    _, sampler = trained_sampler()
    few, many = sampler.sample(3, seed=5), sampler.sample(300, seed=5)
    assert (few.dtype, few.shape) == (torch.uint8, (3, 3, 32, 32))
    assert (few.int() - many[:3]).abs().max() <= 1
    assert (few.int() - sampler.sample(3, seed=6)).abs().max() > 10


def test_a_saved_generator_draws_the_same_images(tmp_path):
    _, sampler = trained_sampler(arch="dcgan", size=Size(48, 32), channels=1)
    generator_file.save(tmp_path / "generator.safetensors", sampler)
    random_state = torch.get_rng_state()
    assert torch.equal(relfast.load_generator(tmp_path).sample(4), sampler.sample(4))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "size", [Size(16, 16), Size(28, 28), Size(128, 96), Size(16, 1024), Size(1024, 1024)], ids=str
)
@pytest.mark.parametrize("arch", ["dcgan", "resnet"])
def test_the_networks_make_every_size(arch, size):
    a = preset("fast", arch=arch, size=size)
    with torch.device("meta"):
        images = models.build_generator(a)(torch.empty(2, a.noise))
        assert images.shape == (2, 3, size.height, size.width)
        assert models.build_critic(a)(images).shape == (2,)


def test_a_conditional_generator_draws_the_class_that_it_is_asked_for():
    step, _ = trained_sampler(classes=3)
    sampler = Sampler(step.recipe, {"a": 90, "b": 10, "c": 0})
    sampler.adopt(step.generator.result())
    labels = torch.cat([labels for _, labels in sampler.inputs(2000, seed=0)])
    assert labels.bincount(minlength=3).tolist() == pytest.approx([1800, 200, 0], rel=0.2)
    assert torch.equal(sampler.sample(2, label="b"), sampler.sample(2, label=1))
    assert not torch.equal(sampler.sample(2, label="b"), sampler.sample(2, label="a"))
    with pytest.raises(ValueError, match="unknown class '3'"):
        sampler.sample(2, label=3)
