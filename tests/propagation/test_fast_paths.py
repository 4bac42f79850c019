"The fused network, the full covariance and the C code under them, against the plain derivation."

import copy
import subprocess
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from clair_nb.continual.clair import AdaCLAIR
from clair_nb.continual.learners import GradientLearner
from clair_nb.continual.scenarios import Problem, Task
from clair_nb.core.devices import seeded
from clair_nb.experiments.speed import _PeakMemory
from clair_nb.propagation import _conv_pool, layers
from clair_nb.propagation._conv_pool import AtWinners, ConvPool, is_native
from clair_nb.propagation._full_covariance import full_moments
from clair_nb.propagation._fused import Fused
from clair_nb.propagation.networks import deterministic_network, paper_network

SMALL = (1, 8, 8)
compile_c = _conv_pool._compile.__wrapped__
without_avx512 = cache(compile_c)


def need_c():
    if not is_native(torch.zeros(1, *SMALL), torch.zeros(32, 1, 5, 5)):
        pytest.skip("needs AVX2 and a C compiler")


@pytest.fixture(params=["widest", "avx2", "pytorch"])
def route(request, monkeypatch):
    if request.param == "pytorch":
        monkeypatch.setenv("CLAIR_NB_NATIVE", "0")
        return
    need_c()
    if request.param == "avx2":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        monkeypatch.setattr(_conv_pool, "_compile", without_avx512)


def example(shape=SMALL, outputs=10, batch=5, **options):
    "A network with unequal variances, its fused twin, and images that are mostly blank."
    with seeded(2):
        plain = paper_network(shape, outputs, **options)
        for layer in layers.gaussian_layers(plain).values():
            nn.init.uniform_(layer.log_variance, -6, -3)
        x = torch.randn(batch, *shape) * (torch.rand(batch, *shape) < 0.3)
    return plain, Fused(*copy.deepcopy(plain)), x


def results(net, x, full):
    "The moments, and the gradients of a random combination of them."
    out = full_moments(net, x) if full else net(x)
    both = torch.cat([out.mean, out.cov.flatten(1) if full else out.var], 1)
    with seeded(3):
        upstream = torch.randn_like(both)
    return [both, *torch.autograd.grad(both, [*net.parameters()], upstream)]


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("per_weight", [False, True])
@pytest.mark.parametrize(("shape", "outputs", "kernels"), [((1, 28, 28), 10, 32), ((3, 7, 64), 3, 48)])
def test_the_fast_path_equals_the_derivation(route, full, per_weight, shape, outputs, kernels):
    plain, fast, x = example(shape, outputs, kernels=kernels, per_weight=per_weight)
    assert_close(results(fast, x, full), results(plain, x, full), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("batch", [1, 4, 19])
def test_any_batch_size_and_layout_will_do(route, full, batch):
    plain, fast, x = example(batch=batch)
    assert_close(results(fast, x.mT, full), results(plain, x.mT, full), atol=1e-4, rtol=1e-4)


def test_the_full_covariance_needs_a_quarter_of_the_factored_forms_memory():
    need_c()
    *nets, x = example((1, 28, 28), batch=16)
    peaks = []
    for net in nets:
        with _PeakMemory() as memory:
            results(net, x, full=True)
        peaks.append(memory.peak)
    assert peaks[1] < peaks[0] / 4


@pytest.mark.parametrize("full", [False, True])
def test_the_pytorch_route_never_reads_a_value(full):
    "A meta tensor has none, so what passes here would not wait for a GPU either."
    _, fast, x = example()
    assert all(t.is_meta for t in results(fast.to("meta"), x.to("meta"), full))


@pytest.mark.parametrize("full", [False, True])
def test_a_nan_in_one_image_shows_in_its_moments_only(route, full):
    _, fast, x = example((1, 28, 28))
    x[2, 0, 9, 9] = torch.nan
    assert results(fast, x, full)[0].isnan().any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("per_weight", [False, True])
def test_under_autocast_the_fused_network_is_the_plain_one(full, per_weight):
    plain, fast, x = example(per_weight=per_weight)
    with torch.autocast("cpu"):
        assert_close(results(fast, x, full), results(plain, x, full))


@pytest.mark.parametrize("learner", [GradientLearner(), AdaCLAIR(), AdaCLAIR(covariance="full")])
def test_a_learner_under_autocast_learns_the_same_to_half_precision(learner):
    x, y = example(batch=12)[2], torch.arange(12) % 10
    predictions = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled, cache_enabled=False):
            learner.start(Problem(SMALL, 10, "domain")).learn(Task(x, y, torch.ones(10).bool()))
            predictions.append(learner.predict(x).probabilities.float())
    assert_close(*predictions, atol=0.01, rtol=0)


@pytest.mark.parametrize("spoil", [torch.Tensor.bfloat16, lambda t: t[:-1], lambda t: t.to("meta")])
@pytest.mark.parametrize("name", ["bias", "winners"])
def test_c_never_sees_a_tensor_of_the_wrong_type_length_or_device(name, spoil):
    need_c()
    x, kernels, bias = torch.ones(2, *SMALL), torch.ones(32, 1, 5, 5), torch.ones(32)
    given = {"bias": bias, "winners": ConvPool.apply(x, kernels, bias)[1]}
    given[name] = spoil(given[name])
    with pytest.raises(ValueError, match=f"for {name}"):
        AtWinners.apply(x, kernels, *given.values())


def test_c_never_writes_to_a_copy():
    need_c()
    x, kernels, bias = torch.ones(2, *SMALL), torch.ones(32, 1, 5, 5), torch.ones(32)
    a, winners = ConvPool.apply(x, kernels, bias)
    with pytest.raises(ValueError, match="writes to out"):
        _conv_pool.call("conv_pool.c", "at_winners", x, kernels, bias, winners, a.mT, kernels=32)


@pytest.mark.parametrize("full", [False, True])
def test_autocast_around_the_backward_pass_alone_is_harmless(full):
    need_c()
    _, fast, x = example()
    loss = (full_moments(fast, x) if full else fast(x)).var.sum()
    expected = torch.autograd.grad(loss, fast[4].weight, retain_graph=True)
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(loss, fast[4].weight), expected)


@pytest.mark.parametrize("build", [paper_network, deterministic_network])
def test_an_image_of_another_size_is_an_error(build):
    with pytest.raises((ValueError, RuntimeError), match=r"needs|shapes"):
        Fused(*build((1, 28, 28)))(torch.rand(2, *SMALL))


@pytest.mark.parametrize("broken", ["conv_pool.c", "variance.c", "full_covariance.c"])
def test_when_one_file_does_not_compile_pytorch_takes_over(monkeypatch, broken):
    need_c()
    working = _conv_pool._compile

    def fail(command, **_):
        raise subprocess.CalledProcessError(1, command)

    def compile_or_fail(source, *sizes):
        with monkeypatch.context() as patch:
            if source == broken:
                patch.setattr(subprocess, "run", fail)
            return (compile_c if source == broken else working)(source, *sizes)

    monkeypatch.setattr(_conv_pool, "_compile", compile_or_fail)
    plain, fast, x = example()
    with pytest.warns(UserWarning, match=broken):
        assert_close(results(fast, x, True), results(plain, x, True), atol=1e-4, rtol=1e-4)


def test_a_wrong_number_of_channels_is_an_error_and_not_a_wild_read():
    with pytest.raises(RuntimeError, match="channels"):
        Fused(*paper_network((3, 28, 28)))(torch.rand(2, 1, 28, 28))


def test_a_slice_or_an_extension_of_the_fast_network_means_what_it_says():
    net, x = Fused(*paper_network((1, 8, 8))), torch.rand(2, 1, 8, 8)
    assert net[:4](x).mean.shape == (2, 128)
    assert_close(net.append(layers.Softmax())(x).mean.sum(1), torch.ones(2))
