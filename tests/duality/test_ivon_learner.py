"""IVON as a continual learner."""

import pytest
import torch
from torch.testing import assert_close

from clair_nb.continual.scenarios import load_benchmark
from clair_nb.duality.ivon_learner import IVONLearner


def test_resuming_from_its_state_equals_the_uninterrupted_run():
    scenario = load_benchmark("split-digits", limit=100)
    straight, resumed = (IVONLearner(epochs=2).start(scenario.problem) for _ in range(2))
    with pytest.raises(ValueError, match="not learnt"):
        _ = straight.posterior
    straight.learn(scenario.train[0])
    resumed.load_state_dict(straight.state_dict())
    first = straight.posterior
    for learner in (straight, resumed):
        learner.learn(scenario.train[1])
    assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
    assert straight.posterior.precision.median() > first.precision.median()
    assert_close(straight.posterior.mean, torch.cat([p.detach().flatten() for p in straight.trained]))
