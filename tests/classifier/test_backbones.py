"""Other people's networks as backbones: their outputs, their identity, and sharing one between threads."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_iris
from torch import nn

from clair_nb import ContinualClassifier
from clair_nb.classifier import _networks
from clair_nb.classifier._backbones import Backbone, _hash, digest_of
from clair_nb.classifier._model import Model
from clair_nb.classifier.csv_files import CsvFile

IMAGES = list(np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8))
PIXELS, LABELS = torch.tensor(np.stack(IMAGES)).permute(0, 3, 1, 2) / 127.5 - 1, [0, 1] * 4
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SEEING = SMALL | {"image_size": 32, "patch_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "card", "lost", "my", "rate", "the", "euro"]
TEXTS = ["lost my card", "the euro rate", "card", "rate " * 5000]
WIDE = Image.fromarray(np.random.default_rng(1).integers(256, size=(41, 75, 3), dtype=np.uint8))


@pytest.fixture
def transformers():
    torch.manual_seed(0)
    return pytest.importorskip("transformers")


def publish(transformers, network, folder):
    network.eval().save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


def swin(transformers):
    config = transformers.SwinConfig(
        image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2
    )
    return transformers.SwinModel(config)


def reopened(clf, folder, **identity):
    """`clf` from a file, whose record of the backbone is changed first."""
    other = copy.copy(clf)._become(Model(replace(clf._model.backbone, **identity), clf._model.lessons))
    other.save(folder / "model.clair")
    return ContinualClassifier.load(folder / "model.clair")


def older(name, X, y):
    """A classifier with the features and the record of a backbone of format 2."""
    sentences = isinstance(X[0], str)
    network = _networks.download(name, sentences, older=True)
    pooled = getattr(network, "pooled", False)
    backbone = Backbone(name, _hash(network), network, "", _networks.probe(network), sentences, pooled)
    with patch.object(Backbone, "create", return_value=backbone):
        return ContinualClassifier(name).learn(X, y)


def test_threads_share_a_module_with_batch_norm():
    class Slow(nn.Module):
        def forward(self, x):
            time.sleep(np.random.default_rng().uniform(0, 0.003))
            return x

    x, y = load_iris(return_X_y=True)
    module = nn.Sequential(Slow(), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
    state, clf = copy.deepcopy(module.state_dict()), ContinualClassifier(module).fit(x, y)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(clf.predict_proba, [x] * 24))
    assert all((p == clf.predict_proba(x)).all() for p in found)
    assert all(layer.training for layer in module.modules())
    assert all(torch.equal(value, state[key]) for key, value in module.state_dict().items())


def test_a_module_may_be_renamed_but_not_rearranged(tmp_path):
    x, y = load_iris(return_X_y=True)
    a, b = nn.Linear(4, 4), nn.Linear(4, 4)
    clf = ContinualClassifier(nn.Sequential(a, b)).fit(x, y)
    clf.save(tmp_path / "m")
    renamed = ContinualClassifier.load(tmp_path / "m", nn.Sequential(nn.Sequential(a), b))
    np.testing.assert_array_equal(renamed.predict_proba(x), clf.predict_proba(x))
    with pytest.raises(ValueError, match="have changed"):
        ContinualClassifier.load(tmp_path / "m", nn.Sequential(b, a))


@pytest.mark.parametrize("kind", ["swin", "clip", "bfloat16", "vit"])
def test_transformers_give_one_vector_for_the_whole_image(transformers, tmp_path, kind):
    if kind == "clip":
        network = transformers.CLIPModel(transformers.CLIPConfig(text_config=SMALL, vision_config=SEEING))
    else:
        network = (
            transformers.ViTModel(transformers.ViTConfig(**SEEING)) if kind == "vit" else swin(transformers)
        )
    name = publish(transformers, network.bfloat16() if kind == "bfloat16" else network, tmp_path)
    out = getattr(network, "vision_model", network).float()(PIXELS)
    expected = out.last_hidden_state[:, 0] if kind == "vit" else out.pooler_output
    np.testing.assert_allclose(Backbone.create(name, "images").features(IMAGES), expected.detach(), atol=1e-5)


def test_a_photo_is_prepared_by_its_models_processor_but_an_older_model_crops(transformers, tmp_path):
    network = transformers.ViTModel(transformers.ViTConfig(**SEEING))
    name = publish(transformers, network, tmp_path / "net")
    whole = transformers.AutoImageProcessor.from_pretrained(name)(WIDE, return_tensors="pt")["pixel_values"]
    new, old = ContinualClassifier(name).fit(IMAGES, LABELS), older(name, IMAGES, LABELS)
    padded = np.pad(IMAGES[0], [(0, 0), (9, 9), (0, 0)])
    for clf, photo, seen in (new, WIDE, whole), (old, padded, PIXELS[:1]):
        ((_, x, _),) = reopened(clf, tmp_path)._scan([photo])
        np.testing.assert_allclose(x, network(seen).last_hidden_state[:, 0].detach(), atol=1e-5)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, resample=3).save_pretrained(name)
    with pytest.raises(ValueError, match="have changed"):
        reopened(new, tmp_path).predict(IMAGES)


@pytest.mark.parametrize("mode, interpolation", [("center", "bicubic"), ("squash", "bilinear")])
def test_a_photo_is_prepared_by_timms_transform(monkeypatch, mode, interpolation):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=0).eval()
    network.pretrained_cfg |= {"crop_mode": mode, "interpolation": interpolation}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    seen = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(WIDE)
    found = Backbone.create("test_resnet", "images").features([WIDE, Image.new("L", (1, 9000))])
    np.testing.assert_allclose(found[:1], network(seen[None]).detach(), atol=1e-5)


def test_networks_that_cannot_serve_are_refused_by_name(transformers, tmp_path):
    masking = publish(
        transformers, transformers.ViTMAEModel(transformers.ViTMAEConfig(**SEEING)), tmp_path / "mae"
    )
    with pytest.raises(ValueError, match="mae' gives different features each time"):
        ContinualClassifier(masking).fit(IMAGES, LABELS)
    text = transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL))
    with pytest.raises(OSError, match="bert' as a model of images"):
        ContinualClassifier(publish(transformers, text, tmp_path / "bert")).fit(IMAGES, LABELS)


def test_identity_rests_on_what_the_network_computes(transformers, tmp_path):
    network = transformers.Dinov2Model(transformers.Dinov2Config(**SEEING))
    name = publish(transformers, network, tmp_path / "net")
    clf = ContinualClassifier(name).learn(IMAGES[:6], LABELS[:6])
    renamed = reopened(clf, tmp_path, weights="a hash under other names")
    np.testing.assert_array_equal(renamed.predict_proba(IMAGES), clf.predict_proba(IMAGES))
    assert len(renamed.merge(ContinualClassifier(name).learn(IMAGES[6:], LABELS[6:])).lessons_) == 2
    network.config.layer_norm_eps = 0.1  # the same weights, and other features
    publish(transformers, network, tmp_path / "net")
    with pytest.raises(ValueError, match="have changed"):
        reopened(clf, tmp_path).predict(IMAGES)


def test_format_1_knew_a_network_by_the_names_in_its_checkpoint(transformers, tmp_path):
    name = publish(
        transformers, transformers.Dinov2Model(transformers.Dinov2Config(**SEEING)), tmp_path / "net"
    )
    clf = older(name, IMAGES[:6], LABELS[:6])
    stored = {f"network.{k}": v for k, v in _networks.load_file(f"{name}/model.safetensors").items()}
    ours = dict(clf._model.backbone.network.named_buffers(recurse=False))
    old = {"weights": digest_of(stored | ours), "probe": ()}
    np.testing.assert_array_equal(
        reopened(clf, tmp_path, **old).predict_proba(IMAGES), clf.predict_proba(IMAGES)
    )
    assert len(reopened(clf, tmp_path, **old).merge(clf).lessons_) == 1
    publish(transformers, transformers.Dinov2Model(transformers.Dinov2Config(**SEEING)), tmp_path / "net")
    with pytest.raises(ValueError, match="have changed"):
        reopened(clf, tmp_path, **old).predict(IMAGES)


def test_format_1_with_a_random_pooler_is_known_by_its_last_layer(transformers, tmp_path):
    def trained():
        network = transformers.ViTModel(transformers.ViTConfig(**SEEING), add_pooling_layer=False)
        nn.init.uniform_(network.layernorm.weight, 0.5, 2)
        return publish(transformers, network, tmp_path / "net")

    clf = older(trained(), IMAGES, LABELS)
    old = {"weights": "a hash with another random pooler", "probe": ()}
    np.testing.assert_array_equal(
        reopened(clf, tmp_path, **old).predict_proba(IMAGES), clf.predict_proba(IMAGES)
    )
    trained()
    with pytest.raises(ValueError, match="have changed"):
        reopened(clf, tmp_path, **old).predict(IMAGES)


def test_a_format_1_model_of_swin_keeps_its_features_and_says_so(transformers, tmp_path):
    network = swin(transformers)
    clf = older(publish(transformers, network, tmp_path / "net"), IMAGES, LABELS)
    old = reopened(clf, tmp_path, probe=(), pooled=False)
    with pytest.warns(UserWarning, match="first token"):
        ((_, x, _),) = old._scan(IMAGES)
    np.testing.assert_allclose(x, network(PIXELS).last_hidden_state[:, 0].detach(), atol=1e-5)
    with pytest.raises(ValueError, match="different backbones"):
        old.merge(clf)


def test_a_revision_reaches_the_hub(monkeypatch):
    timm, asked = pytest.importorskip("timm"), []
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **_: asked.append(name) or create("test_resnet"))
    ContinualClassifier("hf-hub:timm/resnet18.a1_in1k@main").fit(IMAGES, LABELS)
    assert asked == ["hf-hub:timm/resnet18.a1_in1k@main"]


def test_batch_norm_is_folded_only_where_that_changes_nothing():
    class Before(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)

        def forward(self, x):
            return self.conv(self.norm(x))

    (network := Before())(torch.rand(4, 3, 8, 8))
    wrapped = _networks._Pretrained(network, [0.0] * 3, [1.0] * 3, 8, 1.0).eval()
    assert _networks.faster(wrapped) is wrapped


@pytest.mark.cuda
def test_a_gpu_gives_the_features_of_the_cpu():
    module = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.AdaptiveMaxPool2d(2))
    expected = _networks.features(module, PIXELS.numpy())
    np.testing.assert_allclose(_networks.features(module.cuda(), PIXELS.numpy()), expected, atol=2e-5)


def sentence_model(transformers, folder, pooling="mean", *, dense=False, unit=False, prompt=None):
    """A tiny model of sentence-transformers, which reads 12 tokens. It is saved in `folder`."""
    library = pytest.importorskip("sentence_transformers")
    parts = library.sentence_transformer.modules
    network = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **SMALL))
    network.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    modules = [parts.Transformer(str(folder), max_seq_length=12)]
    modules += [parts.Pooling(16, pooling, include_prompt=dense)]
    modules += [parts.Dense(16, 8)] * dense + [parts.Normalize()] * unit
    prompts = {"prompts": {"ask": prompt}, "default_prompt_name": "ask"} if prompt else {}
    model = library.SentenceTransformer(modules=modules, device="cpu", **prompts)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize(
    "pooling, more",
    [
        ("mean", {"prompt": "the rate "}),
        ("cls", {"dense": True, "unit": True}),
        ("max", {}),
        ("lasttoken", {}),
    ],
)
def test_sentences_have_the_features_of_their_library(transformers, tmp_path, pooling, more):
    expected = sentence_model(transformers, tmp_path, pooling, **more).encode(TEXTS)
    np.testing.assert_allclose(Backbone.create(tmp_path, "sentences").features(TEXTS), expected, atol=1e-5)


def test_an_older_model_keeps_its_features_of_sentences(transformers, tmp_path):
    model = sentence_model(transformers, tmp_path / "net", "max", dense=True)
    clf = reopened(older(str(tmp_path / "net"), TEXTS, LABELS[:4]), tmp_path).learn(["euro"], [1])
    ((_, x, _),) = reopened(clf, tmp_path)._scan(["card"])
    hidden = model[0].auto_model(torch.tensor([[2, 5, 3]])).last_hidden_state
    np.testing.assert_allclose(x, nn.functional.normalize(hidden.mean(1)).detach(), atol=1e-6)
    with pytest.raises(ValueError, match="into a copy of that model"):
        clf.merge(ContinualClassifier(str(tmp_path / "net")).learn(["my card"], [0]))


def test_text_that_the_model_cannot_read_is_refused(transformers, tmp_path):
    sentence_model(transformers, tmp_path)
    clf, readable = ContinualClassifier(tmp_path), ["lost my card", "the euro rate"] * 10
    for texts in ["ดีมาก", "แย่มาก"], ["lost my card 👍", "lost my card 👎"]:
        with pytest.raises(ValueError, match="2 of 2 sentences.*backbone is .*multilingual"):
            clf.learn(texts, [0, 1])
    with pytest.warns(UserWarning, match="1 of 21 sentences, such as '👍'"):
        clf.learn([*readable, "👍"], [0, 1] * 10 + [0])
    with pytest.raises(ValueError, match="multilingual"):
        clf.predict(["ดีมาก"])
    assert clf.predict(["lost my card 👎"]) == [0]


def test_a_folder_is_found_from_anywhere(transformers, tmp_path, monkeypatch):
    sentence_model(transformers, tmp_path / "net")
    monkeypatch.chdir(tmp_path)
    clf = ContinualClassifier("net").learn(TEXTS, LABELS[:4])
    monkeypatch.chdir(tmp_path / "net")
    np.testing.assert_array_equal(reopened(clf, tmp_path).predict_proba(TEXTS), clf.predict_proba(TEXTS))
    (tmp_path / "net").rename(tmp_path / "moved")
    with pytest.raises(OSError, match="folder 'net' is neither here nor at"):
        reopened(clf, tmp_path).predict(TEXTS)


def test_settings_that_cannot_be_fetched_are_not_replaced_by_defaults(transformers, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []

    def fail(name, file, revision, **_):
        asked.append((name, file, revision))
        raise ConnectionError("the line dropped")

    monkeypatch.setattr(hub, "hf_hub_download", fail)
    with pytest.raises(OSError, match="some/model@v2' as a model of sentences: the line dropped"):
        ContinualClassifier("some/model@v2").learn(TEXTS, LABELS[:4])
    assert asked == [("some/model", "modules.json", "v2")]


def test_sentences_through_a_plain_language_model(transformers, tmp_path):
    network = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **SMALL)).eval()
    network.save_pretrained(folder := tmp_path / "bert")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    labels = ["card", "rate"] * 2
    pd.DataFrame({"words": TEXTS, "label": labels}).to_csv(tmp_path / "a.csv", index=False)

    clf = ContinualClassifier(str(folder)).learn(CsvFile(tmp_path / "a.csv", sentences="words"))
    clf = reopened(clf, tmp_path)
    assert clf.predict(tmp_path / "a.csv").tolist() == clf.predict(TEXTS).tolist() == labels
    alone = network(torch.tensor([[2, 5, 3]])).last_hidden_state.mean(1)
    np.testing.assert_allclose(clf._model.backbone.features(TEXTS)[2], alone[0].detach(), atol=1e-6)
    assert len(clf.predict(["my \ud800 card", "my card é"])) == 2
    wrong = {
        "already learnt exactly": lambda: clf.learn(TEXTS, labels),
        "takes sentences, but the data is images": lambda: clf.predict([Image.new("L", (9, 9))]),
        "takes sentences, but the data is a table": lambda: clf.predict(np.zeros((1, 16))),
        "takes images, but the data is sentences": lambda: ContinualClassifier("conv").fit(TEXTS, labels),
        "not sentences": lambda: ContinualClassifier("none").fit(TEXTS, labels),
    }
    for message, call in wrong.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.hub
def test_the_default_sentence_model_knows_a_paraphrase(transformers):
    texts = ["I have lost my card", "Someone stole my wallet", "What is the euro rate?", "Can I buy dollars?"]
    clf = ContinualClassifier().learn(texts, ["lost", "lost", "exchange", "exchange"])
    assert clf.predict(["My purse is missing", "How many yen to the pound?"]).tolist() == ["lost", "exchange"]
