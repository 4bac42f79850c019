"""Every learner in every scenario against a floor, on our networks and on other people's."""

import copy
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from torch import nn

from clair_nb.continual.clair import AdaCLAIR, MasCLAIR, PlaCLAIR
from clair_nb.continual.learners import GradientLearner
from clair_nb.continual.memory import FineTune, _non_negative
from clair_nb.continual.quadratic import add_penalty
from clair_nb.continual.scenarios import from_tasks, load_benchmark
from clair_nb.continual.task_loop import learn_tasks
from clair_nb.experiments.methods import METHODS
from clair_nb.propagation import layers
from clair_nb.sites import Site

pytestmark = pytest.mark.filterwarnings("ignore:.*forgets old classes")
GAUSSIAN = ("placlair", "adaclair", "masclair", "bbb", "vcl", "adaclair-replay")
DETERMINISTIC = ("finetune", "joint", "ewc", "laplace-propagation", "rwalk", "gem", "icarl", "replay", "ivon")
DETERMINISTIC += ("si", "lwf", "derpp", "kronecker")
QUICK = {"epochs": 4, "batch_size": 16, "lr": 0.02, "samples": 4, "fisher_examples": 8, "references": 8}


def quick(method, **settings):
    known = {field.name for field in fields(METHODS[method])}
    budget = QUICK | ({"epochs": 15, "lr": 0.2, "ess_per_example": 300} if method == "ivon" else {})
    return METHODS[method](**{name: value for name, value in (budget | settings).items() if name in known})


def two_tasks(inputs, scenario, rows=48, **options):
    """Each of four classes has its own pattern. `inputs` draws examples of given classes."""
    torch.manual_seed(0)
    y = torch.arange(rows) % 2
    sets = [[(inputs(y + 2 * t), y + 2 * t * (scenario != "domain")) for t in range(2)] for _ in range(2)]
    return from_tasks(*sets, scenario, **options)


def noisy(*shape):
    patterns = torch.randn(4, *shape, generator=torch.Generator().manual_seed(1))
    return lambda y: patterns[y] + 0.3 * torch.randn(len(y), *shape)


def tokens(y):
    return torch.randint(3, (len(y), 5)) + 3 * y[:, None]


def assert_clears_the_floor(learner, scenario):
    first, (old, new) = learn_tasks(learner, scenario, device="cpu")["accuracy"]
    assert first[0] >= 0.9
    if scenario.problem.scenario != "class" or learner.keeps_old_classes:
        assert min(old, new) >= 0.8
    else:  # as it declares, and as `learn_tasks` tells the user
        assert new >= 0.9 and old <= 0.2


@pytest.mark.parametrize("scenario", ["domain", "class", "task"])
@pytest.mark.parametrize("method", [*GAUSSIAN, *DETERMINISTIC, "exact"])
def test_every_learner_clears_the_floor_in_every_scenario(method, scenario):
    assert_clears_the_floor(
        quick(method, lr=0.1 if method == "ivon" else 0.004), two_tasks(noisy(1, 10, 10), scenario)
    )


class Recurrent(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.out, self.lstm = nn.Linear(12, outputs), nn.LSTM(6, 12, batch_first=True)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.out(self.lstm(x)[0].mean(1))


class Attention(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embed, self.out = nn.Embedding(12, 8), nn.Linear(8, outputs)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return SimpleNamespace(logits=self.out(self.block(self.embed(x)).mean(1)))


def lazy_signal(outputs):
    return nn.Sequential(nn.LazyConv1d(6, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(outputs)).double()


def channels_last(outputs):
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, outputs)
    )
    return net.to(memory_format=torch.channels_last)


THEIRS = {
    "recurrent": (Recurrent, noisy(4, 6)),
    "attention": (Attention, tokens),
    "lazy, in double precision": (lazy_signal, lambda y: noisy(3, 8)(y).double()),
    "channels last": (channels_last, noisy(3, 4, 4)),
}


@pytest.mark.parametrize("kind", THEIRS)
@pytest.mark.parametrize("method", DETERMINISTIC)
def test_a_module_that_trains_under_adam_works_with_every_deterministic_learner(method, kind):
    build, inputs = THEIRS[kind]
    slower = {"epochs": 6} if kind == "attention" and method != "ivon" else {}
    assert_clears_the_floor(quick(method, network=build, **slower), two_tasks(inputs, "task", as_is=True))


@pytest.mark.filterwarnings("ignore:.*did not learn")
def test_a_penalty_composes_into_any_learner():
    class Anchored(FineTune):
        def consolidate(self, task):
            self.kept["centre"] = nn.utils.parameters_to_vector(self.trained).detach()

        def regularise(self):
            if self.tasks:
                centre = self.kept["centre"]
                add_penalty(Site.around(centre, torch.full_like(centre, 2.0)), self.trained)

    class WrittenOut(Anchored):
        regularise = FineTune.regularise

        def loss(self, x, y):
            w = nn.utils.parameters_to_vector(self.trained)
            return super().loss(x, y) + (w - self.kept.get("centre", w)).square().sum()

    learners = Anchored(epochs=5), WrittenOut(epochs=5), FineTune(epochs=5)
    for learner in learners:
        learn_tasks(learner, two_tasks(noisy(6), "task"), device="cpu")
    anchored, written_out, free = (nn.utils.parameters_to_vector(each.trained) for each in learners)
    torch.testing.assert_close(anchored, written_out)
    assert not torch.allclose(anchored, free, atol=1e-4)


def test_a_kronecker_site_holds_the_logits_behind_a_softmax():
    layer, scenario = nn.Linear(6, 2), two_tasks(noisy(6), "domain")
    plain, squashed = (
        quick("kronecker", network=nn.Sequential(layer, *end)) for end in ([], [nn.Softmax(1)])
    )
    for learner in plain, squashed:
        learner.start(scenario.problem).learn(scenario.train[0])
    x = scenario.train[0].x
    expected = torch.block_diag(*[x.T @ x / len(x)] * 2, torch.eye(2))
    for learner in plain, squashed:
        torch.testing.assert_close(learner.site.matrix.dense(), expected)


def test_as_is_changes_neither_shape_nor_type():
    seen, x = set(), torch.arange(48, dtype=torch.uint8).view(4, 3, 4)

    class Notes(nn.Linear):
        def forward(self, x):
            seen.add((x.dtype, x.shape[1:]))
            return super().forward(x.flatten(1) / 48)

    pairs = [(x, [0, 0, 1, 1])] * 2
    for method in ("ewc", "gem", "icarl"):
        learn_tasks(
            quick(method, network=Notes(12, 2)), from_tasks(pairs, pairs, "domain", as_is=True), device="cpu"
        )
    assert seen == {(torch.uint8, (3, 4))}


def test_tokens_that_became_floats_get_advice():
    with pytest.raises(RuntimeError) as caught:
        learn_tasks(FineTune(network=Attention), two_tasks(tokens, "domain"), device="cpu")
    assert "as_is=True" in caught.value.__notes__[0]


class Heads(nn.Module):
    """Two layers of its own for each task."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2)) for _ in range(2)
        )
        self.body = nn.Linear(6, 8)

    def forward(self, x):
        return torch.cat([head(self.body(x)) for head in self.heads], 1).log_softmax(1)


def head(learner, t):
    if isinstance(learner.net, Heads):
        return torch.cat([p.detach().flatten() for p in learner.net.heads[t].parameters()])
    return torch.cat([p.detach()[2 * t : 2 * t + 2].flatten() for p in learner.net[-1].parameters()])


@pytest.mark.parametrize(
    ("method", "network"),
    [(method, None) for method in (*GAUSSIAN, *DETERMINISTIC)]
    + [(method, Heads) for method in DETERMINISTIC],
)
def test_idle_heads_never_move(method, network):
    scenario = two_tasks(noisy(6) if network else noisy(1, 6, 6), "task", rows=16)
    learner = quick(method, network=network, weight_decay=0.01).start(scenario.problem)
    states = [[head(learner, t) for t in range(2)]]
    for task in scenario.train:
        learner.learn(task)
        states.append([head(learner, t) for t in range(2)])
    moved = [[not torch.equal(a, b) for a, b in zip(*states[t : t + 2], strict=True)] for t in range(2)]
    assert moved == [[True, False], [learner.stores_examples, True]]


@pytest.mark.parametrize(
    "learner", [AdaCLAIR(adaptive_weight=1e4, kappa="twice"), MasCLAIR(layers="all", percentile=100)]
)
def test_a_new_head_is_free_however_firmly_the_rest_is_held(learner):
    learner.epochs, learner.batch_size, learner.lr, learner.clip = 6, 16, 0.005, float("inf")
    assert learn_tasks(learner, two_tasks(noisy(1, 10, 10), "task"), device="cpu")["accuracy"][-1] == [1, 1]


@pytest.mark.parametrize("method", DETERMINISTIC)
def test_batch_norm_trains_whatever_is_left_for_the_last_batch(method):
    scenario = two_tasks(noisy(6), "task", rows=33)
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))
    assert_clears_the_floor(quick(method, network=net, epochs=16), scenario)


@pytest.mark.parametrize(("norm", "expected"), [(nn.BatchNorm1d(2), [16, 17]), (nn.Identity(), [16, 16, 1])])
def test_a_lone_row_joins_the_batch_before_only_if_it_must(norm, expected):
    class Counts(GradientLearner):
        def step(self, optimizer, x, y):
            sizes.append(len(y))
            return super().step(optimizer, x, y)

    sizes, scenario = [], two_tasks(noisy(6), "domain", rows=33)
    learner = Counts(network=nn.Sequential(nn.Linear(6, 2), norm), epochs=1, batch_size=16)
    learner.start(scenario.problem).learn(scenario.train[0])
    assert sizes == expected


class Ending(nn.Module):
    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = copy.deepcopy(body), end

    def forward(self, x):
        return self.end(self.body(x))


def answers(method, network, scenario, **settings):
    learner = quick(method, network=network, epochs=1, **settings).start(scenario.problem)
    for task in scenario.train:
        learner.learn(task)
    return learner.predict(scenario.test[0].x)


FAMILIES = (
    "ewc",
    "icarl",
    "lwf",
    "derpp",
    "ivon",
    "adaclair",
    "vcl",
)  # each calls its network in its own way


@pytest.mark.parametrize("method", FAMILIES)
def test_whatever_follows_the_logits_changes_nothing(method):
    scenario, body = two_tasks(noisy(6), "domain", rows=16), nn.Linear(6, 2)
    expected = answers(method, Ending(body, lambda f: f), scenario)
    for end in (nn.Softmax(1), torch.sigmoid, lambda f: (f.new_zeros(()), f), lambda f: {"scores": f}):
        torch.testing.assert_close(answers(method, Ending(body, end), scenario), expected)
    single = nn.Linear(6, 1)
    found = [answers(method, Ending(single, end), scenario) for end in (nn.Sigmoid(), lambda f: f[:, 0])]
    torch.testing.assert_close(*found)


def test_a_binary_network_keeps_its_own_probabilities():
    scenario = two_tasks(noisy(6), "domain")
    learner = quick("finetune", network=nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), epochs=20, lr=0.2)
    learner.start(scenario.problem).learn(task := scenario.train[0])
    p = learner.predict(task.x).probabilities
    torch.testing.assert_close(p[:, 1:], learner.net(task.x))
    assert p.gather(1, task.y[:, None]).min() > 0.9


@pytest.mark.parametrize(
    ("method", "network"),
    [
        *((method, Ending(nn.Linear(6, 2), lambda f: f.log_softmax(1).exp())) for method in FAMILIES),
        ("placlair", nn.Sequential(nn.Sequential(layers.Linear(6, 2), layers.Softmax()))),
    ],
)
def test_probabilities_that_cannot_be_undone_are_refused(method, network):
    with pytest.raises(ValueError, match="logits are needed"):
        answers(method, network, two_tasks(noisy(6), "domain"))


@pytest.mark.parametrize("method", FAMILIES)
def test_any_precision_trains_as_float32_does(method):
    scenario = two_tasks(noisy(6), "domain", rows=16)
    half = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2)).bfloat16()
    expected = answers(method, copy.deepcopy(half).float(), scenario)
    with torch.autocast("cpu"):
        torch.testing.assert_close(answers(method, half, scenario), expected)
    double = answers(method, copy.deepcopy(half).double(), scenario).probabilities
    assert double.dtype == torch.float64 and half[0].weight.dtype == torch.bfloat16
    if method != "ivon":  # whose noise depends on the type
        torch.testing.assert_close(double.float(), expected.probabilities, atol=0.02, rtol=0)


@pytest.mark.parametrize("method", ["ewc", "adaclair", "vcl"])
@pytest.mark.parametrize("given", ["train", "eval"])
def test_every_batch_norm_learns_unless_it_is_frozen_or_set_apart(method, given):
    net = nn.Sequential(*(nn.BatchNorm1d(6) for _ in range(3)), nn.Linear(6, 2)).train(given == "train")
    net[1].requires_grad_(False)
    net[2].eval()
    scenario = two_tasks(noisy(6), "domain", rows=16)
    learner = quick(method, network=net, epochs=1).start(scenario.problem)
    learner.learn(scenario.train[0])
    moved = [bool(learner.state_dict()[f"net.{i}.running_mean"].any()) for i in range(3)]
    assert moved == [True, False, given == "eval"]


def test_a_learner_that_did_not_learn_says_so_and_why():
    scenario = load_benchmark("split-digits", limit=32)
    with pytest.warns(UserWarning, match="did not learn task 1 .* variances near 0.1.* variance=0.001"):
        learn_tasks(PlaCLAIR(variance=0.105, epochs=2, batch_size=4), scenario, device="cpu")
    with pytest.warns(UserWarning, match="did not learn .* change lr"):
        learn_tasks(FineTune(lr=1e-12, epochs=1), scenario, device="cpu")


@pytest.mark.parametrize("tasks", [1, 2, 4, 9, 19])
def test_gems_solver_agrees_with_scipy(tasks):
    torch.manual_seed(tasks)
    for _ in range(10):
        g, old = (
            torch.randn(60).double(),
            (torch.randn(tasks, 60) + 2 * torch.randn(tasks, 1) * torch.randn(60)).double(),
        )
        np.testing.assert_allclose(_non_negative(old @ old.T, -old @ g), nnls(old.T, -g)[0], atol=1e-9)
