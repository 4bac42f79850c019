"""The threshold, variational gradient descent, and the sharpness tracker."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from clair_nb.core.devices import seeded
from clair_nb.duality.edge_of_stability import SharpnessTracker, critical_sharpness, variational_step


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-12, 1e12), st.floats(1e-4, 10))
def test_the_threshold_solves_the_cubic(z, rate):
    kappa = critical_sharpness(z, rate)
    assert kappa + kappa**3 / z == pytest.approx(2 / rate, rel=1e-9)


def test_the_thresholds_ends():
    assert (critical_sharpness(0, 0.5), critical_sharpness(math.inf, 0.5)) == (0, 4)
    with pytest.raises(ValueError, match="z must"):
        critical_sharpness(math.nan, 0.5)


def quadratic(curvatures):
    model = nn.ParameterList([torch.ones(len(curvatures), dtype=torch.float64)])
    return model, lambda: (curvatures * model[0].square()).sum() / 2


@pytest.mark.parametrize("n", [1, 5, 40])
@pytest.mark.parametrize("top", [3.0, -1.0])
def test_the_top_eigenvalue_is_the_largest_and_not_the_largest_in_size(n, top):
    tracker = SharpnessTracker(*quadratic(torch.linspace(top, -50, n)), tolerance=1e-9)
    reading = tracker.measure()
    assert (reading.value, reading.slope) == pytest.approx((top, abs(top)))
    assert tracker.history == [reading]


def test_a_warm_start_notices_a_new_top_direction():
    curvatures = torch.linspace(1, 5, 40)
    tracker = SharpnessTracker(*quadratic(curvatures))
    assert tracker.measure().value == pytest.approx(5, rel=1e-3)
    curvatures[0] = 6
    assert tracker.measure().value == pytest.approx(6, rel=1e-3)


def test_a_preconditioner_rescales_the_hessian():
    curvatures, divisor = torch.linspace(1, 5, 40), torch.linspace(0.1, 10, 40)
    reading = SharpnessTracker(*quadratic(curvatures)).measure([divisor])
    assert reading.value == pytest.approx((curvatures / divisor).max().item(), rel=1e-3)


def test_a_linear_loss_is_flat():
    model = nn.Linear(30, 1)
    assert SharpnessTracker(model, lambda: model(torch.ones(30)).sum()).measure().value == 0


def test_measuring_disturbs_nothing():
    with seeded("awkward"):
        attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
        model = nn.Sequential(nn.Linear(4, 4), attention, nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 1))
        model.unused = nn.Parameter(torch.ones(3))
        model[0].requires_grad_(False)
        x = torch.randn(8, 3, 4)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tracker = SharpnessTracker(model, lambda: model(x).square().mean())
    with torch.no_grad():
        first, second = tracker.measure(), tracker.measure()
    assert first.value > 0 and second.value == pytest.approx(first.value, rel=1e-2)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert model.training and all(p.grad is None for p in model.parameters())


def test_a_nan_is_reported():
    with pytest.raises(FloatingPointError, match="Hessian"):
        SharpnessTracker(*quadratic(torch.full((30,), math.nan))).measure()


def test_without_noise_a_step_is_gradient_descent():
    model, loss = quadratic(torch.tensor([1.0, 4.0]))
    assert variational_step(model.parameters(), loss, rate=0.1, scale=0.0, samples=3) == pytest.approx(2.5)
    assert model[0].tolist() == pytest.approx([0.9, 0.6])


def test_student_noise_has_the_student_variance():
    x = torch.zeros(100_000, requires_grad=True)
    with seeded("tails"):
        variational_step([x], lambda: x.square().sum() / 2, rate=1.0, scale=2.0, tails=10)
    assert x.var().item() == pytest.approx(4 * 10 / 8, rel=0.03)


def test_a_failed_step_leaves_the_weights():
    model, loss = quadratic(torch.tensor([math.inf]))
    with pytest.raises(FloatingPointError, match="Lower the rate"):
        variational_step(model.parameters(), loss, rate=0.1, scale=1.0)
    with pytest.raises(ValueError, match="2 entries for 1"):
        variational_step(model.parameters(), loss, rate=0.1, scale=[1.0, 1.0])
    assert model[0].item() == 1


@pytest.mark.parametrize(("kappa", "stable"), [(9.5, True), (10.5, False)])
def test_noise_does_not_move_a_quadratics_edge(kappa, stable):
    model, loss = quadratic(torch.full((50,), kappa))
    with seeded("edge"):
        for _ in range(100):
            variational_step(model.parameters(), loss, rate=0.2, scale=0.5)
    assert (model[0].abs().max() < 100) == stable


def test_an_infinite_gradient_of_a_finite_loss_leaves_the_weights():
    x = torch.zeros(2, requires_grad=True)
    with pytest.raises(FloatingPointError, match="gradient"):
        variational_step([x], lambda: x.sqrt().sum(), rate=0.1, scale=0.0)
    assert not x.any()


def test_a_step_takes_a_scalar_tensor_and_works_under_no_grad():
    model, loss = quadratic(torch.tensor([1.0, 4.0]))
    with torch.no_grad():
        variational_step(model.parameters(), loss, rate=0.1, scale=torch.tensor(0.0))
    assert model[0].tolist() == pytest.approx([0.9, 0.6])


def test_bad_arguments_are_named():
    model, loss = quadratic(torch.tensor([1.0, 4.0]))
    with pytest.raises(ValueError, match="rate"):
        variational_step(model.parameters(), loss, rate=-0.1, scale=0.1)
    with pytest.raises(ValueError, match="no trainable"):
        variational_step([], loss, rate=0.1, scale=0.1)
    for divisor in (0.0, -1.0):
        with pytest.raises(ValueError, match="preconditioner"):
            SharpnessTracker(model, loss).measure(divisor)
