"""Run us and two other MCP servers in turn, over stdio, on the same loopback stub and the same real pages.

uv run --compile-bytecode bench/peers.py WCXB_SPLIT [--all-domains] [--quick]        (Linux, with Node 22 on the PATH)
"""

import argparse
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
from statistics import mean, median

import mcp
from common import PROGRAM, Sample, load_wcxb, loopback_only, print_table, recall_and_f1
from load import family_megabytes

from test_searxng_mcp import Stub, children_of, hit, results

PAGES, SEARCHES, STARTS = 128, 50, 9


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    read_tool: str
    whole_page: dict[str, int]
    search_tool: str = ""


@dataclass(frozen=True)
class Figure:
    value: float
    form: str = "{:,.0f}"

    def __str__(self) -> str:
        return self.form.format(self.value)


def install(folder: str, *, quick: bool) -> list[Contender]:
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, "mcp-searxng@2.4"], check=True)
    contenders = [
        Contender("searxng-mcp", [PROGRAM], "read_url", {"max_chars": 1_000_000}, "search"),
        Contender("mcp-searxng", [f"{folder}/node_modules/.bin/mcp-searxng"], "web_url_read", {}, "searxng_web_search"),
    ]
    if quick:
        return contenders
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, f"{folder}/py"], check=True)
    subprocess.run(
        ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", f"{folder}/py", "mcp-server-fetch"], check=True
    )
    fetch = [f"{folder}/py/bin/mcp-server-fetch", "--allow-private-ips", "--ignore-robots-txt"]
    return [*contenders, Contender("mcp-server-fetch", fetch, "fetch", {"max_length": 999_999})]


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


async def measure(contender: Contender, stub: Stub, samples: list[Sample]) -> dict[str, Figure]:
    async with connected(contender, stub) as client:
        (pid,) = children_of(os.getpid())
        listed = (await client.list_tools()).model_dump_json(by_alias=True, exclude_none=True)
        await timed(client, contender.read_tool, url=f"{stub.url}/{samples[0].name}?warm")
        reads, memory = [], 0.0
        for each in samples:
            reads.append(
                await timed(client, contender.read_tool, url=f"{stub.url}/{each.name}", **contender.whole_page)
            )
            memory = max(memory, family_megabytes(pid, "VmHWM"))  # now, since a worker may be gone by the end
        times, texts = zip(*reads, strict=True)
        recalls = [recall_and_f1(text, each.truth)[0] for text, each in zip(texts, samples, strict=True)]
        figures = {
            "Uncached whole-page read, mean": Figure(mean(times), "{:.1f} ms"),
            "Uncached whole-page read, median": Figure(median(times), "{:.1f} ms"),
            "Characters for a whole page": Figure(mean(map(len, texts))),
            "Recall of the main content": Figure(mean(recalls), "{:.3f}"),
            f"Peak memory over {len(samples)} pages, with workers": Figure(memory, "{:.0f} MB"),
            "`tools/list`, characters": Figure(len(listed)),
        }
        if contender.search_tool:
            searches = [await timed(client, contender.search_tool, query=f"tides {n}") for n in range(SEARCHES)]
            figures["Default search of 30 hits, median"] = Figure(median(ms for ms, _ in searches), "{:.1f} ms")
            figures["Default search of 30 hits, characters"] = Figure(len(searches[0][1]))
            figures["Search and read three pages, characters"] = await research(contender, client, stub, samples)
    return figures


async def research(contender: Contender, client: mcp.Client, stub: Stub, samples: list[Sample]) -> Figure:
    query = " ".join(word for each in samples[:3] for word in each.truth.split()[20:24])
    if contender.name == "searxng-mcp":
        _, text = await timed(client, "search", query=query, read_top=3)
        return Figure(len(text), "{:,} in 1 call")
    calls = [await timed(client, contender.search_tool, query=query)]
    calls += [await timed(client, contender.read_tool, url=f"{stub.url}/{each.name}") for each in samples[:3]]
    return Figure(sum(len(text) for _, text in calls), "{:,} in 4 calls")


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


def choose_samples(split: str, *, all_domains: bool) -> list[Sample]:
    """Spread evenly over the split."""
    pool = [each for each in load_wcxb(split) if all_domains or each.held_out]
    count = min(PAGES, len(pool))
    return [pool[n * len(pool) // count] for n in range(count)]


async def main(samples: list[Sample], contenders: list[Contender]) -> None:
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
    for contender, column in zip(contenders, columns, strict=True):
        column["Start to `tools/list`"] = Figure(starts[contender.name], "{:.0f} ms")
    ours, theirs, *_ = columns
    rows = {
        row: [*(str(column.get(row, "no search")) for column in columns), f"{ours[row].value / theirs[row].value:.2f}"]
        for row in ours
    }
    print_table([*(each.name for each in contenders), "Ours / mcp-searxng"], rows)
    print(
        f"A bare `import mcp` takes {starts['import']:.0f} ms, and a whole `searxng-mcp read` {starts['read']:.0f} ms."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("split")
    parser.add_argument("--all-domains", action="store_true", help="also take pages of the domains that were tuned on")
    parser.add_argument("--quick", action="store_true", help="leave out mcp-server-fetch, which takes minutes")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(
            main(choose_samples(given.split, all_domains=given.all_domains), install(scratch, quick=given.quick))
        )
