"""Label noise and online smoothing. The identities are checked on the notebook's page."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from clair_nb.duality.label_smoothing import OnlineLabelSmoothing, label_noise
from clair_nb.ivon import IVON


def test_one_draws_spread_is_the_linearised_formula_and_the_model_is_untouched():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(), nn.Linear(5, 4)
    ).double()
    optimizer, x = IVON(model.parameters(), lr=0.1, ess=1e6, weight_decay=0), torch.randn(6, 3).double()
    before = copy.deepcopy(model.state_dict())
    noise = label_noise(model, optimizer, x, draws=1500)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())

    model.eval()
    probabilities = lambda w: torch.func.functional_call(model, w, x).softmax(1)  # noqa: E731
    slopes = torch.func.jacrev(probabilities)(dict(model.named_parameters()))
    linearised = (sum(slope.square().flatten(2).sum(2) for slope in slopes.values()) / 1e6).sqrt()
    assert_close(noise.std, linearised, rtol=0.08, atol=0)


def test_a_single_logit_gives_the_gradient_identity_of_logistic_regression():
    torch.manual_seed(0)
    model, x, y = nn.Linear(3, 1).double(), torch.randn(9, 3).double(), torch.rand(9, 1).round().double()
    optimizer = IVON(model.parameters(), lr=0.1, ess=1)

    def gradient(labels):
        return torch.autograd.grad(F.binary_cross_entropy_with_logits(model(x), labels), model.weight)[0]

    torch.manual_seed(1)
    expected = gradient(y + label_noise(model, optimizer, x, draws=5).mean)
    torch.manual_seed(1)
    for _ in range(5):
        with optimizer.sampled_params():
            expected -= gradient(y) / 5
    assert expected.abs().max() < 1e-12


@pytest.mark.parametrize(("outputs", "ending"), [(3, nn.Softmax(1)), (1, nn.Sigmoid())])
def test_a_model_that_returns_probabilities_gets_the_noise_of_its_logits(outputs, ending):
    linear, x, found = nn.Linear(3, outputs), torch.randn(5, 3), []
    for model in (linear, nn.Sequential(linear, ending)):
        optimizer = IVON(model.parameters(), lr=0.1, ess=1, generator=torch.Generator().manual_seed(0))
        found.append(label_noise(model, optimizer, x, draws=3))
    assert_close(*found)


def test_online_smoothing_ignores_evaluation_and_resumes_mid_epoch():
    loss, resumed = OnlineLabelSmoothing(2), OnlineLabelSmoothing(2)
    loss(torch.tensor([[0.6, 0.4]]).log(), torch.tensor([0]))
    loss.eval()(torch.tensor([[0.9, 0.1]]).log(), torch.tensor([0]))
    resumed.load_state_dict(loss.state_dict())
    resumed.next_epoch()
    assert_close(resumed.soft_labels, torch.tensor([[0.6, 0.4], [0.5, 0.5]]))


def test_bad_input_is_explained():
    model = nn.Linear(2, 2)
    optimizer = IVON(model.parameters(), lr=0.1, ess=1)
    with pytest.raises(ValueError, match="draws must be"):
        label_noise(model, optimizer, torch.ones(1, 2), draws=1)
    with pytest.raises(ValueError, match="none of this model's"):
        label_noise(nn.Linear(2, 2), optimizer, torch.ones(1, 2))
    with pytest.raises(FloatingPointError):
        label_noise(model, optimizer, torch.full((1, 2), torch.nan))
    with pytest.raises(ValueError, match="rate must be"):
        OnlineLabelSmoothing(2, rate=2)
    with pytest.raises(ValueError, match="classes must be"):
        OnlineLabelSmoothing(0)
    with pytest.raises(TypeError, match="not Adam"):
        label_noise(model, torch.optim.Adam(model.parameters()), torch.ones(1, 2))


@pytest.mark.parametrize(
    ("columns", "labels", "words"),
    [(3, [0, 1], "`logits`"), (2, [0, 2], "`labels`"), (2, [0, -1], "`labels`"), (2, [0.0, 1.0], "`labels`")],
)
def test_online_smoothing_refuses_a_bad_batch_and_keeps_nothing_of_it(columns, labels, words):
    loss = OnlineLabelSmoothing(2)
    with pytest.raises(ValueError, match=words):
        loss(torch.eye(2, columns), torch.tensor(labels))
    assert_close(loss.state_dict(), OnlineLabelSmoothing(2).state_dict())
