#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11"
# dependencies = ["mcp>=2.2,<3", "httpx>=0.28.1,<1", "httpcore>=1.0.9,<2", "anyio>=4.10,<5", "lxml>=6"]
# ///
"""An MCP server that searches through your own SearXNG and reads URLs as Markdown.

The sections, in order. Each uses only names from those above it, and those above the cache are pure.

    Config            the settings, and the parsers that they share with tool arguments
    Errors            the failures that become an error result or an exit status
    HTML to Markdown  parse a page, select its main content, write CommonMark
    Page views        outline, section, paragraphs, passages for a question, paging
    Downloads         from bytes to a page: charsets, text, PDF, and what only looks like a page
    Cache             shared work, a cache bounded by size and age, services at rest
    Guarded HTTP      every request: address guard, proxies, redirects, size limit
    SearXNG           queries, replies in JSON and HTML, failover
    Site handlers     GitHub, Stack Exchange, Wikipedia, arXiv
    Reader tiers      markdown.new, Jina and the local reader, and the race between them
    Tools             the table of tools and parameters, and their replies
    Transports        stdio and Streamable HTTP
    Command line      search, read, check and main()
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import codecs
import copy
import difflib
import hmac
import importlib.util
import io
import json
import logging
import math
import os
import re
import signal
import socket
import ssl
import sys
import time
import traceback
import unicodedata
import zlib
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime, timedelta
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property, lru_cache, partial
from heapq import nlargest
from html import escape as escape_html
from html import unescape
from http.client import responses
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from itertools import accumulate, chain, islice, pairwise, repeat, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast
from urllib.parse import quote, unquote, urlencode, urljoin

import anyio
import httpcore
import httpx
from lxml import etree

if TYPE_CHECKING:  # the SDK takes longer to import than a whole read from the command line
    from mcp.server import Server
    from starlette.types import ASGIApp, Receive, Scope, Send

__version__ = "0.1.0"

T = TypeVar("T")
Settings = TypeVar("Settings", "Config", "HttpConfig")
Json = Any
Network = IPv4Network | IPv6Network


# ---------------------------------------------------------------------------------------------------------------------
# Config
# ---------------------------------------------------------------------------------------------------------------------

MAX_QUERY_CHARS = 2_000
MAX_URL_CHARS = 8_192
MAX_URLS = 10
MAX_REDIRECTS = 10
MIN_REPLY_CHARS, MAX_REPLY_CHARS = 500, 1_000_000
MAX_CACHE_BYTES = 64_000_000
MAX_CALL_SECONDS = 50  # clients give up at 60
READER_NAMES = ("markdown.new", "jina", "local")
TOOL_NAMES = ("search", "read_url", "read_urls", "web_search", "search_news", "search_and_read", "get_content", "fetch")

ENCODED_PASSWORD = "with any comma, slash, ? or # in its password percent-encoded"

# A parser takes a value as a person or a model gave it. Its ValueError completes the sentence "NAME takes ...".
Parser = Callable[[Json], Any]


def sound(text: str) -> str:
    """One lone surrogate would fail a request, or end a stdio server in a reply."""
    return text.encode("utf-8", "replace").decode()


def text_of(value: Json, most: int = MAX_QUERY_CHARS) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or len(str(value)) > most:
        raise ValueError(f"text of at most {most:,} characters")
    return sound(str(value)).strip()


def whole(least: int, most: int) -> Parser:
    def parse(value: Json) -> int:
        digits = re.fullmatch(r"\+?(\d{1,12}|\d{1,3}(?:[,_]\d{3}){1,3})(?:\.0{1,2})?", str(value).strip())
        if not digits or not least <= (result := int(re.sub("[,_]", "", digits[1]))) <= most:
            raise ValueError(f"a whole number from {least:,} to {most:,}")
        return result

    return parse


def seconds(value: Json, *, per_second: int = 1, zero: bool = False) -> float:
    if not re.fullmatch(r"\d{0,9}\.?\d{1,9}", value) or not (zero or float(value)):
        raise ValueError(f"a number of {'milli' * (per_second > 1)}seconds{'' if zero else ' above 0'}")
    return float(value) / per_second


def choice(*names: str, **spellings: str) -> Parser:
    def parse(value: Json) -> str:
        name = str(value).strip().lower()
        if (name := spellings.get(name, name)) not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name

    return parse


def boolean(value: Json) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("true or false")
    return word in ("true", "1", "yes", "on")


def several(parse_item: Parser, separator: str = ",") -> Parser:
    def parse(value: Json) -> tuple[Any, ...]:
        if isinstance(value, str) and re.match(r"""\s*\[\s*["'\]]""", value):
            try:
                value = json.loads(value if '"' in value else value.replace("'", '"'))
            except (ValueError, RecursionError):
                raise ValueError("a list, and this is not a valid JSON array") from None
        items = value if isinstance(value, list) else re.split(separator, value) if isinstance(value, str) else [value]
        return tuple(dict.fromkeys(parse_item(item) for item in items if item is not None and str(item).strip()))

    return parse


def http_url(value: str, schemes: tuple[str, ...] = ("http", "https")) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(value.strip() if "://" in value else f"http://{value.strip()}")
        if url.scheme in schemes and url.host and "%" not in url.host and 0 < (url.port or 1) < 65536:
            return url
    raise ValueError(f"a URL that starts with {' or '.join(f'{scheme}://' for scheme in schemes)} and names a host")


def base_url(value: Json) -> httpx.URL:
    """A service's address, ending in a slash, and without the /search that people copy along with it."""
    try:
        url = http_url(text_of(value))
    except ValueError as error:
        raise ValueError(f"{error}, {ENCODED_PASSWORD}") from None
    if "@" in f"{url.path}{url.query!r}{url.fragment}":
        raise ValueError(f"a URL {ENCODED_PASSWORD}")
    path = url.raw_path.partition(b"?")[0].rstrip(b"/").removesuffix(b"/search")
    return url.copy_with(raw_path=path + b"/", fragment=None)


def proxy_url(value: str) -> httpx.URL:
    url = http_url(value.replace("socks://", "socks5://"), ("http", "https", "socks5", "socks5h"))
    if url.scheme.startswith("socks") and not importlib.util.find_spec("socksio"):
        raise ValueError("a SOCKS proxy only if socksio is installed: run uvx with `--with socksio`, or unset it")
    return url


def header_value(value: Json) -> str:
    if not isinstance(value, str | int) or not re.fullmatch(r"[ -~]*", str(value)):
        raise ValueError("one line of ASCII text")
    return str(value).strip()


def header_object(value: str) -> dict[str, str]:
    with suppress(ValueError, AttributeError):
        headers = {name: header_value(text) for name, text in json.loads(value).items()}
        if all(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.A) for name in headers):
            return headers
    raise ValueError('a JSON object of HTTP headers, like {"X-Api-Key": "..."}')


def network(value: Json) -> Network:
    try:
        return ip_network(text_of(value), strict=False)
    except ValueError:
        raise ValueError("networks in CIDR form, like 10.0.0.0/8") from None


def origin(value: Json) -> str:
    if not re.fullmatch(r"[a-z][\w+.-]*://[^/\s*]+/?", text := text_of(value).lower()):
        raise ValueError("origins, like https://chat.example.org")
    return re.sub(r"^(https:.*):443$|^(http:.*):80$", r"\1\2", text.rstrip("/"))  # as browsers send it


def exact_host(value: Json) -> str:
    if "*" in (text := text_of(value)).removesuffix(":*"):
        raise ValueError("whole host names, with no wildcard")
    return text


def existing_path(value: str) -> str:
    if not Path(value).exists():
        raise ValueError("a path that exists")
    return value


async def resolve_name(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(info[4][0]) for info in found]


def setting(default: T, about: str, *, secret: bool = False, **names: Parser) -> T:
    """A field that the environment sets. The first name is ours and wins; a secret also reads from NAME_FILE."""
    metadata = {"about": about, "names": names, "secret": secret}
    return field(default_factory=lambda: default, repr=not secret, metadata=metadata)


milliseconds = partial(seconds, per_second=1000)
reply_size = whole(MIN_REPLY_CHARS, MAX_REPLY_CHARS)


@dataclass(frozen=True)
class Config:
    # fmt: off
    instances: tuple[httpx.URL, ...] = setting(
        (httpx.URL("http://127.0.0.1:8888/"),), "SearXNG instances, tried in order", secret=True,
        SEARXNG_URL=several(base_url), SEARXNG_BASE_URL=several(base_url))
    search_headers: Mapping[str, str] = setting({}, "JSON headers for the first instance", secret=True,
        SEARXNG_HEADERS=header_object, SEARXNG_HEADERS_JSON=header_object)
    search_timeout_seconds: float = setting(25, "time for one instance to answer",
        SEARXNG_TIMEOUT_SECONDS=seconds, SEARXNG_TIMEOUT_MS=milliseconds)
    user_agent: str = setting(f"searxng-mcp/{__version__}", "sent with every request",
        SEARXNG_USER_AGENT=header_value)
    max_bytes: int = setting(25_000_000, "largest download, in bytes",
        SEARXNG_MAX_CONTENT_BYTES=whole(1, 10**10))
    readers: tuple[str, ...] = setting(READER_NAMES, "reader tiers, in order",
        SEARXNG_MCP_READERS=several(choice(*READER_NAMES)))
    read_timeout_seconds: float = setting(25, "time for one URL",
        SEARXNG_MCP_READ_TIMEOUT_SECONDS=seconds, FETCH_TIMEOUT_MS=milliseconds)
    max_parallel: int = setting(64, "downloads in flight",
        SEARXNG_MCP_MAX_PARALLEL=whole(1, 10_000))
    max_chars: int = setting(15_000, "default of max_chars",
        SEARXNG_MCP_MAX_CHARS=reply_size, FETCH_MAX_BYTES=reply_size)
    cache_seconds: float = setting(300, "life of cached results; 0 turns the cache off",
        SEARXNG_MCP_CACHE_SECONDS=partial(seconds, zero=True))
    allowed_networks: tuple[Network, ...] = setting((), "private CIDRs that may be read",
        SEARXNG_MCP_ALLOW_NETWORKS=several(network))
    tools: tuple[str, ...] = setting(TOOL_NAMES[:3], "tools to list",
        SEARXNG_MCP_TOOLS=several(choice(*TOOL_NAMES)))
    jina_key: str = setting("", "key for Jina Reader", secret=True,
        JINA_API_KEY=header_value)
    jina_url: httpx.URL = setting(httpx.URL("https://r.jina.ai/"), "address of Jina Reader",
        SEARXNG_MCP_JINA_URL=base_url)
    github_token: str = setting("", "token for GitHub's API", secret=True,
        SEARXNG_MCP_GITHUB_TOKEN=header_value)
    transport: str = setting("stdio", "stdio or http",
        SEARXNG_MCP_TRANSPORT=choice("stdio", "http"), SEARXNG_TRANSPORT=choice("stdio", "http"))
    http_proxy: httpx.URL | None = setting(None, "proxy for http URLs",
        HTTP_PROXY=proxy_url, http_proxy=proxy_url, ALL_PROXY=proxy_url, all_proxy=proxy_url)
    https_proxy: httpx.URL | None = setting(None, "proxy for https URLs",
        HTTPS_PROXY=proxy_url, https_proxy=proxy_url, ALL_PROXY=proxy_url, all_proxy=proxy_url)
    no_proxy: str = setting("", "hosts and CIDRs to reach directly",
        NO_PROXY=str.lower, no_proxy=str.lower)
    ca_file: str = setting("", "certificates to trust",
        SSL_CERT_FILE=existing_path, REQUESTS_CA_BUNDLE=existing_path)
    # fmt: on

    # Only code sets these, which is how tests and benchmarks keep everything on loopback.
    markdown_new_url: str = "https://markdown.new/"
    github_api_url: str = "https://api.github.com"
    github_raw_url: str = "https://raw.githubusercontent.com"
    stack_exchange_url: str = "https://api.stackexchange.com/2.3"
    wikipedia_url: str = "https://{language}.wikipedia.org"
    arxiv_url: str = "https://arxiv.org"
    head_start_seconds: float = 3  # that a reader, or a search hit, has before the next one starts beside it
    resolve: Callable[[str], Awaitable[list[str]]] = resolve_name
    backend: httpcore.AsyncNetworkBackend = field(default_factory=httpcore.AnyIOBackend)
    clock: Callable[[], float] = time.monotonic


@dataclass(frozen=True)
class HttpConfig:
    # fmt: off
    host: str = setting("127.0.0.1", "address to listen on",
        SEARXNG_MCP_HOST=str, SEARXNG_HOST=str, HTTP_BIND=str)
    port: int = setting(3009, "port to listen on; 0 picks a free one",
        SEARXNG_MCP_PORT=whole(0, 65535), SEARXNG_PORT=whole(0, 65535), HTTP_PORT=whole(0, 65535))
    token: str = setting("", "bearer token that clients send", secret=True,
        SEARXNG_MCP_TOKEN=header_value, HTTP_AUTH_TOKEN=header_value)
    allowed_hosts: tuple[str, ...] = setting((), "Host names behind a proxy",
        SEARXNG_MCP_ALLOWED_HOSTS=several(exact_host), HTTP_ALLOWED_HOSTS=several(exact_host))
    allowed_origins: tuple[str, ...] = setting((), "origins of browser clients",
        SEARXNG_MCP_ALLOWED_ORIGINS=several(origin), HTTP_ALLOWED_ORIGINS=several(origin))
    sessions: bool = setting(False, "stateful HTTP with streamed progress",
        SEARXNG_MCP_SESSIONS=boolean)
    # fmt: on


def variable(environ: Mapping[str, str], name: str, *, secret: bool) -> str:
    value = environ.get(name, "").strip()
    if not value and secret and (path := environ.get(f"{name}_FILE", "").strip()):
        with suppress(OSError, ValueError):
            value = Path(path).read_text(encoding="utf-8-sig").strip()
        if not value:
            raise ValueError(f"{name}_FILE takes the path of a readable UTF-8 file that is not empty.")
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", value)  # `docker --env-file` and cmd.exe leave the quotes on


def read_settings(kind: type[Settings], environ: Mapping[str, str]) -> Settings:
    """Raises a ValueError that names the variable, and never its value, which may be a secret."""
    values: dict[str, Any] = {}
    for row in fields(kind):
        for name, parse in row.metadata.get("names", {}).items():
            if row.name not in values and (text := variable(environ, name, secret=row.metadata["secret"])):
                try:
                    values[row.name] = parse(text)
                except ValueError as error:
                    raise ValueError(f"{name} takes {error}.") from None
                if values[row.name] == () != getattr(kind(), row.name):
                    raise ValueError(f"{name} takes at least one item.")
    return kind(**values)


# ---------------------------------------------------------------------------------------------------------------------
# Errors
# ---------------------------------------------------------------------------------------------------------------------


class Failure(Exception):
    """An expected failure. Its message gives the cause and what to do, and holds no secret."""


class BadArgument(Failure):
    """The caller's mistake, which no other instance or reader could mend."""


class Unavailable(Failure):
    """A whole service is failing, not one page, so it should be left alone for a while."""

    def __init__(self, message: str, rest_seconds: float = 60) -> None:
        super().__init__(message)
        self.rest_seconds = rest_seconds


# ---------------------------------------------------------------------------------------------------------------------
# HTML to Markdown
# ---------------------------------------------------------------------------------------------------------------------


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


HEADINGS = word_set("h1 h2 h3 h4 h5 h6")
BLOCKS = HEADINGS | word_set("""
    address article aside blockquote body caption center dd details dialog dir div dl dt fieldset figcaption figure
    footer form head header hgroup hr html legend li main menu nav noscript ol p pre section summary table tbody td
    tfoot th thead tr ul""")
# Never shown as text. libxml2 nests what follows <embed>, <source>, <track> and <wbr> inside them, so they are absent.
UNSEEN = word_set("""
    audio base canvas datalist iframe input link meta mjx-math noembed noframes rp script select style svg template
    textarea title video""")
TELLING = word_set("script time title")
TOO_DEEP = "its HTML is nested too deeply to read; try another source"
NO_ATTRS: Mapping[str, str] = {}  # faster than the mapping that lxml gives for none
LITTLE_TEXT = 300  # characters
MAX_DEPTH = 160  # deeper elements become siblings, so that a walk of the tree may recurse
MAX_PARSER_STEPS = 500_000_000  # libxml2 searches all open elements at each tag that it cannot match


class Node:
    """An element, with totals of the text beneath it."""

    __slots__ = ("attrs", "branches", "children", "dropped", "holds", "linked", "size", "tag")

    def __init__(self, tag: str, attrs: Mapping[str, str], children: list[Node | str]) -> None:
        self.tag, self.attrs, self.children = tag, attrs, children
        self.size = 0  # characters of text
        self.linked = 0  # those of them that are in links
        self.holds = 0  # the HOLDS_* flags of this element and all within it
        self.branches = self.dropped = False  # whether it has elements among its children; whether it is left out

    def elements(self) -> list[Node]:
        return [child for child in self.children if isinstance(child, Node) and not child.dropped]

    def descendants(self) -> Iterator[Node]:
        stack = self.elements()[::-1]
        while stack:
            yield (node := stack.pop())
            stack += node.elements()[::-1]

    def text(self) -> str:
        return "".join([c if isinstance(c, str) else "" if c.dropped else c.text() for c in self.children])

    def words(self) -> list[str]:
        return self.text().split()

    def texts(self) -> list[str]:
        return [child.strip() for child in self.children if isinstance(child, str)]

    def names(self) -> str:
        return f"{self.attrs.get('class', '')} {self.attrs.get('id', '')}"

    @property
    def prose(self) -> int:
        return self.size - self.linked


HOLDS_BLOCK, HOLDS_HEADING, HOLDS_H1, HOLDS_PRE, HOLDS_TABLE = 1, 2, 4, 8, 16
HOLDS_MAIN, HOLDS_ARTICLE, HOLDS_STORY = 32, 64, 128  # the ways in which a page marks its own content
STORY_NAME = re.compile(r"(?:article|blog|entry|post|story)[-_]*(?:body|content|text)(?![\w-])", re.I)
TAG_FLAGS = {
    **dict.fromkeys(BLOCKS, HOLDS_BLOCK),
    **dict.fromkeys(HEADINGS, HOLDS_BLOCK | HOLDS_HEADING),
    "h1": HOLDS_BLOCK | HOLDS_HEADING | HOLDS_H1,
    "main": HOLDS_BLOCK | HOLDS_MAIN,
    "pre": HOLDS_BLOCK | HOLDS_PRE,
    "table": HOLDS_BLOCK | HOLDS_TABLE,
}


def link_size(link: Node) -> int:
    """A card or a whole sentence that is a link is partly content, and a URL that is spelt out is wholly so."""
    if link.children and isinstance(first := link.children[0], str) and first.startswith("http"):
        return 0
    return link.size // 2 if link.holds else min(link.size, 100)


def content_flags(node: Node) -> int:
    get = node.attrs.get
    story = STORY_NAME.search(get("itemprop") or get("class", ""))
    return HOLDS_MAIN * (get("role") == "main") | HOLDS_ARTICLE * (node.tag == "article") | HOLDS_STORY * bool(story)


@dataclass
class Tree:
    """A parsed page, and what its unseen elements say about it."""

    root: Node
    bytes: int
    meta: dict[str, str] = field(default_factory=dict)  # by the <meta>'s name, or by "<tag>" for other elements
    records: list[Json] = field(default_factory=list)  # the things that it describes in JSON-LD
    controlled: set[str] = field(default_factory=set)  # the ids that a tab or a toggle reveals

    def add_records(self, script: str) -> None:
        with suppress(ValueError, RecursionError):
            for item in as_list(json.loads(script, strict=False)):
                graph = as_list(item.get("@graph", item)) if isinstance(item, dict) else []
                self.records += [record for record in graph if isinstance(record, dict)]


class Builder:
    """A parser target. lxml's own tree loses deep pages silently, and takes quadratic time over attributes."""

    def __init__(self, tree: Tree, max_open: int) -> None:
        self.tree, self.node, self.max_open = tree, tree.root, max_open
        self.ancestors: list[Node] = []
        self.skipping = 0  # how deep we are in an element that is of no use
        self.unclosed: Counter[Node] = Counter()  # the end tags to come for descendants that were closed early

    def start(self, tag: str, attrs: Mapping[str, str]) -> None:
        if self.skipping or (tag in UNSEEN and not self.is_telling(tag, attrs)):
            self.skipping += 1
            if self.skipping > self.max_open:
                raise Failure(TOO_DEEP)
            return
        if len(self.ancestors) > MAX_DEPTH:
            self.unwind()
        self.ancestors.append(self.node)
        self.node = Node(tag, attrs if type(attrs) is dict else NO_ATTRS, [])
        if "aria-controls" in self.node.attrs:
            self.tree.controlled.update(attrs["aria-controls"].split())

    def data(self, text: str) -> None:
        if self.skipping:
            return
        node = self.node
        if size := len(text.strip()):
            node.size += size
        elif node.holds and isinstance(last := node.children[-1], Node) and last.holds and node.tag != "pre":
            return  # the indentation between blocks, which every later walk would step over
        node.children.append(text)

    def end(self, tag: str) -> None:
        if self.skipping:
            self.skipping -= 1
            return
        node = self.node
        if self.unclosed and self.unclosed[node]:
            self.unclosed[node] -= 1
            node.children.append(Node("br", NO_ATTRS, []) if tag in BLOCKS else "")
            return
        self.node = parent = self.ancestors.pop()
        if node.tag in TELLING and not self.note(node):
            return
        if node.holds and node.tag == "p":  # libxml2 leaves a <p> open at <section>, <nav> and their like
            node.tag = "div"
        elif node.tag == "code" and (node.holds == HOLDS_BLOCK or "pre" in node.attrs.get("style", "")):
            node.tag = "pre" if node.holds or "\n" in node.text().strip() else "code"
        node.holds |= TAG_FLAGS.get(node.tag, 0)
        if size := node.size:
            if node.tag == "a" and "href" in node.attrs:
                node.linked = link_size(node)
            elif size > LITTLE_TEXT and node.holds:
                node.holds |= content_flags(node)
            parent.size += size
            parent.linked += node.linked
        parent.holds |= node.holds
        parent.branches = True
        parent.children.append(node)

    def unwind(self) -> None:
        closed = 0
        while len(self.ancestors) > MAX_DEPTH * 3 // 4:
            closed += 1 + self.unclosed.pop(self.node, 0)
            self.end("")
        self.unclosed[self.node] += closed
        if self.unclosed[self.node] > self.max_open:
            raise Failure(TOO_DEEP)

    def is_within(self, tag: str) -> bool:
        return any(each.tag == tag for each in (self.node, *self.ancestors))

    def is_telling(self, tag: str, attrs: Mapping[str, str]) -> bool:
        """Take what an unseen element's attributes say about the page. True if its text matters too."""
        get = attrs.get
        if tag == "meta":
            name = (get("property") or get("name") or get("itemprop") or get("http-equiv") or "").lower()
            if name != "refresh" or not self.is_within("noscript"):
                self.tree.meta.setdefault(name, get("content", ""))
        elif "href" in attrs and (tag == "base" or get("rel") == "canonical"):
            self.tree.meta.setdefault(f"<{tag}>", attrs["href"])
        elif tag == "input" and get("type") == "checkbox" and "disabled" in attrs and self.node.tag == "li":
            self.data("[x] " if "checked" in attrs else "[ ] ")
        elif tag == "svg" and "aria-label" in attrs:
            self.node.children.append(Node("span", attrs, []))
        elif tag == "script":
            return get("type", "").startswith(("application/ld+json", "math/tex"))
        return tag == "title" or (tag == "template" and "shadowrootmode" in attrs)

    def note(self, node: Node) -> bool:
        """Take what an element's text says about the page. True if the element is content too."""
        if node.tag == "time":
            if "ublished" in str(node.attrs) or self.is_within("article"):
                self.tree.meta.setdefault("<time>", node.attrs.get("datetime", ""))
        elif node.tag == "title":
            self.tree.meta.setdefault("<title>", node.text())
        elif "json" in node.attrs["type"]:
            self.tree.add_records(node.text())
        else:  # MathJax 2 keeps its TeX in scripts
            node.tag, node.attrs = "math", {"alttext": node.text()}
        return node.tag in ("time", "math")

    def close(self) -> None:
        self.unclosed.clear()
        self.skipping = 0
        while self.ancestors:
            self.end("")
        del self.tree, self.node  # the parser keeps us in a cycle, which would hold the page until a collection


def as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [value] if value else []


def parse_html(html: str) -> Tree:
    # libxml2 closes every open element at </body>, which browsers ignore.
    source = html.encode("utf-8", "replace").replace(b"</body>", b"").replace(b"</html>", b"")
    tree = Tree(Node("html", NO_ATTRS, []), len(source))
    builder: Any = Builder(tree, max_open=MAX_PARSER_STEPS // (source.count(b"<") + 1) + MAX_DEPTH)
    etree.fromstring(source or b" ", etree.HTMLParser(encoding="utf-8", huge_tree=True, target=builder))
    return tree


# --- Selecting the main content ---

CHROME_TAGS = word_set("dialog footer nav")
CLUTTER_TAGS = word_set("aside form noscript")  # but in threads, where they hold posts and authors
CHROME_ROLES = word_set("""
    alertdialog banner complementary contentinfo dialog listbox menu menubar navigation radiogroup search toolbar
    tooltip""")
# The words of an element's class and id, by how far they can be trusted.
CONSENT_WORDS = word_set("consent cookie cookies gdpr onetrust")
CHROME_WORDS = CONSENT_WORDS | {"footer", "modal"}
CLUTTER_WORDS = word_set("""
    advert advertisement bio breadcrumb breadcrumbs colophon copyright dialog disclaimer facets flyout legal lightbox
    login masthead megamenu minicart newsletter offcanvas optin popover popup reactions respond sharing sidebar
    signup skip sponsored subscribe topbar""")
LINKED_CLUTTER_WORDS = word_set("""
    nav pager pagination popular recommendations recommended related sidenav similar submenu subnav trending""")
POST_CLUTTER_WORDS = word_set("signature")
SMALL_CLUTTER_WORDS = word_set("""
    actions ad ads btn button chat controls cta drawer dropdown feedback filter filters likes menu navbar
    navigation print promo share social tags toc tools tooltip""")
BIOGRAPHY_WORDS = word_set("author")
COMMENT_WORDS = word_set("comment commentlist comments disqus reviews")
PROFILE_WORDS = word_set("author poster postprofile profile user userinfo")
REVEALED_WORDS = word_set("""
    accordion answer collapse collapsible expandable faq mathml spoiler tab tabpanel tabs toggle""")
# Whole class names, and what they make of an element. The last hides it only if no screen size shows it again.
CLASS_KINDS = {
    "widget": r"sr-only|visually-?hidden|screen-reader-text|headerlink|mw-editsection|[\w-]*copy-?(?:btn|button|code)",
    "typeset formula": r"katex-html|MathJax(?:_\w+)?",
    "gutter": r"[\w-]*(?:line-?(?:nos?|nums?|numbers?)(?:div|-rows)?|gutter)|lnt?",
    "hidden": r"hidden|d-none",
}
CLASS_KIND = re.compile(rf"(?<!\S)(?:({')|('.join(CLASS_KINDS.values())}))(?!\S)")
HIDING_STYLE = re.compile(r"(?:^|;)\s*(?:display\s*:\s*none|visibility\s*:\s*hidden|left\s*:\s*-\d{4})", re.I)
# Classes that tell a state, a style or a topic, not what the element is: has-sidebar, md:top-nav, tag-cookies.
DESCRIBING_CLASS = re.compile(r"(?<!\S)(?:\S*[\[:]|(?:has|with|no|is|not|tag|category)[-_]|\S+-(?:with|has|no)-)\S*")
AUTHOR_MARK = re.compile(r"user|author|member|profil|poster|byline|/u/|/[@~]|/people/", re.I)
CONTENT_ASIDE = re.compile(
    r"note|admonition|callout|caution|danger|warning|tip|ingredient|recipe|summary|infobox", re.I
)
THREAD_URL = re.compile(r"forum|communit|discuss|thread|topic(?!s)|/t/|/questions/|/comments/|/item\?")
TEXT_BLOCKS = HEADINGS | word_set("blockquote dd dl dt li ol p pre table tbody td th tr ul")
NEVER_TWINS = TEXT_BLOCKS - {"ul"}

Rule = Callable[[Node, Node, Node | None], object]  # whether to drop a node, given its parent and the sibling before it


@lru_cache(maxsize=4096)
def name_words(name: str) -> frozenset[str]:
    return frozenset(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", DESCRIBING_CLASS.sub("", name))))


@lru_cache(maxsize=4096)
def class_kind(name: str) -> str:
    match = CLASS_KIND.search(name)
    kind = list(CLASS_KINDS)[match.lastindex - 1] if match and match.lastindex else ""
    return "" if kind == "hidden" and re.search(r":(?:block|flex|grid|inline|table)|d-\w\w-", name) else kind


def is_named(node: Node, words: frozenset[str]) -> bool:
    attrs = node.attrs
    if "class" in attrs and not words.isdisjoint(name_words(attrs["class"][:300])):
        return True
    if "id" not in attrs or words.isdisjoint(named := name_words(attrs["id"][:100])):
        return False
    # An id made from a title tells the topic: <section id="cookies"> is about cookies.
    firsts = (each for each in node.children[:9] if isinstance(each, Node))
    title = next((each.text()[:200] for each in firsts if each.tag in HEADINGS), "")
    is_section = len(named) > 2 or not node.linked or "section" in f"{node.tag} {attrs.get('class')}"
    return node.tag not in HEADINGS | {"dt"} and not (title and is_section and len(named - name_words(title)) < 2)


def prune(node: Node, rule: Rule, dropped: list[Node], *, inline: bool = False) -> list[Node]:
    """Drop the outermost elements that the rule picks, and keep the totals right."""
    previous = None
    for child in node.children:
        if isinstance(child, str) or child.dropped:
            continue
        size, linked = child.size, child.linked
        if (inline or size) and rule(child, node, previous):
            child.dropped = True
            dropped.append(child)
            node.size, node.linked = node.size - size, node.linked - linked
        elif child.branches and (inline or (size and child.holds and child.tag not in ("p", "pre"))):
            prune(child, rule, dropped, inline=inline)
            node.size, node.linked = node.size - size + child.size, node.linked - linked + child.linked
        previous = child if size else previous
    if node.linked > node.size or node.linked < 0:
        node.linked = link_size(node)
    return dropped


def recount(node: Node) -> Node:
    kept = [recount(child) for child in node.elements()]
    node.size = sum(map(len, node.texts())) + sum(n.size for n in kept)
    node.linked = link_size(node) if node.tag == "a" else sum(child.linked for child in kept)
    return node


class Selector:
    """Finds a page's content by dropping what is not content, the surest rules first."""

    def __init__(self, tree: Tree, url: str) -> None:
        self.tree = tree
        types = " ".join(str(record.get("@type")) for record in tree.records)
        addresses = f"{url} {tree.meta.get('<link>')} {tree.meta.get('og:url')}"
        self.is_thread = bool(re.search("DiscussionForumPosting|QAPage", types) or THREAD_URL.search(addresses))
        self.has_subject = bool(re.search("Article|Posting|Product|Recipe", types) or tree.root.holds & HOLDS_STORY)
        self.chrome_words = CHROME_WORDS - name_words(tree.meta.get("<title>", "")[:200])  # a recipe for cookies
        named = CLUTTER_WORDS | POST_CLUTTER_WORDS if self.is_thread else CLUTTER_WORDS
        self.clutter_words = {False: named, True: named | LINKED_CLUTTER_WORDS}  # by whether an element has links
        self.total = tree.root.prose  # the prose that there was before the rule at work
        self.passed = 0  # the prose in the paragraphs that the rule for teasers has seen
        self.seen: set[str] = set()  # the texts of earlier posts
        self.firsts: dict[tuple[str, int], Node] = {}  # the first block of each tag and size

    def whole_page(self) -> Node:
        prune(self.tree.root, self.unseen, [], inline=True)
        return self.tree.root

    def content(self) -> Node:
        root = self.tree.root
        prune(root, self.chrome, [])
        prune(root, self.unseen, [], inline=True)
        self.apply(root, self.clutter)
        if not self.is_thread:  # comments that dwarf the rest are the content, unless the page says what is
            self.is_thread = not self.apply(root, self.comments, least=None if self.has_subject else root.prose * 0.2)
        node = self.narrow(root)
        if self.is_thread:
            self.apply(node, self.member_statistics)
            self.apply(node, self.repeated_quotes)
        else:
            self.apply(node, self.teasers, least=node.prose * 0.7)  # where they are more, the page is a list of them
            if not node.holds & HOLDS_PRE:  # reference pages repeat themselves on purpose
                self.apply(node, self.twins, least=node.prose * 0.4)
        if node.linked < node.size / 4:
            self.apply(node, self.links)
        return node

    def apply(self, node: Node, rule: Rule, least: float | None = None) -> bool:
        """Prune, but take it back if too little is left. True if it stands."""
        self.total = node.prose
        dropped = prune(node, rule, [])
        if node.prose >= (min(LITTLE_TEXT, self.total * 0.3) if least is None else least):
            return True
        for each in dropped:
            each.dropped = False
        recount(node)
        return False

    def is_wrapper(self, node: Node, share: float) -> bool:
        """Whether an element holds too much of the page to be dropped for an unlucky name."""
        return bool(node.holds & HOLDS_MAIN) or node.prose > self.total * (0.1 if node.holds & HOLDS_H1 else share)

    def unseen(self, node: Node, parent: Node, previous: Node | None) -> bool:
        attrs = node.attrs
        kind = class_kind(attrs["class"][:300]) if "class" in attrs else ""
        if kind == "widget":
            return not node.holds & HOLDS_PRE
        if kind == "typeset formula":  # its source stands beside it, or within it in MathJax 3
            return node.tag != "mjx-container" and (previous is not None or "MathJax" in attrs["class"])
        if kind == "gutter":  # some highlighters give the code itself this class
            return re.fullmatch(r"[\d\s]+", node.text()) is not None
        if "style" in attrs and not node.holds and re.search(r"font-size:\s*0(?![.\d])", attrs["style"]):
            return bool(node.size)
        if kind or "hidden" in attrs or ("style" in attrs and HIDING_STYLE.search(attrs["style"])):
            return not self.is_revealed(node, parent, previous)
        if node.tag == "button" and node.size < 200:  # but the titles of tabs and accordions are buttons too
            titles = "aria-controls" in attrs or parent.tag in HEADINGS or node.holds & HOLDS_HEADING
            return not (titles or node.text().rstrip().endswith("?") or in_sentence(node, parent))
        return node.tag == "noscript" and node.size < LITTLE_TEXT  # a plea to turn scripts on, in any language

    def is_revealed(self, node: Node, parent: Node, previous: Node | None) -> bool:
        """Whether people get to see a hidden element: a tab, an accordion's panel, or a page that a script unveils."""
        get = node.attrs.get
        if get("hidden") == "until-found" or get("role") == "tabpanel" or get("id") in self.tree.controlled:
            return True
        if node.tag in ("html", "body") or node.holds & HOLDS_MAIN or get("id", "").startswith("S:"):  # React's stream
            return True
        if is_named(node, REVEALED_WORDS) or (node.holds and is_named(parent, REVEALED_WORDS)):
            return True
        if previous and previous.tag != "p" and previous.size < 200 and parent.size == previous.size + node.size:
            return previous.tag == "button" or previous.text().rstrip().endswith("?")
        titled_elsewhere = self.tree.root.holds & ~node.holds & HOLDS_H1
        return node.prose > max(LITTLE_TEXT, self.total * 0.7) and not titled_elsewhere

    def chrome(self, node: Node, parent: Node, _previous: Node | None) -> bool:
        if not node.holds or node.tag in ("html", "body") or parent.tag in ("blockquote", "figure"):
            return False
        if node.tag == "footer" and (parent.tag == "article" or self.signs_a_post(node)):
            return False  # it may name the author
        marked = node.tag in CHROME_TAGS or node.attrs.get("role") in CHROME_ROLES or is_named(node, self.chrome_words)
        if not marked or node.holds & HOLDS_PRE:
            return False
        may_wrap = node.prose > LITTLE_TEXT and not self.tree.root.holds & HOLDS_MAIN and node.tag != "footer"
        return not self.is_wrapper(node, 0.7 if may_wrap and not is_named(node, CONSENT_WORDS) else 1)

    def clutter(self, node: Node, parent: Node, _previous: Node | None) -> bool:
        if (node.attrs is NO_ATTRS and node.tag in TEXT_BLOCKS) or node.tag in ("td", "th", "tr"):
            return False
        if node.holds & HOLDS_PRE or parent.tag in HEADINGS:
            return False
        untitled, small = not node.holds & HOLDS_H1, node.prose < 100 and not node.holds & HOLDS_TABLE
        marked = (
            (node.tag in CLUTTER_TAGS and not self.is_thread and not tells_something(node))
            or (node.tag == "header" and untitled and node.linked > max(100, node.size / 2))
            or (node.size < 100 and node.attrs.get("aria-hidden") == "true")
            or (node.size < 3 and "avatar" in node.names())
            or is_named(node, self.clutter_words[node.linked > 0])
            or (100 < node.size < 1500 and untitled and not self.is_thread and is_named(node, BIOGRAPHY_WORDS))
            or (small and untitled and is_named(node, SMALL_CLUTTER_WORDS))
        )
        if not marked or self.is_wrapper(node, 0.5) or (node.size > 2 and self.signs_a_post(node)):
            return False
        return bool(node.holds) or not in_sentence(node, parent)

    def signs_a_post(self, node: Node) -> bool:
        if not self.is_thread or node.size > 200:
            return False
        links = [each for each in (node, *node.descendants()) if each.tag == "a"]
        return any(AUTHOR_MARK.search(f"{node.names()} {link.names()} {link.attrs.get('href')}") for link in links)

    def comments(self, node: Node, _parent: Node, _previous: Node | None) -> bool:
        return bool(node.holds) and is_named(node, COMMENT_WORDS) and not self.is_wrapper(node, 1)

    def repeated_quotes(self, node: Node, parent: Node, _previous: Node | None) -> bool:
        """A long quote of an earlier post says nothing new."""
        if node.tag == "blockquote" and node.size > 150 and "quote" in (node.names() + parent.names()).lower():
            texts = [text for each in (node, *node.descendants()) for text in each.texts()]
            return sum(len(text) for text in texts if text in self.seen) > node.size * 0.7
        self.seen.update(node.texts())
        return False

    def member_statistics(self, node: Node, parent: Node, _previous: Node | None) -> bool:
        """Of the card beside a post, only the linked name and the date matter."""
        if node.holds and node.linked and node.size < 1000 and is_named(node, PROFILE_WORDS):
            prune(node, lambda line, *_: line.holds and not line.linked and is_statistic(line), [])
        return False

    def teasers(self, node: Node, _parent: Node, _previous: Node | None) -> bool:
        """Cards that lead to other pages, once the text is mostly over. Before that they are part of it."""
        self.passed += node.prose if node.tag == "p" else 0
        if self.passed < self.total / 4 or not node.holds & HOLDS_HEADING or node.holds & HOLDS_H1:
            return False
        cards = [child for child in node.elements() if child.holds & HOLDS_HEADING and child.size < 500]
        return len(cards) > 1 and sum(card.size for card in cards if is_teaser(card)) > node.size * 0.7

    def twins(self, node: Node, parent: Node, previous: Node | None) -> bool:
        """Layouts for other screens, and carousels, hold the same block again. Under a new heading it is meant."""
        if not node.holds or not 100 < node.size < min(parent.size, 50_000) or node.tag in NEVER_TWINS:
            return False
        first = self.firsts.setdefault((node.tag, node.size), node)
        return first is not node and not (previous and previous.tag in HEADINGS) and first.words() == node.words()

    def links(self, node: Node, parent: Node, previous: Node | None) -> bool:
        if node.linked <= node.size * 0.65 or not node.holds or node.holds & (HOLDS_H1 | HOLDS_PRE | HOLDS_TABLE):
            return False
        if self.signs_a_post(node) or (self.is_thread and node.size < 200 and node.prose > 8):  # or is a short post
            return False
        if previous and is_list(node) and (previous.tag in HEADINGS or (previous.tag == "p" and node.tag != "div")):
            return False  # the text leads up to it
        return node.size < parent.size and (is_list(node) or node.tag not in TEXT_BLOCKS)

    def narrow(self, node: Node) -> Node:
        """Descend while one child holds most of the text. Within the page's own part, prose beside it comes along."""
        before: list[Node] = []
        after: list[Node] = []
        within = False
        while children := [child for child in node.elements() if child.holds]:
            best = max(children, key=lambda child: child.prose)
            if best.tag in TEXT_BLOCKS or best.prose <= node.prose * self.share_needed(node, best, children):
                break
            at, within = children.index(best), within or node.tag in ("article", "main")
            # Posts and chapters may have an <h1> of their own, which doesn't make the one before it clutter.
            passes_title = (within or self.is_thread) and (before or any(c.holds & HOLDS_H1 for c in children[:at]))
            if passes_title or not best.holds & HOLDS_H1:
                titled = within or bool(before or node.holds & HOLDS_H1)
                before += [each for each in children[:at] if self.leads_in(each, titled)]
            if within:
                after[:0] = [each for each in children[at + 1 :] if is_prose(each, 200)]
            node = best
        parts = [*before, node, *after]
        whole = Node("div", NO_ATTRS, [*parts])
        whole.size, whole.linked, whole.holds = sum(p.size for p in parts), sum(p.linked for p in parts), node.holds
        return whole

    def leads_in(self, node: Node, titled: bool) -> bool:
        """Whether what stands before the bulk of the text is its title, its lead, or a thread's opening post."""
        opens_thread = self.is_thread and node.prose > (40 if titled else LITTLE_TEXT)
        return bool(node.holds & HOLDS_H1) or opens_thread or (titled and is_prose(node, 40))

    def share_needed(self, parent: Node, best: Node, siblings: list[Node]) -> float:
        """What the page itself marks as its content needs less of the text to be believed."""
        if best.holds & HOLDS_MAIN:
            return 0.2
        kin = [each for each in siblings if each.size and each.attrs.get("class") == best.attrs.get("class")]
        if parent.size < LITTLE_TEXT or parent.linked > parent.size * 0.8 or (self.is_thread and len(kin) > 1):
            return 1
        for flag in () if self.is_thread else (HOLDS_ARTICLE, HOLDS_STORY):
            if best.holds & flag and sum(bool(each.holds & flag) for each in siblings) == 1:
                return 0.5
        text_beside = any(each.tag in TEXT_BLOCKS and each.tag != "h1" and each.prose for each in siblings)
        if text_beside or parent.tag == "figure" or any(parent.texts()):
            return 1
        return 0.94 if len(kin) > 1 else 0.88  # beside its own kind, it is one part of several


def tells_something(node: Node) -> bool:
    """A note, a box of facts with no links, or an order form with its price."""
    if node.tag == "form":
        return node.size < 1000 and bool(re.search(r"[$€£¥]\s?\d|\d\s?[€円]", node.text()))
    return node.tag == "aside" and (not node.linked or bool(CONTENT_ASIDE.search(str(node.attrs))))


def is_list(node: Node) -> bool:
    children = node.elements()
    return node.tag in ("ul", "ol", "dl") or (node.tag == "div" and len(children) == 1 and is_list(children[0]))


def is_prose(node: Node, least: int) -> bool:
    return node.linked < node.size / 10 and (node.prose > least or node.tag in TEXT_BLOCKS)


def in_sentence(node: Node, parent: Node) -> bool:
    return parent.size - node.size > 8 and any(isinstance(each, str) and each.strip() for each in parent.children[:9])


def is_statistic(line: Node) -> bool:
    named = "name" in line.names().lower() or any(each.tag == "time" for each in line.descendants())
    return line.size < 60 and not named


def is_teaser(card: Node) -> bool:
    """Whether a heading within is a link to another page."""
    inner = [card, *card.descendants()]
    links = [each for each in inner if each.tag == "a" and not each.attrs.get("href", "#").startswith("#")]
    headings = [each for each in inner if each.tag in HEADINGS and each.linked > each.size * 0.7]
    return any(link.holds & HOLDS_HEADING for link in links) or any(
        each in links for heading in headings for each in heading.descendants()
    )


# --- Writing CommonMark ---

# Until a line is finished, our own markup stands between NULs, which libxml2 never yields, so that only the page's
# text is escaped.
BREAK = "\0<br>\0"
EMPHASIS = {"b": "**", "strong": "**", "i": "*", "em": "*", "del": "~~", "s": "~~", "strike": "~~"}
EMPHASIZED = re.compile(r"\0(\*\*?|~~)\0(.*?)\0\1\0")
RAISED_BEFORE_DIGIT = re.compile(r"\0([\^_])([^\0(]+)\0(?=\d)")  # 2^(3)4 is not 2^34
FRACTION = re.compile(r"\0\^(\d+)\0[/⁄]\0\\_(\d+)\0")  # a superscript, a slash and a subscript
INVISIBLE = re.compile("[\x01-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\U000e0000-\U000e007f]")
LOOKS_INLINE = re.compile(
    r"""[\\`*_<&\]~](?:
        (?<=\\)(?![^\W_]|\s) | (?<=`) | (?<=\*)(?:(?<!\s\*)|(?!\s)) | (?<=_)(?<![^\W_]_)(?<!__)_*(?=\S) | (?<=~)(?=~)
        | (?<=<)(?=[A-Za-z/!?]) | (?<=&)(?=\#?\w{1,32};) | (?<=\])(?=\())""",
    re.X,
)
LOOKS_LIKE_BLOCK = re.compile(
    r"(?:\d{1,9}(?=[.)](?: |$))|(?=#{1,6}(?: |$)|>|[-+*](?: |$)|[-=_*|: ]+$(?<![|:])|[-|: ]{3,}$|\[[^\]]{1,999}\]:))"
)
CODE_LANGUAGE = re.compile(r"\b(?:(?:language|lang|highlight(?:-source)?)-|brush: ?|sourceCode )([\w+#]+)")
SAYS_NOTHING = re.compile(r"\S*$|.*\.(?:png|jpe?g|gif|webp|svg)$|.*\b(?:logo|icon|avatar|thumbnail)\b", re.I | re.A)
MATHML = {
    "msup": "{0}^{1}", "msub": "{0}_{1}", "msubsup": "{0}_{1}^{2}", "mover": "{0}^{1}", "munder": "{0}_{1}",
    "munderover": "{0}_{1}^{2}", "mfrac": r"\frac{0}{1}", "msqrt": r"\sqrt{0}", "mroot": r"\sqrt[{1}]{0}",
}  # fmt: skip
MAX_INDENTS = 12  # lists and quotes within each other
MAX_SPANNED_COLUMNS = 64


def one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if text.isprintable() else " ".join(INVISIBLE.sub("", text).split())


def escape_inline(text: str) -> str:
    return LOOKS_INLINE.sub(lambda match: "\\" + "\\".join(match[0]), text)


def escape_block(line: str) -> str:
    match = LOOKS_LIKE_BLOCK.match(line)
    return f"{match[0]}\\{line[match.end() :]}" if match else line


def literal(text: str) -> str:
    """Any text as one line of Markdown that reads as that text."""
    return escape_block(escape_inline(one_line(text)))


def settle_emphasis(match: re.Match[str]) -> str:
    """Where CommonMark would show the marks as text, drop them. Struck text needs them, and gets spaces instead."""
    before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]
    edges = ((before, match[2][:1]), (after, match[2][-1:]))
    sound = all(inner.isalnum() or not (outer.isalnum() or outer == "\0") for outer, inner in edges)
    return match[0] if sound else f" {match[0]} " if match[1] == "~~" else match[2]


def finish_lines(marked: str) -> list[str]:
    """Inline content as lines of Markdown, one for each <br>."""
    marked = one_line(marked)
    if "\0" not in marked:
        return [escape_inline(marked)]
    lines = []
    for line in marked.split(BREAK):
        for mark in ("**", "*", "~~"):
            line = line.replace(f"\0{mark}\0\0{mark}\0", "")
        line = RAISED_BEFORE_DIGIT.sub("\0\\1(\\2)\0", FRACTION.sub(r" \1/\2", line))
        pieces = EMPHASIZED.sub(settle_emphasis, line).replace("!\0[", "\0\\![").split("\0")
        pieces[::2] = map(escape_inline, pieces[::2])
        lines.append("".join(pieces).strip())
    return lines


def wrap(opening: str, text: str, closing: str) -> str:
    """Put markup around the text, inside the spaces and breaks at its ends."""
    core = text.strip().removeprefix(BREAK).removesuffix(BREAK).strip()
    if not one_line(core):
        return text
    before, _, after = text.partition(core)
    return f"{before}\0{opening}\0{core.replace(BREAK, ' ')}\0{closing}\0{after}"


def backticks(code: str, least: int) -> str:
    """A run of backticks that the code does not hold."""
    return "`" * max(least, max(map(len, re.findall("`+", code)), default=0) + 1)


def fenced(code: str, language: str = "") -> str:
    fence = backticks(code, 3)
    return f"{fence}{language}\n{code}\n{fence}"


def code_text(node: Node, pieces: list[str]) -> list[str]:
    """Highlighters end lines with newlines, with <br>, with blocks, or only in their style sheet."""
    after_line = False
    for child in node.children:
        if isinstance(child, str):
            pieces.append(child)
        elif child.tag == "br":
            pieces.append("\n")
        elif not child.dropped:
            is_line = child.tag in ("div", "p", "li", "tr") or "line" in child.attrs.get("class", "").split()
            if is_line and after_line and not pieces[-1].endswith("\n"):
                pieces.append("\n")
            size = len(pieces)
            code_text(child, pieces)
            if is_line and child.holds and (len(pieces) == size or not pieces[-1].endswith("\n")):
                pieces.append("\n")
            elif is_line and len(pieces) == size:
                pieces.append("")
            after_line = is_line
    return pieces


def tex(node: Node) -> str:
    """A formula's own TeX if it carries any, or else its MathML spelt as TeX."""
    if node.tag == "math":
        sources = (each.text() for each in node.descendants() if "tex" in each.attrs.get("encoding", "").lower())
        if source := one_line(node.attrs.get("alttext") or next(sources, "")):
            return re.sub(r"^\{\\(?:display|text)style (.*)\}$", r"\1", source).strip()
    parts = [tex(child) for child in node.elements() if not child.tag.startswith("annotation")]
    parts = ["".join(parts)] if node.tag == "msqrt" else parts
    if (form := MATHML.get(node.tag)) and form.count("{") == len(parts):
        return form.format(*(f"{{{part}}}" for part in parts))
    return {"mtable": r" \\ ", "mtr": " & "}.get(node.tag, "").join(parts) if parts else one_line(node.text())


def typed_formula(node: Node) -> str:
    """The TeX that a page leaves between delimiters for a script to typeset."""
    if "math" not in node.attrs.get("class", "") or node.size > 5000:
        return ""
    source = re.fullmatch(r"\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]|\$\$?([^$]+)\$\$?", one_line(node.text()))
    return f"\0${(source[1] or source[2]).strip()}$\0" if source else ""


def number(value: str | None, default: int) -> int:
    match = re.match(r"\s*(\d{1,9})", value or "")
    return int(match[1]) if match else default


def link_target(url: str) -> str:
    """A URL that can neither end a Markdown link nor break out of it."""
    unbalanced = "()" * (("(" in url or ")" in url) and not re.fullmatch(r"[^()]*(?:\([^()]*\)[^()]*)*", url))
    return re.sub(rf"[\s<>\\|`\x00-\x1f{unbalanced}]", lambda match: quote(match[0]), url)


def absolute(base: str, reference: str) -> str:
    """The URL that a reference names, or nothing if it is malformed or is no address, like data: or javascript:."""
    url = reference.strip()
    if re.fullmatch(r"(?:/[\w%-][\w%.-]*)+/?", url) and (site := re.match(r"https?://[^/?#]+", base)):
        url = site[0] + url  # the commonest kind, at a tenth of the cost
    elif not url.startswith(("https://", "http://")):
        try:
            url = urljoin(base, re.sub(r"[\x00-\x1f]", "", url))
        except ValueError:
            return ""
    return url if len(url) <= MAX_URL_CHARS and re.match(r"(?i:https?|ftp|mailto):|[^:/]*(?:/|$)", url) else ""


def table_rows(node: Node, rows: list[list[Node]], strays: list[Node | str]) -> None:
    """Sort a table into rows of cells, and the rest (captions, misplaced text), which browsers show above it."""
    for child in sorted(node.children, key=lambda child: getattr(child, "tag", "") == "tfoot"):
        if isinstance(child, str) or child.tag == "caption" or child.dropped:
            strays.append(child)
        elif child.tag in ("td", "th"):
            rows[-1].append(child)
        elif child.tag == "tr":
            rows.append([])
            table_rows(child, rows, strays)
        elif child.holds:
            table_rows(child, rows, strays)
        else:
            strays.append(child)


def icon_label(node: Node) -> str:
    """What a screen reader says for a cell that shows only a tick or a cross."""
    label = node.attrs.get("alt") or node.attrs.get("aria-label") or node.attrs.get("title")
    if icon := re.search(r"-(?:(check|tick)|times|xmark|cross)\b", node.names()) if node.tag != "td" else None:
        label = label or ("✓" if icon[1] else "✗")
    if label or class_kind(node.attrs.get("class", "")[:300]) == "widget":
        return literal(label or node.text())[:100]
    return next(filter(None, (icon_label(child) for child in node.children if isinstance(child, Node))), "")


def is_layout(table: Node, rows: list[list[Node]]) -> bool:
    cells = [cell for row in rows for cell in row]
    if len(rows) < 2 or len(cells) == len(rows) or table.attrs.get("role") in ("presentation", "none"):
        return True
    if any(cell.holds & HOLDS_TABLE or (cell.holds & HOLDS_PRE and "\n" in cell.text().strip()) for cell in cells):
        return True  # a Markdown cell can hold neither
    headed = any(cell.tag == "th" for cell in cells)
    return not headed and any(cell.size > 500 and (cell.holds & HOLDS_HEADING or cell.size > 1000) for cell in cells)


def table_grid(rows: list[list[Node]], cell_text: Callable[[Node], str]) -> list[list[str]]:
    """Put each cell in its column. A short cell is repeated down its rowspan, so that every row stands alone."""
    grid: list[dict[int, str]] = []
    spans: dict[int, tuple[int, str]] = {}  # column: the row that the span ends before, and its text
    for index, row in enumerate(rows):
        line = {column: text for column, (end, text) in spans.items() if end > index}
        column = 0
        for cell in row:
            while column in line:
                column += 1
            line[column] = text = cell_text(cell)
            width = max(1, min(number(cell.attrs.get("colspan"), 1), MAX_SPANNED_COLUMNS - column))
            if "rowspan" in cell.attrs and column < MAX_SPANNED_COLUMNS:
                end = index + (number(cell.attrs["rowspan"], 1) or len(rows))
                spans |= dict.fromkeys(range(column, column + width), (end, ""))
                spans[column] = (end, text if len(text) <= 100 else "")
            column += width
        grid.append({column: text for column, text in line.items() if text})
    used = sorted(set().union(*grid))
    return [[line.get(column, "") for column in used[: bisect_right(used, max(line))]] for line in grid if line]


class Writer:
    """Writes the elements that were not dropped. Each block method appends to `out`."""

    def __init__(self, base_url: str, allowance: int) -> None:
        self.base_url, self.allowance = base_url, allowance
        self.level = 1  # of the last heading
        self.indents = 0
        self.language = ""  # named by a wrapper, for the code within

    def spend(self, characters: int) -> None:
        """Absolute links and spanned cells could turn a small page into gigabytes."""
        self.allowance -= characters
        if self.allowance < 0:
            raise Failure("its links or tables expand to many times its size; try another source")

    def address(self, reference: str) -> str:
        self.spend(len(url := absolute(self.base_url, reference)))
        return url

    def blocks(self, node: Node, out: list[str]) -> list[str]:
        run: list[Node | str] = []
        for child in node.children:
            if isinstance(child, str) or not child.holds:
                run.append(child)
                continue
            if run:
                self.paragraph(run, out)
                run = []
            if not child.dropped:
                BLOCK_WRITERS.get(child.tag, Writer.container)(self, child, out)
        self.paragraph(run, out)
        return out

    def container(self, node: Node, out: list[str]) -> None:
        if formula := typed_formula(node):
            out += finish_lines(formula)
            return
        outer = self.language
        if node.holds & HOLDS_PRE and (named := CODE_LANGUAGE.search(node.names())) and len(node.elements()) < 4:
            self.language = named[1]
        self.blocks(node, out)
        self.language = outer

    def paragraph(self, run: list[Node | str], out: list[str]) -> None:
        if not run or (marked := self.inline(run)).isspace():
            return
        text = "\n".join(map(escape_block, finish_lines(marked))).strip("\n\u200d")
        if "\n" in text:
            out += [part.replace("\n", "  \n") for part in re.split(r"\n\n+", text)]
        elif text:
            out.append(text)

    def line(self, node: Node, separator: str = " ", within: str = "") -> str:
        return separator.join(filter(None, finish_lines(self.inline(node.children, within))))

    def heading(self, node: Node, out: list[str], level: int = 0) -> None:
        if text := re.sub(r"(?<= )(?=#+$)", r"\\", self.line(node, within="*")):
            self.level = level or int(node.tag[1])
            out.append(f"{'#' * self.level} {text}")

    def term(self, node: Node, out: list[str]) -> None:
        if node.holds & (HOLDS_HEADING | HOLDS_PRE):
            self.blocks(node, out)
        else:
            self.paragraph([Node("b", NO_ATTRS, node.children)], out)

    def definitions(self, node: Node, out: list[str]) -> None:
        """A term that links can point to, like a function's signature, is a heading."""
        outer = self.level
        for child in node.children:
            if isinstance(child, Node) and child.tag == "dt" and "id" in child.attrs and not child.dropped:
                self.heading(Node("dt", NO_ATTRS, [child.text()]), out, min(outer + 1, 6))
            else:
                self.blocks(Node("dl", NO_ATTRS, [child]), out)
        self.level = outer

    def card(self, node: Node, out: list[str]) -> None:
        """Markdown cannot link blocks, so the link moves to the first heading or line within."""
        inner = [each for each in node.descendants() if each.size and each.tag in BLOCKS]
        titles = [each for each in inner if each.tag in HEADINGS]
        titles += [each for each in inner if not any(child.holds for child in each.elements())]
        if titles and not node.holds & HOLDS_PRE:
            titles[0].children = [Node("a", node.attrs, titles[0].children)]
        self.blocks(node, out)

    def code(self, node: Node, out: list[str]) -> None:
        if not (code := INVISIBLE.sub("", "".join(code_text(node, []))).strip("\n").rstrip()):
            return
        labels = " ".join(
            f"lang-{each.attrs.get('data-language') or each.attrs.get('data-lang') or ''}. {each.names()}"
            for each in (*node.elements()[:2], node)
        )
        labels += f" lang-{node.attrs.get('lang', '')}".removesuffix("en")
        language = named[1] if (named := CODE_LANGUAGE.search(labels)) else self.language
        out.append(fenced(code, "" if language in ("default", "none", "plaintext", "sourceCode") else language))

    def indented(self, node: Node) -> list[str]:
        self.indents += 1
        blocks = self.blocks(node, [])
        self.indents -= 1
        return blocks

    def quotation(self, node: Node, out: list[str]) -> None:
        if self.indents >= MAX_INDENTS:
            self.blocks(node, out)
        elif text := "\n\n".join(self.indented(node)):
            out.append("\n".join(f"> {line}" if line else ">" for line in text.split("\n")))

    def listing(self, node: Node, out: list[str]) -> None:
        if self.indents >= MAX_INDENTS or (node.tag != "ol" and node.holds & HOLDS_HEADING):
            self.blocks(node, out)  # items with headings are sections, and belong in the outline
            return
        items, step = self.list_items(node), -1 if "reversed" in node.attrs else 1
        count, lines = number(node.attrs.get("start"), 1 if step > 0 else len(items)), []
        for blocks, item in items:
            count = number(item.attrs.get("value"), count)
            marker = f"{count}. " if node.tag == "ol" else "- "
            if text := "".join(("\n" if block.startswith(("- ", "1. ")) else "\n\n") + block for block in blocks):
                lines.append(marker + re.sub(r"\n(?!\n)", "\n" + " " * len(marker), text.lstrip("\n")))
            count += step
        if lines:
            out.append("\n".join(lines))

    def list_items(self, node: Node) -> list[tuple[list[str], Node]]:
        """Each item's blocks. What stands between items, like a misplaced sublist, joins the item before it."""
        items: list[tuple[list[str], Node]] = []
        for child in node.children:
            item = Node("p", NO_ATTRS, [child]) if isinstance(child, str) else child
            if item.dropped or (isinstance(child, str) and child.isspace()):
                continue
            blocks = self.indented(item if item.tag == "li" else Node("", NO_ATTRS, [item]))
            if items and item.tag in ("ul", "ol", "pre", "p"):
                items[-1][0].extend(blocks)
            elif blocks or item.tag == "li":
                items.append((blocks, item))
        return items

    def table(self, node: Node, out: list[str]) -> None:
        rows: list[list[Node]] = [[]]
        strays: list[Node | str] = []
        table_rows(node, rows, strays)
        if is_layout(node, rows := [row for row in rows if row]):
            self.blocks(node, out)
            return
        self.spend(len(rows) * min(MAX_SPANNED_COLUMNS, sum("rowspan" in cell.attrs for row in rows for cell in row)))
        self.blocks(Node("", NO_ATTRS, strays), out)
        if grid := table_grid(rows, lambda cell: (self.line(cell, "<br>") or icon_label(cell)).replace("|", "\\|")):
            if rows[0][0].tag == "th" and rows[0][-1].tag == "td" and rows[1][0].tag == "th":
                grid.insert(0, [])  # the headers run down the side
            width = max(map(len, grid))
            grid[:1] = [grid[0] + [""] * (width - len(grid[0])), ["---"] * width]
            out.append("\n".join(f"| {' | '.join(row)} |" for row in grid))

    def inline(self, children: list[Node | str], within: str = "") -> str:
        """Mark up a run of text. `within` holds * inside emphasis and [ inside a link, which don't nest."""
        pieces, after_element = [], False
        for child in children:
            if isinstance(child, str):
                pieces.append(child)
                after_element = False
            elif not child.dropped and (text := self.element(child, within)):
                if after_element and needs_space(pieces[-1], text):
                    pieces.append(" ")
                if text.startswith("\0_") and not (pieces and pieces[-1][-1:].isalnum()):
                    text = f"\0\\{text[1:]}"  # this subscript's mark could open emphasis
                pieces.append(text)
                after_element = True
        return "".join(pieces)

    def element(self, node: Node, within: str) -> str:
        if writer := INLINE_WRITERS.get(node.tag):
            return writer(self, node, within)
        if node.tag in BLOCKS:
            return f"{BREAK}{self.inline(node.children, within)}{BREAK}"
        return typed_formula(node) or self.inline(node.children, within)

    def link(self, node: Node, within: str) -> str:
        href, label = node.attrs.get("href", "#").strip(), self.inline(node.children, within + "[")
        if href.startswith("#") and one_line(label) in PERMALINK_MARKS:
            return ""
        if href.startswith("#") or "[" in within or not (url := self.address(href)):
            return label  # a link within the page would cost a whole URL and lead nowhere new
        if label.strip() == url:
            return label.replace(url, f"\0<{link_target(url)}>\0")
        if "[" in label or "]" in label:
            pieces = label.split("\0")
            pieces[::2] = (re.sub(r"[\[\]]", "\0\\\\\\g<0>\0", piece) for piece in pieces[::2])
            label = "\0".join(pieces)
        return wrap("[", label, f"]({link_target(url)})")

    def image(self, node: Node, _within: str) -> str:
        alt, get = one_line(node.attrs.get("alt", ""))[:500], node.attrs.get
        if not alt or get("aria-hidden") == "true":
            return ""
        if re.search(r"latex|\btex\b|\bmath\b", get("class", "")):
            return f"\0${alt}$\0"
        if "emoji" in get("class", ""):
            return alt
        if SAYS_NOTHING.match(alt) and (alt.isascii() or len(alt) < 4):
            return ""
        url = self.address(source) if (source := get("data-src") or get("src")) else ""
        label = escape_inline(alt.replace("[", "(").replace("]", ")"))
        return f"\0![{label}]({link_target(url)})\0" if url else ""

    def emphasis(self, node: Node, within: str) -> str:
        text, mark = self.inline(node.children, within + "*"), EMPHASIS[node.tag]
        if mark != "~~" and "*" in within:
            return text
        return BREAK.join(wrap(mark, part, mark) for part in text.split(BREAK))

    def code_span(self, node: Node, within: str) -> str:
        if node.linked and "[" not in within and len(links := node.elements()) == 1 == len(node.children):
            return self.link(Node("a", links[0].attrs, [Node("code", NO_ATTRS, links[0].children)]), within)
        text = "".join(code_text(node, []))
        if not (code := one_line(text)):
            return text
        fence, pad = backticks(code, 1), " " * (code[0] == "`" or code[-1] == "`")
        return f"{' ' * text[0].isspace()}\0{fence}{pad}{code}{pad}{fence}\0{' ' * text[-1].isspace()}"

    def raised(self, node: Node, within: str) -> str:
        """Superscripts and subscripts, but for footnote marks, ordinals and signs, which read rightly as they are."""
        marked, text = self.inline(node.children, within), one_line(node.text())
        if re.fullmatch(r"\W*|st|nd|rd|th|TM|\[.*\]", text):
            return marked
        mark = "^" if node.tag == "sup" else "_"
        return (
            f"\0{mark}{text}\0"
            if "\0" not in marked and re.fullmatch(r"[-−+]?\w+", text)
            else wrap(f"{mark}(", marked, ")")
        )


def needs_space(left: str, right: str) -> bool:
    """Whether two elements that touch in the source are separate words, which style sheets would set apart."""
    if left[-2:] + right[:2] in (")\0\0[", "`\0\0`"):  # two links, or two pieces of code
        return True
    return (
        len(left) > 2
        and (left[-1].islower() or left[-1].isdigit() or left[-1] in ".:)?!")
        and (right[0].isupper() or right[0] in "$€£" or (right[0].isdigit() and left[-1].isalpha()))
    )


PERMALINK_MARKS = word_set("¶ # § 🔗 ↩ ↩︎ ↑ ^")
BLOCK_WRITERS: dict[str, Callable[[Writer, Node, list[str]], None]] = {
    **dict.fromkeys(HEADINGS, Writer.heading),
    **dict.fromkeys(("ul", "ol", "menu"), Writer.listing),
    **dict.fromkeys(("dt", "summary"), Writer.term),
    "a": Writer.card,
    "blockquote": Writer.quotation,
    "dl": Writer.definitions,
    "pre": Writer.code,
    "table": Writer.table,
}
INLINE_WRITERS: dict[str, Callable[[Writer, Node, str], str]] = {
    **dict.fromkeys(EMPHASIS, Writer.emphasis),
    **dict.fromkeys(("code", "kbd", "pre", "samp", "tt"), Writer.code_span),
    **dict.fromkeys(("sup", "sub"), Writer.raised),
    "a": Writer.link,
    "br": lambda writer, node, within: BREAK,
    "img": Writer.image,
    "math": lambda writer, node, within: f"\0${formula}$\0" if (formula := tex(node)) else "",
    "q": lambda writer, node, within: f"“{writer.inline(node.children, within)}”",
    "rt": lambda writer, node, within: f"({writer.inline(node.children, within)})",
}


# --- Pages ---

# The JSON-LD that can stand in for a page that a script would fill: its types, and its fields in reading order.
RECORD_TYPES = re.compile("Article|Posting|Recipe|Product|FAQPage|QAPage|HowTo|Event|Course")
RECORD_FIELDS = (
    *("headline", "name", "description", "articleBody", "text", "recipeIngredient", "recipeInstructions", "step"),
    *("itemListElement", "mainEntity", "acceptedAnswer", "suggestedAnswer", "comment"),
)


def record_html(value: Json, depth: int = 0) -> str:
    if isinstance(value, str):
        lines = (f"<p>{escape_html(unescape(line))}</p>" for line in value.splitlines())
        return value if re.search(r"</\w+>", value) else "".join(lines)
    if depth > 6:
        return ""
    if isinstance(value, list):
        return "".join(record_html(item, depth + 1) for item in value)
    parts = (record_html(value.get(name), depth + 1) for name in RECORD_FIELDS) if isinstance(value, dict) else ()
    return "".join(dict.fromkeys(parts))


def tree_to_markdown(tree: Tree, url: str, *, full_page: bool = False) -> str:
    selector = Selector(tree, url)
    nodes = [selector.whole_page() if full_page else selector.content()]
    if nodes[0].prose < LITTLE_TEXT * 2:
        records = [record for record in tree.records if RECORD_TYPES.search(str(record.get("@type")))]
        if records and (described := parse_html(record_html(records)).root).size > max(LITTLE_TEXT / 3, nodes[0].size):
            nodes.append(described)
    writer = Writer(absolute(url, tree.meta.get("<base>", "")) or url, allowance=2_000_000 + 4 * tree.bytes)
    return "\n\n".join(block for node in nodes for block in writer.blocks(node, []))


Span = tuple[int, int]
REFRESH = re.compile(r"""\s*([0-5]?)(?:\.\d*)?\s*[;,]\s*(?:url\s*=\s*)?["']?(.+?)["']?\s*""", re.I)


@dataclass(frozen=True)
class Facts:
    """What a page states about itself, as plain text."""

    title: str = ""
    author: str = ""
    published: str = ""
    price: str = ""
    next_page: str = ""


@dataclass(frozen=True)
class Entry:
    """A term with its definition, like an option or a row in a table of functions."""

    term: str
    start: int
    end: int


@dataclass(frozen=True)
class Conversion:
    """A page as Markdown. Offsets count characters of the Markdown."""

    markdown: str
    facts: Facts
    has_text: bool  # before the main content was selected
    refresh: str  # the URL to which a <meta refresh> sends the reader at once
    anchors: Mapping[str, int] = field(default_factory=dict)  # where the element with each id begins
    omitted: frozenset[str] = frozenset()  # the ids of text that was left out
    entries: Sequence[Entry] = ()


def refresh_target(tree: Tree, url: str) -> str:
    """Where a <meta refresh> sends the reader at once. A later one is a reload or a time-out."""
    match = REFRESH.fullmatch(tree.meta.get("refresh", "")[:MAX_URL_CHARS])
    if not match or (match[1] not in ("", "0", "1") and tree.root.prose > LITTLE_TEXT * 3):
        return ""
    target = absolute(absolute(url, tree.meta.get("<base>", "")), match[2]).partition("#")[0]
    return target if target.startswith("http") and target != url else ""


def convert_html(html: str, url: str, *, full_page: bool = False, without: frozenset[str] = frozenset()) -> Conversion:
    """`without` names classes whose elements are left out."""
    tree = parse_html(html)
    if without:
        prune(tree.root, lambda node, *_: without & set(node.attrs.get("class", "").split()), [], inline=True)
    title = one_line(tree.meta.get("<title>", "")) or one_line(tree.meta.get("og:title", ""))
    has_text, refresh = tree.root.size > 0, refresh_target(tree, url)
    return Conversion(tree_to_markdown(tree, url, full_page=full_page), Facts(title, *byline(tree)), has_text, refresh)


def json_ld_facts(scripts: Iterable[str]) -> Facts:
    """What these JSON-LD texts state about their page."""
    tree = Tree(Node("html", NO_ATTRS, []), 0)
    for script in scripts:
        tree.add_records(script)
    return Facts("", *byline(tree))


def html_to_markdown(html: str, url: str = "") -> str:
    """The main content of a page as CommonMark, with its links made absolute against `url`."""
    return convert_html(html, url).markdown


def stated(value: Json) -> str:
    """The text of a JSON-LD value, which may be a name, a thing with a name, or a list of either."""
    names = (item.get("name") if isinstance(item, dict) else item for item in as_list(value))
    return ", ".join(one_line(unescape(name)) for name in names if isinstance(name, str))


def byline(tree: Tree) -> tuple[str, str]:
    """The author and the date, where the page states them for machines."""
    meta, records = tree.meta.get, [r for r in tree.records if not re.search("Review|Comment", str(r.get("@type")))]
    authors = [meta("author"), *(stated(r.get("author")) for r in records), meta("article:author"), meta("dc.creator")]
    dates = [meta("article:published_time"), *(stated(r.get("datePublished")) for r in records)]
    dates += map(meta, ("datepublished", "citation_date", "dc.date", "date", "<time>"))
    author = next((name for name in authors if name and "://" not in name), "")
    changes = [meta("article:modified_time"), *(stated(r.get("dateModified")) for r in records)]
    published, updated = (short_date(next(filter(None, each), "")) for each in (dates, changes))
    return one_line(author), published + f" (updated {updated})" * (updated[:7] > published[:7] > "")


def short_date(text: str) -> str:
    return re.sub(r"^(\d{4})[-/](\d\d)[-/](\d\d)(?!\d).*", r"\1-\2-\3", one_line(text))


# ---------------------------------------------------------------------------------------------------------------------
# Page views
# ---------------------------------------------------------------------------------------------------------------------

# A line that opens a fence, a heading in either style, or a bare signature, as other readers write API definitions.
LANDMARK = re.compile(
    r"""\n(?: (?P<prefix>[ \t>]{0,40}(?:(?:[-*+]|\d{1,9}[.)])[ ]){0,6}) (?P<fence>`{3,40}(?=[^`\n]*$)|~{3,40}) .*
      | [ ]{0,3} (?:\d{1,9}\.[ ])? (?P<hashes>\#{1,6}) [ \t]+ (?P<title>\S.*)
      | (?<![^\n]\n) (?P<underlined>[^\s|>].{0,300}+) \n (?P<rule>={3,}|-{3,}) [ \r]*$
      | (?<![^\n]\n) (?P<signature>[*_`]*+ (?:(?:async|class|def|exception|function|static)[*_]*[ ])* [\w\\.:]{2,99}+
        [*`]*+ \( .{0,600} \) [*`]*+ (?:[ ]?(?:→|->).{1,200})? ) $ )""",
    re.M | re.X,
)
BLANK_LINES = re.compile(r"\n(?:[ \t\r]*\n)++")
LINK_OR_CODE = re.compile(
    r"""(?P<kept>\\. | (?<!`)(?P<ticks>`{1,9})(?!`)[^\n]{1,999}?(?<!`)(?P=ticks)(?!`))
      | !?\[ (?P<label>(?:[^\[\]\\\n]++ | \\. | \[[^\[\]\n]*+\])*+) \] \( (?=[^()\n]{0,99}?[/:\#.])
        (?:[^()\n]++ | \([^()\n]*+\))*+ \)""",
    re.X,
)
TABLE_HEAD = re.compile(r"^\|.{0,2000}+\n\|[-:| ]+\n", re.M)
# Punctuation, rather than \W, which would split Hindi and Thai words at their vowel signs.
PUNCTUATION = re.compile(r"[\s!-/:-@\[-`{-~\xa1-\xbf\u060c\u061b\u061f\u0964\u2000-\u206f\u3000-\u3004\u3008-\u301f]+")
ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f]")
IDEOGRAPHS, UNSPACED, ABJADS = "\u3040-\u9fff", "\u0e00-\u109f\u1780-\u17ff", "\u0590-\u08ff"
PASSAGE_CHARS = 1_000
MAX_QUERY_GRAMS = 400  # each is a pass over the page
SIGNATURE_LEVEL = 7


@dataclass(frozen=True, slots=True)
class Fence:
    start: int
    end: int
    opening: str
    closing: str
    closed: bool


@dataclass(frozen=True, slots=True)
class Heading:
    start: int
    level: int
    markup: str
    parent: Heading | None

    @property
    def title(self) -> str:
        text = without_links(self.markup[:1000]).replace("¶", "")
        return clip(one_line(re.sub(r"\\(.)|\*\*|`|\s#+\s*$", r"\1", text)), 120)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: max(most - 1, 0)].rstrip() + "…" * (most > 0)


def joining(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))


def link_label(match: re.Match[str]) -> str:
    return match["kept"] or ("" if match[0].startswith("!") else without_links(match["label"]))


def without_links(markdown: str) -> str:
    return LINK_OR_CODE.sub(link_label, markdown) if "](" in markdown else markdown


def folded(text: str) -> str:
    """Text as it is compared: without case, accents or punctuation, and with a space around every word."""
    return f" {PUNCTUATION.sub(' ', ACCENTS.sub('', unicodedata.normalize('NFKD', text)).casefold()).strip()} "


def grams(text: str, size: int) -> list[str]:
    return [text[at : at + size] for at in range(max(1, len(text) - size + 1))]


def query_words(query: str) -> Iterator[list[str]]:
    """Each word as character n-grams, which match its inflections and compounds with no dictionary."""
    pattern = f"([{IDEOGRAPHS}]+)|([{UNSPACED}]+)|([{ABJADS}]+)|([^ {IDEOGRAPHS}{UNSPACED}]+)"
    for ideographs, unspaced, abjad, word in re.findall(pattern, folded(query)):
        if ideographs:  # where words have no spaces between them, any run of characters may be one
            yield from ([pair, pair, *pair] for pair in grams(ideographs, 2))
        elif unspaced:
            yield from (grams(run, 3) for run in grams(unspaced, 4))
        else:
            yield grams(f" {abjad or word} ", 3 if abjad else 4)


def bm25(words: list[list[str]], texts: list[str]) -> tuple[list[float], dict[str, float]]:
    """The score of each text, and the weight of each n-gram."""
    mean = sum(map(len, texts)) / max(len(texts), 1)
    norms = [0.9 * (0.4 + 0.6 * len(text) / mean) for text in texts]
    scores, weights = [0.0] * len(texts), {}
    for gram, siblings in {gram: len(word) for word in words for gram in word}.items():
        found = [(index, count) for index, count in enumerate(map(str.count, texts, repeat(gram))) if count]
        rarity = math.log(1 + (max(len(texts), 20) - len(found) + 0.5) / (len(found) + 0.5))
        weights[gram] = weight = rarity / math.sqrt(siblings)  # or a long word would outweigh a rare one
        for index, count in found:
            scores[index] += weight * count / (count + norms[index])
    return scores, weights


def rank(query: str, texts: list[str]) -> list[int]:
    """The indexes of the folded texts that match the query: first those that bring a new part of it, then the best."""
    words = list(query_words(query))
    words = [word[:30] for word in words[: bisect_right(list(accumulate(map(len, words))), MAX_QUERY_GRAMS) + 1]]
    scores, weights = bm25(words, texts)
    best = nlargest(60, range(len(texts)), key=scores.__getitem__)
    leading, others, missing, total = best[:0], best[:0], set(weights), sum(weights.values())
    for place, index in enumerate(best):
        # Any text shares a few n-grams with any query, so a word counts only if most of it is there.
        held = {gram for word in words if sum(g in texts[index] for g in word) > len(word) * 0.6 for gram in word}
        if sum(weights[gram] for gram in held & missing) > (total * 0.2 if leading else min(total * 0.12, 4)):
            leading.append(index)
            missing -= held
        elif (held or place < 3) and scores[index] > scores[best[0]] * min(0.3 + place / 30, 0.75):  # a rising bar
            others.append(index)
    return sorted(leading + others, key=lambda index: index not in (best[0], *leading)) if leading else []


class Document:
    """A page's text, with the landmarks that views need. Offsets count characters from its start."""

    def __init__(self, text: str, *, is_markdown: bool = True) -> None:
        self.text, self.is_markdown = text, is_markdown
        self.shifts = [(0, 0)]  # where links were taken out: an offset here, and the same place in the original
        self.fences: list[Fence] = []
        self.headings: list[Heading] = []
        padded, position = f"\n\n{text}" if is_markdown else "", 1
        while match := LANDMARK.search(padded, position):
            position = self.add_fence(match) + 2 if match["fence"] else self.add_heading(match)

    def add_fence(self, match: re.Match[str]) -> int:
        indent, mark = re.sub(r"[^>\t]", " ", match["prefix"]), match["fence"]
        margin = f"[ \t{'>' * ('>' in indent)}]{{0,{len(indent) + 3}}}"
        closer = re.compile(rf"\n{margin}{mark}{mark[0]}*[ \t\r]*$", re.M).search(self.text, match.end() - 2)
        opening = indent + match[0][1 + len(indent) :][: len(mark) + 20].rstrip()
        end = closer.end() if closer else len(self.text)
        self.fences.append(Fence(match.start() - 1, end, opening, indent + mark, bool(closer)))
        return end

    def add_heading(self, match: re.Match[str]) -> int:
        level = len(match["hashes"] or "") or {"=": 1, "-": 2}.get((match["rule"] or " ")[0], SIGNATURE_LEVEL)
        parent = self.headings[-1] if self.headings else None
        while parent and parent.level >= level:
            parent = parent.parent
        markup = match["title"] or match["underlined"] or match["signature"]
        self.headings.append(Heading(match.start() - 1, level, markup, parent))
        return match.end()

    @cached_property
    def unlinked(self) -> Document:
        edges = [0, *(edge for fence in self.fences for edge in (fence.start, fence.end)), len(self.text)]
        between = zip(edges[::2], edges[1::2], strict=True) if self.is_markdown else ()
        pieces, shifts = [], [(0, 0)]
        for match in (match for span in between for match in LINK_OR_CODE.finditer(self.text, *span)):
            size, position = shifts[-1]
            pieces.append(self.text[position : match.start()] + link_label(match))
            shifts.append((size + len(pieces[-1]), match.end()))
        if not pieces:
            return self
        document = Document("".join(pieces) + self.text[shifts[-1][1] :])
        document.shifts = shifts
        return document

    def bytes(self) -> int:
        """The memory that it takes once views have added their copies of the text."""
        return 3 * sys.getsizeof(self.text) + 300 * (len(self.headings) + len(self.fences)) + 2000

    def public(self, offset: int) -> int:
        """Replies give offsets in the original, so that they hold with links and without."""
        here, there = self.shifts[bisect_right(self.shifts, offset, key=itemgetter(0)) - 1]
        return there + offset - here

    def private(self, offset: int) -> int:
        index = bisect_right(self.shifts, offset, key=itemgetter(1))
        here, there = self.shifts[index - 1]
        return min([here + offset - there, *(here for here, _ in self.shifts[index : index + 1])])

    def table_head(self, offset: int) -> str:
        """The header of the table in whose midst an offset lies."""
        if not self.text.startswith("|", offset) or TABLE_HEAD.match(self.text, offset):
            return ""
        index = bisect_right(self.table_heads, offset, key=re.Match.end)
        return self.table_heads[index - 1][0] if index else ""

    @cached_property
    def table_heads(self) -> list[re.Match[str]]:
        return list(TABLE_HEAD.finditer(self.text))

    def fence_at(self, offset: int) -> Fence | None:
        """The fence that a cut at this offset would split."""
        index = bisect_left(self.fences, offset, key=lambda fence: fence.start)
        fence = self.fences[index - 1] if index else None
        return fence if fence and (offset < fence.end or not fence.closed) else None

    def headings_in(self, start: int, end: int) -> list[Heading]:
        first, last = (bisect_left(self.headings, edge, key=lambda heading: heading.start) for edge in (start, end))
        return self.headings[first:last]

    def heading_at(self, offset: int) -> Heading | None:
        index = bisect_right(self.headings, offset, key=lambda heading: heading.start)
        return self.headings[index - 1] if index else None

    @cached_property
    def section_ends(self) -> dict[int, int]:
        ends = {}
        for heading, following in zip_longest(self.headings, self.headings[1:]):
            within: Heading | None = heading
            while within and (not following or within.level >= following.level):
                ends[within.start], within = following.start if following else len(self.text), within.parent
        return ends

    def paragraphs(self, start: int, end: int) -> Iterator[Span]:
        for gap in BLANK_LINES.finditer(self.text, start, end):
            if not self.fence_at(gap.start()):
                if gap.start() > start:
                    yield start, gap.end()
                start = gap.end()
        if self.text[start:end].strip():
            yield start, end

    def excerpt(self, start: int, end: int) -> str:
        """The text between two offsets, with any fence that they split opened and closed again."""
        text = self.text[start:end]
        if fence := self.fence_at(start):
            text = f"{fence.opening}\n{text}"
        if fence := self.fence_at(end):
            text = text.removesuffix("\n") + f"\n{fence.closing}"
        return text.rstrip() if self.is_markdown else text

    def cut(self, start: int, end: int, budget: int) -> int:
        """Where to stop so that the excerpt fits: between blocks, or else lines, sentences or words."""
        if end - start <= budget and len(self.excerpt(start, end)) <= budget:
            return end
        budget -= len(fence.opening) + 1 if (fence := self.fence_at(start)) else 0
        stop = min(end, start + max(budget, 1))
        if fence := self.fence_at(stop):
            if fence.start > start and (fence.end - fence.start <= budget or stop - fence.start < 200):
                return fence.start
            stop = max(start + 1, stop - len(fence.closing) - 1)
        for mark in ("\n\n", "\n\r\n", "\n", ". ", "。", " "):
            if (at := self.text.rfind(mark, start + (stop - start) // 3, stop)) >= 0:
                stop = at + len(mark)
                break
        heading = self.heading_at(stop - 1)  # a heading goes with its text
        if heading and heading.start > start and self.is_bare(heading, stop):
            return heading.start
        return stop

    def is_bare(self, heading: Heading, end: int) -> bool:
        """Whether no text follows the heading before this offset."""
        return "\n" not in self.text[heading.start : end].strip()

    def pieces(self, start: int, end: int, size: int) -> Iterator[Span]:
        while start < end:
            yield start, (start := self.cut(start, end, size))

    @cached_property
    def passages(self) -> dict[Span, str]:
        """The page in spans of a paragraph or a few, none across a heading, each with its folded text and title."""
        spans: list[Span] = []
        for section in pairwise(dict.fromkeys([0, *(heading.start for heading in self.headings), len(self.text)])):
            start = section[0]
            for _, end in self.paragraphs(*section):
                if end - start > PASSAGE_CHARS * 0.3 or end == section[1]:
                    parts = math.ceil((end - start) / PASSAGE_CHARS)  # of like size, with room to end at a sentence
                    spans += self.pieces(start, end, math.ceil((end - start) / parts * 1.2))
                    start = end
        return {span: self.searchable(*span) for span in spans}

    def searchable(self, start: int, end: int) -> str:
        title = heading.markup[:200] if (heading := self.heading_at(start)) else ""
        return folded(without_links(f"{title}\n{self.table_head(start)}{self.text[start:end]}"))


@dataclass(frozen=True)
class Page:
    url: str
    reader: str
    document: Document
    title: str = ""
    author: str = ""
    published: str = ""


@dataclass(frozen=True)
class View:
    """What to show of a page."""

    query: str = ""
    section: str = ""
    fragment: str = ""
    paragraph_range: tuple[int, int | None] | None = None
    read_headings: bool = False
    offset: int = 0
    links: bool = True


def compact(text: str) -> str:
    return folded(text.replace("+", "plus").replace("#", "sharp")).replace(" ", "")


def api_name(title: str) -> str:
    """The name that a heading defines: `pathlib.Path` in `class pathlib.Path(*segments)`."""
    words = re.split(r"[(<=]|: ", title.replace("::", "."), maxsplit=1)[0].split()
    return words[-1].strip("*") if words and (len(words) == 1 or "(" in title or "." in words[-1][:-1]) else ""


def find_headings(headings: list[Heading], name: str, *, loosely: bool) -> list[Heading]:
    """The headings that a name means, by the strictest test that any passes."""
    name = without_links(name).lstrip("# ")
    key, api, words = compact(name), api_name(name), folded(name)
    tests: list[Callable[[str], object]] = [
        lambda title: title.casefold() == name.casefold(),
        lambda title: key and key in (compact(title), compact(re.sub(r"^[\d.]+\s", "", title))),
        lambda title: api and f".{api_name(title)}".endswith(f".{api}"),
        lambda title: api and f".{api_name(title)}".casefold().endswith(f".{api.casefold()}"),
        lambda title: api_name(title) and api.endswith(f".{api_name(title)}"),
        lambda title: loosely and key and (words if key.isascii() else words.strip()) in folded(title),
    ]
    titled = [(heading, heading.title) for heading in headings]
    return next(filter(None, ([heading for heading, title in titled if test(title)] for test in tests)), [])


def find_section(document: Document, name: str) -> list[Heading]:
    """A name may also be a path, as passages show them: Install > Linux."""
    headings, (*parents, last) = document.headings, name.split(" > ")
    if parents and (found := find_headings(headings, name, loosely=False)):
        return found
    for parent in parents:
        for heading in find_headings(headings, parent, loosely=True)[:1]:
            headings = document.headings_in(heading.start + 1, document.section_ends[heading.start])
    if found := find_headings(headings, last, loosely=True):
        return found
    titles = {heading.title.casefold(): heading.title for heading in headings[:2000]}
    nearest = [titles[title] for title in difflib.get_close_matches(last.casefold()[:120], titles, 8, 0)]
    advice = f"The nearest are: {'; '.join(nearest)}." if nearest else "The page has no headings: use query."
    raise Failure(f'No section matches "{clip(one_line(name), 80)}". {advice}')


def select_section(document: Document, view: View) -> tuple[int, int, str]:
    """The section that the view is about, or else the whole page, and a note that says which."""
    if view.section:
        first, *others = find_section(document, view.section)
        offsets = ", ".join(str(document.public(heading.start)) for heading in others[:4])
        remark = f" (first of {len(others) + 1}; for others drop section and use offset={offsets})" if others else ""
    elif view.fragment and not view.query and (found := find_headings(document.headings, view.fragment, loosely=False)):
        first, remark = found[0], " (from the URL's #fragment; drop it for the whole page)"
    else:  # a question is for the whole page, wherever the link pointed
        return 0, len(document.text), ""
    end = document.section_ends[first.start]
    if document.is_bare(first, end):  # a bare heading shares the text of the next
        end = document.section_ends.get(end, end)
    return first.start, end, f"Section: {clip(first.title, 50)}{remark}"


def select_span(document: Document, view: View, start: int, end: int) -> Span:
    if view.paragraph_range:
        first, last = view.paragraph_range
        spans = list(islice(document.paragraphs(start, end), last or first))
        if first > len(spans):
            raise Failure(f"paragraph_range starts at {first}, but there are only {len(spans)} paragraphs.")
        start, end = spans[first - 1][0], spans[-1][1] if last else end
    if offset := document.private(view.offset):
        # No offset that we hand out lies before the span, so such a one counts from the span's start.
        start = offset if offset >= start else start + offset
        if start >= end:
            raise Failure(f"offset={view.offset} is past the end, which is at {document.public(end)}.")
    return start, end


def fitting(lines: list[str], budget: int) -> list[str]:
    return lines[: bisect_right(list(accumulate(len(line) + 1 for line in lines)), budget)]


def outline_view(document: Document, start: int, end: int, budget: int) -> str:
    if not (headings := document.headings_in(start, end)):
        return f"[No headings, in {end - start:,} characters.]"
    sizes = ((each, document.section_ends[each.start] - each.start) for each in headings[: budget // 8])
    lines = fitting([f"{'#' * min(each.level, 6)} {each.title} ({size:,})" for each, size in sizes], budget - 130)
    if len(lines) < len(headings):
        offset = document.public(headings[len(lines)].start)
        lines.append(f"[Cut: {len(lines)} of {len(headings)} headings. Continue with read_headings, offset={offset}.]")
    return "\n".join(["Sections, with sizes in characters:", *lines])


def short_outline(document: Document, start: int, end: int, budget: int) -> str:
    """As many levels of headings as fit, for a jump ahead."""
    headings = document.headings_in(start, end)
    shown: list[str] = []
    for level in sorted({heading.level for heading in headings}):
        titles = [heading.title for heading in islice((each for each in headings if each.level <= level), budget // 4)]
        lines = fitting([f"{title};" for title in titles], budget - 40)
        if len(lines) < len(titles):
            shown = shown if len(shown) > 2 else [*lines, "…"] if lines else []
            break
        shown = lines
    return f"\n[Sections ahead, for section=: {' '.join(shown).rstrip(';')}]" if shown else ""


def text_view(document: Document, start: int, end: int, budget: int, *, first: bool) -> str:
    if document.cut(start, end, budget) == end:
        return document.excerpt(start, end)
    hint = "\n\n[Cut at character {0:,} of {1:,}. Continue with offset={0}, or ask with query.]"
    budget -= len(hint.format(total := document.public(end), total))
    ahead = short_outline(document, start + budget * 3 // 4, end, min(800, budget // 4)) if first else ""
    stop = document.cut(start, end, budget - len(ahead))
    return document.excerpt(start, stop) + hint.format(document.public(stop), total) + ahead


def passage(document: Document, start: int, end: int) -> str:
    """An excerpt under a label that marks the gap before it, and gives its offset and heading path."""
    titles: list[str] = []
    heading = document.heading_at(start)
    while heading and len(titles) < 3:
        titles.insert(0, clip(heading.title, 35 if titles else 70))
        heading = heading.parent
    label = f"[… {' > '.join(titles)}{' | ' * bool(titles)}offset={document.public(start)}]"
    return f"{label}\n{document.table_head(start)}{document.excerpt(start, end)}"


def joined(spans: list[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            start, end = result[-1][0], max(end, result.pop()[1])
        result.append((start, end))
    return result


def best_spans(document: Document, query: str, start: int, end: int, budget: int) -> list[Span]:
    spans = [(max(a, start), min(b, end)) for a, b in document.passages if a < end and b > start]
    ranked = [spans[at] for at in rank(query, [document.passages.get(s) or document.searchable(*s) for s in spans])]
    if ranked and (excess := len(passage(document, *ranked[0])) + 2 - budget) > 0:  # look closer at the best one
        spans = list(document.pieces(*ranked[0], max(20, (ranked[0][1] - ranked[0][0] - excess) * 2 // 3)))
        return [spans[at] for at in rank(query, [document.searchable(*span) for span in spans])] or spans
    return ranked


def passages_view(document: Document, query: str, start: int, end: int, budget: int) -> str:
    """The passages that best answer the query, in page order; nothing if none does."""
    more = "\n\n[More matches: raise max_chars.]"
    chosen: list[Span] = []
    left, cut = budget - len(more), False
    for a, b in (ranked := best_spans(document, query, start, end, left)):
        before, after = document.fence_at(a), document.fence_at(b)
        whole_code = (max(start, before.start) if before else a, min(end, after.end) if after else b)
        if any(c <= a and b <= d for c, d in chosen):
            continue
        for span in dict.fromkeys([whole_code, (a, b)]):
            if (cost := len(passage(document, *span)) + 2) <= left:
                chosen.append(span)
                left -= cost
                break
        else:
            cut = True
    return "\n\n".join(passage(document, *span) for span in joined(chosen or ranked[:1])) + more * cut


def page_header(page: Page, budget: int) -> str:
    facts = {"Reader": page.reader, "Author": literal(page.author[:100]), "Published": literal(page.published[:40])}
    about = clip(" | ".join(f"{name}: {value}" for name, value in facts.items() if value), max(30, budget // 2))
    url = clip(page.url, max(30, budget - len(about) - 40))
    title = clip(literal(page.title[:200]), max(20, budget - len(about) - len(url) - 14))
    return f"Title: {title or '(none)'}\nURL: {url}\n{about}"


def show_page(page: Page, view: View, max_chars: int) -> str:
    """A reply of at most `max_chars`: the header, then the view."""
    document = page.document if view.links else page.document.unlinked
    start, end, note = select_section(document, view)
    start, end = select_span(document, view, start, end)
    head = joining("\n", page_header(page, max_chars // 3), note) + "\n\n"
    if view.query and not view.read_headings:
        if found := passages_view(document, view.query, start, end, max_chars - len(head)):
            return clip(head + found, max_chars)
        head += "No passage matches the query; try other words, or a section. "
        max_chars = min(max_chars, len(head) + 3000)
    if view.query or view.read_headings:
        return clip(head + outline_view(document, start, end, max_chars - len(head)), max_chars)
    return clip(head + text_view(document, start, end, max_chars - len(head), first=not view.offset), max_chars)


def share_fairly(shows: Sequence[Callable[[int], str]], budget: int) -> list[str]:
    """Give each an equal part of the budget, and what the short ones leave to the long ones."""
    texts = [show(budget) for show in shows]
    for done, index in enumerate(sorted(range(len(texts)), key=lambda index: len(texts[index]))):
        if len(texts[index]) > (share := budget // (len(texts) - done)):
            texts[index] = shows[index](share)
        budget -= len(texts[index])
    return texts


# ---------------------------------------------------------------------------------------------------------------------
# Downloads
# ---------------------------------------------------------------------------------------------------------------------

BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# Browsers read these labels as larger character sets, or know them by names that Python doesn't.
CHARSET_ALIASES = {
    "ascii": "cp1252", "iso8859-1": "cp1252", "iso8859-9": "cp1254", "tis-620": "cp874", "iso8859-11": "cp874",
    "windows-874": "cp874", "gb2312": "gb18030", "gbk": "gb18030", "x-gbk": "gb18030", "big5": "big5hkscs",
    "shift_jis": "cp932", "x-sjis": "cp932", "windows-31j": "cp932", "euc_kr": "cp949", "windows-949": "cp949",
    "iso-8859-8-i": "iso8859-8", "x-mac-cyrillic": "mac-cyrillic", "utf-16": "utf-16-le",
}  # fmt: skip
WEB_CHARSET = re.compile(
    r"utf-8|utf-16-..|cp(?:125\d|866|874|932|949)|iso8859-\d+|koi8-.|gb18030|big5hkscs|euc_jp|iso2022_jp|mac-\w+"
)
DECLARED_CHARSET = re.compile(
    rb"""<!--.*?(?:-->|\Z) | <(?: meta\s(?![^>]{0,500}\bname\s*=)[^>]{0,500}?charset | \?xml\s[^>]{0,99}?encoding )
        \s*=\s*["']?\s*([\w:.-]+)""",
    re.I | re.S | re.X,
)
FRONT_MATTER = re.compile(r"---\r?\n(?=[\w-]++:)(?:(?!---)[\w \t-].*+\n)++---[ \t\r]*+(?:\n|\Z)")
TAG_CHARACTERS = re.compile("[\U000e0000-\U000e007f]+")  # text that models read and people don't see
MARKDOWN_PATH = re.compile(r"\.(?:md|markdown|mdx)$", re.I)
# What stands in for a page: the whole of its title, or else a phrase in its few words.
NO_CONTENT = {
    "a browser check": (
        r"just a moment|attention required|(?:robot|security|bot) check|are you (?:a robot|human)",
        r"checking (?:if the site|your browser)|verif\w+ (?:that )?you are (?:a )?human|unusual traffic from"
        r"|(?:complete|solve) the (?:captcha|security check)|enable javascript and cookies",
    ),
    "an error page": (
        r"(?:error\W*)?(?:(?:40[0-5]|410|429|50[0-4])\W*)?(?:(?:page |file )?not found|forbidden|access denied"
        r"|bad gateway|service (?:temporarily )?unavailable|internal server error|too many requests|(?<=40[34]))",
        r"\bpage (?:you.{3,30})?(?:could not|cannot|can't|was not) (?:be )?found",
    ),
    "an empty shell that needs JavaScript": (
        r"loading(?:\W+please wait)?|please wait|redirecting|wird geladen|chargement|cargando|загрузка|加载中",
        r"(?:please|need to|must) (?:enable|turn on) javascript|without javascript enabled"
        r"|javascript (?:is (?:required|disabled|not available)|must be enabled)",
    ),
}


def web_charset(label: str) -> str | None:
    with suppress(LookupError, ValueError):
        name = codecs.lookup(CHARSET_ALIASES.get(label.lower(), label)).name
        if WEB_CHARSET.fullmatch(name := CHARSET_ALIASES.get(name, name)):
            return name
    return None


def decode(body: bytes, content_type: str) -> str:
    """Text in the charset that its BOM, its header or its markup declares, and otherwise in UTF-8."""
    declared = [name for bom, name in BOMS.items() if body.startswith(bom)]
    declared += filter(None, map(web_charset, re.findall(r"""charset\s*=\s*["']?([\w:.-]+)""", content_type, re.I)))
    if not declared and re.search("html|xml|^$", content_type, re.I):
        names = (web_charset(label.decode()) for label in DECLARED_CHARSET.findall(body, 0, 65536) if label)
        declared += [name for name in names if name and "utf-16" not in name]  # we have just read it as ASCII
    return body.decode(declared[0] if declared else "utf-8", "replace")


def checked(page: Page) -> Page:
    """Refuse what only looks like a page. Only a short one is suspect: a long one may be about these things."""
    if len(page.document.text) > 20_000 or page.document.fences:
        return page
    text = without_links(page.document.text).strip()
    if not re.search(r"\w", text):
        raise Failure("the page is blank, or a script fills it in")
    # An outside reader doesn't tell the status, and being wrong about its page only starts the next tier.
    is_short = len(text) < (500 if page.reader == "local" else 3000)
    titles = [page.title[:200], text.partition("\n")[0]] if is_short else []
    for cause, (title, phrase) in NO_CONTENT.items():
        titled = any(re.fullmatch(rf"\W*(?:{title})\W*(?:[|·–-] .*)?", each, re.I) for each in titles)
        if (titled and ("shell" not in cause or len(text) < 40)) or (len(text) < 400 and re.search(phrase, text, re.I)):
            raise Failure(f"the site gave {cause} instead of the content")
    return page


def markdown_page(url: str, reader: str, markdown: str, title: str = "") -> Page:
    if front := FRONT_MATTER.match(markdown):
        named = re.search(r"""^title: *["']?(.*?)["']?\r?$""", front[0], re.M)
        title = title or (named[1] if named else "")
    if not MARKDOWN_PATH.search(url):  # a file is left as it is
        markdown = TAG_CHARACTERS.sub("", markdown[front.end() if front else 0 :].strip("\r\n"))
    document = Document(re.sub(r"\r(?!\n)", "\n", markdown))
    return Page(url, reader, document, title or next((heading.title for heading in document.headings), ""))


def html_page(url: str, reader: str, conversion: Conversion) -> Page:
    document, facts = Document(conversion.markdown), conversion.facts
    heading = document.headings[0].title if document.headings else ""
    return Page(url, reader, document, facts.title or heading, facts.author, facts.published)


def pdf_page(url: str, reader: str, body: bytes) -> Page:
    """PDFium crashes if two threads use it at once."""
    try:
        import pypdfium2
    except ImportError:
        raise Failure("this is a PDF, which needs the pdf extra: run uvx or uv run with `--with pypdfium2`") from None
    try:
        with closing(pypdfium2.PdfDocument(body)) as pdf:
            about, texts = pdf.get_metadata_dict(), []
            for page in pdf:
                with closing(page):
                    texts.append(page.get_textpage().get_text_range())
    except pypdfium2.PdfiumError as error:
        cause = "locked with a password" if "password" in str(error).lower() else "damaged or cut off"
        raise Failure(f"the PDF is {cause}; look for another copy") from None
    if not any(map(str.strip, texts)):
        raise Failure("the PDF has no text, as it is scanned images; it needs OCR, or look for another copy")
    # PDFium puts U+FFFE where it joined a word across two lines.
    lines = ("\n".join(filter(None, map(literal, text.replace("\ufffe", "").splitlines()))) for text in texts)
    markdown = "\n\n".join(f"## Page {count}\n\n{text or '(no text)'}" for count, text in enumerate(lines, 1))
    return Page(url, reader, Document(markdown), about.get("Title") or file_name(url), about.get("Author", ""))


def file_name(url: str) -> str:
    return unquote(url.partition("?")[0].rstrip("/").rpartition("/")[2])


def text_page(url: str, reader: str, text: str, content_type: str) -> Page:
    if len(re.findall("[\0-\x06]", text[:2000])) > max(1, len(text[:2000]) // 100):
        raise Failure(f"this is a binary file ({clip(content_type, 60) or 'of no stated type'}), not text")
    if not text.strip():
        raise Failure("the page is blank")
    if MARKDOWN_PATH.search(url):
        return markdown_page(url, reader, text)
    if "markdown" in content_type:
        return checked(markdown_page(url, reader, text))
    return Page(url, reader, Document(text, is_markdown=False), file_name(url))


# ---------------------------------------------------------------------------------------------------------------------
# Cache
# ---------------------------------------------------------------------------------------------------------------------

log = logging.getLogger("searxng_mcp")


class Job(Generic[T]):
    """Work in a task of its own, which ends in a result or a Failure.

    It is stopped through an anyio scope, because httpcore strands connections when asyncio cancels it.
    """

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self.scope = anyio.CancelScope()
        self.task = asyncio.create_task(self.run(work))

    async def run(self, work: Callable[[], Awaitable[T]]) -> T | Failure:
        with self.scope:
            try:
                return await work()
            except Failure as failure:
                failure.__context__ = None  # or the frames would keep whole downloads alive
                return failure.with_traceback(None)
            except Exception as error:  # a bug must not take down the rest of a batch; its message may hold a URL
                log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
                return Failure(f"searxng-mcp met an internal error ({type(error).__name__}); its log has the place")
        return Failure("cancelled")

    async def result(self) -> T:
        if isinstance(outcome := await asyncio.shield(self.task), Failure):
            raise copy.copy(outcome)
        return outcome


@contextmanager
def jobs() -> Iterator[dict[Any, Job[Any]]]:
    """Named jobs that are stopped when the block is left."""
    running: dict[Any, Job[Any]] = {}
    try:
        yield running
    finally:
        for job in running.values():
            job.scope.cancel()


async def finished(running: dict[T, Job[Any]], timeout: float | None = None) -> dict[T, Any]:
    """Wait until a job ends or the time is up. Takes out those that ended, and gives their outcomes."""
    await asyncio.wait([job.task for job in running.values()], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    return {name: running.pop(name).task.result() for name in [name for name in running if running[name].task.done()]}


class Cache:
    """Keeps results, but not failures or what is given no size, and lets identical calls in flight share one job."""

    def __init__(self, config: Config) -> None:
        self.seconds, self.clock = config.cache_seconds, config.clock
        self.entries: OrderedDict[Hashable, tuple[float, int, Any]] = OrderedDict()  # expiry, bytes, value
        self.bytes = 0
        self.flights: dict[Hashable, Job[Any]] = {}
        self.waiting: Counter[Hashable] = Counter()

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]], size: Callable[[T], int]) -> T:
        if key in self.entries and self.entries[key][0] > self.clock():
            self.entries.move_to_end(key)
            return cast(T, self.entries[key][2])
        if key not in self.flights:
            self.flights[key] = Job(work)
        job: Job[T] = self.flights[key]
        self.waiting[key] += 1
        try:
            self.store(key, value := await job.result(), size(value))
            return value
        finally:
            self.waiting[key] -= 1
            if not self.waiting[key]:  # the last to leave stops the work
                del self.waiting[key]
                self.flights.pop(key).scope.cancel()

    def store(self, key: Hashable, value: object, size: int) -> None:
        if not self.seconds or not size:
            return
        self.bytes += size - self.entries.pop(key, (0, 0))[1]
        self.entries[key] = (self.clock() + self.seconds, size, value)
        while self.bytes > MAX_CACHE_BYTES and len(self.entries) > 1:  # the newest stays, so that it can be paged
            self.bytes -= self.entries.popitem(last=False)[1][1]


class Rests:
    """The services that are being left alone, and why."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.until: dict[str, tuple[float, str]] = {}

    def begin(self, name: str, cause: Unavailable) -> None:
        self.until[name] = (self.clock() + min(cause.rest_seconds, 86_400), str(cause))

    @contextmanager
    def guarding(self, name: str) -> Iterator[None]:
        """Refuses to run the block during a rest, and begins one if the block finds the service unavailable."""
        until, cause = self.until.get(name, (-math.inf, ""))
        if (left := until - self.clock()) > 0:
            raise Failure(f"not asked for another {math.ceil(left)} s after this: {cause}")
        try:
            yield
        except Unavailable as error:
            self.begin(name, error)
            raise


# ---------------------------------------------------------------------------------------------------------------------
# Guarded HTTP
# ---------------------------------------------------------------------------------------------------------------------

# Ranges that some Python versions call global. IPv6 outside 2000::/3 is refused as well.
SPECIAL_NETWORKS = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")))
PRIVATE_NAME = re.compile(
    r"^[^.]*\.?$|\.(?:localhost|local|internal|lan|home|corp|intranet|arpa|onion|[\d]+|0x\w*)\.?$"
)
BINARY_TYPE = re.compile(
    r"(?:image|audio|video|font|model)/|application/(?:[\w.-]*(?:zip|tar|rar|7z|xz|zstd|wasm|msword)\b|vnd\.(?:ms-|openxml|oasis))"
)
TEXT_PATH = re.compile(
    r"\.(?:c|cc|cfg|cjs|conf|cpp|cs|css|csv|diff|go|h|hpp|ini|ipynb|java|js|json|jsonl|jsx|kt|lock|log|lua|markdown|md"
    r"|mjs|nix|patch|py|pyi|rb|rs|rst|sh|sql|swift|tex|toml|ts|tsv|tsx|txt|xml|yaml|yml|zig)$",
    re.I,
)
REDIRECT_LOOP = f"more than {MAX_REDIRECTS} redirects, probably a loop"
TRANSPORT_ERRORS = (
    httpcore.NetworkError,
    httpcore.TimeoutException,
    httpcore.ProtocolError,
    httpcore.ProxyError,
    OSError,
)


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if ip.version == 6:
        if ip.ipv4_mapped or ip in ip_network("64:ff9b::/96"):  # an IPv4 address in disguise
            ip = ip_address(int(ip) & 0xFFFFFFFF)
        elif ip not in ip_network("2000::/3"):
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in each for each in SPECIAL_NETWORKS)


def in_networks(host: str, networks: Iterable[Network | str]) -> bool:
    """Whether a host is an address in one of the networks. What is neither address nor network matches nothing."""
    for each in networks:
        with suppress(ValueError):
            ip = ip_address(host)
            if (getattr(ip, "ipv4_mapped", None) or ip) in ip_network(each, strict=False):
                return True
    return False


def is_loopback(host: str) -> bool:
    return host == "localhost" or in_networks(host, ("127.0.0.0/8", "::1"))


def bypasses_proxy(url: httpx.URL, no_proxy: str) -> bool:
    entries = [entry.lstrip("*.") or "*" for entry in re.findall(r"[^\s,]+", re.sub(r"[\[\]]", "", no_proxy))]
    names = (f".{url.host}", f".{url.host}:{url.port or {'http': 80, 'https': 443}[url.scheme]}")
    listed = any(entry == "*" or name.endswith(f".{entry}") for entry in entries for name in names)
    return listed or in_networks(url.host, entries)


def shown(url: httpx.URL | str) -> str:
    """A URL without its user name and password, even one that holds a bare slash."""
    return re.sub(r"^((?:[^/]*//)?+)(?:[^/?#]*@|[^/?#:\[]*:(?!\d+[/?#]).*@)", r"\1", str(url))


def page_url(text: str) -> httpx.URL:
    """A URL as a model or a redirect gave it."""
    text = re.sub(r"[\t\r\n\ud800-\udfff]", "", text).strip(" <\"'`").removesuffix(">")
    if len(text) > MAX_URL_CHARS:
        raise Failure(f"the URL is longer than the limit of {MAX_URL_CHARS:,} characters")
    if not re.match(r"[a-z][a-z0-9+.-]*:(?!\d+(?:[/?#]|$))", text, re.I):
        has_port = re.match(r"[^/?#]*:(?!443)\d+(?:[/?#]|$)", text)
        text = f"{'http' if has_port else 'https'}://{text.removeprefix('//')}"
    try:
        return http_url(text if "://" in text else "")
    except ValueError:
        raise Failure("only http and https URLs with a valid host and port can be read") from None


@contextmanager
def deadline(limit_seconds: float, kind: type[Failure] = Failure) -> Iterator[None]:
    with anyio.move_on_after(limit_seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise kind(f"no answer within {limit_seconds:g} s")


@dataclass(frozen=True)
class Response:
    url: httpx.URL
    status: int
    headers: httpx.Headers
    body: bytes

    @property
    def content_type(self) -> str:
        return str(self.headers.get("content-type", "")).lower()

    @property
    def status_line(self) -> str:
        return f"HTTP {self.status} {responses.get(self.status, '')}".strip()

    def text(self) -> str:
        return decode(self.body, self.content_type)

    def json(self) -> Json:
        """The body's value, or None if it is not JSON."""
        with suppress(ValueError, RecursionError):
            return json.loads(self.body.decode("utf-8-sig", "replace"))
        return None

    def unavailable(self, message: str, default_seconds: float = 60) -> Unavailable:
        wait = self.headers.get("retry-after", "")
        date = parsedate_tz(wait)
        return Unavailable(message, mktime_tz(date) - time.time() if date else number(wait, int(default_seconds)))


@contextmanager
def documented_format(service: str) -> Iterator[None]:
    """Lets the block read a service's JSON as its docs describe it, without a check on every field."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise Unavailable(f"the reply is not in the format of {service}") from None


class Guard(httpcore.AsyncNetworkBackend):
    """Judges the addresses that are dialled, so that no spelling, redirect or second lookup gets around it."""

    def __init__(self, config: Config) -> None:
        self.config = config

    async def resolve(self, host: str) -> list[str]:
        with suppress(ValueError):
            return [str(ip_address(host))]
        with suppress(OSError, ValueError):
            return await self.config.resolve(host)
        return []

    async def addresses(self, host: str, *, proxied: bool = False) -> list[str]:
        """A network with a proxy may have no DNS for outside names, so there a public-looking name is enough."""
        found = await self.resolve(host)
        if not found and not (proxied and not PRIVATE_NAME.search(host)):
            raise Failure(f"the host {host} was not found; check its spelling")
        if not all(is_public(each) or in_networks(each, self.config.allowed_networks) for each in found):
            raise Failure(f"{host} is not a public address; to read it, add its network to SEARXNG_MCP_ALLOW_NETWORKS")
        return found

    async def connect_tcp(self, host: str, port: int, *_: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        found = await self.addresses(host)
        *first, last = dict.fromkeys([found[0], found[-1], *found])  # the two ends are of both IP versions
        for address in first:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await self.config.backend.connect_tcp(address, port, timeout=3)
        return await self.config.backend.connect_tcp(last, port, **options)


async def read_body(response: httpcore.Response, headers: httpx.Headers, max_bytes: int) -> bytes:
    """Inflates by hand, since a client library would unpack a whole bomb before we could count it."""
    too_large = f"the download is over the limit of {max_bytes:,} bytes (SEARXNG_MAX_CONTENT_BYTES)"
    coding = headers.get("content-encoding", "").strip().lower()
    if re.search(r"br|zstd|compress|,", coding):
        raise Failure("the server used a compression that was not asked for")
    if number(headers.get("content-length"), 0) > max_bytes:
        raise Failure(too_large)
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if coding in ("gzip", "x-gzip", "deflate") else None
    chunks, size, received = [], 0, 0
    async for chunk in response.aiter_stream():
        received += len(chunk)
        chunks.append(inflater.decompress(chunk, max_bytes + 1 - size) if inflater else chunk)
        if max(received, size := size + len(chunks[-1])) > max_bytes:
            raise Failure(too_large)
    if inflater and received and (not inflater.eof or inflater.unused_data.startswith(b"\x1f\x8b")):
        raise zlib.error
    return b"".join(chunks)


def transport_failure(error: Exception, url: httpx.URL, proxy: httpx.URL | None) -> Failure:
    place = url.netloc.decode() + (f" through the proxy {proxy.netloc.decode()}" if proxy else "")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Unavailable(f"the certificate of {place} is not trusted; for a private CA, set SSL_CERT_FILE")
    if "SSL" in str(error):
        return Unavailable(f"TLS with {place} failed; it may speak only http://")
    if isinstance(error, httpcore.ConnectError | httpcore.ConnectTimeout | httpcore.ProxyError):
        return Unavailable(f"could not connect to {place}")
    return Failure(f"the reply from {place} broke off or was malformed; try again")


class Web:
    """Makes every request. It uses httpx's connection pool directly, which keeps no cookies and logs no URLs."""

    def __init__(self, config: Config) -> None:
        self.config, self.guard = config, Guard(config)
        self.pools: dict[Hashable, httpcore.AsyncConnectionPool] = {}
        # Pages share one limit and each service has its own, so that one that hangs cannot starve the rest.
        self.slots: dict[bytes, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(config.max_parallel))

    @cached_property
    def tls(self) -> ssl.SSLContext:
        try:
            if self.config.ca_file:
                return ssl.create_default_context(cafile=self.config.ca_file)
            return httpx.create_ssl_context(trust_env=False)
        except OSError:
            raise Failure("SSL_CERT_FILE or REQUESTS_CA_BUNDLE must name a file of PEM certificates") from None

    def pool(self, url: httpx.URL, proxy: httpx.URL | None, *, guarded: bool) -> httpcore.AsyncConnectionPool:
        if (key := (url.scheme, proxy, guarded)) not in self.pools:
            login = (proxy.username.encode(), proxy.password.encode()) if proxy and proxy.userinfo else None
            tls = self.tls if proxy and proxy.scheme == "https" else None
            self.pools[key] = httpcore.AsyncConnectionPool(
                ssl_context=self.tls if url.scheme == "https" else None,
                proxy=httpcore.Proxy(shown(proxy), login, ssl_context=tls) if proxy else None,
                network_backend=self.guard if guarded and not proxy else self.config.backend,
                max_connections=None,  # the pool loses a slot for each request that is cancelled in its queue
                max_keepalive_connections=20,
                keepalive_expiry=4,
            )
        return self.pools[key]

    def proxy_for(self, url: httpx.URL, *, trusted: bool) -> httpx.URL | None:
        proxy = self.config.https_proxy if url.scheme == "https" else self.config.http_proxy
        direct = not proxy or (trusted and is_loopback(url.host)) or bypasses_proxy(url, self.config.no_proxy)
        return None if direct else proxy

    def request(self, url: httpx.URL, extra: Mapping[str, str], body: bytes | None) -> httpcore.Request:
        headers = httpx.Headers({"Accept": "*/*", "Accept-Encoding": "gzip", "Accept-Language": "*"})
        headers["User-Agent"] = self.config.user_agent
        if url.userinfo:
            headers["Authorization"] = f"Basic {base64.b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
        headers.update(extra)
        return httpcore.Request(
            "GET" if body is None else "POST",
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=httpx.Request("GET", url, headers=headers, content=body).headers.raw,  # adds Host and the length
            content=body,
            extensions={"timeout": {"connect": 10}},
        )

    async def send(
        self, url: httpx.URL, headers: Mapping[str, str], body: bytes | None = None, *, trusted: bool = True
    ) -> Response:
        """One request. Only a service that the config names is trusted to be at any address."""
        if (proxy := self.proxy_for(url, trusted=trusted)) and not trusted:
            await self.guard.addresses(url.raw_host.decode(), proxied=True)
        pool = self.pool(url, proxy, guarded=not trusted)
        try:
            async with self.slots[url.netloc if trusted else b""]:
                reply = await pool.handle_async_request(self.request(url, headers, body))
                async with aclosing(reply):
                    response = Response(url, reply.status, httpx.Headers(reply.headers), b"")
                    if 300 <= reply.status < 400:
                        return response
                    if BINARY_TYPE.match(response.content_type) and not TEXT_PATH.search(url.path):
                        raise Failure(f"this is a binary file ({clip(response.content_type, 60)}), not text")
                    return replace(response, body=await read_body(reply, response.headers, self.config.max_bytes))
        except (*TRANSPORT_ERRORS, zlib.error) as error:
            raise transport_failure(error, url, proxy) from None

    async def get(self, url: httpx.URL | str, headers: Mapping[str, str], *, trusted: bool = True) -> Response:
        """Follows redirects. Trust and credentials stay with the first origin."""
        first = url = httpx.URL(url)
        for _ in range(MAX_REDIRECTS + 1):
            home = (url.scheme, url.netloc) == (first.scheme, first.netloc)
            sent = {name: value for name, value in headers.items() if home or name != "Authorization"}
            response = await self.send(url, sent, trusted=trusted and home)
            if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
                return response
            url = redirect_target(url, response.headers["location"])
        raise Failure(REDIRECT_LOOP)

    async def aclose(self) -> None:
        for pool in self.pools.values():
            await pool.aclose()


def redirect_target(url: httpx.URL, location: str) -> httpx.URL:
    try:
        return page_url(absolute(str(url), location))
    except Failure:
        raise Failure("it redirects to something that is not a valid http or https URL") from None


class Workers:
    """Threads for the work that would stall the event loop.

    Large pages take turns, which bounds memory and loses nothing under the GIL. PDFs must take turns.
    """

    def __init__(self) -> None:
        sizes = {"small": 4, "large": 1, "pdf": 1, "views": 4}
        self.lanes = {lane: ThreadPoolExecutor(size) for lane, size in sizes.items()}

    async def run(self, lane: str, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.lanes[lane], work, *arguments)

    async def convert(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        return await self.run("large" if size > 2_000_000 else "small", work, *arguments)

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.shutdown(wait=False, cancel_futures=True)


# ---------------------------------------------------------------------------------------------------------------------
# SearXNG
# ---------------------------------------------------------------------------------------------------------------------

START_SEARXNG = "docker run -d -p 127.0.0.1:8888:8080 searxng/searxng"
TURN_JSON_ON = "use_default_settings: true\nsearch: {formats: [html, json]}"
CREDENTIALS = "check SEARXNG_URL, and put any credentials in it or in SEARXNG_HEADERS"
LIMITER = (
    "its limiter refused the search; turn the limiter off, or add this machine's address to pass_ip in limiter.toml"
)
SEARCH_COMMAND = r"(?:!!|[!:]\w|<\d+(?!\S))"  # a word that SearXNG takes for a bang, a language or a timeout
PHRASE = re.compile(r'(?<!\S)(-?"[^"]*")')
SITE_OPERATOR = re.compile(r"""(?<![^\s(])(-?)site:["']?(?:https?://)?[*.]*([^\s"'()]+)["']?""", re.I)
TRACKING_KEY = re.compile(r"utm_\w+|fbclid|gclid|msclkid|mc_[ce]id|srsltid|igshid|yclid|ref_src")
# What makes a news item, an image, a video or a paper useful: our name for it, and SearXNG's names.
DETAILS = {
    "source": ("metadata", "journal"), "author": ("author", "authors"), "length": ("length",), "image": ("img_src",),
    "size": ("resolution",), "doi": ("doi",), "pdf": ("pdf_url",),
}  # fmt: skip
# The HTML page in the shape of the JSON reply. A string is the XPath of a text, and a pair is a list: the XPath of its
# items, and their shape.
HTML_RESULT = {
    "url": ".//h3/a/@href | .//p[@class='result-url']/a/@href",
    "title": ".//h3 | .//span[@class='title']",
    "content": ".//p[@class='content' or @class='result-content']",
    "engines": (".//div[@class='engines']/span | .//p[@class='result-engines']/text()", "."),
    "template": "@class",
    "publishedDate": ".//time | .//div[span='Published date:']/span[2]",
    "metadata": "div[@class='highlight'] | .//div[span='Journal:']/span[2]",
    "author": ".//div[@class='result_author'] | .//div[span='Author:']/span[2]",
    "length": ".//*[@class='thumbnail_length' or @class='result_length']",
    "img_src": ".//a[@class='result-images-source']/@href",
    "resolution": ".//span[@class='image_resolution']",
    "doi": ".//div[span='DOI:']/span[2]",
    "pdf_url": ".//p[@class='altlink']/a[.='PDF']/@href",
}
HTML_FACT = {"label": "substring-before(dt, ' :')", "value": "dd"}
HTML_INFOBOX = {"infobox": "h2", "content": "p", "id": ".//li/bdi/a/@href", "attributes": (".//dl", HTML_FACT)}
HTML_REPLY = {
    "results": ("//*[@id='urls']//article[contains(@class, 'result')]", HTML_RESULT),
    "answers": ("//*[@id='answers']//*[@class='answer']", {"answer": ("*[not(self::a)]", "."), "url": "a/@href"}),
    "infoboxes": ("//aside[@class='infobox']", HTML_INFOBOX),
    "corrections": ("//*[@id='corrections']//input[@name='q']", "@value"),
    "suggestions": ("//*[@id='suggestions']//input[@name='q']", "@value"),
    "unresponsive_engines": ("//tr[td[@class='response-error']]", ("td", ".")),
}


def as_text(query: str) -> str:
    """Start each command-like word with a quote. Within a phrase, that takes ending the phrase before it."""
    parts = PHRASE.split(query)
    parts[::2] = (re.sub(rf"(?<!\S){SEARCH_COMMAND}\S*", r'"\g<0>"', part) for part in parts[::2])
    parts[1::2] = (re.sub(rf"\s+(?={SEARCH_COMMAND})", '" "', part) for part in parts[1::2])
    return "".join(parts)


@dataclass(frozen=True)
class Query:
    query: str
    page: int = 1
    categories: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    language: str = ""
    time_range: str = ""
    safesearch: str = ""

    def form(self) -> dict[str, str]:
        values = {
            "q": as_text(self.query),
            "pageno": str(self.page) if self.page > 1 else "",
            "categories": ",".join(self.categories),
            "engines": ",".join(self.engines),
            "language": self.language,
            "time_range": self.time_range,
            "safesearch": {"off": "0", "moderate": "1", "strict": "2"}.get(self.safesearch, ""),
            "locale": "en",  # of the reasons and labels, not of the results
        }
        return {name: value for name, value in values.items() if value}


@dataclass(frozen=True)
class Hit:
    url: str
    score: float | None
    engines: list[Json]
    result: Json  # as SearXNG gave it; most hits are never shown


@dataclass(frozen=True)
class Results:
    hits: list[Hit]
    extras: dict[str, list[str]]  # answers, infoboxes, corrections and suggestions
    failed: str  # the engines that did, and why
    notes: tuple[str, ...] = ()
    bytes: int = 0


def plain(value: Json) -> str:
    """One line of text for a field that may hold anything."""
    if isinstance(value, str | int | float):
        return one_line(str(value))
    return ", ".join(filter(None, map(plain, value))) if isinstance(value, list) else ""


def result_url(value: Json) -> str:
    url = plain(value).replace(" ", "%20")
    return f"https:{url}" if url.startswith("//") else url


def parse_hit(result: Json) -> Hit:
    score = round(score, 2) if isinstance(score := result.get("score"), int | float) and abs(score) < 1e9 else None
    return Hit(result_url(result.get("url")), score, as_list(result.get("engines") or result.get("engine")), result)


def image_url(result: Json) -> str:
    is_image = "images" in f"{result.get('template')} {result.get('category')}"
    return url if is_image and (url := result_url(result.get("img_src"))).startswith("http") else ""


def hit_record(hit: Hit) -> Json:
    get = hit.result.get
    details = {name: plain(found) for name, keys in DETAILS.items() if (found := list(filter(None, map(get, keys))))}
    details |= {"image": image_url(hit.result), "published": short_date(plain(get("pubdate") or get("publishedDate")))}
    if isinstance(length := get("length"), int | float) and 0 < length < 1e7:
        details["length"] = str(timedelta(seconds=int(length))).removeprefix("0:")
    pairs = get("kvmap").items() if isinstance(get("kvmap"), dict) else ()
    return {
        "title": clip(plain(get("title")), 150),
        "url": hit.url,
        "snippet": plain(get("content")) or "; ".join(f"{plain(key)}: {plain(value)}" for key, value in pairs),
        "engines": list(dict.fromkeys(clip(plain(name), 40) for name in hit.engines)),
        "score": hit.score,
        **{name: clip(text, 1000 if "://" in text else 120) for name, text in details.items() if text},
    }


def answer_text(answer: Json) -> str:
    if not isinstance(answer, dict):
        return clip(plain(answer), 500)
    translations = [each.get("text") for each in as_list(answer.get("translations"))]
    text = plain([answer.get("answer"), translations, (answer.get("current") or {}).get("summary")])
    return text and f"{clip(text, 500)} {result_url(answer.get('url'))}".strip()


def infobox_text(box: Json) -> str:
    attributes = [each for each in as_list(box.get("attributes")) if each.get("value")]
    facts = [f"{plain(each.get('label'))}: {plain(each['value'])}" for each in attributes]
    url = result_url(box.get("id") or next((each.get("url") for each in as_list(box.get("urls"))), ""))
    parts = [f"{plain(box.get('infobox'))}:", clip(plain(box.get("content")), 350), clip("; ".join(facts), 200), url]
    return joining(" ", *parts)


def each_sound(parse: Callable[[Json], T], items: Json) -> list[T]:
    """Engines fill these in, and one that does it oddly must not fail the search."""
    parsed = []
    for item in as_list(items):
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            parsed.append(parse(item))
    return parsed


def parse_results(reply: Json) -> Results:
    hits = [hit for hit in each_sound(parse_hit, list(reply["results"])) if len(hit.url) <= MAX_URL_CHARS]
    extras = {
        "answers": each_sound(answer_text, reply.get("answers"))[:3],
        "infoboxes": each_sound(infobox_text, reply.get("infoboxes"))[:1],
        "corrections": [clip(plain(each), 100) for each in as_list(reply.get("corrections"))[:2]],
        "suggestions": [clip(plain(each), 60) for each in as_list(reply.get("suggestions"))[:4]],
    }
    failed = ", ".join(f"{plain(each[0])} ({plain(each[1:2])})" for each in as_list(reply.get("unresponsive_engines")))
    ranked = sorted(hits, key=lambda hit: -(hit.score or 0))
    extras = {name: kept for name, texts in extras.items() if (kept := list(filter(None, texts)))}
    return Results(ranked, extras, clip(failed, 400))


def lxml_tree(html: str) -> Any:
    """For XPath on pages whose layout we know."""
    return etree.fromstring(f"{html}<p>".encode(), etree.HTMLParser(encoding="utf-8"))


def scrape(node: Any, shape: Json) -> Json:
    if isinstance(shape, dict):
        return {name: scrape(node, inner) for name, inner in shape.items()}
    if isinstance(shape, tuple):
        return [scrape(item, shape[1]) for item in node.xpath(shape[0])]
    text = node if isinstance(node, str) else node.xpath(f"string({shape})")
    return re.sub("^(?:Author|Length): ", "", one_line(text))


def scrape_results(html: str) -> Json:
    """A result page as the JSON that the instance would have given, or None if it is no result page."""
    root = lxml_tree(html)
    return scrape(root, HTML_REPLY) if root.xpath("//*[@id='urls']") else None


def split_url(url: str) -> tuple[str, str, str]:
    """The host, the path and the query, without what differs between copies of one address."""
    parts = re.match(r"(?:\w+://)?(?:[^/?#]*@)?([^/?#]*)([^?#]*)\??([^#]*)(#[/!].*)?", url, re.I)
    host, path, query, route = parts.groups("") if parts else ("", "", "", "")
    pairs = sorted(pair for pair in query.split("&") if pair and not TRACKING_KEY.fullmatch(pair.partition("=")[0]))
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host.lower(), unquote(path).rstrip("/"), "&".join(pairs) + route


def on_site(url: str, site: str) -> bool:
    (host, path, _), (wanted_host, wanted_path, _) = split_url(url), split_url(site)
    within = f".{host if ':' in wanted_host else host.partition(':')[0]}".endswith(f".{wanted_host}")
    return within and path.lower().startswith(wanted_path.lower().partition("*")[0])


def refine(results: Results, query: Query) -> Results:
    """Enforce site:, which some engines ignore, and show each address once."""
    sites = [(sign, site.rstrip(",.")) for sign, site in SITE_OPERATOR.findall(PHRASE.sub("", query.query))]
    wanted, unwanted = ([site for sign, site in sites if sign == kind] for kind in ("", "-"))
    unique: dict[Hashable, Hit] = {}
    for hit in results.hits:
        matches = partial(on_site, hit.url)
        if sites and (any(map(matches, unwanted)) or (wanted and not any(map(matches, wanted)))):
            continue
        key = (split_url(hit.url.replace("//www.", "//", 1)), image_url(hit.result)) if hit.url else id(hit)
        unique[key] = replace(first, engines=first.engines + hit.engines) if (first := unique.get(key)) else hit
    lost = bool(results.hits) and not unique
    return replace(results, hits=list(unique.values()), notes=("The site: filter removed every result.",) * lost)


def known_names(kind: str, given: tuple[str, ...], spellings: dict[str, str]) -> tuple[str, ...]:
    """SearXNG would drop an unknown name, and run a general search without a word."""
    for name in given:
        if name.lower() not in spellings:
            valid = list(dict.fromkeys(spellings.values()))
            valid = list(dict.fromkeys(difflib.get_close_matches(name.lower(), valid) + valid))
            raise BadArgument(f'{kind} has the unknown name "{clip(name, 40)}". Valid: {clip(", ".join(valid), 1500)}')
    return tuple(spellings[name.lower()] for name in given)


def checked_query(query: Query, about: Json) -> Query:
    engines = sorted(about["engines"], key=lambda engine: not engine.get("enabled"))
    shortcuts = {str(engine.get("shortcut")).lower(): engine["name"] for engine in engines}
    categories = {name.lower(): name for name in about["categories"]}
    names = shortcuts | {engine["name"].lower(): engine["name"] for engine in engines}
    return replace(
        query,
        engines=known_names("engines", query.engines, names),
        categories=known_names("categories", query.categories, categories),
    )


def skipped_engines(query: Query, about: Json) -> list[str]:
    """SearXNG skips, without a trace, the engines that lack time ranges or pages."""
    categories = set(query.categories or (() if query.engines else ("general",)))
    chosen = [
        engine for engine in about["engines"]
        if engine["name"] in query.engines or (engine.get("enabled") and categories & set(engine["categories"]))
    ]  # fmt: skip
    notes = []
    for name, used, feature in (
        ("time_range", query.time_range, "time_range_support"),
        ("page", query.page > 1, "paging"),
    ):
        if used and (lacking := [engine["name"] for engine in chosen if not engine.get(feature)]):
            which = "None of the engines supports" if len(lacking) == len(chosen) else "Some engines don't support"
            notes.append(f"{which} {name}, so SearXNG skipped {clip(', '.join(lacking), 150)}; try without it.")
    return notes


class Instance:
    """One SearXNG."""

    def __init__(self, url: httpx.URL, headers: Mapping[str, str], web: Web, cache: Cache) -> None:
        self.url, self.name, self.web, self.cache = url, shown(url), web, cache
        self.headers = {"Accept": "application/json, text/html", **headers}  # the limiter insists on text/html
        self.endpoint = url.join("search")
        self.json_off_until = -math.inf

    async def search(self, query: Query) -> Results:
        if (query.engines or query.categories) and (about := await self.about()):
            query = checked_query(query, about)
        reply, size = await self.ask(query.form())
        with documented_format("SearXNG"):
            results = replace(refine(parse_results(reply), query), bytes=6 * size)
        if results.hits or results.notes:
            return results
        about = await self.about() if query.time_range or query.page > 1 else {"engines": []}
        notes = skipped_engines(query, about) if about else ["The engines may lack time_range or page; try without."]
        if results.failed and not {"answers", "infoboxes"} & set(results.extras):
            advice = " ".join(notes).rstrip(".") or "Try again later, or other engines"
            raise Failure(f"no results, and these engines failed: {results.failed}. {advice}")
        return replace(results, notes=tuple(notes))

    async def about(self) -> Json:
        """The instance's /config, or None if it can't be had."""

        async def fetch() -> Json:
            with deadline(3), documented_format("SearXNG"):
                about = (await self.web.send(self.url.join("config"), self.headers)).json()
                skipped_engines(checked_query(Query(""), about), about)  # proves its shape
                return about

        with suppress(Failure):
            return await self.cache.get(self.url, fetch, lambda about: 4 * len(str(about)))

    async def ask(self, form: dict[str, str]) -> tuple[Json, int]:
        """The reply, from JSON or else from the HTML page, and its size."""
        now = self.web.config.clock()
        if now >= self.json_off_until and (response := await self.send(form | {"format": "json"})).status != 403:
            reply = self.accepted(response).json()
        else:
            response = self.accepted(await self.send(form))
            if (reply := await asyncio.to_thread(scrape_results, response.text())) and now >= self.json_off_until:
                self.json_off_until = now + 3600
        if not isinstance(reply, dict) or "results" not in reply:
            raise Failure(f"its answer is not search results, perhaps a login page; {CREDENTIALS}")
        return reply, len(response.body)

    async def send(self, form: dict[str, str]) -> Response:
        url, encoded = self.endpoint, urlencode(form).encode()
        if len(encoded) < 3500:  # what fits in the request buffers of uWSGI and nginx
            return await self.web.send(url.copy_with(query=encoded), self.headers)
        return await self.web.send(url, self.headers | {"Content-Type": "application/x-www-form-urlencoded"}, encoded)

    def accepted(self, response: Response) -> Response:
        """No redirect is followed, since the query and the credentials would go along."""
        if response.status == 200:
            return response
        target = shown(absolute(shown(response.url), response.headers.get("location", ""))).partition("?")[0]
        moved = 300 <= response.status < 400
        if response.status == 429 or (moved and target in (self.name, shown(self.url.join("/")))):
            raise Failure(LIMITER)
        if moved:
            raise Failure(f"it redirects to {clip(target, 200)}; set SEARXNG_URL to the instance's final address")
        if response.status == 400 and isinstance(reply := response.json(), dict):
            raise BadArgument(f"SearXNG refused the search: {clip(plain(reply.get('error')), 200)}")
        if response.status in (401, 403):
            raise Failure(f"{response.status_line}; {CREDENTIALS}")
        raise Failure(f"{response.status_line}; check SEARXNG_URL, with its path, and the instance's log")


class Searxng:
    def __init__(self, config: Config, web: Web, cache: Cache) -> None:
        self.cache = cache
        headers = chain([config.search_headers], repeat({}))
        self.instances = [Instance(url, next(headers), web, cache) for url in config.instances]
        # Every instance gets its turn within a call, with time left to read the top hits.
        self.timeout_seconds = min(config.search_timeout_seconds, (MAX_CALL_SECONDS - 11) / len(self.instances))

    async def search(self, query: Query) -> Results:
        work = partial(self.fail_over, query, self.instances)
        return await self.cache.get(query, work, lambda found: found.bytes if found.hits or not found.failed else 0)

    async def fail_over(self, query: Query, instances: list[Instance]) -> Results:
        failures = []
        for instance in instances:
            try:
                with deadline(self.timeout_seconds):
                    return await instance.search(query)
            except BadArgument:  # a refused query would be refused by every replica
                raise
            except Failure as error:
                failures.append(f"SearXNG at {instance.name}: {error}.")
        if any("could not connect" in failure for failure in failures):
            failures.append(f"Set SEARXNG_URL to a running one, or start one: {START_SEARXNG}")
        raise Failure(" ".join(failures))


# ---------------------------------------------------------------------------------------------------------------------
# Site handlers
# ---------------------------------------------------------------------------------------------------------------------

MAX_API_PAGES = 5  # of 100 comments or answers
WIKIPEDIA_CLUTTER = word_set("""
    ambox catlinks hatnote metadata mw-editsection mw-ref mw-references-wrap navbox navbox-styles noprint reference
    references reflist side-box sidebar sistersitebox vertical-navbox""")


def nested(markdown: str) -> str:
    """A post, made unable to pose as another post or to swallow the next: headings lowered, fences closed."""
    document = Document(TAG_CHARACTERS.sub("", markdown).replace("\r\n", "\n").strip("\n"))
    pieces, position = [], 0
    for heading in document.headings:
        if heading.level < SIGNATURE_LEVEL:
            pieces += [document.text[position : heading.start], f"{'#' * min(heading.level + 2, 6)} {heading.markup}"]
            line = re.compile(r"[ \d.]*#{1,6}[ \t].*|.*\n.*").match(document.text, heading.start)
            position = line.end() if line else heading.start
    return "".join(pieces) + document.excerpt(position, len(document.text))


def github_login(item: Json) -> str:
    return literal((item.get("user") or {}).get("login") or "a deleted user")


def github_date(item: Json) -> str:
    return plain(item.get("created_at") or item.get("submitted_at"))


def github_comment(comment: Json) -> str:
    state = plain(comment.get("state")).lower().replace("_", " ")
    if not comment.get("body") and state in ("", "commented", "pending"):
        return ""  # the shell around a review's line comments
    about = f"## {'Review' if state else 'Comment'} by {github_login(comment)}, {short_date(github_date(comment))}"
    if path := comment.get("path"):
        about += f", on {literal(path)}" + (f" line {comment['line']}" if comment.get("line") else "")
    hunk = "" if comment.get("in_reply_to_id") else comment.get("diff_hunk")
    code = fenced("\n".join(hunk.splitlines()[-4:]), "diff") if hunk else ""
    return joining("\n\n", about + f" ({state})" * bool(state), code, nested(comment.get("body") or ""))


def format_issue(issue: Json, comments: list[Json], cut: bool) -> Page:
    pull = issue.get("pull_request")
    state = "merged" if pull and pull.get("merged_at") else plain([issue["state"], issue.get("state_reason")])
    labels = plain([label.get("name") if isinstance(label, dict) else label for label in issue.get("labels") or []])
    kind = "Issue" if pull is None else "Pull request"
    author, date = github_login(issue), short_date(github_date(issue))
    text = joining(
        "\n\n",
        f"# {literal(issue['title'])}",
        joining("; ", f"{kind}, {state}", f"by {author}", labels and f"labels: {literal(labels)}"),
        f"[This thread is cut: only the first {MAX_API_PAGES * 100} comments of each kind are here.]" * cut,
        nested(issue.get("body") or ""),
        *map(github_comment, sorted(comments, key=github_date)),
    )
    return Page(issue["html_url"], "github", Document(text), issue["title"], author, date)


def post_author(post: Json) -> tuple[str, str]:
    name = unescape((post.get("owner") or {}).get("display_name") or "a deleted user")
    return name, datetime.fromtimestamp(post.get("creation_date", 0), UTC).date().isoformat()


def post_body(post: Json, url: str) -> str:
    return nested(convert_html(post["body"], url, full_page=True).markdown)


def format_answer(answer: Json, site: str, linked: str) -> str:
    name, date = post_author(answer)
    kind = "Accepted answer" if answer.get("is_accepted") else "Answer"
    marks = f"score {answer['score']}" + ", the linked answer" * (str(answer["answer_id"]) == linked)
    url = f"https://{site}/a/{answer['answer_id']}"
    return joining("\n\n", f"## {kind} by {literal(name)} ({marks})", f"{date}, {url}", post_body(answer, url))


def format_question(question: Json, answers: list[Json], cut: bool, site: str, linked: str) -> Page:
    title, url, tags = unescape(question["title"]), question["link"], literal(plain(question.get("tags")))
    answers = sorted(answers, key=lambda answer: (not answer.get("is_accepted"), -answer["score"]))
    text = joining(
        "\n\n",
        f"# {literal(title)}",
        joining("; ", f"Score {question['score']}", f"tags: {tags}", plain(question.get("content_license"))),
        post_body(question, url),
        *([format_answer(answer, site, linked) for answer in answers] or ["No answers yet."]),
        f"[Cut: only the {len(answers)} answers with the most votes are here.]" * cut,
    )
    return Page(url, "stackexchange", Document(text), title, *post_author(question))


def format_article(response: Response, site: str) -> Page:
    article = convert_html(response.text(), f"https://{site}/wiki/", full_page=True, without=WIKIPEDIA_CLUTTER)
    title = article.facts.title
    url = f"https://{site}/wiki/{quote(title.replace(' ', '_'), safe='/:(),')}"
    return Page(url, "wikipedia", Document(article.markdown), title)


def format_abstract(response: Response, paper: str) -> Page:
    root = lxml_tree(response.text())
    title, authors, date, abstract, doi = (
        [one_line(text) for text in root.xpath(f"//meta[@name='citation_{name}']/@content")]
        for name in ("title", "author", "date", "abstract", "doi")
    )
    if not title or not abstract:
        raise Failure("the page has no abstract")
    links = [f"Full text: https://arxiv.org/pdf/{paper}", *(f"DOI: {literal(each)}" for each in doi)]
    links += [f"HTML: https://arxiv.org/html/{paper}" for _ in root.xpath("//a[@id='latexml-download-link']")[:1]]
    names, listed = "; ".join(authors), "\n".join(f"- {link}" for link in links)
    text = (
        f"# {literal(title[0])}\n\nAuthors: {literal(names)}\n\n## Abstract\n\n{escape_block(abstract[0])}\n\n{listed}"
    )
    return Page(f"https://arxiv.org/abs/{paper}", "arxiv", Document(text), title[0], names, short_date(plain(date)))


def format_paper(response: Response, paper: str) -> Page:
    html, url = response.text(), f"https://arxiv.org/html/{paper}"
    article = html[max(html.find("<article"), 0) :].partition("</article>")[0]
    return checked(html_page(url, "arxiv", convert_html(article, url, full_page=True)))


def is_pdf(response: Response) -> bool:
    return response.body[:1024].lstrip().startswith(b"%PDF-") or "application/pdf" in response.content_type


class Sites:
    """The fetches of the site handlers. Each takes the named groups of its pattern."""

    def __init__(self, config: Config, web: Web, workers: Workers, rests: Rests) -> None:
        self.config, self.web, self.workers, self.rests = config, web, workers, rests

    async def get(self, url: str, headers: Mapping[str, str] | None = None) -> Response:
        response = await self.web.get(url, headers or {})
        if response.status in (401, 403, 429) or response.status >= 500:
            spent = response.headers.get("x-ratelimit-remaining") == "0"
            reset = float(response.headers.get("x-ratelimit-reset", 0)) - time.time() if spent else 60
            raise response.unavailable(response.status_line, max(reset, 1))
        if response.status not in (200, 400) or (response.status == 400 and b"error_id" not in response.body):
            raise Failure(response.status_line)
        return response

    async def format(self, formatter: Callable[..., Page], response: Response, *arguments: Any) -> Page:
        return await self.workers.convert(len(response.body), formatter, response, *arguments)

    async def github(self, path: str, media_type: str = "json") -> Response:
        headers = {
            "Accept": f"application/vnd.github{'.raw' * (media_type == 'raw')}+json",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        if self.config.github_token:
            headers["Authorization"] = f"Bearer {self.config.github_token}"
        return await self.get(f"{self.config.github_api_url}/repos/{path}", headers)

    async def github_issue(self, repository: str, issue_number: str) -> Page:
        issue = (await self.github(f"{repository}/issues/{issue_number}")).json()
        lists = [f"issues/{issue_number}/comments"] if issue["comments"] else []
        lists += [f"pulls/{issue_number}/{kind}" for kind in ("reviews", "comments") if "pull_request" in issue]
        comments, cut = [], False
        for path in lists:
            for page in range(1, MAX_API_PAGES + 1):
                response = await self.github(f"{repository}/{path}?per_page=100&page={page}")
                comments += response.json()
                if 'rel="next"' not in response.headers.get("link", ""):
                    break
            else:
                cut = True
        return await self.workers.run("small", format_issue, issue, comments, cut)

    async def github_readme(self, repository: str) -> Page:
        response = await self.github(f"{repository}/readme", "raw")
        if not response.body.strip():
            raise Failure("the README is empty")
        url = f"https://github.com/{repository}"
        return await self.workers.run("small", markdown_page, url, "github", response.text(), repository)

    async def github_file(self, repository: str, path: str) -> Page:
        response = await self.get(f"{self.config.github_raw_url}/{repository}/{path}")
        url = f"https://github.com/{repository}/blob/{path}"
        if is_pdf(response):
            return await self.workers.run("pdf", pdf_page, url, "github", response.body)
        return await self.format(lambda file: text_page(url, "github", file.text(), file.content_type), response)

    async def stack_exchange(self, path: str, site: str, options: str = "") -> Json:
        response = await self.get(f"{self.config.stack_exchange_url}/{path}?site={site}&filter=withbody{options}")
        reply = response.json()
        if reply.get("error_id", 400) != 400:  # 400 is a bad id or site; throttling is 502, under HTTP 400 too
            wait = re.search(r"available in (\d+) seconds", reply.get("error_message", ""))
            raise Unavailable(plain(reply.get("error_name")), int(wait[1]) if wait else 60)
        if backoff := reply.get("backoff") or (reply.get("quota_remaining") == 0) * 3600:
            self.rests.begin("stackexchange", Unavailable("it asked for a pause", backoff))
        if not reply.get("items") and not options:
            raise Failure("no such post; it may have been deleted")
        return reply

    async def question(self, site: str, answer_id: str | None, question_id: str | None = None) -> Page:
        site = site.removeprefix("www.")
        if not question_id:
            question_id = (await self.stack_exchange(f"answers/{answer_id}", site))["items"][0]["question_id"]
        question = (await self.stack_exchange(f"questions/{question_id}", site))["items"][0]
        answers, more = [], bool(question.get("answer_count", 1))
        for page in range(1, MAX_API_PAGES + 1 if more else 1):
            options = f"&sort=votes&order=desc&pagesize=100&page={page}"
            reply = await self.stack_exchange(f"questions/{question_id}/answers", site, options)
            answers += reply["items"]
            if not (more := bool(reply.get("has_more"))) or reply.get("backoff"):
                break
        return await self.workers.run("small", format_question, question, answers, more, site, answer_id)

    async def wikipedia(self, language: str, title: str) -> Page:
        base = self.config.wikipedia_url.format(language=language)
        response = await self.get(f"{base}/w/rest.php/v1/page/{quote(unquote(title), safe='')}/html")
        return await self.format(format_article, response, f"{language}.wikipedia.org")

    async def arxiv(self, kind: str, paper: str) -> Page:
        paper = re.sub(r"\.[A-Za-z-]+/", "/", paper)  # an old id's subject class is no part of it
        if kind == "abs":
            return await self.format(format_abstract, await self.get(f"{self.config.arxiv_url}/abs/{paper}"), paper)
        try:
            return await self.format(format_paper, await self.get(f"{self.config.arxiv_url}/html/{paper}"), paper)
        except Unavailable:
            raise
        except Failure:  # not every paper has an HTML version
            response = await self.get(f"{self.config.arxiv_url}/pdf/{paper}")
            return await self.workers.run("pdf", pdf_page, f"https://arxiv.org/pdf/{paper}", "arxiv", response.body)


GITHUB = (
    r"(?:www\.)?github\.com/(?!(?:advisories|apps|collections|features|marketplace|orgs|settings|sponsors|topics"
    r"|trending|users)/)(?P<repository>[\w-]+/[\w.-]+?)"
)
STACK_EXCHANGE = (
    r"(?P<site>(?:[\w-]+\.)*(?:(?:askubuntu|serverfault|stackapps|stackexchange|stackoverflow|superuser)\.com"
    r"|mathoverflow\.net))"
)
QUESTION = r"(?:questions|q)/(?P<question_id>\d+)(?:/[^/?]*(?:/(?P<answer_id>\d+))?)?"
WIKIPEDIA = r"(?!www\.)(?P<language>[a-z-]{2,})(?:\.m)?\.wikipedia\.org/wiki/(?!(?:Special|Category)(?::|%3A))"
ARXIV = r"(?:www\.|export\.)?arxiv\.org/(?P<kind>abs|pdf|html)"
PAPER = r"(?P<paper>(?:\d{4}\.\d{4,5}|[a-z-]+(?:\.[A-Za-z-]+)?/\d{7})(?:v\d+)?)"
ANY_QUERY = r"/?(?:\?.*)?"
# The service that rests, a pattern for the host, path and query, and the fetch.
SITE_HANDLERS: tuple[tuple[str, str, Callable[..., Awaitable[Page]]], ...] = (
    ("github", rf"{GITHUB}/(?:issues|pull)/(?P<issue_number>\d+){ANY_QUERY}", Sites.github_issue),
    ("github", rf"{GITHUB}(?:\.git)?/?(?:\?tab=readme.*)?", Sites.github_readme),
    ("github files", rf"{GITHUB}/blob/(?P<path>[^?]+){ANY_QUERY}", Sites.github_file),
    ("stackexchange", rf"{STACK_EXCHANGE}/{QUESTION}{ANY_QUERY}", Sites.question),
    ("stackexchange", rf"{STACK_EXCHANGE}/a/(?P<answer_id>\d+)(?:/\d+)?{ANY_QUERY}", Sites.question),
    ("wikipedia", rf"{WIKIPEDIA}(?P<title>[^?]+)(?:\?(?!.*\b(?:oldid|diff|action)=).*)?", Sites.wikipedia),
    ("arxiv", rf"{ARXIV}/{PAPER}(?:\.pdf)?{ANY_QUERY}", Sites.arxiv),
)


# ---------------------------------------------------------------------------------------------------------------------
# Reader tiers
# ---------------------------------------------------------------------------------------------------------------------

HARMLESS_KEYS = word_set("hl lang language locale p page sort tab v version view")
# A UUID, a long run of hex or of anything, a JWT, a path parameter or an address, or a name that announces a token.
TOKEN_LIKE = re.compile(
    r"[0-9a-f]{8}-[0-9a-f]{4}-|[0-9a-f]{16}|[a-z0-9]{28}|eyJ|[;=@]"
    r"|/(?:\w+[-_])?(?:activate|confirm|invite|magic|reset|s|secret|share|token|unsubscribe|verify)(?:[-_]\w+)?/[^/]",
    re.I,
)
# The statuses that are about the reader and not the page, and the rest that follows without a Retry-After.
READER_OUTAGES = {
    401: ("it wants a valid API key", 600),
    402: ("out of credit", 600),
    429: ("out of quota", 600),
    503: ("it is down", 60),
}
SLOW_PAGES_BEFORE_REST = 3


def looks_random(segment: str) -> bool:
    """Whether it switches between cases, or between letters and digits, more than words do."""
    switches = len(re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])|[A-Z](?=[A-Z][a-z])", segment))
    capitals = sum(map(str.isupper, segment))
    return (len(segment) >= 8 and switches >= 3) or (len(segment) >= 16 and switches + capitals > len(segment) / 3)


def looks_public(url: httpx.URL) -> bool:
    """Whether a URL's text is fit for a third party. When in doubt it isn't: the local reader can read it."""
    if url.port or url.userinfo or PRIVATE_NAME.search(url.host) or TOKEN_LIKE.search(url.host + url.path):
        return False
    pairs = [pair.partition("=") for pair in url.query.decode().split("&") if pair]
    parts = [*url.host.split("."), *url.path.split("/"), *(value for _, _, value in pairs)]
    harmless = all(key in HARMLESS_KEYS and re.fullmatch(r"[\w.-]{0,16}", value) for key, _, value in pairs)
    return harmless and not any(map(looks_random, parts))


def local_page(response: Response, full_page: bool) -> Page | httpx.URL:
    """The page in a download, or the URL that it sends the reader on to."""
    url, text, kind = shown(response.url.copy_with(fragment=None)), response.text(), response.content_type
    unlabelled = not kind or "octet-stream" in kind
    is_html = "html" in kind or (unlabelled and re.match(r"\s*<(?:!doctype html|html|head|body)", text, re.I))
    if not is_html or (not text[:1000].lstrip().startswith("<") and "\0" in text[:1000]):
        return text_page(url, "local", text, kind)
    conversion = convert_html(text, url, full_page=full_page)
    if conversion.refresh:
        return redirect_target(response.url, conversion.refresh)
    page = html_page(url, "local", conversion)
    if conversion.has_text and not full_page and not page.document.text:
        raise Failure("the page has no content, so a script may fill it in; full_page=true shows its navigation")
    return checked(page)


def outside_page(url: httpx.URL, reader: str, data: Json) -> Page:
    final = result_url(data.get("url"))
    title = plain(data.get("title")).removeprefix("Converted Content")
    page = markdown_page(shown(final if final.startswith("http") else url), reader, data.get("content") or "", title)
    return checked(replace(page, published=short_date(plain(data.get("publishedTime")))))


class Reader:
    """Reads a URL through its site's handler or the tiers."""

    def __init__(self, config: Config, web: Web, cache: Cache, workers: Workers) -> None:
        self.config, self.web, self.cache, self.workers = config, web, cache, workers
        self.rests = Rests(config.clock)
        self.sites = Sites(config, web, workers, self.rests)
        self.tiers = {"markdown.new": self.markdown_new, "jina": self.jina, "local": self.local}
        self.slow_on: dict[str, set[httpx.URL]] = defaultdict(set)  # since the reader last won

    async def read(self, url: httpx.URL, *, full_page: bool = False) -> Page:
        url = url.copy_with(fragment=None)
        work = partial(self.fetch, url, full_page)
        return await self.cache.get((url, full_page), work, lambda page: page.document.bytes())

    async def fetch(self, url: httpx.URL, full_page: bool) -> Page:
        reasons: dict[str, str] = {}
        limit = min(self.config.read_timeout_seconds, MAX_CALL_SECONDS - 3)
        with anyio.move_on_after(limit):
            page = None if full_page else await self.ask_site(url, reasons, min(10, limit / 2))
            if page := page or await self.race(url, await self.readers_for(url, full_page), full_page, reasons):
                return page
        late = f"no answer within {limit:g} s (SEARXNG_MCP_READ_TIMEOUT_SECONDS)"
        raise Failure("; ".join(f"{name}: {reason or late}" for name, reason in reasons.items()) or late)

    async def ask_site(self, url: httpx.URL, reasons: dict[str, str], limit_seconds: float) -> Page | None:
        address = shown(url).partition("://")[2]
        for name, pattern, fetch in SITE_HANDLERS:
            if match := re.fullmatch(pattern, address):
                try:
                    with self.rests.guarding(name), deadline(limit_seconds, Unavailable), documented_format(name):
                        return await fetch(self.sites, **match.groupdict())
                except Failure as failure:
                    reasons[name] = str(failure)
        return None

    async def readers_for(self, url: httpx.URL, full_page: bool) -> list[str]:
        readers = list(self.config.readers)
        if readers == ["local"]:
            return readers
        if looks_public(url) and not full_page and not ("local" in readers and TEXT_PATH.search(url.path)):
            found = await self.web.guard.resolve(url.raw_host.decode())
            if found and all(is_public(each) and not in_networks(each, self.config.allowed_networks) for each in found):
                return readers
        if "local" not in readers:
            raise Failure("only the local reader may read this, and SEARXNG_MCP_READERS leaves it out")
        return ["local"]

    async def race(self, url: httpx.URL, waiting: list[str], full_page: bool, reasons: dict[str, str]) -> Page | None:
        """A failure starts the next tier at once, silence starts it alongside, and the first good page wins."""
        head_start = min(self.config.head_start_seconds, self.config.read_timeout_seconds / (len(waiting) + 1))
        silent: set[str] = set()
        with jobs() as running:
            try:
                while waiting or running:
                    if waiting:
                        name = waiting.pop(0)
                        running[name], reasons[name] = Job(partial(self.tiers[name], url, full_page)), ""
                    outcomes = await finished(running, head_start if waiting else None)
                    silent |= set() if outcomes else set(running)
                    for name, outcome in outcomes.items():
                        if isinstance(outcome, Page):
                            self.slow_on.pop(name, None)
                            return outcome
                        reasons[name] = str(outcome)
            finally:
                for name in silent & set(running) - {"local"}:
                    self.note_slow(name, url)
        return None

    def note_slow(self, name: str, url: httpx.URL) -> None:
        self.slow_on[name].add(url)
        if len(self.slow_on[name]) >= SLOW_PAGES_BEFORE_REST:
            self.rests.begin(name, Unavailable("too slow on several pages in a row", 120))
            del self.slow_on[name]

    async def post(self, service: httpx.URL | str, payload: Json, headers: Mapping[str, str]) -> Json:
        """Both services mangle a URL that is passed in the path, so it goes in the body."""
        headers = {"Accept": "application/json", "Content-Type": "application/json", **headers}
        response = await self.web.send(httpx.URL(service), headers, json.dumps(payload).encode())
        if response.status in READER_OUTAGES:
            cause, rest_seconds = READER_OUTAGES[response.status]
            raise response.unavailable(f"{cause} ({response.status_line})", rest_seconds)
        reply = await self.workers.convert(len(response.body), response.json)
        if not isinstance(reply, dict) or response.status != 200 or reply.get("success") is False:
            cause = plain(reply.get("error") or reply.get("message")) if isinstance(reply, dict) else "not JSON"
            raise Failure(f"{response.status_line}, {clip(cause, 120)}")
        return reply

    async def markdown_new(self, url: httpx.URL, _full_page: bool) -> Page:
        with self.rests.guarding("markdown.new"), documented_format("markdown.new"):
            reply = await self.post(self.config.markdown_new_url, {"url": str(url), "retain_images": False}, {})
            return await self.workers.run("small", outside_page, url, "markdown.new", reply)

    async def jina(self, url: httpx.URL, _full_page: bool) -> Page:
        headers = {"X-Retain-Images": "none", "DNT": "1"}
        if self.config.jina_key:
            headers["Authorization"] = f"Bearer {self.config.jina_key}"
        with self.rests.guarding("jina"), documented_format("Jina"):
            data = (await self.post(self.config.jina_url, {"url": str(url)}, headers)).get("data") or {}
            if warning := re.search(r"Target URL returned error.*|.*CAPTCHA.*", data.get("warning") or ""):
                raise Failure(clip(plain(warning[0]), 120))  # a failing target still gives 200
            return await self.workers.run("small", outside_page, url, "jina", data)

    async def local(self, url: httpx.URL, full_page: bool) -> Page:
        accept = {"Accept": f"{'' if full_page else 'text/markdown, '}text/html;q=0.9, */*;q=0.8"}
        for _ in range(MAX_REDIRECTS + 1):
            response = await self.web.get(url, accept, trusted=False)
            if not 200 <= response.status < 300:
                advice = "check the URL" if response.status in (404, 410) else "try later, or another source"
                raise Failure(f"the site answered {response.status_line}; {advice}")
            if is_pdf(response):
                return await self.workers.run("pdf", pdf_page, shown(response.url), "local", response.body)
            outcome = await self.workers.convert(len(response.body), local_page, response, full_page)
            if isinstance(outcome, Page):
                return outcome
            url = outcome
        raise Failure(REDIRECT_LOOP)


# ---------------------------------------------------------------------------------------------------------------------
# Tools
# ---------------------------------------------------------------------------------------------------------------------

MAX_READ_TOP = 5
READ_TOP_SECONDS = 9
LOCALE = re.compile(r"([a-z]{2,3}|auto)(?:[-_]([a-z]{4}))?(?:[-_](?:([a-z]{2})|\d{3}))?(?:\.utf-?8)?")
HIT_CHARS = 400  # of a plain result, which its snippet is cut to fit

Arguments = dict[str, Any]
Progress = Callable[[str], Awaitable[None]]


@dataclass(frozen=True)
class Reply:
    text: str
    data: Json = None
    readers: tuple[str, ...] = ()  # for the log


def language_code(value: Json) -> str:
    """SearXNG takes a language and a country, and no script or numbered region."""
    match = LOCALE.fullmatch(text_of(value).lower())
    if not match:
        raise ValueError("a language code, like en or pt-BR")
    country = match[3] or {"hans": "cn", "hant": "tw"}.get(match[2], "")
    return f"{match[1]}-{country.upper()}".rstrip("-")


def paragraph_numbers(value: Json) -> tuple[int, int | None]:
    if match := re.fullmatch(r"(\d{1,9})(?:\s*([-–—:]|\.\.|to)\s*(\d{0,9}))?", text_of(value)):
        first, last = int(match[1]), int(match[3]) if match[3] else None if match[2] else int(match[1])
        if 1 <= first <= (first if last is None else last):
            return first, last
    raise ValueError("paragraph numbers from 1, like 3, 2-5 or 10-")


def url_list(value: Json) -> tuple[str, ...]:
    found = several(partial(text_of, most=MAX_REPLY_CHARS), r"\n|,?\s+(?=https?://)")(value)
    if not 0 < len(found) <= MAX_URLS:
        raise ValueError(f"a list of 1 to {MAX_URLS} URLs")
    return cast(tuple[str, ...], found)


@dataclass(frozen=True)
class Parameter:
    type: str
    about: str
    parse: Parser = text_of
    choices: tuple[str, ...] = ()

    def schema(self) -> Json:
        items = {"type": "string"} if self.type == "array" else None
        schema = {"type": self.type, "description": self.about, "enum": list(self.choices), "items": items}
        return {key: value for key, value in schema.items() if value}


def one_of(*names: str, **spellings: str) -> Parameter:
    return Parameter("string", "", choice(*names, **spellings), names)


SEARCH_PARAMETERS = {
    "query": Parameter("string", "Search words; site:example.org and -site: work"),
    "max_results": Parameter("integer", "Default 8, at most 50", whole(1, 50)),
    "page": Parameter("integer", "Result page, from 1", whole(1, 1000)),
    "categories": Parameter("string", "Comma-separated: general, news, images, videos, science, it", several(text_of)),
    "engines": Parameter("string", "Comma-separated engine names", several(text_of)),
    "language": Parameter("string", "Like en or pt-BR", language_code),
    "time_range": one_of("day", "week", "month", "year"),
    "safesearch": one_of("off", "moderate", "strict", false="off", **{"0": "off", "1": "moderate", "2": "strict"}),
    "read_top": Parameter(
        "integer", "Also read this many top hits (0-5); 3 answers most questions", whole(0, MAX_READ_TOP)
    ),
    "format": one_of("markdown", "json", text="markdown", md="markdown"),
    "max_chars": Parameter("integer", "Size limit of the reply, 500 or more", reply_size),
}
VIEW_PARAMETERS = {
    "query": Parameter("string", "Return only the passages that answer this"),
    "section": Parameter("string", "Return only this heading's section, or this function or class"),
    "paragraph_range": Parameter("string", "Like 3, 2-5 or 10-", paragraph_numbers),
    "read_headings": Parameter("boolean", "Return only the outline", boolean),
    "max_chars": SEARCH_PARAMETERS["max_chars"],
    "links": Parameter("boolean", "false drops link targets, which saves tokens", boolean),
}
READ_PARAMETERS = {
    "url": Parameter("string", "", partial(text_of, most=MAX_URL_CHARS)),
    **VIEW_PARAMETERS,
    "offset": Parameter("integer", "Read on from an offset that a reply gave", whole(0, 10**10)),
    "full_page": Parameter("boolean", "Keep navigation, sidebars and comments", boolean),
}
BATCH_PARAMETERS = {"urls": Parameter("array", f"At most {MAX_URLS}", url_list), **VIEW_PARAMETERS}
# Other servers' names, once camelCase is made snake_case.
ALIASES = {
    "num_results": "max_results", "limit": "max_results", "pageno": "page", "include_content": "read_top",
    "max_length": "max_chars", "start_index": "offset", "start_char": "offset", "url": "urls",
}  # fmt: skip


def hit_markdown(position: int, record: Json) -> str:
    score = "" if record["score"] is None else f"score {record['score']:g}"
    facts = joining("; ", record.get("published", ""), clip(", ".join(record["engines"]), 40), score)
    title, url = f"{position}. {literal(record['title']) or '(no title)'}", record["url"]
    snippet = clip(record["snippet"], max(80, HIT_CHARS - len(title + url + facts)))
    details = [f"{name}: {record[name]}" for name in DETAILS if name in record]
    lines = [title, url, literal(snippet), facts and f"({escape_inline(facts)})"]
    lines.append("; ".join(each if re.fullmatch(r"\w+: http\S+", each) else escape_inline(each) for each in details))
    if "error" in record:
        lines.append(f"[Not read: {record['error']}]")
    return joining("\n", *lines) + (f"\n\n{record['content']}" if "content" in record else "")


def search_reply(data: Json, args: Arguments) -> Reply:
    if args.get("format") == "json":
        return Reply(json.dumps(data, ensure_ascii=False, separators=(",", ":")), data)
    labels = {"answers": "Answer", "infoboxes": "Infobox", "corrections": "Did you mean", "suggestions": "Related"}
    extras = "\n".join(
        f"{label}: {escape_inline(' | '.join(data[name]))}" for name, label in labels.items() if name in data
    )
    hits = [hit_markdown(position, record) for position, record in enumerate(data["results"], 1)]
    return Reply(joining("\n\n", extras, *hits, "\n".join(f"[{note}]" for note in data["notes"])), data)


def paging_note(count: int, wanted: int, total: int, page: int) -> str:
    if not total:
        return "No results on this page." if page > 1 else "No results. Try other words."
    if count < min(wanted, total):
        return f"Cut to {count} of {total} results; raise max_chars for more."
    if count < min(total, 50):
        return f"{count} of {total} results. More: max_results={min(total, 50)}, then page={page + 1}."
    return f"{count} of {total} results. More: {'a narrower query for the rest, or ' * (count < total)}page={page + 1}."


def fit_results(results: Results, records: list[Json], args: Arguments, budget: int) -> Reply:
    """The fullest list that fits: hits go first, then the extras, then the notes."""
    notes = [*args["notes"], *results.notes, *[f"Engines that failed: {results.failed}."] * bool(results.failed)]
    brief = [clip(note, 100) for note in notes]
    answer = {name: [clip(texts[0], 150)] for name, texts in islice(results.extras.items(), not records)}
    tries = [(count, 500, results.extras, notes) for count in range(len(records), 0, -1) or [0]]
    for count, snippet_chars, extras, remarks in [*tries, (1, 80, answer, brief), (0, 0, {}, brief), (0, 0, {}, [])]:
        kept = [record | {"snippet": clip(record["snippet"], snippet_chars)} for record in records[:count]]
        paging = paging_note(count, len(records), len(results.hits), args.get("page", 1))
        if len((reply := search_reply({"results": kept, **extras, "notes": [paging, *remarks]}, args)).text) <= budget:
            break
    return reply


def hit_content(page: Page, query: str, budget: int) -> str:
    document, label = page.document.unlinked, f"[Read by {page.reader}, {len(page.document.text):,} characters"
    if (budget := budget - len(label) - 45) < 100:
        return "[Read; raise max_chars to see it.]"
    if found := passages_view(document, query, 0, len(document.text), budget):
        return f"{label}]\n{clip(found, budget)}"
    start = document.excerpt(0, document.cut(0, len(document.text), min(budget, 600)))
    return f"{label}; no passage matches, so here is its start]\n{start}"


def show_results(results: Results, outcomes: dict[int, Page | Failure], args: Arguments) -> Reply:
    """The hits, and under those that were read their passages, which share what the list leaves."""
    pages = {index: outcome for index, outcome in outcomes.items() if isinstance(outcome, Page)}
    records = list(map(hit_record, results.hits[: max([args.get("max_results", 8), *(index + 1 for index in pages)])]))
    for index in (outcomes.keys() - pages.keys()) & set(range(len(records))):
        records[index]["error"] = clip(str(outcomes[index]), 150)
    limit, words = args["max_chars"], SITE_OPERATOR.sub("", args["query"])
    if limit < 2000 * len(pages):  # passages say more than snippets
        records = [record | {"snippet": clip(record["snippet"], 60)} for record in records]
    listing = fit_results(results, records, args, max(MIN_REPLY_CHARS - 100, limit * 2 // 5) if pages else limit)
    read = [(record, pages[index]) for index, record in enumerate(listing.data["results"]) if index in pages]
    budget = limit - len(listing.text)
    while read and budget > 0:  # JSON's escapes can't be known beforehand
        contents = share_fairly([partial(hit_content, page, words) for _, page in read], budget - 2 * len(read))
        for (record, _), content in zip(read, contents, strict=True):
            record["content"] = content
        if (excess := len((reply := search_reply(listing.data, args)).text) - limit) <= 0:
            return replace(reply, readers=tuple(page.reader for _, page in read))
        budget -= max(excess, budget // 20)
    return fit_results(results, records, args, limit) if pages else listing


def show_outcome(url: str, outcome: Page | Failure, args: Arguments, budget: int) -> str:
    try:
        if isinstance(outcome, Page):
            return show_page(outcome, view_of(url, args), budget)
    except Failure as failure:
        outcome = failure
    reason = f": {str(outcome).rstrip('.')}."
    return clip(f"Could not read {clip(one_line(shown(url)), budget // 2)}{reason}", budget)


def arguments_for(kind: type[Query | View], args: Arguments) -> Arguments:
    return {each.name: args[each.name] for each in fields(kind) if each.name in args}


def view_of(url: str, args: Arguments) -> View:
    fragment = unquote(url.partition("#")[2].partition(":~:")[0]).strip(">\"'`")
    return View(fragment=fragment, **arguments_for(View, args))


def with_notes(text: str, notes: list[str]) -> str:
    return text + "".join(f"\n\n[{note}]" for note in notes)


def show_batch(outcomes: dict[str, Page | Failure], args: Arguments) -> str:
    separator, notes = "\n\n---\n\n", list(args["notes"])
    count = max(1, args["max_chars"] // 400)
    if count < len(outcomes):
        notes.append(f"Cut to {count} of {len(outcomes)} URLs; raise max_chars for the rest.")
    shows = [partial(show_outcome, url, outcome, args) for url, outcome in islice(outcomes.items(), count)]
    budget = args["max_chars"] - len(with_notes(separator * (len(shows) - 1), notes))
    return with_notes(separator.join(share_fairly(shows, budget)), notes)


class App:
    """The tools, and the state that they share."""

    def __init__(self, config: Config) -> None:
        self.config, self.web, self.workers = config, Web(config), Workers()
        cache = Cache(config)
        self.searxng = Searxng(config, self.web, cache)
        self.reader = Reader(config, self.web, cache, self.workers)

    async def aclose(self) -> None:
        self.workers.close()
        await self.web.aclose()

    async def read(self, url: str, *, full_page: bool = False) -> Page:
        return await self.reader.read(page_url(url), full_page=full_page)

    async def search(self, args: Arguments, progress: Progress) -> Reply:
        results = await self.searxng.search(Query(**arguments_for(Query, args)))
        if not (count := min(args.get("read_top", 0), args.get("max_results", 8))):
            return show_results(results, {}, args)
        outcomes = await self.read_top(results.hits, count, progress)
        return await self.workers.run("views", show_results, results, outcomes, args)

    async def read_top(self, hits: list[Hit], count: int, progress: Progress) -> dict[int, Page | Failure]:
        """Read until `count` hits have come. The next hit takes the place of one that fails or is slow."""
        waiting = [index for index, hit in enumerate(hits) if hit.url][: count + MAX_READ_TOP]
        outcomes: dict[int, Page | Failure] = {}
        started: dict[int, float] = {}
        patience = self.config.head_start_seconds * 4 / 3  # lets the second tier have a try
        with jobs() as running, anyio.move_on_after(min(READ_TOP_SECONDS, self.config.head_start_seconds * 3)):
            while (missing := count - sum(isinstance(each, Page) for each in outcomes.values())) > 0:
                prompt = [index for index in running if anyio.current_time() < started[index] + patience]
                while waiting and len(prompt) < missing:
                    prompt.append(index := waiting.pop(0))
                    running[index], started[index] = Job(partial(self.read, hits[index].url)), anyio.current_time()
                if not running:
                    break
                if ended := await finished(running, patience / 8):
                    outcomes |= ended
                    await progress(f"Tried {len(outcomes)} of the top hits")
        pages = sorted(index for index, outcome in outcomes.items() if isinstance(outcome, Page))
        last = pages[count - 1] if len(pages) >= count else len(hits)
        return {index: outcomes.get(index) or Failure("the site is too slow") for index in started if index <= last}

    async def read_url(self, args: Arguments, _progress: Progress) -> Reply:
        try:
            page = await self.read(args["url"], full_page=args.get("full_page", False))
        except Failure as failure:
            raise Failure(show_outcome(args["url"], failure, args, args["max_chars"])) from None
        budget = args["max_chars"] - len(with_notes("", args["notes"]))
        text = await self.workers.run("views", show_page, page, view_of(args["url"], args), budget)
        return Reply(with_notes(text, args["notes"]), readers=(page.reader,))

    async def read_urls(self, args: Arguments, progress: Progress) -> Reply:
        outcomes: dict[str, Page | Failure] = dict.fromkeys(args["urls"], Failure())
        with jobs() as running:
            running |= {url: Job(partial(self.read, url)) for url in outcomes}
            while running:
                outcomes |= await finished(running)
                await progress(f"Read {len(outcomes) - len(running)} of {len(outcomes)} URLs")
        text = await self.workers.run("views", show_batch, outcomes, args)
        if not (readers := tuple(each.reader for each in outcomes.values() if isinstance(each, Page))):
            raise Failure(text)
        return Reply(text, readers=readers)


@dataclass(frozen=True)
class Tool:
    """The first parameter is the one that is required."""

    run: Callable[[App, Arguments, Progress], Awaitable[Reply]]
    parameters: dict[str, Parameter]
    about: str
    defaults: Arguments = field(default_factory=dict)

    def schema(self, max_chars: int) -> Json:
        properties = {name: parameter.schema() for name, parameter in self.parameters.items()}
        properties["max_chars"]["description"] += f"; default {max_chars}"
        for name, value in self.defaults.items():
            properties[name]["description"] = f"Default {plain(list(value) if isinstance(value, tuple) else value)}"
        return {"type": "object", "properties": properties, "required": list(properties)[:1]}


SEARCH = Tool(
    App.search,
    SEARCH_PARAMETERS,
    "Search the web. Returns ranked titles, URLs and snippets. To answer a question in one call, set read_top: the "
    "passages of the top pages that match the query come too.",
)
READ = Tool(
    App.read_url,
    READ_PARAMETERS,
    "Read a web page, PDF, GitHub issue or text file as Markdown, main content only. When you seek something "
    "specific, pass query or section: far shorter than paging. A cut reply gives the offset to continue from; repeat "
    "the call with it.",
)
TOOLS = {
    "search": SEARCH,
    "read_url": READ,
    "read_urls": Tool(
        App.read_urls,
        BATCH_PARAMETERS,
        "Read several URLs at once, sharing max_chars; best with query. Use read_url to continue one from an offset.",
    ),
    "web_search": SEARCH,
    "search_news": replace(
        SEARCH,
        about="Search the news of the last week. Returns ranked titles, URLs, dates and snippets.",
        defaults={"categories": ("news",), "time_range": "week", "max_results": 10},
    ),
    "search_and_read": replace(
        SEARCH,
        about="Search the web and read the top hits. Returns ranked results with the passages that match the query.",
        defaults={"read_top": 3},
    ),
    "get_content": READ,
    "fetch": READ,
}


def parse_arguments(tool: Tool, given: Mapping[str, Json], max_chars: int) -> Arguments:
    args, unknown = {"max_chars": max_chars, **tool.defaults}, []
    for key, value in sorted(given.items(), key=lambda item: item[0] in tool.parameters):  # our own names win
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
        name = name if name in tool.parameters else ALIASES.get(name, name)
        unset = ("",) if name in ("query", "section") else ("", "null", "none")
        if value is None or (isinstance(value, str) and value.strip().lower() in unset):
            continue
        if name not in tool.parameters:
            unknown.append(clip(plain(key), 30))
            continue
        try:
            is_switch = "content" in key.lower()  # include_content reads as many hits as are allowed
            args[name] = MAX_READ_TOP * boolean(value) if is_switch else tool.parameters[name].parse(value)
        except ValueError as error:
            raise BadArgument(f"{clip(plain(key), 30)} takes {error}.") from None
    notes = [f"Ignored unknown arguments: {clip(', '.join(unknown), 60)}."] if unknown else []
    if (required := next(iter(tool.parameters))) not in args:
        raise BadArgument(" ".join([f"{required} is required.", *notes]))
    return args | {"notes": notes}


async def call(app: App, tool: Tool, given: Mapping[str, Json], progress: Progress) -> Reply:
    """Run a tool on raw arguments. Every transport and the command line come through here."""
    args = parse_arguments(tool, given, app.config.max_chars)
    try:
        with deadline(MAX_CALL_SECONDS):
            reply = await tool.run(app, args, progress)
    except Failure as failure:
        raise type(failure)(sound(clip(str(failure), args["max_chars"]))) from None
    text = sound(reply.text)
    return replace(reply, text=text, data=json.loads(text) if args.get("format") == "json" else None)


# ---------------------------------------------------------------------------------------------------------------------
# Transports
# ---------------------------------------------------------------------------------------------------------------------

HEARTBEAT_SECONDS = 2


async def answer(app: App, name: str, given: Mapping[str, Json], context: Any) -> Reply | Failure:
    """Run a call for an MCP client: report progress, stop if the client hangs up, and log one line."""
    steps, began = accumulate(repeat(1)), time.monotonic()

    async def progress(message: str) -> None:
        await context.session.report_progress(next(steps), None, message)

    async def hang_up() -> Failure:  # without a session, that is the only way to cancel
        while (await context.request.receive())["type"] != "http.disconnect":
            pass
        return Failure("cancelled")

    outcome: Reply | Failure = Failure("cancelled")
    try:
        with jobs() as running:
            running["call"] = Job(partial(call, app, TOOLS[name], given, progress))
            if context.request and context.request.scope["stateless"]:
                running["hang up"] = Job(hang_up)
            while not (ended := await finished(running, HEARTBEAT_SECONDS)):
                await progress("Still working")
        outcome = cast("Reply | Failure", ended.get("call", outcome))
        return outcome
    finally:
        readers = ",".join(sorted(set(outcome.readers))) if isinstance(outcome, Reply) else ""
        result = "ok" if isinstance(outcome, Reply) else "cancelled" if str(outcome) == "cancelled" else "error"
        elapsed_ms = 1000 * (time.monotonic() - began)
        log.info("tool=%s reader=%s ms=%.0f outcome=%s", name, readers or "-", elapsed_ms, result)


def create_server(config: Config) -> Server[App]:
    import mcp
    from mcp import types

    hints = types.ToolAnnotations(read_only_hint=True, open_world_hint=True)
    listed = [
        types.Tool(
            name=name,
            description=TOOLS[name].about,
            input_schema=TOOLS[name].schema(config.max_chars),
            annotations=hints,
        )
        for name in config.tools
    ]

    async def list_tools(_context: Any, _params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in config.tools:
            raise mcp.MCPError(types.INVALID_PARAMS, f"Unknown tool. The tools are: {', '.join(config.tools)}.")
        outcome = await answer(context.lifespan_context, params.name, params.arguments or {}, context)
        if isinstance(outcome, Failure):
            return types.CallToolResult(content=[types.TextContent(text=str(outcome))], is_error=True)
        return types.CallToolResult(content=[types.TextContent(text=outcome.text)], structured_content=outcome.data)

    return mcp.server.Server(
        "searxng-mcp",
        version=__version__,
        lifespan=lambda _server: aclosing(App(config)),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve_stdio(server: Server[App]) -> None:
    import mcp

    async with mcp.stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def host_name(authority: str) -> str:
    """The host in a Host header or an origin, without its port."""
    return re.sub(r"^\w+://|:(?:\d+|\*)$", "", authority.lower()).strip("[]")


def refusal(http: HttpConfig, headers: Mapping[str, str]) -> tuple[int, str] | None:
    """Why a request may not reach /mcp. The Host and Origin checks keep web pages from using a local server."""
    local, host, source = is_loopback(http.host), host_name(headers.get("host", "")), headers.get("origin", "").lower()
    hosts = set(map(host_name, http.allowed_hosts))
    if (local or hosts) and not is_loopback(host) and host not in hosts:
        return 421, "Add this Host to SEARXNG_MCP_ALLOWED_HOSTS."
    if source and source not in http.allowed_origins and not (local and is_loopback(host_name(source))):
        return 403, "Add this Origin to SEARXNG_MCP_ALLOWED_ORIGINS."
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if http.token and not (
        hmac.compare_digest(token.strip().encode(), http.token.encode()) and scheme.lower() == "bearer"
    ):
        return 401, "Send the header Authorization: Bearer TOKEN."
    return None


def create_http_app(server: Server[App], http: HttpConfig) -> ASGIApp:
    from mcp.server.transport_security import TransportSecuritySettings
    from starlette.datastructures import Headers
    from starlette.middleware.cors import CORSMiddleware
    from starlette.responses import JSONResponse

    inner = server.streamable_http_app(
        stateless_http=not http.sessions,
        json_response=not http.sessions,
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),  # refusal() does it
    )

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        target: ASGIApp = inner
        if scope["type"] == "http" and scope["path"] == "/health":
            target = JSONResponse({"status": "ok"})
        elif scope["type"] == "http" and (refused := refusal(http, Headers(scope=scope))):
            status, advice = refused
            target = JSONResponse({"error": advice}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
        elif scope["type"] == "http" and scope["path"] == "/mcp" and not http.sessions and scope["method"] != "POST":
            target = JSONResponse({"error": "Without sessions, /mcp takes POST."}, 405, {"Allow": "POST"})
        await target({**scope, "stateless": not http.sessions}, receive, send)

    methods, exposed = ["GET", "POST", "DELETE"], ["Mcp-Session-Id", "WWW-Authenticate"]
    return CORSMiddleware(gate, http.allowed_origins, methods, allow_headers=["*"], expose_headers=exposed)


def serve_http(server: Server[App], http: HttpConfig) -> None:
    import uvicorn

    if not http.token and not is_loopback(http.host):
        raise BadArgument("Listening beyond loopback needs a token: set SEARXNG_MCP_TOKEN.")
    app, family = create_http_app(server, http), socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        listener = socket.create_server((http.host, http.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise Failure(f"Cannot listen at SEARXNG_MCP_HOST and SEARXNG_MCP_PORT: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for its own sockets
    log.info("Serving %s", httpx.URL(scheme="http", host=http.host, port=listener.getsockname()[1], path="/mcp"))
    settings = uvicorn.Config(
        app,
        log_level="warning",
        ws="none",
        server_header=False,
        timeout_keep_alive=75,  # longer than a proxy's, so that we never close a connection that it is about to use
        timeout_graceful_shutdown=5 if http.sessions else MAX_CALL_SECONDS + 5,
    )
    uvicorn.Server(settings).run([listener])


# ---------------------------------------------------------------------------------------------------------------------
# Command line
# ---------------------------------------------------------------------------------------------------------------------

CHECK_URL = "https://example.com/"


async def check_instance(app: App, instance: Instance) -> str:
    results = await app.searxng.fail_over(Query("wikipedia"), [instance])
    lines = [f"SearXNG at {instance.name}: {len(results.hits)} results"]
    if instance.json_off_until > app.config.clock():
        lines.append(f"JSON is off, so the HTML page is read. To turn it on, in settings.yml:\n{TURN_JSON_ON}")
    if results.failed:
        lines.append(f"Engines that failed: {results.failed}")
    if about := await instance.about():
        lines.append(f"Categories: {plain(list(about['categories']))}")
        lines.append(f"Engines: {plain([engine['name'] for engine in about['engines'] if engine.get('enabled')])}")
    return "\n".join(lines).replace("\n", "\n      ")


async def check_reader(app: App, name: str, url: str | None) -> str:
    """With only the local reader and no URL, nothing is fetched: that setting asks for no outside traffic."""
    pdf = "; PDF is on" if importlib.util.find_spec("pypdfium2") else "; for PDF, add `--with pypdfium2`"
    if not url and app.config.readers == ("local",):
        return f"Reader local: ready, and `check URL` tries a page{pdf}"
    target = page_url(url or CHECK_URL).copy_with(fragment=None)
    if url and name not in await app.reader.readers_for(target, full_page=False):
        return f"Reader {name}: not asked, as this URL is only read locally"
    try:
        with deadline(app.config.read_timeout_seconds):
            page = await app.reader.tiers[name](target, False)
    except Failure as failure:
        raise Failure(f"Reader {name}: {failure}. Mend that, or take it out of SEARXNG_MCP_READERS.") from None
    return f"Reader {name}: {len(page.document.text):,} characters from {page.url}{pdf * (name == 'local')}"


async def run_check(app: App, url: str | None) -> int:
    checks = [partial(check_instance, app, instance) for instance in app.searxng.instances]
    checks += [partial(check_reader, app, name, url) for name in app.config.readers]
    outcomes = [await job.task for job in list(map(Job, checks))]
    for outcome in outcomes:
        print(f"{'FAIL' if isinstance(outcome, Failure) else 'ok':<6}{outcome}")
    return any(isinstance(outcome, Failure) for outcome in outcomes)


async def run_command(config: Config, command: str, given: Arguments) -> int:
    async def no_progress(_message: str) -> None:
        pass

    async with aclosing(App(config)) as app:
        if command == "check":
            return await run_check(app, given["url"])
        if command == "search":
            tool, given["query"] = SEARCH, " ".join(given["query"])
        elif len(given["url"]) == 1:
            tool, given["url"] = READ, given["url"][0]
        else:
            tool = TOOLS["read_urls"]
        print((await Job(partial(call, app, tool, given, no_progress)).result()).text)
    return 0


def settings_help() -> str:
    lines = ["settings (environment variables):"]
    for row in (*fields(Config), *fields(HttpConfig)):
        if row.metadata and callable(row.default_factory):
            default = ",".join(map(str, value)) if isinstance(value := row.default_factory(), tuple) else value
            name, about = next(iter(row.metadata["names"])), row.metadata["about"]
            lines.append(f"  {name:<34}{about} ({default})" if default else f"  {name:<34}{about}")
    return "\n".join(lines)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="searxng-mcp",
        description="Search through SearXNG and read URLs as Markdown. With no command, serves MCP over stdio.",
        epilog=settings_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"searxng-mcp {__version__}")
    parser.add_argument("--http", action="store_true", help="serve Streamable HTTP at /mcp")
    parser.add_argument("--host", help="address to listen on; implies --http")
    parser.add_argument("--port", help="port to listen on; implies --http")
    commands = parser.add_subparsers(dest="command")
    for name, tool, about in (("search", SEARCH, "search the web"), ("read", READ, "read URLs as Markdown")):
        command = commands.add_parser(name, help=about, argument_default=argparse.SUPPRESS)
        required, *optional = tool.parameters
        command.add_argument(required, nargs="+")
        for key in optional:
            parameter = tool.parameters[key]
            action = argparse.BooleanOptionalAction if parameter.type == "boolean" else "store"
            flags = dict.fromkeys([f"--{key.replace('_', '-')}", f"--{key}"])
            command.add_argument(*flags, action=action, help=parameter.about or ", ".join(parameter.choices))
    check = commands.add_parser("check", help="try each instance and reader")
    check.add_argument("url", nargs="?", help=f"the page that readers try ({CHECK_URL})")
    return parser


def run(given: Arguments, environ: Mapping[str, str]) -> int:
    command, http, host, port = (given.pop(name) for name in ("command", "http", "host", "port"))
    flags = {name: flag for name, flag in (("SEARXNG_MCP_HOST", host), ("SEARXNG_MCP_PORT", port)) if flag}
    try:
        config = read_settings(Config, environ)
        http = not command and (http or host or port or config.transport == "http")
        settings = read_settings(HttpConfig, {**environ, **flags}) if http else None
    except ValueError as error:
        raise BadArgument(str(error)) from None
    if command:
        return asyncio.run(run_command(config, command, given))
    server = create_server(config)
    if settings:
        serve_http(server, settings)
    else:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # or the SDK would wait for stdin to close
        asyncio.run(serve_stdio(server))
    return 0


def main() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    try:
        try:
            sys.exit(int(run(vars(argument_parser().parse_args()), os.environ)))
        finally:
            if not sys.stdout.closed:
                sys.stdout.flush()
    except Failure as failure:
        print(failure, file=sys.stderr)
        sys.exit(2 if isinstance(failure, BadArgument) else 1)
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(1)  # a normal exit would flush the closed pipe again
    except OSError as error:
        print(error.strerror, file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
