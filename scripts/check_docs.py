"""Open every page of the built site in Chromium, at desktop and phone width, and try its search.

Fail on a broken link, formula, image or layout. `--pictures FOLDER` also photographs each page.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Locator, Page, sync_playwright

DESKTOP, PHONE = {"width": 1400, "height": 900}, {"width": 390, "height": 844}

ON_DESKTOP = r"""() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const prose = document.querySelector('main').cloneNode(true);
  prose.querySelectorAll('pre, code, .math, script').forEach((node) => node.remove());
  return {
    ids: all('[id]').map((node) => node.id),
    links: all('a[href]').map((a) => a.href),
    next: all('.nav-page-next a').map((a) => a.href),
    formulas: all('.math').length,
    faults: [
      ...all('.math')
        .filter((m) => !m.querySelector('.katex') || m.querySelector('.katex-error, [mathcolor]'))
        .map((m) => `unrendered formula: ${m.textContent}`),
      ...(prose.textContent.match(/\$\$|\\[a-zA-Z]{2,}.{0,30}/g) || []).map((text) => `raw LaTeX: ${text}`),
      ...all('img').filter((img) => !img.naturalWidth).map((img) => `missing image: ${img.src}`),
      ...all('main img').filter((img) => !img.alt.trim()).map((img) => `no alt text: ${img.src.slice(-40)}`),
      ...all('.cell-output-stderr, .cell-output-error').map((out) => `stored warning: ${out.textContent}`),
      ...all('main, main pre, .cell-output-display, .math.display')
        .filter((box) => box.checkVisibility() && box.scrollWidth > box.clientWidth + 4)
        .map((box) => `too wide for the page: ${box.textContent.trim()}`),
    ],
  };
}"""

ON_PHONE = r"""async () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);  // let the page answer the new width
  const overlap = (one, other) => {
    const [a, b] = [one.getBoundingClientRect(), other.getBoundingClientRect()];
    return a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
  };
  const spills = document.documentElement.scrollWidth > innerWidth + 4;
  return [
    ...(spills ? ['on a phone the whole page scrolls sideways'] : []),
    ...all('.katex-html > .tag')
      .filter((tag) => [...tag.parentNode.children].some((part) => part != tag && overlap(tag, part)))
      .map((tag) => `on a phone the number ${tag.textContent} prints over its equation`),
    ...all('main table, .math.display')
      .filter((box) => box.checkVisibility() && box.scrollWidth > box.clientWidth + 4)
      .filter((box) => getComputedStyle(box, '::before').content == 'none')
      .map((box) => `on a phone nothing says that this scrolls: ${box.textContent.trim()}`),
    ...all('main table.scrolls')
      .filter((table) => getComputedStyle(table.rows[0].cells[0]).position != 'sticky')
      .map((table) => `on a phone the first column scrolls away: ${table.textContent.trim()}`),
    ...(all('main h2').length > 5 && !all('.on-this-page').some((list) => list.checkVisibility())
      ? ['on a phone this long page has no list of contents'] : []),
  ];
}"""


def check_chain(site: Path, pages: dict[Path, dict]) -> Iterator[str]:
    """The next-page links lead from the home page through the whole book, and through nothing else."""
    chain = [site / "index.html"]
    for path in chain:
        chain += {Path(unquote(urlsplit(link).path)) for link in pages[path]["next"]} - set(chain)
    book = {path for path in pages if "9_internals" not in path.relative_to(site).parts}
    for path in sorted(book ^ set(chain)):
        yield f"{path.relative_to(site)} is {'outside' if path in book else 'in'} the chain of next pages"


def check_pages(page: Page, site: Path, pictures: Path | None) -> list[str]:
    faults: list[str] = []
    page.on("requestfailed", lambda request: faults.append(f"{page.url}: could not load {request.url}"))
    page.route("http*://**", lambda route: route.abort())  # the site must be whole without a network
    pages = {}
    for path in sorted(site.rglob("*.html")):
        name = "-".join(path.relative_to(site).with_suffix("").parts)
        page.set_viewport_size(DESKTOP)
        page.goto(path.as_uri())
        pages[path] = page.evaluate(ON_DESKTOP)
        if pictures:
            page.screenshot(path=pictures / f"{name}-desktop.png", full_page=True)
        page.set_viewport_size(PHONE)
        faults += [f"{name}: {fault[:150]!r}" for fault in pages[path]["faults"] + page.evaluate(ON_PHONE)]
        if pictures:
            page.screenshot(path=pictures / f"{name}-phone.png", full_page=True)
    for path, found in pages.items():
        for link in map(urlsplit, set(found["links"])):
            target, anchor = Path(unquote(link.path)), unquote(link.fragment)
            target = target / "index.html" if link.path.endswith("/") else target
            ids = ["", *pages[target]["ids"]] if target in pages else [""]
            if link.scheme == "file" and not (
                target.is_relative_to(site) and target.is_file() and anchor in ids
            ):
                faults.append(f"{path.relative_to(site)}: broken link to {link.path}#{anchor}")
    faults += check_chain(site, pages)
    formulas = sum(found["formulas"] for found in pages.values())
    print(f"Checked {len(pages)} pages and {formulas} formulas.")
    return faults if formulas else ["The site has no formulas. Was it built?"]


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def hits(page: Page, query: str) -> Locator:
    page.locator(".aa-Input").fill(query)
    found = page.locator(f".aa-Item a[href*='q={query}']")
    found.first.wait_for()
    return found


def check_search(page: Page, site: Path) -> Iterator[str]:
    """Search refuses to run from files, so the site is served on the loopback interface."""
    wanted = {f"Equation {n}": f"#equation-{n}" for n in range(1, 13)}
    wanted |= {name: f".{name}" for name in ("ContinualClassifier", "laplace", "ContinualClassifier.forget")}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=site)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        for query, ending in wanted.items():
            page.goto(f"http://127.0.0.1:{server.server_port}/index.html")
            with page.expect_navigation():
                hits(page, query).first.click()
            if not (page.url.endswith(ending) and page.evaluate("!!document.querySelector(':target')")):
                yield f"searching for {query!r} leads to {page.url}"
            if (left := page.locator(".aa-Input").input_value()) != query:
                yield f"after a search for {query!r} the box reads {left!r}"
        found = hits(page, "checkpoint").evaluate_all(
            "(all) => all.map((a) => a.href.includes('9_internals'))"
        )
        if found != sorted(found):
            yield "a search for 'checkpoint' puts Internals before the book"
        server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("--pictures", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        sys.exit("This check needs Chromium or Chrome on the PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=["--allow-file-access-from-files"]
        )
        faults = check_pages(browser.new_page(), args.site.resolve(), args.pictures)
        faults += check_search(browser.new_page(viewport=DESKTOP), args.site)
    sys.exit("\n".join(faults) or 0)
