import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import timm
import torch
from safetensors.torch import save_file

from relfast import scores
from relfast.data import demo
from relfast.errors import UserError
from relfast.scores import frechet, swd
from relfast.settings import Size

IMAGES = torch.from_numpy(demo.draw(Size(32, 32), 480)).permute(0, 3, 1, 2)


def test_the_frechet_distance_is_scipys_formula():
    a, b = torch.randn(500, 40) @ torch.randn(40, 40), torch.randn(700, 40) @ torch.randn(40, 40) + 0.3
    x, y = a.double().numpy(), b.double().numpy()
    cx, cy = np.cov(x.T), np.cov(y.T)
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(
        cx + cy - 2 * scipy.linalg.sqrtm(cx @ cy).real
    )
    assert frechet.distance(frechet.fit(a.split(64)), frechet.fit(b.split(99))) == pytest.approx(
        expected, rel=1e-8
    )


def test_fewer_samples_than_features_give_a_real_distance():
    a, b = frechet.fit([torch.randn(5, 64)]), frechet.fit([torch.randn(5, 64)])
    assert 0 <= frechet.distance(a, a) < 1e-6
    assert 1 < frechet.distance(a, b) == pytest.approx(frechet.distance(b, a), rel=1e-6)


def test_moments_are_summed_in_float64():
    features = 1e4 + torch.randn(4000, 2)
    torch.testing.assert_close(
        frechet.fit(features.split(100)).covariance, features.double().T.cov(), atol=1e-6, rtol=0
    )


def test_the_pyramid_is_burt_and_adelsons():
    x = torch.rand(1, 1, 32, 32, dtype=torch.float64)
    kernel = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
    small = scipy.ndimage.convolve(x[0, 0].numpy(), kernel, mode="mirror")[::2, ::2]
    detail = x[0, 0].numpy() - scipy.ndimage.convolve(np.kron(small, [[4, 0], [0, 0]]), kernel, mode="mirror")
    for level, expected in zip(swd.pyramid(x), (detail, small), strict=True):
        np.testing.assert_allclose(level[0, 0], expected, atol=1e-12)


def test_swd_is_zero_for_the_same_set_and_grows_with_damage(device):
    metric = scores.create("swd", device)
    metric.set_reals([IMAGES[:240]])
    assert metric.score(IMAGES[:240].split(7)) < 1e-3
    others, one_mode = IMAGES[240:], IMAGES[::24].repeat(12, 1, 1, 1)
    fresh, *damaged = (
        metric.score([images]) for images in (others, others // 2, one_mode, torch.zeros_like(others))
    )
    assert 0 < 4 * fresh < min(damaged)


def test_swd_of_a_brightness_shift_is_that_shift_along_random_directions():
    reals = torch.randint(50, 150, (64, 1, 16, 16), dtype=torch.uint8)
    metric = scores.create("swd", torch.device("cpu"))
    metric.set_reals([reals])
    # The sum of a random unit vector's entries is about a standard normal, whose mean size is √(2/π).
    assert metric.score([reals + 20]) == pytest.approx(
        1000 * 20 / reals.float().std().item() * 0.798, rel=0.1
    )


def test_fd_uses_a_timm_networks_cached_weights(tmp_path, monkeypatch, device):
    name = "test_resnet.r160_in1k"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="not cached, and RELFAST_OFFLINE is set"):
        scores.create(f"fd:{name}", device)

    network, repository = timm.create_model(name).eval(), tmp_path / f"models--timm--{name}"
    for folder in ("refs", "snapshots/0"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0")
    save_file(network.state_dict(), repository / "snapshots/0/model.safetensors")
    metric = scores.create(f"fd:{name}", device)
    metric.set_reals([IMAGES[:20]])

    @torch.no_grad()
    def by_hand(images):
        x = torch.nn.functional.interpolate(images / 127.5 - 1, 160, mode="bilinear").expand(-1, 3, -1, -1)
        return frechet.fit([network.forward_head(network.forward_features(x), pre_logits=True)])

    grey = IMAGES[20:40, :1]
    assert metric.score([grey]) == pytest.approx(
        frechet.distance(by_hand(IMAGES[:20]), by_hand(grey)), rel=0.01
    )


def test_an_unknown_network_gets_a_suggestion():
    with pytest.raises(UserError, match=r"Did you mean 'resnet18\."):
        scores.create("fd:resnet18", torch.device("cpu"))
