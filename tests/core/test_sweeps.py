"""Sweeps on local processes and on a real Ray cluster, bound to loopback."""

import os
import signal

import pytest

from clair_nb.core._workers import _gpu_share
from clair_nb.core.sweeps import sweep
from clair_nb.experiments.reproduce import _config, _run

CONFIGS = [_config("split-digits", "finetune", seed=seed, limit=32, epochs=1) for seed in range(3)]


def scores(results):
    return [(result["accuracy"], result["metrics"]) for result in results]


def test_local_jobs_give_the_serial_results(tmp_path):
    assert scores(sweep(_run, CONFIGS, tmp_path / "a", jobs=2)) == scores(
        sweep(_run, CONFIGS, tmp_path / "b")
    )


def test_a_nan_is_an_error_and_is_not_cached(tmp_path):
    with pytest.raises(ValueError, match="not JSON compliant"):
        sweep(lambda config: {"loss": config["loss"] * float("inf")}, [{"loss": 0}], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_found_before_any_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot be written"):
        sweep(lambda config: pytest.fail("ran"), [{}], tmp_path / "file/runs")


def test_ray_refuses_a_gpu_that_it_lacks_and_survives_a_killed_worker(cluster, tmp_path):
    with pytest.raises(ValueError, match="this Ray cluster has no GPU"):
        sweep(_run, CONFIGS, tmp_path, ray_address=cluster, device="cuda")
    killed = tmp_path / "killed"

    def dies_once(config):
        if config["seed"] == 1 and not killed.exists():
            killed.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return _run(config)

    results = sweep(dies_once, CONFIGS, tmp_path / "ray", ray_address=cluster)
    assert int(killed.read_text()) != os.getpid()
    assert scores(results) == scores(sweep(_run, CONFIGS, tmp_path / "local"))


def test_ray_reserves_only_the_part_of_a_gpu_that_a_run_needs():
    cluster = {"CPU": 16, "GPU": 2}
    assert [_gpu_share(cluster, device, 4) for device in ("cpu", "auto", "cuda")] == [0, 0.25, 0.25]
    assert 0.99 < 3 * _gpu_share(cluster, "cuda", 3) <= 1
    assert _gpu_share({"CPU": 16}, "auto", 1) == 0
    with pytest.raises(ValueError, match="use the device 'cuda', not 'cuda:1'"):
        _gpu_share(cluster, "cuda:1", 1)
