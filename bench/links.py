"""How often a manual's own deep links open at their target.

uv run bench/links.py FOLDER_OF_HTML_FILES...
"""

import random
import re
import sys
from functools import cache
from pathlib import Path
from statistics import mean
from urllib.parse import unquote

import lxml.html
from common import print_table, words

from searxng_mcp import Download, Failure, Page, ReadRequest, html_page, show_page

LINKS = 200
TARGET_WORDS = 5  # of the text that a browser shows at the target
OPENING_WORDS = 40  # of the reply, among which they must stand
NOT_STEPS = "[not(ancestor::p[a[@rel='up']])]"  # the "Next, Previous, Up" line is no part of the target


@cache
def parsed(file: Path) -> lxml.html.HtmlElement:
    return lxml.html.document_fromstring(file.read_bytes(), lxml.html.HTMLParser(encoding="utf-8"))


@cache
def page(file: Path, full_page: bool) -> Page:
    return html_page(Download(f"http://manual.example/{file.name}", "local", "text/html", file.read_bytes(), full_page))


def target_words(file: Path, fragment: str) -> list[str]:
    """The first words of the element with that id, or of what follows an empty one."""
    elements = parsed(file).xpath("(//*[@id=$name] | //a[@name=$name])[1]", name=unquote(fragment))
    for element in elements:
        texts = element.xpath(f"(descendant::text() | following::text())[normalize-space()]{NOT_STEPS}[position() < 9]")
        lines = (words(text) for text in texts)
        return next(filter(None, lines), [])[:TARGET_WORDS]
    return []


def deep_links(folder: Path) -> list[tuple[Path, str]]:
    links = set()
    for file in folder.rglob("*.html"):
        for path, fragment in re.findall(r"""href=["']([^"':#]*)#([^"']+)""", file.read_text(errors="replace")):
            links.add(((file.parent / path).resolve() if path else file, fragment))
    chosen = random.Random(0).sample(sorted(links), min(len(links), LINKS * 2))
    return [(file, fragment) for file, fragment in chosen if file.is_file() and target_words(file, fragment)][:LINKS]


def opens_at_target(file: Path, fragment: str) -> bool:
    """A place in the midst of a paragraph or a row is reached when the reply opens with that."""
    try:
        found = page(file, unquote(fragment) in page(file, False).omitted)
        header, _, body = show_page(found, ReadRequest(f"#{fragment}", links=False), 15_000).partition("\n\n")
    except Failure:
        return False
    opening = max(words(body.partition("\n")[0]), words(body)[:OPENING_WORDS], key=len)
    return "names nothing" not in header and "".join(target_words(file, fragment)) in "".join(opening)


if __name__ == "__main__":
    rows = {}
    for name in sys.argv[1:]:
        links = deep_links(Path(name))
        rows[name] = [str(len(links)), f"{mean(opens_at_target(*link) for link in links):.1%}"]
    print_table(["Links", "Open at their target"], rows)
