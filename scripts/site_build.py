"""Render the site into _docs/. Given words, keep only the pages whose path holds one of them."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import site_reference
import yaml
from fastcore.nbio import read_nb, write_nb
from nbdev.processors import FilterDefaults
from nbdev.quarto_render import render_quarto
from site_pages import NBS, ROOT, address, equations, markdown, notebooks, prepare

SITE = ROOT / "_docs"
REFERENCE = Path("8_look_up/40_reference.ipynb")


def stage(project: Path, wanted: list[str]) -> None:
    """Write the Quarto project: the notebooks as pages, and the reference."""
    shutil.copytree(NBS, project, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
    for page in notebooks():
        if any(part in page.as_posix() for part in wanted):
            notebook = prepare(page)
            if page == REFERENCE:
                notebook.cells.append(markdown(site_reference.contents(on_site=True)))
            FilterDefaults()(notebook)
            write_nb(notebook, project / page)
    for page, text in site_reference.pages().items():
        if any(part in page.as_posix() for part in wanted):
            (project / page).write_text(text, encoding="utf-8")
    # Quarto crashes on a section with no pages, as a partial build has.
    config = yaml.safe_load((NBS / "_quarto.yml").read_text(encoding="utf-8"))
    items = config["website"]["sidebar"]["contents"]
    items[:] = [item for item in items if any(project.glob(item.get("href") or item["contents"]))]
    (project / "_quarto.yml").write_text(yaml.safe_dump(config), encoding="utf-8")


def search_entries() -> Iterator[dict[str, str]]:
    """Quarto indexes whole sections. Give each numbered equation and public name a hit of its own."""
    for page in notebooks():
        cells = read_nb(NBS / page).cells
        title = cells[0].source.splitlines()[0].strip("# ")
        for number in (number for cell in cells for number in equations(cell)):
            name = f"Equation {number}"
            text = f"{name} is derived in: {title}"
            yield {"href": f"{address(page)}#equation-{number}", "title": name, "section": name, "text": text}
    for entry in site_reference.entries():
        text = f"{entry.name}: {entry.summary}"
        yield {"href": entry.address, "title": entry.name, "section": entry.anchor, "text": text}


def main(wanted: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        stage(project, wanted)
        render_quarto(project, project / "_docs", n_workers=int(os.environ.get("JOBS", "2")))
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.move(project / "_docs", SITE)
    for page in notebooks():
        (SITE / "nbs" / page).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(NBS / page, SITE / "nbs" / page)
    index = json.loads((SITE / "search.json").read_text(encoding="utf-8"))
    for entry in search_entries():
        # Among the hits at one address Quarto puts the top of the page first, so ours get another address.
        href = entry["href"].replace("#", "?exact#")
        index.append(entry | {"objectID": href, "href": href})
    (SITE / "search.json").write_text(json.dumps(index), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:] or [""])
