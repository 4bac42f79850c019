"""A fingerprint changes with whatever changes the code's behaviour, and with nothing else."""

import pickle
import sys

import pytest

from clair_nb.core._imports import import_object
from clair_nb.core._user_code import Portable, fingerprint

MAIN = """
import functools, logging, threading
from dataclasses import dataclass, field
import torch
from user_base import Base

LOG, LOCK, TABLE, NAMES = logging.getLogger("x"), threading.Lock(), {"a": torch.ones(2)}, {"p", "q"}

@functools.lru_cache
def cached(): return 11

def maker(k): return lambda: k
closed = maker(12)

@dataclass
class Thing(Base):
    size: int = 13
    extra: list = field(default_factory=lambda: [14])

    @torch.no_grad()
    def decorated(self): return 15

    @property
    def looked_up(self): return [16 + each for each in (cached(), closed(), TABLE, NAMES, LOG, LOCK)]

    @staticmethod
    def imports(default=17):
        from user_late import late
        return late()
"""
FILES = {
    "user_main": MAIN,
    "user_base": "class Base:\n    def inherited(self): return 18\n",
    "user_late": "def late(): return 19\n",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new="", name="Thing"):
        for module, text in FILES.items():
            (tmp_path / f"{module}.py").write_text(text.replace(old, new))
            sys.modules.pop(module, None)
        return import_object(f"{tmp_path}/user_main.py:{name}")

    yield load
    for module in FILES:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("old", "new"),
    [*((str(n), "0") for n in range(11, 20)), ("ones", "zeros"), ('"q"', '"r"'), (" + ", " - ")],
)
def test_every_route_to_a_value_is_followed(load, old, new):
    assert fingerprint(load()) != fingerprint(load(old, new))


def test_layout_use_and_unrelated_code_are_not(load):
    before = fingerprint(kind := load())
    pickle.dumps(kind)
    assert kind().decorated() == 15 and fingerprint(kind) == before
    assert fingerprint(load("@dataclass\n", "def other(): ...\n\n# A note.\n@dataclass\n")) == before


def test_packed_code_needs_no_file(load, tmp_path):
    packed = pickle.dumps(Portable(load(name="maker")))
    del sys.modules["user_main"]
    (tmp_path / "user_main.py").unlink()
    assert pickle.loads(packed)(5)() == 5
