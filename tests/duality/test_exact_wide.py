"""The exact posterior on wide features: order, storage, invariance, real photographs and bad input."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from clair_nb.continual.metrics import calibration_error
from clair_nb.continual.scenarios import Problem, Task, from_tasks, load_benchmark
from clair_nb.continual.task_loop import learn_tasks
from clair_nb.core.data import load_images
from clair_nb.duality._features import frequencies
from clair_nb.duality.exact_wide import ExactWide

ALL = torch.ones(3, dtype=torch.bool)
SHAPES = {"oriented": (1, 12, 9), "patches": (3, 40, 33), "raw": (5,)}
every_map = pytest.mark.parametrize("features", SHAPES)


def task(features, seed=0, n=30):
    y = torch.arange(n) % 3
    return Task(torch.rand(n, *SHAPES[features], generator=torch.Generator().manual_seed(seed)), y, ALL)


def started(features, seed=0, device="cpu", **settings):
    return ExactWide(**{"width": 37} | settings).start(Problem(SHAPES[features], 3, "class"), seed, device)


def taught(learner, *tasks):
    for each in tasks:
        learner.learn(each)
    return learner


@every_map
@settings(derandomize=True, deadline=None, database=None, max_examples=4)
@given(cut=st.integers(1, 29), width=st.integers(1, 60))
def test_any_cut_and_order_of_the_later_tasks_is_joint_training(features, cut, width):
    first, rest = task(features), task(features, 1)
    parts = [Task(rest.x[rows], rest.y[rows], ALL) for rows in (slice(cut, None), slice(cut))]
    joint, split = (taught(started(features, width=width), first, *later) for later in ([rest], parts))
    assert_close(
        split.predict(first.x).probabilities, joint.predict(first.x).probabilities, atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("features", ["oriented", "raw"])
def test_sites_add_when_no_feature_comes_from_data(features):
    a, b = task(features), task(features, 1)
    sites = [taught(started(features), *tasks).kept["gram"] for tasks in ([a], [b], [b, a])]
    assert_close(sites[0] + sites[1], sites[2])


@every_map
@pytest.mark.parametrize("rank", [None, 5])
def test_the_state_alone_restores_the_predictions(features, rank):
    data, before = task(features), torch.get_rng_state()
    learner, restored = taught(started(features, rank=rank), data), started(features, seed=7, rank=rank)
    restored.load_state_dict(learner.state_dict())
    assert_close(restored.predict(data.x), learner.predict(data.x), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ValueError, match="does not fit"):
        started(features, width=90, rank=rank).load_state_dict(learner.state_dict())


def test_a_stored_seed_keeps_its_meaning():
    normal = np.array([[1.76405235, 0.40015721], [0.97873798, 2.2408932]])  # NumPy's first draws from seed 0
    omega = frequencies(2, 2, seed=0).double().numpy()
    assert_close(omega[:, 0], normal[:, 0], atol=1e-6, rtol=0)
    assert_close(omega[:, 1], np.array([-0.48515, 0.87443]) * np.hypot(*normal[:, 1]), atol=1e-4, rtol=0)


def test_patches_see_no_difference_in_a_mirror():
    data = task("patches")
    learner = taught(started("patches"), data)
    assert_close(learner.predict(data.x.flip(3)), learner.predict(data.x), atol=1e-3, rtol=1e-3)


def test_a_megabyte_learns_the_digits(tmp_path):
    result = learn_tasks(ExactWide(width=694), load_benchmark("split-digits", "class"), 0, "cpu", tmp_path)
    assert result["metrics"]["final_accuracy"] > 0.985
    assert (tmp_path / "checkpoint.safetensors").stat().st_size <= 1_000_000


@pytest.mark.filterwarnings("ignore:.*did not learn")
def test_patches_beat_pixels_on_real_photographs(data_dir):
    if not (data_dir / "cifar10-sample.tar.gz").exists():
        pytest.skip("needs the CIFAR-10 sample")
    x, y, test_x, test_y = load_images("cifar10-sample")

    def tasks(x, y, n):
        rows = torch.arange(len(y)).view(10, -1)[:, :n].reshape(5, -1)
        return [(x[each], y[each]) for each in rows]

    scenario, scores = from_tasks(tasks(x, y, 150), tasks(test_x, test_y, 30)), {}
    for features in ("auto", "raw"):
        learner = ExactWide(features=features, width=360, ridge=0.1)
        scores[features] = learn_tasks(learner, scenario, device="cpu")["metrics"]["final_accuracy"]
    assert scores["auto"] > max(0.45, scores["raw"] + 0.1)


def errors_of_both_read_outs(learner, x, y, learnt):
    classes = int(y.max()) + 1
    learner.start(Problem(x.shape[1:], classes, "class"))
    learner.learn(Task(x[:learnt], y[:learnt], torch.ones(classes, dtype=torch.bool)))
    default, learner.read_out = learner.predict(x[learnt:]).probabilities, "student"
    student = learner.predict(x[learnt:]).probabilities
    assert torch.equal(default.argmax(1), student.argmax(1))
    return calibration_error(default, y[learnt:]), calibration_error(student, y[learnt:])


def test_real_images_get_the_same_answers_with_an_honest_confidence(data_dir):
    x, y, _, _ = load_images("fashion-mnist")
    default, student = errors_of_both_read_outs(ExactWide(width=500), x[:6000], y[:6000], 4000)
    assert default < 0.05 < student


@pytest.mark.parametrize(("classes", "most"), [(5, 0.05), (60, 0.25)])  # the second is the manual's limit
def test_overlapping_classes_are_less_overconfident_than_the_student(classes, most):
    generator, y = torch.Generator().manual_seed(0), torch.arange(9000) % classes
    x = torch.randn(classes, 12, generator=generator)[y] * 0.7 + torch.randn(9000, 12, generator=generator)
    default, student = errors_of_both_read_outs(ExactWide(width=200, lengthscale=1.5), x, y, 6000)
    assert default < min(most, 0.7 * student)


@every_map
def test_a_refused_task_leaves_no_trace(features):
    learner, spoilt = started(features), task(features, n=1100)
    spoilt.x[-1] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        learner.learn(spoilt)
    assert_close(taught(learner, task(features)).kept, taught(started(features), task(features)).kept)


@pytest.mark.parametrize(
    ("shape", "given", "message"),
    [
        ((5,), {"features": "patches"}, "needs images"),
        ((32, 32, 3), {}, "Put the channels first"),
        ((3, 224, 224), {"features": "raw"}, "at most 20,000"),
        ((5,), {"features": "sift"}, "features must be one of"),
        ((5,), {"width": 10**6}, "width must be"),
        ((5,), {"lengthscale": 0}, "lengthscale must be"),
    ],
)
def test_a_mistake_is_named_before_any_training(shape, given, message):
    with pytest.raises(ValueError, match=message):
        ExactWide(**given).start(Problem(shape, 3, "class"))


def test_blank_images_give_no_dictionary():
    data = task("patches")
    with pytest.raises(ValueError, match="blank"):
        started("patches").learn(Task(torch.full_like(data.x, 0.3), data.y, ALL))
