"""Take the code blocks of the start pages from the built site, and run them as a reader would paste them.

Each page gets an empty folder and one Python session, and its shell blocks go to `sh`. The pages
download their data and pretrained models, once each.
"""

import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path


class Blocks(HTMLParser):
    """The language and the text of everything that has a copy button."""

    def __init__(self, page: Path) -> None:
        super().__init__()
        self.found: list[list[str]] = []
        self.inside = False
        self.feed(page.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        classes = (dict(attrs).get("class") or "").split()
        if tag == "code" and "sourceCode" in classes:
            self.found.append([classes[-1], ""])
            self.inside = True

    def handle_endtag(self, tag: str) -> None:
        self.inside &= tag != "code"

    def handle_data(self, data: str) -> None:
        if self.inside:
            self.found[-1][1] += data


def pasted(language: str, code: str) -> str:
    if language == "python":
        return code
    return f"__import__('subprocess').run(['sh', '-ec', {code!r}], check=True)"


def main(site: Path) -> None:
    for page in [site / "index.html", *sorted(site.glob("1_start/*.html"))]:
        # `make` belongs to a clone, and `make test` has a job of its own.
        blocks = [block for block in Blocks(page).found if not block[1].startswith("make ")]
        if not blocks and page.stem != "choosing":
            sys.exit(f"Found no code on {page}.")
        program = "\n".join(pasted(*block) for block in blocks)
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run([sys.executable, "-c", program], cwd=folder, stdout=subprocess.DEVNULL)
        if done.returncode:
            sys.exit(f"The code of {page} fails when pasted.")
        print(f"Ran {len(blocks)} blocks of {page}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
