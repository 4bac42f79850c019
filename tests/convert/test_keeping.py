"""`remember`, `protect`, `rebuild_head` and `merge`, on networks, wrappers and loops that are not ours."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from clair_nb import IVON, load_site, merge, protect, rebuild_head, remember

FIXTURE = Path(__file__).parents[1] / "fixtures" / "site-v1.safetensors"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dense(classes=3):
    return nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, classes))


def rows(part, count=64):
    """Inputs that use only the first, or only the last, four of twelve features."""
    x = torch.zeros(count, 12)
    x[:, 8 * part : 8 * part + 4] = torch.randn(count, 4)
    return x


def blobs(classes, count=40):
    centres = 4 * torch.randn(8, 12, generator=torch.Generator().manual_seed(1))
    y = torch.tensor(classes).repeat(count)
    return centres[y] + torch.randn(len(y), 12), y


def fit(model, optimizer, x, y, steps=10):
    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x).float(), y)).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def changed(model, before):
    return {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}


def transformer(kind, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind.startswith("GPT2"):
        config = transformers.GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1, **options)
    else:
        config = transformers.BertConfig(**sizes, intermediate_size=32, initializer_range=0.2, **options)
    return getattr(transformers, kind)(config).eval()


def sentences(classes=(0, 1), count=24, padding=0):
    y = torch.tensor(classes).repeat(count)
    generator = torch.Generator().manual_seed(sum(classes))
    ids = 1 + 6 * y[:, None] + torch.randint(3, (len(y), 5), generator=generator)
    ids[::3, -2:] = 0
    ids = F.pad(ids, (0, padding))
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": y}


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    gpt2 = "GPT2" in type(model).__name__
    layers = ["c_attn", "c_fc"] if gpt2 else ["query", "value", "intermediate.dense"]
    config = peft.LoraConfig(r=2, target_modules=layers, fan_in_fan_out=gpt2, **options)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


# remember, and the file


def test_remember_changes_nothing_and_repeats():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)
    )
    x, before = torch.randn(9, 2, 8, 8), state(model)
    random = torch.get_rng_state()
    first, second = remember(model, [x]), remember(model, [x])
    assert not changed(model, before) and model[1].training and torch.equal(random, torch.get_rng_state())
    assert list(first.layers) == ["0.weight", "4.weight"]
    assert torch.equal(first.factor("0.weight").dense(), second.factor("0.weight").dense())


@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification", "GPT2LMHeadModel"])
def test_padding_changes_no_site(kind):
    model = transformer(kind)
    batches = [sentences(padding=padding) for padding in (0, 4)]
    if "LM" in kind:
        batches = [batch | {"labels": batch["input_ids"]} for batch in batches]
    plain, padded = (remember(model, [batch]) for batch in batches)
    assert len(plain.layers) >= 4 and not any("wte" in name or "lm_head" in name for name in plain.layers)
    for name in plain.layers:
        assert_close(plain.factor(name).dense(), padded.factor(name).dense(), atol=2e-2, rtol=0)


def test_a_site_is_at_most_half_the_size_of_its_weights(tmp_path):
    model = nn.Sequential(nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 200), nn.ReLU(), nn.Linear(200, 4))
    remember(model, [(torch.randn(400, 400), torch.arange(400) % 4)]).save(tmp_path / "site")
    assert 0.45 < (tmp_path / "site").stat().st_size / sum(layer.weight.nbytes for layer in model[::2]) <= 0.5


@pytest.mark.parametrize("count", [1, 19, 20, 45])
def test_few_rows_and_many_give_the_mean_outer_product(count):
    x = torch.randn(count, 40)
    factor = remember(nn.Linear(40, 2), x.split(7)).factor("weight")
    assert_close(factor.dense(), x.T @ x / count, atol=5e-3, rtol=0)
    assert len(factor.values) == (count if count < 20 else 40)


def test_the_file_keeps_everything_and_notices_damage(tmp_path):
    model, path = dense(), tmp_path / "site.safetensors"
    (site := remember(model, [blobs([0, 1, 2])])).save(path)
    rebuild_head(first := copy.deepcopy(model), [site])
    rebuild_head(model, [load_site(path)])
    assert not changed(model, state(first))
    good = path.read_bytes()
    for bad in (good[:-1] + bytes([good[-1] ^ 1]), good.replace(b"120", b"121"), good[:-9]):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match="damaged"):
            load_site(path)
    path.write_bytes(good.replace(b'format\\": 1', b'format\\": 9'))
    with pytest.raises(ValueError, match="Upgrade"):
        load_site(path)


def waves():
    """The network and rows from which the kept file was made. They need no random numbers."""
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2))
    nn.utils.vector_to_parameters(torch.arange(34.0).square().sin(), model.parameters())
    x = torch.arange(90.0).square().cos().view(30, 3)
    return model, x, (x[:, 0] > 0).long()


def test_a_site_of_format_1_opens_whole():
    model, x, y = waves()
    site = load_site(FIXTURE)
    assert_close(site.factor("0.weight").dense(), x.T @ x / len(x), atol=1e-3, rtol=0)
    rebuild_head(kept := copy.deepcopy(model), [site], tolerance=1e-4)
    rebuild_head(kept, [site])
    rebuild_head(model, [remember(model, [(x, y)])])
    assert_close(kept(x), model(x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "empty"), ([torch.full((2, 12), torch.nan)], "NaN"), (torch.ones(2, 12), "single batch")],
)
def test_remember_refuses(batches, message):
    model = dense()
    with pytest.raises(ValueError, match=message):
        remember(model, batches)
    assert model.training and not model._forward_hooks


# protect

OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, 0.02, weight_decay=0.5),
    "fused": lambda p: torch.optim.Adam(p, 0.02, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.3, momentum=0.9, weight_decay=0.01),
    "LBFGS": lambda p: torch.optim.LBFGS(p, 0.3, max_iter=2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_keeps_old_answers_and_learns_new_ones(name):
    start, old, new = dense(), rows(0), rows(1) + 0.3 * rows(0)
    y, moved = new[:, 8:11].argmax(1), []
    for sites in ([], [remember(start, [old])]):
        model = copy.deepcopy(start)
        with protect(model, optimizer := OPTIMIZERS[name](model.parameters()), sites, strength=100):
            fit(model, optimizer, new, y, 25)
        moved.append((model(old) - start(old)).norm())
    assert moved[1] < 0.2 * moved[0] and (model(new).argmax(1) == y).float().mean() > 0.8
    assert changed(model, state(start)) == {"0.weight", "2.weight"}
    assert len(changed(fit(model, optimizer, new, y, 1), state(start))) == 4  # the block has ended


def test_ivon_is_protected():
    model = dense()
    before, optimizer = state(model), IVON(model.parameters(), lr=0.1, ess=100)
    protect(model, optimizer, [remember(model, [rows(0)])])
    for _ in range(2):
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            model(rows(1)).square().mean().backward()
        optimizer.step()
    assert changed(model, before) == {"0.weight", "2.weight"}


@pytest.mark.parametrize("kind", ["conv", "patches", "Conv1D", "wide", "subclass"])
def test_a_step_is_multiplied_by_the_inverse(kind):
    """Against the matrices themselves. Three sites are more than a wide layer's rank can hold."""
    if stride := {"conv": 1, "patches": 2}.get(kind):
        model, xs = (
            nn.Conv2d(2, 3, 2, stride).to(memory_format=torch.channels_last),
            torch.randn(3, 9, 2, 4, 4),
        )
        inputs = [F.unfold(x, 2, stride=stride).mT.flatten(0, 1) for x in xs]
    elif kind == "Conv1D":
        model = pytest.importorskip("transformers.pytorch_utils").Conv1D(5, 5)
        inputs = xs = torch.randn(3, 9, 5)
    else:
        model = nn.Linear(width := 1100 if kind == "wide" else 5, 2)
        inputs = xs = torch.randn(3, 9, width)

    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    plain = torch.optim.SGD(model.parameters(), 1.0)
    optimizer = Mine(model.parameters(), 1.0) if kind == "subclass" else plain
    protect(model, optimizer, [remember(model, [x], rank=180) for x in xs], strength=2)
    before, model.weight.grad = model.weight.detach().clone(), (step := torch.randn_like(model.weight))
    optimizer.step()
    step, got = (t.T if kind == "Conv1D" else t.flatten(1) for t in (step, before - model.weight.detach()))
    A = sum(a.T @ a / a.square().sum(0).mean() for a in inputs) / (4 if kind == "conv" else 1)
    assert_close(got, torch.linalg.solve(torch.eye(len(A)) + 2 * A, step.T).T, atol=5e-3, rtol=0)


def test_batch_norm_statistics_are_held_and_used():
    model = nn.Sequential(nn.Linear(12, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))
    before, optimizer, x = state(model), torch.optim.AdamW(model.parameters()), rows(1)
    with protect(model, optimizer, [remember(model, [rows(0)])]):
        fit(model.train(), optimizer, x, torch.arange(64) % 3)
        assert model[1].training and torch.equal(model(x), copy.deepcopy(model).eval()(x))
        (twin := copy.deepcopy(model))(x)
    assert changed(model, before) == {"0.weight", "2.weight"} and "1.running_mean" in changed(twin, before)
    model(x)
    assert "1.running_mean" in changed(model, before)


def test_what_no_site_can_hold_is_named():
    model = dense()
    model.register_buffer("average", torch.zeros(1))
    model.register_forward_pre_hook(lambda module, x: x[0] - module.average)
    site, optimizer = remember(model, [rows(0)]), torch.optim.SGD(model.parameters(), 0.1)
    model.append(nn.Linear(3, 2))
    with pytest.warns(UserWarning, match="No site knows 3.weight"):
        protect(model, optimizer, [site]).remove()
    protect(model, optimizer, [site], free=["3"])
    model.average += 1
    with pytest.warns(UserWarning, match="buffer average"):
        optimizer.step()


def test_an_unused_or_resized_head_is_free():
    model = dense()
    model[1].add_module("other", nn.Linear(32, 2))
    site = remember(model, [rows(0)])
    model[2] = nn.Linear(32, 5)
    before, optimizer = state(model), torch.optim.SGD(model.parameters(), 1.0)
    protect(model, optimizer, [site])
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    optimizer.step()
    free = {name for name, p in model.named_parameters() if torch.equal(p, before[name] - 1)}
    assert free == {"1.other.weight", "1.other.bias", "2.weight", "2.bias"}


def test_mixed_precision_and_accumulation():
    start, x, y = dense(), rows(1) + rows(0), torch.arange(64) % 3
    site, models = remember(start, [rows(0)]), [copy.deepcopy(start) for _ in range(3)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        protect(model, optimizer, [site])
    fit(models[0], optimizers[0], x, y, 1)
    scaler = torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        for part in torch.arange(64).chunk(2):
            scaler.scale(F.cross_entropy(models[1](x[part]), y[part]) / 2).backward()
        scaler.step(optimizers[1])
    fit(models[2].bfloat16(), optimizers[2], x.bfloat16(), y, 1)
    step = (models[0][2].weight - start[2].weight).norm()
    for model, error in zip(models[1:], (0.02, 0.15), strict=True):
        assert (model[2].weight - models[0][2].weight).norm() < error * step


def test_tied_embeddings_and_norms_of_a_decoder_are_held():
    model, ids = transformer("GPT2LMHeadModel"), torch.randint(40, (4, 6))
    before, optimizer = state(model), torch.optim.AdamW(model.parameters())
    protect(model, optimizer, [site := remember(model, [{"input_ids": ids}])])
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    assert changed(model, before) == set(site.layers) and len(site.layers) == 4


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "GPT2ForSequenceClassification"])
@pytest.mark.parametrize("fresh", [True, False])
def test_lora_spares_the_old_inputs(kind, fresh):
    """A new adapter under the plain network's site, or a trained one under its own."""
    base, old, new = (
        transformer(kind),
        sentences(count=1),
        sentences((2, 3)) | {"labels": torch.arange(48) % 2},
    )
    start, moved = with_lora(base, init_lora_weights=fresh), []
    for sites in ([], [remember(base if fresh else start, [old])]):
        model = copy.deepcopy(start)
        protect(model, optimizer := torch.optim.Adam(model.parameters(), 0.01), sites, strength=300)
        for _ in range(5):
            model(**new).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        moved.append((model(**old).logits - start(**old).logits).norm())
    assert moved[1] < 0.1 * moved[0] and model(**new).loss < start(**new).loss


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_is_protected_and_resumes(tmp_path, lora):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    base, batch = transformer("BertForSequenceClassification"), sentences()
    site, data = remember(base, [batch]), [{key: value[i] for key, value in batch.items()} for i in range(48)]

    def run(resume=None):
        model = with_lora(base, task_type="SEQ_CLS") if lora else copy.deepcopy(base)
        protect(model, optimizer := torch.optim.AdamW(model.parameters(), 0.01), [site])
        options = {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **options)
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(resume)
        return model.merge_and_unload() if lora else model

    with warnings.catch_warnings(action="ignore"):
        whole, resumed = run(), run(str(tmp_path / "checkpoint-2"))
    assert {"classifier.weight"} < changed(whole, state(base)) <= set(site.layers)
    assert_close(state(resumed), state(whole))


def test_a_layer_that_is_unfrozen_later_is_shaped():
    models, x = [start := dense(), copy.deepcopy(start)], rows(0) + rows(1)
    site, before = remember(start, [rows(0)]), state(start)
    start[0].requires_grad_(False)
    for model in models:
        with protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), [site]):
            fit(model.requires_grad_(), optimizer, x, torch.arange(64) % 3, 2)
    assert "0.weight" in changed(start, before) and not changed(start, state(models[1]))


def test_another_optimizer_is_noticed():
    def step(parameters):
        torch.optim.SGD(parameters).step()

    model = dense()
    site = remember(model, [rows(0)])
    with warnings.catch_warnings(action="error"):
        with protect(model, optimizer := torch.optim.SGD(model[0].parameters()), [site], free=["2"]):
            optimizer.step(lambda: step(model[0].parameters()))  # as SAM steps its inner optimiser
            step(model[2].parameters())
            step(dense().parameters())
            model[1].added = nn.Linear(2, 2)  # as peft adds its adapters
            for part in (model[0], model[1]):
                with pytest.warns(UserWarning, match="Nothing protects this training"):
                    step(part.parameters())
        step(model.parameters())


def test_weights_that_cannot_learn_are_named():
    model = nn.Sequential(nn.Linear(12, 4), nn.LSTM(4, 8))
    site, optimizer = remember(model, [rows(0)]), torch.optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match="89% of the trained weights, such as 1.weight_hh_l0"):
        protect(model, optimizer, [site]).remove()
    with warnings.catch_warnings(action="error"):
        protect(model, optimizer, [site], free=["1"]).remove()
        model[1].requires_grad_(False)
        protect(model, optimizer, [site]).remove()


def test_one_pair_or_a_dataset_is_not_taken_for_batches():
    x, y = blobs((0, 1))
    for batches, message in ((x, y), "one pair"), (torch.utils.data.TensorDataset(x, y), "DataLoader"):
        with pytest.raises(ValueError, match=message):
            remember(dense(), batches)


def test_protect_refuses_and_leaves_no_trace():
    model, other = dense(), nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3))
    site, optimizer = remember(model, [rows(0)]), torch.optim.SGD(model.parameters(), 0.1)
    for message, arguments in {
        "another architecture.*0.weight": (optimizer, [site, remember(other, [rows(0)])]),
        "load_site": (optimizer, ["june.safetensors"]),
        "strength": (optimizer, [site], float("nan")),
        "`free` names 'head'": (optimizer, [site], 1, ["head"]),
        "no parameter of this model": (torch.optim.SGD(other.parameters()), [site]),
        "would be held": (torch.optim.SGD([model[0].bias]), [site]),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            protect(model, *arguments)
    with protect(model, optimizer, site), pytest.raises(ValueError, match="already protected"):
        protect(model, optimizer, site)
    model[0].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN.*0.weight"):
        protect(model, optimizer, [site])
    assert not optimizer._optimizer_step_post_hooks


def test_other_adapters_are_refused():
    with pytest.raises(ValueError, match="not plain LoRA"):
        remember(with_lora(transformer("BertModel"), use_dora=True), [sentences()])


# rebuild_head


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "GPT2ForSequenceClassification"])
def test_a_grown_head_saves_and_loads_through_transformers(tmp_path, kind):
    model, lessons = transformer(kind, id2label={0: "no", 1: "yes"}), [sentences(), sentences((2, 4))]
    rebuild_head(model, [remember(model, [lesson]) for lesson in lessons])
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.id2label[1] == "yes" and loaded.config.num_labels == 5
    for lesson in lessons:
        assert_close((logits := loaded(**lesson).logits), model(**lesson).logits)
        assert (logits.argmax(1) == lesson["labels"]).float().mean() > 0.9


def test_a_grown_head_saves_and_loads_through_timm(tmp_path):
    timm = pytest.importorskip("timm")
    model, x = timm.create_model("test_resnet", num_classes=2).eval(), torch.randn(12, 3, 32, 32)
    rebuild_head(model, [remember(model, [(x, torch.arange(12) % 3)])])
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    assert_close(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(x), model(x))


def test_a_lora_model_gets_its_head():
    model = with_lora(
        transformer("BertForSequenceClassification"), task_type="SEQ_CLS", init_lora_weights=False
    )
    rebuild_head(model, [site := remember(model, [lesson := sentences((0, 1, 2))])])
    assert (model(**lesson).logits.argmax(1) == lesson["labels"]).float().mean() > 0.9
    rebuild_head(model.merge_and_unload(), [site], tolerance=1e-4)  # the same network, unwrapped


def test_a_head_that_peft_would_not_save_is_refused():
    model = with_lora(transformer("BertForSequenceClassification"))
    site = remember(model, [sentences()])
    with pytest.raises(ValueError, match="peft would not save"):
        rebuild_head(model, [site])
    rebuild_head(model.merge_and_unload(), [site])


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_added_tokens_learn_and_the_old_ones_are_held(kind):
    model, lesson = transformer(kind), sentences((6,))
    site = remember(model, [sentences()])
    table = model.resize_token_embeddings(42, mean_resizing=False).weight
    lesson["input_ids"][:, 0], before = 41, table.detach().clone()
    with protect(model, optimizer := torch.optim.AdamW(model.parameters(), 1e-5), [site]):
        model(lesson["input_ids"]).logits.square().mean().backward()
        optimizer.step()
    assert torch.equal(table[:40], before[:40]) and not torch.equal(table[41], before[41])
    if "Bert" in kind:
        rebuild_head(model, [site])
        assert (model(**sentences()).logits.argmax(1) == sentences()["labels"]).float().mean() > 0.9


@pytest.mark.filterwarnings("ignore:The model has drifted")
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_protected_model_keeps_its_sums_through_half_precision(half):
    model, (x, y) = dense(2), blobs([0, 1])
    site = remember(model, [(x, y)])
    model[0].weight.data *= 1.05
    rebuild_head(model.to(half).float(), [site])
    assert torch.equal(model(x).argmax(1), y)


def test_stale_or_missing_sums_are_refused():
    model, lesson = nn.Sequential(nn.LayerNorm(12), *dense()), blobs([0, 1])
    site = remember(model, [lesson])
    for name in ("0.bias", "1.weight", "1.bias"):
        (moved := copy.deepcopy(model)).get_parameter(name).data.normal_(std=3)
        before = state(moved)
        with pytest.raises(ValueError, match="no longer fit.*remember"):
            rebuild_head(moved, [site])
        assert not changed(moved, before)
    with pytest.raises(ValueError, match=r"sites\[1\] has no class sums"):
        rebuild_head(model, [site, remember(model, [lesson[0]])])
    with pytest.raises(ValueError, match="no class sums"):
        rebuild_head(model.append(nn.ReLU()), [remember(model, [lesson])])


def test_a_small_drift_does_not_lose_a_class_of_few_rows():
    """The classes differ much in one feature, and a little in others that hardly vary, but then drift."""
    model, y = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 2)), torch.arange(20) % 2
    nn.init.eye_(model[0].weight)
    x = 0.0006 * torch.randn(20, 64) + 0.006 * (2 * y[:, None] - 1)
    x[:, 0], x[:, 1] = 2, 2 * y - 1 + 0.3 * torch.randn(20)
    site = remember(model, [(x, y)])
    rebuild_head(fresh := copy.deepcopy(model), [site])
    for each in model, fresh:
        each[0].weight.data[2:, 0] += 0.009
    with pytest.warns(UserWarning, match="drifted"):
        rebuild_head(model, [site])
    assert (fresh(x).argmax(1) == y).float().mean() < 0.8 and torch.equal(model(x).argmax(1), y)


def test_a_small_drift_is_borne_only_after_protected_training():
    model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 2))
    model[0].bias.data.zero_()
    site = remember(model, [blobs([0, 1])])
    model[0].weight.data *= 1.01  # which is a drift of 0.01
    with warnings.catch_warnings(action="error"):
        rebuild_head(model, [site])
    model[0].weight.data *= 1.1 / 1.01
    with pytest.warns(UserWarning, match="drifted by 0.100"):
        rebuild_head(model, [site])
    model[0].bias.data += 1e-4  # as a merge would, and protected training would not
    with pytest.raises(ValueError, match="no longer fit"):
        rebuild_head(model, [site])
    rebuild_head(model, [site], tolerance=0.11)


def test_drift_is_judged_against_how_much_the_features_vary():
    """The features are 10 ± 0.2, so a drift of 0.02 moves each class onto the next."""
    model, y = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 3)), torch.arange(300) % 3
    nn.init.eye_(model[0].weight)
    x = 9.8 + 0.2 * y[:, None] + 0.05 * torch.randn(300, 4)
    site = remember(model, [(x, y)])
    model[0].weight.data *= 1.02
    with pytest.raises(ValueError, match="no longer fit"):
        rebuild_head(model, [site])
    rebuild_head(model, [site], tolerance=1)
    assert (model(x).argmax(1) == y).float().mean() < 0.5


# merge


def tuned(base, x):
    model = copy.deepcopy(base)
    return fit(model, torch.optim.SGD(model.parameters(), 0.5), x, (x[:, :3] + x[:, 8:11]).argmax(1), 20)


def test_the_task_with_larger_inputs_has_more_say():
    """Two copies disagree on one weight. Least squares on both tasks' rows weighs them 9 to 1."""
    base, x = nn.Linear(1, 1, bias=False), torch.randn(20, 1)
    copies = [copy.deepcopy(base) for _ in range(2)]
    copies[0].weight.data += 1
    copies[1].weight.data -= 1
    merged = merge(base, copies, [remember(copies[0], [3 * x]), remember(copies[1], [x])])
    assert (merged.weight - base.weight).item() == pytest.approx((1.8 - 0.2) / (2 + 0.3), abs=1e-3)


def test_a_copy_without_a_site_is_not_overruled_by_one_with():
    base, x = nn.Linear(12, 1, bias=False), torch.randn(200, 12) + 3
    copies = [copy.deepcopy(base) for _ in range(2)]
    for i, each in enumerate(copies):
        each.weight.data[0, i] += 1
    merged = merge(base, copies, [remember(copies[0], [x]), None])
    assert_close(merged.weight - base.weight, torch.eye(12)[:2].sum(0, keepdim=True))


def test_merge_has_no_order_and_changes_no_input():
    base, xs = dense(), [rows(0), rows(1), rows(0) + rows(1)]
    copies, before = [tuned(base, x) for x in xs], state(base)
    for sites in ([remember(each, [x]) for each, x in zip(copies, xs, strict=True)], None):
        both = merge(base, copies, sites)
        assert not changed(merge(base, copies[::-1], sites and sites[::-1]), state(both))
        assert_close(state(merge(base, copies[:1], sites and sites[:1])), state(copies[0]))
        (idle := copy.deepcopy(base))[2].bias.data += 1  # what it left alone, it must not dilute
        assert changed(
            merge(base, [copies[0], idle], sites and sites[:2]), state(merge(base, copies[:1]))
        ) == {"2.bias"}
    assert not changed(base, before)


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_adapters_merge_as_the_weights_that_they_stand_for(kind):
    base = transformer(kind)
    adapted = [with_lora(base, init_lora_weights=False) for _ in range(2)]
    plain = [copy.deepcopy(each).merge_and_unload() for each in adapted]
    sites = [remember(each, [sentences((i,))]) for i, each in enumerate(adapted)]
    for given in (sites, None):
        both = merge(base, adapted, given)
        assert_close(state(both), state(merge(base, plain, given)), atol=1e-3, rtol=0)
    assert type(both) is type(base) and changed(both, state(base))
    assert "GPT2" not in kind or both.lm_head.weight is both.transformer.wte.weight
    with pytest.raises(ValueError, match="afresh"):
        merge(adapted[0].get_base_model(), adapted)


def test_an_embedding_follows_the_copy_that_moved_it():
    base = nn.Embedding(3, 4)
    copies = [copy.deepcopy(base) for _ in range(2)]
    for i, each in enumerate(copies):
        each.weight.data[i] += 1
    assert_close(merge(base, copies).weight - base.weight, torch.tensor([[1.0], [1], [0]]).expand(3, 4))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_rounding_does_not_dilute_a_head_of_one_copy(half):
    base = nn.ModuleList([nn.Linear(12, 3), nn.Linear(12, 3)])
    copies = [copy.deepcopy(base) for _ in range(2)]
    for i, each in enumerate(copies):
        each[i] = tuned(each[i], rows(i))
    both = merge(base, [copies[0].to(half), copies[1].to(half).float()])
    for i, each in enumerate(copies):
        assert_close(state(both[i]), state(each[i].float()))


def test_sites_in_the_wrong_order_are_refused():
    base, data = dense(), [(rows(i), torch.arange(64) % 3) for i in range(2)]
    copies = [tuned(base, x) for x, _ in data]
    sites = [remember(each, [batch]) for each, batch in zip(copies, data, strict=True)]
    early = [remember(base, [batch]) for batch in data]
    for right in (sites, early, zip(early, sites, strict=True)):
        assert changed(merge(base, copies, right), state(base))
    with pytest.raises(ValueError, match=r"sites\[0\] was taken from copies\[1\]"):
        merge(base, copies, sites[::-1])


def test_a_base_that_was_never_loaded_is_refused():
    def build():
        return nn.Sequential(nn.Linear(12, 100), nn.Tanh(), nn.Linear(100, 100), nn.Linear(100, 3))

    copies = [fit(each := build(), torch.optim.Adam(each.parameters()), rows(0), torch.arange(64) % 3)]
    copies.append(copy.deepcopy(each))
    each[2].reset_parameters()  # neither a large new head nor decay is a sign of another base
    each[0].weight.data /= 100
    assert changed(merge(copies[1], copies[:1]), state(copies[1]))
    with pytest.raises(ValueError, match=r"copies\[0\] was not fine-tuned from `base`"):
        merge(build(), copies)


def test_batch_norms_that_saw_other_scales_are_noticed():
    base, x = nn.ModuleList(nn.BatchNorm1d(4, momentum=1) for _ in range(2)), torch.randn(64, 4)

    def seen(scale, layer=0):
        (each := copy.deepcopy(base))[layer](scale * x)
        return each

    with warnings.catch_warnings(action="error"):
        assert_close(merge(base, [seen(1), seen(1.2)])[0].running_var, 1.22 * x.var(0))
        merge(base, [seen(1), seen(10, layer=1)])  # each task has its own
    with pytest.warns(UserWarning, match="factor of 9.0") as caught:
        merge(base, [seen(1), seen(3)])
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="0.running_var differ by a factor of 100"):
        merge(base, [seen(1), seen(10)])


def test_merge_refuses():
    base = dense()
    site, broken, resized = remember(base, [rows(0)]), copy.deepcopy(base), copy.deepcopy(base)
    broken[0].bias.data[0], resized[2] = torch.inf, nn.Linear(32, 7)
    moved = tuned(base, rows(0))
    for message, arguments in {
        "0 copies": ([],),
        "2 copies and 1 sites": ([base, base], [site]),
        r"copies\[1\] has a NaN": ([copy.deepcopy(base), broken],),
        "same weights as `base`": ([base],),
        r"copies\[0\] has the same weights as `base`": ([copy.deepcopy(base)],),
        r"copies\[1\] has the same weights as copies\[0\]": ([moved, copy.deepcopy(moved)],),
        r"copies\[0\] is of another architecture": ([base[:2]],),
        "site is of another architecture": ([moved], [remember(nn.Linear(12, 3), [rows(0)])]),
    }.items():
        with pytest.raises(ValueError, match=message):
            merge(base, *arguments)
    with pytest.warns(UserWarning, match="heads differ"):
        assert not changed(merge(base, [resized]), state(base))
