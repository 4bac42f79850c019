"""Turn a notebook into a page that a reader can work from.

nbdev drops every `#| export` and `#| hide` cell from the site, and the code that is left then fails when
pasted. Here exported cells come back folded, and so does each hidden cell that visible code depends on.
"""

import ast
import json
import re
import symtable
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from fastcore.nbio import NbCell, mk_cell, read_nb
from nbdev.config import nbpath2html

ROOT = Path(__file__).resolve().parent.parent
NBS = ROOT / "nbs"
EXPORTED = {"export", "exporti", "exports"}
IMPORTS = (ast.Import, ast.ImportFrom)
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
TAG = re.compile(r"\\tag\{(\d+)\}")
PICTURE = re.compile(r"\]\(\.\./((?:\.\./)*paper_figures/[\w/-]+\.png)")


def notebooks() -> list[Path]:
    """Every notebook, relative to `nbs/`, in reading order."""
    found = (path.relative_to(NBS) for path in NBS.rglob("*.ipynb"))
    return sorted(path for path in found if ".ipynb_checkpoints" not in path.parts)


def module_of(page: Path) -> str | None:
    found = re.search(r'"#\| default_exp ([\w.]+)', (NBS / page).read_text(encoding="utf-8"))
    return found and f"clair_nb.{found[1]}"


def address(page: Path) -> str:
    return nbpath2html(page).as_posix()


def reference_page(module: str) -> Path:
    return Path("8_look_up", f"api_{module.split('.')[1]}.qmd")


def is_public(module: str) -> bool:
    return "._" not in module


def code_of(cell: NbCell) -> str:
    return re.sub(r"^#\|.*\n?", "", cell.source, flags=re.M).strip()


def commands(cell: NbCell) -> list[str]:
    """The commands of a cell that holds nothing but lines like `run("clair-nb ...")`."""
    found = []
    for statement in ast.parse(cell.source).body:
        match statement:
            case ast.Expr(ast.Call(ast.Name("run"), [ast.Constant(str(line))])) if line.startswith(
                "clair-nb"
            ):
                found.append(line)
            case _:
                return []
    return found


def names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The global names that a statement binds, and those that it needs beforehand."""
    top = symtable.symtable(ast.unparse(statement), "cell", "exec")
    binds = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    needs, scopes = set(), [top]
    for scope in scopes:
        needs |= {
            each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced()
        }
        scopes += scope.get_children()
    if isinstance(statement, ast.AugAssign):
        return binds, needs | binds
    return binds, needs - binds if hasattr(statement, "body") else needs


def to_fold(cells: list[NbCell]) -> set[int]:
    """The cells that nbdev would hide and that a reader needs, found by walking the page backwards."""
    folded: set[int] = set()
    needed: set[str] = set()
    for i, cell in reversed(list(enumerate(cells))):
        if cell.cell_type != "code" or commands(cell):
            continue
        statements = [names(statement) for statement in ast.parse(cell.source).body]
        marks = cell.directives
        if marks.keys() & {"hide", "export", "exporti"} or marks.get("echo") == "false":
            if not (marks.keys() & EXPORTED or any(binds & needed for binds, _ in statements)):
                continue
            folded.add(i)
        for binds, needs in reversed(statements):
            needed = needed - binds | needs
    return folded


def anchors(cell: NbCell) -> str:
    """Targets for the reference's links to the source."""
    body = ast.parse(cell.source).body if cell.directives.keys() & EXPORTED else []
    defined = {name for each in body if not isinstance(each, IMPORTS) for name in names(each)[0]}
    return "".join(f'<div id="source-{name}"></div>' for name in sorted(defined) if name[0] != "_")


def fence(code: str, language: str) -> str:
    return f"`````{language}\n{code}\n`````"


def markdown(*blocks: str) -> NbCell:
    return mk_cell("\n\n".join(filter(None, blocks)), "markdown")


def html(text: str) -> str:
    return text and fence(text, "{=html}")


def fold(cells: list[NbCell]) -> NbCell:
    """Several neighbouring cells behind one line, which says what is there."""
    body = [statement for cell in cells for statement in ast.parse(cell.source).body]
    defined = [f"<code>{each.name}</code>" for each in body if isinstance(each, DEFINITIONS)]
    listed = ", ".join(defined[:4]) + (f" and {len(defined) - 4} more" if len(defined) > 4 else "")
    if any(isinstance(each, IMPORTS) for each in body):
        label = f"Imports, {listed}" if listed else "Imports and set-up"
        label = "Imports" if all(isinstance(each, IMPORTS) for each in body) else label
    else:
        label = f"Source of {listed}" if listed else "Set-up"
    blocks = [block for cell in cells for block in (html(anchors(cell)), fence(code_of(cell), "python"))]
    return markdown(
        html(f'<details class="aside-code"><summary>{label}</summary>'), *blocks, html("</details>")
    )


def heading(page: Path, cells: list[NbCell]) -> NbCell:
    """The line under the title: the notebook to download, its file and its module."""
    up = "../" * (len(page.parts) - 1)
    file = f"nbs/{page.as_posix()}"
    parts = [f'<a href="{up}{file}" download>Download the notebook</a>', f"<code>{file}</code>"]
    if module := module_of(page):
        source = (ROOT / module.replace(".", "/")).with_suffix(".py").read_text(encoding="utf-8")
        name = f"<code>{module}</code>"
        if is_public(module) and "__all__ = []" not in source:
            name = f'<a href="{up}{address(reference_page(module))}#{module}">{name}</a>'
        parts.append(f"exports {name}")
    if any(cell.cell_type == "code" and re.search(r"""["']\.\./""", cell.source) for cell in cells):
        parts.append("reads files of the repository, so run it in a clone")
    return markdown(html(f'<p class="page-source">{" · ".join(parts)}</p>'))


def equations(cell: NbCell) -> list[str]:
    return TAG.findall(cell.source) if cell.cell_type == "markdown" else []


def anchored(formula: re.Match[str]) -> str:
    return "".join(f"[]{{#equation-{number}}}" for number in TAG.findall(formula[0])) + formula[0]


def pictures(page: Path) -> list[Path]:
    """The pictures that a page links in `paper_figures/`, which the site holds beside its chapters."""
    found = PICTURE.findall((NBS / page).read_text(encoding="utf-8"))
    return [Path(link.lstrip("./")) for link in found]


def shown(cell: NbCell) -> Iterator[NbCell]:
    """A cell, after whatever must stand before it."""
    if cell.cell_type == "markdown":
        cell.source = re.sub(r"\$\$.+?\$\$", anchored, cell.source, flags=re.S)
        cell.source = PICTURE.sub(r"](\1", cell.source)
    elif cell.cell_type == "code" and not cell.directives.keys() & {"hide", "export", "exporti"}:
        marks = cell.directives
        if "fig-alt" in marks:  # Quarto reads it as YAML, where a colon or a quote has a meaning
            marks["fig-alt"] = json.dumps(marks["fig-alt"].strip('"'), ensure_ascii=False)
        if lines := commands(cell):
            marks["echo"] = "false"
            yield markdown(fence("\n".join(lines), "sh"))
        elif targets := anchors(cell):
            yield markdown(html(targets))
        cell.directives = marks
    yield cell


def prepare(page: Path) -> dict:
    """The notebook at `nbs/page`, ready for nbdev's own processors."""
    notebook = read_nb(NBS / page)
    title, *cells = (cell for cell in notebook.cells if "default_exp" not in cell.directives)
    folded = to_fold(cells)
    notebook.cells = [title, heading(page, cells)]
    for is_folded, group in groupby(enumerate(cells), key=lambda item: item[0] in folded):
        neighbours = [cell for _, cell in group]
        if is_folded:
            notebook.cells.append(fold(neighbours))
        notebook.cells += [each for cell in neighbours for each in shown(cell)]
    return notebook
