"""Whatever a user's method holds between tasks is checkpointed and counted, or refused by name."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from clair_nb.continual.learners import GradientLearner
from clair_nb.continual.scenarios import from_tasks
from clair_nb.continual.task_loop import learn_tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*did not learn")
X = torch.randn(3, 16, 4, generator=torch.Generator().manual_seed(0))
TASKS = [(x, (x[:, t] > 0).long()) for t, x in enumerate(X)]
SCENARIO = from_tasks(TASKS, TASKS, "domain")


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout()), nn.Linear(5, 2))


@dataclass(kw_only=True)
class Distil(GradientLearner):
    def start(self, *args, **kwargs):
        super().start(*args, **kwargs)
        self.teachers, self.head, self.gain = [], self.net[1], nn.Parameter(torch.ones(()))
        self.probe = nn.Linear(5, 5)
        nn.init.eye_(self.probe.weight), nn.init.zeros_(self.probe.bias)
        self.trained += [self.gain, *self.probe.parameters()]
        return self

    def consolidate(self, task):
        self.teachers.append(copy.deepcopy(self.net).eval().requires_grad_(False))
        self._body = copy.deepcopy(self.net[0]).eval()
        self.kept["last"] = {"net": self.teachers[-1], 7: (task.x.mean(0), np.float32(0.5), "text")}
        self.kept["net.1.bias"] = self.head.bias.detach() + 1  # a name that the checkpoint also uses
        self.weight, self.centre = 1 + self.tasks, task.x.mean(0).numpy()

    def loss(self, x, y):
        loss = super().loss(self.gain * x, y)
        if not self.tasks:
            return loss
        shift, scale, _ = self.kept["last"][7]
        old = sum(teacher(x + shift) for teacher in self.teachers) + scale * self.kept["last"]["net"](x)
        features = self.probe(self.net[0](x - torch.from_numpy(self.centre)))
        return loss + self.weight * F.mse_loss(self.head(features), old) + F.mse_loss(features, self._body(x))


def stop(event):
    if event["task"] == 3:
        raise KeyboardInterrupt


def test_teachers_and_all_else_survive_a_resume_and_are_counted(tmp_path):
    whole, stopped, resumed = (Distil(network=network, epochs=3, lr=0.05) for _ in range(3))
    learn_tasks(whole, SCENARIO, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        learn_tasks(stopped, SCENARIO, device="cpu", out=tmp_path, callback=stop)
    learn_tasks(resumed, SCENARIO, device="cpu", out=tmp_path)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert sum(name.endswith("running_mean") for name in whole.state_dict()) == 6
    assert not any(p.requires_grad for teacher in resumed.teachers for p in teacher.parameters())


def test_what_cannot_be_restored_is_refused_by_name(tmp_path):
    class Generative(GradientLearner):
        def consolidate(self, task):
            self.generator = nn.Linear(3, 4)

    class Hoarding(GradientLearner):
        def consolidate(self, task):
            self.kept["task"] = task

    learn_tasks(Generative(epochs=1), SCENARIO, device="cpu", out=tmp_path / "first")
    with pytest.raises(ValueError, match="`self.generator` is a Linear.*Build it in `start`"):
        learn_tasks(Generative(epochs=1), SCENARIO, device="cpu", out=tmp_path / "first")
    with pytest.raises(ValueError, match=r"kept\['task'\] holds a Task"):
        learn_tasks(Hoarding(epochs=1), SCENARIO, device="cpu", out=tmp_path / "second")
