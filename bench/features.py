"""Time each feature through each interface, on a small input and a large one. Times are of uncached calls, in ms.

uv run --compile-bytecode bench/features.py [WORD]        (with a word, only the rows whose names hold it)
"""

import asyncio
import io
import json
import os
import sys
import time
import zipfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from statistics import median

import mcp
from common import PROGRAM, large_page, print_table

import searxng_mcp
import test_searxng_mcp as stubs
from test_searxng_mcp import PROSE, Caller, World, environment, http_server, process, reply

SMALL, LARGE = 20_000, 3_000_000  # characters before any compression, in all the pages of a call together
REPEATS = {SMALL: 5, LARGE: 1}
HITS = {SMALL: 10, LARGE: 200}
QUESTION = "how far does the tide rise at port 17"
fresh = count(1)

Interface = Callable[..., Awaitable[object]]


def html(size: int) -> bytes:
    return reply(large_page(size).replace("<h2>Part 7<", '<h2 id="seventh">Part 7<'))


def source_file(size: int) -> bytes:
    line = "height = table.height_at(port, noon)\n"
    return reply(line * (size // len(line)), kind="text/plain")


def pdf(size: int) -> bytes:
    page = ") Tj 0 -14 Td (".join([PROSE[:90]] * 45)
    pages = [page] * (size // len(page))
    return reply(stubs.pdf(*pages, bookmarks=[(f"Part {n}", n) for n in range(len(pages))]), kind="application/pdf")


def word_document(size: int) -> bytes:
    schemas = "http://schemas.openxmlformats.org"
    paragraphs = f"<p><r><t>{PROSE}</t></r></p>" * (size // len(PROSE))
    main_part = f'Id="a" Type="{schemas}/officeDocument/2006/relationships/officeDocument" Target="word/document.xml"'
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "_rels/.rels",
            f'<Relationships xmlns="{schemas}/package/2006/relationships"><Relationship {main_part}/></Relationships>',
        )
        archive.writestr(
            "word/document.xml",
            f'<document xmlns="{schemas}/wordprocessingml/2006/main"><body>{paragraphs}</body></document>',
        )
    return reply(file.getvalue(), kind="application/octet-stream")


def notebook(size: int) -> bytes:
    cells = stubs.NOTEBOOK["cells"]
    return reply(stubs.NOTEBOOK | {"cells": cells * (size // len(json.dumps(cells)))})


def feed(size: int) -> bytes:
    item = f"<item><title>Tides</title><link>/a</link><description>&lt;p&gt;{PROSE}</description></item>"
    return reply(f"<rss><channel>{item * (size // len(item))}</channel></rss>", kind="application/rss+xml")


@dataclass(frozen=True)
class Feature:
    name: str
    tool: str
    page: Callable[[int], bytes] = html
    options: Mapping[str, object] = field(default_factory=dict)
    fragment: str = ""
    pages: int = 1

    def arguments(self, url: str) -> dict[str, object]:
        """With a query or URLs that no cache has seen."""
        mark = next(fresh)
        if self.tool == "read_url":
            return {"url": f"{url}?{mark}{self.fragment}", **self.options}
        if self.tool == "read_urls":
            return {"urls": [f"{url}?{mark}-{n}" for n in range(self.pages)], **self.options}
        more = [f"{query} {mark}" for query in self.options.get("more_queries", ())]
        return {"query": f"{QUESTION} {mark}", **self.options, "more_queries": more}


FEATURES = [
    Feature("Search", "search"),
    Feature("Search, 3 `more_queries`", "search", options={"more_queries": ["ebb", "flood", "neap"]}),
    Feature("Search, `read_top=3`", "search", options={"read_top": 3}, pages=3),
    Feature("Ten pages", "read_urls", pages=10),
    Feature("HTML", "read_url"),
    Feature("HTML, `query`", "read_url", options={"query": QUESTION}),
    Feature("HTML, `find`", "read_url", options={"find": "port 17 rises"}),
    Feature("HTML, `section`", "read_url", options={"section": "Part 7"}),
    Feature("HTML, deep link", "read_url", fragment="#seventh"),
    Feature("Text, `#L10-L20`", "read_url", source_file, fragment="#L10-L20"),
    Feature("PDF", "read_url", pdf),
    Feature("Word document", "read_url", word_document),
    Feature("Notebook", "read_url", notebook),
    Feature("Feed", "read_url", feed),
]


async def timing(call: Callable[[], Awaitable[object]], size: int) -> str:
    times = []
    for _ in range(REPEATS[size]):
        began = time.perf_counter()
        await call()
        times.append(1000 * (time.perf_counter() - began))
    return f"{median(times):,.0f}"


async def from_shell(world: World, tool: str, **arguments: object) -> None:
    (_, required), *options = arguments.items()
    flags = [f"--{name}={each}" for name, value in options for each in searxng_mcp.as_list(value)]
    command = [PROGRAM, tool.partition("_")[0], *searxng_mcp.as_list(required), *flags]
    async with process(command, environment(world)) as child:
        _, errors = await child.communicate()
        assert child.returncode == 0, errors


async def from_python(tool: str, **arguments: object) -> None:
    await asyncio.to_thread(getattr(searxng_mcp, tool), **arguments)


async def start_interfaces(world: World, stack: AsyncExitStack) -> dict[str, Interface]:
    settings = environment(world)
    os.environ.clear()  # the Python functions take their settings from here
    os.environ.update(settings)
    parameters = mcp.StdioServerParameters(command=PROGRAM, env=settings)
    stdio = mcp.stdio_client(parameters, errlog=stack.enter_context(open(os.devnull, "w")))  # noqa: SIM115
    _, url, _ = await stack.enter_async_context(http_server(world))
    return {
        "stdio": Caller(await stack.enter_async_context(mcp.Client(stdio))).ok,
        "HTTP": Caller(await stack.enter_async_context(mcp.Client(url))).ok,
        "Command line": partial(from_shell, world),
        "Python": from_python,
    }


async def time_feature(world: World, feature: Feature, interface: Interface, size: int) -> str:
    url = f"{world.api.url}/page"

    def search_results(_request: stubs.Request) -> bytes:
        hits = (stubs.hit(0, url=f"{url}?{next(fresh)}", content=PROSE) for _ in range(HITS[size]))
        return reply(stubs.results(*hits))

    world.api.routes["/page"] = feature.page(size // feature.pages)
    world.searxng.serve("/search", search_results)
    return await timing(lambda: interface(feature.tool, **feature.arguments(url)), size)


async def time_services(world: World, size: int) -> dict[str, str]:
    """In-process, since only code can point these at a stub."""
    part = large_page(size // 100)
    markdown = searxng_mcp.html_to_markdown(part)
    world.markdown_new.serve("/", {"success": True, "content": f"{markdown}\n\n" * 100})
    issue = [reply(stubs.ISSUE), reply([stubs.comment(1, body=markdown)] * 100)]
    question = [
        reply({"items": [stubs.QUESTION]}),
        reply({"items": [{"answer_id": 1, "score": 1, "body": part}] * 100}),
    ]
    services = {
        "Outside reader": ("site.example/", []),
        "GitHub issue": ("github.com/o/r/issues/", issue),
        "Stack Exchange question": ("stackoverflow.com/q/", question),
    }
    times = {}
    async with world.client(SEARXNG_MCP_READERS="markdown.new") as call:
        for name, (prefix, replies) in services.items():
            world.api.serve("*", lambda request, replies=replies: replies[request.path.endswith(("ments", "answers"))])
            times[name] = await timing(
                lambda prefix=prefix: call.ok("read_url", url=f"http://{prefix}{next(fresh) % 100_000}"), size
            )
    return times


async def main(word: str = "") -> None:
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        interfaces = await start_interfaces(world, stack)
        rows = {}
        for feature in (each for each in FEATURES if word in each.name):
            rows[feature.name] = [
                " / ".join([await time_feature(world, feature, interface, size) for size in (SMALL, LARGE)])
                for interface in interfaces.values()
            ]
        print(f"Small / large: {SMALL:,} / {LARGE:,} characters, and {HITS[SMALL]} / {HITS[LARGE]} hits.\n")
        print_table(list(interfaces), rows)
        if not word:
            small, large = await time_services(world, SMALL), await time_services(world, LARGE)
            print_table(["In-process"], {name: [f"{small[name]} / {large[name]}"] for name in small})


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
