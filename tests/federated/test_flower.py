"""The Flower deployment: faults on a stand-in network, then real processes on the loopback interface."""

import contextlib
import datetime
import ipaddress
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from clair_nb.core.storage import read_tensors
from clair_nb.federated import Client, FedAvg, Server, federate, load_shared_model
from clair_nb.federated.bayes import FedLapCov
from clair_nb.federated.deployment import write_flower_app
from clair_nb.federated.flower import _App, _encode, _Roster, _serve, flower_apps

NAMES = ("north", "south", "west")
REAL = NAMES[:2]  # Flower starts a Python process for each message to each of these


@pytest.fixture
def app():
    torch.manual_seed(0)
    data = {name: (torch.randn(20 + k, 4), torch.randint(3, (20 + k,))) for k, name in enumerate(NAMES)}
    data["stranger"] = data["north"]
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    return _App(model, lambda node_config: data[node_config["name"]], FedLapCov())


@pytest.fixture
def config(tmp_path):
    return {"clients": 3, "rounds": 2, "timeout": 0.05, "checkpoint": str(tmp_path / "run.safetensors")}


class StandIn:
    """Nodes as function calls. `spoil(name, kind, answer)` returns what the server receives, or None."""

    def __init__(self, app, names=NAMES, spoil=lambda name, kind, answer: answer):
        self.app, self.names, self.spoil = app, dict(enumerate(names)), spoil

    def online(self):
        return list(self.names)

    def ask(self, kind, payloads, timeout):
        named = [(node, self.names[node], payload) for node, payload in payloads.items()]
        answers = {
            n: self.spoil(name, kind, self.app.answer(kind, p, {"name": name})) for n, name, p in named
        }
        return {node: answer for node, answer in answers.items() if answer is not None}


def replay(app, node_config, attendance, names=NAMES):
    """The in-process engine, with just the listed clients in each round."""
    clients = {
        n: Client(app.model, app.load_data(node_config(n)), app.method, local=app.local) for n in names
    }
    server = Server(app.model, {n: len(c) for n, c in clients.items()}, app.method, local=app.local)
    for present in attendance:
        server.update({name: clients[name].step(server.request(name)) for name in present})
    return server.model


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def altered(answer, **changes):
    reply = safetensors.torch.load(answer)
    return _encode(reply | {key: change(reply[key]) for key, change in changes.items()})


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda answer: None, "did not reply"),
        (lambda answer: "out of memory", "failed: out of memory"),
        (lambda answer: answer[:-3], "not readable"),
        (lambda answer: altered(answer, weights=lambda w: w * torch.nan), "NaN"),
        (lambda answer: altered(answer, curvature=lambda h: h[1:]), "shape"),
        (lambda answer: altered(answer, round=lambda r: r - 1), "answers round"),
    ],
)
def test_a_faulty_client_is_the_same_as_an_absent_one(app, config, fault, reason):
    def spoil(name, kind, answer):
        return fault(answer) if (name, kind) == ("south", "train") else answer

    server = _serve(app, StandIn(app, spoil=spoil), config)
    assert all(reason in record["left_out"]["south"] for record in server.history)
    assert_same(server.model, replay(app, lambda name: {"name": name}, [("north", "west")] * 2))


def test_a_client_that_returns_as_a_new_node_takes_its_own_place(app, config):
    def restart_south(name, kind, answer):
        if (name, kind) == ("south", "train") and 9 not in network.names:
            network.names[9] = "south"  # the dead node still counts as online for a while
            return None
        return answer

    network = StandIn(app, spoil=restart_south)
    server = _serve(app, network, config)
    assert_same(server.model, replay(app, lambda name: {"name": name}, [("north", "west"), NAMES]))


def test_too_few_replies_stop_the_run_and_it_resumes(app, config):
    _serve(app, StandIn(app), config | {"rounds": 1})
    before = Path(config["checkpoint"]).read_bytes()
    with pytest.raises(ValueError, match="2 sound replies and needs 3.*west: it did not reply"):
        _serve(app, StandIn(app, ("north", "south", "stranger")), config | {"min-replies": 3})
    assert Path(config["checkpoint"]).read_bytes() == before
    resumed = _serve(app, StandIn(app, NAMES[::-1]), config)
    data = {name: app.load_data({"name": name}) for name in NAMES}
    assert_same(resumed.model, federate(app.model, data, app.method, rounds=2).model)


def test_a_federation_does_not_start_with_the_wrong_nodes(app, config):
    def newer(name, kind, answer):
        return json.dumps(json.loads(answer) | {"protocol": 2}).encode()

    for network, message in [
        (StandIn(app, NAMES[:2]), "Expected 3 clients, but found 2"),
        (StandIn(app, (*NAMES, "stranger")), "Expected 3 clients, but found 4"),
        (StandIn(app, ("north", "north", "west")), "also called 'north'"),
        (StandIn(replace(app, method=FedAvg())), "differs from the server in its method"),
        (StandIn(app, spoil=newer), "differs from the server in its protocol"),
        (StandIn(app, spoil=lambda *_: b"[]"), "gave no name"),
        (StandIn(app, spoil=lambda *_: "no such file"), "no such file"),
    ]:
        with pytest.raises(ValueError, match=message):
            _serve(app, network, config)
    assert not Path(config["checkpoint"]).exists()


def test_a_late_node_with_a_name_in_use_is_reported(app):
    network = StandIn(app, NAMES[:2])
    roster = _Roster(app, network, 1, None)
    roster.refresh()
    network.names[9] = "north"
    roster.refresh()
    assert roster.nodes == {"north": 9, "south": 1}
    assert roster.problems == {0: "a newer node is also called 'north'"}


def test_mistakes_in_the_configuration_are_named(app, config):
    with pytest.raises(ValueError, match="Set rounds, checkpoint"):
        _serve(app, StandIn(app), {"clients": 3})
    with pytest.raises(ValueError, match="min-replies"):
        _serve(app, StandIn(app), config | {"min-replies": 4})
    with pytest.raises(ValueError, match="--node-config"):
        app.answer("query", b"", {})


def test_without_flower_the_error_names_the_extra(app, monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr.serverapp", None)
    with pytest.raises(ImportError, match=r"clair_nb\[flower\]"):
        flower_apps(app.model, app.load_data, app.method)


def write_keys(folder):
    """The files that the manual makes with openssl and ssh-keygen."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec

    keys = {name: ec.generate_private_key(ec.SECP384R1()) for name in ("server", *REAL)}
    for name, key in keys.items():
        layout = s.PrivateFormat.PKCS8 if name == "server" else s.PrivateFormat.OpenSSH
        (folder / f"{name}.key").write_bytes(key.private_bytes(s.Encoding.PEM, layout, s.NoEncryption()))
        public = key.public_key().public_bytes(s.Encoding.OpenSSH, s.PublicFormat.OpenSSH)
        (folder / f"{name}.key.pub").write_bytes(public)
    subject = x509.Name.from_rfc4514_string("CN=superlink")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, keys["server"].public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(keys["server"], hashes.SHA256())
    )
    (folder / "server.pem").write_bytes(certificate.public_bytes(s.Encoding.PEM))


class Deployment:
    """The documented commands, on free loopback ports, with a Flower home of their own."""

    def __init__(self, root):
        self.root, self.folder, self.processes = root, root / "app", []
        self.killed, self.checkpoint = set(), self.folder / "federation.safetensors"
        write_flower_app(self.folder)
        write_keys(self.folder)
        (root / "home").mkdir()
        self.env = os.environ | {
            "FLWR_HOME": str(root / "home"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "OMP_NUM_THREADS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def spawn(self, *command):
        with (self.root / f"{len(self.processes)}-{command[0]}.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=log, stderr=log, start_new_session=True
            )
        self.processes.append(process)
        return process

    def wait_until(self, condition):
        deadline = time.monotonic() + 900
        while not condition():
            logs = "\n".join(f"{p.name}\n{p.read_text()[-2000:]}" for p in sorted(self.root.glob("*.log")))
            assert time.monotonic() < deadline and "ServerApp raised an exception" not in logs, logs
            assert not any(process.poll() for process in self.processes if process not in self.killed), logs
            time.sleep(0.2)

    def start(self, tls=False):
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            port, *node_ports = (str(s.getsockname()[1]) for s in sockets)
        address = f"127.0.0.1:{port}"
        trust = f"root-certificates = '{self.folder / 'server.pem'}'" if tls else "insecure = true"
        (self.root / "home/config.toml").write_text(f'[superlink.mine]\naddress = "{address}"\n{trust}\n')
        loopback = ["--host", "127.0.0.1", "--port"]
        flags = ["--insecure"]
        if tls:
            flags = ["--ssl-ca-certfile", "server.pem", "--ssl-certfile", "server.pem"]
            flags += ["--ssl-keyfile", "server.key", "--enable-supernode-auth"]
        self.spawn("flower-superlink", *flags, *loopback, port, "--disable-runtime-dependency-installation")

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(port))) == 0

        self.wait_until(listening)
        self.nodes = {}
        for name, node_port in zip(REAL, node_ports, strict=True):
            if tls:
                assert self.spawn("flwr", "supernode", "register", f"{name}.key.pub", "mine").wait(300) == 0
                flags = ["--root-certificates", "server.pem", "--auth-supernode-private-key", f"{name}.key"]
            node = ["--superlink", address, "--node-config", f'name="{name}" data="{name}.npz"']
            self.nodes[name] = self.spawn("flower-supernode", *flags, *loopback, node_port, *node)
        self.spawn("flwr", "run", ".", "mine", "--stream", "--run-config", "rounds=2 clients=2")

    def history(self):
        return (
            read_tensors(self.checkpoint, "federation", 1)[1]["history"] if self.checkpoint.exists() else []
        )

    def says(self, text):
        return any(text in log.read_text() for log in self.root.glob("*.log"))

    def kill(self, *processes):
        for process in processes:
            self.killed.add(process)
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


@pytest.mark.skipif(sys.platform == "win32", reason="kills process groups")
def test_real_processes_equal_the_engine_and_survive_kills(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    pytest.importorskip("flwr")
    first, second = Deployment(tmp_path / "first"), Deployment(tmp_path / "second")
    try:
        first.start()
        first.wait_until(lambda: len(first.history()) == 1)
        first.kill(first.nodes["south"])  # its request for round 2 is on its way
        # Flower takes a minute to miss it. Meanwhile new processes resume from round 1, with TLS and keys.
        shutil.copy(first.checkpoint, second.checkpoint)
        assert len(second.history()) == 1
        second.start(tls=True)
        second.wait_until(lambda: len(second.history()) == 2 and second.says("Resuming after round 1"))
        first.wait_until(lambda: len(first.history()) == 2)
    finally:
        first.kill(*first.processes)
        second.kill(*second.processes)

    assert [list(record["left_out"]) for record in first.history()] == [[], ["south"]]
    example = runpy.run_path(str(first.folder / "federation.py"))
    app = _App(*(example[name] for name in ("model", "load_data", "method", "local")))
    for deployment, present in (first, ["north"]), (second, REAL):
        expected = replay(app, lambda n: {"data": first.folder / f"{n}.npz"}, [REAL, present], REAL)
        assert_same(load_shared_model(app.model, deployment.checkpoint), expected)


def test_the_example_has_data_for_each_client_that_it_waits_for(tmp_path):
    write_flower_app(tmp_path)
    config = tomllib.loads((tmp_path / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert sorted(path.stem for path in tmp_path.glob("*.npz")) == list(NAMES) and config["clients"] == 3
