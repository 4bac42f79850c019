"""CIFAR through torchvision, with a tiny archive in the published layout on a loopback server."""

import hashlib
import io
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from torchvision import datasets

from clair_nb.continual.scenarios import load_benchmark
from clair_nb.core import data
from clair_nb.core.data import DataUnavailable, cifar_sample, load_images


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture(params=[10, 100])
def served(request, tmp_path, monkeypatch):
    """The number of classes, and the archive that torchvision will find."""
    classes = request.param
    kind = getattr(datasets, f"CIFAR{classes}")
    folder, archive = tmp_path / kind.base_folder, tmp_path / kind.filename
    folder.mkdir()
    rows = (np.arange(classes)[:, None] + np.arange(3).repeat(1024)).astype(np.uint8)  # label + channel
    batch = {"data": rows, "labels" if classes == 10 else "fine_labels": list(range(classes))}
    (folder / "batch").write_bytes(pickle.dumps(batch | {kind.meta["key"]: list(range(classes))}))
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, folder.name)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(kind, "url", f"http://127.0.0.1:{server.server_port}/{archive.name}")
    monkeypatch.setattr(kind, "tgz_md5", md5(archive))
    monkeypatch.setattr(kind, "meta", kind.meta | {"filename": "batch", "md5": md5(folder / "batch")})
    for part in ("train_list", "test_list"):
        monkeypatch.setattr(kind, part, [["batch", md5(folder / "batch")]])
    yield classes, archive
    server.shutdown()
    server.server_close()


def test_the_classes_are_dealt_in_order_with_their_channels_first(served, tmp_path, capsys):
    classes, archive = served
    scenario = load_benchmark(f"split-cifar{classes}", "class", data_dir=tmp_path / "data")
    assert (len(scenario.train), scenario.problem.shape) == (5 if classes == 10 else 10, (3, 32, 32))
    assert [y for task in scenario.train for y in task.y.tolist()] == list(range(classes))
    assert scenario.test[-1].x[-1, :, 5, 7].tolist() == [classes - 1, classes, classes + 1]
    assert not capsys.readouterr().out
    archive.unlink()  # the second time needs no download
    domain = load_benchmark(f"split-cifar{classes}", "domain", data_dir=tmp_path / "data")
    assert domain.problem.outputs == classes // len(domain.train)


def test_an_altered_file_is_not_read(served, tmp_path):
    classes, archive = served
    archive.unlink()
    (batch,) = tmp_path.glob("*/batch")
    batch.write_bytes(batch.read_bytes()[:-1])
    with pytest.raises(DataUnavailable, match="missing or damaged, and could not be downloaded"):
        load_images(f"cifar{classes}", tmp_path)


def test_the_sample_is_cut_from_the_whole_archive_and_checked(tmp_path, monkeypatch):
    def publish(first):
        files = {
            "train/cat/0000": first,
            "train/cat/0300": b"b",
            "test/cat/0099": b"c",
            "test/cat/0100": b"d",
        }
        with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"repository/{name}.jpg")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(data, "_SAMPLE_URL", (tmp_path / "all.tar.gz").as_uri())
    digest = hashlib.sha256(b"test/cat/0099.jpgctrain/cat/0000.jpga").hexdigest()
    monkeypatch.setattr(data, "_SAMPLE_SHA256", digest)
    with pytest.raises(DataUnavailable, match="could not be read .* Save a whole copy"):
        cifar_sample(tmp_path)
    publish(b"other")
    with pytest.raises(DataUnavailable, match="checksum differs"):
        cifar_sample(tmp_path)
    publish(b"a")
    assert sorted(path.read_bytes() for path in cifar_sample(tmp_path).rglob("*.jpg")) == [b"a", b"c"]
