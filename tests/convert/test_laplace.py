"""`laplace` against closed forms and `laplace-torch`, with batches of every form."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from clair_nb import laplace, linearise
from clair_nb.sites import curvature


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def classifier(classes=3):
    layers = OrderedDict(conv=nn.Conv1d(2, 3, 2), act=nn.Tanh(), flat=nn.Flatten(), fc=nn.Linear(9, classes))
    return nn.Sequential(layers).double(), torch.randn(40, 2, 4).double(), torch.randint(classes, (40,))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_laplace_torch_agrees(likelihood):
    oracle = pytest.importorskip("laplace")
    model, x, y = classifier()
    real = likelihood == "gaussian"
    loader = DataLoader(TensorDataset(x, torch.randn(40, 3).double() if real else y), 16)
    kind, noise = ("regression", 0.7) if real else ("classification", None)
    theirs = oracle.Laplace(model, kind, "all", "diag", prior_precision=2.0, sigma_noise=noise or 1.0)
    theirs.fit(loader)
    posterior = laplace(model, loader, likelihood=likelihood, prior_precision=2.0, noise=noise)
    assert_close(torch.cat([v.flatten() for v in posterior.values()]), theirs.posterior_variance)
    mean, covariance = theirs._glm_predictive_distribution(x)
    ours = linearise(model, posterior)(x)
    assert_close((ours.mean, ours.var), (mean, covariance.diagonal(dim1=1, dim2=2)))


@pytest.mark.parametrize("scale", [1, 30])
def test_the_prior_maximises_the_evidence_unless_the_loss_would_double(scale):
    model, x = nn.Linear(200, 2).double(), scale * torch.randn(30, 200).double()
    y = model(x).argmax(1)
    variances = laplace(model, [(x, y)])
    h = {name: block.values.view_as(variances[name]) for name, block in curvature(model, [x]).items()}
    delta = (1 / variances["bias"] - h["bias"])[0]
    gamma = sum((h[name] * variances[name]).sum() for name in h)
    assert_close(gamma, 2 * F.cross_entropy(model(x), y, reduction="sum"), rtol=1e-5, atol=0)
    assert gamma < delta * sum(p.square().sum() for p in model.parameters())  # the evidence alone is wider


def test_chosen_layers():
    model, x, y = classifier()
    whole = laplace(model, [(x, y)], prior_precision=1)
    for layers in "fc", ["fc"], model.fc, [model.fc], ["fc.weight", "fc.bias"]:
        found = laplace(model, [(x, y)], layers=layers, prior_precision=1)
        assert_close(found, {name: whole[name] for name in ("fc.weight", "fc.bias")})
    model.conv.requires_grad_(False)
    assert list(laplace(model, [(x, y)])) == ["fc.weight", "fc.bias"]
    assert_close(laplace(model.requires_grad_(False), [(x, y)], prior_precision=1), whole)


def test_batches_and_labels_of_every_form():
    model, x, y = classifier()
    expected = laplace(model, [(x, y)])
    forms = [
        zip(x.split(7), y.split(7), strict=True),
        [(x, y.int()[:, None])],
        [(x, F.one_hot(y).double())],
        [{"input": x, "labels": y}],
        [(torch.cat([x, x]), torch.cat([y, torch.full_like(y, -100)]))],
    ]
    for batches in forms:
        assert_close(laplace(model, batches), expected, rtol=1e-5, atol=0)


def test_one_logit_is_logistic_regression():
    model, x = nn.Linear(3, 1, bias=False).double(), torch.randn(3, 3).double()
    p = model(x).sigmoid().detach()
    found = laplace(model, [(x, torch.tensor([0.0, 1.0, 1.0]))], prior_precision=2)["weight"]
    assert_close(1 / found, 2 + (p * (1 - p)).T @ x.square())


def test_many_classes_are_probed_repeatably_and_leave_the_generator_alone():
    model, x, y = classifier(50)
    state = torch.get_rng_state()
    found = laplace(model, [(x, y)] * 10, prior_precision=1e-9)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(found, laplace(model, [(x, y)] * 10, prior_precision=1e-9), rtol=0, atol=0)
    for name, h in curvature(model, [x], probes=None).items():
        assert_close(0.1 / found[name].flatten(), h.values, rtol=0.15, atol=0)


def test_a_language_model_takes_hugging_faces_labels():
    hf = pytest.importorskip("transformers")
    config = hf.GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = hf.GPT2LMHeadModel(config), torch.tensor([[1, 2, 1, 0], [3, 3, 4, 5]])
    x, labels = {"input_ids": tokens, "attention_mask": tokens.sign()}, tokens.masked_fill(tokens == 0, -100)
    posterior = laplace(model, [hf.BatchEncoding(x | {"labels": labels})])
    assert_close(posterior, laplace(model, [(x, torch.tensor([[2, 1, -100, -100], [3, 4, 5, -100]]))]))
    assert posterior.keys() == dict(model.named_parameters()).keys()
    assert (linearise(model, posterior)(**x).var > 0).all()


def test_an_encoder_decoder_is_fed_its_shifted_labels():
    hf = pytest.importorskip("transformers")
    config = hf.T5Config(vocab_size=5, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    model, (tokens, labels) = hf.T5ForConditionalGeneration(config), torch.randint(1, 5, (2, 3, 3))
    x = {"input_ids": tokens, "decoder_input_ids": F.pad(labels[:, :-1], (1, 0))}
    assert_close(laplace(model, [{"input_ids": tokens, "labels": labels}]), laplace(model, [(x, labels)]))


@pytest.mark.parametrize("structure", ["diagonal", "kronecker"])
def test_inference_mode_changes_nothing_and_progress_counts_rows(structure, capsys):
    model, x, y = classifier()
    expected = linearise(model, laplace(model, [(x, y)], structure=structure))(x).var
    assert not capsys.readouterr().err
    with torch.inference_mode():
        posterior = laplace(model, [(x.clone(), y.clone())], structure=structure, progress=True)
        assert_close(linearise(model, posterior)(x).var, expected)
    assert "40 rows" in capsys.readouterr().err


X, Y, LAYER = torch.randn(4, 3), torch.tensor([0, 1, 2, 0]), nn.Linear(3, 3)
SOFTMAX = nn.Sequential(LAYER, nn.Softmax(1))


def unused_layer():
    model = nn.Identity()
    model.spare = LAYER
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: laplace(LAYER, []), "empty"),
        (lambda: laplace(LAYER, (X, Y)), "pair"),
        (lambda: laplace(LAYER, [(X, Y[1:])]), "4 rows"),
        (lambda: laplace(LAYER, [(X, Y + 1)]), "from 0 to 2, not 3"),
        (lambda: laplace(LAYER, [(X, Y + 0.5)]), "likelihood='gaussian'"),
        (lambda: laplace(LAYER, [(X, Y / 0)]), "targets hold a NaN"),
        (lambda: laplace(LAYER, [(X / 0, Y)]), "output holds a NaN"),
        (lambda: laplace(LAYER, [(X, Y)], likelihood="gaussian"), r"targets of shape \(3,\)"),
        (lambda: laplace(LAYER, [(X, Y)], likelihood="regression"), "categorical, gaussian"),
        (lambda: laplace(LAYER, [(X, Y)], prior_precision=0), "prior_precision must"),
        (lambda: laplace(LAYER, [(X, Y)], noise=1), "belongs to"),
        (lambda: laplace(SOFTMAX, [(X, Y)], layers="head"), r"no layer 'head'.*\['0'\]"),
        (lambda: laplace(LAYER, [(X, Y)], layers=[]), "empty"),
        (lambda: laplace(LAYER, [{"input": X, "target": Y}]), r"'labels', but has only \['input', 'target'"),
        (lambda: laplace(LAYER, [(X, Y)], structure="full"), "diagonal, kronecker"),
        (lambda: laplace(LAYER, [(X, Y)], probes=0), "probes must"),
        (lambda: laplace(nn.ReLU(), [(X, Y)]), "no parameters"),
        (lambda: laplace(unused_layer(), [(X, Y)]), "No prior can be chosen"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, FloatingPointError), match=message):
        call()
