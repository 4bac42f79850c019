"""Reading and downloading MNIST-style files. The downloads come from a server on loopback."""

import gzip
import hashlib
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from torchvision.datasets import MNIST

from clair_nb.cli.app import main
from clair_nb.core.data import _FILES, DataUnavailable, load_images
from clair_nb.experiments.methods import run_benchmark


def write_set(folder, labels=(3, 1, 4)):
    folder.mkdir(parents=True, exist_ok=True)
    images = struct.pack(">4I", 0x803, 3, 28, 28) + bytes(range(196)) * 12
    for name in _FILES:
        body = images if "images" in name else struct.pack(">2I", 0x801, len(labels)) + bytes(labels)
        (folder / f"{name}.gz").write_bytes(gzip.compress(body))


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """The folder, empty at first, that stands in for torchvision's mirrors."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


def test_download_goes_to_the_cache_and_prints_no_result(mirror, tmp_path, monkeypatch, capsys):
    write_set(mirror)
    resources = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in mirror.iterdir()]
    monkeypatch.setattr(MNIST, "resources", resources)
    monkeypatch.delenv("CLAIR_NB_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert load_images("mnist").test_y.tolist() == [3, 1, 4]
    assert (tmp_path / "cache/clair_nb/MNIST/raw").is_dir() and not capsys.readouterr().out


def test_workers_that_need_the_data_at_once_download_it_once(mirror, tmp_path, monkeypatch):
    write_set(mirror)
    resources = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in mirror.iterdir()]
    monkeypatch.setattr(MNIST, "resources", resources)
    downloads, download = [], MNIST.download
    monkeypatch.setattr(MNIST, "download", lambda self: downloads.append(download(self)))
    with ThreadPoolExecutor(4) as pool:
        sets = list(pool.map(partial(load_images, "mnist"), [tmp_path / "data"] * 4))
    assert [images.test_y.tolist() for images in sets] == [[3, 1, 4]] * 4 and len(downloads) == 1


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataUnavailable, match="train-images-idx3-ubyte is missing and the download failed"):
        load_images("mnist", tmp_path)


def test_a_truncated_file_is_named_and_kept(tmp_path):
    write_set(tmp_path / "MNIST/raw")
    path = tmp_path / "MNIST/raw/t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ValueError, match="t10k-images-idx3-ubyte.gz is truncated"):
        load_images("mnist", tmp_path)
    assert path.stat().st_size == 60


@pytest.mark.parametrize(
    ("labels", "message"), [((3, 1, 12), "out of the range"), ((3, 1), "holds 2 labels")]
)
def test_labels_must_fit(tmp_path, labels, message):
    write_set(tmp_path / "MNIST/raw", labels)
    with pytest.raises(ValueError, match=message):
        load_images("mnist", tmp_path)


def test_the_demo_says_when_it_has_no_mnist(tmp_path, capsys, monkeypatch):
    def briefly(benchmark, method, **flags):
        settings = {"kernels": 4} if method == "exact" else {}
        return run_benchmark(benchmark, method, limit=16, settings=settings, **flags)

    monkeypatch.setattr("clair_nb.experiments.methods.run_benchmark", briefly)
    assert main(["demo", "--data-dir", str(tmp_path), "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "MNIST is not available" in printed and "NOT MNIST" in printed and "final accuracy" in printed
    assert (tmp_path / "demo.png").exists()


def test_real_mnist_is_the_published_data(data_dir):
    images = load_images("mnist", data_dir)
    stored = struct.pack(">4I", 0x803, 10_000, 28, 28) + images.test_x.numpy().tobytes()
    assert hashlib.md5(stored).hexdigest() == "2646ac647ad5339dbf082846283269ea"
    assert len(images.train_y) == 60_000
