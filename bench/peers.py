"""Run us and two other MCP servers in turn, over stdio, on the same loopback stub and the same real pages.

uv run --compile-bytecode --with markdownify bench/peers.py WCXB_SPLIT QUESTIONS [--all-domains] [--quick]

It needs Linux, and Node 22 on the PATH. QUESTIONS is the folder that bench/answers.py takes.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

import mcp
from answers import UNSEARCHABLE_SETS, is_answered, pages_for, serve_pages
from common import PROGRAM, Sample, data_folder, load_samples, loopback_only, print_table, recall_and_f1
from load import family_megabytes

from test_searxng_mcp import Request, Stub, World, children_of, hang, hit, results

PAGES, SEARCHES, STARTS = 128, 50, 9
LATENCY_SECONDS = 0.3
QUESTIONS_ASKED = 24
FIRST_CALLS = 4  # in which a service that hangs may still have its head start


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


def delay(stub: Stub) -> None:
    """Make every reply of a stub wait, as one from across the internet does."""

    def delayed(route: bytes | Callable[[Request], bytes]) -> Callable[[Request], object]:
        def pick(request: Request) -> object:
            async def send(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                body = route(request) if callable(route) else route
                await asyncio.sleep(LATENCY_SECONDS - (time.perf_counter() - asked))
                writer.write(body.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))

            asked = time.perf_counter()
            return send

        return pick

    stub.routes = {path: delayed(route) for path, route in stub.routes.items()}


async def way_to_answer(contender: Contender, client: mcp.Client, item: dict, urls: list[str]) -> tuple[float, ...]:
    """The seconds, calls and characters until the answer is in hand: a search, and then its hits in their order."""
    one_call = {"read_top": 3} if contender.name == "searxng-mcp" else {}
    calls = [await timed(client, contender.search_tool, query=item["question"], **one_call)]
    for url in urls:
        if not is_answered(calls[-1][1], item):
            calls.append(await timed(client, contender.read_tool, url=url, **contender.whole_page))
    return sum(ms for ms, _ in calls) / 1000, len(calls), sum(len(text) for _, text in calls)


async def felt(contender: Contender, folder: Path, *, readers_hang: bool) -> list[str]:
    """We run in this process, as only there can the default readers be pointed at stubs."""
    items = json.loads((folder / "questions.json").read_bytes())
    askable = [each for each in items if each["kind"] != "absent" and each["set"] not in UNSEARCHABLE_SETS]
    is_ours = contender.name == "searxng-mcp"
    ways = []
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        serve_pages(world, folder)
        asked = askable[:: len(askable) // QUESTIONS_ASKED][:QUESTIONS_ASKED]
        site = "http://site.example" if is_ours else world.site.url
        urls = [[f"{site}/{at}/{page}" for page in pages_for(item, items)] for at, item in enumerate(asked)]
        for url in (url for group in urls for url in group if url.endswith(".html")):
            world.markdown_new.routes["/"](Request("POST", "/", {}, json.dumps({"url": url}).encode()))  # in advance
        for stub in (world.site, world.markdown_new, world.jina):
            delay(stub)
        if readers_hang:
            world.markdown_new.routes = world.jina.routes = {"*": hang}
        if is_ours:
            client = (await stack.enter_async_context(world.client(head_start=3, SEARXNG_MCP_READERS=""))).client
        else:
            client = await stack.enter_async_context(connected(contender, world.searxng))
        for item, group in zip(asked, urls, strict=True):
            world.searxng.routes = {}
            world.searxng.serve("/search", results(*(hit(0, url=url) for url in group)))
            delay(world.searxng)
            ways.append(await way_to_answer(contender, client, item, group))
    seconds, calls, characters = zip(*ways, strict=True)
    return [
        f"{seconds[0]:.2f}",
        f"{median(seconds[FIRST_CALLS:]):.2f}",
        f"{mean(calls):.2f}",
        f"{mean(characters):,.0f}",
    ]


async def print_felt(ours: Contender, peer: Contender, folder: Path) -> None:
    rows = {
        ours.name: await felt(ours, folder, readers_hang=False),
        f"{ours.name}, both readers hanging": await felt(ours, folder, readers_hang=True),
        peer.name: await felt(peer, folder, readers_hang=False),
    }
    print_table(["First question, s", "From the fifth on, median s", "Calls", "Characters"], rows)


def choose_samples(split: str, *, all_domains: bool) -> list[Sample]:
    """Spread evenly over the split."""
    pool = [each for each in load_samples(split) if all_domains or each.held_out]
    count = min(PAGES, len(pool))
    return [pool[n * len(pool) // count] for n in range(count)]


async def main(samples: list[Sample], contenders: list[Contender], questions: Path) -> None:
    await print_felt(contenders[0], contenders[1], questions)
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split")
    parser.add_argument("questions", type=lambda name: data_folder("questions.json", given=name))
    parser.add_argument("--all-domains", action="store_true", help="also take pages of the domains that were tuned on")
    parser.add_argument("--quick", action="store_true", help="leave out mcp-server-fetch, which takes minutes")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = choose_samples(given.split, all_domains=given.all_domains)
        asyncio.run(main(chosen, install(scratch, quick=given.quick), given.questions))
