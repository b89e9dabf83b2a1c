"""Time each feature through each interface, from 10 kB to 20 MB. Times are medians of uncached calls, in ms.

uv run --compile-bytecode bench/features.py
"""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from itertools import count
from statistics import median

import mcp
from common import PROGRAM, large_page, print_table

import test_searxng_mcp as stubs
from searxng_mcp import html_to_markdown
from test_searxng_mcp import PROSE, Caller, World, environment, http_server, process, reply

SIZES = {"10 kB": 10_000, "1 MB": 1_000_000, "20 MB": 20_000_000}
VIEWS = {
    "outline": {"read_headings": True},
    "section": {"section": "Part 7"},
    "paragraphs": {"paragraph_range": "9-"},
    "question": {"query": "how far does the tide rise at port 17"},
    "no links": {"links": False},
}
fresh = count(1)


async def timing(call: Callable[[int], Awaitable[object]], size: int = 0) -> str:
    times = []
    for _ in range(1 if size > 5_000_000 else 5):
        began = time.perf_counter()
        await call(next(fresh))
        times.append(1000 * (time.perf_counter() - began))
    return f"{median(times):,.0f}"


async def from_shell(world: World, tool: str, **arguments: object) -> None:
    first, *_ = arguments.values()
    flags = [
        f"--{'no-' * (value is False)}{key}{'' if isinstance(value, bool) else f'={value}'}"
        for key, value in arguments.items()
    ]
    command = [PROGRAM, tool.partition("_")[0], *(first if isinstance(first, list) else [first]), *flags[1:]]
    async with process(command, environment(world)) as child:
        await child.communicate()
        assert child.returncode == 0


async def interfaces(world: World, stack: AsyncExitStack) -> None:
    parameters = mcp.StdioServerParameters(command=PROGRAM, env=environment(world))
    stdio = mcp.stdio_client(parameters, errlog=stack.enter_context(open(os.devnull, "w")))  # noqa: SIM115
    _, url, _ = await stack.enter_async_context(http_server(world))
    ways = [Caller(await stack.enter_async_context(mcp.Client(each))).ok for each in (stdio, url)]
    ways.append(lambda tool, **arguments: from_shell(world, tool, **arguments))
    page, rows = f"{world.api.url}/page", {}

    async def row(name: str, tool: str, arguments: Callable[[int], dict], size: int = 0) -> None:
        rows[name] = [await timing(lambda n, way=way: way(tool, **arguments(n)), size) for way in ways]

    world.api.serve("/page", large_page(100_000))
    world.searxng.serve("/search", stubs.results(*(stubs.hit(0, url=f"{page}?{n}", content=PROSE) for n in range(30))))
    await row("Search", "search", lambda n: {"query": f"tide {n}"})
    await row("Ten pages of 100 kB", "read_urls", lambda n: {"urls": [f"{page}?{n}-{m}" for m in range(10)]})
    html = stubs.RESULT_PAGE.replace("<article", stubs.RESULT_PAGE.partition('"urls">')[2][:-6] * 7 + "<article")
    world.searxng.serve("/search", lambda request: reply("", 403) if "format" in request.form else reply(html))
    await row("Search, from the HTML page", "search", lambda n: {"query": f"tide {n}"})
    world.api.serve("/page", stubs.pdf(*[") Tj 0 -14 Td (".join([PROSE[:90]] * 45)] * 40), kind="application/pdf")
    await row("PDF of 40 pages", "read_url", lambda n: {"url": f"{page}?{n}"})
    for label, size in SIZES.items():
        world.api.serve("/page", json.dumps([PROSE] * (size // len(PROSE)), indent=1), kind="application/json")
        await row(f"JSON or text, {label}", "read_url", lambda n: {"url": f"{page}?{n}"}, size)
        world.api.serve("/page", large_page(size))
        await row(f"HTML, {label}", "read_url", lambda n: {"url": f"{page}?{n}"}, size)
        for name, view in VIEWS.items():
            await row(f"HTML, {label}, {name}", "read_url", lambda n, view=view: {"url": f"{page}?{n}", **view}, size)
    print_table(["stdio", "HTTP", "Command line"], rows)


async def services(world: World) -> None:
    """In-process, since only code can point these at a stub."""
    rows: dict[str, list[str]] = {}
    for size in SIZES.values():
        html = large_page(size)
        markdown, parts = html_to_markdown(html)[:size], [large_page(size // 100)] * 100
        answers = [{"answer_id": 1, "score": 1, "body": part} for part in parts]
        comments = [stubs.comment(1, body=markdown[: size // 100])] * 100
        question = {"items": [stubs.QUESTION | {"answer_count": 100}]}
        routes = {
            "markdown.new": ("site.example/", world.markdown_new, {"success": True, "content": markdown}, None),
            "jina": ("site.example/", world.jina, stubs.jina_reply(markdown), None),
            "github": ("github.com/o/r/issues/", world.api, stubs.ISSUE, comments),
            "stackexchange": ("stackoverflow.com/q/", world.api, question, {"items": answers}),
            "wikipedia": ("en.wikipedia.org/wiki/", world.api, html, None),
            "arxiv": ("arxiv.org/html/2401.00001v", world.api, html, None),
        }
        for name, (prefix, stub, main, listed) in routes.items():
            first, second = reply(main), reply(listed or "")
            stub.serve(
                "*", lambda request, a=first, b=second: b if request.path.endswith(("comments", "answers")) else a
            )
            async with world.client(SEARXNG_MCP_READERS=name if stub is not world.api else "local") as call:
                read = await timing(
                    lambda n, call=call, prefix=prefix: call.ok("read_url", url=f"http://{prefix}{n}"), size
                )
                rows.setdefault(name, []).append(read)
    print_table(list(SIZES), rows)


async def main() -> None:
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        await interfaces(world, stack)
        await services(world)


if __name__ == "__main__":
    asyncio.run(main())
