"""Run us and two other MCP servers in turn, over stdio, on the same loopback stub and the same real pages.

uv run --compile-bytecode bench/peers.py WCXB_SPLIT        (Linux, with Node 22 on the PATH)
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

import mcp
from common import PROGRAM, Sample, load_wcxb, loopback_only, megabytes, print_table, recall_and_f1

from test_searxng_mcp import Stub, hit, results

PAGES, SEARCHES, STARTS = 128, 50, 9


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    read_tool: str
    whole_page: dict[str, int]
    search_tool: str = ""


def install(folder: str) -> list[Contender]:
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, "mcp-searxng@2.4"], check=True)
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, f"{folder}/py"], check=True)
    subprocess.run(
        ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", f"{folder}/py", "mcp-server-fetch"], check=True
    )
    fetch = [f"{folder}/py/bin/mcp-server-fetch", "--allow-private-ips", "--ignore-robots-txt"]
    return [
        Contender("searxng-mcp", [PROGRAM], "read_url", {"max_chars": 1_000_000}, "search"),
        Contender("mcp-searxng", [f"{folder}/node_modules/.bin/mcp-searxng"], "web_url_read", {}, "searxng_web_search"),
        Contender("mcp-server-fetch", fetch, "fetch", {"max_length": 999_999}),
    ]


@asynccontextmanager
async def connected(contender: Contender, stub: Stub) -> AsyncIterator[mcp.Client]:
    peers = {"MCP_HTTP_ALLOW_PRIVATE_URLS": "true", "MCP_TOOL_RATE_MAX": "10000"}
    command, *arguments = contender.command
    parameters = mcp.StdioServerParameters(
        command=command, args=arguments, env={**os.environ, **loopback_only(stub.url), **peers}
    )
    with open(os.devnull, "w") as quiet:
        async with mcp.Client(mcp.stdio_client(parameters, errlog=quiet), mode="legacy") as client:
            yield client


async def timed(client: mcp.Client, tool: str, **arguments: object) -> tuple[float, str]:
    began = time.perf_counter()
    result = await client.call_tool(tool, arguments)
    return 1000 * (time.perf_counter() - began), "" if result.is_error else "".join(
        part.text for part in result.content
    )


async def process_ms(command: list[str], stub: Stub) -> float:
    began = time.perf_counter()
    child = await asyncio.create_subprocess_exec(*command, env=loopback_only(stub.url), stdout=subprocess.DEVNULL)
    assert await child.wait() == 0
    return 1000 * (time.perf_counter() - began)


async def measure(contender: Contender, stub: Stub, samples: list[Sample]) -> dict[str, str]:
    async with connected(contender, stub) as client:
        listed = (await client.list_tools()).model_dump_json(by_alias=True, exclude_none=True)
        await timed(client, contender.read_tool, url=f"{stub.url}/{samples[0].name}?warm")
        reads = [
            await timed(client, contender.read_tool, url=f"{stub.url}/{each.name}", **contender.whole_page)
            for each in samples
        ]
        (pid,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        recalls = [recall_and_f1(text, each.truth)[0] for (_, text), each in zip(reads, samples, strict=True)]
        figures = {
            "Uncached whole-page read, mean": f"{mean(ms for ms, _ in reads):.1f} ms",
            "Characters for a whole page": f"{mean(len(text) for _, text in reads):,.0f}",
            "Recall of the main content": f"{mean(recalls):.3f}",
            f"Peak memory over {PAGES} pages": f"{megabytes(int(pid), 'VmHWM'):.0f} MB",
            "`tools/list`, characters": f"{len(listed):,}",
        }
        if contender.search_tool:
            searches = [await timed(client, contender.search_tool, query=f"tides {n}") for n in range(SEARCHES)]
            figures["Default search, 30 hits upstream"] = (
                f"{len(searches[0][1]):,} characters, {median(ms for ms, _ in searches):.1f} ms"
            )
            figures["Search and read three pages"] = await research(contender, client, stub, samples)
    return figures


async def research(contender: Contender, client: mcp.Client, stub: Stub, samples: list[Sample]) -> str:
    query = " ".join(word for each in samples[:3] for word in each.truth.split()[20:24])
    if contender.name == "searxng-mcp":
        calls = [await timed(client, "search", query=query, read_top=3)]
    else:
        calls = [await timed(client, contender.search_tool, query=query)]
        calls += [await timed(client, contender.read_tool, url=f"{stub.url}/{each.name}") for each in samples[:3]]
    return f"{len(calls)} call{'s' * (len(calls) > 1)}, {sum(len(text) for _, text in calls):,} characters"


async def start_times(contenders: list[Contender], stub: Stub, page: str) -> dict[str, float]:
    times = defaultdict(list)
    for _ in range(STARTS):
        times["import"].append(await process_ms([sys.executable, "-c", "import mcp, os; os._exit(0)"], stub))
        times["read"].append(await process_ms([PROGRAM, "read", page], stub))
        for contender in contenders:
            began = time.perf_counter()
            async with connected(contender, stub) as client:
                await client.list_tools()
                times[contender.name].append(1000 * (time.perf_counter() - began))
    return {name: median(values) for name, values in times.items()}


async def main(split: str, folder: str) -> None:
    everything, contenders = load_wcxb(split), install(folder)
    samples = everything[:: len(everything) // PAGES][:PAGES]
    async with aclosing(await Stub().start()) as stub:
        for each in samples:
            stub.serve(f"/{each.name}", each.html, kind="text/html; charset=utf-8")
        texts = [" ".join(each.truth.split()) for each in samples]
        hits = [
            hit(0, url=f"{stub.url}/{samples[n].name}", title=texts[n][:60], content=texts[n][60:320])
            for n in range(30)
        ]
        stub.serve("/search", results(*hits))
        columns = [await measure(contender, stub, samples) for contender in contenders]
        starts = await start_times(contenders, stub, hits[0]["url"])
    rows = {row: [column.get(row, "no search") for column in columns] for row in columns[0]}
    rows["Start to `tools/list`"] = [f"{starts[each.name]:.0f} ms" for each in contenders]
    print_table([each.name for each in contenders], rows)
    print(
        f"A bare `import mcp` takes {starts['import']:.0f} ms, and a whole `searxng-mcp read` {starts['read']:.0f} ms."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(sys.argv[1], scratch))
