"""The kept results, the tables drawn from them and the README stay in step. Nothing here trains on MNIST."""

import json
import re
import zlib
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from clair_nb.cli.app import main
from clair_nb.core.data import DataUnavailable
from clair_nb.core.plots import markdown_table, save_figure
from clair_nb.experiments import report, reproduce
from clair_nb.experiments._tables import NAMES, average_table, mean_of, select, table_cell
from clair_nb.experiments._verdicts import verdict_table
from clair_nb.experiments.published import published
from clair_nb.experiments.report import write_report
from clair_nb.experiments.speed import _contenders, _measure, speed_report

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "paper_figures"


@pytest.fixture(scope="module")
def results():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reproduce, "_run", lambda config, **_: pytest.fail(f"No kept result for {config}"))
        return reproduce.run_protocol(folder=KEPT)


def test_the_kept_runs_are_the_full_protocol_and_nothing_else(results):
    assert len(results) == len(list((KEPT / "runs").iterdir()))
    seeds = Counter(
        (r["config"]["method"], r["config"]["benchmark"], r["config"]["scenario"]) for r in results
    )
    for benchmark, epochs in {"split-mnist": 10, "permuted-mnist": 5}.items():
        for method in ("placlair", "adaclair", "masclair", "ewc", "bbb", "vcl", "finetune"):
            assert seeds[method, benchmark, "domain"] == 3
            assert {r["config"]["settings"]["epochs"] for r in select(results, benchmark, method)} == {epochs}
    assert all(r["config"]["limit"] is None and r["environment"]["hardware"] for r in results)


@pytest.fixture(scope="module")
def figures(results, tmp_path_factory):
    """The report, written afresh: the folder of its tables, and its figures by name."""
    folder, drawn = tmp_path_factory.mktemp("report"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "save_figure", lambda figure, stem: drawn.update({stem.name: figure}))
        write_report(results, folder)
    return folder, drawn


def test_the_kept_tables_come_from_the_kept_runs(figures):
    tables = list(figures[0].iterdir())
    assert len(tables) == 27 and len(figures[1]) == 5
    for fresh in tables:
        assert fresh.read_bytes() == (KEPT / fresh.name).read_bytes(), "run `clair-nb reproduce`"


@pytest.mark.parametrize(("family", "panel"), [("split", 0), ("permuted", 1)])
def test_the_figures_draw_the_kept_runs(results, figures, family, panel):
    drawn, runs = figures[1], select(results, family, "masclair")
    average, final = drawn["headline"].axes[panel].lines
    for line, metric in (average, "paper_average"), (final, "final_accuracy"):
        assert line.get_xdata()[2] == pytest.approx(100 * np.mean([run["metrics"][metric] for run in runs]))
    curves = {line.get_label(): line.get_ydata() for line in drawn[f"figure_{panel + 1}"].axes[0].lines}
    assert curves["MasCLAIR"][-1] == pytest.approx(np.mean([run["variance"][-1] for run in runs]))
    cells = [float(text.get_text()) for text in drawn[f"matrices_{family}"].axes[2].texts]
    assert cells[-5:] == pytest.approx(100 * np.mean([run["accuracy"][-1] for run in runs], 0), abs=0.51)


@pytest.mark.skipif(
    f"matplotlib=={version('matplotlib')}" not in (ROOT / "constraints.txt").read_text("utf-8").split(),
    reason="another Matplotlib than the pinned one draws other pixels",
)
def test_the_kept_pictures_are_those_figures(figures, tmp_path):
    def page(path):
        return zlib.decompressobj().decompress(path.read_bytes().partition(b"stream\n")[2])

    for name, figure in figures[1].items():
        save_figure(figure, tmp_path / name)
        fresh, kept = (imread(folder / f"{name}.png") for folder in (tmp_path, KEPT))
        assert (abs(fresh - kept) > 0.25).mean() < 1e-4, name  # a moved curve changes far more pixels
        fresh, kept = (
            re.findall(rb"-?\d+\.\d+", page(folder / f"{name}.pdf")) for folder in (tmp_path, KEPT)
        )
        assert len(fresh) > 100
        np.testing.assert_allclose(np.array(fresh, float), np.array(kept, float), atol=0.5, err_msg=name)


def test_the_readme_and_the_page_show_the_kept_results(results):
    rows = re.findall(r"^\| ([^|]+) \|(.* ± .*)\|$", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)
    assert len(rows) >= 5
    for name, cells in rows:
        method = next(key for key, value in NAMES.items() if value == name.strip("`"))
        runs = select(results, "split", method)
        expected = [table_cell(runs, "paper_average"), table_cell(runs, "final_accuracy")]
        assert [cell.strip() for cell in cells.split("|")][-2:] == expected

    cells = json.loads((ROOT / "nbs/7_experiments/04_reproduction.ipynb").read_text(encoding="utf-8"))[
        "cells"
    ]
    shown = ["".join(o["data"].get("text/markdown", "")) for cell in cells for o in cell.get("outputs", [])]
    header, *table = average_table(results)
    shown = "\n".join(shown).replace("\N{NO-BREAK SPACE}", " ")
    assert markdown_table(header, table) in shown
    for _, claim, verdict, measured in verdict_table(results)[1:]:
        assert f"| {claim} | **{verdict}** | {measured} |" in shown


def test_masclair_is_the_mask_with_the_adaptive_kl_and_near_its_published_average(results):
    for family in ("split", "permuted"):
        runs = select(results, family, "masclair")
        assert all(run["config"]["settings"]["adaptive"] for run in runs)
        assert not any(run["config"]["settings"]["adaptive"] for run in select(results, family, "mask-alone"))
        assert abs(mean_of(runs, "paper_average") - published()["average"]["masclair"][family]) < 2


def test_a_tie_supports_no_claim(results):
    verdicts = {(family, claim): verdict for family, claim, verdict, _ in verdict_table(results)}
    assert verdicts["split", "MasCLAIR beats AdaCLAIR, which beats PlaCLAIR"] == "in part (1 of 2)"
    one_seed = verdict_table([result for result in results if result["config"]["seed"] == 0])
    assert {verdict for family, _, verdict, _ in one_seed[1:] if family != "both"} == {"undecided"}


def test_a_report_names_the_methods_that_it_lacks(results, tmp_path):
    with pytest.raises(ValueError, match="no results for gem"):
        write_report([result for result in results if result["config"]["method"] != "gem"], tmp_path)


def test_a_bad_device_or_data_set_is_found_before_any_training(tmp_path, monkeypatch):
    def only_mnist(name, _):
        if name != "mnist":
            raise DataUnavailable(name)

    monkeypatch.setattr(reproduce, "_run", lambda config, **_: pytest.fail("trained"))
    monkeypatch.setattr(reproduce, "load_images", only_mnist)
    with pytest.raises(ValueError, match="not available"):
        reproduce.run_protocol(folder=tmp_path, device="cuda:99")
    with pytest.raises(DataUnavailable, match="fashion-mnist"):
        reproduce.run_protocol(folder=tmp_path)


def test_a_quick_run_is_labelled_and_leaves_the_full_one_alone(results, tmp_path, monkeypatch):
    def instant(config, **_):
        family = config["benchmark"].partition("-")[0]
        return {**select(results, family, config["method"], config["scenario"])[0], "config": config}

    monkeypatch.setattr(reproduce, "_run", instant)
    monkeypatch.setattr(reproduce, "load_images", lambda *_: None)
    titles = []
    monkeypatch.setattr(report, "save_figure", lambda figure, _: titles.append(figure.get_suptitle()))
    command = ["reproduce", "--quick", "--out", str(tmp_path)]
    assert main(command) == main(command) == 0
    tables = [path for path in tmp_path.iterdir() if path.suffix in (".md", ".csv", ".tex")]
    assert len(tables) == 27 and all("quick run" in path.read_text(encoding="utf-8") for path in tables)
    assert len(titles) == 10 and all("QUICK RUN" in title for title in titles)
    assert not (tmp_path / "quick").exists()

    full = (KEPT / "table_3.md").read_bytes()
    (tmp_path / "table_3.md").write_bytes(full)
    assert main(command) == 0
    assert (tmp_path / "table_3.md").read_bytes() == full and (tmp_path / "quick/table_3.md").exists()


def test_every_contender_of_the_benchmark_runs():
    measured = _measure(_contenders(batch=8, kernels=16), rounds=1, progress=False)
    assert measured["CLAIR, full covariance"]["train_mb"] > measured["CLAIR"]["train_mb"]
    kept = json.loads((KEPT / "speed.json").read_text())
    assert "obvious ÷ CLAIR" in speed_report({**kept, "base": measured})
