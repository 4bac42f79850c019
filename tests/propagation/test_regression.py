"""The regression likelihood leads to Bayesian linear regression, and refuses shapes that broadcast."""

import pytest
import torch
from torch.testing import assert_close

from clair_nb.propagation.elbo import kl_divergence, zero_mean_prior
from clair_nb.propagation.layers import Linear
from clair_nb.propagation.moments import Moments
from clair_nb.propagation.regression import regression_nll


def test_the_elbo_is_stationary_at_the_mean_field_posterior_of_a_linear_model():
    torch.manual_seed(0)
    x, y, noise = torch.randn(30, 3).double(), torch.randn(30, 1).double(), 0.3
    precision = x.T @ x / noise + torch.eye(3)
    layer = Linear(3, 1, bias=False, per_weight=True).double()
    layer.weight.data = torch.linalg.solve(precision, x.T @ y / noise).T
    layer.log_variance.data = -precision.diag().log()[None]
    (len(x) * regression_nll(layer(x), y, noise) + kl_divergence(layer, zero_mean_prior(layer))).backward()
    for p in layer.parameters():
        assert_close(p.grad, torch.zeros_like(p), rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("targets", "noise", "message"),
    [
        (torch.zeros(4), 1.0, r"outputs' shape, \(4, 1\), not \(4,\)"),
        (torch.zeros(4, 1), torch.ones(4), r"noise must broadcast to \(4, 1\)"),
        (torch.zeros(4, 1), 0.0, "noise must be a positive number"),
    ],
)
def test_bad_input_is_refused(targets, noise, message):
    with pytest.raises(ValueError, match=message):
        regression_nll(Moments.certain(torch.zeros(4, 1)), targets, noise)
