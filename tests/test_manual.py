"""What the site promises, as far as it can be checked without building it."""

import ast
import builtins
import re

import pytest
import site_pages
import site_reference
import yaml
from fastcore.nbio import mk_cell, read_nb
from site_pages import NBS, ROOT

import clair_nb
from clair_nb.experiments.methods import METHODS


@pytest.fixture(scope="module")
def entries():
    return [each for entry in site_reference.entries() for each in (entry, *entry.members())]


@pytest.fixture(scope="module")
def pages():
    return {page: site_pages.prepare(page) for page in site_pages.notebooks()}


def visible_code(notebook):
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            yield from re.findall(r"^`{5}python\n(.*?)\n`{5}$", cell.source, re.S | re.M)
        elif cell.cell_type == "code" and not re.search(
            r"^#\| (hide|exporti?\b|echo: false)", cell.source, re.M
        ):
            yield cell.source


def test_the_sidebar_reaches_every_notebook():
    patterns = re.findall(r"\w[\w/*]+\.ipynb", (NBS / "_quarto.yml").read_text(encoding="utf-8"))
    reached = {path.relative_to(NBS) for pattern in patterns for path in NBS.glob(pattern)}
    assert reached == set(site_pages.notebooks())


def test_every_argument_has_a_meaning(entries):
    found = [(entry, each.name) for entry in entries for each in entry.parameters or []]
    missing = [f"{entry.anchor}({name})" for entry, name in found if not entry.meaning(name)]
    assert len(found) > 500
    assert not missing, "write a `# meaning` beside each of: " + ", ".join(missing)


def test_the_glossary_speaks_only_of_arguments_that_exist(entries):
    keys = {key for entry in entries for each in entry.parameters or [] for _, key in entry.keys(each.name)}
    assert set(site_reference.GLOSSARY["names"]) - keys - {entry.name for entry in entries} == set()


def test_a_meaning_is_inherited_and_the_glossary_never_masks_a_comment(entries):
    ada = next(entry for entry in entries if entry.name == "AdaCLAIR")
    assert (
        ada.meaning("clip") == site_reference.comments("clair_nb.continual.learners")["GradientLearner.clip"]
    )
    assert re.fullmatch("how much of the covariance is propagated; .*full.*", ada.meaning("covariance"))
    assert ada.meaning("no_such_argument") == ""


def test_every_public_name_has_its_source_on_a_page(entries, pages):
    for entry in (entry for entry in entries if not entry.owner):
        assert any(f'id="source-{entry.name}"' in cell.source for cell in pages[entry.notebook].cells), (
            entry.anchor
        )
        defines = rf"^(def |class )?{entry.name}\b"
        assert any(re.search(defines, code, re.M) for code in visible_code(pages[entry.notebook])), (
            entry.anchor
        )


def test_the_reference_has_all_that_the_root_exports(entries):
    exported = [getattr(clair_nb, name) for name in clair_nb.__all__]
    listed = [entry.thing for entry in entries]
    assert [thing for thing in exported if callable(thing) and thing not in listed] == []


def test_visible_code_uses_no_name_that_the_page_hides(pages):
    for page, notebook in pages.items():
        nodes = [node for code in visible_code(notebook) for node in ast.walk(ast.parse(code))]
        used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        bound |= {getattr(node, key, None) or "" for node in nodes for key in ("name", "asname", "arg")}
        assert used - {name.split(".")[0] for name in bound} - {*dir(builtins), "__file__"} == set(), page


def test_a_hidden_cell_is_shown_only_if_visible_code_needs_it():
    sources = [
        "#| hide\nimport math",  # needed through the next
        "#| hide\ndef area(r):\n    return math.pi * r**2",
        "#| hide\nx = 0\nassert area(x) == 0",  # its `x` is never read by visible code
        "#| hide\ndef run(command): ...",
        'run("clair-nb info model")',
        "#| export\ndef _guard(): ...",
        "x = 2\narea(x)",
    ]
    assert site_pages.to_fold([mk_cell(source) for source in sources]) == {0, 1, 5}


def test_commands_are_shown_as_shell_commands(pages):
    for page, notebook in pages.items():
        assert not [code for code in visible_code(notebook) if re.search(r'\brun\(\s*f?"clair-nb', code)], (
            page
        )
    quickstart = next(notebook for page, notebook in pages.items() if "photos" in page.name)
    assert any("sh\nclair-nb learn shop.clair week1" in cell.source for cell in quickstart.cells)


def test_every_figure_has_alt_text():
    missing = [
        f"{page} (cell {cell.idx_})"
        for page in site_pages.notebooks()
        for cell in read_nb(NBS / page).cells
        if re.search(r"!\[\]\([^)]*\)(?!\{[^}]*alt=)", cell.source)
        or any(
            kind.startswith("image/") for output in cell.get("outputs", []) for kind in output.get("data", {})
        )
        and not cell.directives.keys() & {"fig-alt", "hide"}
    ]
    assert not missing, "add a `#| fig-alt:` line to: " + ", ".join(missing)


def test_the_citation_file_describes_this_release():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == clair_nb.__version__
    assert citation["references"][0]["title"] in " ".join(
        (ROOT / "README.md").read_text(encoding="utf-8").split()
    )


def test_the_page_for_contributors_gives_each_format_its_version():
    page = (NBS / "8_look_up/05_contributing.ipynb").read_text(encoding="utf-8")
    in_code = {
        (path.parent.name, version)
        for path in (ROOT / "clair_nb").rglob("*.py")
        for version in re.findall(r"^[\w, ]*FORMAT = (?:\S+, )?(\d+)", path.read_text(encoding="utf-8"), re.M)
    }
    in_code |= {("duality", str(METHODS[name].version)) for name in ("exact", "exact-wide")}
    assert set(re.findall(r"\| `(\w+)` \| (\d+) \|", page)) == in_code
