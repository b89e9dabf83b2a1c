"""Load and faults over HTTP, against a loopback stub. Exits 1 if a bound is missed.

uv run bench/load.py        (Linux)
"""

import asyncio
import json
import os
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from statistics import median

from common import PROGRAM, large_page, loopback_only, megabytes

from test_searxng_mcp import PROSE, Request, Stub, drip, hang, hit, line_with, process, reply, reset, results, rpc

CLIENTS, CALLS, TIMEOUT_SECONDS = 200, 20_000, 3
FAULTS = [hang, drip, reset, b"\x00garbage\r\n\r\n", reply("", 429)]
missed: list[str] = []


def report(name: str, value: float, least: float = 0, most: float = float("inf")) -> None:
    print(f"{name}: {value:,.1f}".removesuffix(".0"), flush=True)
    if not least <= value <= most:
        missed.append(name)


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
        result = (await self.send("POST /mcp", json.dumps(rpc(tool, **arguments))))["result"]
        return not result.get("isError"), result["content"][0]["text"]

    async def aclose(self) -> None:
        if self.streams:
            self.streams[1].close()
        self.streams = None


@asynccontextmanager
async def server(stub: Stub, **settings: str) -> AsyncIterator[tuple[int, int]]:
    async with process([PROGRAM, "--port", "0"], loopback_only(stub.url) | settings) as child:
        port = int((await line_with(child.stderr, "Serving")).split(":")[2].split("/")[0])
        log = asyncio.create_task(child.stderr.read())
        yield child.pid, port
        child.terminate()
        strange = [line for line in (await log).decode().splitlines() if not line.startswith("tool=")]
        report("Log lines that are not a call's", len(strange), most=0)
        print(*strange[:30], sep="\n", end="")


async def fresh_read_ms(port: int, stub: Stub) -> float:
    times = []
    async with aclosing(Connection(port)) as connection:
        for _ in range(50):
            began = time.perf_counter()
            assert (await connection.call("read_url", url=f"{stub.url}/sound?{began}"))[0]
            times.append(1000 * (time.perf_counter() - began))
    return median(times)


async def mixed_calls(port: int, stub: Stub, numbers: range, tally: Counter, times: list[float]) -> None:
    async with aclosing(Connection(port)) as connection:
        for number in numbers:
            rng = random.Random(number)
            mark = f"mark{number if rng.random() < 0.7 else number % 50}x"
            url = f"{stub.url}/page?q={mark}"
            tool, arguments = rng.choice([
                ("search", {"query": mark}), ("search", {"query": mark, "read_top": 1}), ("read_url", {"url": url}),
                ("read_url", {"url": url, "query": mark}), ("read_urls", {"urls": [url, f"{url}b"]}),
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
            clear = any(cause in text for cause in ("no answer within", "broke off", "429", "limiter"))
            tally["answered" if ok and f"about {mark}" in text else "clear error" if not ok and clear else "wrong"] += 1


async def faults(stub: Stub) -> None:
    rng = random.Random(0)

    def upstream(request: Request) -> object:
        stub.requests.clear()
        text = f"about {request.form['q']}"
        if rng.random() < 0.2:
            return rng.choice(FAULTS)
        if request.path == "/search":
            return reply(results(hit(0, title=text, url=f"{stub.url}/page?q={request.form['q']}")))
        return reply(f"<h1>{text}</h1>" + f"<p>{PROSE}" * 20)

    stub.routes |= {"/search": upstream, "/page": upstream, "/sound": reply(f"<p>{PROSE}" * 20)}
    timeouts = dict.fromkeys(("SEARXNG_TIMEOUT_SECONDS", "SEARXNG_MCP_READ_TIMEOUT_SECONDS"), str(TIMEOUT_SECONDS))
    async with server(stub, **timeouts) as (pid, port):
        before, files, tally, times = await fresh_read_ms(port, stub), len(os.listdir(f"/proc/{pid}/fd")), Counter(), []
        for quarter in range(4):
            numbers = range(quarter * CALLS // 4, (quarter + 1) * CALLS // 4)
            await asyncio.gather(*(mixed_calls(port, stub, numbers[n::CLIENTS], tally, times) for n in range(CLIENTS)))
            report(f"Memory after {numbers.stop:,} calls, MB", megabytes(pid), most=250)
        print(dict(tally))
        report("Wrong answers", tally["wrong"], most=0)
        report("Slowest call, s", max(times), most=2 * TIMEOUT_SECONDS + 2)  # a search, then a read
        await asyncio.sleep(5)  # idle connections are kept for 4 s
        report("A fresh read before, ms", before)
        report("A fresh read after, ms", await fresh_read_ms(port, stub), most=before * 1.5)
        await asyncio.sleep(0.1)
        report("Sockets left over", max(0, len(os.listdir(f"/proc/{pid}/fd")) - files), most=0)


async def large_pages(stub: Stub) -> None:
    stub.serve("/large", large_page(20_000_000))
    async with server(stub) as (pid, port), aclosing(Connection(port)) as probe:
        await probe.call("read_url", url=f"{stub.url}/sound")
        for count in (1, 10):
            reads = asyncio.gather(
                *(Connection(port).call("read_url", url=f"{stub.url}/large?{count}-{n}") for n in range(count))
            )
            start, waits = time.perf_counter(), []
            while not reads.done():
                for ask in (probe.send("GET /health"), probe.call("read_url", url=f"{stub.url}/sound")):
                    began = time.perf_counter()
                    await ask
                    waits.append(1000 * (time.perf_counter() - began))
                await asyncio.sleep(0.02)
            report(f"{count} pages of 20 MB: read in time", sum(ok for ok, _ in reads.result()), least=1)
            report("  seconds", time.perf_counter() - start)
            report("  slowest /health or cached call, ms", max(waits), most=250 if count == 1 else 1000)
        report("  peak memory, MB", megabytes(pid, "VmHWM"), most=1000)


async def throughput(stub: Stub) -> None:
    async def client(port: int) -> None:
        async with aclosing(Connection(port)) as connection:
            for _ in range(250):
                assert (await connection.call("read_url", url=f"{stub.url}/sound"))[0]

    async with server(stub) as (_, port):
        began = time.perf_counter()
        await asyncio.gather(*(client(port) for _ in range(20)))
        report("Cached calls a second", round(5000 / (time.perf_counter() - began)), least=500)


async def main() -> None:
    async with asyncio.timeout(600), aclosing(await Stub().start()) as stub:
        for part in (faults, large_pages, throughput):
            await part(stub)


if __name__ == "__main__":
    asyncio.run(main())
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
