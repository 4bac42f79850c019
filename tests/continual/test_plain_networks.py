"""CLAIR on a plain module, and with variances from curvature."""

import copy
import pickle
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.func import hessian
from transformers import BertConfig, BertForSequenceClassification

from clair_nb.continual.clair import AdaCLAIR, MasCLAIR, PlaCLAIR
from clair_nb.continual.scenarios import from_tasks
from clair_nb.continual.task_loop import learn_tasks
from clair_nb.continual.variational import BBB, VCL
from clair_nb.convert import convert
from clair_nb.experiments.methods import METHODS, make_learner
from clair_nb.propagation import layers
from clair_nb.propagation.moments import Moments
from clair_nb.propagation.networks import paper_network

QUICK = {"epochs": 5, "batch_size": 16, "lr": 0.01}


def two_tasks(*shape, scenario="task", rows=49):
    torch.manual_seed(0)
    y, patterns = (
        torch.arange(rows) % 2,
        torch.randn(4, *shape) + torch.randn(4, shape[0], *[1] * len(shape[1:])),
    )
    sets = [
        [
            (patterns[y + 2 * t] + 0.3 * torch.randn(rows, *shape), y + 2 * t * (scenario == "task"))
            for t in (0, 1)
        ]
        for _ in range(2)
    ]
    return from_tasks(*sets, scenario, as_is=True)


class Residual(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.head = nn.Linear(8, outputs)

    def forward(self, x):
        h = self.stem(x).relu()
        return self.head((h + self.norm(self.conv(h))).relu().mean((2, 3)))


def signal(outputs):
    return nn.Sequential(
        nn.Conv1d(3, 4, 3), nn.GELU(), nn.Flatten(), nn.LayerNorm(24), nn.Linear(24, outputs)
    )


def table(outputs):
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs)
    )


@pytest.mark.parametrize(("build", "shape"), [(Residual, (3, 5, 5)), (signal, (3, 8)), (table, (6,))])
@pytest.mark.parametrize("kind", [PlaCLAIR, AdaCLAIR, MasCLAIR, BBB, VCL])
def test_a_plain_module_learns_two_tasks_and_is_left_unchanged(kind, build, shape):
    scenario, module = two_tasks(*shape), build(4)
    before = copy.deepcopy(module.state_dict())
    shifted = build is table  # its batch norm sees the tasks' different means
    result = learn_tasks(kind(network=module, freeze_statistics=shifted, **QUICK), scenario, device="cpu")
    old, new = result["accuracy"][-1]
    assert new >= 0.9 and old >= (0.5 if kind in (PlaCLAIR, BBB) else 0.9)
    assert min(result["variance"][-1]) > 0
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_a_frozen_transformer_runs_under_an_uncertain_head(covariance):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertForSequenceClassification(
        BertConfig(vocab_size=4, num_labels=4, initializer_range=0.5, **sizes)
    )
    y = torch.arange(32) % 2
    pairs = [((y[:, None] + 2 * t).repeat(1, 3), y + 2 * t) for t in (0, 1)]
    scenario = from_tasks(pairs, pairs, "task", as_is=True)
    with pytest.raises(ValueError, match="word_embeddings.*requires_grad_"):
        learn_tasks(AdaCLAIR(network=model), scenario, device="cpu")
    model.bert.requires_grad_(False)
    learner = AdaCLAIR(network=model, covariance=covariance, epochs=20, lr=0.05)
    assert learn_tasks(learner, scenario, device="cpu")["accuracy"][-1] == [1, 1]


@pytest.mark.parametrize(("freeze", "pretrained"), [(False, False), (True, False), (True, True)])
def test_batch_norm_learns_its_statistics_until_they_are_frozen(freeze, pretrained):
    scenario = two_tasks(6)
    learner = AdaCLAIR(network=table, freeze_statistics=freeze, pretrained=pretrained, **QUICK)
    learner.start(scenario.problem)
    means = [learner.state_dict()["net.1.running_mean"]]
    for task in scenario.train:
        learner.learn(task)
        means.append(learner.state_dict()["net.1.running_mean"])
    assert [torch.equal(*means[:2]), torch.equal(*means[1:])] == [pretrained, freeze]


def test_a_checkpoint_and_a_pickle_go_on_as_the_learner_does():
    scenario = two_tasks(6)
    learner, restored = (AdaCLAIR(network=table, **QUICK).start(scenario.problem) for _ in range(2))
    learner.learn(scenario.train[0])
    restored.load_state_dict(learner.state_dict())
    for each in (pickle.loads(pickle.dumps(learner)), restored, learner)[::-1]:
        each.learn(scenario.train[1])
        torch.testing.assert_close(each.state_dict(), learner.state_dict(), atol=0, rtol=0)


def deep(outputs):
    hidden = (m for n in (6, 12, 12, 12) for m in (layers.Linear(n, 12, variance=1e-6), layers.Tanh()))
    return nn.Sequential(*hidden, layers.Linear(12, outputs, variance=1e-6))


@pytest.mark.parametrize(
    ("build", "shape"),
    [(Residual, (3, 9, 9)), (deep, (6,)), (lambda outputs: convert(Residual(outputs), 1e-6), (3, 9, 9))],
)
def test_the_predictive_variance_agrees_with_sampling(build, shape):
    scenario = two_tasks(*shape, rows=16)
    learner = AdaCLAIR(network=build, epochs=2, lr=0.01).start(scenario.problem)
    learner.learn(task := scenario.train[1])
    found = learner.predict(task.x)
    with torch.no_grad(), layers.sampling(learner.net.eval()):
        draws = torch.stack([learner.net(task.x)[:, task.outputs].double().softmax(1) for _ in range(200)])
    ratio = found.variance / draws.var(0)[:, 0]
    assert ratio.min() > 0.7 and ratio.max() < 1.4
    learner.correlations = False
    assert torch.equal((quick := learner.predict(task.x)).probabilities, found.probabilities)
    assert not torch.allclose(quick.variance, found.variance, rtol=0.1, atol=0)


def test_a_layer_that_takes_only_moments_keeps_its_one_pass():
    class Doubled(nn.Module):
        def forward(self, x):
            return Moments(2 * x.mean, 4 * x.var)

    learner = AdaCLAIR(network=nn.Sequential(layers.Linear(6, 4), Doubled()), **QUICK)
    assert min(learn_tasks(learner, two_tasks(6), device="cpu")["variance"][-1]) > 0


def test_weight_decay_leaves_the_variances_alone():
    scenario, net = two_tasks(3, scenario="domain"), layers.Linear(3, 2)
    plain, decayed = (BBB(network=net, epochs=1, weight_decay=d).start(scenario.problem) for d in (0, 1e3))
    for learner in (plain, decayed):
        learner.learn(scenario.train[0])
    assert torch.equal(plain.net.log_variance, decayed.net.log_variance)
    assert decayed.net.weight.abs().sum() < min(net.weight.abs().sum(), plain.net.weight.abs().sum())


def test_defaults_follow_the_network_and_never_replace_a_given_value():
    paper, plain = AdaCLAIR().settings(), AdaCLAIR(network=table(2))
    assert not [name for name in paper if "curvature" in name or name == "variances"]
    assert (plain.variances, plain.likelihood, plain.per_weight) == ("curvature", "categorical", True)
    assert replace(plain).settings() == plain.settings()
    assert AdaCLAIR(network=table, **{k: v for k, v in paper.items() if k != "network"}).variance == 1e-3
    assert AdaCLAIR(network=table, variances="adam").likelihood == "gaussian"
    ours = AdaCLAIR(network=paper_network).start(two_tasks(1, 6, 6).problem)
    assert ours.settings() | {"network": None} == paper

    @dataclass(kw_only=True)
    class Mine(AdaCLAIR):
        variance: float = 0.5

    assert Mine(network=table).variance == 0.5


def test_settings_tuned_for_adam_do_not_reach_other_variances():
    assert make_learner("adaclair", "split-mnist").kappa == "twice"
    assert make_learner("adaclair", "split-mnist", variances="curvature").kappa == "once"
    chosen = make_learner("adaclair", "permuted-mnist", network=table)
    assert chosen.settings() == AdaCLAIR(network=table).settings()


@pytest.mark.parametrize("per_weight", [False, True])
@pytest.mark.parametrize("method", ["placlair", "adaclair", "masclair", "vcl", "adaclair-replay"])
def test_each_task_adds_its_hessian_to_the_precisions(method, per_weight):
    scenario, settings = two_tasks(3, scenario="domain"), {"layers": "all"} if method == "masclair" else {}
    layer = layers.Linear(3, 2, bias=False, per_weight=per_weight)
    learner = METHODS[method](network=layer, variances="curvature", curvature_weight=70.0, **settings)
    learner.start(scenario.problem)
    precision = torch.full((2, 3), 1e3)
    for task in scenario.train:
        learner.learn(task)

        def loss(weight, task=task):
            return nn.functional.cross_entropy(task.x @ weight.T, task.y, reduction="sum")

        precision += 70 * hessian(loss)(learner.net.weight.detach()).view(6, 6).diag().view(2, 3)
    expected = precision if per_weight else precision.mean(1, keepdim=True)
    torch.testing.assert_close((-learner.net.log_variance).exp(), expected, rtol=1e-4, atol=0)


def test_a_sample_of_rows_and_of_directions_estimates_the_curvature():
    torch.manual_seed(0)
    pairs = [(torch.randn(2000, 3), torch.arange(2000) % 20)]
    scenario, module = from_tasks(pairs, pairs, "domain"), nn.Linear(3, 20, bias=False)
    learner = AdaCLAIR(network=module, epochs=1, curvature_examples=500).start(scenario.problem)
    learner.learn(task := scenario.train[0])
    p = (task.x @ learner.net.weight.detach().T).softmax(1)
    expected = 1 / learner.variance + learner.curvature_weight * (p * (1 - p)).T @ task.x.square()
    assert ((-learner.net.log_variance).exp() / expected).log().abs().mean() < 0.15
