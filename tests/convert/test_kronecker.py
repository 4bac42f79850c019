"""Kronecker curvature against curvlinops, laplace-torch and the exact matrix, on other people's networks."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from clair_nb import laplace, linearise
from clair_nb.convert import convert
from clair_nb.sites import Diagonal, Kronecker, LowRank, Site, curvature
from clair_nb.sites._inputs import input_factors

EXACT = {"rtol": 1e-8, "atol": 1e-10}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def small_cnn():
    convolutions = nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 4, 3, stride=3), nn.Tanh()
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    return model.double(), torch.randn(20, 2, 4, 4).double(), torch.randint(3, (20,))


def transformer(kind, pad=0):
    "A tiny model, a batch with padding, and the same batch with more."
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 6, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["max_position_embeddings"] = 8
    tokens = torch.tensor([[1, 2, 3, 0], [3, 5, 4, 5], [2, 1, 0, 0]])
    if kind == "bert":
        model = hf.BertForSequenceClassification(hf.BertConfig(intermediate_size=6, **sizes))
    elif kind == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    else:
        config = hf.T5Config(d_kv=2, d_ff=6, decoder_start_token_id=0, **sizes)
        model = hf.T5ForConditionalGeneration(config)

    def batch(tokens):
        labels = (tokens.roll(1, 0) if kind == "t5" else tokens).clone()
        labels = torch.tensor([0, 1, 0]) if kind == "bert" else labels.masked_fill_(labels == 0, -100)
        return {"input_ids": tokens, "attention_mask": tokens.sign(), "labels": labels}

    return model.double(), batch(F.pad(tokens, (0, pad))), batch(F.pad(tokens, (0, 3)))


@pytest.mark.filterwarnings("ignore")
def test_the_factors_are_those_of_curvlinops():
    oracle = pytest.importorskip("curvlinops")
    model, x, y = small_cnn()
    data, loss = list(zip(x.split(8), y.split(8), strict=True)), nn.CrossEntropyLoss(reduction="sum")
    theirs = oracle.KFACLinearOperator(model, loss, list(model.parameters()), data, fisher_type="type-2")
    ours = curvature(model, data, structure="kronecker")
    assert all(isinstance(block, Kronecker) for block in ours.values())
    assert_close(ours.dense(), theirs @ torch.eye(ours.size).double(), **EXACT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_the_predictive_variance_is_that_of_laplace_torch(likelihood):
    oracle = pytest.importorskip("laplace")
    model, x, y = small_cnn()
    real = likelihood == "gaussian"
    loader = DataLoader(TensorDataset(x, torch.randn(20, 3).double() if real else y), 8)
    kind, noise = ("regression", 0.7) if real else ("classification", None)
    theirs = oracle.Laplace(model, kind, "all", "kron", prior_precision=2.0, sigma_noise=noise or 1.0)
    theirs.fit(loader)
    ours = laplace(
        model, loader, structure="kronecker", likelihood=likelihood, prior_precision=2.0, noise=noise
    )
    expected = theirs._glm_predictive_distribution(x)[1].diagonal(dim1=1, dim2=2)
    assert_close(linearise(model, ours)(x).var, expected, rtol=1e-6, atol=0)
    assert_close(ours.matrix.logdet(), theirs.log_det_posterior_precision.double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["bert", "gpt2", "t5"])
@pytest.mark.parametrize(("structure", "probes"), [("diagonal", None), ("kronecker", None), ("kronecker", 2)])
def test_padding_changes_nothing(kind, structure, probes):
    model, *batches = transformer(kind, pad=1 if probes else 0)  # an unpadded row draws apart
    found = []
    for batch in batches:
        torch.manual_seed(0)
        H = curvature(model, [batch], structure=structure, probes=probes)
        found.append(H @ torch.arange(H.size).double().sin())
    assert_close(*found, rtol=1e-5, atol=1e-7)  # T5 normalises in float32


def test_what_each_parameter_of_gpt2_gets_and_its_variance():
    model, batch, _ = transformer("gpt2")
    posterior = laplace(model, [batch], structure="kronecker")
    diagonal = curvature(model, [batch], probes=None)
    for name, block in curvature(model, [batch], structure="kronecker", probes=None).items():
        assert isinstance(block, Kronecker if ".c_" in name else Diagonal), name
        if ".c_" not in name:
            assert_close(block.values, diagonal[name].values)
    x = batch["input_ids"][1:2]
    f = model.eval()(x).logits[0, -1, 2]
    g = torch.cat([g.flatten() for g in torch.autograd.grad(f, list(model.parameters()))])
    net = pickle.loads(pickle.dumps(linearise(model, posterior)))
    assert_close(net(x).var[0, -1, 2], g @ torch.linalg.solve(posterior.matrix.dense(), g), **EXACT)
    assert_close(posterior.mean, nn.utils.parameters_to_vector(model.parameters()))


def test_on_one_token_conv1d_has_its_exact_block():
    model, *_ = transformer("gpt2")
    x, name = torch.tensor([[3]]), "transformer.h.0.mlp.c_fc.weight"
    exact, ours = (curvature(model, [x], layers=name, structure=s) for s in ("full", "kronecker"))
    assert_close(ours.dense(), exact.dense(), **EXACT)


def test_query_key_and_value_share_their_input_factor():
    model, batch, _ = transformer("bert")
    A = input_factors(model.bert, [batch])  # whose output has no logits
    query, key, value = (A[f"encoder.layer.0.attention.self.{n}.weight"] for n in ("query", "key", "value"))
    assert query is key is value
    a = model.bert.embeddings.eval()(batch["input_ids"])[batch["attention_mask"].bool()]
    assert_close(query.dense(), a.T @ a / len(a))


def test_the_inputs_inside_multihead_attention():
    layer, x = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True).double().eval(), torch.randn(3, 5, 4)
    x, padding = x.double(), torch.arange(5) >= torch.tensor([[5], [2], [3]])
    A, attention = input_factors(layer, [((x, None, padding),)]), layer.self_attn
    assert_close(A["self_attn.in_proj_weight"].dense(), x[~padding].T @ x[~padding] / 10)
    z, W = (attention(x, x, x, padding)[0] - attention.out_proj.bias)[~padding], attention.out_proj.weight
    assert_close(W @ A["self_attn.out_proj.weight"].dense() @ W.T, z.T @ z / 10)
    H = curvature(layer, [x], structure="kronecker", likelihood="gaussian")
    assert {n for n in H if isinstance(H[n], Kronecker)} == {n for n in H if n.startswith("linear")}


def test_a_rank_keeps_the_diagonal():
    model, x, _ = small_cnn()
    whole, cut = (curvature(model, [x], structure="kronecker", rank=rank) for rank in (None, 3))
    assert isinstance(cut["2.weight"].right, LowRank) and cut["2.weight"].right.vectors.shape == (27, 3)
    assert_close(cut.diagonal(), whole.diagonal())


def test_a_posterior_that_does_not_fit_is_refused():
    model, x, y = small_cnn()
    posterior = laplace(model, [(x, y)], structure="kronecker")
    for call, message in [
        (lambda: linearise(nn.Linear(2, 2), posterior), "`0.weight`"),
        (lambda: linearise(model, posterior + posterior), "not diagonal or Kronecker"),
        (lambda: linearise(model, Site(x[0, 0, 0], x[0, 0, 0])), "blocks by parameter name"),
        (lambda: convert(model, posterior), "Only `linearise`"),
        (lambda: curvature(model, [x / 0], structure="kronecker"), "NaN"),
        (lambda: curvature(model, [x], rank=2), "belongs to"),
        (lambda: curvature(nn.Linear(200, 200), [x], structure="full"), "GB"),
    ]:
        with pytest.raises((ValueError, FloatingPointError), match=message):
            call()


def test_two_tasks_curvatures_add_and_solve_as_their_matrices_do():
    model, x, y = small_cnn()
    first, second = (curvature(model, [(x[part], y[part])], structure="kronecker") for part in (y < 1, y > 0))
    both = (2 * (first + second) + 0.1).to("cpu")
    matrix = 2 * (first.dense() + second.dense()) + 0.1 * torch.eye(both.size).double()
    v = torch.randn(both.size, 3).double()
    assert_close(both @ v, matrix @ v, **EXACT)
    assert_close(both.diagonal(), matrix.diag(), **EXACT)
    assert_close(both.solve(v), torch.linalg.solve(matrix, v), **EXACT)
    assert_close(both.quadratic(v), (v * torch.linalg.solve(matrix, v)).sum(0), **EXACT)
    assert_close(both.variances(), matrix.inverse().diag(), **EXACT)
    assert_close(both.logdet(), matrix.logdet(), **EXACT)
