"""Tests in the order of the module's sections. Tools are called through a real MCP client, against loopback stubs."""

import ast
import asyncio
import base64
import gc
import graphlib
import gzip
import io
import json
import math
import os
import random
import re
import shutil
import signal
import socket
import ssl
import subprocess
import symtable
import sys
import tarfile
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from string import ascii_letters, ascii_lowercase, digits
from urllib.parse import parse_qsl

import anyio
import httpcore
import httpx
import mcp
import pytest
import trustme

import searxng_mcp
from searxng_mcp import (
    Config,
    Document,
    Facts,
    Failure,
    HttpConfig,
    Page,
    ReadRequest,
    html_to_markdown,
    read_settings,
    show_page,
)

pytestmark = pytest.mark.anyio
cases = pytest.mark.parametrize
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it looks at /proc")

PROGRAM = [sys.executable, searxng_mcp.__file__]
PUBLIC = "93.184.216.34"  # what names resolve to in these tests; it is never dialled
PROSE = "The moon pulls the sea toward it, and the shore sees the water rise and fall twice a day. " * 5
TALE = "\n\n".join([PROSE.strip()] * 4)  # long enough for an outside reader to be believed
ARTICLE = f"<title>Tides</title><h1>How tides work</h1><p>{PROSE}</p>"


# ---------------------------------------------------------------------------------------------------------------------
# Stubs and shared inputs
# ---------------------------------------------------------------------------------------------------------------------


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def form(self):
        return dict(parse_qsl(self.body.decode() or self.target.partition("?")[2]))


def reply(body="", status=200, kind="text/html", **headers):
    """The bytes of an HTTP response. A dict or a list is sent as JSON."""
    if isinstance(body, dict | list):
        body, kind = json.dumps(body), "application/json"
    body = body.encode() if isinstance(body, str) else body
    headers = {"content_type": kind, "content_length": len(body), **headers}
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items() if value is not None]
    return f"HTTP/1.1 {status} Stub\r\n{''.join(lines)}\r\n".encode() + body


async def hang(reader, writer):
    await reader.read()


async def endless(reader, writer):
    writer.write(reply(content_length=None))
    while True:
        writer.write(b"<p>more</p>" * 5000)
        await writer.drain()


async def drip(reader, writer):
    writer.write(reply(content_length=None))
    while not reader.at_eof():
        writer.write(b"x")
        with anyio.move_on_after(0.02):
            await reader.read()


async def reset(reader, writer):
    writer.write(reply("<p>half", content_length=1000))


class Stub:
    """An HTTP server. A route is a response, a coroutine that takes over the socket, or a function that picks one."""

    def __init__(self):
        self.routes, self.requests, self.connections = {}, [], set()
        self.changed = asyncio.Event()

    @property
    def searches(self):
        return [request for request in self.requests if request.path.endswith("/search")]

    async def start(self, tls=None):
        self.server = await asyncio.start_server(self.connected, "127.0.0.1", 0, ssl=tls, backlog=1024)
        self.port = self.server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        return self

    def serve(self, path, *body, **details):
        self.routes[path] = body[0] if callable(body[0]) else reply(*body, **details)

    async def connected(self, reader, writer):
        self.connections.add(writer)
        with suppress(OSError, EOFError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                self.requests.append(request := Request(*first.split()[:2], headers, body))
                self.changed.set()
                route = self.routes.get(request.path) or self.routes.get("*") or reply("No such page", 404)
                if callable(route) and not asyncio.iscoroutinefunction(route):
                    route = route(request)
                if callable(route):
                    await route(reader, writer)
                    break
                writer.write(route.partition(b"\r\n\r\n")[0] + b"\r\n\r\n" if request.method == "HEAD" else route)
                await writer.drain()
        writer.close()
        self.connections.discard(writer)
        self.changed.set()

    async def until(self, condition):
        with anyio.fail_after(10):
            while not condition():
                await self.changed.wait()
                self.changed.clear()

    async def aclose(self):
        self.server.close()
        for writer in self.connections:
            writer.transport.abort()
        await self.until(lambda: not self.connections)


class World(httpcore.AnyIOBackend):
    """The network as the server sees it: every public host is the `site` stub, and nothing else can be reached."""

    STUBS = ("site", "searxng", "backup", "markdown_new", "jina", "api")

    def __init__(self, stack):
        self.stack, self.dialled, self.now = stack, [], 0.0
        self.names = {"localhost": ["127.0.0.1"], "missing.example": []}

    async def start(self):
        for name in self.STUBS:
            setattr(self, name, await self.stack.enter_async_context(aclosing(await Stub().start())))
        return self

    async def resolve(self, host):
        if re.fullmatch(r"[\d.]+|0x[\w.]+", host):
            return [socket.inet_ntoa(socket.inet_aton(host))]
        return self.names.get(host, [PUBLIC])

    async def connect_tcp(self, host, port, **options):
        self.dialled.append(host)
        if host not in (PUBLIC, "127.0.0.1"):
            raise httpcore.ConnectError("unreachable")
        return await super().connect_tcp("127.0.0.1", self.site.port if host == PUBLIC else port)

    def config(self, **environ):
        defaults = {"SEARXNG_URL": self.searxng.url, "SEARXNG_MCP_READERS": "local"}
        config = read_settings(Config, defaults | {"SEARXNG_MCP_JINA_URL": self.jina.url} | environ)
        names = ("github_api", "github_raw", "stack_exchange", "arxiv")
        apis = {f"{name}_url": self.api.url for name in names} | {"github_media_url": self.api.url + "/media"}
        apis |= {"wikipedia_url": self.api.url + "/{language}", "markdown_new_url": self.markdown_new.url}
        return replace(config, resolve=self.resolve, backend=self, clock=lambda: self.now, **apis)

    @asynccontextmanager
    async def client(self, head_start=5, **environ):
        server = searxng_mcp.create_server(replace(self.config(**environ), head_start_seconds=head_start))
        async with mcp.Client(server) as client:
            yield Caller(client)


@dataclass
class Caller:
    client: mcp.Client

    async def ok(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        return result.content[0].text

    async def error(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content[0].text
        assert "internal error" not in result.content[0].text
        return result.content[0].text


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def world():
    async with AsyncExitStack() as stack:
        yield await World(stack).start()


@pytest.fixture
async def call(world):
    async with world.client() as caller:
        yield caller


@pytest.fixture
async def tiers(world):
    """A client with all three readers, each of which works."""
    world.site.serve("*", ARTICLE)
    world.markdown_new.serve("/", {"success": True, "title": "Tides", "content": TALE})
    world.jina.serve("/", jina_reply(TALE))
    async with world.client(SEARXNG_MCP_READERS="", JINA_API_KEY="jina-secret") as caller:
        yield caller


def jina_reply(content, **more):
    return {"code": 200, "status": 20000, "data": {"title": "Tides", "content": content, **more}}


def hit(number, **more):
    url = f"http://site.example/{number}"
    return {"url": url, "title": f"Title {number}", "content": "Snippet", "engines": ["alpha"], "score": 1, **more}


def results(*hits, **more):
    lists = ("answers", "corrections", "infoboxes", "suggestions", "unresponsive_engines")
    return {"query": "tides", "results": list(hits), **{name: [] for name in lists}, **more}


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def body_of(text):
    return text.partition("\n\n")[2]


def json_ld(*records):
    return f'<script type="application/ld+json">{json.dumps(records)}</script>'


def product(*offers, name="Kettle"):
    return {"@type": "Product", "name": name, "offers": [{"priceCurrency": "USD", **offer} for offer in offers]}


LINKS = "".join(f'<li><a href="/{number}">Clutter {number}</a>' for number in range(20))
POST = '<meta property="og:type" content="article">'
STORY = f"<p>Keep {PROSE}</p>" * 3
PAID = json_ld({"@type": "NewsArticle", "isAccessibleForFree": False})


def pdf(*pages, bookmarks=()):
    """A bookmark is a title and the index of its page."""
    streams = [f"BT /F1 12 Tf 20 700 Td ({text}) Tj ET" if text else "" for text in pages]
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    root = 4 + 2 * len(pages)
    objects = [f"<</Type/Catalog/Pages 2 0 R/Outlines {root} 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")
    for stream in streams:
        page = f"/Parent 2 0 R/MediaBox[0 0 600 800]/Resources<</Font<</F1 3 0 R>>>>/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page{page}>>", f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream"]
    objects.append(f"<</First {root + 1} 0 R>>")
    for title, page in bookmarks:
        objects.append(f"<</Title({title})/Dest[{4 + 2 * page} 0 R/Fit]/Next {len(objects) + 2} 0 R>>")
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


def children_of(pid):
    return {int(each) for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()}


async def new_child(pid, known=()):
    with anyio.fail_after(20):
        while not (new := children_of(pid) - set(known)):
            await anyio.sleep(0.01)
    return new.pop()


def is_running(pid):
    with suppress(OSError):
        is_zombie = Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
        return not is_zombie or len(os.listdir(f"/proc/{pid}/task")) > 1
    return False


async def until_ended(pid):
    with anyio.fail_after(20):
        while is_running(pid):
            await anyio.sleep(0.01)


def environment(world, **more):
    """For a real process, which is kept to the local reader and to loopback."""
    settings = {
        "SEARXNG_MCP_READERS": "local",
        "SEARXNG_MCP_ALLOW_NETWORKS": "127.0.0.1",
        "SEARXNG_URL": world.searxng.url,
    }
    return {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ} | settings | more


@asynccontextmanager
async def process(command, environ):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(*command, env=environ, **pipes)
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.communicate()


async def line_with(stream, text):
    with anyio.fail_after(30):
        while text not in (line := (await stream.readline()).decode()):
            assert line, f"the process ended before it printed {text}"
    return line


@asynccontextmanager
async def http_server(world, **more):
    async with process([*PROGRAM, "--port", "0"], environment(world, **more)) as child:
        url = (await line_with(child.stderr, "Serving")).split()[1]
        async with httpx.AsyncClient(base_url=url.removesuffix("/mcp"), trust_env=False, timeout=20) as http:
            http.headers["Accept"] = "application/json, text/event-stream"
            yield child, url, http


def rpc(tool, **arguments):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}


async def shell(world, *arguments, **more):
    async with process(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments], environment(world, **more)
    ) as child:
        out, err = (each.decode() for each in await child.communicate())
    assert not (arguments[0] in ("search", "read") and re.search(r"\| +mcp$", err, re.M))
    return child.returncode, out, re.sub(r"import time:.*\n", "", err)


# ---------------------------------------------------------------------------------------------------------------------
# The module as a whole
# ---------------------------------------------------------------------------------------------------------------------


def test_no_section_redefines_a_name_of_another():
    statements = ast.parse(Path(searxng_mcp.__file__).read_text(encoding="utf-8")).body
    names = [each.name for each in statements if hasattr(each, "name")]
    names += [each.targets[0].id for each in statements if isinstance(each, ast.Assign)]
    assert [name for name, times in Counter(names).items() if times > 1] == []


def test_sections_form_no_cycle():
    _, *pieces = re.split(r"(?m)^# -{9,}\n# (.+)\n#\n", Path(searxng_mcp.__file__).read_text(encoding="utf-8"))
    tables = {
        title: symtable.symtable(code.partition("if __name__")[0], title, "exec")
        for title, code in zip(pieces[::2], pieces[1::2], strict=True)
    }

    def globals_in(table):
        own = {each.get_name() for each in table.get_symbols() if each.is_global()}
        return own.union(*map(globals_in, table.get_children()))

    homes = {each.get_name(): title for title in tables for each in tables[title].get_symbols() if each.is_local()}
    uses = {title: {homes.get(name, title) for name in globals_in(tables[title])} - {title} for title in tables}
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(tables) > 15


def test_module_stays_within_its_cap_on_size():
    tree = ast.parse(Path(searxng_mcp.__file__).read_text(encoding="utf-8"))
    assert sum(isinstance(node, ast.expr | ast.stmt) for node in ast.walk(tree)) <= 41_000


def test_reference_lists_the_settings_and_tools_of_the_code():
    root = Path(__file__).parent
    reference = (root / "docs" / "reference.md").read_text()
    sections = dict(re.findall(r"^#+ `?(.*?)`?\n(.*?)(?=^#|\Z)", reference, re.M | re.S))
    names = {name for row in fields(Config) + fields(HttpConfig) for name in row.metadata.get("names", ())}
    rows = "\n".join(re.findall(r"^\|.*", sections["Settings"] + sections["HTTP settings"], re.M))
    assert set(re.findall(r"`([A-Z]+_[A-Z_]+)`", rows)) == set(map(str.upper, names))
    for name in Config().tools:
        assert re.findall(r"^\| `(\w+)`", sections[name], re.M) == list(searxng_mcp.TOOLS[name].parameters)
    assert set(re.findall(r"^\| `(\w+)`", sections["Other tool names"], re.M)) == set(searxng_mcp.TOOL_NAMES[3:])
    assert tuple(searxng_mcp.TOOLS) == searxng_mcp.TOOL_NAMES


# ---------------------------------------------------------------------------------------------------------------------
# Settings
# ---------------------------------------------------------------------------------------------------------------------


@cases(
    ("environ", "name", "expected"),
    [
        ({"SEARXNG_URL": "a:1, https://b/x/search/?q=%s"}, "instances", ("http://a:1/", "https://b/x/")),
        ({"SEARXNG_URL": '["http://a"]', "SEARXNG_BASE_URL": "http://b"}, "instances", ("http://a/",)),
        ({"SEARXNG_URL": " ", "SEARXNG_BASE_URL": '"http://b"'}, "instances", ("http://b/",)),
        ({"SEARXNG_TIMEOUT_MS": "1500"}, "search_timeout_seconds", 1.5),
        ({"SEARXNG_MCP_READERS": "Jina, local,"}, "readers", ("jina", "local")),
        ({"FETCH_MAX_BYTES": "20,000\r"}, "max_chars", 20000),
        ({"GITHUB_TOKEN": "ambient"}, "github_token", ""),
        ({"HTTP_PORT": "not read over stdio"}, "transport", "stdio"),
    ],
)
def test_settings_are_read_as_people_write_them(environ, name, expected):
    assert getattr(read_settings(Config, environ), name) == expected


@cases(
    ("name", "value"),
    [
        ("SEARXNG_URL", "ftp://bo:hunter2@host"),
        ("SEARXNG_URL", "http://bo:12/hunter2@host"),
        ("SEARXNG_URL", "http://host:99999"),
        ("SEARXNG_HEADERS", '{"A": "hunter2\\r\\nB: c"}'),
        ("SEARXNG_TIMEOUT_SECONDS", "nan"),
        ("SEARXNG_MCP_READERS", "locl"),
        ("SEARXNG_MCP_READERS", "[]"),
        ("SEARXNG_MCP_ALLOW_NETWORKS", "lan"),
        ("JINA_API_KEY_FILE", "/no/hunter2"),
        ("SSL_CERT_FILE", "/no/such/file"),
    ],
)
def test_bad_setting_is_named_and_its_value_is_not(name, value):
    with pytest.raises(Failure, match=f"^{name} takes .*$") as error:
        read_settings(Config, {name: value})
    assert "hunter2" not in str(error.value)


def test_secret_is_read_from_a_file_saved_on_windows(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    settings = read_settings(HttpConfig, {"SEARXNG_MCP_TOKEN_FILE": str(tmp_path / "token")})
    assert settings.token == "hunter2"
    assert "hunter2" not in repr(settings)


@pytest.mark.skipif(bool(searxng_mcp.importlib.util.find_spec("socksio")), reason="socksio is installed")
def test_socks_proxy_without_socksio_names_the_fix():
    with pytest.raises(Failure, match=r"ALL_PROXY .*--with socksio"):
        read_settings(Config, {"ALL_PROXY": "socks://127.0.0.1:1080"})


# ---------------------------------------------------------------------------------------------------------------------
# Requests and tools
# ---------------------------------------------------------------------------------------------------------------------


async def test_tool_list_is_small_flat_and_read_only(call):
    listed = await call.client.list_tools()
    text = listed.model_dump_json(by_alias=True, exclude_none=True)
    assert [tool.name for tool in listed.tools] == ["search", "read_url", "read_urls"]
    assert all(tool.annotations.read_only_hint for tool in listed.tools)
    assert all(tool.title for tool in listed.tools)
    assert "read_top" in call.client.instructions
    assert len(text) <= 4000
    assert not re.search(r'anyOf|\$ref|additionalProperties|"pattern"|"null"', text)


async def test_other_tool_names_bring_their_defaults(world):
    world.searxng.serve("/search", results(hit(1)))
    async with world.client(SEARXNG_MCP_TOOLS="search_news,fetch") as call:
        await call.ok("search_news", query="tides")
        with pytest.raises(mcp.MCPError, match="search_news, fetch"):
            await call.ok("search", query="tides")
    assert {"categories": "news", "time_range": "week"}.items() <= world.searxng.searches[-1].form.items()


@cases(
    ("arguments", "sent"),
    [
        ({"max_results": "5", "time_range": "null", "page": None, "engines": "", "language": "None"}, {}),
        (
            {"pageno": 2.0, "timeRange": "WEEK", "safesearch": 2},
            {"pageno": "2", "time_range": "week", "safesearch": "2"},
        ),
        ({"language": "en_us", "categories": '["news", "it"]'}, {"language": "en-US", "categories": "news,it"}),
        ({"language": "zh-Hant", "query": "None"}, {"language": "zh-TW", "q": "None"}),
        ({"time_range": "w", "more_queries": []}, {"time_range": "week"}),
        ({"time_range": "Past 24 hours"}, {"time_range": "day"}),
        ({"query": 2024, "include_content": False}, {"q": "2024"}),
    ],
)
async def test_arguments_are_forgiven_where_the_meaning_is_plain(world, call, arguments, sent):
    world.searxng.serve("/search", results(hit(1)))
    assert "Ignored" not in await call.ok("search", **{"query": "tides", **arguments})
    assert world.searxng.searches[-1].form == {"q": "tides", "format": "json", "locale": "en", **sent}


@cases(
    "arguments",
    [
        {"q": "neap", "more_queries": ["ebb", "flood"]},
        {"query": "neap", "queries": ["ebb", "flood"]},
        {"queries": '["neap", "ebb", "flood"]'},
        {"query": ["neap", "ebb"], "more_queries": "flood"},
    ],
)
async def test_queries_are_taken_under_other_names_and_as_a_list(world, call, arguments):
    world.searxng.serve("/search", results(hit(1)))
    await call.ok("search", **arguments)
    assert {request.form["q"] for request in world.searxng.searches} == {"neap", "ebb", "flood"}


async def test_markdown_link_is_a_url_and_a_prompt_is_a_query(world, call):
    world.site.serve("/a_(b)", ARTICLE)
    link = "[Tides](http://site.example/a_(b))"
    assert "Not in the page's text: Kafka, Hull." in await call.ok("read_url", url=link, prompt=["Kafka", "Hull"])
    both = await call.ok("read_urls", urls=f'{link}, [Again](http://site.example/a_(b)?2 "Title")')
    assert both.count("How tides work") == 2


@cases(
    ("tool", "arguments", "message"),
    [
        ("search", {"w": "a"}, "query is required. Ignored unknown arguments: w."),
        ("search", {"query": {"a": 1}}, "query takes text of at most 2,000 characters."),
        ("search", {"query": "a" * 2001}, "query takes text of at most 2,000 characters."),
        ("search", {"query": "a", "limit": "many"}, "limit takes a whole number from 1 to 50."),
        ("search", {"query": "a", "time_range": "hour"}, "time_range takes one of day, week, month, year."),
        ("search", {"query": "a", "language": "english"}, "language takes a language code, like en or pt-BR."),
        ("read_url", {"url": "a" * 8193}, "url takes text of at most 8,192 characters."),
        ("read_url", {"url": "a", "max_chars": 499}, "max_chars takes a whole number from 500 to 1,000,000."),
        (
            "read_url",
            {"url": "a", "paragraph_range": "5-2"},
            "paragraph_range takes paragraph numbers from 1, like 3, 2-5 or 10-.",
        ),
        ("read_urls", {"urls": list("abcdefghijk")}, "urls takes a list of at most 10."),
    ],
)
async def test_unclear_argument_is_named_with_what_it_takes(call, tool, arguments, message):
    assert await call.error(tool, **arguments) == message


async def test_no_call_outlasts_fifty_seconds(world):
    async def note_deadline(*_):
        deadlines.append(anyio.current_effective_deadline() - anyio.current_time())
        return searxng_mcp.Reply("")

    deadlines = []
    async with aclosing(searxng_mcp.App(world.config())) as app:
        await app.call(replace(searxng_mcp.READ, run=note_deadline), {"url": "a"})
    assert 45 < deadlines[0] <= 50


async def test_notes_count_in_the_size_of_a_reply(world, call):
    world.site.serve("/", "a" * 9000, kind="text/plain")
    text = await call.ok("read_url", url="http://site.example/", max_chars=1000, **{"x" * 50: 1})
    assert text.endswith("xxx.]")
    assert 950 < len(text) <= 1000


async def test_downloads_run_side_by_side_up_to_the_limit(world):
    world.site.serve("*", hang)
    async with world.client(SEARXNG_MCP_MAX_PARALLEL="3") as call:
        batch = asyncio.create_task(call.ok("read_urls", urls=[f"http://site{n}.example/" for n in range(9)]))
        await world.site.until(lambda: len(world.site.requests) == 3)
        world.searxng.serve("/search", results(hit(1)))
        await call.ok("search", query="not starved")
        assert len(world.site.requests) == 3
        batch.cancel()


async def test_read_top_gives_passages_and_replaces_failed_and_slow_hits(world):
    world.searxng.serve("/search", results(*map(hit, range(6))))
    lights = "<h2>Lights</h2><p>The lighthouse {} was built in 1900."
    world.site.serve("*", lambda request: reply(f"<p>{PROSE}" * 20 + lights.format(request.path)))
    world.site.serve("/0", "", 403)
    world.site.serve("/1", hang)
    steps = []

    async def progress(done, total, message):
        steps.append(done)

    async with world.client(head_start=0.4) as call:
        arguments = {"query": "lighthouse", "read_top": 2, "max_results": 2, "format": "json"}
        result = await call.client.call_tool("search", arguments, progress_callback=progress)
    assert json.loads(result.content[0].text) == result.structured_content
    failed, slow, *read = result.structured_content["results"]
    assert ("403" in failed["error"], "in time" in slow["error"], slow["snippet"]) == (True, True, "Snippet")
    assert [each["content"].endswith("built in 1900.") and "moon" not in each["content"] for each in read] == [True] * 2
    assert steps == [1, 2, 3]


# ---------------------------------------------------------------------------------------------------------------------
# Python functions
# ---------------------------------------------------------------------------------------------------------------------

SCRIPT = """
import asyncio, inspect, sys
from concurrent.futures import ThreadPoolExecutor
from tools.searxng_mcp import Failure, Tools, read_url, read_urls, search

print("once", search("tides", max_results=1).splitlines()[0])
print(*{text[-5:] for text in ThreadPoolExecutor().map(read_url, [f"{sys.argv[1]}/a.pdf"] * 4)})

async def main():
    print(read_urls([f"{sys.argv[1]}/a.pdf"], find="sound").count("1 of 1 matches"))
    async with Tools() as tools:
        print((await tools.read_url(f"{sys.argv[1]}/page", links=False)).splitlines()[0])

asyncio.run(main())
try:
    search("tides", page=0)
except Failure as failure:
    print(failure)
print("mcp" in sys.modules, str(inspect.signature(read_url))[:30], "    find: Return" in read_url.__doc__)
"""


async def test_lone_copy_serves_a_script_as_plain_functions(world, tmp_path):
    (tmp_path / "tools").mkdir()
    shutil.copy(searxng_mcp.__file__, tmp_path / "tools")
    (tmp_path / "script.py").write_text(SCRIPT)
    world.searxng.serve("/search", results(hit(1)))
    world.api.serve("/a.pdf", pdf("Sound"))
    world.api.serve("/page", ARTICLE)
    async with process([sys.executable, tmp_path / "script.py", world.api.url], environment(world)) as child:
        out, err = await child.communicate()
    assert (err.decode(), len(world.api.requests)) == ("", 2)
    assert out.decode().splitlines() == [
        "once 1. Title 1",
        "Sound",
        "1",
        "Title: Tides",
        "page takes a whole number from 1 to 1,000.",
        "False (url: str, *, query: str = '', True",
    ]


LONG_LIVED_SCRIPT = """
import os, sys, threading
import searxng_mcp

def title():
    print(searxng_mcp.read_url(sys.argv[1]).splitlines()[0], searxng_mcp.search("tides").splitlines()[0], flush=True)

counts = []
for size in range(1000, 1020):
    os.environ["SEARXNG_MCP_MAX_CHARS"] = str(size)
    searxng_mcp.read_url(sys.argv[1])
    counts.append(threading.active_count())
print(counts[-1] - counts[1] < 3, flush=True)
with searxng_mcp.BACKGROUND_LOCKS[os.getpid()]:
    if not os.fork():
        title()
        os._exit(0)
os.wait()
os.environ["SEARXNG_MCP_CACHE_SECONDS"] = "0"
threading.Thread(target=lambda: threading.main_thread().join() or title()).start()
"""


@on_linux
@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread after the main one ends")
async def test_functions_survive_new_settings_a_fork_and_the_end_of_the_main_thread(world):
    world.api.serve("/", ARTICLE)
    world.searxng.serve("/search", results(hit(1)))
    by_name = world.searxng.url.replace("127.0.0.1", "localhost")
    environ = environment(world, SEARXNG_URL=by_name, PYTHONPATH=os.pathsep.join(sys.path))
    async with process([sys.executable, "-c", LONG_LIVED_SCRIPT, world.api.url], environ) as child:
        with anyio.fail_after(30):
            out, err = await child.communicate()
    assert out.decode().splitlines() == ["True", *["Title: Tides 1. Title 1"] * 2], err.decode()


# ---------------------------------------------------------------------------------------------------------------------
# SearXNG
# ---------------------------------------------------------------------------------------------------------------------

ABOUT = {
    "categories": ["general", "news"],
    "engines": [
        {"name": "google", "shortcut": "go", "categories": ["general"], "enabled": True, "paging": True,
         "time_range_support": True},
        {"name": "wire", "shortcut": "wi", "categories": ["news"], "enabled": True, "paging": False,
         "time_range_support": False},
    ],
}  # fmt: skip
RESULT_PAGE = """
<div id="answers"><div class="answer"><span>Twice a day.</span><a href="http://a.example/faq">a.example</a></div></div>
<table><tr><td class="engine-name">beta</td><td class="response-error">timeout</td></tr></table>
<div id="urls">
<article class="result"><h3><a href="http://a.example/">How <span>tides</span> work</a></h3>
<time>2026-03-04 05:06:07</time><p class="content"> Up &amp; down </p>
<div class="engines"><span>alpha</span></div></article>
<article class="result"><h3><a href="http://b.example/">Bare</a></h3>
<p class="content empty_element">Filler</p></article>
</div>"""


async def test_results_are_ranked_with_what_makes_them_useful(world, call):
    hits = [
        hit(1, score=0.5, template="images.html", img_src="//i.example/a.png", resolution="8 x 6"),
        hit(2, score=4, engines=["alpha", "beta"], publishedDate="2026-03-04T05:06:07", metadata="Courier"),
        hit(3, score=0.4, length=245.0, author="Ann"),
        hit(4, score=0.3, authors=["A", "B"], doi="10.5/1", pdf_url="http://p.example/1"),
        {"url": None, "title": "", "kvmap": {"port": "Hull"}, "engine": "table"},
    ]
    answers = ["Old style", {"translations": [{"text": "Gezeiten"}]}, {"current": {"summary": "11 °C"}}]
    box = {
        "infobox": "Tide",
        "id": "http://w.example/",
        "content": "Sea.",
        "attributes": [{"label": "Period", "value": "12 h"}],
    }
    world.searxng.serve(
        "/search", results(*hits, answers=answers, infoboxes=[box], corrections=["tide"], suggestions=["neap"])
    )
    assert (await call.ok("search", query="title")).split("\n\n") == [
        "Answer: Old style | Gezeiten | 11 °C\nInfobox: Tide: Sea. Period: 12 h http://w.example/\n"
        "Did you mean: tide\nRelated: neap",
        "1. Title 2\nhttp://site.example/2\nSnippet\n(2026-03-04; alpha, beta; score 4)\nsource: Courier",
        "2. Title 1\nhttp://site.example/1\nSnippet\n(alpha; score 0.5)\nimage: https://i.example/a.png; size: 8 x 6",
        "3. Title 3\nhttp://site.example/3\nSnippet\n(alpha; score 0.4)\nauthor: Ann; length: 04:05",
        "4. Title 4\nhttp://site.example/4\nSnippet\n(alpha; score 0.3)\nauthor: A, B; doi: 10.5/1; pdf: http://p.example/1",
        "5. (no title)\nport: Hull\n(table)",
        "[5 of 5 results. More: page=2.]",
    ]
    assert world.searxng.searches[0].form == {"q": "title", "format": "json", "locale": "en"}
    assert world.searxng.searches[0].headers["accept-language"] == "*"


async def test_eight_results_are_small_and_the_hint_skips_nothing(world, call):
    world.searxng.serve("/search", results(*(hit(number, content=PROSE, title=PROSE[:80]) for number in range(30))))
    text = await call.ok("search", query="moon")
    assert len(text) <= 3500
    assert text.endswith("[8 of 30 results. More: max_results=30, then page=2.]")


async def test_stock_instance_is_read_from_its_html_and_not_asked_for_json_again(world, call):
    world.searxng.serve(
        "/search", lambda request: reply("Forbidden", 403) if "format" in request.form else reply(RESULT_PAGE)
    )
    await call.ok("search", query="first")
    assert (await call.ok("search", query="tides")).split("\n\n") == [
        "Answer: Twice a day. http://a.example/faq",
        "1. How tides work\nhttp://a.example/\nUp & down\n(2026-03-04; alpha)",
        "2. Bare\nhttp://b.example/",
        "[2 of 2 results. More: page=2.]\n[Engines that failed: beta (timeout).]",
    ]
    assert ["format" in request.form for request in world.searxng.searches] == [True, False, False]


@cases(
    ("route", "cause"),
    [
        (reply(results(unresponsive_engines=[["google", "CAPTCHA"]])), "google (CAPTCHA)"),
        (reply("Too Many Requests", 429), "pass_ip"),
        (reply("", 302, location="/"), "pass_ip"),
        (reply("", 302, location="http://site.example/search?q=tides"), "redirects to http://site.example/search;"),
        (reply("<form>Log in</form>"), "login page"),
        (reply("Forbidden", 403), "credentials"),
        (reply({"error": "Bad gateway"}, 502), "the instance's log"),
        (reply("", 503), "busy"),
        (reply({"results": 5}), "not in the format"),
        (hang, "no answer within 0.3 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_outage_is_an_error_then_the_next_instance_is_tried(world, route, cause):
    world.searxng.routes["/search"] = route
    async with world.client(SEARXNG_URL=f"{world.searxng.url},{world.backup.url}", SEARXNG_TIMEOUT_MS="300") as call:
        text = await call.error("search", query="tides")
        assert cause in text
        assert world.searxng.url in text
        world.backup.serve("/search", results(hit(1)))
        assert "Title 1" in await call.ok("search", query="tides")
    assert world.site.requests == []


async def test_infobox_from_an_outage_is_shown_but_not_cached(world, call):
    world.searxng.serve(
        "/search", results(infoboxes=[{"infobox": "Tide"}], unresponsive_engines=[["google", "timeout"]])
    )
    assert "google (timeout)" in await call.ok("search", query="tides")
    world.searxng.serve("/search", results(hit(1)))
    assert "Title 1" in await call.ok("search", query="tides")


async def test_nothing_listening_gives_the_command_that_starts_searxng(world):
    async with world.client(SEARXNG_URL=f"http://bo:hunter2@127.0.0.1:{closed_port()}") as call:
        text = await call.error("search", query="tides")
    assert text.index("--embedded") < text.index("docker run")
    assert "hunter2" not in text


async def test_private_ca_is_named_and_can_be_trusted(world, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with aclosing(await Stub().start(tls)) as secure:
        secure.serve("/search", results(hit(1)))
        async with world.client(SEARXNG_URL=secure.url) as call:
            assert "SSL_CERT_FILE" in await call.error("search", query="tides")
        async with world.client(SEARXNG_URL=secure.url, REQUESTS_CA_BUNDLE=str(tmp_path / "ca.pem")) as call:
            assert "Title 1" in await call.ok("search", query="tides")


@cases("ending", ["/searx/", "/searx/search"])
async def test_path_is_kept_and_credentials_go_to_their_instance_only(world, ending):
    world.backup.serve("/search", results(hit(1)))
    first = world.searxng.url.replace("//", "//bo:s%2Fx@") + ending
    async with world.client(SEARXNG_URL=f"{first},{world.backup.url}", SEARXNG_HEADERS='{"X-Key": "k"}') as call:
        await call.ok("search", query="tides")
    (request,) = world.searxng.requests
    assert (request.path, request.headers["x-key"]) == ("/searx/search", "k")
    assert request.headers["authorization"] == f"Basic {base64.b64encode(b'bo:s/x').decode()}"
    assert not {"authorization", "x-key"} & set(world.backup.requests[0].headers)


@cases(
    ("query", "sent"),
    [
        ("css :not selector", 'css ":not" selector'),
        ("laptops <100 dollars", 'laptops "<100" dollars'),
        ("js !!x meaning !! !go", 'js "!!x" meaning "!!" "!go"'),
        ('"color: red !important" css', '"color: red" "!important" css'),
        ("max 2024", "Max 2024"),
        ("a != b && c <= d::e", "a != b && c <= d::e"),
        ("潮" * 2000, "潮" * 2000),
    ],
    ids=range(7),
)
async def test_words_are_searched_as_text(world, call, query, sent):
    world.searxng.serve("/search", results(hit(1)))
    await call.ok("search", query=query)
    assert world.searxng.searches[0].form["q"] == sent


async def test_names_are_checked_against_the_instance(world, call):
    world.searxng.serve("/search", results(hit(1)))
    assert "Title 1" in await call.ok("search", query="without config", engines="gogle")
    world.searxng.serve("/config", ABOUT)
    world.now += 301
    assert "Valid: google, wire" in await call.error("search", query="tides", engines="gogle")
    assert "Valid: news, general" in await call.error("search", query="tides", categories="nwes")
    await call.ok("search", query="tides", engines="Wire, go")
    assert world.searxng.searches[-1].form["engines"] == "wire,google"
    assert "categories" not in world.searxng.searches[-1].form


async def test_outage_of_the_list_of_engines_is_not_remembered(world, call):
    world.searxng.serve("/search", results(hit(1)))
    world.searxng.serve("/config", "", 503)
    await call.ok("search", query="tides")
    world.searxng.serve("/config", ABOUT)
    assert "Valid: google" in await call.error("search", query="tides", engines="gogle")


@cases(
    ("arguments", "kept"),
    [
        ({"query": "title", "time_range": "week"}, "23"),
        ({"query": "title after:2026-01-01"}, "123"),
        ({"query": "title after:2019/3/4 before:2026"}, "03"),
        ({"query": 'title "after:2026"'}, "0123"),
    ],
)
async def test_dates_are_enforced_on_the_hits_that_state_one(world, call, arguments, kept):
    dates = ["2019-03-04T05:06:07", "2026-01-01T00:00:00", datetime.now().isoformat(), None]
    world.searxng.serve("/search", results(*(hit(at, publishedDate=date) for at, date in enumerate(dates))))
    text = await call.ok("search", **arguments)
    assert "".join(re.findall(r"Title (\d)", text)) == kept
    assert (f"outside the time asked for: {4 - len(kept)} of the results" in text) == (len(kept) < 4)


@cases("arguments", [{"time_range": "day"}, {"page": 2}])
async def test_empty_reply_says_what_the_engines_lack(world, call, arguments):
    world.searxng.serve("/config", ABOUT)
    world.searxng.serve("/search", results())
    assert f"supports {next(iter(arguments))}" in await call.ok("search", query="a", categories="news", **arguments)
    assert "support" not in await call.ok("search", query="a", **arguments)


@cases(
    ("query", "kept"),
    [
        ("pandas site:pydata.org", [0, 1]),
        ("pandas site:https://pandas.pydata.org/docs", [0]),
        ("pandas -site:pydata.org", [2, 3]),
        ('"a site:x.com" -site:www.pydata.org', [0, 1, 2, 3]),
        ("pandas (site:*.com OR site:notpydata.org)", [2, 3]),
    ],
)
async def test_site_is_enforced_and_a_url_is_shown_once(world, call, query, kept):
    urls = ["https://pandas.pydata.org/docs/a", "https://pydata.org/", "https://notpydata.org/", "https://x.com/?a=1"]
    copies = ["http://www.pydata.org", "https://x.com/?utm_source=feed&a=1#top"]
    world.searxng.serve("/search", results(*(hit(0, url=url) for url in urls + copies)))
    data = json.loads(await call.ok("search", query=query, format="json"))
    assert [each["url"] for each in data["results"]] == [urls[index] for index in kept]


async def test_odd_results_give_a_sound_reply(world, call):
    odd = hit(1, title="Two\nlines", content="# ![x](y) \ud83d", score="high", engines=None, publishedDate=7)
    world.searxng.serve("/search", results(odd, None, hit(3, kvmap=7), hit(2, url=None, score=float("nan"))))
    assert ". Two lines\nhttp://site.example/1\n\\# ![x\\](y) ?" in await call.ok("search", query="tides")


async def test_query_that_searxng_refuses_is_not_failed_over(world):
    world.searxng.serve("/search", {"error": "Invalid value xx for parameter language"}, 400)
    world.backup.serve("/search", results(hit(1)))
    async with world.client(SEARXNG_URL=f"{world.searxng.url},{world.backup.url}") as call:
        assert "Invalid value xx" in await call.error("search", query="tides")
    assert world.backup.requests == []


@cases(("failed", "is_outage"), [(["bing"], False), (["wiki"], False), (["bing", "google"], True)])
async def test_no_results_are_an_outage_only_if_every_web_engine_failed(world, call, failed, is_outage):
    google = ABOUT["engines"][0]
    engines = [google, google | {"name": "bing"}, google | {"name": "wiki", "paging": False}]
    world.searxng.serve("/config", ABOUT | {"engines": engines})
    world.searxng.serve("/search", results(unresponsive_engines=[[name, "Suspended: CAPTCHA"] for name in failed]))
    text = await (call.error if is_outage else call.ok)("search", query="tides")
    assert f"{failed[0]} (Suspended: CAPTCHA)" in text
    assert ("No results. Try other words" in text) != is_outage


async def test_outage_of_an_own_instance_names_engines_to_try_and_asks_none(world, call):
    google = ABOUT["engines"][0]
    spares = [google | {"name": name, "enabled": False, "paging": False} for name in ("baidu", "bing", "mwmbl")]
    world.searxng.serve("/config", ABOUT | {"engines": [*ABOUT["engines"], *spares]})
    world.searxng.serve("/search", results(unresponsive_engines=[["google", "CAPTCHA"]]))
    assert "engines=bing,mwmbl." in await call.error("search", query="tides")
    assert len(world.searxng.searches) == 1


async def test_silent_instance_loses_its_head_start_until_it_answers(world):
    world.searxng.serve("/search", hang)
    world.backup.serve("/search", results(hit(2)))
    config = replace(world.config(SEARXNG_URL=f"{world.searxng.url},{world.backup.url}"), head_start_seconds=0.05)
    async with searxng_mcp.Tools(config) as tools:
        silences = tools._app.web.silences
        for number in range(3):
            assert silences.head_start(f"{world.searxng.url}/", 9) == 9
            assert "Title 2" in await tools.search(f"tides {number}")
        assert silences.head_start(f"{world.searxng.url}/", 9) == 0
        tools._app.searxng.head_start = 1000
        assert "Title 2" in await tools.search("at once")
        tools._app.searxng.head_start = 0.3
        world.searxng.serve("/search", results(hit(1)))
        await tools.search("again")
        with anyio.fail_after(10):
            while not silences.head_start(f"{world.searxng.url}/", 9):
                await anyio.sleep(0.01)


async def test_hits_come_with_what_their_engines_lack(world, call):
    world.searxng.serve("/config", ABOUT)
    world.searxng.serve("/search", results(hit(1)))
    text = await call.ok("search", query="title", engines="google,wire", time_range="past_week")
    assert text.endswith("More: page=2.]\n[Some engines don't support time_range, so SearXNG skipped wire.]")
    assert (await call.ok("search", query="title", categories="news")).endswith("[1 of 1 results.]")


async def test_several_queries_are_merged_and_each_gets_its_passages(world, call):
    found = {"lighthouse": [1, 3, 4], "harbour": [2, 3]}
    world.searxng.serve(
        "/search",
        lambda request: reply(results(*map(hit, found[q]))) if (q := request.form["q"]) in found else reply("", 500),
    )
    world.site.serve("*", f"<p>{PROSE}" * 9)
    world.site.serve("/1", f"<p>{PROSE}" * 9 + "<h2>Lights</h2><p>The lighthouse is white.")
    world.site.serve("/2", f"<p>{PROSE}" * 9 + "<h2>Ships</h2><p>The harbour is deep.")
    text = await call.ok("search", query="lighthouse", more_queries=["harbour", "broken"], read_top=3)
    assert re.findall(r"^\d\. Title (\d)", text, re.M) == ["3", "1", "2", "4"]
    assert ("is white" in text, "is deep" in text, "moon" in text) == (True, True, False)
    assert '[The query "broken" failed: ' in text
    assert "at most 3" in await call.error("search", query="a", more_queries=list("bcde"))


# An engine for the real SearXNG. It is offline, and gives results of each kind and what its process knows.
ENGINE = """
import datetime
from searx import weather
from searx.exceptions import SearxEngineCaptchaException
from searx.result_types import EngineResults

about = {}
engine_type = "offline"
categories = ["general"]
paging = True

def search(query, params):
    found = EngineResults()
    kinds = found.types
    if query == "blocked":
        if name == "stub":
            raise SearxEngineCaptchaException(suspended_time=0)
        found.add(kinds.LegacyResult(url="http://b.example/?a=1&utm_source=x", title="Unblocked"))
    elif query == "kinds":
        lines = [(1, "def tide():"), (2, "    return 2")]
        found.add(kinds.Code(url="http://c.example/", title="Code", codelines=lines, filename="a.py"))
        found.add(kinds.KeyValue(kvmap={"port": "Hull", "depth": 9}))
        place = {"name": "Light", "house_number": "1", "road": "Pier Road", "locality": "Hull", "country_code": "gb"}
        found.add(kinds.LegacyResult(template="map.html", url="http://m.example/", title="Map", address=place))
        found.add(kinds.LegacyResult(template="packages.html", url="http://p.example/", title="Package", version="1.2"))
        date = datetime.datetime(2026, 3, 4, 5, 6)
        found.add(kinds.LegacyResult(url="http://n.example/", title="News", content="Text", publishedDate=date))
        links = [{"title": "Site", "url": "http://s.example/"}, {"title": "W", "url": "https://en.wikipedia.org/wiki/T"}]
        found.add(kinds.LegacyResult(infobox="Tide", id=links[1]["url"], content="Sea.", urls=links))
        item = kinds.Translations.Item
        items = [item(text="Gezeiten", definitions=["rise", "fall"]), item(text="Flut")]
        found.add(kinds.Translations(translations=items))
    elif query == "weather":
        weather.symbol_url = lambda condition: None
        place = weather.GeoLocation(
            name="Hull", latitude=53, longitude=0, elevation=3, country_code="GB", timezone="Europe/London"
        )
        now, later = (
            kinds.WeatherAnswer.Item(
                location=place,
                datetime=weather.DateTime(datetime.datetime(2026, 3, day)),
                condition="cloudy",
                temperature=weather.Temperature(val=day + 10, unit="°C"),
                feels_like=weather.Temperature(val=1, unit="°C"),
                pressure=weather.Pressure(val=1, unit="hPa"),
                humidity=weather.RelativeHumidity(val=1),
                wind_from=weather.Compass(val=0),
                wind_speed=weather.WindSpeed(val=1, unit="m/s"),
            )
            for day in (1, 7)
        )
        found.add(kinds.WeatherAnswer(current=now, forecasts=[later]))
    else:
        found.add(kinds.LegacyResult(url="http://a.example/", title=f"About {query}", content="The moon."))
    return found
"""
needs_source = pytest.mark.skipif(not os.environ.get("SEARXNG_MCP_SOURCE"), reason="SEARXNG_MCP_SOURCE is not set")


def embedded_settings(folder):
    """For a SearXNG that contacts nothing. They hold neither a secret nor the JSON format."""
    (folder / "stub.py").write_text(ENGINE)
    engine = {"name": "stub", "engine": str(folder / "stub"), "shortcut": "st"}
    engines = [engine, engine | {"name": "spare", "shortcut": "sp", "disabled": True}]
    settings = {"use_default_settings": {"engines": {"keep_only": []}}, "engines": engines, "plugins": {}}
    (folder / "settings.yml").write_text(json.dumps(settings))
    return {
        "SEARXNG_URL": "embedded",
        "SEARXNG_MCP_CACHE_SECONDS": "0",
        "SEARXNG_SETTINGS_PATH": str(folder / "settings.yml"),
        "SEARXNG_MCP_SOURCE": os.environ.get("SEARXNG_MCP_SOURCE", ""),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }


@needs_source
async def test_real_searxng_gives_the_same_in_json_and_in_html(world, tmp_path):
    config = read_settings(Config, embedded_settings(tmp_path))
    async with searxng_mcp.Tools(config) as tools:
        assert 'About css ":not" tides' in await tools.search("css :not tides")
        assert "1. About Random uuid" in await tools.search("random uuid")
        with pytest.raises(Failure, match="Valid: stub"):
            await tools.search("tides", engines="gogle")
        for json_off_until in (0, math.inf):
            tools._app.searxng.embedded.json_off_until = json_off_until
            text = await tools.search("kinds")
            assert "Answer: Gezeiten; Flut\nInfobox: Tide: Sea. https://en.wikipedia.org/wiki/T" in text
            assert re.search(r"c.example/\n```\ndef tide\(\):\n    return 2\n```\n\(stub.*\nfile: a.py\n", text)
            assert "address: Light, 1, Pier Road, Hull" in text
            assert all(part in text for part in ("port: Hull; depth: 9", "version: 1.2", "(2026-03-04; stub"))
            assert "Hull: 11 °C, Cloudy" in await tools.search("weather")
        text = await tools.search("blocked")
        assert re.search(r"(?s)Unblocked\nhttp://b.example/\?a=1\n.*these were asked: spare.*stub \(CAPTCHA", text)


# A SearXNG small enough to install at once. Its one hit tells what its process knows, and when it was asked.
TINY_APP = """
import json, os, time
import searx
from flask import Flask, request

app = Flask(__name__)
assert "searx.plugins.tracker_url_remover.SXNGPlugin" not in searx.settings["plugins"]

@app.route("/search")
def search():
    leaks = [value for value in os.environ.values() if "hunter2" in value]
    return {"results": [{"title": "VERSION", "content": f"pid {os.getpid()} at {time.time()} {leaks}"}]}, STATUS
"""
TINY_SETTINGS = f"""
import sys
sys.path += {sys.path!r}  # for flask, so that nothing is downloaded
settings = {{"search": (), "plugins": {{"searx.plugins.tracker_url_remover.SXNGPlugin": {{}}}}}}
"""
needs_uv = pytest.mark.skipif(not shutil.which("uv") or sys.platform != "linux", reason="it needs uv and /proc")


def tiny_searxng(version="first", status=200):
    app = TINY_APP.replace("VERSION", version).replace("STATUS", str(status))
    files = {"searx/webapp.py": app, "searx/__init__.py": TINY_SETTINGS, "requirements.txt": ""}
    files |= {"searx/deep/in/it.py": "", "docs/unused.txt": ""}
    return reply(archive({f"top/{name}": text for name, text in files.items()}), kind="application/x-gzip")


def processes_in(folder):
    """The ids of the processes that run in a folder, or have it in their environment."""
    found = []
    for each in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str(folder) in f"{(each / 'cwd').readlink()} {(each / 'environ').read_bytes()}":
                found.append(int(each.name))
    return found


@pytest.fixture
async def embedded(world, tmp_path):
    """Runs a search from the command line, on the tiny SearXNG, and gives the output or else the error."""
    world.api.routes["*"] = tiny_searxng()
    settings = embedded_settings(tmp_path) | {"SEARXNG_MCP_SOURCE": f"{world.api.url}/HEAD.tar.gz"}

    async def search(**more):
        _, out, err = await shell(world, "search", "tides", **search.settings | more)
        return out or err

    search.settings = settings | {"UV_CACHE_DIR": str(tmp_path / "uv")}
    yield search
    for pid in processes_in(tmp_path):
        os.kill(pid, signal.SIGTERM)
        await until_ended(pid)


def pid_in(text):
    return int(re.search(r"pid (\d+)", text)[1])


@needs_uv
async def test_embedded_searxng_gets_no_secret_is_restarted_and_ends_with_us(world, embedded):
    secrets = dict.fromkeys(("JINA_API_KEY", "SEARXNG_MCP_GITHUB_TOKEN", "OTHER_KEY"), "hunter2")
    async with http_server(world, **embedded.settings, **secrets) as (child, _, http):
        for victim in ("instance", "server"):
            text = (await http.post("/mcp", json=rpc("search", query="tides"), timeout=50)).text
            assert "hunter2" not in text
            os.kill(pid_in(text) if victim == "instance" else child.pid, signal.SIGKILL)
            await until_ended(pid_in(text))


@needs_uv
async def test_cold_starts_at_once_share_one_copy_and_one_instance_that_stays(world, tmp_path, embedded):
    warm = {"SEARXNG_MCP_CACHE_SECONDS": "60"}
    killed = tmp_path / "cache" / "searxng-mcp" / "other" / "half-installed"
    killed.mkdir(parents=True)
    (pid,) = set(map(pid_in, await asyncio.gather(*(embedded(**warm) for _ in range(3)))))
    assert (len(world.api.requests), len(list(tmp_path.glob("cache/*/*/*/")))) == (1, 1)
    assert pid_in(await embedded(**warm)) == pid
    assert pid_in(await embedded(**warm, HTTPS_PROXY=world.backup.url)) != pid
    with (tmp_path / "settings.yml").open("a") as file:
        file.write("\n# changed")
    assert pid_in(await embedded(**warm)) != pid


@needs_uv
async def test_unused_instance_leaves_and_a_stranger_on_its_port_gets_no_query(world, tmp_path, embedded):
    await until_ended(pid_in(await embedded(SEARXNG_MCP_CACHE_SECONDS="0.5")))
    (address,) = (file for file in tmp_path.glob("cache/*/*/*/*") if re.fullmatch(r"[\da-f]{16}", file.name))
    key = address.read_text().split()[1]
    address.write_text(f"{world.backup.url}/ {key}")
    world.backup.serve("*", results(hit(1)))
    assert "first" in await embedded(SEARXNG_MCP_CACHE_SECONDS="0.5")
    assert [request.path for request in world.backup.requests] == ["/proof"]
    assert key not in str(world.backup.requests)


@needs_uv
async def test_instance_that_ends_with_its_process_is_not_shared(world, embedded):
    async with searxng_mcp.Tools(read_settings(Config, embedded.settings)) as tools:
        (ours,) = {pid_in(await tools.search("tides")) for _ in range(3)}
        assert pid_in(await embedded()) != ours


@needs_uv
async def test_embedded_searxng_is_paced_and_serves_nobody_else(embedded):
    async with searxng_mcp.Tools(read_settings(Config, embedded.settings)) as tools:
        texts = await asyncio.gather(*(tools.search(f"tides {number}") for number in range(6)))
        async with httpx.AsyncClient(trust_env=False) as http:
            assert (await http.get(f"{tools._app.searxng.embedded.url}search?q=a")).status_code == 401
    times = sorted(float(re.search(r"at ([\d.]+)", text)[1]) for text in texts)
    assert times[5] - times[0] > 1.5


@needs_uv
async def test_broken_head_gives_way_to_the_tested_commit_which_runs_offline(world, tmp_path, embedded):
    world.api.routes["/HEAD.tar.gz"] = tiny_searxng("head", 500)
    assert "1. first" in await embedded()
    assert [request.path for request in world.api.requests] == ["/HEAD.tar.gz", f"/{searxng_mcp.TESTED_COMMIT}.tar.gz"]
    assert "1. first" in await embedded(PATH="")
    assert list(tmp_path.glob("cache/**/unused.txt")) == []
    assert (len(world.api.requests), len(list(tmp_path.glob("cache/*/*/*/")))) == (2, 1)


@needs_uv
@cases("status", [200, 500])
async def test_stale_copy_runs_while_it_is_renewed_once(world, tmp_path, embedded, status):
    await embedded()
    os.utime(next(tmp_path.glob("cache/*/*/*/works")), (0, time.time() - 8 * 86_400))
    world.api.routes["*"] = tiny_searxng("second", status)
    assert "1. first" in await embedded()
    for pid in processes_in(tmp_path):
        await until_ended(pid)
    assert ("1. second" in await embedded()) == (status == 200)
    for pid in processes_in(tmp_path):
        await until_ended(pid)
    assert len(world.api.requests) == 2


@cases("name", ["XDG_CACHE_HOME", "SEARXNG_SETTINGS_PATH"])
async def test_embedded_searxng_names_the_setting_that_is_wrong(world, tmp_path, embedded, name):
    assert name in await embedded(**{name: str(tmp_path / "stub.py" / "below")})
    assert world.api.requests == []


@cases("is_up", [True, False])
async def test_embedded_searxng_as_a_fallback_is_not_started_unasked(world, tmp_path, is_up):
    (tmp_path / "uv").touch(0o755)
    world.searxng.serve("/search", results(hit(1)), 200 if is_up else 502)
    settings = {"SEARXNG_URL": world.searxng.url, "SEARXNG_MCP_SOURCE": world.api.url}
    await shell(world, "search", "tides", "--embedded", **embedded_settings(tmp_path) | settings, PATH=str(tmp_path))
    assert len(world.api.requests) == (not is_up)


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@cases(
    ("route", "has_uv", "cause"),
    [
        (reply("", 404), False, "install uv"),
        (reply("", 404), True, "HTTP 404"),
        (reply(archive({"top/searx/webapp.py": PROSE})[:-40]), True, "damaged"),
        (reply(archive({"top/README": ""})), True, "does not hold SearXNG"),
        (reply(archive({"top/searx/webapp.py": "", "top/searx/../../../../out": ""})), True, "outside its folder"),
        (reply(archive({"top/searx/webapp.py": ""})), True, "dependencies (No such package)"),
    ],
    ids=range(6),
)
async def test_embedded_start_that_fails_names_the_cause_and_leaves_nothing(world, tmp_path, route, has_uv, cause):
    world.api.routes["/source"] = route
    if has_uv:
        (tmp_path / "uv").write_text("#!/bin/sh\necho No such package >&2; exit 1")
        (tmp_path / "uv").chmod(0o755)
    settings = embedded_settings(tmp_path) | {"SEARXNG_MCP_SOURCE": f"{world.api.url}/source", "PATH": str(tmp_path)}
    status, out, err = await shell(world, "--embedded", "search", "tides", **settings | {"SEARXNG_URL": ""})
    assert (status, out, len(world.api.requests)) == (1, "", has_uv)
    assert cause in err.splitlines()[-1]
    assert list(tmp_path.glob("cache/*/*/*/")) + list(tmp_path.glob("**/out")) == []


# ---------------------------------------------------------------------------------------------------------------------
# Sources and reader
# ---------------------------------------------------------------------------------------------------------------------


@cases(
    "path", ["/2026/03/how-tides-work-in-the-north-sea?page=2", "/wiki/List_of_UK_Ports", "/API/Element/getAttribute"]
)
async def test_public_url_goes_to_markdown_new_without_its_fragment(world, tiers, path):
    assert "Reader: markdown.new" in await tiers.ok("read_url", url=f"http://site.example{path}#secret", query="moon")
    (request,) = world.markdown_new.requests
    assert (request.method, json.loads(request.body)["url"]) == ("POST", f"http://site.example{path}")
    assert "authorization" not in request.headers
    assert world.jina.requests == world.site.requests == []


@cases(
    "address",
    [
        "site.example/report?signature=abc",
        "site.example/report?page=eyJhbGciOiJIUzI1NiJ9.e30",
        "site.example:8080/",
        "bo:pw@site.example/",
        "wiki.internal/",
        "site.example/d/1BxiMVs0XRA5nFMdKvBdBZjgmUUqptlbs74OgvE2upms/edit",
        "site.example/f/550e8400-e29b-41d4-a716-446655440000",
        "site.example/x/k3j9x2m4q8w1",
        "site.example/x/aBcDeFgHiJkLmNoPqR",
        "site.example/reset-password/abc",
        "site.example/password-reset/abc",
        "site.example/d/8234719283749128",
        "3f9a1c7be2d9.tunnel.example/",
        "site.example/a;jsessionid=1",
        "site.example/data.json",
        "site.example/read/kqzwvbnxtrpd",
        "site.example/abc-defg-hij",
        "site.example/j/84512039671",
        "site.example/3xYz9Qa",
        "site.example/d/qzxk/vjwp",
        "site.example/users/sign_in",
        "site.example/?page=admin",
        "stagingapi.site.example/",
        "site.example/verification/notes",
        "site.example/tides?note=water",
        "staging.site.example/",
        "acme.atlassian.net/",
        "github.com/owner/private/tree/main",
        "github.com/owner/notes",
    ],
)
async def test_other_urls_stay_on_this_machine(world, tiers, address):
    assert "Reader: local" in await tiers.ok("read_url", url=f"http://{address}")
    assert world.markdown_new.requests == world.jina.requests == []


ALPHABETS = [ascii_lowercase, ascii_letters, digits, "0123456789abcdef", ascii_lowercase + digits]
ALPHABETS += [ascii_letters + digits + "-_", "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", "абвгдежзиклмнопрстуфхцчшыэюя"]


@cases("alphabet", ALPHABETS)
def test_at_most_three_random_tokens_in_a_hundred_read_as_public(alphabet):
    rng = random.Random(5)
    shapes = ["site.example/read/{}", "site.example/how-tides-work-{}", "{}.site.example/", "site.example/?v={}"]
    for size in (6, 7, 8, 10, 12, 22):
        tokens = ("".join(rng.choices(alphabet, k=size)) for _ in range(1200))
        urls = [rng.choice(shapes if token.isascii() else shapes[:2]).format(token) for token in tokens]
        assert sum(searxng_mcp.reads_as_public(httpx.URL(f"https://{url}")) for url in urls) <= 36


@cases(
    "route",
    [
        reply({"success": False, "error": "Error from The API"}, 500),
        reply({"success": True, "content": " "}),
        reply({"success": True, "title": "Just a moment...", "content": "Verify you are human"}),
        reply({"success": True, "title": "Converted Content", "content": f"# 404 Not Found\n\n{PROSE * 3}"}),
        reply("<html>Gateway"),
    ],
    ids=range(5),
)
async def test_one_bad_page_goes_to_jina_and_rests_nothing(world, tiers, route):
    world.markdown_new.routes["/"] = route
    for number in range(4):
        assert "Reader: jina" in await tiers.ok("read_url", url=f"http://site.example/{number}?v=a")
    assert len(world.markdown_new.requests) == 4
    request = world.jina.requests[0]
    assert json.loads(request.body) == {"url": "http://site.example/0?v=a"}
    assert (request.headers["accept"], request.headers["authorization"]) == ("application/json", "Bearer jina-secret")


async def test_when_all_tiers_fail_each_gives_its_reason(world, tiers):
    world.markdown_new.serve("/", {"success": False, "error": "Unreachable"}, 500)
    world.jina.serve("/", jina_reply(PROSE, warning="Cached.\nTarget URL returned error 404: Not Found"))
    world.site.serve("*", ARTICLE, 403)
    text = await tiers.error("read_url", url="http://site.example/")
    assert re.search(r"markdown.new: .*Unreachable; jina: .*error 404.*; local: .*403", text)


async def test_readers_out_of_quota_rest_for_as_long_as_they_ask(world, tiers):
    world.markdown_new.serve("/", "", 429)
    world.jina.serve("/", {"data": None, "code": 429}, 429, retry_after=30)
    for number, (wait, asked) in enumerate([(0, 1), (29, 1), (2, 2)]):
        world.now += wait
        assert "Reader: local" in await tiers.ok("read_url", url=f"http://site.example/{number}")
        assert (len(world.markdown_new.requests), len(world.jina.requests)) == (1, asked)


async def test_slow_readers_are_overtaken_and_asked_again(world):
    world.site.serve("*", ARTICLE)
    world.markdown_new.serve("/", hang)
    world.jina.serve("/", hang)
    async with world.client(head_start=0.1, SEARXNG_MCP_READERS="") as call:
        text = await call.ok("read_urls", urls=[f"http://site.example/{n}" for n in range(6)])
        assert text.count("Reader: local") == 6
        await world.jina.until(lambda: not world.jina.connections)
        world.site.serve("*", "<p>Please enable JavaScript.")
        world.jina.serve("/", jina_reply(TALE))
        assert "Reader: jina" in await call.ok("read_url", url="http://site.example/next")


async def test_silent_readers_lose_their_head_start(world):
    world.site.serve("*", ARTICLE)
    world.markdown_new.serve("/", hang)
    world.jina.serve("/", hang)
    async with searxng_mcp.Tools(replace(world.config(SEARXNG_MCP_READERS=""), head_start_seconds=0.05)) as tools:
        await tools.read_urls([f"http://site.example/{number}" for number in range(3)])
        tools._app.reader.config = replace(tools._app.config, head_start_seconds=4)
        with anyio.fail_after(2):  # which the head starts would overrun
            assert "Reader: local" in await tools.read_url("http://site.example/next")
        await world.jina.until(lambda: len(world.jina.requests) == 4)


async def test_cancelled_call_sends_no_further_url_to_a_reader(world, tiers):
    world.markdown_new.serve("/", hang)
    batch = asyncio.create_task(tiers.ok("read_urls", urls=[f"http://site.example/{n}" for n in range(10)]))
    await world.markdown_new.until(lambda: len(world.markdown_new.requests) == 6)
    batch.cancel()
    await world.markdown_new.until(lambda: not world.markdown_new.connections)
    assert len(world.markdown_new.requests) == 6


async def test_error_blames_the_party_that_was_slow(world):
    async def never(host):
        await anyio.sleep_forever()

    config = world.config(SEARXNG_MCP_READERS="", FETCH_TIMEOUT_MS="200")
    async with searxng_mcp.Tools(replace(config, resolve=never)) as tools:
        with pytest.raises(Failure, match=r"lookup of its host's name within 0\.2 s"):
            await tools.read_url("http://site.example/")
    world.site.serve("/", SLOW_PDF)
    async with world.client(FETCH_TIMEOUT_MS="1000") as call:
        assert "our conversion was not done" in await call.error("read_url", url="http://site.example/")


async def test_without_the_local_reader_a_private_url_goes_nowhere(world):
    async with world.client(SEARXNG_MCP_READERS="jina") as call:
        assert "SEARXNG_MCP_READERS" in await call.error("read_url", url="http://site.example/?key=1")
    assert world.dialled == []


@cases(
    ("tag", "followed"),
    [
        ("""<meta http-equiv="Refresh" content="0; URL='next'">""", True),
        ('<meta http-equiv="refresh" content="300; url=/next">', False),
        ('<meta http-equiv="refresh" content="0">', False),
        ('<meta http-equiv="refresh" content="0; url=app://open">', False),
        ('<meta http-equiv="refresh" content="0.5">', False),
        ('<meta http-equiv="refresh" content="0; url=/#top">', False),
        ('<noscript><meta http-equiv="refresh" content="0; url=/next"></noscript>', False),
    ],
)
async def test_only_a_prompt_refresh_to_another_url_is_followed(world, call, tag, followed):
    world.site.serve("/", tag + ARTICLE)
    world.site.serve("/next", "<p>Moved here")
    assert ("Moved here" in await call.ok("read_url", url="http://site.example/")) == followed


@cases(("addresses", "reader"), [([PUBLIC], "markdown.new"), (["10.0.0.1"], ""), ([PUBLIC, "10.0.0.1"], ""), ([], "")])
async def test_only_a_host_whose_addresses_are_all_public_goes_out(world, tiers, addresses, reader):
    world.names["site.example"] = addresses
    result = await tiers.client.call_tool("read_url", {"url": "http://site.example/tides"})
    assert (f"Reader: {reader}" if reader else "was withheld") in result.content[0].text
    assert (len(world.markdown_new.requests), len(world.jina.requests)) == (bool(reader), 0)


@cases("full_page", [False, True])
async def test_full_page_is_read_locally(world, tiers, full_page):
    await tiers.ok("read_url", url="http://site.example/tides", full_page=full_page)
    assert (len(world.markdown_new.requests), len(world.site.requests)) == (not full_page, full_page)


@cases(
    ("address", "goes_out"),
    [("site.example/3xYz9Qa", True), ("github.com/o/r/tree/main", True), ("bo:pw@site.example/a", False)],
)
async def test_url_that_a_search_returned_is_known_to_be_public(world, tiers, address, goes_out):
    world.searxng.serve("/search", results(hit(1, url=f"http://{address}")))
    await tiers.ok("search", query="tides")
    await tiers.ok("read_url", url=f"http://{address}")
    await tiers.ok("read_url", url=f"http://{address}?key=1")
    assert len(world.markdown_new.requests) == goes_out


@cases(("hours", "goes_out"), [(23, True), (25, False)])
async def test_url_that_a_search_returned_is_public_for_a_day(world, tiers, hours, goes_out):
    world.searxng.serve("/search", results(hit("3xYz9Qa")))
    await tiers.ok("search", query="tides")
    world.now += hours * 3600
    await tiers.ok("read_url", url="http://site.example/3xYz9Qa")
    assert len(world.markdown_new.requests) == goes_out


async def test_tracking_parameters_are_not_passed_on(world, tiers):
    await tiers.ok("read_url", url="http://site.example/tides?utm_source=x9Qz7&page=2&gclid=8Zq1")
    assert json.loads(world.markdown_new.requests[0].body)["url"] == "http://site.example/tides?page=2"


PRODUCT = {"@type": "Product", "offers": {"price": "39", "priceCurrency": "EUR"}}
CLUTTERED = f"""---
title: Tides
author: Ann
date: 2026-03-04
---

[Skip to content](#main)

* [Home](/)
* [Shop](/shop) | [Blog](/blog)

# Tides

See [the table](../table "Title"), [this](javascript:f()) and `[x](y)`. {TALE}

[Imprint](/imprint) [2](?page=2)

```json
{json.dumps({"@context": "https://schema.org", "@type": "WebSite"})}
{json.dumps(PRODUCT)}
```"""


@cases("reader", ["markdown.new", "local"])
async def test_markdown_of_a_whole_page_is_tidied(world, reader):
    world.markdown_new.serve("/", {"success": True, "title": "Converted Content", "content": CLUTTERED})
    world.site.serve("*", CLUTTERED, kind="text/markdown")
    async with world.client(SEARXNG_MCP_READERS=reader) as call:
        assert await call.ok("read_url", url="http://site.example/sea/tides") == (
            f"Title: Tides\nURL: http://site.example/sea/tides\nReader: {reader} | Author: Ann | Published: 2026-03-04"
            "\nPrice: 39.00 EUR\nNext page: http://site.example/sea/tides?page=2\n\n"
            f"# Tides\n\nSee [the table](http://site.example/table), this and `[x](y)`. {TALE}"
        )


DOUBTFUL = [
    f"Zugriff verweigert.\n\n```json\n{json.dumps(PRODUCT | {'description': TALE})}\n```",
    f"{TALE}\n\n## Chapters\n\n" + "* [Another chapter](/a)\n" * 30,
    f"# a.pdf\n## Metadata\n- Pages=1\n## Contents\n{TALE}",
    f"{TALE}\n" + "* [Another story about the sea](/a)\n" * 30 + "The end.",
]


@cases("content", DOUBTFUL, ids=range(4))
async def test_doubtful_page_sends_the_local_reader_to_look_next(world, tiers, content):
    world.markdown_new.serve("/", {"success": True, "content": content})
    assert "Reader: local" in await tiers.ok("read_url", url="http://site.example/good")
    world.site.serve("*", ARTICLE, 404)
    assert "404" in await tiers.error("read_url", url="http://site.example/gone")
    assert world.jina.requests == []
    world.site.serve("*", ARTICLE, 403)
    assert "Reader: jina" in await tiers.ok("read_url", url="http://site.example/blocked")
    world.jina.serve("/", {}, 422)
    text = await tiers.ok("read_url", url="http://site.example/last")
    assert re.search(r"Reader: markdown.new\n(.*\n)?Warning: This may not be the real page.*HTTP 403", text)


async def test_raw_bytes_are_never_the_last_resort(world, tiers):
    world.markdown_new.serve("/", {"success": True, "content": f"%PDF-1.4 {TALE}"})
    assert "Reader: local" in await tiers.ok("read_url", url="http://site.example/good")
    world.jina.serve("/", {}, 422)
    world.site.serve("*", "", 403)
    assert "403" in await tiers.error("read_url", url="http://site.example/blocked")


@cases(
    "ending",
    [
        "| File | Size |\n| --- | --- |\n| [v1](http://h/1) | 11 |",
        "    handlers[name](event)\n\nCall [us](tel:123).",
        'Paste this:\n\n```json\n{"@context": "https://schema.org"}\n```',
        '```json\n{"@type": "type.googleapis.com/Error"}\n```',
    ],
)
async def test_tidying_leaves_content_alone(world, tiers, ending):
    world.markdown_new.serve("/", {"success": True, "content": f"{TALE}\n\n{ending}"})
    assert (await tiers.ok("read_url", url="http://site.example/")).endswith(ending)


async def test_section_that_only_scripts_make_is_read_from_outside(world, tiers):
    world.markdown_new.serve("/", {"success": True, "content": f"{TALE}\n\n## Install\n\nRun it."})
    assert (await tiers.ok("read_url", url="http://site.example/#install")).endswith("Run it.")
    assert "Reader: local" in await tiers.ok("read_url", url="http://site.example/a", section="how tides work")
    await tiers.ok("read_url", url="http://site.example/b")
    assert (await tiers.ok("read_url", url="http://site.example/b", section="install")).endswith("Run it.")
    assert [request.target for request in world.site.requests] == ["/", "/a"]


async def test_short_markdown_of_a_site_stands_if_its_html_is_a_shell(world, call):
    offered = reply("The limit is 50.", kind="text/markdown")
    world.site.serve("/", lambda request: offered if "markdown" in request.headers["accept"] else reply("<div>"))
    assert body_of(await call.ok("read_url", url="http://site.example/")) == "The limit is 50."


async def test_short_page_from_outside_beats_the_shell_that_it_was_made_from(world, tiers):
    world.markdown_new.serve("/", {"success": True, "content": PROSE})
    world.jina.serve("/", {}, 422)
    world.site.serve("*", "<p>Ladataan…")
    assert body_of(await tiers.ok("read_url", url="http://site.example/")) == PROSE.strip()


async def test_doubtful_markdown_of_a_site_gives_way_to_its_html(world, call):
    offered = reply(DOUBTFUL[3], kind="text/markdown")
    world.site.serve("/", lambda request: offered if "markdown" in request.headers["accept"] else reply(ARTICLE))
    assert body_of(await call.ok("read_url", url="http://site.example/")).startswith("# How tides work")


@cases(
    ("stated", "shown"), [("2026-03-04T05:06:07Z", " | Published: 2026-03-04"), ("Wed, 04 Mar 2026 05:06:07 GMT", "")]
)
async def test_jina_gives_the_final_address_and_only_a_real_date(world, stated, shown):
    world.jina.serve("/", jina_reply(TALE, url="http://site.example/final", publishedTime=stated))
    async with world.client(SEARXNG_MCP_READERS="jina") as call:
        text = await call.ok("read_url", url="http://site.example/")
    assert f"URL: http://site.example/final\nReader: jina{shown}\n" in text
    assert world.jina.requests[0].headers["x-base"] == "final"


SHOP = f'<main><h1>Sow</h1>{STORY * 4}</main><aside class="sidebar">Price: 249</aside><footer>Open at nine.</footer>'


@cases("readers", ["local", ""])
async def test_what_the_main_content_lacks_is_sought_in_the_rest_of_the_page(world, readers):
    world.site.serve("/", SHOP)
    world.markdown_new.serve("/", {"success": True, "content": TALE})
    async with world.client(SEARXNG_MCP_READERS=readers) as call:
        read = partial(call.ok, "read_url", url="http://site.example/")
        assert "outside" not in await read(find="moon") + await read(query="moon")
        assert len(world.site.requests) == (readers == "local")
        assert re.search(r"(?s)Warning: From outside the main content.*Price: 249", await read(find="249"))
        assert '0 matches for "kafka" in the page\'s text.' in await read(find="kafka")
        asked = await read(query="is the moon open to Kafka")
        assert re.search(
            r"(?s)The moon.*From outside the main content.*at nine.*\[Not in the page's text: Kafka.\]$", asked
        )
    assert len(world.site.requests) == 1


@cases("route", [reply("", 403), reply("<p>Hello"), hang], ids=range(3))
async def test_miss_claims_only_the_main_content_if_the_rest_cannot_be_had(world, route):
    world.site.routes["/"] = route
    world.markdown_new.serve("/", {"success": True, "content": TALE})
    async with world.client(head_start=0.3, SEARXNG_MCP_READERS="markdown.new,local") as call:
        assert "in the main content." in await call.ok("read_url", url="http://site.example/", find="249")
        assert "[Not in the main content: price.]" in await call.ok(
            "read_url", url="http://site.example/", query="price"
        )


async def test_outside_page_and_the_full_page_are_searched_together(world, tiers):
    world.markdown_new.serve("/", {"success": True, "content": f"Basic plan.\n\n{TALE}"})
    footer = f"<footer><h2>Returns</h2><p>{PROSE}<h2>Warranty</h2><p>{PROSE}</footer>"
    world.site.serve("/", PAID + ARTICLE * 3 + footer)
    text = await tiers.ok("read_url", url="http://site.example/", query="basic returns warranty Kafka")
    assert re.search(r"(?s)not free to read.*Basic.*Returns.*Warranty.*\[Not in the page's text: Kafka.\]$", text)
    found = await tiers.ok("read_url", url="http://site.example/", find="Warranty")
    rest = await tiers.ok("read_url", url="http://site.example/", offset=re.search(r"offset=(\d+)", found)[1])
    assert body_of(rest).startswith("## Warranty")


@cases(
    ("path", "target", "is_gate"),
    [
        ("/team/report", "/users/sign_in", True),
        ("/team/report", "http://consent.site.example/m", True),
        ("/team/report", "/kirjaudu?paluu=%2Fteam%2Freport", True),
        ("/team/report", "/team/report/?from=/team/report", False),
        ("/team/report", "/informed-consent-forms", False),
        ("/team/report", "/new?utm_source=/team/report", False),
        ("/login", "/login/help", False),
    ],
)
async def test_redirect_that_ends_at_a_gate_is_an_error(world, call, path, target, is_gate):
    world.site.serve(path, "", 302, location=target)
    world.site.serve("*", ARTICLE)
    text = await (call.error if is_gate else call.ok)("read_url", url=f"http://site.example{path}")
    assert ("sign-in or consent page" in text) == is_gate


async def test_browser_check_from_an_outside_reader_is_no_page(world, tiers):
    world.markdown_new.serve("/", {"success": True, "title": "Making sure you're not a bot!", "content": TALE})
    world.jina.serve("/", jina_reply(PROSE * 3, title="Vérification en cours"))
    assert "Reader: local" in await tiers.ok("read_url", url="http://site.example/")


@cases(
    ("route", "ending"),
    [
        (
            reply({"error": "no\nsuch port"}, 400),
            'said “{"error": "no\\nsuch port"}”; check the URL, or try another source.',
        ),
        (reply("<p>A page", 400), "Bad Request; check the URL, or try another source."),
        (reply("a" * 9000, 500, kind="text/plain"), "Server Error; try later, or another source."),
    ],
    ids=range(3),
)
async def test_short_explanation_of_an_http_error_is_quoted(world, call, route, ending):
    world.site.routes["/"] = route
    assert (await call.error("read_url", url="http://site.example/")).endswith(ending)


@cases(("wait", "is_kept"), [(301, True), (4000, False)])
async def test_offset_meets_its_own_reading_or_gets_a_warning(world, tiers, wait, is_kept):
    world.markdown_new.serve("/", {"success": True, "content": "\n\n".join(PARTS)})
    world.site.serve("*", "<p>".join(PARTS[10:]))
    first = await tiers.ok("read_url", url="http://site.example/", max_chars=3000)
    world.now += wait
    world.markdown_new.serve("/", "", 429)
    world.jina.serve("/", "", 429)
    rest = await tiers.ok("read_url", url="http://site.example/", offset=next_offset(first))
    assert (re.findall(r"Part (\d+)", first + rest) == list(map(str, range(30)))) == is_kept
    assert ("Warning: This offset is not from this reading" in rest) != is_kept
    assert "Reader: local" in await tiers.ok("read_url", url="http://site.example/")


async def test_section_is_continued_in_its_own_reading_beside_another(world, tiers):
    world.markdown_new.serve("/", {"success": True, "content": f"{TALE}\n\n## All\n\n" + "\n\n".join(PARTS)})
    world.site.serve("*", "<h2>All</h2><p>" + "<p>".join(PARTS))
    read = partial(tiers.ok, "read_url", url="http://site.example/")
    first, other = await asyncio.gather(read(section="All", max_chars=3000), read(query="moon"))
    rest = await read(section="All", offset=next_offset(first))
    assert ("Reader: local" in first, "Reader: markdown.new" in other) == (True, True)
    assert re.findall(r"Part (\d+)", first + rest) == list(map(str, range(30)))


# ---------------------------------------------------------------------------------------------------------------------
# Replies
# ---------------------------------------------------------------------------------------------------------------------


async def test_batch_keeps_order_shares_fairly_and_reports_failures_in_place(world, call):
    world.site.serve("/long,1", f"<p>{PROSE}" * 50)
    world.site.serve("/short", "<p>Brief")
    urls = [f"http://site.example/{path}" for path in ("long,1", "missing", "short", "long,1?again")]
    text = await call.ok("read_urls", urls=json.dumps(urls), max_chars=6000, colour="red")
    first, missing, short, last = text.split("\n\n---\n\n")
    assert len(text) <= 6000
    assert min(len(first), len(last)) > 2300
    assert missing.startswith("Could not read http://site.example/missing: local: the site answered HTTP 404")
    assert "\nBrief\n" in short
    assert last.endswith("[Ignored unknown arguments: colour.]")
    assert "404" in await call.error("read_urls", urls=urls[1])


async def test_short_top_hit_comes_whole_and_a_page_under_two_urls_once(world, call):
    world.searxng.serve("/search", results(*map(hit, range(3))))
    world.site.serve("*", f"<p>{PROSE}" * 9 + "<h2>Lights</h2><p>The lighthouse is white.")
    world.site.serve("/0", f"<h2>Ships</h2><p>{PROSE}<h2>Docks</h2><p>They are deep.")
    text = await call.ok("search", query="lighthouse", read_top=3)
    assert (text.count("They are deep."), text.count("is white")) == (1, 1)


async def test_earlier_hit_wins_among_like_passages(world, call):
    world.site.serve("*", lambda request: reply(f"<p>The lighthouse at {request.path[1:] * 3}. {PROSE}"))
    for order in ("12", "21"):
        world.searxng.serve("/search", results(*map(hit, order)))
        text = await call.ok("search", query=f"lighthouse {order}", read_top=2, max_chars=1300)
        assert re.findall(r"lighthouse at (\d)", text) == [order[0]]


async def test_search_says_which_words_its_hits_and_their_pages_lack(world, call):
    world.searxng.serve("/search", results(hit(1, title="The moon")))
    world.site.serve("*", ARTICLE)
    text = await call.ok("search", query="moon Kafka -cheese site:site.example", read_top=1)
    assert text.endswith("More: page=2.]\n[Not in the main content of the pages read: Kafka.]")
    assert (await call.ok("search", query="what is Kafka")).endswith("so they may be unrelated.]")


async def test_every_reply_fits_in_max_chars(world, call):
    rng = random.Random(6)
    hits = [hit(f"{n}?{'u' * rng.choice([1, 900])}", title='"' * 300, content=PROSE) for n in range(50)]
    world.searxng.serve("/search", results(*hits, answers=[PROSE] * 3, unresponsive_engines=[["a" * 99, "b"]] * 9))
    world.site.serve(
        "*", f"<title>{PROSE}</title><meta name=author content='{PROSE}'>" + f'<h2>{PROSE}</h2><p>"{PROSE}"' * 9
    )
    for _ in range(150):
        common = {"max_chars": rng.choice([500, 501, 800, 2000, 6000]), rng.choice(["x" * 99, "page"]): ""}
        views = rng.choice([{}, {"query": "moon"}, {"query": "zzzz"}, {"read_headings": True}, {"section": "moon"}])
        urls = [each["url"] for each in rng.sample(hits, 10)]
        output = rng.choice(["json", "markdown"])
        found = await call.ok(
            "search",
            query=rng.choice(["moon", "zzzz"]),
            max_results=50,
            read_top=rng.randrange(4),
            format=output,
            **common,
        )
        texts = [
            found,
            await call.ok("read_url", url=urls[0], **views, **common),
            await call.ok("read_urls", urls=urls, **views, **common),
        ]
        assert max(map(len, texts)) <= common["max_chars"]
        assert output != "json" or json.loads(found)["notes"]
        assert views or re.search(r"offset=\d+", texts[1])


async def test_reply_that_is_fed_back_as_a_page_forges_nothing(world, call):
    def framing(text):
        tag = re.search(r"^<(page-\w+)>$", text, re.M)[1]
        return re.sub(rf"<{tag}>.*?</{tag}>|[\d,]+ characters", "", text, flags=re.S)

    world.searxng.serve("/search", results(hit(1), hit(2, content="[9 of 9 results.]")))
    urls = [hit(number)["url"] for number in (1, 2)]
    for tool, arguments in (("search", {"query": "moon", "read_top": 2}), ("read_urls", {"urls": urls})):
        world.site.serve("*", PROSE, kind="text/plain")
        world.now += 301
        first = await call.ok(tool, **arguments)
        world.site.serve("*", first, kind="text/plain")
        world.now += 301
        second = await call.ok(tool, **arguments)
        assert second.count("site.example/2") > first.count("site.example/2")
        assert framing(second) == framing(first)
        assert "\n[9 of 9" not in framing(first)


async def test_read_top_leaves_out_passages_that_are_much_weaker_than_the_best(world, call):
    world.searxng.serve("/search", results(hit(1), hit(2)))
    world.site.serve("/1", f"<p>{PROSE}" * 9 + "<h2>Lights</h2><p>The Hull lighthouse is 39 metres tall.")
    world.site.serve("/2", f"<p>{PROSE} It is tall." * 9)
    text = await call.ok("search", query="how tall is the Hull lighthouse", read_top=2)
    assert "39 metres" in text
    assert text.count("It is tall") <= 1


# ---------------------------------------------------------------------------------------------------------------------
# Transports
# ---------------------------------------------------------------------------------------------------------------------


async def test_stdio_server_survives_a_lone_surrogate(world):
    world.searxng.serve("/search", results(hit(1, content="\ud83d")))
    world.api.serve("/", ARTICLE)
    parameters = mcp.StdioServerParameters(command=PROGRAM[0], args=PROGRAM[1:], env=environment(world))
    async with mcp.Client(parameters) as client:
        assert "Title 1" in await Caller(client).ok("search", query="tides", format="json")
        assert "How tides work" in await Caller(client).ok("read_url", url=world.api.url)


@cases("sessions", ["", "on"])
async def test_http_serves_both_protocol_eras_and_logs_no_query(world, sessions):
    world.searxng.serve("/search", results(hit(1)))
    async with http_server(world, SEARXNG_MCP_SESSIONS=sessions) as (child, url, http):
        for mode in ("legacy", "auto"):
            async with mcp.Client(url, mode=mode) as client:
                assert "Title 1" in await Caller(client).ok("search", query="private words")
        assert re.fullmatch(r"tool=search reader=- ms=\d+ outcome=ok\n", await line_with(child.stderr, "tool="))
        assert (await http.delete("/mcp")).status_code == (400 if sessions else 405)


async def test_http_checks_host_origin_and_token(world):
    settings = {
        "HTTP_AUTH_TOKEN": "t",
        "HTTP_ALLOWED_HOSTS": "mcp.example",
        "HTTP_ALLOWED_ORIGINS": "https://chat.example:443",
    }
    good, page = {"Authorization": "Bearer t"}, {"Origin": "https://chat.example"}
    expected = [
        ({}, 401),
        ({"Authorization": "Bearer é".encode()}, 401),
        ({"Authorization": "Basic t"}, 401),
        (good, 200),
        (good | {"Host": "localhost"}, 200),
        (good | {"Host": "mcp.example:443"} | page, 200),
        (good | {"Host": "other.example"}, 421),
        (good | {"Origin": "https://other.example"}, 403),
        (good | {"Origin": "null"}, 403),
    ]
    async with http_server(world, **settings) as (_, _, http):
        for headers, status in expected:
            assert (await http.post("/mcp", json=rpc("search"), headers=headers)).status_code == status, headers
        assert (await http.get("/health", headers={"Host": "any"})).json() == {"status": "ok"}
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,mcp-name"}
        preflight = await http.options("/mcp", headers=page | asking)
        assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, page["Origin"])


async def test_default_server_on_loopback_refuses_another_host(world):
    async with http_server(world) as (_, _, http):
        for host, status in (("localhost", 200), ("other.example", 421)):
            assert (await http.post("/mcp", json=rpc("search"), headers={"Host": host})).status_code == status


@cases(("token", "is_right"), [("hunter2", True), ("hunter", False), ("hunter22", False), ("", False)])
def test_only_the_whole_token_is_right(token, is_right):
    headers = {"host": "localhost", "authorization": f"Bearer {token}"}
    assert (searxng_mcp.access_refusal(HttpConfig(token="hunter2"), headers) is None) == is_right


async def test_http_stops_a_call_whose_client_left_and_finishes_one_on_sigterm(world):
    release = asyncio.Event()

    async def held(reader, writer):
        await release.wait()
        writer.write(reply(ARTICLE))

    world.api.serve("/hang", hang)
    world.api.serve("/held", held)
    async with http_server(world) as (child, _, http):
        left = asyncio.create_task(http.post("/mcp", json=rpc("read_url", url=f"{world.api.url}/hang")))
        await world.api.until(lambda: world.api.requests)
        left.cancel()
        await world.api.until(lambda: not world.api.connections)
        running = asyncio.create_task(http.post("/mcp", json=rpc("read_url", url=f"{world.api.url}/held")))
        await world.api.until(lambda: world.api.connections)
        child.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError), anyio.fail_after(10):
            while True:
                await http.get("/health")
        release.set()
        assert "How tides work" in (await running).text


# ---------------------------------------------------------------------------------------------------------------------
# Command line
# ---------------------------------------------------------------------------------------------------------------------


async def test_commands_print_results_and_nothing_else(world):
    world.searxng.serve("/search", results(hit(1, title="潮汐"), hit(2)))
    world.api.serve("*", f'{ARTICLE}<p>See <a href="/x">this</a> too')
    status, out, err = await shell(world, "search", "neap", "tides", "--max-results", "1", "--format=json", LC_ALL="C")
    assert (status, [each["title"] for each in json.loads(out)["results"]], err) == (0, ["潮汐"], "")
    assert world.searxng.searches[0].form["q"] == "neap tides"
    assert (await shell(world, "read", world.api.url, "--no-links"))[1].endswith("See this too\n")
    assert (await shell(world, "read", f"{world.api.url}/a", f"{world.api.url}/b"))[1].count("Title: Tides") == 2
    assert "SEARXNG_MCP_READERS" in (await shell(world, "--help"))[1]


@cases(
    ("arguments", "environ", "status", "message"),
    [
        (["read", "file:///x"], {}, 1, "only http and https"),
        (["search", "a", "--page", "0"], {}, 2, "page takes"),
        (["check"], {"SEARXNG_MCP_MAX_CHARS": "x"}, 2, "SEARXNG_MCP_MAX_CHARS takes"),
        (["--host", "0.0.0.0"], {}, 2, "SEARXNG_MCP_TOKEN"),
    ],
)
async def test_failure_is_one_line_and_an_exit_status(world, arguments, environ, status, message):
    code, out, err = await shell(world, *arguments, **environ)
    assert (code, out, err.count("\n")) == (status, "", 1)
    assert message in err


async def test_closed_pipe_ends_the_command_quietly(world):
    world.api.serve("/", ARTICLE)
    reading, writing = os.pipe()
    os.close(reading)
    pipes = {"stdout": writing, "stderr": subprocess.PIPE}
    child = await asyncio.create_subprocess_exec(*PROGRAM, "read", world.api.url, env=environment(world), **pipes)
    os.close(writing)
    assert ((await child.communicate())[1], child.returncode) == (b"", 1)


async def test_check_shows_what_works_and_the_fix_for_the_rest(world, tiers, capsys):
    world.searxng.serve("/search", lambda request: reply("", 403) if "format" in request.form else reply(RESULT_PAGE))
    world.searxng.serve("/config", ABOUT)
    world.jina.serve("/", {}, 401)
    status = await searxng_mcp.run_command(
        world.config(SEARXNG_MCP_READERS=""), "check", {"url": "http://site.example/"}
    )
    out = capsys.readouterr().out
    assert status == 1
    assert re.search(r"use_default_settings: true\n *search: \{formats: \[html, json\]\}", out)
    assert "Engines: google, wire" in out
    assert re.findall(r"^(\w+) +Reader ([\w.]+)", out, re.M) == [
        ("ok", "markdown.new"),
        ("FAIL", "jina"),
        ("ok", "local"),
    ]


# ---------------------------------------------------------------------------------------------------------------------
# Sites
# ---------------------------------------------------------------------------------------------------------------------

ISSUE = {"title": "Crash", "state": "open", "comments": 2, "body": "# Steps\r\n```\nopen", "user": None}
ISSUE |= {
    "labels": [{"name": "bug"}, "old"],
    "created_at": "2026-01-01T00:00:00Z",
    "html_url": "https://github.com/o/r/issues/1",
}
QUESTION = {"question_id": 1, "title": "A &amp; B", "body": "<p>Why?", "score": 3, "tags": ["sea"], "answer_count": 3}
QUESTION |= {"link": "https://unix.stackexchange.com/q/1", "owner": {"display_name": "Zo&#235;"}, "creation_date": 0}


def comment(day, **more):
    return {"body": f"Text {day}", "user": {"login": "ann"}, "created_at": f"2026-01-0{day}T00:00:00Z", **more}


async def test_github_issue_comes_with_all_its_comments(world):
    pages = {"1": reply([comment(2)], link='<x>; rel="next"'), "2": reply([comment(3, user=None)])}
    world.api.serve("/repos/o/r/issues/1", ISSUE)
    world.api.serve("/repos/o/r/issues/1/comments", lambda request: pages[request.form["page"]])
    async with world.client(SEARXNG_MCP_GITHUB_TOKEN="gh") as call:
        text = await call.ok("read_url", url="github.com/o/r/issues/1#issuecomment-5")
    assert body_of(text) == (
        "# Crash\n\nIssue, open; by a deleted user; labels: bug, old\n\n### Steps\n```\nopen\n```\n\n"
        "## Comment by ann, 2026-01-02\n\nText 2\n\n## Comment by a deleted user, 2026-01-03\n\nText 3"
    )
    assert {request.headers["authorization"] for request in world.api.requests} == {"Bearer gh"}


async def test_pull_request_has_its_reviews_in_order_and_says_when_it_is_cut(world, call):
    review = {"state": "APPROVED", "body": "", "user": {"login": "bo"}, "submitted_at": "2026-01-04T00:00:00Z"}
    world.api.serve("/repos/o/r/issues/1", ISSUE | {"pull_request": {"merged_at": "2026-01-05"}})
    world.api.serve("/repos/o/r/issues/1/comments", [comment(2)], link='<x>; rel="next"')
    world.api.serve("/repos/o/r/pulls/1/reviews", [review, review | {"state": "COMMENTED"}])
    world.api.serve("/repos/o/r/pulls/1/comments", [comment(3, path="a.py", line=7, diff_hunk="@@\n+x")])
    text = await call.ok("read_url", url="https://github.com/o/r/pull/1")
    assert "Pull request, merged" in text
    assert "This thread is cut" in text
    assert text.endswith("on a.py line 7\n\n```diff\n@@\n+x\n```\n\nText 3\n\n## Review by bo, 2026-01-04 (approved)")


async def test_github_readme_and_files_are_read_raw(world, call):
    world.api.serve("/repos/o/r.js/readme", "# Read me", kind="application/vnd.github.raw+json")
    world.api.serve("/o/r/feature/x/a.py", "# comment\n", kind="text/plain")
    assert body_of(await call.ok("read_url", url="https://github.com/o/r.js")) == "# Read me"
    assert (
        body_of(await call.ok("read_url", url="https://github.com/o/r/blob/feature/x/a.py?plain=1#L1")) == "# comment\n"
    )
    assert world.api.requests[0].headers["accept"] == "application/vnd.github.raw+json"


@cases("path", ["questions/1/slug/7", "a/7/99"])
async def test_answers_come_accepted_first_and_then_by_votes(world, call, path):
    def answers(request):
        first = request.form["page"] == "1"
        scores = [(7, 9), (8, 5)] if first else [(9, 1)]
        items = [
            {"answer_id": n, "score": score, "is_accepted": n == 9, "body": f"<h1>A{n}</h1>"} for n, score in scores
        ]
        return reply(gzip.compress(json.dumps({"items": items, "has_more": first}).encode()), content_encoding="gzip")

    world.api.serve("/answers/7", {"items": [{"question_id": 1}]})
    world.api.serve("/questions/1", {"items": [QUESTION]})
    world.api.serve("/questions/1/answers", answers)
    text = await call.ok("read_url", url=f"https://unix.stackexchange.com/{path}")
    assert "Title: A & B" in text
    assert "Author: Zoë" in text
    assert re.findall(r"^## (.*)", text, re.M) == [
        "Accepted answer by a deleted user (score 1)",
        "Answer by a deleted user (score 9, the linked answer)",
        "Answer by a deleted user (score 5)",
    ]
    assert "https://unix.stackexchange.com/a/9\n\n### A9" in text
    assert {request.form["site"] for request in world.api.requests} == {"unix.stackexchange.com"}


async def test_wikipedia_article_keeps_tables_and_formulas_without_its_boxes(world, call):
    html = """<base href="//de.wikipedia.org/wiki/"><title>AC/DC</title><section><div class="hatnote">Other</div>
        <p><a href="./Band">Band</a><sup class="mw-ref">[1]</sup>
        <span class="mwe-math-mathml-inline" style="display: none;">
        <math alttext="{\\displaystyle x^2}"/></span>
        <img class="mwe-math-fallback-image-inline" aria-hidden="true" alt="x^2" src=x>
        <table><tr><th>a<th>b<tr><td>1<td>2</table><div class="navbox">Box</div>"""
    world.api.serve("/de/w/rest.php/v1/page/ac%2FDC/html", "", 307, location="../AC%2FDC/html?redirect=no")
    world.api.serve("/de/w/rest.php/v1/page/AC%2FDC/html", html)
    text = await call.ok("read_url", url="https://de.m.wikipedia.org/wiki/ac/DC")
    assert "URL: https://de.wikipedia.org/wiki/AC/DC" in text
    assert body_of(text) == "[Band](https://de.wikipedia.org/wiki/Band) $x^2$\n\n| a | b |\n| --- | --- |\n| 1 | 2 |"


async def test_arxiv_gives_the_abstract_or_the_best_full_text(world, call):
    tags = {"title": "Friction", "author": "Lee, Ann", "date": "2024/01/15", "abstract": "We fit $x_1$."}
    world.api.serve("/abs/math/0309136", "".join(f'<meta name="citation_{k}" content="{v}">' for k, v in tags.items()))
    world.api.serve("/html/2401.00001v2", f'<p>Banner</p><article class="ltx_document">{ARTICLE}</article>')
    world.api.serve("/pdf/2401.00002", pdf("Only PDF"), kind="application/pdf")
    text = await call.ok("read_url", url="arxiv.org/abs/math.GT/0309136")
    assert "Author: Lee, Ann | Published: 2024-01-15" in text
    assert text.endswith("We fit $x_1$.\n\n- Full text: https://arxiv.org/pdf/math/0309136")
    assert body_of(await call.ok("read_url", url="arxiv.org/pdf/2401.00001v2.pdf")).startswith("# How tides work")
    assert "Only PDF" in await call.ok("read_url", url="arxiv.org/html/2401.00002")


THROTTLED = {"error_id": 502, "error_name": "throttle_violation", "error_message": "more available in 900 seconds"}


@cases(
    ("url", "route", "rest"),
    [
        ("github.com/o/r/issues/", reply({"message": "Not Found"}, 404), 0),
        (
            "github.com/o/r/issues/",
            reply({}, 403, x_ratelimit_remaining=0, x_ratelimit_reset=int(time.time()) + 3000),
            2000,
        ),
        ("github.com/o/r/issues/", reply("<p>Not JSON"), 0),
        ("github.com/o/r/issues/", reply({"message": "Resource not accessible"}, 403, x_ratelimit_remaining=9), 0),
        ("en.wikipedia.org/wiki/", reply("", 403), 50),
        ("stackoverflow.com/q/", reply({"items": []}), 0),
        ("stackoverflow.com/q/", reply({"items": [], "backoff": 20}), 15),
        ("stackoverflow.com/q/", reply(THROTTLED, 400), 800),
        ("en.wikipedia.org/wiki/", reply("", 429, retry_after=500), 400),
        ("arxiv.org/abs/2401.0000", reply("", 503), 50),
    ],
    ids=range(10),
)
async def test_failing_api_leaves_the_url_to_the_tiers_and_rests(world, call, url, route, rest):
    world.api.routes["*"] = route
    world.site.serve("*", ARTICLE)
    for number, (wait, asked) in enumerate([(0, 1), (rest, 1 if rest else 2), (4000, 2 if rest else 3)]):
        world.now += wait
        assert "Reader: local" in await call.ok("read_url", url=f"http://{url}{number}")
        assert len(world.api.requests) == asked


@cases(
    "url",
    [
        "en.wikipedia.org/wiki/Special:Random",
        "en.wikipedia.org/wiki/A?oldid=1",
        "github.com/topics/x",
        "notgithub.com/o/r",
    ],
)
async def test_other_pages_of_those_sites_go_to_the_tiers(world, call, url):
    world.site.serve("*", ARTICLE)
    assert "Reader: local" in await call.ok("read_url", url=f"http://{url}")
    assert world.api.requests == []


async def test_readme_links_are_absolute_and_a_comment_can_be_linked(world, call):
    world.api.serve("/repos/o/r/readme", "See [a](docs/a.md), [b](/b.md) and `[c](c.md)`.\n\n[d]: d.md")
    assert body_of(await call.ok("read_url", url="https://github.com/o/r")) == (
        "See [a](https://github.com/o/r/blob/HEAD/docs/a.md), [b](https://github.com/o/r/blob/HEAD/b.md) and "
        "`[c](c.md)`.\n\n[d]: https://github.com/o/r/blob/HEAD/d.md"
    )
    world.api.serve("/repos/o/r/issues/1", ISSUE)
    world.api.serve("/repos/o/r/issues/1/comments", [comment(day, html_url=f"x#issuecomment-{day}") for day in (2, 3)])
    text = await call.ok("read_url", url="github.com/o/r/issues/1#issuecomment-2")
    assert body_of(text) == "## Comment by ann, 2026-01-02\n\nText 2"


async def test_anchors_in_markdown_can_be_linked_and_are_not_shown(world, call):
    world.api.serve("/repos/o/r/readme", '# A\n\n<a id="x"></a>\n\n## B\n\nOne<a name="y"></a> two.\n\n## C')
    assert body_of(await call.ok("read_url", url="https://github.com/o/r#x")) == "## B\n\nOne two."
    assert body_of(await call.ok("read_url", url="https://github.com/o/r#y")) == "One two."


async def test_private_file_is_read_with_the_token_and_an_lfs_pointer_is_followed(world):
    world.api.serve("/repos/o/r/contents/a.py", lambda request: reply(f"on {request.form['ref']}"))
    world.api.serve("/o/r/main/big.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 3")
    world.api.serve("/media/o/r/main/big.csv", "a,b")
    async with world.client(SEARXNG_MCP_GITHUB_TOKEN="gh") as call:
        assert body_of(await call.ok("read_url", url="https://github.com/o/r/blob/fix/x/a.py")) == "on fix/x"
        assert body_of(await call.ok("read_url", url="https://github.com/o/r/blob/main/big.csv")) == "a,b"
    assert all(("authorization" in each.headers) == each.path.startswith("/repos") for each in world.api.requests)


async def test_wikipedia_has_the_last_word_and_an_odd_article_rests_nothing(world, tiers):
    assert "no article" in await tiers.error("read_url", url="https://en.wikipedia.org/wiki/Tidez")
    world.api.serve("*", f"<p>{PROSE}")
    for url in ("en.wikipedia.org/wiki/Untitled", "en.wikipedia.org/wiki/Jaws:_Two", "zh.wikipedia.org/zh-tw/Tide"):
        assert "Reader: wikipedia" in await tiers.ok("read_url", url=url)
    assert world.api.requests[-1].headers["accept-language"] == "zh-tw"
    assert world.markdown_new.requests == world.site.requests == []


async def test_arxiv_is_not_asked_again_in_any_way_after_its_403(world, tiers):
    world.api.serve("*", "", 403)
    for path in ("pdf/2401.00001", "abs/2401.00002", "list/math/new"):
        assert "403" in await tiers.error("read_url", url=f"http://arxiv.org/{path}")
    assert "403" in await tiers.error("read_url", url="http://arxiv.org/abs/2401.00002", full_page=True)
    assert len(world.api.requests) == 1
    assert world.markdown_new.requests == world.jina.requests == world.site.requests == []


# ---------------------------------------------------------------------------------------------------------------------
# Guarded HTTP
# ---------------------------------------------------------------------------------------------------------------------


def test_only_public_addresses_are_judged_public():
    private = """127.0.0.1 10.0.0.1 169.254.169.254 100.64.0.1 0.0.0.0 198.18.0.1 224.0.0.1 192.0.0.100 ::1 :: fd00::1
        fe80::1 fec0::1 ::ffff:127.0.0.1 ::ffff:100.64.0.1 64:ff9b::7f00:1 2002:7f00:1:: ::127.0.0.1 ff02::1"""
    assert not any(map(searxng_mcp.is_public, private.split()))
    assert all(map(searxng_mcp.is_public, [PUBLIC, "2606:4700::1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"]))


@cases(
    "host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "127.1", "[::1]", "[::ffff:127.0.0.1]", "mixed.example"]
)
async def test_private_host_is_refused_with_nothing_sent(world, tiers, host):
    world.names["mixed.example"] = [PUBLIC, "127.0.0.1"]
    assert "SEARXNG_MCP_ALLOW_NETWORKS" in await tiers.error("read_url", url=f"http://{host}:{world.api.port}/")
    assert world.dialled == []


@cases("how", ["header", "meta"])
async def test_redirect_to_a_private_host_is_refused(world, call, how):
    refresh = f'<meta http-equiv="refresh" content="0;url={world.api.url}">'
    world.site.serve("/", refresh, 302 if how == "header" else 200, location=world.api.url)
    assert "SEARXNG_MCP_ALLOW_NETWORKS" in await call.error("read_url", url="http://site.example/")
    assert world.api.requests == []


async def test_allowed_network_is_read_and_only_locally(world):
    world.api.serve("/", ARTICLE)
    async with world.client(SEARXNG_MCP_READERS="", SEARXNG_MCP_ALLOW_NETWORKS="127.0.0.0/8") as call:
        assert "Reader: local" in await call.ok("read_url", url=f"127.0.0.1:{world.api.port}")
    assert world.markdown_new.requests == world.jina.requests == []


@cases("networks", ["", f"{PUBLIC}/32"])
async def test_public_host_in_an_allowed_network_is_ours_and_stays_local(world, networks):
    world.site.serve("/", ARTICLE)
    world.markdown_new.serve("/", {"success": True, "content": TALE})
    async with world.client(SEARXNG_MCP_READERS="", SEARXNG_MCP_ALLOW_NETWORKS=networks) as call:
        await call.ok("read_url", url="http://site.example/")
    assert len(world.markdown_new.requests) == (not networks)


async def test_bomb_is_not_inflated_past_the_limit(world):
    world.site.serve("/", gzip.compress(bytes(60_000_000)), content_encoding="gzip")
    async with world.client(SEARXNG_MAX_CONTENT_BYTES="100000") as call:
        tracemalloc.start()
        text = await call.error("read_url", url="http://site.example/")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert "over the limit" in text
    assert peak < 20_000_000


@cases(
    "url",
    ["file:///etc/hostname", "javascript:f()", "ftp://site.example/", "http://site.example:99999/", "http://", "a b"],
)
async def test_other_urls_are_refused(world, call, url):
    assert "only http and https" in await call.error("read_url", url=url)
    assert world.dialled == []


@cases(("port", "scheme"), [(443, "https"), (44317, "http")])
def test_url_with_no_scheme_gets_it_from_its_port(port, scheme):
    assert searxng_mcp.page_url(f"site.example:{port}/a").scheme == scheme


@cases(
    ("route", "cause"),
    [
        (reply(gzip.compress(b"a" * 9_000_000), content_encoding="gzip"), "SEARXNG_MAX_CONTENT_BYTES"),
        (reply(gzip.compress(gzip.compress(b"a")), content_encoding="gzip, gzip"), "compression"),
        (reply(gzip.compress(ARTICLE.encode())[:-30], content_encoding="gzip"), "broke off"),
        (reply("", content_length=10**10), "SEARXNG_MAX_CONTENT_BYTES"),
        (reply("", 302, location="/"), "10 redirects"),
        (reply("", 302, location="mailto:a@b"), "not a valid http"),
        (reply("", 302, location="http://xn--/"), "not a valid http"),
        (reply("", 302, location="http://missing.example/"), "not found"),
        (reply(ARTICLE, 404), "HTTP 404"),
        (b"garbage\r\n\r\n", "malformed"),
        (endless, "SEARXNG_MAX_CONTENT_BYTES"),
        (drip, "no answer within 0.5 s"),
        (reset, "broke off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_download_is_stopped_and_not_cached(world, route, cause):
    world.site.routes["/"] = route
    async with world.client(SEARXNG_MAX_CONTENT_BYTES="100000", FETCH_TIMEOUT_MS="500") as call:
        assert cause in await call.error("read_url", url="http://site.example/")
        world.site.serve("/", gzip.compress(ARTICLE.encode()), content_encoding="gzip")
        assert "How tides work" in await call.ok("read_url", url="http://site.example/")


async def test_password_and_cookies_do_not_follow_a_redirect(world, call):
    world.site.serve("/a", "", 302, location="http://other.example/b", set_cookie="id=1")
    world.site.serve("/b", ARTICLE)
    assert "hunter2" not in await call.ok("read_url", url="http://bo:hunter2@site.example/a")
    assert "hunter2" not in await call.error("read_url", url="http://bo:a/hunter2@site.example/")
    first, second = world.site.requests
    assert "authorization" in first.headers
    assert not {"authorization", "cookie"} & set(second.headers)


async def test_proxy_serves_pages_but_not_a_loopback_searxng(world):
    world.api.serve("*", ARTICLE)
    world.site.serve("/", ARTICLE)
    world.searxng.serve("/search", results(hit(1)))
    async with world.client(ALL_PROXY=world.api.url, NO_PROXY="[::1],10.0.0.0/8,*.direct.example") as call:
        await call.ok("search", query="tides")
        await call.ok("read_url", url="http://www.direct.example/")
        await call.ok("read_url", url="http://missing.example/")
        assert "ALLOW_NETWORKS" in await call.error("read_url", url=world.site.url)
    assert [request.target for request in world.api.requests] == ["http://missing.example/"]


@cases(("variable", "is_proxied"), [("HTTP_PROXY", True), ("HTTPS_PROXY", False)])
async def test_search_at_a_remote_instance_takes_the_proxy_of_its_scheme(world, variable, is_proxied):
    for stub in (world.api, world.site):
        stub.serve("*", results(hit(1)))
    async with world.client(SEARXNG_URL=f"http://{PUBLIC}", **{variable: world.api.url}) as call:
        await call.ok("search", query="tides")
    assert (len(world.api.searches), len(world.site.searches)) == (is_proxied, not is_proxied)


async def test_only_a_redirect_with_a_location_is_followed_over_a_kept_connection(world, call):
    world.site.serve("/a", ARTICLE, location="/elsewhere")
    world.site.serve("/b", "", 302)
    assert "How tides work" in await call.ok("read_url", url="http://site.example/a")
    assert "HTTP 302" in await call.error("read_url", url="http://site.example/b")
    assert len(world.dialled) == 1


@cases(
    ("url", "direct"),
    [
        ("http://[::1]:8/", True),
        ("http://10.1.2.3/", True),
        ("http://a.b:81/", True),
        ("http://a.b/", False),
        ("http://xc.d/", False),
        ("https://e.f/", True),
        ("http://e.f/", False),
    ],
)
def test_no_proxy_takes_networks_ports_and_domains(url, direct):
    assert searxng_mcp.bypasses_proxy(httpx.URL(url), "[::1], 10.0.0.0/8,a.b:81,.c.d,e.f:443") == direct


@cases("same_origin", [True, False])
async def test_token_and_trust_stay_with_the_origin_of_a_service(world, same_origin):
    target = world.api.url if same_origin else "http://other.example"
    world.api.serve("/repos/o/r/readme", "", 301, location=f"{target}/moved")
    stub = world.api if same_origin else world.site
    stub.serve("/moved", "# Read me")
    async with world.client(SEARXNG_MCP_GITHUB_TOKEN="gh") as call:
        assert "Reader: github" in await call.ok("read_url", url="https://github.com/o/r")
    assert ("authorization" in stub.requests[-1].headers) == same_origin


@cases("scheme", ["https", "http"])
async def test_token_does_not_follow_a_redirect_from_https_to_http_on_its_host(world, tmp_path, scheme):
    class Ports(httpcore.AnyIOBackend):
        async def connect_tcp(self, host, port, **options):
            return await super().connect_tcp("127.0.0.1", secure.port if port == 443 else world.site.port)

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("api.example").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    config = world.config(SEARXNG_MCP_GITHUB_TOKEN="gh", SSL_CERT_FILE=str(tmp_path / "ca.pem"))
    async with aclosing(await Stub().start(tls)) as secure:
        secure.serve("/repos/o/r/readme", "", 301, location=f"{scheme}://api.example/moved")
        stub = secure if scheme == "https" else world.site
        stub.serve("/moved", "# Read me")
        async with searxng_mcp.Tools(replace(config, github_api_url="https://api.example", backend=Ports())) as tools:
            assert "Reader: github" in await tools.read_url("https://github.com/o/r")
    assert ("authorization" in stub.requests[-1].headers) == (scheme == "https")


async def test_redirect_from_a_trusted_service_is_guarded(world, call):
    world.api.serve("/repos/o/r/readme", "", 301, location=world.backup.url)
    world.backup.serve("/", "# Private")
    assert "github: 127.0.0.1 is not a public address" in await call.error("read_url", url="http://github.com/o/r")
    assert world.backup.requests == []


@cases("how", ["header", "meta"])
async def test_cookies_last_for_one_chain_of_redirects(world, call, how):
    def to(path, **headers):
        refresh = f'<meta http-equiv="refresh" content="0;url={path}">'
        return reply(refresh, 302 if how == "header" else 200, location=path, **headers)

    world.site.serve("/", lambda request: reply(ARTICLE) if request.headers.get("cookie") == "id=1" else to("/set"))
    world.site.routes["/set"] = to("/", set_cookie="id=1; Path=/")
    for number in range(2):
        assert "How tides work" in await call.ok("read_url", url=f"http://site.example/?{number}")
    assert ["cookie" in request.headers for request in world.site.requests] == [False, False, True] * 2


async def test_redirects_of_both_kinds_are_counted_together(world, call):
    world.site.serve("/a", "", 302, location="/b")
    world.site.serve("/b", '<meta http-equiv="refresh" content="0;url=/a">')
    assert "10 redirects" in await call.error("read_url", url="http://site.example/a")
    assert len(world.site.requests) == 11


async def test_connection_that_closes_as_it_is_reused_is_tried_once_more(world, call):
    async def close(reader, writer):
        writer.transport.abort()

    for stub, body in ((world.site, ARTICLE), (world.searxng, results(hit(1)))):
        stub.serve("*", lambda _, stub=stub, body=body: close if len(stub.requests) in (2, 3) else reply(body))
        stub.serve("/config", ABOUT)
    await call.ok("search", query="first")
    assert "Title 1" in await call.ok("search", query="second")
    await call.ok("read_url", url="http://site.example/first")
    assert "broke off" in await call.error("read_url", url="http://site.example/second")
    assert len(world.site.requests) == 3


async def test_wait_is_for_the_host_that_asked_and_not_the_one_that_redirected(world, call):
    world.site.serve("/a", "", 302, location="http://busy.example/paper")
    world.site.serve("/paper", "", 429, retry_after=3600)
    world.site.serve("/b", ARTICLE)
    await call.error("read_url", url="http://site.example/a")
    await call.ok("read_url", url="http://site.example/b")
    assert "not asked" in await call.error("read_url", url="http://busy.example/b")


async def test_work_on_one_document_does_not_make_another_wait(monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def slow_for_the_large_one(document):
        if document.text == "large":
            began.set()
            assert may_end.wait(5)
        return []

    monkeypatch.setattr(searxng_mcp.Document, "marked_headings", slow_for_the_large_one)
    large = asyncio.create_task(asyncio.to_thread(getattr, searxng_mcp.Document("large"), "headings"))
    await asyncio.to_thread(began.wait, 5)
    assert searxng_mcp.Document("small").headings == []
    may_end.set()
    assert await large == []


async def test_hanging_host_gets_six_connections_and_others_go_on(world, call):
    world.site.serve("*", lambda request: hang if request.headers["host"] == "slow.example" else reply(ARTICLE))
    urls = [[f"http://slow.example/{batch}-{n}" for n in range(10)] for batch in range(7)]
    batches = [asyncio.create_task(call.ok("read_urls", urls=each)) for each in urls]
    await world.site.until(lambda: len(world.site.requests) >= 6)
    await call.ok("read_url", url="http://site.example/")
    assert len(world.site.requests) == 7
    for batch in batches:
        batch.cancel()


@cases(("wait", "asked"), [(120, 1), (None, 2)])
async def test_site_that_asks_for_a_wait_is_left_alone(world, call, wait, asked):
    world.site.serve("*", "", 429, retry_after=wait)
    assert ("a wait of 120 s" in await call.error("read_url", url="http://site.example/a")) == bool(wait)
    assert "429" in await call.error("read_url", url="http://site.example/b")
    assert len(world.site.requests) == asked
    world.site.serve("*", ARTICLE)
    await call.ok("read_url", url="http://other.example/")
    world.now += 121
    await call.ok("read_url", url="http://site.example/b")


@cases(
    ("name", "options", "cause"),
    [("other.example", {}, "mismatch"), ("127.0.0.1", {"not_after": datetime(2001, 1, 1)}, "has expired")],
)
async def test_bad_certificate_gives_its_real_cause(world, tmp_path, name, options, cause):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name, **options).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with (
        aclosing(await Stub().start(tls)) as secure,
        world.client(SEARXNG_URL=secure.url, SSL_CERT_FILE=str(tmp_path / "ca.pem")) as call,
    ):
        text = await call.error("search", query="tides")
    assert cause in text
    assert "private CA" not in text


# ---------------------------------------------------------------------------------------------------------------------
# Scheduling
# ---------------------------------------------------------------------------------------------------------------------


async def test_identical_calls_share_a_request_until_it_expires(world, call):
    world.searxng.serve("/search", results(hit(1)))
    await asyncio.gather(*(call.ok("search", query="tides", max_results=count) for count in range(1, 6)))
    await call.ok("search", query="tides", format="json")
    assert len(world.searxng.searches) == 1
    world.now += 301
    await call.ok("search", query="tides")
    assert len(world.searxng.searches) == 2


async def test_cache_can_be_turned_off(world):
    world.site.serve("/", ARTICLE)
    async with world.client(SEARXNG_MCP_CACHE_SECONDS="0") as call:
        await call.ok("read_url", url="http://site.example/")
        await call.ok("read_url", url="http://site.example/")
    assert len(world.site.requests) == 2


@cases(("megabytes", "is_kept"), [(60, True), (66, False)])
async def test_cache_holds_64_megabytes(world, call, megabytes, is_kept):
    world.site.serve("*", "a" * 500_000, kind="text/plain")  # with the copies that views make, it counts three times
    for number in [*range(megabytes * 2 // 3), 0]:
        await call.ok("read_url", url=f"http://site.example/{number}")
    assert [request.path for request in world.site.requests].count("/0") == (1 if is_kept else 2)


def test_store_drops_what_was_used_longest_ago_to_stay_in_its_size():
    store = searxng_mcp.ExpiringStore(time.monotonic, 100)
    for key in "abc":
        store.put(key, key, 60, 40)
        store.get("a")
    assert list(store.entries) == ["c", "a"]


async def test_cancelling_stops_a_download_only_when_nobody_else_waits(world, call):
    world.site.serve("*", hang)
    first = asyncio.create_task(call.ok("read_urls", urls=["http://site.example/a", "http://site.example/b"]))
    second = asyncio.create_task(call.ok("read_urls", urls=["http://site.example/b", "http://site.example/c"]))
    await world.site.until(lambda: len(world.site.requests) == 3)
    first.cancel()
    await world.site.until(lambda: len(world.site.connections) == 2)
    assert not second.done()
    second.cancel()
    await world.site.until(lambda: not world.site.connections)


def test_cache_counts_all_that_a_page_holds():
    long = "x" * 1_000_000
    assert Page("", "", Document("a"), Facts(title=long)).memory() > 1_000_000
    assert Page("", "", Document("a", anchors={long: 0})).memory() > 1_000_000


def costly_pdf(content, levels):
    """Forms that each draw the one before ten times, down to this content."""
    first = pdf("a").partition(b"trailer")[0].decode().replace("BT /F1 12 Tf 20 700 Td (a) Tj ET", "/X Do".ljust(32))
    body = first.replace("/Resources<<", f"/Resources<</XObject<</X {levels + 20} 0 R>>")
    for number in range(20, levels + 21):
        stream = "/X Do " * 10 if number > 20 else content
        about = f"/Subtype/Form/BBox[0 0 9 9]/Resources<</XObject<</X {number - 1} 0 R>>/Font<</F1 3 0 R>>>>"
        body += f"{number} 0 obj\n<<{about}/Length {len(stream)}>>\nstream\n{stream}\nendstream\nendobj\n"
    return f"{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


HUNGRY_PDF = costly_pdf("BT /F1 1 Tf (a) Tj ET", 9)
SLOW_PDF = costly_pdf("q Q " * 200_000, 5)


@on_linux
async def test_pdf_that_eats_memory_fails_alone(world, call):
    world.site.serve("/hungry", HUNGRY_PDF)
    world.site.serve("/sound", pdf("Sound"))
    assert "too much memory" in await call.error("read_url", url="http://site.example/hungry")
    assert "Sound" in await call.ok("read_url", url="http://site.example/sound")


@on_linux
async def test_slow_conversion_blocks_no_other_and_ends_with_its_call_or_its_parent(world):
    world.api.serve("/slow", SLOW_PDF)
    world.api.serve("/sound", pdf("Sound"))
    async with http_server(world) as (child, _, http):
        left = asyncio.create_task(http.post("/mcp", json=rpc("read_url", url=f"{world.api.url}/slow")))
        slow = await new_child(child.pid)
        assert "Sound" in (await http.post("/mcp", json=rpc("read_url", url=f"{world.api.url}/sound"))).text
        idle = await new_child(child.pid, [slow])
        assert not left.done()
        left.cancel()
        await until_ended(slow)
        running = asyncio.create_task(http.post("/mcp", json=rpc("read_url", url=f"{world.api.url}/slow?again")))
        await world.api.until(lambda: len(world.api.requests) == 3)
        await http.get("/health")
        child.kill()
        await until_ended(idle)
        await asyncio.gather(running, return_exceptions=True)


@on_linux
@cases("body", [ARTICLE + "<br>" * 50_000, "<rss><item><title>How tides work</title>" + " " * 300_000], ids=range(2))
async def test_large_page_is_converted_in_a_worker_that_may_have_been_killed(world, call, body):
    world.site.serve("*", body)
    known = children_of(os.getpid())
    assert "How tides work" in await call.ok("read_url", url="http://site.example/first")
    worker = await new_child(os.getpid(), known)
    os.kill(worker, signal.SIGKILL)
    await until_ended(worker)
    assert "How tides work" in await call.ok("read_url", url="http://site.example/second")


async def test_item_that_is_late_and_then_fails_starts_only_one_other():
    second_began = asyncio.Event()

    async def attempt(item):
        if item == "late":
            await second_began.wait()
            raise Failure("down")
        second_began.set()
        for _ in range(20):
            await anyio.sleep(0)
        return item

    patience = {"late": 0, "second": 9, "third": 9}
    outcomes = await searxng_mcp.first_to_succeed(list(patience), attempt, wanted=1, patience=patience.get)
    assert list(outcomes) == ["late", "second"]


# ---------------------------------------------------------------------------------------------------------------------
# Page views and documents
# ---------------------------------------------------------------------------------------------------------------------

MANUAL = f"""# Manual

See [the site](http://h/a_(b)) and `[x](y)`.

## 1. Install

```sh
# not a heading

pip install [x](y)
```

### Examples

Install example.

Usage
-----

{PROSE}

### Examples

Usage example.

### `LIMIT` Clause

Caps the rows.

#### itertools.groupby(_iterable_)[¶](http://h#x)

Groups runs.

#### itertools.islice(_iterable_)

Slices.
"""


def view(markdown=MANUAL, max_chars=15000, url="http://h/", **options):
    page = Page("http://h/", "local", Document(markdown), Facts("Manual"))
    text = show_page(page, ReadRequest(url, **options), max_chars)
    assert len(text) <= max_chars
    return body_of(text)


def has_open_fence(markdown):
    return any(fence.end > len(markdown) for fence in Document(markdown).fences)


def test_outline_gives_sizes_and_skips_comments_in_code():
    assert view("# A\n\n```\n# no\n```\n\n## B\n\nb\n\n# C\n", read_headings=True).splitlines()[1:] == [
        "# A (28)",
        "## B (9)",
        "# C (4)",
    ]


@cases(
    ("options", "start", "end"),
    [
        ({"section": "INSTALL"}, "## 1. Install", "Install example."),
        ({"section": "## usage"}, "Usage\n---", "Slices."),
        ({"section": "limit clause"}, "### `LIMIT`", "Slices."),
        ({"section": "groupby()"}, "#### itertools.groupby", "Groups runs."),
        ({"section": "Usage > Examples"}, "### Examples", "Usage example."),
        ({"url": "#limit-clause"}, "### `LIMIT`", "Slices."),
        ({"url": "#examples-1"}, "### Examples", "Usage example."),
        ({"url": "#nowhere"}, "# Manual", "Slices."),
        ({"paragraph_range": "4"}, "```sh", "[x](y)\n```"),
        ({"section": "install", "paragraph_range": "3-"}, "### Examples", "Install example."),
        ({"section": "install", "offset": MANUAL.index("### Ex")}, "### Examples", "Install example."),
        ({"section": "groupby", "offset": 15}, "groupby(", "Groups runs."),
    ],
)
def test_view_selects_its_part(options, start, end):
    assert view(**options).startswith(start)
    assert view(**options).endswith(end)


@cases(
    ("options", "message"),
    [
        ({"section": "Instal"}, "nearest are: 1. Install"),
        ({"section": "other.groupby"}, "No section"),
        ({"offset": 9999}, "past the end"),
        ({"paragraph_range": "99-"}, "only 16 paragraphs"),
    ],
)
def test_view_of_nothing_is_an_error(options, message):
    with pytest.raises(Failure, match=message):
        view(**options)


def test_links_false_keeps_the_text_and_the_code():
    assert "See the site and `[x](y)`." in view(links=False)
    assert "pip install [x](y)" in view(links=False)
    assert view("$E[X](t)$", links=False) == "$E[X](t)$"


def test_offsets_hold_with_links_and_without():
    markdown = "\n\n".join(f"![A b](http://h/i) [Link {n}](http://h/{'x' * 99}) {PROSE}" for n in range(9))
    for first, then in ((True, False), (False, True)):
        text = view(markdown, 2000, links=first)
        rest = view(markdown, offset=int(re.search(r"offset=(\d+)", text)[1]), links=then)
        assert re.findall(r"Link (\d)", text + rest) == list("012345678")


def test_repeated_and_bare_headings_lead_on():
    markdown = "## A\n\n## B\n\nb\n\n## A\n\na"
    text = show_page(Page("http://h/", "local", Document(markdown)), ReadRequest("", section="a"), 500)
    assert text.endswith(f"add offset={markdown.rindex('## A')})\n\n## A\n\n## B\n\nb")
    assert view(markdown, section="a", offset=markdown.rindex("## A")) == "## A\n\na"


def test_rare_word_in_a_row_counts_with_the_words_of_its_header():
    rows = "".join(f"| {year} | Somebody{year % 7} |\n" for year in range(1700, 2000))
    markdown = (
        f"The physics prize is a prize for physics.\n\n{FILLER}\n\n| Year | Physics prize |\n| --- | --- |\n{rows}"
    )
    assert "| 1957 |" in view(markdown, 1500, query="who won the physics prize in 1957")


def random_markdown(rng):
    numbers = iter(range(10**6))

    def words(most):
        return " ".join(f"w{next(numbers)}" for _ in range(rng.randrange(1, most)))

    def lines(prefix):
        return "".join(f"{prefix}{words(9)}\n" for _ in range(rng.randrange(1, 60)))

    kinds = [
        lambda: f"{'#' * rng.randrange(1, 5)} {words(5)}",
        lambda: words(300),
        lambda: f"```py\n{lines('# ')}\n{lines('  ')}```",
        lambda: f"- {words(4)}\n\n  ~~~\n{lines('  ')}  ~~~",
        lambda: f"| a |\n|---|\n{lines('| ')}".strip(),
    ]
    return "\n\n".join(rng.choice(kinds)() for _ in range(rng.randrange(1, 25)))


def test_following_the_hints_yields_the_page_once_with_no_fence_left_open():
    rng = random.Random(3)
    for _ in range(120):
        markdown, max_chars, offset, seen = random_markdown(rng), rng.choice([500, 700, 2000]), 0, []
        while offset is not None:
            text, _, hint = view(markdown, max_chars, offset=offset).partition("\n\n[Cut")
            assert not has_open_fence(text)
            seen += re.findall(r"w\d+", text)
            offset = int(re.search(r"offset=(\d+)", hint)[1]) if hint else None
        assert seen == re.findall(r"w\d+", markdown)


def test_any_word_is_found_within_any_budget():
    rng = random.Random(4)
    for _ in range(120):
        markdown = random_markdown(rng)
        word = rng.choice(re.findall(r"w\d+", markdown))
        text = view(re.sub(rf"{word}\b", "lighthouse", markdown), rng.choice([500, 900, 4000]), query="lighthouses")
        assert "lighthouse" in text
        assert not has_open_fence(text)


def test_cut_first_page_shows_the_sections_ahead():
    markdown = "\n\n".join(f"## Part {number}\n\n{PROSE}" for number in range(9))
    assert view(markdown, 1500).endswith("Part 7; Part 8]")
    assert "Sections ahead" not in view(markdown, 1500, offset=500)


def test_long_outline_can_be_paged():
    markdown = "\n\n".join(f"## Part {number}" for number in range(100))
    first = view(markdown, 500, read_headings=True)
    offset = int(re.search(r"offset=(\d+)", first)[1])
    assert f"\n## Part {first.count('## ')} " in view(markdown, 500, read_headings=True, offset=offset)[:60]


FILLER = "\n\n".join(f"## Part {number}\n\n{PROSE}" for number in range(30))


@cases(
    ("query", "answer"),
    [
        ("who tended lighthouses?", "The lighthouse was tended by Ann."),
        ("could you please tell me roughly which person somebody hired for this lighthouse", "Ann had the lighthouse."),
        ("Leuchtturm Warter", "Der Leuchtturmwärter hieß Ann."),
        ("灯塔是谁建造的", "这座灯塔由安妮建造于一九零零年。"),
        ("ใครสร้างประภาคาร", "แอนเป็นผู้สร้างประภาคารแห่งนี้"),
        ("प्रकाशस्तंभ किसने बनाया", "ऐन ने यह प्रकाशस्तंभ बनाया था।"),
        ("من بنى المنارة", "بَنَت آن المَنارة القديمة."),
        ("маяк", "Смотритель маяка Анна."),
        ("ช่วยบอกหน่อยได้ไหมว่าเมื่อหลายร้อยปีก่อนนั้นใครกันแน่ที่เป็นคนสร้างประภาคาร", "แอนดูแลประภาคาร"),
        ("кто построил маяк", "Этот маяк построила Анна."),
        ("ποιος έχτισε τον φάρο", "Η Άννα έχτισε τον ΦΑΡΟ."),
        ("등대는 누가 지었나", "이 등대는 앤이 지었다."),
    ],
)
def test_question_finds_its_passage_in_any_script(query, answer):
    markdown = f"# Coast\n\n{FILLER}\n\n## Lights\n\n{answer}\n\n{FILLER}"
    label = f"[… Coast > Lights | offset={markdown.index('## Lights')}]"
    assert view(markdown, query=query).startswith(f"{label}\n## Lights\n\n{answer}\n[Other sections")


def test_passages_keep_code_whole_and_rows_under_their_header():
    code = "```\n" + "x = 1\n" * 300 + "lighthouse()\n```"
    table = "| Port | Depth |\n| --- | --- |\n" + "| Elsewhere | 1 |\n" * 300 + "| Zanzibar | 9 |"
    assert code in view(f"{FILLER}\n\n{code}\n\n{table}", query="lighthouse")
    assert re.search(r"\]\n\| Port \| Depth \|\n.*Zanzibar", view(f"{FILLER}\n\n{table}", query="zanzibar"), re.S)


def test_question_with_no_match_gives_the_outline():
    assert view(FILLER, query="quantum chromodynamics").startswith("No passage matches the query; try other words")


def test_short_page_or_section_comes_whole_for_any_question():
    assert MANUAL.strip() in view(query="groups")
    assert view(query="groups", section="install").endswith("example.\n\n[Not in this part of the page: groups.]")


INTRODUCED = {
    "list": "".join(f"- Mode {number} does a thing of its own, and little else.\n" for number in range(50)),
    "loose list": "".join(f"- Mode {number} does a thing.\n\n  It does little else.\n\n" for number in range(50)),
    "table": "| Mode | Use |\n| --- | --- |\n" + "| Another | It does a thing, and little else |\n" * 50,
    "code": "```\n" + "mode = another_thing()\n" * 99 + "```",
}


@cases("name", INTRODUCED)
def test_what_a_passage_introduces_comes_with_it(name):
    lead = f"{PROSE}The lighthouse may be set as shown below.\n\n"
    markdown = f"{PROSE}\n\n" * 20 + f"{lead}{INTRODUCED[name].strip()}\n\n" + f"{PROSE}\n\n" * 20
    assert lead + INTRODUCED[name].strip() in view(markdown, query="lighthouse")
    assert lead + INTRODUCED[name][:300] in view(markdown, 2500, query="lighthouse")


def test_long_code_of_a_weaker_match_is_not_given_whole():
    code = "```\n" + "x = 1\n" * 400 + "lighthouse()\n```"
    notes = "".join(f"## Light {number}\n\nThe lighthouse keeper.\n\n" for number in range(5))
    assert view(f"{notes}{FILLER}\n\n{code}", query="lighthouse keeper").count("x = 1") < 200


async def test_passage_deep_in_a_definition_is_found_and_labelled_by_its_term(world, call):
    def option(name):
        return f"<dt>{name}<dd><dl><dt>on<dd>Yes.</dl>" + f"<p>{PROSE}" * 12 + f"<p>It is blinking by default. {PROSE}"

    world.site.serve("/", f"<dl>{''.join(map(option, ['buoy', 'beacon', 'lantern']))}</dl>")
    text = await call.ok("read_url", url="http://site.example/", query="beacon blinking", max_chars=900)
    assert re.search(r"\[… beacon \| offset=\d+\]\nIt is blinking", text)


@cases(
    ("query", "absent"),
    [
        ("does the moon pull Kafka?", "Kafka"),
        ("What is the moon's pulling", ""),
        ("MOON_WATER and shore-sees", "MOON_WATER"),
        ("月亮Kafka", "Kafka"),
        ("seas and days", ""),
    ],
)
def test_telling_words_that_the_page_lacks_are_named(query, absent):
    assert "".join(re.findall(r"^\[Not in .*: (.*)\.\]$", view(FILLER, query=query), re.M)) == absent


RFC = f"""Contents

   1.  Tides . . . . 1

1.  Tides

   {PROSE}

1.1.  Neap

   "fall <count>" says how often the water must have fallen before the port is closed,
   as the keeper counts it from the steps of the pier at every second hour of the day.
   It is 3 by default.

   Others differ.

2. This is an item of a list.

Appendix A.  Ports

   Hull.
"""


@cases(("body", "kind"), [(RFC, "text/plain"), (RFC.replace("\n", "\r\n"), "text/plain"), (f"<xmp>{RFC}", "text/html")])
async def test_preformatted_text_has_numbered_sections_and_paragraphs(world, call, body, kind):
    world.site.serve("/", body, kind=kind)
    outline = await call.ok("read_url", url="http://site.example/", read_headings=True)
    assert re.findall(r"^(#.*) \(", outline, re.M) == ["## 1. Tides", "### 1.1. Neap", "## Appendix A. Ports"]
    section = await call.ok("read_url", url="http://site.example/", section="1.1")
    assert ("moon" in section, "Others differ" in section, "Hull" in section) == (False, True, False)
    found = await call.ok("read_url", url="http://site.example/", find="fall <count>")
    assert ("3 by default" in found, "Others differ" in found) == (True, False)


async def test_numbered_list_in_a_text_file_is_no_outline_and_llms_txt_is_markdown(world, call):
    world.site.serve("*", "# Jobs\n\n1. Weed\n\n2. Water\n\n## Depth\n\nAn inch.", kind="text/plain")
    assert "No headings" in await call.ok("read_url", url="http://site.example/a.txt", read_headings=True)
    assert (await call.ok("read_url", url="http://site.example/llms.txt", section="depth")).endswith("\n\nAn inch.")


@cases(
    "term",
    [
        "<table><tr><td>{0}<td>Default: 5</table>",
        '<a name="{0}"></a><div><b>{0}</b> &lt;n></div><div><b>{0} fast</b></div>',
    ],
)
async def test_section_is_the_definition_and_not_the_row_of_an_index(world, call, term):
    index = "<table><tr><td>size<td>See below<tr><td>speed<td>See below</table>"
    definitions = "".join(f"{term.format(name)}<p>Sets the {name}.<p>Example" for name in ("size", "speed"))
    world.site.serve("/", f"<h1>Options</h1>{index}<p>{PROSE}</p>{definitions}")
    assert (await call.ok("read_url", url="http://site.example/", section="size")).endswith("the size.\n\nExample")


@cases(("row", "name"), [("rise()", "rise"), ("rise()", "rise()"), ("rise", "rise")])
async def test_section_is_the_qualified_definition_and_not_the_row_of_an_index(world, call, row, name):
    index = f"<table><tr><td>{row}<td>See below<tr><td>fall<td>See below</table>"
    world.site.serve("/", f"<h1>Tides</h1>{index}<p>{PROSE}</p><h2>tides.rise(port)</h2><p>Gives metres.")
    assert (await call.ok("read_url", url="http://site.example/", section=name)).endswith("Gives metres.")
    assert (await call.ok("read_url", url="http://site.example/", section="fall")).endswith("See below |")


async def test_text_file_is_titled_by_its_name_and_not_by_its_first_section(world, call):
    world.site.serve("/rfc1.txt", RFC, kind="text/plain")
    assert (await call.ok("read_url", url="http://site.example/rfc1.txt")).startswith("Title: rfc1.txt\n")


async def test_link_to_a_section_passes_over_its_line_of_navigation(world, call):
    steps = '<div class="header"><p>Up: <a href="#Top" accesskey="u" rel="up">Top</a></div>'
    world.site.serve("/", f'{ARTICLE}<div id="Neap">{steps}<h2>Small tides</h2><p>Text.</div>')
    assert body_of(await call.ok("read_url", url="http://site.example/#Neap")) == "## Small tides\n\nText."


@cases("answers", [1, 2])
async def test_one_accepted_answer_is_marked_and_an_author_is_a_name(world, call, answers):
    author = '<div itemprop="author" itemscope><b itemprop="name">Ann</b> 12 gold badges</div>'
    accepted = f'<div itemprop="acceptedAnswer" itemscope><p>{PROSE}</div>'
    world.site.serve("/questions/1", f"<h1>Why?</h1>{author}{accepted * answers}")
    text = await call.ok("read_url", url="http://site.example/questions/1")
    assert "Author: Ann\n" in text
    assert ("**Accepted answer**\n\nThe moon" in text) == (answers == 1)


async def test_views_share_one_download_and_a_fragment_says_that_it_chose(world, call):
    world.site.serve("/a.md", MANUAL, kind="text/plain")
    assert "#fragment" in await call.ok("read_url", url="http://site.example/a.md#usage")
    assert "Groups runs" in await call.ok("read_url", url="http://site.example/a.md#usage", query="groups")
    assert body_of(await call.ok("read_url", url="http://site.example/a.md", paragraph_range="1")) == "# Manual"
    assert [request.target for request in world.site.requests] == ["/a.md"]


GUIDE = f"""<h1>Guide</h1><p>{PROSE}<aside><a name=menu></a></aside>
<div id=FUNCS><h2>Functions</h2><p>Intro.<p id=tip>A tip.<p>More.</div>
<h2><a name="ü"></a>Objects</h2>
<dl><dt id="sys.__hook__">sys.__hook__<dd>Saved.<dt id="sys.hook">sys.hook(x)<dd>Called.</dl>
<dl><dt id="dt.dt.time">dt.time()<dd>The method.<dt id="dt.time">class dt.time(hour)<dd>The class.</dl>
<h2>Flags</h2><dl><dt id=fake>--fake<dd></dl><p>Pretends.
<h2>Options</h2>
<dl><dt>-s<dd>Be silent.<dt>-S&lt;string&gt;<dd>Seek a string.<dt>-X &lt;option&gt;<dt>--extra=&lt;option&gt;
<dd><p>Pass it on.<p>{PROSE}<dt>-z<dd>Zero.</dl>
<div id=comments><p id=c1>A reader wrote. {PROSE}</div>"""


@cases(
    ("fragment", "section", "start", "end"),
    [
        ("FUNCS", "", "## Functions", "More."),
        ("tip", "", "A tip.", "More."),
        ("%C3%BC", "", "## Objects", "The class."),
        ("menu", "", "## Functions", "More."),
        ("sys.hook", "", "### sys.hook(x)", "Called."),
        ("dt.time", "", "### class dt.time", "The class."),
        ("c1", "", "A reader wrote.", "twice a day."),
        ("", "sys.hook", "### sys.hook(x)", "Called."),
        ("", "dt.time", "### class dt.time", "The class."),
        ("fake", "", "### --fake", "Pretends."),
        ("", "-S", "**-S", "Seek a string."),
        ("", "-s", "**-s", "Be silent."),
        ("", "--extra", "**-X", "twice a day."),
        ("tip", "Options > -z", "**-z", "Zero."),
    ],
)
async def test_deep_link_or_section_opens_at_its_place_under_the_default_readers(
    world, tiers, fragment, section, start, end
):
    world.site.serve("*", GUIDE)
    body = body_of(await tiers.ok("read_url", url=f"http://site.example/#{fragment}", section=section))
    assert body.startswith(start)
    assert body.endswith(end)
    assert world.markdown_new.requests == []


async def test_what_names_nothing_is_said_so(world, call):
    world.site.serve("/", GUIDE)
    assert "#gone names nothing here" in await call.ok("read_url", url="http://site.example/#gone")
    assert "#L2 names nothing here" in await call.ok("read_url", url="http://site.example/#L2")
    assert "No section matches" in await call.error("read_url", url="http://site.example/", section="-Z")
    assert "-X \\<option>**\n\n**--extra=\\<option>**\n\nPass it on." in await call.ok(
        "read_url", url="http://site.example/", query="-X"
    )


async def test_empty_id_names_no_place(world, call):
    world.site.serve("/", f'<nav id="">Menu</nav>{ARTICLE}')
    assert "Menu" not in await call.ok("read_url", url="http://site.example/")
    assert len(world.site.requests) == 1


async def test_offsets_of_an_outside_page_hold_after_a_section_was_read_locally(world, tiers):
    first = await tiers.ok("read_url", url="http://site.example/", offset=9)
    assert "Reader: local" in await tiers.ok("read_url", url="http://site.example/", section="tides")
    assert await tiers.ok("read_url", url="http://site.example/", offset=9) == first


@cases(("fragment", "shown"), [("L2", "b\r\n"), ("L2-L3", "b\r\n\x0cc\n"), ("L4C2-L3C1", "\x0cc\nd"), ("L4-99", "d")])
async def test_lines_of_a_text_file(world, call, fragment, shown):
    world.site.serve("/a.py", "a\nb\r\n\x0cc\nd", kind="text/plain")
    assert body_of(await call.ok("read_url", url=f"http://site.example/a.py#{fragment}")) == shown
    assert "has 4 lines" in await call.error("read_url", url="http://site.example/a.py#L5")


EXACT = """# Ops

Use `a ->> b` in C and C++, my\\_var\\*2 or **bold** [link text](http://h/abortsignal).

An AbortSignal, wrapped
  here; İ abortsignal.

```
x\\*2
```"""


@cases(
    ("options", "count"),
    [
        ({"query": "->>"}, 1),
        ({"query": "C++"}, 1),
        ({"query": '"or bold link"'}, 1),
        ({"find": "my_var*2"}, 1),
        ({"find": "my\\_var"}, 1),
        ({"find": "x*2"}, 0),
        ({"find": "abortsignal"}, 2),
        ({"find": "AbortSignal"}, 1),
        ({"find": "wrapped here"}, 1),
        ({"find": "h/abort", "links": False}, 1),
        ({"find": "C#"}, 0),
    ],
)
def test_find_counts_the_text_as_people_see_it(options, count):
    assert re.search(r"(\d+) matches", view(EXACT, **options))[1] == str(count)


@cases(("top", "line_end"), [("name,depth", "\r\n"), ("Ports,\rname,depth", "\r")])
async def test_match_comes_with_its_line_and_its_header_row(world, call, top, line_end):
    rows = [f"port{number},{number}" for number in range(99)]
    world.site.serve("/a.csv", line_end.join([top, *rows]), kind="text/csv")
    world.site.serve("/", "<h2>Ports</h2><table><tr><th>name<th>depth" + "<tr><td>a<td>1" * 50 + "<tr><td>b<td>77")
    text = await call.ok("read_urls", urls=["http://site.example/a.csv", "http://site.example/"], find="77")
    assert re.search(
        rf"\[… line {78 + len(top.split())} \| offset=\d+\]\nname,depth\nport77,77\n\n\[2 of 2 matches.\]", text
    )
    assert re.search(r"\[… Ports \| offset=\d+\]\n\| name \| depth \|\n\| --- \| --- \|\n\| b \| 77 \|\n", text)


def test_context_of_a_match_stops_at_the_next_heading():
    assert "2.6" not in view("## 2.7\n\nFixes zlib.\n\n## 2.6\n\nOld.", find="zlib")


@cases("text", ["München", "über", "/v1/refunds", 'a "b"', "🌊", "u00fc"])
async def test_find_sees_through_the_escapes_of_json(world, call, text):
    body = json.dumps(["München", "Über", "/v1/refunds", 'a "b"', "🌊"]).replace("/", "\\/")
    world.site.serve("/", body, kind="application/json")
    assert "[1 of 1 matches.]" in await call.ok("read_url", url="http://site.example/", find=text)
    assert "Not in" not in await call.ok("read_url", url="http://site.example/", query="München")


async def test_only_a_row_of_a_table_or_of_a_csv_file_gets_a_header(world, call):
    world.site.serve("/csv.py", '"""Reads, writes."""\n\n' + "pass\n" * 99 + "\nlast = 1", kind="text/plain")
    assert "Reads" not in await call.ok("read_url", url="http://site.example/csv.py", find="last")
    assert "Port" not in view(f"| Port |\n| --- |\n| Hull |\n\n{PROSE}\n\n```\nls\n| sort\n```", find="sort")


def test_figures_in_code_are_no_headings_and_no_number_is_cut_in_half():
    assert view("## Linux\n\n```\nbench\n\n3.25 GB/s read\n```\n\nThe end.", section="Linux").endswith("The end.")
    assert searxng_mcp.clip("offset=12345", 10) == "offset=…"
    assert "1 of 1" in view("You can’t undo it.", find="can't undo")
    assert "Each log" in view(f"{FILLER}\n\nEach log is kept.", query="logs")


def next_offset(text):
    return int(re.search(r"Continue with offset=(\d+)", text)[1])


PARTS = [f"Part {number}. {PROSE}" for number in range(30)]


def test_repeated_title_with_no_text_takes_the_offsets_that_it_gives():
    markdown = "## A\n\na\n\n## A\n\n## B\n\n" + "\n\n".join(PARTS)
    first = view(markdown, 3000, section="A", offset=markdown.rindex("## A"))
    rest = view(markdown, section="A", offset=next_offset(first))
    assert re.findall(r"Part (\d+)", first + rest) == list(map(str, range(30)))


def test_following_the_hints_yields_every_match():
    rng = random.Random(7)
    for _ in range(60):
        markdown = re.sub(r"w(\d*7)\b", r"mark\1", random_markdown(rng)) + " mark0"
        max_chars, offset, counted = rng.choice([500, 900, 4000]), 0, 0
        while offset is not None:
            text = view(markdown, max_chars, find="mark", offset=offset, links=rng.random() < 0.5)
            hint = re.search(r"\[(\d+) of \d+ matches.(?: Continue with offset=(\d+).)?\]$", text)
            assert text.count("mark") >= int(hint[1])
            counted += int(hint[1])
            offset = hint[2] and int(hint[2])
        assert counted == markdown.count("mark")


# ---------------------------------------------------------------------------------------------------------------------
# Converters
# ---------------------------------------------------------------------------------------------------------------------


@cases(
    ("body", "kind", "expected"),
    [
        ("<p>潮汐①".encode("cp932"), "text/html; charset=Shift_JIS", "潮汐①"),
        ('<title>я</title><meta charset="windows-1251"><p>Прилив'.encode("cp1251"), "text/html", "Прилив"),
        (b'<meta http-equiv=content-type content="text/html; charset=iso-8859-1"><p>\x93a\x94', "text/html", "“a”"),
        ("\ufeff<meta charset=koi8-r><p>é".encode(), "text/html; charset=latin1", "é"),
        ("<p>é".encode("utf-16"), "text/html", "é"),
        ("<!-- <meta charset=koi8-r> --><meta charset=utf-16><p>é".encode(), "text/html; charset=punycode", "é"),
        (b"<p>caf\xe9", "text/html", "caf\ufffd"),
        (b"<!DOCTYPE html><p>a", None, "a"),
        (b'{"id": 9007199254740993,\r\n "a": 1.10}\n', "application/json", '{"id": 9007199254740993,\r\n "a": 1.10}\n'),
        (b"  # comment\n<b>x</b>", "text/x-python", "  # comment\n<b>x</b>"),
        (b"a\0b", "text/plain", "a\0b"),
        (b"# A\r\rb", "text/markdown", "# A\n\nb"),
        ("Seen\U000e0041\U000e0042".encode(), "text/markdown", "Seen"),
        (b"--- \ntitle: T\n---\n\n# Offered", "text/markdown", "# Offered"),
    ],
)
async def test_body_is_read_as_it_declares_itself(world, call, body, kind, expected):
    world.site.serve("/", body, kind=kind)
    assert body_of(await call.ok("read_url", url="http://site.example/")) == expected
    assert world.site.requests[0].headers["accept"].startswith("text/markdown")


async def test_front_matter_that_never_closes_is_text(world, call):
    markdown = "---\na: b\n" + "-a: b\n" * 40 + "\nbody"
    world.site.serve("/", markdown, kind="text/markdown")
    assert body_of(await call.ok("read_url", url="http://site.example/")) == markdown


LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -1/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]/Root".encode()


async def test_pdfs_are_read_at_once_with_a_heading_for_each_page(world, call):
    world.site.serve("*", pdf("First", "# Second"), kind="application/octet-stream")
    text = await call.ok("read_urls", urls=[f"http://site.example/{n}" for n in range(10)], section="page 2")
    assert text.count("## Page 2\n\n\\# Second") == 10
    assert "First" not in text


@cases(
    ("body", "kind", "cause"),
    [
        (pdf(""), "application/pdf", "OCR"),
        (pdf("Case 12, page 1", "Case 12, page 2"), "application/pdf", "OCR"),
        (pdf("a")[:60], "application/pdf", "cut off"),
        (pdf("a").replace(b"/Root", LOCK), "application/pdf", "password"),
        (b"\x89PNG", "image/png", "binary file (image/png)"),
        (b"PK\x03\x04\0\0", "application/octet-stream", "binary file"),
        (b"\x1f\x8b\x08\0\0", "text/html", "binary file"),
        ("", "text/html", "blank"),
        ("<nav>Home</nav><div id=root></div>", "text/html", "full_page"),
        ("<noscript>Bitte aktivieren Sie JavaScript.</noscript>", "text/html", "script"),
        ("<p>You need to enable JavaScript to run this app.", "text/html", "JavaScript"),
        ("<div>Loading, please wait...</div>", "text/html", "JavaScript"),
        ("<title>Just a moment...</title><p>Wait", "text/html", "browser check"),
        ("<title>404 Not Found</title><p>Sorry", "text/html", "error page"),
        (f"<title>Making sure you're not a bot!</title><p>{PROSE * 2}", "text/html", "browser check"),
        (
            f'<meta name=robots content=noindex><script id="challenge"></script><p>{"正在确认您不是机器人。" * 30}',
            "text/html",
            "browser check",
        ),
        ('<h1>Kirjaudu</h1><form><input type="password"></form>', "text/html", "sign-in form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_is_not_a_page_is_refused_with_its_cause(world, call, body, kind, cause):
    world.site.serve("/", body, kind=kind)
    assert cause in await call.error("read_url", url="http://site.example/")


@cases("html", [f"<h1>404 Not Found</h1><p>{PROSE * 2}", "<p>It takes just a moment.", "<p>Codes<li>404 Not Found"])
async def test_page_about_errors_is_a_page(world, call, html):
    world.site.serve("/", html)
    assert body_of(await call.ok("read_url", url="http://site.example/")) == html_to_markdown(html)


SCRIPTED = '<script src="/app.js"></script>'


@cases(
    ("html", "warning"),
    [
        (PAID + ARTICLE, "not free to read"),
        (PAID + ARTICLE * 10, ""),
        (f"{SCRIPTED}<h1>潮汐</h1><p>扫一扫", "until its scripts have run"),
        ("<h1>潮汐</h1><p>扫一扫", ""),
        (f'<meta itemprop="isAccessibleForFree" content="false">{ARTICLE}', "not free to read"),
        (json_ld({"@type": "Museum", "isAccessibleForFree": False}) + ARTICLE, ""),
        (f'<script src="/captcha.js"></script>{ARTICLE}', "looks like a browser check"),
        (f"{SCRIPTED}{ARTICLE}<div hidden>{PROSE * 9}</div>", "until its scripts have run"),
        (f'<nav>{LINKS}<input type="password"></nav><script src="/captcha.js"></script>{ARTICLE}', ""),
    ],
    ids=range(9),
)
async def test_what_may_be_a_part_of_a_page_has_a_warning(world, call, html, warning):
    world.site.serve("/", html)
    warnings = re.findall("^Warning: .*", await call.ok("read_url", url="http://site.example/"), re.M)
    assert [warning in line for line in warnings] == [True] * bool(warning)


async def test_pages_of_a_pdf_that_have_no_text_are_counted(world, call):
    world.site.serve("/", pdf("Rules", "", "", "Contacts"))
    assert "Warning: 2 of 4 pages have no text" in await call.ok("read_url", url="http://site.example/", find="rent")


async def test_gzipped_text_file_is_unpacked_within_the_limit(world):
    world.site.serve("/a.csv.gz", gzip.compress(b"port,depth\n" + b"a,1\n" * 99 + b"Hull,9"), kind="application/gzip")
    world.site.serve("/b.xml.gz", gzip.compress(bytes(9_000_000)), kind="application/x-gzip")
    world.site.serve("/c.xml.gz", gzip.compress(ARTICLE.encode())[:-30], kind="application/x-gzip")
    async with world.client(SEARXNG_MAX_CONTENT_BYTES="100000") as call:
        assert "port,depth\nHull,9" in await call.ok("read_url", url="http://site.example/a.csv.gz", find="Hull")
        assert "over the limit" in await call.error("read_url", url="http://site.example/b.xml.gz")
        assert "broke off" in await call.error("read_url", url="http://site.example/c.xml.gz")


async def test_lone_surrogate_in_json_ld_fails_nothing(world, call):
    record = product({"price": 5, "availability": "\ud83d"}) | {"author": "\ud83d", "datePublished": "\ud83d"}
    world.site.serve("/", json_ld(record) + ARTICLE)
    assert "Price: 5.00 USD" in await call.ok("read_url", url="http://site.example/")


async def test_bookmarks_are_headings_and_pages_stay_visible(world, tiers):
    lines = ") Tj 0 -14 Td (".join
    pages = lines(["Paths", "Keep clear."]), lines(["Or else", "fires.", "2.1 Fires", "On Saturdays."])
    world.site.serve("/rules.pdf", pdf(*pages, bookmarks=[("Paths", 0), ("Fires", 1)]), kind="application/pdf")
    url = "http://site.example/rules.pdf"
    paths = "# Paths\n\nKeep clear.\n\n[Page 2]\n\nOr else\nfires."
    assert body_of(await tiers.ok("read_url", url=url)) == f"[Page 1]\n\n{paths}\n\n# 2.1 Fires\n\nOn Saturdays."
    assert body_of(await tiers.ok("read_url", url=url, section="Paths")) == paths
    assert body_of(await tiers.ok("read_url", url=f"{url}#page=1")) == "[Page 1]\n\n# Paths\n\nKeep clear."
    assert "Fires > Page 2 | " in await tiers.ok("read_url", url=url, find="saturdays")
    assert world.markdown_new.requests == []


async def test_office_document_is_read_or_its_extra_is_named(world, call):
    world.site.serve("/", rb"{\rtf1\ansi Keep no cockerels.\par}", kind="application/msword")
    if searxng_mcp.can_convert(".docx"):
        assert body_of(await call.ok("read_url", url="http://site.example/")) == "Keep no cockerels."
    with pytest.raises(Failure, match="needs the documents extra"):
        searxng_mcp.optional_module("not_installed", "a document", "documents", "package")


NOTEBOOK = {
    "cells": [
        {"cell_type": "markdown", "source": ["# Tides\n", "![](data:image/png;base64,AAAA)"]},
        {"cell_type": "code", "source": "1 + 1", "outputs": [{"data": {"text/plain": ["2"]}}]},
        {
            "cell_type": "code",
            "source": ["plot()"],
            "outputs": [{"data": {"image/png": "AAAA"}}, {"ename": "KeyError", "evalue": "x"}],
        },
    ],
    "nbformat": 4,
    "metadata": {"language_info": {"name": "python"}},
}
RSS = """<?xml version="1.0"?><rss><channel><title>News</title><item><title>Seed swap</title><link>/a</link>
<pubDate>Wed, 04 Mar 2026</pubDate><description>&lt;p&gt;Bring &lt;b&gt;seeds&lt;/b&gt;</description></item>"""
PODCAST = """<rss xmlns:media="http://search.yahoo.com/mrss/"><channel><item><title>Beans &#55357;&#56832;</title>
<guid>http://h/2</guid><enclosure url="/2.mp3"/><media:group><media:description>Sow them.</media:description>
</media:group></item><item><guid isPermaLink="false">http://h/3</guid></item></channel></rss>"""
RICH_OUTPUTS = [
    {"data": {"text/markdown": ["It is **93%**"], "text/plain": ["<IPython.core.display.Markdown object>"]}},
    {"data": {"text/html": ["It is <i>high</i>"], "text/plain": ["<IPython.core.display.HTML object>"]}},
    {"data": {"text/html": ["<table>"], "text/plain": ["a  b"]}},
]
ATOM = """<feed xmlns="http://www.w3.org/2005/Atom"><entry><title>Rent</title><link rel="self" href="/x"/>
<link href="http://h/b"/><updated>2026-03-04T05:06:07Z</updated><summary>Vec&lt;T></summary></entry>
<entry><content type="xhtml"><div xmlns="http://www.w3.org/1999/xhtml"><p>a</p><p>b</p></div></content></entry></feed>"""


@cases(
    ("body", "kind", "expected"),
    [
        (
            json.dumps(NOTEBOOK),
            "text/plain",
            "# Tides\n![](data:)\n\n```python\n1 + 1\n```\n\nOutput:\n\n```\n2\n```\n\n```python\nplot()\n```\n\n"
            "[Output: image/png]\n\nOutput:\n\n```\nKeyError: x\n```",
        ),
        (RSS, "application/rss+xml", "## Seed swap\n\nWed, 04 Mar 2026, http://site.example/a\n\nBring **seeds**"),
        (
            ATOM,
            "text/html",
            "## Rent\n\n2026-03-04, http://h/b\n\nVec\\<T>\n\n## (no title)\n\na\n\nb",
        ),
        (
            PODCAST,
            "text/xml",
            "## Beans\n\nhttp://h/2, http://site.example/2.mp3\n\nSow them.\n\n## (no title)",
        ),
        (
            json.dumps(NOTEBOOK | {"cells": [{"cell_type": "code", "source": "", "outputs": RICH_OUTPUTS}]}),
            "text/plain",
            "Output:\n\nIt is **93%**\n\nOutput:\n\nIt is *high*\n\nOutput:\n\n```\na  b\n```",
        ),
        ('{"metadata": {"cells": "<b>"}}', "application/json", '{"metadata": {"cells": "<b>"}}'),
        ('["<b>a</b> &amp;  *b*"]', "text/html", '["<b>a</b> &amp;  *b*"]'),
    ],
    ids=range(7),
)
async def test_notebooks_and_feeds_are_rendered_unless_the_full_page_is_wanted(world, call, body, kind, expected):
    world.site.serve("/", body, kind=kind)
    assert body_of(await call.ok("read_url", url="http://site.example/")) == expected
    assert body_of(await call.ok("read_url", url="http://site.example/", full_page=True)) == body


async def test_feed_cannot_include_a_file(world, call, tmp_path):
    (tmp_path / "file").write_text("hunter2")
    entity = f'<!DOCTYPE rss [<!ENTITY file SYSTEM "{(tmp_path / "file").as_uri()}">]>'
    world.site.serve("/", f"{entity}<rss><channel><item><title>Seeds &file;", kind="text/xml")
    text = await call.ok("read_url", url="http://site.example/")
    assert "## Seeds" in text
    assert "hunter2" not in text


async def test_small_download_cannot_grow_without_bound(world, call):
    world.site.serve("*", "[a](?a) b " * 1000, kind="text/markdown")
    assert "many times its size" in await call.error("read_url", url=f"http://site.example/{'a' * 8000}")
    world.site.serve("*", "<rss><channel>" + "<item/>" * 5001)
    assert "first 5,000 of 5,001" in await call.ok("read_url", url="http://site.example/", find="cut")


async def test_html_under_the_label_of_a_pdf_is_html(world, call):
    world.site.serve("/a.pdf", f"<!doctype html>{ARTICLE}", kind="application/pdf")
    assert "# How tides work" in await call.ok("read_url", url="http://site.example/a.pdf")


async def test_text_in_an_undeclared_charset_is_an_error_and_a_few_lost_letters_a_warning(world, call):
    world.site.serve("/many", "<p>Приливы и отливы".encode("cp1251"))
    world.site.serve("/few", f"<p>Café. {PROSE}".encode("cp1252"))
    assert "declares no charset and is not UTF-8" in await call.error("read_url", url="http://site.example/many")
    assert "\nWarning: The page declares no charset" in await call.ok("read_url", url="http://site.example/few")


async def test_header_gives_the_price_and_the_next_page(world, call):
    offer = {"@type": "Product", "name": "Kettle", "offers": {"price": "39.00", "priceCurrency": "EUR"}}
    head = f'<link rel=next href="?page=2"><script type="application/ld+json">{json.dumps(offer)}</script>'
    world.site.serve("/", head + ARTICLE)
    text = await call.ok("read_url", url="http://site.example/")
    assert "\nPrice: 39.00 EUR\nNext page: http://site.example/?page=2\n" in text


# ---------------------------------------------------------------------------------------------------------------------
# HTML to Markdown
# ---------------------------------------------------------------------------------------------------------------------

MARKUP = {
    "permalink": (
        '<h2>Use<a class="headerlink" href="#use">¶</a></h2><h3><a href="#x">#</a>C #</h3>',
        "## Use\n\n### C \\#",
    ),
    "permalink of a term": ('<dl><dt id=a>cd<a href="#a" class="copiable-anchor"> ¶</a><dd>b</dl>', "## cd\n\nb"),
    "lists": ("<ol start=9><li>a<ul><li>b</ul><li><p>c<p>d</ol>", "9. a\n   - b\n10. c\n\n    d"),
    "misplaced sublist": ("<ul><li>a</li><ul><li>b</li></ul></ul>", "- a\n  - b"),
    "quote": ("<blockquote><p>a<p>b</p><footer>Ann</footer></blockquote>", "> a\n>\n> b\n>\n> Ann"),
    "definitions": ("<dl><dt>Ebb<dd>Falling water</dl>", "**Ebb**\n\nFalling water"),
    "signature": ('<h2>API</h2><dl><dt id="m.f"><b>m.f</b>(<em>x</em>)<dd>Does.</dl>', "## API\n\n### m.f(x)\n\nDoes."),
    "details": ("<details><summary>Why?</summary>Gravity.</details>", "**Why?**\n\nGravity."),
    "figure": (
        '<figure><img src="a.png" alt="A low tide"><img src="b.png" alt="b.png"><figcaption>Dawn</figcaption></figure>',
        "![A low tide](http://h/d/a.png)\n\nDawn",
    ),
    "code": (
        '<pre><code class="language-py">if a:\n\n\tb &lt; 1</code><button>Copy</button></pre>',
        "```py\nif a:\n\n\tb < 1\n```",
    ),
    "code with backticks": ("<pre>```\nx</pre><code>a`b</code>", "````\n```\nx\n````\n\n``a`b``"),
    "code in a list": ("<ul><li>Run<pre>a\n  b</pre></ul>", "- Run\n\n  ```\n  a\n    b\n  ```"),
    "code in line elements": ("<pre><div>a</div><div> b</div></pre>", "```\na\n b\n```"),
    "code as a tab's panel": (
        '<div class="tabs"><a href="#a">npm</a><a href="#b">uv</a></div><pre id=a lang=sh>a</pre><pre id=b>b</pre>',
        "**npm**\n\n```sh\na\n```\n\n**uv**\n\n```\nb\n```",
    ),
    "gutter column": (
        '<div class="highlight-c"><table><tr><td class="linenos"><pre>1\n2</pre><td><pre>a\nb</pre></table></div>',
        "```c\na\nb\n```",
    ),
    "gutter spans": (
        '<pre class="line-numbers"><span class="lineno">1</span>a\n<i class="ln">2</i>b</pre>',
        "```\na\nb\n```",
    ),
    "table": (
        "<table><caption>T</caption><tr><th>a<th>b<th>c<tr><td rowspan=2>x|y<td colspan=2>z<tr><td>1<td>2<br>3</table>",
        "T\n\n| a | b | c |\n| --- | --- | --- |\n| x\\|y | z |\n| x\\|y | 1 | 2<br>3 |",
    ),
    "vast spans": (
        "<table><tr><th colspan=1000000000>a<th>b<tr><td rowspan=1000000000>c</table>",
        "| a | b |\n| --- | --- |\n| c |",
    ),
    "layout table": ("<table><tr><td><p>a<td><p>b</table>", "a\n\nb"),
    "links": (
        '<base href="/b/"><p>See <a href="x y(1">[one]</a>, <a href="JavaScript:f()">two</a> <a href="data:,">3</a>',
        "See [\\[one\\]](http://h/b/x%20y%281), two 3",
    ),
    "card": ('<a href="/x"><h3>Title</h3><p>Text</p></a>', "### [Title](http://h/x)\n\nText"),
    "link after a bang": ('Go!<a href="/x">here</a>', "Go\\![here](http://h/x)"),
    "scripts": ("10<sup>6</sup> H<sub>2</sub>O 1<sup>st</sup> x<sup>n+1</sup>", "10^6 H_2O 1st x^(n+1)"),
    "digits after a power": ("2<sup>3</sup>4", "2^(3)4"),
    "mathml": ("<math><mfrac><mi>a</mi><msup><mi>b</mi><mn>2</mn></msup></mfrac></math>", "[formula]"),
    "katex": (
        '<span class="katex"><span class="katex-mathml"><math><semantics><mi>x</mi><annotation '
        'encoding="application/x-tex">x_1</annotation></semantics></math></span>'
        '<span class="katex-html">x1</span></span>',
        "$x_1$",
    ),
    "mathjax": (
        '<span class="MathJax_Preview">y</span><script type="math/tex">y^2</script> '
        '<span class="math">\\(a*b\\)</span>',
        "$y^2$ $a*b$",
    ),
    "mathjax 3": (
        '<mjx-container class="MathJax"><mjx-math data-latex="z">z</mjx-math></mjx-container>',
        "$z$",
    ),
    "displayed tex": ('<div class="math notranslate">\\[a_{1}\\\\b\\]</div>', "$a_{1}\\\\b$"),
    "plain names": ("<p>my_var_name, my_<wbr>var, 2 * 3, a < b, C:\\dir", "my_var_name, my_var, 2 * 3, a < b, C:\\dir"),
    "lookalikes": ("<p># a<p>```<p>1. b<p>c<br>---", "\\# a\n\n\\`\\`\\`\n\n1\\. b\n\nc  \n\\---"),
    "emphasis": ("<b>a </b>b <i>c</i><i>d</i> <b>e:</b>f <del>$5</del>", "**a** b *cd* **e:**f ~~$5~~"),
    "hidden": (
        '<p>a<span hidden>x</span>\U000e0041</p><div style="color:red; DISPLAY: none">y</div><p class="hidden">z</p>',
        "a",
    ),
    "tabs": (
        '<div role="tabpanel" hidden>a</div><button aria-controls="p">b</button><p id="p" hidden>c',
        "a\n\nb\n\nc",
    ),
    "streamed": ('<p>Loading</p><div hidden id="S:1"><p>a</p></div>', "Loading\n\na"),
    "after the end": ("<body><p>a</body>b</html><p>c\x01d\x0ce<embed>f", "ab\n\ncd ef"),
    "declaration": ('<?xml version="1.0" encoding="latin-1"?><p>é \ud83d', "é ?"),
    "enclosed": ("<q>a {}</q> <ruby>漢<rt>kan</rt></ruby>", "“a {}” 漢(kan)"),
    "struck price": ("<del>19 €</del>14 €", "~~19 €~~14 €"),
    "footnote mark": ('2019<sup><a href="#fn3">3</a></sup> (x)<sub>i</sub>', "2019^3 (x)\\_i"),
    "keys": ("Press <kbd>Ctrl</kbd><kbd>C</kbd> or click <button>Save</button>", "Press `Ctrl` `C` or click Save"),
    "countdown": ("<ol reversed><li>a<li><li>c</ol>", "3. a\n1. c"),
    "styled code": ('<code style="white-space: pre">a\n b</code>', "```\na\n b\n```"),
    "only links": ('<title>I</title><ul><li><a href="a">A</a></ul>', "- [A](http://h/d/a)"),
    "ticks": (
        '<table><tfoot><tr><td>f<td><svg aria-label="No"/></tfoot><thead><tr><th>a<th>b</thead>'
        '<tr><td hidden>x<td><img alt="Yes"><td><i class="sr-only">Soon</i></table>',
        "| a | b |\n| --- | --- |\n| Yes | Soon |\n| f | No |",
    ),
    "lines by style": (
        "<pre lang=go><span class=line>a</span><span class=line></span><span class=line>b</span>\n"
        "<span class=line>c</span></pre>",
        "```go\na\n\nb\nc\n```",
    ),
    "empty line element": (
        '<div class="highlight highlight-source-c"><pre><div>a</div><div></div><div>b</div></pre></div>',
        "```c\na\n\nb\n```",
    ),
    "fraction": ("1<sup>1</sup>&frasl;<sub>2</sub> cups", "1 1/2 cups"),
    "tasks": ("<ul><li><input type=checkbox checked disabled>a<li><label><input type=checkbox>b</ul>", "- [x] a\n- b"),
    "icon": (
        '<table><tr><th>a<th>b<tr><td>c<td><i class="fa fa-check"></i></table>',
        "| a | b |\n| --- | --- |\n| c | ✓ |",
    ),
    "no size": ('a<span style="font-size: 0px">x</span><span style="font-size:0.9em">b</span>', "ab"),
    "tabs in order": (
        '<ul role="tablist"><li role="tab">Linux<li role="tab">Windows</ul>'
        '<div><div role="tabpanel">a</div><div role="tabpanel" hidden>b</div></div>',
        "**Linux**\n\na\n\n**Windows**\n\nb",
    ),
    "tabs by id": (
        '<div role="tablist"><button aria-controls="y">Y</button><button aria-controls="x">X</button></div>'
        '<p>Then</p><div id="x" class="hidden">a</div><div id="y">b</div>',
        "Then\n\n**X**\n\na\n\n**Y**\n\nb",
    ),
    "tabs of radio buttons": (
        '<div class="tabs"><input type="radio"><label>npm</label><input type="radio"><label>pnpm</label></div>'
        '<div><div class="language-sh"><pre>a</pre></div><div><pre>b</pre></div></div>',
        "**npm**\n\n```sh\na\n```\n\n**pnpm**\n\n```\nb\n```",
    ),
    "tabs in a nav": (
        '<nav><div role="tablist"><button role="tab">A</button><button role="tab">B</button></div></nav>'
        '<div role="tabpanel">a</div><div role="tabpanel" hidden>b</div>',
        "**A**\n\na\n\n**B**\n\nb",
    ),
    "tab without a panel": (
        '<div role="tablist"><button role="tab">A</button><button role="tab">B</button></div>'
        '<div role="tabpanel" hidden></div><div role="tabpanel">b</div>',
        "**B**\n\nb",
    ),
    "tabs that match no panels": (
        '<div class="tabs"><label>npm</label><label>pnpm</label></div><pre>a</pre>',
        "npm pnpm\n\n```\na\n```",
    ),
    "tabs with one panel": (
        '<div><button role="tab">X</button><button role="tab" aria-selected="true">Y</button></div><pre>b</pre>',
        "X Y (shown)\n\n```\nb\n```",
    ),
    "changes in attributes": (
        '<pre><span data-line data-diff="remove">a</span><span data-line data-diff="add">b</span></pre>',
        "```\n-a\n+b\n```",
    ),
    "tex without delimiters": (
        r'<span class="math">\frac{a}{b}*c*</span> <i data-tex="a_1"></i> <img alt="\sqrt{2}"> <img class="math">',
        r"$\frac{a}{b}*c*$ $a_1$ $\sqrt{2}$ [formula]",
    ),
    "changed lines": (
        '<pre><span class="line diff remove">a</span>\n<span class="line diff add">b</span>\n'
        '<span class="line inserted">+c</span></pre>',
        "```\n-a\n+b\n+c\n```",
    ),
    "changed lines in blocks": (
        '<pre data-language="js"><div class="del"><div class="gutter">1</div><div>a</div></div>'
        '<div data-diff="ins" class="ins"><div class="gutter">2</div><div>b</div></div></pre>',
        "```js\n-a\n+b\n```",
    ),
    "code in a div": ('<div class="code-block" data-lang="yaml">a:\n  b: 1\n</div>', "```yaml\na:\n  b: 1\n```"),
    "preformatted div": ('<div style="white-space: pre"><div>a</div><div> b</div></div>', "```\na\n b\n```"),
    "code as list items": ("<pre><ol><li>a\n</li>\n<li></li>\n<li> b</li></ol></pre>", "```\na\n\n b\n```"),
    "tex in the text": (
        r"<p>So \(a*b*c\), \[\{x\}_{n} \\ z\] and $\{a\}$ cost $5 or *$6*.",
        r"So \(a*b*c\), \[\{x\}_{n} \\ z\] and $\{a\}$ cost $5 or \*$6\*.",
    ),
    "markup in tex": (r'<span class="math">\(a&lt;b [c](d)\)</span>', "$a< b [c] (d)$"),
    "tex in an attribute": (
        r'<span data-math="\frac{w}{n}"><span class="katex"><span class="katex-html">nw</span></span></span>',
        r"$\frac{w}{n}$",
    ),
    "formula as a cell": (
        r'<table><tr><th>a<th>b<tr><td class="math">\(x\)<td>c</table>',
        "| a | b |\n| --- | --- |\n| $x$ | c |",
    ),
    "tex as code": (r'<pre><code class="language-latex">\[x\]</code></pre>', "```latex\n\\[x\\]\n```"),
    "tex in an image": ('<img class="latex" alt="a_1" src="f.png">', "$a_1$"),
    "formula without a source": (
        '<span class="katex"><span class="katex-html">nw</span></span> <mjx-container><svg/></mjx-container>',
        "[formula] [formula]",
    ),
    "side note": (
        '<p>Rent rose.<span class="footnote">1<span class="footnote-text" hidden>By four pounds.</span></span></p>',
        "Rent rose.1 (By four pounds.)",
    ),
    "lettered list": ('<ol type="a" start="2"><li>x<li>y</ol>', "2. x\n3. y"),
    "task in a label": ('<ul><li><label class="task-control"><input type=checkbox></label>a</ul>', "- [ ] a"),
    "drawn ticks": (
        '<table><tr><th>a<th>b<tr><td><svg class="lucide-x"/><td><svg><title>Yes</title></svg>'
        '<tr><td><svg><path d="M1"/></svg><td><svg><path d="M2"/></svg><tr><td><svg><use href="#check"/></svg>'
        '<td><svg><path d="M1"/></svg></table>',
        "| a | b |\n| --- | --- |\n| ✗ | Yes |\n| (icon) | (icon) |\n| ✓ | (icon) |",
    ),
    "button in a heading": (
        "<h2>Use<button>Copy link</button></h2><h3><button>Why</button></h3>a",
        "## Use\n\n### Why\n\na",
    ),
    "heading left open": (f"<h2>Use<p>{PROSE}", f"## Use\n\n{PROSE.strip()}"),
    "embeds": (
        '<iframe title="Pruning" src="/v"></iframe><video src="/w">No video</video>'
        '<iframe src="/tracker" height="1"></iframe>',
        "[Pruning](http://h/v) [video](http://h/w)",
    ),
    "frames": (
        '<frameset><frame src="/a" name="menu"><frame src="/b"></frameset>',
        "[menu](http://h/a) [frame](http://h/b)",
    ),
    "lazy images": (
        '<img alt="A plan" src="data:," data-src="/b"><noscript><img alt="A plan" src="/b"></noscript>',
        "![A plan](http://h/b)",
    ),
    "ticks in a list": (
        '<ul><li><i class="fa fa-check"></i>a<li><svg aria-hidden="true" class="lucide-x"></svg>b'
        '<li>c<button><i class="fa fa-times"></i></button></ul>',
        "- ✓ a\n- ✗ b\n- c",
    ),
    "icons that are no ticks": (
        '<ul><li><i class="bi-twitter-x"></i>a<li><i class="fa-calendar-check"></i>b<li><img src="/red-cross.png">c'
        '<li><svg class="lucide-check opacity-0"></svg>d</ul><div>e<span><i class="fa-times"></i></span></div>',
        "- a\n- b\n- c\n- d\n\ne",
    ),
    "box after its words": ("<ul><li>a <input type=checkbox checked></ul>", "- a [x]"),
    "per cent in a formula": (
        '<math><mn>5</mn><mo>%</mo><mi>P</mi></math> <i data-tex="20% a"></i> <img src="/latex.php?latex=a+%2B+b">',
        "[formula] $20% a$ [formula]",
    ),
    "table by roles": (
        '<div role="table"><div role="row"><b role="columnheader">a</b><b role="columnheader">b</b></div>'
        '<div role="rowgroup"><div role="row"><div role="cell">c</div><div role="cell">'
        '<svg aria-hidden="true" class="lucide-check"></svg></div></div></div></div>',
        "a\n\nb\n\nc",
    ),
    "box that opens a side note": (
        '<p>So<input type="checkbox"><span class="sidenote">By four pounds.</span>',
        "So (By four pounds.)",
    ),
    "note as a custom element": ("<p>So<d-footnote>By four pounds.</d-footnote>", "So (By four pounds.)"),
    "footnote mark that is not raised": ('25<a class="footnote-anchor" href="#f">1</a> in all', "25^1 in all"),
    "icon in a sentence": ('Press <img src="/g" alt="Settings">.', "Press ![Settings](http://h/g)."),
    "type of a parameter": (
        '<dl><dt><b>n</b><span class="classifier">int</span><dd>a</dl>',
        "**n (int)**\n\na",
    ),
    "question as a button": ('<dl><dt><button id="disclosure-button-1">Why?</button><dd>a</dl>', "**Why?**\n\na"),
    "tex in an image's address": (
        '<img src="/svg.latex?x%5E2"> <img src="/quicklatex.com-1.png" alt="\\pi"> <img src="/gloves-latex?w=1">',
        "[formula] $\\pi$",
    ),
    "comments in tex": ('<script type="math/tex">% <![CDATA[\na % b\n+ 5\\% %]]></script>', "$a + 5\\%$"),
    "tooltips in code": (
        '<pre><span class="line">a <span><div class="v-popper"><span class="twoslash-popup-container">x</span>b</div>'
        '</span> c</span></pre><div class="fragment"><div class="line"> d</div>'
        '<div><div class="ttname">x</div></div></div>',
        "```\na b c\n```\n\n```\n d\n```",
    ),
    "lines with ids": (
        "<pre><span id=a>a</span><span id=b>b</span> + <span id=c>c</span><span id=d>d</span></pre>",
        "```\na\nb + cd\n```",
    ),
    "code with breaks": ("<div><code>a<br>&nbsp;b</code></div>", "```\na\n b\n```"),
    "languages": (
        '<div class="mw-highlight-lang-c"><pre>a</pre></div><pre><code class="hljs python">b</code></pre>'
        '<pre language="go">c</pre><div lang="de"><pre class="lang-auto">d</pre></div>',
        "```c\na\n```\n\n```python\nb\n```\n\n```go\nc\n```\n\n```\nd\n```",
    ),
    "tabs and panels in lists": (
        '<div class="tablist"><ul><li>X<li>Y</ul></div><ul><li>a<li>b</ul><p>c',
        "- **X**\n\n  a\n- **Y**\n\n  b\n\nc",
    ),
    "nothing": ("<!-- -->", ""),
}


@cases("name", MARKUP)
def test_markup_becomes_exact_markdown(name):
    html, markdown = MARKUP[name]
    assert html_to_markdown(html, "http://h/d/p") == markdown


POSTS = "".join(
    f'<div class="comment"><div class="author"><a href="/u">Keep{name}</a></div><p>{PROSE}</div>'
    for name in ("Ann", "Bo", "Ann")
)
TEASERS = '<div><h3><a href="/x">Clutter</a></h3><p>A line about it, which goes on for some words.</p></div>' * 3


TWIN = f"<div><h2>Keep</h2><p>{PROSE}</p></div>"


SELECTION = {
    "chrome": f"<nav>{LINKS}</nav><p>Keep {PROSE}<footer>Clutter {PROSE}</footer><div id=cookie-box>Clutter</div>",
    "short page": f"<nav>Clutter {PROSE}</nav><main>Keep</main><footer>Clutter</footer>",
    "named clutter": f'<p>Keep {PROSE}</p><div class="relatedPosts">{TEASERS}</div><aside>{TEASERS}</aside>',
    "most read": f'<p>Keep {PROSE}</p><div class="most-read">{TEASERS}</div>',
    "link list": f"<p>Keep {PROSE * 3}</p><div><ul>{LINKS}</ul></div>",
    "list that the text leads to": f'<p>{PROSE}</p><ul><li><a href="/a">Keep</a></ul>',
    "table of contents": f'<div><p>{PROSE}</div><div class="toc"><dl>{LINKS.replace("Clutter", "Keep")}</dl></div>',
    "index of a manual": f"<div class=a><p>{PROSE}</div><div><ul>{'<li><a href=a.html>Keep up</a>' * 20}</div>",
    "plug amid the news": f'{json_ld({"@type": "NewsArticle"})}{STORY}<p>See: <a href="/x">Clutter of other news</a>',
    "link amid a post": f'{POST}{STORY}<p>See: <a href="/x">Keep the other post</a>',
    "contents as navigation": f'<h1>Keep</h1><nav role="doc-toc"><ul>{LINKS.replace("Clutter", "Keep")}</ul></nav>',
    "contents of this page": f'<p>{PROSE}</p><div class="toc"><ul><li><a href="#a">Clutter</a></ul></div>',
    "unlucky wrapper": f'<div class="sidebar-layout"><form><p>Keep {PROSE}</form></div><p class="share">Clutter',
    "wrapper named footer": f'<h1>Keep</h1><div class="bodyAndFooter"><p>Keep {PROSE}</div>',
    "topical id": f'<p>{PROSE}</p><section id="cookies"><h2>Cookies</h2><p>Keep</section>',
    "topical ids": f'<p>{PROSE}</p><dl><dt id="a.login">Keep</dl><div class=section id=comments><h2>Comments</h2>Keep',
    "cookies to eat": f'<title>Cookie</title><p>{PROSE}</p><div class="cookie-recipe">Keep</div>',
    "around the story": f'<article><h2>Keep</h2><div class="intro">Keep {PROSE[:50]}</div>'
    f'<div class="entry-content"><p>{PROSE * 9}</div><div class="rest"><p>Keep {PROSE}</div></article><p>Clutter',
    "price": f'<main><div><h1>Kettle</h1><span>Keep</span></div><div class="text"><p>{PROSE * 9}</div></main>',
    "short answer": f'<link rel=canonical href=/forum/1><div class="p"><p>{PROSE * 9}</div><div class="p">Keep</div>',
    "question above many answers": '<link rel=canonical href=/questions/1><h1>Keep</h1><div><div class="question">'
    f'Keep {PROSE[:60]} <a href="/users/1">Keep and a name</a></div><div><h1>A</h1><p>{PROSE * 30}</div></div>',
    "downloads": f'<p>{PROSE}</p><h2>Files</h2><div><ul><li><a href="/a">Keep</a></ul></div>',
    "same steps": f"<p>{PROSE}</p>" + f"<h2>System</h2><ul><li>Keep {PROSE}</ul>" * 2,
    "order form": f"<p>{PROSE}</p><form><p>Keep $39</p><button>Clutter</button></form><form>Clutter</form>",
    "names of topics": f"<p>{PROSE}</p><div id=pagination>Keep</div><div class=signature>Keep</div><aside>Keep</aside>",
    "topical class": f'<p>{PROSE}</p><div class="post tag-cookies">Keep</div>',
    "named link in a sentence": f'<div>{PROSE}<a class="popup" href="/x">Keep</a></div>',
    "ingredients": f'<aside class="recipe-ingredients"><ul><li><a href="/f">Keep</a>, 1 kg</ul></aside><p>{PROSE}',
    "spelt-out link": f'<p>{PROSE}</p><div><a href="http://h/x">http://h/x/Keep</a></div>',
    "comments that dwarf the post": "<p>Keep</p>"
    + "".join(f'<div class="comment">Keep {n} {PROSE}</div>' for n in range(3)),
    "note": f'<p>{PROSE}</p><aside class="note">Keep</aside>',
    "lead": f"<div><h1>Keep</h1><p>Keep {PROSE[:110]}</div><div class=a><p>{PROSE * 9}</div><div>Clutter</div>",
    "paragraph beside a long part": f"<p>Keep</p><div><p>{PROSE * 50}</div><h2>Keep</h2>",
    "marketing copy": f'<p>{PROSE}</p><p class="hero-copy">Keep</p><p class="hidden md:block">Keep</p>',
    "sections": f"<section><p>Keep {PROSE}</section><section><p>Keep {PROSE * 9}</section>",
    "comments under an article": f'<article><p>Keep {PROSE}</article><div id="comments"><p>Clutter {PROSE}</div>',
    "teasers": f"<div><p>Keep {PROSE * 3}</div><div>{TEASERS}</div>",
    "picks before the text": f"<div>{TEASERS.replace('Clutter', 'Keep')}</div><p>{PROSE * 3}</p>",
    "thread by its own address": f'<link rel="canonical" href="http://h/threads/1">{POSTS}',
    "list under a site's own label": f'<p>Keep {PROSE}</p><h2>Related posts</h2><ul><li><a href="/a">Clutter</a></ul>',
    "list under the text's heading": f'<p>Keep {PROSE}</p><h2>Related work</h2><ul><li><a href="/a">Keep</a></ul>',
    "credit beside a caption": f"<p>{PROSE}</p><figure><p>Keep</p><p>© Clutter</p></figure>",
    "title like a label": f"<h1>© Keep</h1><p>{PROSE}</p>",
    "listing": f"<h1>Keep</h1><div>{TEASERS.replace('Clutter', 'Keep')}</div>",
    "thread": f'<script type="application/ld+json">{{"@type": "DiscussionForumPosting"}}</script>{POSTS}',
    "thread in noscript": f'<div id="app"></div><noscript><h1>Keep</h1><p>Keep {PROSE}</noscript>',
    "unveiled page": f'<nav>Clutter</nav><div style="display:none"><h1>Keep</h1><p>{PROSE}</div>',
    "long hidden text": f"<h1>Keep</h1><p>Keep</p><div hidden>Clutter {PROSE * 3}</div>",
    "accordion": f'<p>{PROSE}</p><div class="faq-item"><button>Keep?</button><div hidden>Keep</div></div>',
    "teasers that dwarf a story": f"{POST}<div><h1>Keep</h1><div>{STORY}</div></div><div>{TEASERS * 40}</div>",
    "teasers under an introduction": f"{POST}<h1>Keep</h1><p>{PROSE}</p><div>{TEASERS.replace('Clutter', 'Keep') * 9}",
    "around a story": f"{POST}<title>Why the tides turn | Sea</title><div>Clutter</div><div><h2>Why the tides turn</h2>"
    f"<div><p>Keep {PROSE[:60]}</div><div class=a>{STORY}<figure><figcaption>Keep</figure></div>"
    f"<div class=b><p>Clutter {PROSE[:250]}</div></div>",
    "sections after a long one": f"{POST}<h1>Keep</h1><section>{STORY * 3}</section><section>Keep {PROSE}</section>",
    "text after a long part": f"<title>Tides</title><h1>Tides</h1><div>{STORY}</div><h2>Keep</h2><p>Keep",
    "dates within a story": f'{POST}<meta name=date content=2026>{STORY}<div><p class="date">Keep</p>{PROSE}</div>',
    "byline that it doesn't": f'{POST}<p class="byline">Keep</p>{STORY}',
    "story with a thread's word": '<link rel=canonical href="/open-thread">'
    f"<article>{STORY}</article><div id=comments><p>Clutter {PROSE}</div>",
    "terms that dwarf the main part": f"<main><h1>Keep</h1>{STORY}</main><div><p>Clutter {PROSE * 40}</div>",
    "text after a story": f"{POST}<div>{STORY}</div><p>Keep<div><b>Keep</b><p>{PROSE[:160]}</div>",
    "teasers that are the page": POST
    + "".join(f"<div><h3><a href=/x>Keep {n}</a></h3>{PROSE[:200]}<br></div>" for n in range(3))
    + f"<div>{TEASERS.replace('Clutter', 'Keep')}</div>",
    "cards that are one run of text": f"{POST}<div>{f'<p>{PROSE[:200]}<b><a href=/x>Keep this headline</a></b>' * 6}"
    f"</div><div>{TEASERS.replace('Clutter', 'Keep')}</div>",
    "rows with links after a story": f"{POST}<div>{STORY}</div><table><tbody>"
    f"{'<tr><td><a href=/x>Keep this company</a><td>Keep its figures for the year' * 3}</table>",
    "short section of a manual": f"{POST}<div>{STORY}<pre>Keep</pre></div><p>Keep<div><h2>Keep</h2><p>Keep</div>",
    "later part of a body": f'<article><h1>Keep</h1><div><div class="part a">{STORY * 3}</div>'
    '<div class="part b">Keep</div><div class="other">Clutter</div></div></article>',
    "panel beside a long one": '<div class="tabs"><a href="#a">Keep</a><a href="#b">Keep</a></div>'
    f'<div><div id="a" class="on">{STORY * 3}</div><div id="b">Keep</div></div>',
    "paragraph above the title": f"<title>The spring tides of May</title><div>Clutter</div><p>Keep {PROSE[:200]}</p>"
    f"<h2>The spring tides of May</h2>{STORY}",
    "class that tells a state": f'{STORY}<div class="sidebar-enabled">Keep</div><div class="sidebar">Clutter</div>',
    "short sections after a story": f"{POST}<div>{STORY}</div><p>Keep<div><h2>Keep</h2><ol><li>Keep</ol></div>"
    "<div><details>Keep</details></div><div><figure>Keep</figure></div>",
    "short part of a story": f'{POST}<div class="text">{STORY}</div><p>Keep<div class="text"><p>Keep</div>',
    "sentence after a story": f"{POST}<div>{STORY}</div>Call <b>Keep</b> before it is too late.",
    "collapsed callouts": f'{STORY}<div class="note dropdown">Keep</div><details class="sd-dropdown">Keep</details>'
    '<div class="dropdown">Clutter</div>',
    "sidebar that is a note": f'<article>{STORY}<aside class="sidebar"><p class="sidebar-title">Keep</aside></article>',
    "status in a badge": f'{STORY}<ul><li><a href="/a">Keep</a> <span class="badge">Keep</span></ul>',
    "footnote that is a link": f'{STORY}<section class="footnotes"><ol><li><a href="/x">Keep</a></ol></section>',
    "escaped markup": f"<p>{PROSE}</p><noscript>&lt;img src=Clutter {PROSE}&gt;</noscript>",
    "notes beside the article": f"<article>{STORY}</article><div>Clutter<ol class=footnotes><li>Keep this note</div>",
    "callout": f'<p>{PROSE}</p><aside class="aside--danger"><p aria-hidden="true">Keep</p>'
    '<div hidden>See <a href="/x">Keep and its rules</a></div></aside>',
    "disclaimer": f'<article><div class="entry-content">{STORY * 3}</div><div class="disclaimer">Keep</div></article>',
    "opening with links": f'<article><h1>Keep</h1><div><p>Keep {PROSE[:90]} <a href="/a">{PROSE[:70]}</a></div>'
    f"<div class=rest>{STORY * 3}</div></article>",
    "nested list of links": f'{STORY}<ul><li>Keep<ul><li><a href="/a">Keep this link</a></ul></ul>',
    "names of methods": f'{STORY}<div><div><code><a href="#a">Keep</a>()</code></div><div>Keep</div></div>',
    "post named comment": f'<h1>Keep</h1><div class="comment-piece">{STORY}</div><div>{PROSE}</div>',
    "heading of an unlucky class": f'<p>{PROSE}</p><h2 class="stickyNavbar">Keep</h2><p>a',
    "tags in an article's header": "<article><header><h2>Keep</h2><time>Keep</time>"
    + '<a href="/t">On the sea and its tides</a> ' * 6
    + f"</header>{STORY}</article>",
    "numbered side note": f'<div>{STORY}<aside><sup>1</sup> Keep, as <a href="/a">Ann</a> says.</aside></div>'
    '<aside>Clutter, as <a href="/a">Ann</a> says.</aside>',
    "body that a script shows": f'<h1>Keep</h1><div style="visibility: hidden"><p>Keep {PROSE}</div>',
    "menu in a header": f"<header><p>Clutter<ul>{LINKS}</ul></header><p>Keep",
    "title in a header of links": f"<header><h1>Keep</h1><nav>{LINKS}</nav></header><p>Keep",
    "menu that opens in a comment": f"<!-- <nav> --><div class=nav>{LINKS}</div></nav><p>Keep {PROSE}",
}


@cases("name", SELECTION)
def test_content_is_kept_and_clutter_is_not(name):
    markdown = html_to_markdown(SELECTION[name], "http://h/p")
    assert markdown.count("Keep") == re.sub("<title>.*?</title>", "", SELECTION[name]).count("Keep")
    assert "Clutter" not in markdown


def test_thread_keeps_signed_posts():
    sign = '<div class="post-signature"><a href="/users/1">Ann</a></div>'
    markdown = html_to_markdown(f"<div><p>{PROSE}</p>{sign}</div><div><p>Yes.</p>{sign}</div>", "http://forum.example/")
    name = "[Ann](http://forum.example/users/1)"
    assert markdown.split("\n\n") == [PROSE.strip(), name, "Yes.", name]


def test_thread_keeps_plain_names_and_previews_of_code():
    writer = '<div class="author"><div class="username">guest</div><p><a href="/p/1">1 May 2020</a></div>'
    preview = '<aside><a href="/a.py">a.py</a><pre>x = 1</pre></aside>'
    markdown = html_to_markdown(f"{writer}<p>{PROSE}</p>{preview}", "http://forum.example/")
    assert markdown.startswith("guest\n\n[1 May 2020]")
    assert markdown.endswith("```\nx = 1\n```")


def test_twin_for_another_screen_is_read_once():
    assert html_to_markdown(f"<p>{PROSE}</p>{TWIN}{TWIN}").count("Keep") == 1


@cases(
    "opening",
    ["<div>", "<p><span>", "<blockquote>", "<ul><li>", "<table><tr><td>", "<b>", "<a href=x><div>", "<dl><dd>"],
)
def test_deep_nesting_keeps_every_word_in_order(opening):
    markdown = html_to_markdown("".join(f"{opening}w{number} " for number in range(3000)))
    assert re.findall(r"w(\d+)", markdown) == list(map(str, range(3000)))
    assert len(markdown) < 300_000


def test_large_page_of_unclosed_tags_is_read():
    html = "".join(f"<font>w{number} {PROSE}" for number in range(4000))
    assert len(re.findall(r"w\d+", html_to_markdown(html))) == 4000


def test_page_built_to_be_slow_is_finished_or_refused():
    assert html_to_markdown(f"<p {' '.join(f'a{number}=1' for number in range(100_000))}>text") == "text"
    assert html_to_markdown(f"<p>{PROSE}<p><b>©</b>{' ' * 400_000}\na") == PROSE.strip()
    assert html_to_markdown(f"{json_ld(*[{}] * 3_000_000)}a") == "a"
    with pytest.raises(Failure, match="nested too deeply"):
        html_to_markdown("<div>" * 100_000 + "</b>" * 100_000)
    with pytest.raises(Failure, match="many times its size"):
        html_to_markdown(f'<base href="http://h/{"b" * 8000}/">' + "<a href=x>a</a> b" * 5000)


def tag_soup(rng):
    tags = sorted(
        {*searxng_mcp.TAG_MARKS, *searxng_mcp.UNSEEN_TAGS, *searxng_mcp.INLINE_WRITERS, "span", "time", "msup"}
    )
    attributes = ["", "", "hidden", "href=//[", "href=/x", "class=nav", "class=math", "id=a", "colspan=0", "rowspan=3"]
    attributes += ["type=application/ld+json", "type=math/tex", "start=-1", "alt='a b' src=x", "aria-controls"]
    attributes += ["role=table", "role=cell", "role=checkbox", "id=S:1", "id=B:1", "class=badge", "class=tab"]
    texts = ["a b", " ", "\n", "\0", "*", "`", "|", "[", "&#1;", "\\", "{}", PROSE]
    return "".join(
        rng.choice([f"<{rng.choice(tags)} {rng.choice(attributes)}>", f"</{rng.choice(tags)}>", rng.choice(texts)])
        for _ in range(rng.randrange(150))
    )


def test_any_tag_soup_converts():
    rng = random.Random(1)
    for _ in range(1500):
        assert "\0" not in html_to_markdown(tag_soup(rng), "http://h/")


def test_paragraphs_read_back_as_the_same_text_in_commonmark():
    parser = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable(["table", "strikethrough"])
    marks = [*"#*_`~[]()<>!|-+=&;:\\.1a  ", "word", "amp", "---", "```", "http://", "my_name", "__"]
    rng = random.Random(2)
    for _ in range(1500):
        texts = [" ".join("".join(rng.choices(marks, k=rng.randrange(1, 9))).split()) or "a" for _ in range(4)]
        a, b, c, d = map(searxng_mcp.escape_html, texts)
        inline = rng.choice(["b", "i", "code", "a href=/x", "span"])
        markdown = html_to_markdown(
            f"<p>{a}<br>{b}</p><p>word <{inline}>{c}</{inline.split()[0]}> {d}</p>", "http://h/"
        )
        tokens = parser.parse(markdown)
        assert [token.type for token in tokens[::3]] == ["paragraph_open"] * 2, markdown
        read = [
            "".join(part.content or "\n" * ("break" in part.type) for part in token.children) for token in tokens[1::3]
        ]
        assert read == [f"{texts[0]}\n{texts[1]}", f"word {texts[2]} {texts[3]}"], markdown


def convert(html, **options):
    return searxng_mcp.convert_html(html, "http://h/d/p", **options)


PLACES = {
    "heading": ("<h2 id=x>Here</h2>", "## Here"),
    "section": ("<section id=x><span id=y></span><h2>Here</h2><p>b</section>", "## Here"),
    "empty anchor before a heading": ("<p>a <a name=x></a><h2>Here</h2>", "## Here"),
    "permalink in a heading": ('<h2>Here<a class="headerlink" id=x href="#x">¶</a></h2><p>b', "## Here"),
    "word in a paragraph": ("<p>Here is <b id=x>one</b></p>", "Here is **one**"),
    "line after a break": ("<font>a<br><br><a href=/a>b<br>c</a><br><a name=x></a>Here<br>d</font>", "Here  "),
    "item": ("<ul><li>a<ol><li>b<li id=x>Here</ol></ul>", "  2. Here"),
    "before the first item": ("<ol><a name=x></a><li>Here</ol>", "1. Here"),
    "quoted": ("<blockquote><p>a<p id=x>Here</blockquote>", "> Here"),
    "row": ("<table><tr><th>a<th>b<tr><td><td><tr><td>c<br>d<td>e<tr id=x><td>Here<td>f</table>", "| Here | f |"),
    "cell": ("<table><tr><th>a<td>b<tr><th>Here<td><code id=x>f</code></table>", "| Here | `f` |"),
    "line of code": ("<pre>\na\n\n<span id=x>Here</span>\nb</pre>", "Here"),
    "term": ("<dl><dt>a<dd>b<dt><a name=x></a>Here<dd>c</dl>", "**Here**"),
    "in a formula": ("<div class=math><span id=x></span>\\[Here\\]</div>", "$Here$"),
    "first of two": ("<p id=x>Here<p id=x>b", "Here"),
}


@cases("name", PLACES)
def test_anchor_leads_to_the_start_of_its_line(name):
    html, line = PLACES[name]
    page = convert(f"<p>{PROSE}</p>{html}").document
    assert page.text[page.anchors["x"] - 1 :].split("\n")[:2] == ["", line]


def test_ids_of_wrappers_are_anchors_and_those_of_text_left_out_are_omitted():
    html = f"<nav id=menu><p id=item>Menu</nav><div><a name=top></a></div><div id=page><main>{ARTICLE}</main></div>"
    assert (convert(html).document.anchors, convert(html).omitted) == ({"top": 0, "page": 0}, {"menu", "item"})
    assert convert(html, full_page=True).document.anchors == {"menu": 0, "item": 0, "top": 6, "page": 6}


def test_long_menu_keeps_its_ids_and_its_link_to_the_next_page():
    assert convert(f'<nav id="menu">{LINKS}</nav>{ARTICLE}').omitted == {"menu"}
    assert convert(f'<nav>{LINKS}<a rel=next href="/2">2</a></nav>{ARTICLE}').facts.next_page == "http://h/2"


def test_full_page_loses_no_text_that_is_shown():
    html = f"<nav>{LINKS}</nav><p>a<svg><path d=M1><text>b</text><p>c</p><textarea>d\n e</textarea><select><option>f"
    assert convert(html, full_page=True).document.text.endswith("(http://h/19)\n\na\n\nb\n\nc\n\n```\nd\n e\n```\n\nf")


def test_classes_left_out_take_their_footnotes_with_them():
    html = '<p>a<sup><a href="#n">1</a></sup></p><div class="refs"><p id="n">A long note</p></div>'
    assert convert(html, full_page=True).document.text == "a^1\n\nA long note"
    assert convert(html, full_page=True, without=frozenset({"refs"})).document.text == "a^1"


def test_converted_page_is_freed_without_a_collection():
    gc.collect()
    gc.disable()
    try:
        convert(f"<nav>{LINKS}</nav>{ARTICLE}" + "".join(html for html, _ in MARKUP.values()))
        assert not [each for each in gc.get_objects() if isinstance(each, searxng_mcp.Node)]
    finally:
        gc.enable()


ENTRIES = {
    "terms that share a definition": (
        "<dl><dt>-S&lt;s><dt>--pick<dd>a<dd>b<dt>-s<dd>c</dl><p>d",
        {
            "-S<s>": "**-S\\<s>**\n\n**--pick**\n\na\n\nb",
            "--pick": "**-S\\<s>**\n\n**--pick**\n\na\n\nb",
            "-s": "**-s**\n\nc",
        },
    ),
    "nested": (
        "<dl><div><dt id=c>C<dd>a<dl><dt id=m>m()<dd>b</dl>c</div></dl>",
        {"C": "## C\n\na\n\n### m()\n\nb\n\nc", "m()": "### m()\n\nb"},
    ),
    "rows": (
        "<table><tr><th>Name<th>Use<tr><td><code>a_b</code><td>c<tr><td>d<td>e</table>",
        {"a_b": "| `a_b` | c |", "d": "| d | e |"},
    ),
    "rows of one cell": (
        "<table><tr><th>Function<tr><td><p>f ( x )<p>Does.<tr><td><p>g<p>Too.</table>",
        {"f ( x )": "f ( x )\n\nDoes.", "g": "g\n\nToo."},
    ),
    "layout": ("<table><tr><td>a<tr><td>b</table>", {}),
}


@cases("name", ENTRIES)
def test_entry_spans_a_term_and_its_definition(name):
    html, entries = ENTRIES[name]
    page = convert(html).document
    assert {entry.title: page.text[entry.start : entry.end] for entry in page.entries} == entries


def nested_places(rng, numbers, depth=0):
    """Sound markup, in which the element with the id n7 begins with the word n7."""
    inline = ["b", "span", "code", "a href=/x", "s"]
    blocks = ["div", "blockquote", "ul><li", "ol><li>a<li", "dl><dt>t<dd", "table><tr><th>a<th>b<tr><td>c<td"]
    html = ""
    for _ in range(rng.randrange(1, 4)):
        name = f"n{next(numbers)}"
        tags = rng.choice([*inline, *blocks, "p", "h2", "pre"])
        inner = nested_places(rng, numbers, depth + 1) if tags in blocks and depth < 3 else ""
        ends = "".join(f"</{tag}>" for tag in reversed(re.findall(r"(?:^|<)(?!t[hdr]|dt|li)(\w+)", tags)))
        html += f"<{tags} id={name}>{name} {inner}{ends}" + rng.choice(["", " a ", "<br>", "<br><br>"])
    return html


def test_anchors_and_entries_fall_on_their_lines_in_any_nesting():
    rng = random.Random(3)
    for _ in range(500):
        html = nested_places(rng, iter(range(1000)))
        page = convert(html, full_page=True).document
        assert set(page.anchors) == set(re.findall(r"id=(\w+)", html))
        for name, offset in page.anchors.items():
            line = page.text[offset:].removeprefix("\n").split("\n")
            assert f"\n{page.text}"[offset] == "\n"
            assert re.search(rf"{name}(?!\d)", line[1] if line[0].endswith("```") else line[0]), html
        assert list(page.entries) == sorted(page.entries, key=lambda entry: entry.start)
        for entry in page.entries:
            assert entry.title in page.text[entry.start : entry.end].split("\n")[0], html
            assert f"{page.text}\n"[entry.end] == "\n"


IN_STOCK = {"price": 549, "availability": "https://schema.org/InStock"}
PRICES = {
    "one offer": (json_ld(product(IN_STOCK)), "549.00 USD, in stock"),
    "beside a used one": (
        json_ld(product({"price": 400, "itemCondition": "UsedCondition"}, IN_STOCK)),
        "549.00 USD, in stock",
    ),
    "range": (json_ld(product({"lowPrice": "9.5", "highPrice": "1,299.00"})), "9.50 to 1299.00 USD"),
    "variants": (
        json_ld({"@type": "ProductGroup", "hasVariant": [product({"price": 2}, name="S"), product({"price": 3})]}),
        "2.00 to 3.00 USD",
    ),
    "two currencies": (json_ld(product({"price": 5}, {"price": 700, "priceCurrency": "JPY"})), "5.00 USD"),
    "several products": (json_ld(product(IN_STOCK), product(IN_STOCK, name="Pot")), ""),
    "no amount": (json_ld(product({"price": "on request"})), ""),
    "meta": (
        '<meta property="product:price:amount" content="1.299,50"><meta property="product:price:currency" content=EUR>',
        "1299.50 EUR",
    ),
    "microdata": (
        "<b itemprop=price>£12</b><meta itemprop=priceCurrency content=GBP>"
        '<link itemprop=availability href="http://schema.org/OutOfStock">',
        "12.00 GBP, out of stock",
    ),
    "microdata of a list": ("<b itemprop=price>12</b><b itemprop=price>14</b>", ""),
}


@cases("name", PRICES)
def test_price_is_stated_for_one_product_only(name):
    html, price = PRICES[name]
    assert convert(html).facts.price == price


def test_json_ld_alone_gives_the_price():
    assert searxng_mcp.json_ld_facts(["{", json.dumps(product(IN_STOCK))]).price == "549.00 USD, in stock"


@cases(
    ("html", "url"),
    [
        ('<base href="/b/"><link rel="next" href="intro.html">', "http://h/b/intro.html"),
        ('<nav><a rel="nofollow next" href="?page=2">Next</a></nav>', "http://h/d/p?page=2"),
        (f'{POST}<a rel="next" href="/other-post/">Other</a>', ""),
        (f'{POST}<a rel="next" href="/other-post/">Other</a><link rel="next" href="/d/p/2/">', "http://h/d/p/2/"),
        ('<a rel="next" href="#">Next slide</a><a rel="next" href="javascript:go()">Next</a>', ""),
    ],
)
def test_next_page_is_of_this_page_and_not_the_next_post(html, url):
    assert convert(html + ARTICLE).facts.next_page == url


async def test_header_gives_title_url_reader_author_and_date(world, call):
    record = {"@graph": [{"@type": "Article", "author": [{"name": "Ann"}], "datePublished": "2026-03-04T05:06:07Z"}]}
    world.site.serve("/old", "", 301, location="/new")
    world.site.serve("/new", f'<script type="application/ld+json">{json.dumps(record)}</script>{ARTICLE}')
    text = await call.ok("read_url", url="http://site.example/old")
    assert text.startswith(
        "Title: Tides\nURL: http://site.example/new\nReader: local | Author: Ann | Published: 2026-03-04\n"
    )


async def test_full_page_skips_the_selection(world, call):
    world.site.serve("/", f"<nav>Menu</nav><p hidden>Secret</p>{ARTICLE}")
    assert "Menu" not in await call.ok("read_url", url="http://site.example/")
    assert body_of(await call.ok("read_url", url="http://site.example/", full_page=True)).startswith("Menu\n\n# How")
