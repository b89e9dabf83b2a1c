"""Load and faults over HTTP, with the default readers on loopback stubs. Exits 1 if a bound is missed.

uv run bench/load.py [CALLS]        (Linux)
"""

import asyncio
import json
import logging
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from common import large_page, megabytes

import searxng_mcp
import test_searxng_mcp as stubs
from test_searxng_mcp import PROSE, STORY, Request, World, children_of, drip, hang, reply, reset

CLIENTS, CALLS, TIMEOUT_SECONDS = 200, 20_000, 3
HOSTS = 500  # since only a few reads at a time go to one
FAULT_SHARE = 0.2
FAULTS = [hang, drip, reset, b"\x00garbage\r\n\r\n"]
THROTTLED_SHARE = 0.002  # any more, and the outside readers would rest all the time
CLEAR_CAUSES = ("no answer within", "conversion was not done", "broke off", "HTTP 429", "limiter")
SOUND = "http://site.example/sound"
missed: list[str] = []


def report(name: str, value: float, least: float = 0, most: float = float("inf")) -> None:
    print(f"{name}: {value:,.1f}".removesuffix(".0"), flush=True)
    if not least <= value <= most:
        missed.append(name)


def family_megabytes(pid: int, field: str = "VmRSS") -> float:
    """The memory of a process and of all its descendants."""
    with suppress(OSError, IndexError):  # it has just ended
        return megabytes(pid, field) + sum(family_megabytes(child, field) for child in children_of(pid))
    return 0


def open_sockets(pid: int) -> int:
    return sum(file.is_socket() for file in Path(f"/proc/{pid}/fd").iterdir())


class Connection:
    """A minimal HTTP client, so that the server gets most of the machine."""

    def __init__(self, port: int) -> None:
        self.port, self.streams = port, None

    async def send(self, line: str, body: str = "") -> dict:
        reader, writer = self.streams = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
        headers = "Host: localhost\r\nAccept: application/json\r\nContent-Type: application/json"
        writer.write(f"{line} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        return json.loads(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))

    async def call(self, tool: str, **arguments: object) -> tuple[bool, str]:
        result = (await self.send("POST /mcp", json.dumps(stubs.rpc(tool, **arguments))))["result"]
        return not result.get("isError"), result["content"][0]["text"]

    async def aclose(self) -> None:
        if self.streams:
            self.streams[1].close()
        self.streams = None


def serve(ports: dict[str, int]) -> None:
    """The server's process. Only code can point every service at a stub, and keep all connections on loopback."""
    world = World(None)
    for name, port in ports.items():
        setattr(world, name, SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}"))
    config = replace(world.config(SEARXNG_MCP_READERS="", **os.environ), clock=time.monotonic)
    searxng_mcp.log.addHandler(logging.StreamHandler())
    searxng_mcp.log.setLevel(logging.INFO)
    searxng_mcp.serve_http(searxng_mcp.create_server(config), searxng_mcp.HttpConfig(port=0))


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    readers: Counter[str]  # the calls that each has served, once the server has ended

    async def read(self, url: str) -> tuple[bool, str]:
        async with aclosing(Connection(self.port)) as connection:
            return await connection.call("read_url", url=url)


@asynccontextmanager
async def running(world: World, **settings: str) -> AsyncIterator[Server]:
    ports = {name: getattr(world, name).port for name in World.STUBS}
    async with stubs.process([sys.executable, __file__, "--serve", json.dumps(ports)], settings) as child:
        port = int((await stubs.line_with(child.stderr, "Serving")).split(":")[2].split("/")[0])
        log = asyncio.create_task(child.stderr.read())
        server = Server(child.pid, port, Counter())
        try:
            yield server
        finally:
            child.terminate()
            text = (await log).decode()
            await child.wait()
        server.readers.update(name for names in re.findall(r"reader=(\S+)", text) for name in names.split(","))
        strange = [line for line in text.splitlines() if not line.startswith("tool=")]
        report("Log lines that are not a call's", len(strange), most=0)
        for line in strange[:30]:
            print(line)


def page_url(number: int, topic: str = "tides") -> str:
    """One that may go to the outside readers."""
    return f"http://site{number % HOSTS}.example/{topic}/{number}"


def local_url(path: str, number: int) -> str:
    """Its query keeps it from the outside readers."""
    return f"http://site{number % HOSTS}.example/{path}?copy={number}"


def serve_with_faults(world: World) -> None:
    """Each answer names the number that ends its URL or query, so that one that reaches the wrong call shows."""
    rng = random.Random(0)

    def route(stub: stubs.Stub, answer: Callable[[int], object], request: Request) -> object:
        stub.requests.clear()
        asked = json.loads(request.body)["url"] if request.body else request.form.get("q", request.path)
        if "/sound" in asked:
            return reply(answer(0))
        if rng.random() < THROTTLED_SHARE:
            return reply("", 429, retry_after=1)
        if rng.random() < FAULT_SHARE:
            return rng.choice(FAULTS)
        return reply(answer(int(asked.rpartition("/")[2])))

    answers = [
        (world.searxng, "/search", lambda n: stubs.results(stubs.hit(0, title=f"About {n}.", url=page_url(n)))),
        (world.markdown_new, "/", lambda n: {"success": True, "content": f"# About {n}.\n\n{STORY}"}),
        (world.jina, "/", lambda n: stubs.jina_reply(f"# About {n}.\n\n{STORY}")),
        (world.site, "*", lambda n: f"<h1>About {n}.</h1>" + f"<p>{PROSE}" * 20),
    ]
    for stub, path, answer in answers:
        stub.serve(path, partial(route, stub, answer))


async def fresh_read_ms(server: Server, numbers: range) -> float:
    times = []
    async with aclosing(Connection(server.port)) as connection:
        for number in numbers:
            began = time.perf_counter()
            assert (await connection.call("read_url", url=f"{SOUND}/{number}"))[0]
            times.append(1000 * (time.perf_counter() - began))
    return median(times)


def judgement(ok: bool, text: str, subject: int) -> str:
    if ok:
        return "answered" if set(re.findall(r"About (\d+)\.", text)) == {str(subject)} else "wrong"
    return "clear error" if any(cause in text for cause in CLEAR_CAUSES) else "wrong"


async def mixed_calls(server: Server, numbers: range, tally: Counter[str], times: list[float]) -> None:
    async with aclosing(Connection(server.port)) as connection:
        for number in numbers:
            rng = random.Random(number)
            subject = number if rng.random() < 0.7 else number % 50
            url = page_url(subject)
            tool, arguments = rng.choice([
                ("search", {"query": str(subject)}),
                ("search", {"query": str(subject), "read_top": 1}),
                ("read_url", {"url": url}),
                ("read_url", {"url": local_url(f"tides/{subject}", subject), "query": "about"}),
                ("read_urls", {"urls": [url, page_url(subject, "water")]}),
            ])  # fmt: skip
            began, call = time.perf_counter(), asyncio.create_task(connection.call(tool, **arguments))
            if rng.random() < 0.1:
                await asyncio.wait([call], timeout=rng.random() / 2)
                call.cancel()
                await connection.aclose()
                tally["cancelled"] += 1
                continue
            ok, text = await asyncio.wait_for(call, 60)
            times.append(time.perf_counter() - began)
            tally[judgement(ok, text, subject)] += 1


async def bad_conversions(server: Server, tally: Counter[str]) -> None:
    """A worker that is killed at its work, a PDF that eats memory, and one that never ends."""
    killed = asyncio.create_task(server.read(local_url("slow.pdf", 0)))
    while not killed.done():
        for worker in children_of(server.pid):
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
        await asyncio.wait([killed], timeout=0.2)
    others = await asyncio.gather(*(server.read(local_url(name, 1)) for name in ("hungry.pdf", "slow.pdf")))
    for ok, text in [killed.result(), *others]:
        cause = re.search("too much memory, or crashed|conversion was not done", text)
        tally[f"PDF: {cause[0]}" if cause and not ok else "wrong"] += 1


async def faults(world: World, calls: int) -> None:
    timeouts = dict.fromkeys(("SEARXNG_TIMEOUT_SECONDS", "SEARXNG_MCP_READ_TIMEOUT_SECONDS"), str(TIMEOUT_SECONDS))
    tally: Counter[str] = Counter()
    times: list[float] = []
    async with running(world, **timeouts) as server:
        before = await fresh_read_ms(server, range(50))
        sockets = open_sockets(server.pid)
        for quarter in range(4):
            numbers = range(quarter * calls // 4, (quarter + 1) * calls // 4)
            clients = (mixed_calls(server, numbers[n::CLIENTS], tally, times) for n in range(CLIENTS))
            await asyncio.gather(bad_conversions(server, tally), *clients)
            await asyncio.sleep(0.5)  # for stopped workers to end
            report(f"Memory after {numbers.stop:,} calls, MB", family_megabytes(server.pid), most=250)
        print(dict(tally))
        report("Wrong answers", tally["wrong"], most=0)
        report("Slowest call, s", max(times), most=2 * TIMEOUT_SECONDS + 2)  # a search, then a read
        await asyncio.sleep(5)  # idle connections are kept for 4 s
        report("Workers left over", len(children_of(server.pid)), most=0)
        report("Sound PDFs read after the bad ones", (await server.read(local_url("sound.pdf", 0)))[0], least=1)
        report("A fresh read before, ms", before)
        report("A fresh read after, ms", await fresh_read_ms(server, range(50, 100)), most=before * 1.5)
        await asyncio.sleep(0.1)
        report("Sockets left over", max(0, open_sockets(server.pid) - sockets), most=0)
    for name in searxng_mcp.READER_NAMES:
        report(f"Calls served by {name}", server.readers[name], least=1)


async def large_pages(world: World) -> None:
    world.site.serve("/large", large_page(20_000_000))
    async with running(world) as server, aclosing(Connection(server.port)) as probe:
        await probe.call("read_url", url=SOUND)
        for count in (1, 10):
            reads = asyncio.gather(*(server.read(local_url("large", count + n)) for n in range(count)))
            start, waits, memory = time.perf_counter(), [], 0.0
            while not reads.done():
                for ask in (probe.send("GET /health"), probe.call("read_url", url=SOUND)):
                    began = time.perf_counter()
                    await ask
                    waits.append(1000 * (time.perf_counter() - began))
                memory = max(memory, family_megabytes(server.pid))
                await asyncio.sleep(0.02)
            report(f"{count} pages of 20 MB: read in time", sum(ok for ok, _ in reads.result()), least=1)
            report("  seconds", time.perf_counter() - start)
            report("  slowest /health or cached call, ms", max(waits), most=250 if count == 1 else 1000)
            report("  peak memory with workers, MB", memory, most=500 + 500 * min(count, os.cpu_count() + 2))


async def throughput(world: World) -> None:
    async def client(port: int) -> None:
        async with aclosing(Connection(port)) as connection:
            for _ in range(250):
                assert (await connection.call("read_url", url=SOUND))[0]

    async with running(world) as server:
        began = time.perf_counter()
        await asyncio.gather(*(client(server.port) for _ in range(20)))
        report("Cached calls a second", round(5000 / (time.perf_counter() - began)), least=500)


async def main(calls: int = CALLS) -> None:
    async with asyncio.timeout(600), AsyncExitStack() as stack:
        world = await World(stack).start()
        serve_with_faults(world)
        for name, file in {"hungry": stubs.HUNGRY_PDF, "slow": stubs.SLOW_PDF, "sound": stubs.pdf("Sound")}.items():
            world.site.serve(f"/{name}.pdf", file, kind="application/pdf")
        await faults(world, calls)
        await large_pages(world)
        await throughput(world)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(json.loads(sys.argv[2]))
    else:
        asyncio.run(main(*map(int, sys.argv[1:])))
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
