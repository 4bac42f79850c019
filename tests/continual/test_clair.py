"""The three CLAIR learners against the plain derivation."""

import copy

import pytest
import torch
from torch import nn

from clair_nb.continual.clair import AdaCLAIR
from clair_nb.continual.scenarios import from_tasks
from clair_nb.propagation.adaptive_kl import adaptive_kl, posterior_as_prior
from clair_nb.propagation.elbo import gaussian_nll, zero_mean_prior
from clair_nb.propagation.moments import softmax_moments


@pytest.mark.parametrize("per_weight", [False, True])
@pytest.mark.parametrize(("tasks", "kappa"), [(1, "once"), (2, "once"), (2, "twice")])
def test_the_fast_twin_has_the_gradient_of_the_plain_loss(per_weight, tasks, kappa):
    torch.manual_seed(0)
    x, y = torch.rand(12, 1, 10, 10), torch.arange(12) % 3
    scenario = from_tasks([(x, y)], [(x, y)], "domain")
    learner = AdaCLAIR(epochs=3, lr=0.01, per_weight=per_weight, kappa=kappa, kl_weight=30, adaptive_weight=2)
    learner.start(scenario.problem)
    for _ in range(tasks):
        prior = posterior_as_prior(learner.net) if learner.tasks else zero_mean_prior(learner.net)
        learner.learn(scenario.train[0])

    plain = nn.Sequential(*copy.deepcopy(learner.net)).double()
    plain.zero_grad(), learner.net.zero_grad()
    misfit = gaussian_nll(softmax_moments(plain(x.double())), y)
    (misfit + (30, 2)[tasks - 1] * adaptive_kl(plain, prior, kappa) / len(y)).backward()
    fast = learner.loss(x, y)
    fast.backward()
    learner.regularise()

    assert fast.item() == pytest.approx(misfit.item(), rel=1e-4)
    for ours, theirs in zip(learner.net.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-3 * theirs.grad.norm()
