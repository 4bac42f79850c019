"""The exact last layer, and compact memory."""

import math
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from clair_nb.continual.scenarios import Problem, Task, load_benchmark
from clair_nb.continual.task_loop import learn_tasks
from clair_nb.core.storage import read_tensors
from clair_nb.duality import _features
from clair_nb.duality.compact_memory import CompactMemory
from clair_nb.duality.exact import Exact, _expand

PROBLEM, ALL = Problem((6,), 3, "class"), torch.ones(3, dtype=torch.bool)
KEPT = {"full": Exact(kernels=2), "low_rank": Exact(kernels=2, rank=3), "memory": CompactMemory(size=2)}


def blobs(seed, n=90, classes=3):
    y = torch.arange(n) % classes
    return torch.randn(n, 6, generator=torch.Generator().manual_seed(seed)) + 2 * torch.eye(6)[y], y


def trained(learner, *parts):
    learner.start(PROBLEM)
    for x, y in parts:
        learner.learn(Task(x, y, ALL))
    return learner


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(0, 999), st.integers(1, 90), st.sampled_from([None, 7, 50]))
def test_any_order_and_batching_equals_one_fit(seed, batch, rank):
    x, y = blobs(seed)
    order = torch.randperm(90, generator=torch.Generator().manual_seed(seed))
    order = order[y[order].argsort(stable=True)]  # so that classes arrive one at a time
    pieces = trained(Exact(rank=rank), *((x[rows], y[rows]) for rows in order.split(batch)))
    assert_close(pieces.predict(x), trained(Exact(), (x, y)).predict(x), atol=1e-4, rtol=1e-3)


def test_compression_keeps_the_mean_and_the_residual():
    x, y = blobs(0)
    full, small = trained(Exact(), (x, y)), trained(Exact(rank=2), (x, y))
    assert_close(small.predict(x).probabilities.argmax(1), full.predict(x).probabilities.argmax(1))
    gram = _expand(small.kept, small.ridge)
    precision, phi = gram[:7, :7] + small.ridge * torch.eye(7), small.features(x).double()
    assert_close(torch.linalg.solve(precision, gram[:7, 7:]), full._solved().mean, atol=1e-6, rtol=0)
    _, leverage = small._regress(small.features(x))
    assert_close(leverage, (phi @ precision.inverse() * phi).sum(1))


@pytest.mark.parametrize("kind", ["domain", "class", "task"])
@pytest.mark.parametrize(
    "learner", [Exact(kernels=4), Exact(kernels=2, rank=30), CompactMemory(iterations=20)]
)
def test_every_scenario_is_learnt(kind, learner):
    scenario = load_benchmark("split-digits", kind)
    result = learn_tasks(learner, scenario, device="cpu")
    assert result["metrics"]["final_accuracy"] > (0.9 if isinstance(learner, Exact) else 0.8)
    first = scenario.test[0]
    assert not learner.predict(first.x, first.outputs).probabilities[:, ~first.outputs].any()


def test_the_state_does_not_grow_and_meets_the_stated_sizes():
    x, y = blobs(0)
    once, often = trained(Exact(), (x[:3], y[:3])), trained(Exact(), *[(x, y)] * 3)
    assert [t.shape for t in once.state_dict().values()] == [t.shape for t in often.state_dict().values()]
    assert once.kept["gram"].nbytes == 4 * (10 * 11 // 2)


def test_variance_is_higher_away_from_the_data():
    x, y = blobs(0)
    learner = trained(Exact(), (x, y))
    assert learner.predict(x + 20).variance.min() > learner.predict(x).variance.max()


def pictures():
    y = torch.arange(24) % 3
    return (
        (torch.arange(24 * 3 * 8 * 9).view(24, 3, 8, 9) ** 2 % 251) * (y + 1).view(-1, 1, 1, 1) // 3
    ).byte(), y


def test_the_kernels_are_applied_in_full_precision(monkeypatch):
    events, convolve = [], torch.nn.functional.conv2d

    @contextmanager
    def repeatable(device):
        events.append("without TF32")
        yield
        events.append("as before")

    monkeypatch.setattr(_features, "repeatable", repeatable)
    monkeypatch.setattr(_features.F, "conv2d", lambda *given: events.append("convolve") or convolve(*given))
    Exact(kernels=2).start(Problem((3, 8, 9), 3, "class")).features(pictures()[0])
    assert events == ["without TF32", "convolve", "as before"]


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_state_predicts_and_learns_on(name):
    tensors, _ = read_tensors(Path(__file__).parents[1] / "fixtures/exact-v1.safetensors", "states", 1)
    state = {key.partition(".")[2]: value for key, value in tensors.items() if key.startswith(f"{name}.")}
    expected, (x, y) = state.pop("expected"), pictures()
    learner = KEPT[name].start(Problem((3, 8, 9), 3, "class"), seed=99)  # other kernels, until it is loaded
    learner.load_state_dict(state)
    assert_close(learner.predict(x).probabilities, expected, atol=1e-3, rtol=0)
    for _ in range(3):  # contrary evidence must outweigh the kept state
        learner.learn(Task(x, 0 * y, ALL))
    assert learner.predict(x).probabilities[:, 0].mean() > expected[:, 0].mean() + 0.2


@pytest.mark.parametrize("learner", [Exact(), Exact(rank=2), CompactMemory()])
def test_bad_input_is_named_and_loses_nothing(learner):
    x, y = blobs(0)
    with pytest.raises(ValueError, match="not learnt"):
        trained(learner).predict(x)
    before, random = trained(learner, (x, y)).predict(x), torch.get_rng_state()
    with pytest.raises(ValueError, match="NaN"):
        learner.learn(Task(x.index_fill(0, torch.tensor(5), math.nan), y, ALL))
    with pytest.raises(ValueError, match="shape"):
        learner.learn(Task(x[:, :5], y, ALL))
    with pytest.raises(FloatingPointError, match="inputs"):
        learner.learn(Task(1e30 * x, y, ALL))
    assert_close(learner.predict(x), before, atol=0, rtol=0)
    assert learner.predict(x[:0]).probabilities.shape == (0, 3)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("learner", "shape", "words"),
    [
        (Exact(rank=0), (6,), "rank"),
        (Exact(rank=2.5), (6,), "rank"),
        (Exact(kernels=2.5), (6,), "kernels"),
        (CompactMemory(size=2.5), (6,), "size"),
        (Exact(ridge=math.nan), (6,), "ridge"),
        (Exact(blur=-1), (6,), "blur"),
        (Exact(), (1, 5, 5), "6 x 6"),
        (Exact(), (3, 224, 224), "limit of 20,000"),
        (CompactMemory(size=0), (6,), "size"),
    ],
)
def test_bad_settings_are_refused_at_the_start(learner, shape, words):
    with pytest.raises(ValueError, match=words):
        learner.start(Problem(shape, 3, "class"))


def test_a_state_of_the_other_kind_is_refused():
    with pytest.raises(ValueError, match="rank=2"):
        trained(Exact(rank=2)).load_state_dict(trained(Exact(), blobs(0)).state_dict())


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (Exact(kernels=2), Exact(kernels=3)),
        (Exact(kernels=2, rank=3), Exact(kernels=2)),
        (Exact(kernels=2), CompactMemory()),
        (CompactMemory(size=2), Exact()),
    ],
)
def test_another_learners_state_is_refused(saver, loader):
    problem = Problem((3, 8, 9), 3, "class")
    saver.start(problem).learn(Task(*pictures(), ALL))
    with pytest.raises(ValueError, match="does not fit"):
        loader.start(problem).load_state_dict(saver.state_dict())
    loader.load_state_dict(loader.state_dict())  # its own fits, even before the first task


@pytest.mark.parametrize("learner", [Exact(), CompactMemory()])
@pytest.mark.parametrize("outputs", [~ALL, ALL[:2], torch.arange(3)])
def test_a_bad_mask_of_outputs_is_refused(learner, outputs):
    x, y = blobs(0)
    with pytest.raises(ValueError, match="3 booleans"):
        trained(learner, (x, y)).predict(x, outputs)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_first_task_of_compact_memory_is_logistic_regression(classes):
    x, y = blobs(1, classes=classes)
    learner = CompactMemory(size=4, delta=0.5, iterations=200).start(Problem((6,), classes, "class"))
    learner.learn(Task(x, y, ALL[:classes]))
    padded = torch.cat([x, torch.ones(90, 1)], 1).double()
    oracle = LogisticRegression(C=2, fit_intercept=False, tol=1e-10).fit(padded, y).predict_proba(padded)
    assert_close(learner.predict(x).probabilities, torch.tensor(oracle).float(), atol=1e-3, rtol=0)
    assert_close(learner.kept["vectors"].norm(dim=1), torch.ones(4))


@pytest.mark.parametrize("size", [1, 30, 500])
def test_a_memory_larger_than_the_features_or_the_task_stays_finite(size):
    learner = trained(CompactMemory(size=size), blobs(0), blobs(1))
    x, y = blobs(2)
    assert len(learner.kept["weights"]) == 2 * min(size, 90)
    assert (learner.predict(x).probabilities.argmax(1) == y).float().mean() > 0.75
