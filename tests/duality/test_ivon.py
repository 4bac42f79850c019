"""IVON against the authors' package, closed forms, and misuse."""

import copy
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from clair_nb.ivon import IVON, _next_hess
from clair_nb.sites import Blocks, Site


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def loss(model):
    x = torch.linspace(-20, 20, 60, dtype=torch.float64).sin().view(12, 5)
    return nn.functional.cross_entropy(model(x), torch.arange(12) % 3)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.step(lambda: loss(model).backward())


@pytest.mark.parametrize("draws", [1, 3])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta1": 0.5, "beta2": 0.9, "hess_init": 0.25, "weight_decay": 0.05},
        {"beta2": 0.99, "clip_radius": 0.01, "rescale_lr": False},
    ],
)
def test_follows_the_authors_package_step_for_step(options, grouped, draws):
    def trace(optimizer_class, curvature):
        model = network()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05, "ess": 30}]
        optimizer = optimizer_class(groups if grouped else model.parameters(), lr=0.2, ess=100, **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
        seen = []
        for _ in range(50):
            for _ in range(draws):
                with optimizer.sampled_params(train=True):
                    optimizer.zero_grad()
                    loss(model).backward()
                    seen.append(flat(model))
            optimizer.step()
            schedule.step()
            seen += [flat(model), curvature(optimizer)]
        return torch.stack(seen)

    theirs = trace(pytest.importorskip("ivon").IVON, lambda o: torch.cat([g["hess"] for g in o.param_groups]))
    ours = trace(IVON, lambda o: torch.cat([o.state[p]["hess"].flatten() for p in o.variances()]))
    assert_close(ours, theirs, rtol=1e-9, atol=1e-11)
    assert (ours[-2] - flat(network())).abs().max() > 0.01


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-3, 1e3), st.floats(-1e6, 1e6), st.floats(0, 10), st.floats(0, 1))
def test_precision_at_worst_halves(s, h_hat, delta, beta2):
    h, estimate = torch.tensor([s - delta, h_hat], dtype=torch.float64)
    after = (_next_hess(h, estimate, delta, beta2) + delta).item()
    assert after == pytest.approx(s / 2 + (s + (1 - beta2) * (h_hat - h.item())) ** 2 / (2 * s))
    assert after >= s / 2 * (1 - 1e-9)


def test_posterior_is_the_prior_plus_the_exact_site_of_a_quadratic():
    a, b, prior_mean, prior_precision = (
        torch.tensor([[1.0, 3], [2, -1], [-1, 4], [20, 5]]).double().repeat(1, 300)
    )
    w = nn.Parameter(prior_mean.clone())
    optimizer = IVON([w], lr=0.05, ess=10, beta2=0.998, generator=torch.Generator().manual_seed(0))
    prior = Site.around(prior_mean, prior_precision)
    optimizer.set_prior(prior)
    for _ in range(2200):
        optimizer.step(lambda: (a * (w - b) ** 2 / 2).sum().backward())
    found, exact = optimizer.posterior(), prior + 10 * Site.around(b, a)
    assert_close(found.mean.view(-1, 2).mean(0), exact.mean[:2], rtol=0, atol=0.02)
    assert_close(found.precision.view(-1, 2).mean(0), exact.precision[:2], rtol=0.05, atol=0)


def test_a_prior_may_be_diagonal_blocks():
    posteriors = []
    for structure in (torch.cat, lambda parts: Blocks({str(i): part for i, part in enumerate(parts)})):
        model = network()
        optimizer = IVON(model.parameters(), lr=0.1, ess=50)
        optimizer.set_prior(
            Site.around(flat(model), structure([p.detach().flatten().exp() for p in model.parameters()]))
        )
        train(model, optimizer, 2)
        posteriors.append(optimizer.posterior().shift)
    assert_close(*posteriors)


def test_draws_have_the_stated_variance_and_leave_the_global_generator_alone():
    w = nn.Parameter(torch.ones(50_000))
    optimizer = IVON(
        [w], lr=0.1, ess=8, weight_decay=1, hess_init=2, generator=torch.Generator().manual_seed(0)
    )
    before = torch.get_rng_state()
    with optimizer.sampled_params():
        assert w.var().item() == pytest.approx(1 / 24, rel=0.03)
    assert_close(optimizer.variances()[w], torch.full_like(w, 1 / 24))
    assert torch.equal(w, torch.ones(50_000))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("by", ["state_dict", "deepcopy"])
def test_resumes_exactly_even_between_a_draw_and_its_step(by):
    model = network()
    optimizer = IVON(model.parameters(), lr=0.1, ess=50, beta2=0.9)
    optimizer.set_prior(optimizer.posterior())
    train(model, optimizer, 5)
    with optimizer.sampled_params(train=True):
        loss(model).backward()
    if by == "deepcopy":
        other, resumed = copy.deepcopy((model, optimizer))
    else:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        other = copy.deepcopy(model)
        resumed = IVON(other.parameters(), lr=9, ess=9)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in ((model, optimizer), (other, resumed)):
        torch.manual_seed(1)
        train(*pair, 5)
    assert torch.equal(flat(model), flat(other))
    assert torch.equal(optimizer.posterior().precision, resumed.posterior().precision)


def test_frozen_weights_get_no_noise_and_unused_ones_follow_the_prior():
    frozen, unused, used = (
        nn.Parameter(torch.ones(2), False),
        nn.Parameter(torch.ones(2)),
        nn.Parameter(torch.ones(2)),
    )
    optimizer = IVON([frozen, unused, used], lr=0.5, ess=10, weight_decay=0.1, beta2=1)
    with optimizer.sampled_params(train=True):
        assert frozen.tolist() == [1, 1]
        (used * frozen).sum().backward()
    optimizer.step()
    assert frozen.tolist() == [1, 1] and frozen not in optimizer.variances()
    assert unused.tolist() == pytest.approx([0.95, 0.95])


def test_sparse_gradients_equal_dense_ones():
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = nn.Embedding(5, 2, sparse=sparse)
        optimizer = IVON(table.parameters(), lr=0.1, ess=10)
        with optimizer.sampled_params(train=True):
            table(torch.tensor([1, 1, 3])).square().sum().backward()
        optimizer.step()
        results.append(flat(table))
    assert_close(*results)


def test_a_nan_step_changes_nothing_and_training_goes_on():
    model = network()
    optimizer = IVON(model.parameters(), lr=0.1, ess=50)
    before = optimizer.posterior()
    with optimizer.sampled_params(train=True):
        loss(model).backward()
        model[2].bias.grad[0] = math.inf
    with pytest.raises(FloatingPointError, match="not finite"):
        optimizer.step()
    assert torch.equal(optimizer.posterior().shift, before.shift)
    train(model, optimizer, 1)
    assert flat(model).isfinite().all() and not torch.equal(flat(model), flat(network()))


def test_calls_out_of_order_are_explained_and_keep_the_mean():
    model = network()
    optimizer = IVON(model.parameters(), lr=0.1, ess=50)
    loss(model).backward()
    with pytest.raises(ValueError, match="Nothing to step on"):
        optimizer.step()
    with pytest.raises(ValueError, match="No gradient"), optimizer.sampled_params(train=True):
        pass
    for call in (optimizer.step, optimizer.posterior, optimizer.sampled_params().__enter__):
        with pytest.raises(ValueError, match="inside `sampled_params`"), optimizer.sampled_params():
            call()
    assert torch.equal(flat(model), flat(network()))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1),
        ("ess", 0),
        ("ess", math.nan),
        ("hess_init", 0),
        ("beta1", 1),
        ("beta2", 2),
        ("clip_radius", 0),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        IVON([{"params": network().parameters(), name: value}], lr=0.1, ess=10)


def test_half_precision_and_unfit_priors_are_refused():
    with pytest.raises(ValueError, match="bfloat16"):
        IVON(network().bfloat16().parameters(), lr=0.1, ess=10)
    optimizer = IVON([nn.Parameter(torch.ones(2))], lr=0.1, ess=10)
    with pytest.raises(ValueError, match="diagonal over 2"):
        optimizer.set_prior(Site(torch.ones(2), torch.eye(2)))
    with pytest.raises(ValueError, match="negative precision"):
        optimizer.set_prior(Site(torch.ones(2), -torch.ones(2)))


@pytest.mark.parametrize("unscale", ["never", "inside", "after"])
def test_a_grad_scaler_changes_nothing_and_skips_an_overflow(unscale):
    plain, scaled = network().float(), network().float()
    x = torch.randn(6, 5)
    reference, optimizer = (IVON(m.parameters(), lr=0.1, ess=50, beta2=0.9) for m in (plain, scaled))
    scaler = torch.amp.GradScaler("cpu")
    for seed, factor in enumerate([1, math.inf, 1, 1]):
        torch.manual_seed(seed)
        with optimizer.sampled_params(train=True):
            scaler.scale(factor * scaled(x).square().mean()).backward()
            if unscale == "inside":
                scaler.unscale_(optimizer)
        if unscale == "after":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            torch.manual_seed(seed)
            reference.step(lambda: plain(x).square().mean().backward())
    assert_close(flat(scaled), flat(plain))
    assert_close(optimizer.posterior().precision, reference.posterior().precision)


def test_clipping_after_the_block_is_clipping_inside_it():
    def stepped(inside=lambda model: None, after=lambda model, optimizer: None):
        model = network()
        optimizer = IVON(model.parameters(), lr=0.1, ess=50, beta2=0.9)
        with optimizer.sampled_params(train=True):
            loss(model).backward()
            inside(model)
        after(model, optimizer)
        optimizer.step()
        return torch.stack([flat(model), optimizer.posterior().precision])

    def clip(model, optimizer=None):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    assert_close(stepped(after=clip), stepped(inside=clip), atol=0, rtol=0)
    assert not torch.allclose(stepped(after=clip), stepped())
    assert_close(stepped(after=lambda _, optimizer: optimizer.zero_grad(False)), stepped(), atol=0, rtol=0)


@pytest.mark.parametrize("change", ["clip", "unscale", "unscale inside"])
def test_changing_only_the_last_of_several_gradients_is_refused(change):
    model, scaler = network().float(), torch.amp.GradScaler("cpu", enabled=change != "clip")
    optimizer, before = IVON(model.parameters(), lr=0.1, ess=50), flat(model)
    for last in (False, True):
        with optimizer.sampled_params(train=True):
            scaler.scale(model(torch.ones(5)).sum()).backward()
            if last and change == "unscale inside":
                scaler.unscale_(optimizer)
    if change == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    elif change == "unscale":
        scaler.unscale_(optimizer)
    with pytest.raises(ValueError, match="several draws"):
        scaler.step(optimizer)
    assert torch.equal(flat(model), before)


def test_a_refused_step_leaves_no_scale_behind():
    steps = []
    for spoilt in (False, True):
        model, scaler = network().float(), torch.amp.GradScaler("cpu")
        optimizer = IVON(model.parameters(), lr=0.1, ess=50)
        scaler.scale(torch.ones(()))
        if spoilt:
            model(torch.ones(5)).sum().backward()
            with pytest.raises(ValueError, match="Nothing to step on"):
                scaler.step(optimizer)
        with optimizer.sampled_params(train=True):
            scaler.scale(model(torch.ones(5)).sum()).backward()
        scaler.step(optimizer)
        steps.append(flat(model))
    assert_close(*steps)


def test_another_optimisers_state_is_refused_before_it_does_harm():
    model = network()
    optimizer = IVON(model.parameters(), lr=0.1, ess=50)
    with pytest.raises(ValueError, match="not saved by clair_nb's IVON"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    for _ in range(2):
        optimizer.load_state_dict(IVON(model.parameters(), lr=0.1, ess=50).state_dict())
    train(model, optimizer, 1)


def test_a_model_frozen_after_training_does_not_pass_for_a_certain_one():
    model = network()
    optimizer = IVON(model.parameters(), lr=0.1, ess=50)
    model.requires_grad_(False)
    for call in (optimizer.variances, optimizer.posterior, optimizer.sampled_params().__enter__):
        with pytest.raises(ValueError, match="frozen"):
            call()
