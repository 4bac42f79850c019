"""IVON's step on a device that must not be waited for."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from clair_nb import ivon
from clair_nb.ivon import IVON


def setup(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).to(device, torch.float64)
    return model, IVON(model.parameters(), lr=0.1, ess=50, beta2=0.9)


def step(model, optimizer, factor=1.0, scaler=None, seed=0):
    torch.manual_seed(seed)
    with optimizer.sampled_params(train=True):
        loss = factor * model(torch.ones_like(model[0].weight)).square().mean()
        (scaler.scale(loss) if scaler else loss).backward()
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()


@pytest.fixture
def late(monkeypatch):
    """Treat the CPU as a device whose news never arrives unless it is waited for."""
    monkeypatch.setattr(IVON, "_reads_at_once", ())
    monkeypatch.setattr(ivon._Alarm, "send", lambda self: None)


def test_a_step_reads_nothing_from_the_device(late):
    model, optimizer = setup("meta")  # it holds no values, so any read raises
    for _ in range(2):
        step(model, optimizer)
    optimizer.grad_scale, optimizer.found_inf = torch.ones(2, device="meta")  # as a GradScaler sets them
    step(model, optimizer)
    assert all(state["step"].is_meta for state in optimizer.state.values())


@pytest.mark.parametrize("scaled", [False, True])
def test_the_device_takes_and_skips_the_steps_that_the_cpu_does(late, scaled):
    (model, optimizer), (reference, at_once) = setup(), setup()
    at_once._reads_at_once, scaler = ("cpu",), torch.amp.GradScaler("cpu") if scaled else None
    for seed, factor in enumerate([math.inf, 1, math.nan, 1, 1]):
        step(model, optimizer, factor, scaler, seed)
        if factor == 1:
            step(reference, at_once, seed=seed)
    if not scaled:  # a scaler's overflow is no error
        with pytest.raises(FloatingPointError, match="an earlier step was not taken"):
            optimizer.posterior()
    assert_close(model.state_dict(), reference.state_dict(), atol=1e-14, rtol=0)
    assert_close(optimizer.state_dict()["state"], at_once.state_dict()["state"], atol=1e-14, rtol=0)


@pytest.mark.parametrize(
    "read", [IVON.variances, IVON.state_dict, copy.deepcopy, lambda o: o.sampled_params().__enter__()]
)
def test_a_refused_step_is_reported_before_the_posterior_is_used(late, read):
    model, optimizer = setup()
    step(model, optimizer, math.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        read(optimizer)
    assert optimizer.posterior().shift.isfinite().all()


def test_a_step_reports_news_that_has_arrived(monkeypatch):
    monkeypatch.setattr(IVON, "_reads_at_once", ())
    with pytest.raises(FloatingPointError, match="not finite"):
        step(*setup(), math.nan)


@pytest.mark.cuda
def test_a_gpu_is_never_waited_for_and_hides_no_nan():
    model, optimizer = setup("cuda")
    step(model, optimizer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for seed in range(3):
            step(model, optimizer, seed=seed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FloatingPointError, match="not finite"):
        step(model, optimizer, math.nan)
        torch.cuda.synchronize()
        step(model, optimizer, math.nan)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
