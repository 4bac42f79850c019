"""Fixtures and skips that the whole suite shares. No test needs a download or a GPU to pass."""

import gc
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray on loopback
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))  # for the tests' own cluster
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: downloads a pretrained model; runs when CLAIR_NB_HUB=1")
    config.addinivalue_line("markers", "cuda: needs an NVIDIA GPU")


def pytest_collection_modifyitems(items):
    """The tests on Flower and Ray mostly wait, so their files start first and the others run meanwhile."""
    on_ray = {item.path for item in items if "cluster" in item.fixturenames}
    items.sort(key=lambda item: (item.path.name != "test_flower.py", item.path not in on_ray))


def pytest_collection_finish():
    """The imported libraries hold a million objects, which the garbage collector need not visit again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and os.environ.get("CLAIR_NB_HUB") != "1":
        pytest.skip("downloads a model; set CLAIR_NB_HUB=1 to allow it")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def tiny_backbone(request, monkeypatch):
    """L2P gets a tiny transformer with random weights in place of its download."""

    def build(_):
        from timm.models import VisionTransformer

        vit = VisionTransformer(56, 28, embed_dim=8, depth=1, num_heads=1, dynamic_img_size=True)
        for layer in vit.modules():  # timm starts them so small that a prompt would not see the image
            if isinstance(layer, torch.nn.Linear):
                torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        return vit

    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr("clair_nb.continual.l2p._pretrained", build)


@pytest.fixture(scope="session")
def data_dir():
    """The folder that holds the real MNIST and Fashion-MNIST."""
    folder = Path(os.environ.get("CLAIR_NB_DATA", ""))
    if not all((folder / name / "raw").is_dir() for name in ("MNIST", "FashionMNIST")):
        pytest.skip("needs MNIST and Fashion-MNIST under $CLAIR_NB_DATA")
    return folder.resolve()


@pytest.fixture
def cluster(monkeypatch, request):
    """The address of a real Ray cluster on loopback, with one core unless the test asks for more."""
    pytest.importorskip("ray")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(
        dir="/tmp", ignore_cleanup_errors=True
    ) as home:  # socket paths must be short
        # Without this file Ray queries cloud metadata servers, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        monkeypatch.setenv("HOME", home)
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
        command += ["--num-gpus=0", "--object-store-memory=100000000", f"--temp-dir={home}"]
        command += [f"--num-cpus={getattr(request, 'param', 1)}"]
        log = Path(home, "log")
        with log.open("w") as output:
            env = os.environ | {"PYTHONUNBUFFERED": "1"}
            head = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
        try:
            deadline = time.monotonic() + 180
            while "Ray runtime started" not in log.read_text():
                assert head.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            head.terminate()
            with suppress(subprocess.TimeoutExpired):
                head.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
