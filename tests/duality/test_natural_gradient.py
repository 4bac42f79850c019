"""Sites, the Bayesian learning rule, and the three Gaussian VI methods."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from clair_nb.duality.natural_gradient import gaussian_site, learning_rule, leave_one_out, linear_site
from clair_nb.duality.square_root_vi import (
    euclidean_step,
    fit_gaussian,
    linear_target,
    newton_step,
    sampled_target,
    square_root_step,
)
from clair_nb.sites import Site


def problem(seed, n=30, d=3):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, d, generator=generator, dtype=torch.float64)
    y = (x[:, 0] + torch.randn(n, generator=generator) > 0).double()
    root = torch.randn(d, d, generator=generator, dtype=torch.float64)
    q = Site.around(root[0], root @ root.T + 4 * torch.eye(d))
    return x, y, q, Site(x.new_zeros(d), x.new_ones(d))


@pytest.mark.parametrize("seed", range(4))
def test_a_site_is_minus_the_gradient_in_the_mean_parameters(seed):
    x, y, q, _ = problem(seed)
    first = q.mean.requires_grad_()
    second = (q.precision.inverse() + q.mean.outer(q.mean)).requires_grad_()
    variance = (x @ (second - first.outer(first)) * x).sum(1)
    poisson = ((x @ first + variance / 2).exp() - y * (x @ first)).sum()  # its expectation is closed-form
    in_first, in_second = torch.autograd.grad(poisson, (first, second))
    site = linear_site(x, lambda f: f.exp() - y * f, q)
    assert_close(site.shift, -in_first)
    assert_close(site.precision, 2 * in_second)


@pytest.mark.parametrize("rate", [0.1, 0.7, 1.0])
def test_the_learning_rule_is_variational_newton(rate):
    x, y, q, prior = problem(0)
    C = torch.linalg.cholesky(q.precision.inverse())
    _, g, H = linear_target(x, lambda f: F.softplus(f) - y * f, prior)(q.mean, C)
    mean, scale = newton_step(q.mean, C, g, H, rate)
    rule = learning_rule(q, prior, linear_site(x, lambda f: F.softplus(f) - y * f, q), rate)
    assert_close(rule.mean, mean)
    assert_close(rule.precision.inverse(), scale @ scale.T)


def test_a_diagonal_site_matches_the_full_one():
    m, g, h = torch.tensor([[1.0, 2.0], [0.5, -1.0], [3.0, 4.0]])
    assert_close(gaussian_site(m, g, h).shift, gaussian_site(m, g, h.diag()).shift)


def test_leave_one_out_equals_subtracting_the_site():
    x, y, q, prior = problem(1)
    for _ in range(5):
        q = learning_rule(q, prior, linear_site(x, lambda f: F.softplus(f) - y * f, q))
    cavity = q - linear_site(x[:1], lambda f: F.softplus(f) - y[0] * f, q)
    means, variances = leave_one_out(x, lambda f: F.softplus(f) - y * f, q)
    assert_close(means[0], x[0] @ cavity.mean)
    assert_close(variances[0], x[0] @ cavity.precision.inverse() @ x[0])


def test_mistakes_with_sites_are_named():
    x, y, q, prior = problem(0)
    with pytest.raises(ValueError, match="one value per output"):
        linear_site(x, lambda f: f.square().sum(), q)
    with pytest.raises(ValueError, match="q is over"):
        linear_site(x[:, :2], torch.square, q)
    with pytest.raises(FloatingPointError, match="not finite"):
        linear_site(x, torch.log, q)
    with pytest.raises(ValueError, match="Fit q"):
        leave_one_out(x, torch.square, prior)
    with pytest.raises(ValueError, match="rate"):
        learning_rule(q, prior, q, rate=2)


def test_the_euclidean_step_is_the_objectives_gradient():
    _, _, q, _ = problem(2)
    m = torch.ones(3, dtype=torch.float64, requires_grad=True)
    C = torch.linalg.cholesky(q.precision).requires_grad_()
    objective = q.energy(m) + (C.T @ q.precision @ C).trace() / 2 - C.diag().log().sum()
    in_m, in_C = torch.autograd.grad(objective, (m, C))
    mean, scale = euclidean_step(m, C, q.gradient(m), q.precision, 0.1)
    assert_close(mean, m - 0.1 * in_m)
    assert_close(scale, C - 0.1 * in_C.tril())


def test_all_methods_and_both_targets_find_one_posterior():
    x, y, _, prior = problem(3)
    target = linear_target(x, lambda f: F.softplus(f) - y * f, prior)
    best = fit_gaussian(target, x.new_zeros(3), step=square_root_step)
    for step, rate, steps in ((newton_step, 0.5, 50), (euclidean_step, 0.06, 100)):
        other = fit_gaussian(target, x.new_zeros(3), step=step, rate=rate, steps=steps)
        assert_close(other[:2], best[:2], atol=1e-5, rtol=0)
    density = sampled_target(lambda w: (y * (x @ w) - F.softplus(x @ w)).sum() - w @ w / 2)
    sampled = fit_gaussian(density, x.new_zeros(3), steps=25)
    assert_close(sampled[:2], best[:2], atol=0.01, rtol=0)
    assert sampled.objective[-1] == pytest.approx(best.objective[-1], abs=0.02)


def test_a_wide_start_flips_the_raw_step_but_not_the_loop():
    one = torch.ones(1, dtype=torch.float64)
    assert square_root_step(one, one.diag(), one, 3.01 * one.diag(), rate=1)[1] < 0
    assert square_root_step(one, one.diag(), one, 2.99 * one.diag(), rate=1)[1] > 0
    fit = fit_gaussian(sampled_target(lambda w: -5000 * w @ w), one, scale=30.0)
    assert_close(fit.scale, 0.01 * one.diag())
    assert_close(fit.mean, 0 * one)


@pytest.mark.parametrize("step", [square_root_step, newton_step])
def test_a_start_where_the_density_curves_upwards(step):
    target = sampled_target(lambda w: -((w @ w - 4) ** 2) / 4)
    fit = fit_gaussian(target, torch.tensor([0.3], dtype=torch.float64), 0.3, step, rate=0.3, steps=60)
    assert 1.5 < fit.mean.abs() < 2 and 0.2 < fit.scale < 0.6


@pytest.mark.parametrize(
    ("density", "options", "error", "words"),
    [
        (lambda w: -(w**2), {}, ValueError, "scalar"),
        (lambda w: w.log().sum(), {}, FloatingPointError, "transform bounded"),
        (torch.sum, {"scale": -1.0}, ValueError, "scale"),
        (torch.sum, {"scale": torch.ones(2, 2)}, ValueError, "Cholesky"),
        (torch.sum, {"rate": math.nan}, ValueError, "rate"),
        (torch.sum, {"mean": torch.tensor([0, 0])}, ValueError, "floats"),
        (torch.sum, {"mean": torch.zeros(200)}, ValueError, "pairs"),
    ],
)
def test_mistakes_with_densities_are_named(density, options, error, words):
    with pytest.raises(error, match=words):
        fit_gaussian(sampled_target(density), **{"mean": torch.zeros(2), **options})


def test_a_kink_has_curvature():
    """The best Gaussian for a Laplace density of scale b has the deviation b √(π/2)."""
    target = sampled_target(lambda w: -(w - 3).abs().sum() / 2, pairs=1024)
    fit = fit_gaussian(target, [0.0, 0.0])
    assert_close(fit.mean, torch.full((2,), 3.0), atol=0.02, rtol=0)
    assert_close(fit.scale, 2 * math.sqrt(math.pi / 2) * torch.eye(2), atol=0.1, rtol=0)


def test_a_loss_sees_one_output_per_row():
    x, y, q, _ = problem(0, n=20)  # as many rows as nodes, where a wrong broadcast would fit
    ours = linear_site(x, lambda f: F.softplus(f) - y * f, q)
    theirs = linear_site(x, lambda f: F.binary_cross_entropy_with_logits(f, y, reduction="none"), q)
    assert_close((theirs.shift, theirs.precision), (ours.shift, ours.precision))
    with pytest.raises(ValueError, match="one value per output"):
        linear_site(x, lambda f: (f - y[:, None]) ** 2, q)


def test_mismatched_arguments_are_named():
    x, _, q, prior = problem(0)
    with pytest.raises(ValueError, match="one type"):
        linear_site(x.float(), torch.square, q)
    with pytest.raises(ValueError, match="nodes"):
        linear_site(x, torch.square, q, nodes=0)
    with pytest.raises(ValueError, match="gradient has"):
        gaussian_site(q.mean, q.mean[:1], q.precision)
    with pytest.raises(ValueError, match="mean is torch.float32"):
        fit_gaussian(linear_target(x, torch.square, prior), torch.zeros(3))
    with pytest.raises(ValueError, match="prior is over"):
        linear_target(x[:, :2], torch.square, prior)
