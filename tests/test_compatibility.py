"""The two promises: the last release's names take the same calls, and what any release stored opens whole.

`fixtures/record.py` made the fixtures, and says how to renew one after correcting a wrong result.
"""

import inspect
import json
import pickle
import runpy
import shutil
from importlib import import_module
from pathlib import Path

import joblib
import pytest
import torch

import clair_nb

FIXTURES = Path(__file__).parent / "fixtures"
RECORD = runpy.run_path(str(FIXTURES / "record.py"))
RELEASES = sorted(path.name for path in FIXTURES.glob("release-*"))
NAMES = json.loads((FIXTURES / RELEASES[-1] / "interface.json").read_text())
COMMANDS = NAMES.pop("commands")
EXPECTED = {release: json.loads((FIXTURES / release / "expected.json").read_text()) for release in RELEASES}


def find(path):
    module, name = path.split(":")
    assert name in import_module(module).__all__, f"`from {module} import *` lacks {name}"
    return getattr(import_module(module), name)


def assert_takes(function, recorded, where):
    """Every call that fitted the `recorded` parameters still fits, and means the same."""
    signature, old = inspect.signature(function), recorded.split()
    by_position = [p.rstrip("=") for p in old if p[0] not in ":*"]
    by_name = {p.strip(":="): not p.endswith("=") for p in old if p[0] != "*"}
    try:
        bound = signature.bind_partial(*by_position).arguments
        signature.bind(**by_name)
        signature.bind(**{name: 0 for name, required in by_name.items() if required})
    except TypeError as error:
        pytest.fail(f"{where} took ({recorded}), and now: {error}")
    assert list(bound) == by_position, where
    stars = {p.count("*") for p in RECORD["parameters"](function).split()}
    assert {p.count("*") for p in old if "*" in p} <= stars, where


@pytest.mark.parametrize("module", sorted({path.split(":")[0] for path in NAMES}))
def test_public_names_take_the_same_calls(module):
    for path in (path for path in NAMES if path.startswith(f"{module}:")):
        value, old = find(path), NAMES[path]
        if old.get("parameters") is not None:
            assert_takes(value, old["parameters"], path)
        for name, parameters in old.get("members", {}).items():
            assert hasattr(value, name), f"{path}.{name}"
            if parameters is not None:
                assert_takes(getattr(value, name), parameters, f"{path}.{name}")


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_take_the_same_arguments(command):
    old, new = COMMANDS[command], RECORD["commands"]()[command]
    assert old.keys() <= new.keys()
    assert {key for key in new if new[key]["required"]} <= {key for key in old if old[key]["required"]}
    for key, argument in old.items():
        wider = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",)}.get(argument["nargs"], ())
        assert new[key]["nargs"] in (argument["nargs"], *wider), key
        if new[key]["choices"]:
            assert argument["choices"] and set(argument["choices"]) <= set(new[key]["choices"]), key


def assert_holds(found, expected, where):
    """`found` has all of `expected`, up to the rounding of another processor or version of torch."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), f"{where} is {found}"
        for key in expected:
            assert_holds(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for i, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{where}/{i}")
    else:
        assert found == (pytest.approx(expected, 5e-3, 2e-5) if isinstance(expected, float) else expected), (
            where
        )


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for release in RELEASES:
        shutil.unpack_archive(FIXTURES / release / "stored.tar.xz", folder / release)
    return folder


@pytest.mark.parametrize(("release", "name"), [(each, name) for each in RELEASES for name in EXPECTED[each]])
def test_what_a_release_stored_opens_and_goes_on(release, name, stored):
    assert_holds(RECORD["use"](name, stored / release), EXPECTED[release][name], name)


def test_old_names_are_found_only_inside_old_pickles(stored, tmp_path, monkeypatch):
    path = stored / "release-0.1/pickle-layers"
    with clair_nb.old_pickles():
        network = joblib.load(path)
        with monkeypatch.context() as patch:  # as release 0.1 would have saved it
            patch.setattr(type(network[5]), "__module__", "clair_nb.layers")
            torch.save(network[5], tmp_path / "layer.pt")
        assert torch.equal(torch.load(tmp_path / "layer.pt", weights_only=False).weight, network[5].weight)
    with pytest.raises(ModuleNotFoundError, match="clair_nb.layers"):
        pickle.loads(path.read_bytes())
    with pytest.raises(ModuleNotFoundError):
        import_module("clair_nb.layers")
    assert not hasattr(import_module("clair_nb.federated"), "_average")
    assert type(pickle.loads(pickle.dumps(network))[5]) is type(network[5])
