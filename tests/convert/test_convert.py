"""`convert` equals the original at zero variance, agrees with sampling, and skips nothing."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision import models

from clair_nb.continual.clair import AdaCLAIR, MasCLAIR, PlaCLAIR
from clair_nb.continual.scenarios import Problem, Task
from clair_nb.convert import convert, linearise
from clair_nb.ivon import IVON
from clair_nb.propagation.factored import FactoredMoments
from clair_nb.propagation.layers import gaussian_layers, sampling
from clair_nb.propagation.moment_rules import adaptive_avg_pool2d_moments, avg_pool2d_moments
from clair_nb.propagation.moments import Moments
from clair_nb.propagation.networks import deterministic_network


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Net(nn.Module):
    """Runs `function(self, x)` with a few layers to hand."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.head = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=1), nn.Linear(72, 3)
        self.drop = nn.Dropout(0.5)
        self.register_buffer("scale", torch.rand(2, 1, 1) + 0.5)
        self.function = function

    def forward(self, x, mask=None):
        return self.function(self, x) if mask is None else x * mask


def with_statistics(model, x):
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = 1.0
                for p in module.parameters():
                    p.uniform_(0.5, 1.5)
        model.train()(x.clone())
    return model.eval()


def overwritten_skip(m, x):
    skip = out = m.a(x)
    out += m.b(out)
    return out + skip


def discarded_result(m, x):
    out = m.a(x)
    out.relu_()
    return m.b(out)


def overwritten_view(m, x):
    out = m.a(x)
    flat = out.flatten(1)
    out.relu_()
    return flat


def unpacked_shape(m, x):
    out = m.a(x)
    n, c, h, w = out.shape
    features = c
    features *= h * w  # leaves `c` alone
    return m.head(out.permute(0, 2, 3, 1).contiguous().view(n, features)) / c


SUPPORTED = {
    "grouped circular": lambda: nn.Conv2d(2, 4, (3, 5), padding=(1, 2), groups=2, padding_mode="circular"),
    "same, dilated": lambda: nn.Conv2d(2, 3, (2, 3), padding="same", dilation=(1, 2), padding_mode="reflect"),
    "bare linear": lambda: nn.Linear(6, 3, bias=False),
    "bare batch norm": lambda: nn.BatchNorm2d(2),
    "nested": lambda: nn.Sequential(
        nn.Sequential(
            nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3, affine=False)), nn.SiLU(True)
        ),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.Dropout2d(),
        nn.MaxPool2d(3, 1, 1),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.Flatten(),
        nn.Linear(36, 5),
        nn.BatchNorm1d(5),
        nn.LeakyReLU(0.2),
        nn.Identity(),
        nn.GELU("tanh"),
        nn.ReLU6(),
        nn.Tanh(),
        nn.Sigmoid(),
        nn.Softmax(dim=1),
    ),
    "functions": lambda: Net(
        lambda m, x: m.head(F.dropout(torch.relu(m.a(x)), 0.3, m.training).view(x.size(0), -1))
    ),
    "constants": lambda: Net(lambda m, x: (1 - m.a((x - 0.5) / m.scale) * m.scale.sqrt() / 3).mean((2, 3))),
    "cat": lambda: Net(lambda m, x: torch.cat([x, m.a(x) - m.b(x)], dim=1)),
    "overwritten skip": lambda: Net(overwritten_skip),
    "discarded result": lambda: Net(discarded_result),
    "vector to column": lambda: Net(lambda m, x: m.a(x).mean((1, 2, 3)).view(-1, 1)),
    "unpacked shape": lambda: Net(unpacked_shape),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_equals_the_original_at_zero_variance(name):
    x = torch.randn(5, 2, 6, 6).double()
    model = with_statistics(SUPPORTED[name]().double(), x)
    net = convert(model, 0.0, example=x, correlations=False)
    for out in (net(x), net(Moments.certain(x)), copy.deepcopy(net)(x)):
        assert_close(out.mean, model(x))
        assert not out.var.any()
    with sampling(net):
        assert_close(net(x), model(x))


@pytest.mark.parametrize("build", [models.resnet18, models.mobilenet_v2])
@torch.no_grad()
def test_torchvision_networks_convert_with_every_weight(build):
    x = torch.randn(4, 3, 40, 40)
    model = with_statistics(build(num_classes=7), x)
    net = convert(model, 1e-8, correlations=False)
    out = net(x)
    assert_close(out.mean, model(x), rtol=1e-2, atol=1e-3)
    assert (out.var > 0).all() and out.var.isfinite().all()
    assert sum(g.means.numel() for g in gaussian_layers(net).values()) == sum(
        p.numel() for p in model.parameters()
    )
    assert model.state_dict().keys() <= net.state_dict().keys()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.LSTM(2, 2), r"`model` \(LSTM\)"),
        (lambda: nn.Sequential(nn.Sequential(nn.Conv3d(2, 2, 1))), r"`0.0` \(Conv3d\)"),
        (lambda: nn.Sequential(nn.Linear(6, 2), nn.LogSoftmax(1)), r"`log_softmax` in `1` \(LogSoftmax\)"),
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.AlphaDropout()), "AlphaDropout"),
        (
            lambda: nn.Sequential(nn.Linear(6, 6), nn.MaxPool2d(2, return_indices=True)),
            "max_pool2d_with_indices",
        ),
        (lambda: nn.Sequential(type("Mine", (nn.Linear,), {})(2, 2)), r"\(Mine\).*subclass of `nn.Linear`"),
        (lambda: nn.BatchNorm1d(2, track_running_stats=False), "no running statistics"),
        (lambda: nn.LazyLinear(2), "no weights yet"),
        (lambda: nn.utils.spectral_norm(nn.Linear(2, 2)), "forward hook"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "ParametrizedLinear"),
        (lambda: convert(nn.Linear(2, 2), 0.1), "already"),
        (lambda: Net(lambda m, x: m.a(m.a(x))), "`a`.*used twice"),
        (lambda: Net(lambda m, x: m.a(x) * m.b(x)), "`mul`.*constant factor"),
        (lambda: Net(lambda m, x: 1 / m.a(x)), "`div`.*constant factor"),
        (lambda: nn.Sequential(nn.PReLU()), "uncertain parameter `weight`"),
        (lambda: Net(lambda m, x: torch.add(m.a(x), x, alpha=2)), "`add`.*alpha"),
        (lambda: Net(lambda m, x: F.dropout(m.a(x))), "`dropout`.*stays on"),
        (lambda: Net(lambda m, x: m.a(x).cumsum(1)), "`cumsum`.*linearise"),
        (lambda: Net(lambda m, x: x if m.a(x).sum((1, 2, 3))[0] else x), "`bool`"),
        (lambda: Net(overwritten_view), "since overwritten"),
    ],
)
def test_anything_else_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        convert(build(), 1e-4)(torch.randn(1, 2, 6, 6))


def test_an_example_catches_what_following_cannot_see():
    model = Net(lambda m, x: m.a(x) if type(m.a) is nn.Conv2d else m.b(x))
    with pytest.raises(ValueError, match="differs from the original"):
        convert(model, 1e-4, example=torch.randn(1, 2, 6, 6))


def test_the_original_and_the_global_generator_are_untouched():
    model, x = SUPPORTED["nested"]().train(), torch.randn(5, 2, 6, 6)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    net = convert(model, 1e-3, example=x)
    assert torch.equal(torch.get_rng_state(), random_state)
    buffers = copy.deepcopy(dict(net.named_buffers()))
    assert torch.equal(net(x).var, net(x).var)
    assert (net.eval()(x).var < net.train()(x).var).any()  # dropout adds variance in training only
    net(x).var.sum().backward()
    assert all(layer.log_variance.grad.any() for layer in gaussian_layers(net).values())
    torch.optim.SGD(net.parameters(), lr=1).step()
    assert_close(dict(net.named_buffers()), buffers)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


def test_an_ivon_posterior_carries_over_weight_for_weight():
    x = torch.randn(8, 3).double()
    model = with_statistics(
        nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double(), x
    )
    optimizer = IVON(model.parameters(), lr=0, ess=1e6)
    for p in optimizer.variances():
        optimizer.state[p]["hess"] = 10 ** (2 * torch.rand_like(p))
    slopes = torch.func.jacrev(lambda w: torch.func.functional_call(model, w, x))(
        dict(model.named_parameters())
    )
    variances = {name: optimizer.variances()[p] for name, p in model.named_parameters()}
    linearised = sum((slopes[name].square() * v).flatten(2).sum(2) for name, v in variances.items())
    for posterior in (optimizer, variances, optimizer.variances()):
        assert_close(convert(model, posterior)(x).var, linearised, rtol=1e-4, atol=0)
    per_unit = convert(model, optimizer, per_weight=False).get_submodule("0").log_variance.exp()
    assert_close(per_unit[:, 0], (variances["0.weight"].sum(1) + variances["0.bias"]) / 4)


def test_weights_outside_the_posterior_get_the_default_variance():
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2))
    optimizer = IVON(model.parameters(), lr=0.1, ess=100, weight_decay=0)
    (last,) = gaussian_layers(convert(model, optimizer)).values()
    assert_close(last.weights.variance, torch.full((2, 5), 0.01))
    first, last = gaussian_layers(convert(model, optimizer, default_variance=0.5)).values()
    assert_close(first.weights.variance, torch.full((4, 4), 0.5))
    assert_close(last.weights.variance, torch.full((2, 5), 0.01))
    assert not any(p.requires_grad for p in first.parameters())


def test_a_state_with_the_zero_variances_of_certain_layers_loads():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    net = convert(model, {"1.weight": 0.1})
    net.load_state_dict(net.state_dict() | {"0.log_variance": torch.zeros(4, 4).log()})
    with pytest.raises(RuntimeError, match="Unexpected key"):
        net.load_state_dict(net.state_dict() | {"0.log_variance": torch.zeros(4, 4)})


def test_a_saved_state_loads_into_a_fresh_conversion():
    x = torch.randn(5, 2, 6, 6)
    net, fresh = convert(with_statistics(SUPPORTED["nested"](), x), 0.01), convert(SUPPORTED["nested"](), 1.0)
    fresh.load_state_dict(net.state_dict())
    assert torch.equal(fresh(x).var, net(x).var)


def test_a_full_covariance_is_kept_or_refused_but_never_dropped():
    x = FactoredMoments.certain(torch.randn(1, 2, 6, 6))
    plain = nn.Sequential(
        nn.Conv2d(2, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(8, 3)
    )
    assert convert(plain, 1e-3)(x).cov[0, 0, 1] != 0
    deeper = nn.Sequential(plain[0], nn.Conv2d(2, 2, 3, padding=(1, 0)), nn.Flatten())
    found, expected = (make(deeper, {"0.weight": 1e-3}) for make in (convert, linearise))
    assert_close(found(x).var, expected(x.mean).var)
    with pytest.raises(ValueError, match="Average pooling.*diagonal mode only"):
        convert(nn.Sequential(plain[0], nn.AvgPool2d(2)), 1e-3)(x)


@pytest.mark.parametrize(
    ("posterior", "message"),
    [
        (-1.0, "not negative"),
        (float("nan"), "finite"),
        ({"wieght": 0.1}, "wieght"),
        ({"weight": torch.ones(3)}, r"`weight` has shape \(2, 3\)"),
        (IVON(nn.Linear(3, 2).parameters(), lr=0.1, ess=1), "none of this model's"),
        ({torch.ones(4): 0.1}, "no such parameters"),
        ("0.1", "must be a clair_nb IVON"),
    ],
)
def test_a_bad_posterior_is_explained(posterior, message):
    with pytest.raises(ValueError, match=message):
        convert(nn.Linear(3, 2), posterior)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.integers(4, 7), st.integers(2, 4), st.integers(1, 3), st.integers(0, 1), st.booleans(), st.booleans()
)
def test_pooled_variance_is_the_squared_jacobian_times_the_variance(side, kernel, stride, pad, ceil, include):
    x = Moments(*torch.rand(2, 1, 1, side, side + 1, dtype=torch.float64))
    basis = torch.eye(x.mean.numel(), dtype=torch.float64).view(-1, 1, side, side + 1)
    for rule, pool, arguments in [
        (avg_pool2d_moments, F.avg_pool2d, (kernel, stride, pad, ceil, include)),
        (avg_pool2d_moments, F.avg_pool2d, (kernel, stride, pad, ceil, include, 5)),
        (adaptive_avg_pool2d_moments, F.adaptive_avg_pool2d, ((kernel, 3 * stride),)),
    ]:
        expected = x.var.flatten() @ pool(basis, *arguments).flatten(1).square()
        assert_close(rule(x, *arguments).var.flatten(), expected)


@pytest.mark.parametrize("method", [PlaCLAIR, AdaCLAIR, MasCLAIR])
def test_a_converted_residual_network_goes_on_learning(method):
    x, y = torch.randn(64, 2, 6, 6), torch.arange(64) % 2
    old = x.clone()
    for data, channel in ((old, 1), (x, 0)):  # each task hides its label in another channel
        data[:, channel] += 2 * y[:, None, None] - 1
    model = nn.Sequential(
        models.resnet.BasicBlock(2, 2),
        nn.Conv2d(2, 8, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8, 2),
    )
    optimizer = IVON(model.parameters(), lr=0.3, ess=100, beta2=0.99)
    for _ in range(10):
        optimizer.step(lambda: F.cross_entropy(model(old), y).backward())
    learner = method(
        network=convert(model, optimizer),
        pretrained=True,
        lr=0.05,
        epochs=30,
        adaptive_weight=0.1,
        likelihood="categorical",
    )
    learner.start(Problem((2, 6, 6), 2, "domain")).learn(Task(x, y, torch.ones(2, dtype=torch.bool)))
    prediction = learner.predict(x)
    assert (model.eval()(x).argmax(1) == y).float().mean() < 0.8
    assert (prediction.probabilities.argmax(1) == y).float().mean() > 0.9
    assert (prediction.variance > 0).any()


def test_resnet18_goes_on_learning_with_its_frozen_layers_fixed():
    x, y = torch.randn(4, 3, 32, 32), torch.arange(4) % 2
    model = with_statistics(models.resnet18(num_classes=2), torch.randn(16, 3, 32, 32))
    for part in (model.layer2, model.layer3, model.layer4):
        part.requires_grad_(False)
    net = convert(model, IVON(model.parameters(), lr=0.1, ess=1e6), per_weight=False)
    learner = AdaCLAIR(network=net, pretrained=True, epochs=1).start(Problem((3, 32, 32), 2, "domain"))
    learner.learn(Task(x, y, torch.ones(2, dtype=torch.bool)))
    for name, before in net.named_parameters():
        if name.endswith("weight"):
            assert torch.equal(learner.net.get_parameter(name), before) != before.requires_grad, name
    assert learner.predict(x[:1]).variance.isfinite().all()


@pytest.mark.parametrize("variance", [np.float32(0.25), torch.tensor(0.25)])
def test_any_kind_of_number_is_one_variance(variance):
    assert_close(convert(nn.Linear(3, 2), variance).weights.variance, torch.full((2, 1), 0.25))


def test_an_example_checks_every_output():
    x = torch.randn(1, 2, 6, 6)
    out = convert(Net(lambda m, x: {"both": (m.a(x), m.b(x)), "none": None}), 1e-3, example=x)(x)
    assert all((part.var > 0).all() for part in out["both"])
    with pytest.raises(ValueError, match="differs from the original"):
        convert(Net(lambda m, x: (m.a(x), m.b(x) if type(m.b) is nn.Conv2d else x)), 1e-3, example=x)


def averaged(outputs=3):
    parts = nn.Conv2d(2, 4, 3), nn.ReLU(), models.resnet.BasicBlock(4, 4), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*parts, nn.Flatten(), nn.Linear(4, outputs)).eval()


@pytest.mark.parametrize(
    "build",
    [
        averaged,
        SUPPORTED["nested"],
        lambda: nn.Sequential(nn.Flatten(), *(m for n in (72, 9, 9) for m in (nn.Linear(n, 9), nn.Tanh()))),
        lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(72, 9), nn.ReLU(), nn.Linear(9, 2)
        ),  # one pass is exact
        lambda: nn.Sequential(nn.Linear(6, 2), nn.Flatten(), nn.Linear(24, 2)),  # positions share weights
        lambda: Net(lambda m, x: (h := m.head(x.flatten(1))) + h.relu()),
        lambda: Net(lambda m, x: m.head(x.flatten(1).repeat(2, 1)).view(2, -1, 3).sum(0)),
        lambda: Net(lambda m, x: m.a(x.sub_(1)).mean((2, 3))),
    ],
)
def test_the_default_variance_is_that_of_linearise(build):
    model, x = build().double().eval(), torch.rand(3, 2, 6, 6).double()
    net, expected = convert(model, 1e-9), linearise(model, 1e-9)(x.clone())
    assert_close(net(x).var, expected.var, rtol=1e-4, atol=1e-18)
    with torch.inference_mode():
        assert_close(net(x).var, expected.var, rtol=1e-4, atol=1e-18)


@pytest.mark.parametrize(
    ("build", "noise"),
    [
        (lambda: averaged(200), 0),  # too many outputs for a backward pass each
        (lambda: Net(lambda m, x: m.a(x).mean((0, 2, 3))), 0),  # a bag of rows
        (lambda: Net(lambda m, x: (h := m.a(x).mean((2, 3))) + h.sum(0, keepdim=True)), 0),
        (averaged, 1e-7),
    ],
)
def test_random_directions_serve_where_linearise_cannot(build, noise):
    net, x = convert(build().double(), 1e-9), torch.rand(2, 2, 6, 6).double()
    with torch.no_grad(), sampling(net):
        sampled = torch.stack([net(x + noise**0.5 * torch.randn_like(x)) for _ in range(200)]).var(0)
    state = torch.get_rng_state()
    with torch.inference_mode():
        ratio = net(Moments(x, torch.full_like(x, noise))).var / sampled
    assert ratio.min() > 0.5 and ratio.max() < 2 and torch.equal(torch.get_rng_state(), state)


def test_one_pass_stays_for_training_for_the_papers_network_and_on_request():
    model, x = averaged(), torch.rand(2, 2, 12, 12)
    net, quick = (convert(model, 1e-6, correlations=each) for each in (True, False))
    assert (net(x).var > 1.1 * quick(x).var).all()
    assert_close(pickle.loads(pickle.dumps(net))(x).var, net(x).var)
    for each in (net, quick):
        each(x).var.sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (net, quick)))
    assert torch.equal(net.train()(x).var, quick(x).var)
    paper = deterministic_network((2, 12, 12), kernels=3)
    assert torch.equal(convert(paper, 1e-3)(x).var, convert(paper, 1e-3, correlations=False)(x).var)


@pytest.mark.parametrize("build", [averaged, lambda: nn.Linear(6, 2)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_network_keeps_a_tiny_variance(build, dtype):
    model, x = build().to(dtype), torch.rand(2, 2, 6, 6).to(dtype)
    found, expected = convert(model, 1e-10)(x).var, convert(model.float(), 1e-10)(x.float()).var
    assert_close(found, expected, rtol=1e-4, atol=0)
    with torch.autocast("cpu", dtype):
        assert_close(convert(nn.Sequential(model), 1e-10)(x).var, expected, rtol=1e-4, atol=0)


@torch.no_grad()
def test_dropped_correlations_are_all_that_a_residual_network_loses():
    x = torch.rand(1, 2, 6, 6).double()
    parts = (
        nn.Conv2d(2, 4, 3),
        nn.ReLU(),
        models.resnet.BasicBlock(4, 4),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    model = with_statistics(nn.Sequential(*parts).double(), x)
    net, centres = convert(model, 1e-10, correlations=False), {}

    def reflect(layer, _, out):  # keeps each entry's variance, and destroys its correlations
        centre = centres.setdefault(layer, out.clone())
        return out.where(torch.rand_like(out) < 0.5, 2 * centre - out)

    optimizer = IVON(model.parameters(), lr=0, ess=1e10, weight_decay=0)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            layer.register_forward_hook(reflect)
    model(x)
    draws = []
    for _ in range(600):
        with optimizer.sampled_params():
            draws.append(model(x))
    assert_close(torch.stack(draws).var(0), net(x).var, rtol=0.25, atol=0)
