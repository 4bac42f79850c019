"""Render the site into _docs/. Given words, keep only the pages whose path holds one of them."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import site_reference
import yaml
from fastcore.nbio import read_nb, write_nb
from nbdev.processors import FilterDefaults
from nbdev.quarto_render import render_quarto
from site_pages import NBS, ROOT, address, equations, markdown, notebooks, pictures, prepare

SITE = ROOT / "_docs"
CHANGELOG = Path("8_look_up/changelog.qmd")


def staged(items: list, project: Path) -> Iterator[dict | str]:
    """The sidebar's items, with patterns spelt out. Quarto crashes on an empty section."""
    for item in items:
        if isinstance(item, str):
            yield from sorted(path.relative_to(project).as_posix() for path in project.glob(item))
        elif "section" in item:
            if contents := list(staged(item["contents"], project)):
                yield item | {"contents": contents}
        elif (project / item.get("href", "")).exists():
            yield item


def stage(project: Path, wanted: list[str]) -> None:
    """Write the Quarto project: the notebooks as pages, and the reference."""
    shutil.copytree(NBS, project, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
    for page in notebooks():
        if any(part in page.as_posix() for part in wanted):
            notebook = prepare(page)
            if page.match("8_look_up/*_reference.ipynb"):
                notebook.cells.append(markdown(site_reference.contents(on_site=True)))
            FilterDefaults()(notebook)
            write_nb(notebook, project / page)
            for picture in pictures(page):
                (project / picture).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / picture, project / picture)
    changes = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    for page, text in (site_reference.pages() | {CHANGELOG: changes}).items():
        if any(part in page.as_posix() for part in wanted):
            (project / page).write_text(text, encoding="utf-8")
    config = yaml.safe_load((NBS / "_quarto.yml").read_text(encoding="utf-8"))
    sidebar = config["website"]["sidebar"]
    sidebar["contents"] = list(staged(sidebar["contents"], project))
    (project / "_quarto.yml").write_text(yaml.safe_dump(config), encoding="utf-8")


def search_entries() -> Iterator[dict[str, str]]:
    """Quarto indexes whole sections. Give each numbered equation, name and method a hit."""
    for page in notebooks():
        cells = read_nb(NBS / page).cells
        title = cells[0].source.splitlines()[0].strip("# ")
        for number in (number for cell in cells for number in equations(cell)):
            name = f"Equation {number}"
            text = f"{name} is derived in: {title}"
            yield {"href": f"{address(page)}#equation-{number}", "title": name, "section": name, "text": text}
    for entry in (each for name in site_reference.entries() for each in (name, *name.members())):
        text = f"{entry.title}: {entry.summary}"
        yield {"href": entry.address, "title": entry.title, "section": entry.anchor, "text": text}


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
        # It must begin with `?q=`, or Quarto appends the query a second time.
        href = entry["href"].replace("#", f"?q={quote(entry['title'])}#")
        index.append(entry | {"objectID": href, "href": href})
    (SITE / "search.json").write_text(json.dumps(index), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:] or [""])
