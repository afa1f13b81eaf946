"""The losses against values worked out elsewhere. Each test holds the fused ops and the reference alike."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import relfast
from relfast import reference
from relfast.losses.names import LOSSES
from relfast.recipes.config import normal_loss

R, F = [2.0, 0.0], [0.0, -1.0]  # The means are 1 and -0.5.


@pytest.fixture(params=[relfast, reference], ids=["fused", "reference"])
def ops(request):
    return request.param


def t(values, **options):
    return torch.tensor(values, dtype=torch.float64, **options)


def sp(*values):
    return sum(math.log1p(math.exp(y)) for y in values) / len(values)


def sigmoid(y):
    return 1 / (1 + np.exp(-y))


BY_HAND = {
    "sgan": (sp(-2, 0) + sp(0, -1), sp(0, 1)),
    "rsgan": (sp(-2, -1), sp(2, 1)),
    "rasgan": (0.496578, sp(1, 2) + sp(2.5, 0.5)),
    "lsgan": (1 + 0.5, 2.5),
    "rlsgan": (0.5, 6.5),
    "ralsgan": (1.25 + 0.5, 6.5 + 7.25),
    "hinge": (0.5 + 0.5, 0.5),
    "rhinge": (0, 2.5),
    "rahinge": (0.25 + 0, 2.5 + 2.5),
    "wgan": (-1.5, 0.5),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_values_match_hand_calculations(ops, name):
    assert ops.discriminator_loss(t(R), t(F), name).item() == pytest.approx(BY_HAND[name][0], abs=1e-6)
    assert ops.generator_loss(t(R), t(F), name).item() == pytest.approx(BY_HAND[name][1], abs=1e-6)


def test_allpairs_is_equation_16(ops):
    def expected(r, f):
        wins = sigmoid(np.subtract.outer(r, f))
        return -np.log(wins.mean(1)).mean() - np.log(wins.mean(0)).mean()

    r, f = [2.0, 0.0, 0.3], F
    assert ops.discriminator_loss(t(r), t(f), "allpairs").item() == pytest.approx(expected(r, f))
    assert ops.generator_loss(t(r), t(f), "allpairs").item() == pytest.approx(expected(f, r))


@pytest.mark.parametrize(("real", "fake", "probability"), [(8, -5, 1.00), (8, 7, 0.73), (-3, -5, 0.88)])
def test_table_1_of_the_paper(ops, real, fake, probability):
    loss = ops.discriminator_loss(t([real]), t([fake]), "rasgan", weight=(1, 0))
    assert math.exp(-loss.item()) == pytest.approx(probability, abs=0.005)


@pytest.mark.parametrize("name", [name for name, loss in LOSSES.items() if loss.form != "plain"])
def test_a_constant_added_to_all_logits_changes_no_relativistic_loss(ops, name):
    for loss in (ops.discriminator_loss, ops.generator_loss):
        assert loss(t(R) + 37, t(F) + 37, name).item() == pytest.approx(loss(t(R), t(F), name).item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "logit"), [("rasgan", 100), ("allpairs", 100), ("rasgan", 49152)])
def test_confident_logits_neither_overflow_nor_clamp(ops, dtype, name, logit):
    r, f = (torch.tensor([x], dtype=dtype, requires_grad=True) for x in (-logit, logit))
    loss = ops.discriminator_loss(r, f, name)
    loss.backward()
    assert (loss.dtype, loss.item(), r.grad.item(), f.grad.item()) == (torch.float32, 4 * logit, -2, 2)


def test_detached_means_give_basicsrs_gradient(ops):
    for mean, expected in (("detached", -0.134471), ("overall", -0.268941)):
        r = t([1], requires_grad=True)
        ops.discriminator_loss(r, t([0]), "rasgan", weight=0.5, mean=mean).backward()
        assert r.grad.item() == pytest.approx(expected, abs=1e-6)


def test_a_mean_for_each_position(ops):
    r, f = t([[1, 10], [3, 30]]), t([[0, 20], [0, 20], [3, 20]])
    expected = sp(0, 10, -2, -10) + sp(-2, 0, -2, 0, 1, 0)
    assert ops.discriminator_loss(r, f, "rasgan", mean="position").item() == pytest.approx(expected)


def test_smoothed_labels_are_cross_entropy_and_squared_error(ops):
    bce = torch.nn.functional.binary_cross_entropy_with_logits
    expected = bce(t(R), t([0.9, 0.9])) + bce(t(F), t([0.1, 0.1]))
    assert ops.discriminator_loss(t(R), t(F), "sgan", labels=(0.9, 0.1)).item() == pytest.approx(
        expected.item()
    )
    assert ops.discriminator_loss(t(R), t(F), "lsgan", labels=(0.5, -1)).item() == pytest.approx(1.25 + 0.5)


def test_the_fake_term_alone(ops):
    assert ops.generator_loss(t(R), t(F), "rasgan", weight=(0, 1)).item() == pytest.approx(sp(1, 2))
    assert ops.discriminator_loss(t(R), t(F), "rasgan", weight=(0, 1)).item() == pytest.approx(sp(-1, -2))


def test_a_saturating_loss_is_minus_the_critics(ops):
    assert ops.generator_loss(t(R), t(F), "rasgan", saturating=True).item() == pytest.approx(
        -0.496578, abs=1e-6
    )


def test_a_plain_generator_loss_needs_no_reals(ops):
    assert ops.generator_loss(None, t(F), "lsgan").item() == 2.5


def test_scales_are_averaged(ops):
    real, fake = [t(R), t([[[3.0]]])], [t(F), t([[[1.0]]])]
    assert ops.discriminator_loss(real, fake, "lsgan").item() == (1.5 + 5) / 2
    assert ops.discriminator_loss(real, fake, "lsgan", weight=2).item() == 1.5 + 5


def test_custom_functions_in_each_form(ops):
    def loss(form, **generator):
        custom = relfast.CustomLoss(form, f1=lambda y: -y, f2=torch.square, **generator)
        return ops.discriminator_loss(t(R), t(F), custom).item(), ops.generator_loss(
            t(R), t(F), custom
        ).item()

    assert loss("plain") == (-1 + 0.5, 0.5)
    assert loss("paired") == (-1.5 + 2.5, 2.5 + 1.5)
    assert loss("average") == (-1.5 + 2.5, 3.25 + 1.5)
    assert loss("average", g1=torch.abs, g2=lambda y: 10 * y)[1] == 1.5 - 15


@pytest.mark.parametrize(
    ("spelling", "name"), [("RaSGAN", "rasgan"), ("HingeGAN", "hinge"), ("RaHingeGAN", "rahinge")]
)
def test_the_papers_spellings(ops, spelling, name):
    assert ops.discriminator_loss(t(R), t(F), spelling).item() == pytest.approx(BY_HAND[name][0], abs=1e-6)


@pytest.mark.parametrize(
    ("real", "fake", "name", "options", "message"),
    [
        (torch.ones(4), torch.ones(4, 1), "rsgan", {}, r"real is \[4\] and fake is \[4, 1\]"),
        (torch.ones(4), torch.ones(4), "rasgan-gp", {}, "gradient_penalty"),
        (torch.ones(4), torch.ones(4), "rasgam", {}, "Did you mean 'rasgan'"),
        (torch.ones(0), torch.ones(4), "rasgan", {}, "real logits are empty"),
        (torch.ones(4), torch.ones(4, dtype=torch.int64), "rasgan", {}, "floating point"),
        (torch.ones(4), torch.ones(4, device="meta"), "rasgan", {}, "on cpu and fake logits on meta"),
        ([torch.ones(4)] * 2, [torch.ones(4)], "rasgan", {}, "2 scales"),
        ([torch.ones(4)] * 4, torch.ones(4), "rasgan", {}, "4 scales of real logits and 1 of"),
        ([1.0], [torch.ones(4)], "rasgan", {}, "must be a tensor"),
        (torch.ones(4, 2), torch.ones(4, 1), "rasgan", {"mean": "position"}, "maps of one shape"),
        (torch.ones(4), torch.ones(4), "sgan", {"mean": "detached"}, "average form"),
        (torch.ones(4), torch.ones(4), "rasgan", {"mean": "detach"}, "Did you mean 'detached'"),
        (torch.ones(4), torch.ones(4), "hinge", {"labels": (0.9, 0)}, "sgan and lsgan"),
        (torch.ones(4), torch.ones(4), "rsgan", {"weight": (0, 1)}, "one term"),
        (torch.ones(4), torch.ones(4), "rsgan", {"weight": torch.ones(())}, "must be a number"),
        (torch.ones(20_000), torch.ones(20_000), "allpairs", {}, "at most"),
        (None, torch.ones(4), "rasgan", {}, "real logits"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(ops, real, fake, name, options, message):
    for loss in (ops.discriminator_loss, ops.generator_loss):
        with pytest.raises(ValueError, match=message):
            loss(real, fake, name, **options)


# Two unit Gaussians, 0.8 apart. Quantiles stand for samples, so that there is no sampling error.
P, Q = stats.norm(0.8), stats.norm(0)
QUANTILES = (np.arange(400_000) + 0.5) / 400_000


def log_ratio(x):
    return P.logpdf(x) - Q.logpdf(x)


def divergence(f):
    return integrate.quad(lambda x: Q.pdf(x) * f(np.exp(log_ratio(x))), -12, 14, points=[0.4])[0]


def logits(critic):
    return [t(critic(log_ratio(side.ppf(QUANTILES)))) for side in (P, Q)]


@pytest.mark.parametrize(
    ("name", "f", "best_critic"),
    [
        ("fgan-kl", lambda u: u * np.log(u), lambda s: 1 + s),
        ("fgan-rkl", lambda u: -np.log(u), lambda s: s),
        ("fgan-pearson", lambda u: (u - 1) ** 2, lambda s: 2 * np.expm1(s)),
        ("fgan-hellinger", lambda u: (np.sqrt(u) - 1) ** 2, lambda s: s / 2),
        ("fgan-tv", lambda u: abs(u - 1) / 2, lambda s: 40 * np.sign(s)),
    ],
)
def test_the_best_critic_estimates_each_f_divergence(name, f, best_critic):
    estimate = -relfast.discriminator_loss(*logits(best_critic), name).item()
    assert estimate == pytest.approx(divergence(f), rel=1e-3)


def test_the_best_critic_attains_both_bounds_wherever_its_zero_is():
    found = reference.detector(*logits(lambda s: s - 11))
    jensen_shannon = divergence(lambda u: (u * np.log(u) - (u + 1) * np.log((u + 1) / 2)) / 2)
    assert found["js_bound"].item() == pytest.approx(jensen_shannon, rel=1e-4)
    assert found["tv_bound"].item() == pytest.approx(divergence(lambda u: abs(u - 1) / 2), rel=1e-4)
    assert found["true_positive_rate"].item() == pytest.approx(stats.norm.cdf(0.4), rel=1e-4)
    assert found["logit_real"].item() == pytest.approx(0.32 - 11)


def tprls_with_numpy(winner, loser):
    leads = np.sort((winner - loser).detach().numpy(), axis=None)
    median = leads[(len(leads) - 1) // 2]  # Torch takes the lower of two middle values.
    return min(np.mean((leads[leads < median] - median) ** 2), 0.04)


@pytest.mark.parametrize("ops", [relfast, reference])
@pytest.mark.parametrize("spread", [1 / 1024, 1])
def test_tprls_is_the_truncated_mean_square_of_the_shortfalls_from_the_median(ops, spread):
    real, fake = (torch.randint(-99, 99, (2, 4, 25)).double() * spread).requires_grad_()
    assert ops.discriminator_loss(real, fake, "tprls").item() == pytest.approx(tprls_with_numpy(real, fake))
    loss = ops.generator_loss([real, real], [fake, fake], "TPRLS", weight=2)
    assert loss.item() == pytest.approx(2 * tprls_with_numpy(fake, real))
    assert torch.autograd.grad(loss, fake)[0].any() == (spread < 1)


def test_tprls_is_zero_with_no_shortfall_and_does_not_hide_nan():
    assert reference.discriminator_loss(torch.ones(4), torch.zeros(4), "tprls") == 0
    assert reference.discriminator_loss(torch.tensor([1, torch.nan, 2]), torch.zeros(3), "tprls").isnan()


def test_the_trainer_refuses_tprls_alone():
    with pytest.raises(ValueError, match="a term to add to another loss"):
        normal_loss("tprls-r1")


@pytest.mark.parametrize("ops", [relfast, reference])
@pytest.mark.parametrize("role", ["discriminator_loss", "generator_loss"])
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "allpairs"])
def test_a_mask_gives_the_loss_of_the_logits_that_it_keeps(ops, role, name):
    logits, mask = torch.randn(2, 5, 1, 7), torch.rand(5, 1, 7) < 0.5
    real, fake = logits.masked_fill(~mask, torch.nan).requires_grad_()
    actual, expected = (
        getattr(ops, role)(real, fake, name, mask=mask),
        getattr(ops, role)(real[mask], fake[mask], name),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, fake), torch.autograd.grad(expected, fake))


def test_a_mask_of_samples_lies_along_the_batch_and_may_be_empty():
    (real, fake), mask = torch.randn(2, 3, 3), torch.tensor([True, False, True])
    expected = reference.discriminator_loss(real[mask], fake[mask], mean="position")
    torch.testing.assert_close(relfast.discriminator_loss(real, fake, mean="position", mask=mask), expected)
    assert relfast.discriminator_loss(real, fake, mask=torch.zeros_like(mask)) == 0


@pytest.mark.parametrize("ops", [relfast, reference])
def test_each_sample_has_a_weight_and_a_value_over_nested_scales(ops):
    real, weights = [torch.tensor([[1.0, 3], [0, 0]]), [torch.tensor([4.0, -2])]], torch.tensor([1.0, 10])
    fake = [[torch.zeros(2, 2)], torch.ones(2)]
    assert ops.discriminator_loss(real, fake, "wgan").item() == -0.5
    assert ops.discriminator_loss(real, fake, "wgan", per_sample=True).tolist() == [-2.5, 1.5]
    assert ops.discriminator_loss(real, fake, "wgan", sample_weights=weights).item() == 6.25
    assert ops.generator_loss(None, fake, "wgan", sample_weights=weights, per_sample=True).tolist() == [
        -0.5,
        -5,
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rasgan", {"mask": torch.ones(4, 3)}, "boolean tensor"),
        ("rasgan", {"mask": torch.ones(3, dtype=torch.bool)}, r"\[3\] does not fit logits of shape \[4, 3\]"),
        ("rasgan", {"mask": [torch.ones(4, dtype=torch.bool)] * 2}, "2 masks for 1 scales"),
        ("rasgan", {"sample_weights": torch.ones(4, 1)}, r"shape \[4\]"),
        ("allpairs", {"mask": torch.ones(4, dtype=torch.bool)}, "allpairs"),
        ("tprls", {"per_sample": True}, "no term for each sample"),
    ],
)
def test_a_mask_or_weights_that_do_not_fit_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        relfast.discriminator_loss(torch.ones(4, 3), torch.ones(4, 3), name, **options)
