"""How often a manual's own deep links open at their target.

uv run bench/links.py FOLDER_OF_HTML_FILES...
"""

import asyncio
import random
import re
import sys
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path
from statistics import mean
from urllib.parse import quote, unquote

import lxml.html
from common import data_folder, print_table, words

from searxng_mcp import Failure, Tools
from test_searxng_mcp import World, reply

LINKS = 200
TARGET_WORDS = 5  # of the text that a browser shows at the target
OPENING_WORDS = 40  # of the reply, among which they must stand
NOT_STEPS = "[not(ancestor::p[a[@rel='up']])]"  # the "Next, Previous, Up" line is no part of the target


@cache
def parsed(file: Path) -> lxml.html.HtmlElement:
    return lxml.html.document_fromstring(file.read_bytes(), lxml.html.HTMLParser(encoding="utf-8"))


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


async def opens_at_target(tools: Tools, file: Path, fragment: str) -> bool:
    """A place in the midst of a paragraph or a row is reached when the reply opens with that."""
    try:
        text = await tools.read_url(f"http://manual.example{quote(str(file.absolute()))}#{fragment}", links=False)
    except Failure:
        return False
    header, _, body = text.partition("\n\n")
    opening = max(words(body.partition("\n")[0]), words(body)[:OPENING_WORDS], key=len)
    return "names nothing" not in header and "".join(target_words(file, fragment)) in "".join(opening)


async def main(folders: list[Path]) -> None:
    rows = {}
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        world.site.serve("*", lambda request: reply(Path(unquote(request.path)).read_bytes()))
        tools = await stack.enter_async_context(Tools(world.config()))
        for folder in folders:
            opened = [await opens_at_target(tools, *link) for link in deep_links(folder)]
            rows[str(folder)] = [str(len(opened)), f"{mean(opened):.1%}" if opened else "it has no deep links"]
    print_table(["Links", "Open at their target"], rows)


if __name__ == "__main__":
    asyncio.run(main([data_folder("**/*.html", given=name) for name in sys.argv[1:] or [""]]))
