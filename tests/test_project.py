"""The project's files agree with each other."""

import ast
import configparser
import json
import re
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import clair_nb

ROOT = Path(__file__).parent.parent
NBS, PACKAGE = ROOT / "nbs", ROOT / "clair_nb"
NOTEBOOKS = {
    path.relative_to(NBS).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(NBS.rglob("*.ipynb"))
    if ".ipynb_checkpoints" not in path.parts
}
HOMES = {
    m[1]: name for name, text in NOTEBOOKS.items() if (m := re.search(r'"#\| default_exp ([\w.]+)', text))
}

# What each package may import, besides itself and `core`.
MAY_IMPORT = {
    "core": set(),
    "sites": set(),
    "propagation": {"sites"},
    "continual": {"propagation", "sites", "convert"},
    "ivon": {"sites"},
    "duality": {"propagation", "continual", "sites", "ivon"},
    "convert": {"propagation", "sites", "ivon"},
    "classifier": set(),
    "federated": {"propagation", "sites"},
}
MAY_IMPORT["experiments"] = set(MAY_IMPORT)
MAY_IMPORT["cli"] = set(MAY_IMPORT)


def imports():
    """Each (module, source module, name) of an import within the package, at any depth of the code."""
    for module in HOMES:
        path = PACKAGE.joinpath(*module.split(".")).with_suffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name(
                    "." * node.level + (node.module or ""), f"clair_nb.{module}".rpartition(".")[0]
                )
                if source.partition(".")[0] == "clair_nb":
                    for alias in node.names:
                        whole = f"{source}.{alias.name}".removeprefix("clair_nb.")
                        yield (module, whole, "") if whole in HOMES else (module, *whole.rpartition(".")[::2])


def package(module):
    return module.partition(".")[0]


def test_settings_ini_agrees_with_pyproject():
    parser = configparser.ConfigParser()
    parser.read(ROOT / "settings.ini")
    ini, toml = parser["DEFAULT"], tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = toml["project"]
    assert {key: ini[key] for key in toml["tool"]["nbdev"]} == {
        k: str(v) for k, v in toml["tool"]["nbdev"].items()
    }
    assert (ini["version"], ini["description"]) == (clair_nb.__version__, project["description"])
    assert ini["requirements"].split() == project["dependencies"]
    assert dict(entry.split("=") for entry in ini["console_scripts"].split()) == project["scripts"]


def test_every_module_comes_from_a_notebook():
    paths = [path for path in PACKAGE.rglob("*.py") if path.stem not in ("__init__", "_modidx")]
    modules = {".".join(path.relative_to(PACKAGE).with_suffix("").parts) for path in paths}
    assert modules == set(HOMES)
    assert len(HOMES) == sum('"#| default_exp' in text for text in NOTEBOOKS.values())  # no two share one


def test_packages_import_only_what_the_table_allows():
    crossings = {(module, source) for module, source, _ in imports() if source}
    assert len(crossings) > 100
    for module, source in crossings:
        assert package(source) in {package(module), "core", *MAY_IMPORT[package(module)]}, (module, source)


def test_within_a_chapter_modules_import_only_from_earlier_pages():
    for module, source, _ in imports():
        if source in HOMES and Path(HOMES[source]).parent == Path(HOMES[module]).parent:
            assert HOMES[source] < HOMES[module], f"{HOMES[module]} imports {HOMES[source]}"


def test_no_private_name_crosses_a_package():
    assert not [
        (module, source, name)
        for module, source, name in imports()
        if re.match("_[^_]", name) and package(source) != package(module)
    ]


def test_pages_are_numbered_with_no_letter_gap_or_repeat():
    for folder in [NBS, *NBS.rglob("?_*/")]:
        numbers = [int(path.name.partition("_")[0]) for path in folder.glob("[!_.]*_*")]
        assert sorted(numbers) == list(range(1, len(numbers) + 1)), folder.name


def test_every_link_between_pages_leads_somewhere():
    for name, text in NOTEBOOKS.items():
        for target in re.findall(r"\]\(([\w./]+\.ipynb)", text):
            assert (NBS / name).parent.joinpath(target).exists(), f"{name} links {target}"


def test_no_stored_output_holds_a_warning_or_an_error():
    assert not [name for name, text in NOTEBOOKS.items() if re.search('"name": "stderr"|"ename":', text)]


def test_a_first_cell_holds_only_the_title():
    """The site drops anything else in it."""
    for name, text in NOTEBOOKS.items():
        lines = json.loads(text)["cells"][0]["source"]
        assert all(line.startswith(("# ", ">")) for line in lines if line.strip()), name
