"""Each forward rule gives the squared Jacobian times the variance, with uncertain or frozen weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from clair_nb.convert import convert
from clair_nb.propagation._following import Followed, gaussian_copy
from clair_nb.propagation.elbo import kl_divergence, zero_mean_prior
from clair_nb.propagation.layers import sampling
from clair_nb.propagation.mask import variance_mask
from clair_nb.propagation.moments import Moments


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def filled(module):
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    return module.double().eval()


STEPS = {
    "conv1d": lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1, dilation=2, groups=2),
    "conv1d, same": lambda: nn.Conv1d(4, 2, 3, padding="same", padding_mode="circular", bias=False),
    "conv2d": lambda: nn.Sequential(Call(lambda x: x.unsqueeze(1)), nn.Conv2d(1, 2, 3, padding=1)),
    "linear": lambda: nn.Linear(9, 2),
    "layer norm": lambda: nn.LayerNorm(9),
    "layer norm, no bias": lambda: nn.LayerNorm(9, eps=0.1, bias=False),
    "layer norm, two dimensions": lambda: nn.LayerNorm((4, 9)),
    "layer norm, no weights": lambda: nn.LayerNorm(9, elementwise_affine=False),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "max pool": lambda: nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True),
    "max pool, default stride": lambda: Call(lambda x: F.max_pool1d(x, 2)),
    "average pool": lambda: nn.AvgPool1d(3, 2, 1, True, False),
    "average pool, default stride": lambda: Call(lambda x: F.avg_pool1d(x, kernel_size=2)),
    "adaptive average": lambda: nn.AdaptiveAvgPool1d(4),
    "adaptive max": lambda: nn.AdaptiveMaxPool1d(2),
    "adaptive max, 2-D": lambda: nn.AdaptiveMaxPool2d((2, 3)),
    "causal padding": lambda: nn.ConstantPad1d((2, 0), 1.5),
    "index": lambda: Call(lambda x: x[:, -1, ::2]),
    "sum": lambda: Call(lambda x: x.sum(1, keepdim=True)),
    "softmax": lambda: nn.Softmax(1),
    "arithmetic": lambda: Call(lambda x: 1 - 2 * (-x).clone().to(x.dtype) / 3),
}


def linearised(model, x, variances):
    def run(weights, x):
        return torch.func.functional_call(model, weights, x)

    weights = {name: p.detach() for name, p in model.named_parameters()}
    by_weight, by_input = torch.func.jacrev(run, (0, 1))(weights, x.mean)
    pairs = [(by_input, x.var), *((by_weight[name], v) for name, v in variances.items())]
    return sum(torch.tensordot(slope.square(), v, v.ndim) for slope, v in pairs)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_its_linearisation(name):
    model = filled(nn.Sequential(STEPS[name]()))
    x = Moments(torch.randn(2, 4, 9).double(), 1e-9 * torch.rand(2, 4, 9).double())
    variances = {key: 1e-9 * torch.rand_like(p) for key, p in model.named_parameters()}
    out = convert(model, variances, correlations=False)(x)
    assert_close(out.mean, model(x.mean))
    assert_close(out.var, linearised(model, x, variances), rtol=1e-6, atol=1e-20)


@pytest.mark.parametrize("name", STEPS)
def test_a_followed_step_with_frozen_weights_is_its_linearisation(name):
    model = filled(nn.Sequential(nn.BatchNorm1d(4), STEPS[name]().requires_grad_(False)))
    x = torch.randn(2, 4, 9).double()
    net = gaussian_copy(model, 1e-3, per_weight=False).eval()
    assert isinstance(net, Followed)
    assert_close(net(x).mean, model(x))
    assert_close(net(x).var, linearised(model[1], net.get_submodule("0")(x), {}))


@pytest.mark.parametrize("per_weight", [False, True])
@pytest.mark.parametrize(
    "name", ["conv1d", "layer norm", "layer norm, no bias", "layer norm, two dimensions"]
)
def test_a_new_twin_is_sampled_and_regularised_weight_for_weight(name, per_weight):
    layer, x = filled(STEPS[name]()), torch.randn(1, 4, 9).double()
    net = gaussian_copy(layer, 0.01, per_weight)
    net.log_variance.data.uniform_(-5, -1)
    with torch.no_grad(), sampling(net):
        draws = torch.stack([net(x) for _ in range(1500)])
    assert_close(draws.var(0), net(x).var, rtol=0.2, atol=0)
    normal = torch.distributions.Normal
    q = normal(net.means, (net.log_variance / 2).exp())
    assert q.mean.numel() == sum(p.numel() for p in layer.parameters())
    assert_close(
        kl_divergence(net, zero_mean_prior(net)), torch.distributions.kl_divergence(q, normal(0, 1)).sum()
    )
    assert_close(copy.deepcopy(net)(x).var, net(x).var)


def test_the_mask_counts_1d_convolutions_as_kernels():
    net = gaussian_copy(nn.Sequential(nn.Conv1d(2, 3, 3), nn.LayerNorm(4)), 1e-3, per_weight=False)
    assert list(variance_mask(net, layers="kernels")) == ["0"]
