"""Write the reference from the package itself: one page a package, one entry a public name.

An argument's meaning is the `# comment` beside it. `nbs/8_look_up/arguments.toml` has the others.
"""

import ast
import inspect
import io
import re
import tokenize
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any

from site_pages import NBS, address, is_public, module_of, notebooks, reference_page

GLOSSARY = tomllib.loads((NBS / "8_look_up/arguments.toml").read_text(encoding="utf-8"))
PAGES = {module: page for page in notebooks() if (module := module_of(page))}


@cache
def comments(module: str) -> dict[str, str]:
    """The comment beside each argument and field of a module, under keys like `Class.method.argument`."""
    source = inspect.getsource(import_module(module))
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    texts = {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}
    found = {}

    def visit(body: list[ast.stmt], prefix: str) -> None:
        for node in body:
            lines = {}
            match node:
                case ast.ClassDef():
                    visit(node.body, f"{prefix}{node.name}.")
                case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                    lines = {name: node.end_lineno if node.end_lineno in texts else node.lineno}
                case ast.FunctionDef():
                    owner = "" if node.name == "__init__" else f"{node.name}."
                    arguments = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
                    lines = {owner + each.arg: each.end_lineno for each in arguments}
            for name, line in lines.items():
                text = re.sub(r"# (type:|noqa).*", "", texts.get(line, "")).strip("# ")
                if text and list(lines.values()).count(line) == 1:
                    found[prefix + name] = text

    visit(ast.parse(source).body, "")
    return found


def ours(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith("clair_nb.")


def is_documented(base: type) -> bool:
    """Whether a class has an entry of its own."""
    return is_public(base.__module__) and base.__name__ in import_module(base.__module__).__all__


@dataclass
class Entry:
    """A public function, class or constant, or a member of the class `owner`."""

    module: str
    name: str
    thing: Any
    owner: type | None = None

    @property
    def address(self) -> str:
        return f"{address(reference_page(self.module))}#{self.anchor}"

    @property
    def anchor(self) -> str:
        return f"{self.module}.{self.title}"

    @property
    def title(self) -> str:
        return f"{self.owner.__name__}.{self.name}" if self.owner else self.name

    @property
    def home(self) -> str:
        """The shortest path to import it from."""
        homes = map(import_module, ["clair_nb", self.module.rpartition(".")[0], self.module])
        offering = (home for home in homes if self.name in getattr(home, "__all__", ()))
        return next(home.__name__ for home in offering if getattr(home, self.name) is self.thing)

    @property
    def notebook(self) -> Path:
        return PAGES[self.thing.__module__ if ours(self.thing) and callable(self.thing) else self.module]

    @property
    def summary(self) -> str:
        if not (callable(self.thing) or self.owner):
            return GLOSSARY["names"].get(self.name) or comments(self.module).get(self.name, "")
        text = self.thing.__doc__ or ""
        return "" if text.startswith(f"{self.name}(") else inspect.cleandoc(text)  # a dataclass invents one

    @cached_property
    def parameters(self) -> list[inspect.Parameter] | None:
        """None if it is not called: a constant, a property, an exception, or a class only we construct."""
        try:
            found = list(inspect.signature(self.thing).parameters.values())
        except (TypeError, ValueError):
            return None
        if [each.name for each in found] == ["args", "kwargs"] and not ours(self.thing.__init__):
            return []  # nn.Module's constructor
        found = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
        return None if any(each.name.startswith("_") for each in found) else found

    def keys(self, argument: str) -> Iterator[tuple[str, str]]:
        """The modules and keys under which an argument may be explained, the nearest first."""
        if self.owner or inspect.isclass(self.thing):
            member = f".{self.name}" if self.owner else ""
            for base in filter(ours, (self.owner or self.thing).__mro__):
                yield base.__module__, f"{base.__name__}{member}.{argument}"
        else:
            yield self.thing.__module__ if ours(self.thing) else self.module, f"{self.name}.{argument}"

    def meaning(self, argument: str) -> str:
        """The name's own line in the glossary and the comment. Failing both, the meaning that names share."""
        own = next(filter(None, (GLOSSARY["names"].get(key) for _, key in self.keys(argument))), "")
        comment = next(filter(None, (comments(module).get(key) for module, key in self.keys(argument))), "")
        shared = GLOSSARY["everywhere"] | GLOSSARY.get(self.module.split(".")[1], {})
        if comment.startswith("or "):  # it goes on from the default
            comment = f"`{inspect.signature(self.thing).parameters[argument].default!r}`, {comment}"
        glue = " " if comment.startswith(("of ", "on ", "for ", "at ")) else "; "
        return glue.join(filter(None, [own, comment])) or shared.get(argument, "")

    def members(self) -> Iterator["Entry"]:
        """Public methods and properties, but for those that the entry of a base class describes."""
        bases = list(filter(ours, self.thing.__mro__)) if inspect.isclass(self.thing) else []
        above = [base for base in bases[1:] if is_documented(base)]
        own = [base for base in bases if not any(issubclass(other, base) for other in above)]
        for name in dict.fromkeys(name for base in own for name in vars(base) if not name.startswith("_")):
            member = getattr(self.thing, name, None)
            is_code = (
                inspect.isroutine(member) and ours(member) or isinstance(member, property | cached_property)
            )
            if is_code and (member.__doc__ or not any(hasattr(base, name) for base in above)):
                yield Entry(self.module, name, member, self.thing)


def entries() -> list[Entry]:
    modules = [import_module(name) for name in PAGES if is_public(name)]
    return [Entry(each.__name__, name, getattr(each, name)) for each in modules for name in each.__all__]


def prose(text: str) -> str:
    """A docstring or a comment as Markdown, in which only the backticks mean anything."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"""([][*_<>$@"^~|\\]|\.(?=\.\.))""", r"\\\1", part) for part in parts[::2]]
    return "".join(parts)


def spelt(part: inspect.Parameter | inspect.Signature) -> str:
    """With a default that is a function or a class given by its name."""
    return re.sub(r"<(?:function|class) '?([\w.<>]+?)'?(?: at \w+)?>", r"\1", str(part))


def call(entry: Entry) -> str:
    return entry.name if entry.parameters is None else entry.name + spelt(inspect.Signature(entry.parameters))


def arguments(entry: Entry) -> str:
    rows = [f"`{spelt(each)}`\n: {prose(entry.meaning(each.name))}" for each in entry.parameters or []]
    return "::: {.arguments}\n" + "\n\n".join(rows) + "\n:::" if rows else ""


def source_link(entry: Entry, text: str = "source") -> str:
    return f"[{text}](../{entry.notebook.as_posix()}#source-{entry.name})"


def section(entry: Entry) -> Iterator[str]:
    yield f"### `{entry.name}` {{#{entry.anchor}}}"
    line = f"from {entry.home} import {entry.name}"
    yield f"[`{line}` · {source_link(entry, 'source and derivation')}]{{.page-source}}"
    if entry.parameters:
        yield f"[`{call(entry)}`]{{.signature}}"
    yield prose(entry.summary)
    yield arguments(entry)
    bases = filter(ours, entry.thing.__mro__[1:]) if inspect.isclass(entry.thing) else []
    if base := next(filter(is_documented, bases), None):
        parent = Entry(base.__module__, base.__name__, base)
        yield f"It extends [`{parent.name}`]({reference_page(parent.module).name}#{parent.anchor})."
    for member in entry.members():
        yield f"::: {{#{member.anchor} .member}}\n[`.{call(member)}`]{{.signature}} {prose(member.summary)}"
        yield f"{arguments(member)}\n:::"


def by_package(found: list[Entry]) -> dict[str, list[Entry]]:
    packages: dict[str, list[Entry]] = {}
    for entry in found:
        packages.setdefault(entry.module.split(".")[1], []).append(entry)
    return packages


def pages() -> dict[Path, str]:
    """The text of each package's page."""
    texts = {}
    for package, found in by_package(entries()).items():
        modules = [(module, list(group)) for module, group in groupby(found, key=lambda each: each.module)]
        blocks = [f'---\ntitle: "clair_nb.{package}"\n---']
        for module, group in modules:
            links = ", ".join(f"[`{each.name}`](#{each.anchor})" for each in group)
            blocks.append(f"- **{module.split('.')[-1]}**: {links}")
        for module, group in modules:
            blocks.append(f"## {module.split('.')[-1]} {{#{module}}}")
            blocks += [block for entry in group for block in section(entry)]
        texts[reference_page(found[0].module)] = "\n\n".join(blocks)
    return texts


def contents(on_site: bool) -> str:
    """Every name in a line. Away from the site, a name leads to its notebook."""
    lines = []
    for package, found in by_package(entries()).items():
        lines += ["", f"## `clair_nb.{package}`", ""]
        for entry in found:
            summary = prose(" ".join(entry.summary.split("\n\n")[0].split()))
            if on_site:
                target = f"{reference_page(entry.module).name}#{entry.anchor}"
                lines.append(f"- [`{entry.name}`]({target}) {summary} [{source_link(entry)}]{{.page-source}}")
            else:
                name = f"{entry.home}.{entry.name}".removeprefix("clair_nb.")
                lines.append(f"- [`{name}`](../{entry.notebook.as_posix()}) {summary}")
    return "\n".join(lines)
