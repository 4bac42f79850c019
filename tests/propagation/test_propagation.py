"""Propagation on random architectures, against torch.nn, autograd, sampling and the dense reference.

Also the mistakes that the derived functions and the learners built on them must refuse.
"""

import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, jacrev
from torch.testing import assert_close

from clair_nb.continual.clair import PlaCLAIR
from clair_nb.continual.fisher import fisher_diagonal
from clair_nb.continual.metrics import auroc, calibration_error, negative_log_likelihood
from clair_nb.continual.scenarios import Problem, Task
from clair_nb.core.devices import seeded
from clair_nb.experiments.methods import METHODS
from clair_nb.experiments.speed import _PeakMemory
from clair_nb.propagation import layers
from clair_nb.propagation.covariance import DenseMoments
from clair_nb.propagation.elbo import categorical_nll, gaussian_nll, kl_divergence, zero_mean_prior
from clair_nb.propagation.factored import FactoredMoments
from clair_nb.propagation.mask import frozen
from clair_nb.propagation.moments import Moments, Weights
from clair_nb.propagation.networks import paper_network
from clair_nb.sites import Site

quick = settings(max_examples=25, deadline=None, derandomize=True)
pairs = st.tuples(st.integers(1, 2), st.integers(1, 2))
convolutions = st.fixed_dictionaries(
    {
        "kernel_size": st.tuples(st.integers(1, 3), st.integers(1, 3)),
        "stride": pairs,
        "dilation": pairs,
        "padding": st.sampled_from([0, (1, 2), "same"]),
        "padding_mode": st.sampled_from(["zeros", "circular", "reflect", "replicate"]),
        "groups": st.sampled_from([1, 2]),
        "bias": st.booleans(),
    }
)


def build(library, conv, activation, depth, **gaussian):
    front = [library.Conv2d(2, 4, **conv, **gaussian), getattr(library, activation)()]
    front += [library.MaxPool2d(2, stride=1)]
    front += [library.Conv2d(4, 2, 2, padding=1, groups=2, **gaussian)] * (depth - 1) + [library.Flatten()]
    out = nn.Sequential(*front)(torch.zeros(1, 2, 7, 8))
    width = (out.mean if isinstance(out, Moments) else out).shape[1]
    back = [
        library.Linear(width, 4, **gaussian),
        library.Tanh(),
        library.Linear(4, 3, bias=False, **gaussian),
    ]
    return nn.Sequential(*front, *back).double()


@quick
@given(convolutions, st.sampled_from(["ReLU", "Tanh", "Sigmoid"]), st.integers(1, 2), st.booleans())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_small_variance_gives_the_twins_mean_and_autograds_covariance(conv, activation, depth, per_weight):
    assume(conv["padding"] != "same" or conv["stride"] == (1, 1))
    with seeded(0):
        net = build(layers, conv, activation, depth, per_weight=per_weight)
        twin, x = build(nn, conv, activation, depth), torch.randn(2, 2, 7, 8).double()
        for layer in layers.gaussian_layers(net).values():
            nn.init.uniform_(layer.log_variance, -24, -22)
    twin.load_state_dict(net.state_dict(), strict=False)

    slopes = jacrev(lambda weights: functional_call(twin, weights, x))(dict(twin.named_parameters()))
    expected = 0
    for name, slope in slopes.items():
        index, kind = name.split(".")
        variance = getattr(net[int(index)].weights, f"{kind}_var").flatten()
        expected = expected + slope.flatten(2) * variance @ slope.flatten(2).mT
    assert_close(net(x).mean, twin(x))
    for kind in (DenseMoments, FactoredMoments):
        out = net(kind.certain(x))
        assert_close(out.mean, twin(x))
        assert_close(out.cov / expected.max(), expected / expected.max(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", [DenseMoments, FactoredMoments])
@pytest.mark.parametrize(
    "after",
    [
        lambda: [],
        lambda: [layers.ReLU()],
        lambda: [layers.Tanh()],
        lambda: [layers.Sigmoid()],
        lambda: [layers.MaxPool2d(2)],
        lambda: [layers.Conv2d(2, 2, 2, variance=1e-9)],
        lambda: [layers.Flatten(), layers.Softmax()],
        lambda: [layers.Flatten(), layers.Linear(24, 3, variance=1e-9)],
    ],
)
def test_each_layer_agrees_with_sampled_weights(kind, after):
    n = 20_000
    with seeded(1), torch.no_grad():
        net = nn.Sequential(layers.Conv2d(1, 2, (3, 2), variance=1e-9), *after()).double()
        x = torch.randn(1, 1, 5, 5).double()
        with layers.sampling(net):
            draws = torch.vmap(net, randomness="different")(x.expand(n, *x.shape)).flatten(1)
        out = net(kind.certain(x))
    cov = (out.dense() if isinstance(out, FactoredMoments) else out).cov[0]
    error = ((cov.diag()[:, None] * cov.diag() + cov.square()) / n).sqrt()
    assert ((draws.T.cov() - cov).abs() <= 5 * error + 1e-25).all()


def test_the_papers_network_never_builds_the_large_matrix():
    net = paper_network()
    with torch.no_grad(), _PeakMemory() as memory:
        assert net(FactoredMoments.certain(torch.rand(1, 1, 28, 28))).cov.shape == (1, 10, 10)
    assert memory.peak < 4608**2 * 4 / 10


def test_every_nested_variance_gets_a_gradient():
    net = nn.Sequential(*[nn.Sequential(nn.Sequential(layers.Linear(2, 2))) for _ in range(3)])
    kl_divergence(net, zero_mean_prior(net)).backward()
    assert all(layer.log_variance.grad.abs().min() > 0 for layer in layers.gaussian_layers(net).values())


def test_a_network_with_no_linear_layer_keeps_its_correlations():
    with seeded(3):
        net = nn.Sequential(layers.Conv2d(1, 1, 3, variance=0.1), layers.Flatten())
        x, y = torch.rand(4, 1, 3, 5), torch.tensor([0, 1, 2, 0])
    expected = categorical_nll(net(DenseMoments.certain(x)), y)
    assert_close(categorical_nll(net(FactoredMoments.certain(x)), y), expected)
    learner = PlaCLAIR(network=net, covariance="full", likelihood="categorical")
    assert_close(learner.start(Problem((1, 3, 5), 3, "domain")).loss(x, y), expected)


P, Y = torch.full((4, 2), 0.5), torch.tensor([0, 1, 1, 0])


def taught(learner):
    learner.start(Problem((2,), 2, "domain")).learn(Task(P, Y, torch.ones(2).bool()))
    return learner


def freeze(mask):
    net = nn.Sequential(layers.Linear(2, 2))
    with frozen(net, mask, torch.optim.SGD(net.parameters())):
        pass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Weights(P, Y, P).weight_var, "needs shape"),  # no column for the bias
        (lambda: DenseMoments(P, torch.ones(4, 2, 3)), "covariance of this mean"),
        (lambda: layers.MaxPool2d(2)(Moments.certain(torch.ones(2, 4, 4))), "batch"),
        (lambda: layers.Conv2d(2, 2, 3)(DenseMoments.certain(torch.ones(2, 4, 4))), "batch"),
        (lambda: layers.Conv2d(2, 2, 3)(FactoredMoments.certain(torch.ones(2, 4, 4))), "batch"),
        (lambda: gaussian_nll(Moments(P, P), Y[:2]), "one class per example"),
        (lambda: gaussian_nll(Moments(P, P), Y, floor=-1), "floor"),
        (lambda: freeze({"other": torch.ones(2, 1).bool()}), "does not fit"),
        (lambda: freeze({"0": torch.ones(2, 2).bool()}), "does not fit"),
        (lambda: negative_log_likelihood(P, Y[:2]), "labels"),
        (lambda: negative_log_likelihood(P.log(), Y), "softmax"),
        (lambda: calibration_error(P, Y[:1]), "labels"),
        (lambda: calibration_error(P[:0], Y[:0]), "labels"),
        (lambda: calibration_error(P, Y, bins=0), "bins"),
        (lambda: auroc(P, P), "vectors"),
        (lambda: auroc(P[0], P[0, :0]), "vectors"),
        (lambda: Site(P[0], P[0]).energy(P), "over weights"),
        (lambda: Site(P[0], P[0]).gradient(P[0, :1]), "over weights"),
        (lambda: fisher_diagonal(nn.Linear(2, 2), P[:0]), "one example"),
        (lambda: fisher_diagonal(nn.Linear(2, 2), P, torch.tensor([0, 1])), "boolean"),
        (lambda: taught(PlaCLAIR(network=nn.Sequential(layers.Linear(2, 2), layers.Softmax()))), "logits"),
    ],
)
def test_a_mistake_is_named_rather_than_given_a_number(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_sites_are_not_multiplied():
    with pytest.raises(TypeError, match="add them"):
        Site(P[0], P[0]) * Site(P[0], P[0])


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("placlair", "kl_weight", -1.0),
        ("placlair", "floor", float("nan")),
        ("placlair", "covariance", "dense"),
        ("adaclair", "adaptive_weight", -1.0),
        ("masclair", "prior_variance", 0.0),
        ("vcl", "kappa", "thrice"),
        ("bbb", "samples", 1),
        ("ewc", "strength", -1.0),
        ("ewc", "fisher_examples", 0),
        ("laplace-propagation", "prior_precision", -1.0),
        ("rwalk", "momentum", 1.0),
        ("rwalk", "epsilon", 0.0),
        ("replay", "memory", -1),
        ("gem", "memory", 0),
        ("gem", "references", 0),
        ("icarl", "memory", 0),
        ("icarl", "temperature", -1.0),
        ("adaclair-replay", "repeats", 0),
        ("adaclair-replay", "likelihood", "poisson"),
    ],
)
def test_a_setting_out_of_range_is_refused_before_training(method, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        METHODS[method](**{name: value})


@pytest.mark.parametrize("method", ["adaclair", "vcl"])
def test_weight_decay_shrinks_the_means_and_does_not_raise_the_variances(method):
    plain, decayed = (taught(METHODS[method](weight_decay=decay)).net[0] for decay in (0.0, 10.0))
    assert decayed.weight.norm() < plain.weight.norm()
    torch.testing.assert_close(decayed.log_variance, plain.log_variance, rtol=0.002, atol=0)


@pytest.mark.parametrize("method", ["adaclair", "vcl", "ewc"])
def test_a_trained_learner_can_be_pickled(method):
    learner = taught(METHODS[method]())
    assert_close(pickle.loads(pickle.dumps(learner)).predict(P), learner.predict(P))
