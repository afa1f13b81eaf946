import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.stats
import timm
import torch
from safetensors.torch import load_file, save_file

import relfast
from relfast import evaluate, scores
from relfast.data import demo
from relfast.data.images import Images
from relfast.scores import frechet, swd
from relfast.system.errors import UserError
from relfast.system.size import Size
from tests.helpers import LargestTensor

IMAGES = torch.from_numpy(demo.draw(Size(32, 32), 480)).permute(0, 3, 1, 2)


def fit(batches):
    return frechet.fit(batches, batches[0].shape[1], torch.device("cpu"))


def as_set(images):
    return Images.of(images.permute(0, 2, 3, 1).numpy())


def scorer(metric, reals):
    reference = metric.reference(as_set(reals), len(reals))
    return lambda fakes: metric.score(reference, as_set(fakes), len(fakes))


def test_the_frechet_distance_is_scipys_formula():
    a, b = torch.randn(500, 40) @ torch.randn(40, 40), torch.randn(700, 40) @ torch.randn(40, 40) + 0.3
    x, y = a.double().numpy(), b.double().numpy()
    cx, cy = np.cov(x.T), np.cov(y.T)
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(
        cx + cy - 2 * scipy.linalg.sqrtm(cx @ cy).real
    )
    assert frechet.distance(fit(a.split(64)), fit(b.split(99))) == pytest.approx(expected, rel=1e-8)


def test_fewer_samples_than_features_give_a_real_distance():
    a, b = fit([torch.randn(5, 64)]), fit([torch.randn(5, 64)])
    assert 0 <= frechet.distance(a, a) < 1e-6
    assert 1 < frechet.distance(a, b) == pytest.approx(frechet.distance(b, a), rel=1e-6)


def test_moments_are_summed_in_float64():
    features = 1e4 + torch.randn(4000, 2)
    torch.testing.assert_close(
        fit(features.split(100)).covariance, features.double().T.cov(), atol=1e-6, rtol=0
    )


def test_the_pyramid_is_burt_and_adelsons():
    x = torch.rand(1, 1, 32, 32, dtype=torch.float64)
    kernel = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
    small = scipy.ndimage.convolve(x[0, 0].numpy(), kernel, mode="mirror")[::2, ::2]
    detail = x[0, 0].numpy() - scipy.ndimage.convolve(np.kron(small, [[4, 0], [0, 0]]), kernel, mode="mirror")
    for level, expected in zip(swd.pyramid(x), (detail, small), strict=True):
        np.testing.assert_allclose(level[0, 0], expected, atol=1e-12)


def test_swd_is_zero_for_the_same_set_and_grows_with_damage(device):
    score = scorer(scores.create("swd", device), IMAGES[:240])
    assert score(IMAGES[:240]) < 1e-3
    others, one_mode = IMAGES[240:], IMAGES[::24].repeat(12, 1, 1, 1)
    fresh, *damaged = (score(images) for images in (others, others // 2, one_mode, torch.zeros_like(others)))
    assert 0 < 4 * fresh < min(damaged)


def test_swd_of_a_brightness_shift_is_that_shift_along_random_directions():
    reals = torch.randint(50, 150, (64, 1, 16, 16), dtype=torch.uint8)
    score = scorer(scores.create("swd", torch.device("cpu")), reals)
    # The sum of a random unit vector's entries is about a standard normal, whose mean size is √(2/π).
    assert score(reals + 20) == pytest.approx(1000 * 20 / reals.float().std().item() * 0.798, rel=0.1)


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
    score = scorer(scores.create(f"fd:{name}", device), IMAGES[:20])

    @torch.no_grad()
    def by_hand(images):
        x = torch.nn.functional.interpolate(images / 127.5 - 1, 160, mode="bilinear").expand(-1, 3, -1, -1)
        return fit([network.forward_head(network.forward_features(x), pre_logits=True)])

    grey = IMAGES[20:40, :1]
    assert score(grey) == pytest.approx(frechet.distance(by_hand(IMAGES[:20]), by_hand(grey)), rel=0.01)


def test_an_unknown_network_gets_a_suggestion():
    with pytest.raises(UserError, match=r"Did you mean 'resnet18\."):
        scores.create("fd:resnet18", torch.device("cpu"))


SMALL = "test_resnet.r160_in1k"


def small_network(seed=0):
    torch.manual_seed(seed)
    save_file(timm.create_model(SMALL).state_dict(), f"{seed}.safetensors")
    return scores.create(f"fd:{SMALL}", torch.device("cpu"), f"{seed}.safetensors")


def test_weights_come_from_either_kind_of_file_and_never_run_code():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    expected = scorer(small_network(), IMAGES[:8])(IMAGES[8:16])
    torch.save(load_file("0.safetensors"), "same.pth")
    same = scores.create(f"fd:{SMALL}", torch.device("cpu"), "same.pth")
    assert scorer(same, IMAGES[:8])(IMAGES[8:16]) == pytest.approx(expected)
    torch.save({"weight": Trap()}, "trap.pth")
    Path("trap.bin").write_bytes(pickle.dumps(Trap()))
    torch.save({"other": torch.zeros(1)}, "other.pth")
    for name in ("trap.pth", "trap.bin", "other.pth"):
        with pytest.raises(UserError, match=name):
            scores.create(f"fd:{SMALL}", torch.device("cpu"), name)
    assert not Path("ran").exists()


def test_cached_statistics_do_not_outlive_a_change_of_data_size_or_network(monkeypatch):
    metric, other_weights, reals = small_network(), small_network(seed=1), as_set(IMAGES[:8])
    first = metric.reference(reals, 8)
    passes = []
    monkeypatch.setattr(frechet, "fit", lambda *_: passes.append(1) or first)
    torch.testing.assert_close(metric.reference(reals, 8), first, rtol=0, atol=0)
    assert not passes
    metric.reference(as_set(IMAGES[1:9]), 8)
    metric.reference(dataclasses.replace(reals, size=Size(16, 16)), 8)
    metric.reference(reals, 4)
    other_weights.reference(reals, 8)
    assert len(passes) == 4


def test_the_distance_from_histograms_is_scipys_wasserstein_distance():
    # Mixed with a value that many patches share, as flat backgrounds give.
    a, b = torch.randn(256, 600) * 3, (torch.randn(256, 900) + 0.3).clamp(min=0)
    areas = []
    for values in (a, b):
        histograms = swd._Histograms(torch.device("cpu"))
        for part in values.split(250, 1):
            histograms.add(part)
        areas.append(histograms.areas())
    expected = np.mean([scipy.stats.wasserstein_distance(x, y) for x, y in zip(a, b, strict=True)])
    assert swd.distance(*areas) == pytest.approx(expected, rel=1e-5)


def test_swd_holds_no_more_for_more_samples():
    def largest_tensor(count):
        metric, images = scores.create("swd", torch.device("cpu")), as_set(IMAGES[:, :, :16, :16])
        with LargestTensor() as trace:
            metric.score(metric.reference(images, count), images, count)
        return trace.largest

    assert largest_tensor(2048) == largest_tensor(512)


def test_kid_precision_and_recall_work_under_a_timm_network(capsys):
    name = "test_resnet.r160_in1k"
    save_file(timm.create_model(name).state_dict(), "weights.safetensors")
    network = scores.create(f"fd:{name}", torch.device("cpu"), "weights.safetensors").network
    # The fakes are a few of the reals' modes, so they are all realistic, and miss the other reals.
    reals, fakes = IMAGES[:48], IMAGES[:48][torch.arange(48) % 24 < 6]
    x, y = (torch.cat(list(network([images]))).double() for images in (reals, fakes))
    reach = torch.cdist(y, y).kthvalue(4).values
    recall = (torch.cdist(x, y) <= reach).any(1).double().mean().item()

    def score(kind, fake=fakes):
        return relfast.score(
            reals, fake, f"{kind}:{name}", metric_weights="weights.safetensors", device="cpu"
        )

    assert score("precision") == 1
    assert score("recall") == pytest.approx(recall, abs=1 / 48)
    kernel = (x @ x.T / x.shape[1] + 1) ** 3
    unbiased = 2 * ((kernel.sum() - kernel.trace()) / (48 * 47) - kernel.mean())
    assert score("kid", reals) == pytest.approx(unbiased.item(), abs=1e-6)

    # Beside one timm network, and with no Inception to be had, the plain names take that network.
    for side, images in {"real": reals, "fake": fakes}.items():
        np.save(side, images)
    evaluate.main(
        ["real.npy", "fake.npy", f"--metric=fd:{name},recall", "--metric-weights=weights.safetensors"]
    )
    assert capsys.readouterr().out.splitlines()[2].split()[::2][:2] == [f"recall:{name}", "higher"]
