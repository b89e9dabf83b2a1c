#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11"
# dependencies = ["mcp>=2.2,<3", "httpx>=0.28.1,<1", "httpcore>=1.0.9,<2", "anyio>=4.10,<5", "sniffio>=1.3", "lxml>=6"]
# ///
"""Search through SearXNG and read URLs as Markdown: as an MCP server, as a command, or as three Python functions.

Part one, down to the double-ruled banner, is the whole program. This is the way of one search(read_top=3) through it:

 1. A transport, the command line or a Python function hands the raw arguments to App.call.
 2. Tool.parse makes a SearchRequest of them, forgiving what has a plain meaning.
 3. Searxng.search asks the first instance that answers. It may be an Embedded one that we start ourselves.
 4. The hits are held to the query's site: and dates, and those of several queries are merged.
 5. App.read_top gives the first three hits to the Reader, and the next hit replaces one that fails.
 6. Reader.tiers_for decides whether a URL may leave this machine.
 7. Reader.race tries the site's API, markdown.new, Jina and the local reader, until one gives a good page.
 8. A converter makes a Page of the download, which is cached whole.
 9. The passages of the three pages compete in one ranking, and the best come with their lists, tables and code.
10. Listing fits the hits, the passages and any notes into max_chars.

Part two is what the program carries along: sites, search results, HTTP, scheduling, views, converters and HTML.
No two sections depend on each other, even by way of others.
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import codecs
import copy
import difflib
import gc
import gzip
import hashlib
import hmac
import importlib.util
import inspect
import io
import json
import logging
import math
import os
import pickle
import re
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import traceback
import unicodedata
import zlib
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime, timedelta
from email.utils import mktime_tz, parsedate_tz
from functools import cache, cached_property, lru_cache, partial, reduce
from heapq import nlargest
from html import escape as escape_html
from html import unescape
from http.client import responses
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from itertools import accumulate, chain, count, dropwhile, groupby, islice, pairwise, repeat, starmap, zip_longest
from operator import attrgetter, or_
from pathlib import Path
from typing import (
    IO,
    TYPE_CHECKING,
    Annotated,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)
from urllib.parse import quote, unquote, urlencode, urljoin
from weakref import WeakValueDictionary

import anyio
import httpcore
import httpx
from httpx import URL
from lxml import etree

if TYPE_CHECKING:  # the SDK takes longer to import than a whole read from the command line
    from mcp.server import Server
    from starlette.types import ASGIApp, Receive, Scope, Send

__all__ = ["Failure", "Tools", "html_to_markdown", "main", "read_url", "read_urls", "search"]
__version__ = "0.3.0"

K = TypeVar("K")
P = ParamSpec("P")
T = TypeVar("T")
Match = re.Match[str]
Json = Any  # only at the edge where it comes in or goes out

log = logging.getLogger("searxng_mcp")


# ---------------------------------------------------------------------------------------------------------------------
# Errors
#
# The failures that become an error result or an exit status.
# ---------------------------------------------------------------------------------------------------------------------


class Failure(Exception):
    """An expected failure. Its message gives the cause and what to do, and holds no secret."""


class Conclusive(Failure):
    """A failure so certain that no other instance or reader should be asked."""


class BadArgument(Conclusive):
    """An argument or a setting is wrong."""


class Unfinished(Failure):
    """The work was stopped before it had a result."""


class Unavailable(Failure):
    """A whole service is failing, not one page, so it should be left alone for a while."""

    def __init__(self, message: str, rest_seconds: float = 60) -> None:
        super().__init__(message)
        self.rest_seconds = rest_seconds


class Unreachable(Unavailable):
    """No connection could be made to a service."""


class Banned(Unavailable, Conclusive):
    """A service has told us to stay away, and treats any further request, by any route, as an attack."""

    def __init__(self, message: str) -> None:
        super().__init__(message, rest_seconds=600)


def as_failure(error: Exception) -> Failure:
    """A bug becomes a failure too, so that it doesn't take down the rest of a batch."""
    if isinstance(error, Failure):
        return copy.copy(error)  # a copy has no traceback, whose frames would keep whole downloads alive
    name = type(error).__name__
    # The error's message is left out, as it may hold a URL.
    log.error("%s at\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return Failure(f"searxng-mcp met an internal error ({name}); its log has the place")


# ---------------------------------------------------------------------------------------------------------------------
# Helpers
#
# Small functions on text, lists and JSON that many sections use.
# ---------------------------------------------------------------------------------------------------------------------

CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
INVISIBLE = re.compile("[\x01-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\U000e0000-\U000e007f]")


def replace_surrogates(text: str) -> str:
    """One lone surrogate would fail a request, or end a stdio server in a reply."""
    return text.encode("utf-8", "replace").decode()


def computed_once(compute: Callable[..., T]) -> cached_property[T]:
    """A cached property without Python 3.11's shared lock, with which one large page makes all others wait."""
    attribute = cached_property(compute)
    attribute.lock = nullcontext()  # type: ignore[attr-defined]
    return attribute


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def as_list(value: Json) -> list[Json]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def leading_integer(value: str | None, default: int) -> int:
    match = value and re.match(r"\s*(\d{1,9})", value)
    return int(match[1]) if match else default


def one_line(text: str) -> str:
    return " ".join(INVISIBLE.sub("", text).split())


def join_filled(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))


def short_date(text: str) -> str:
    return re.sub(r"^(\d{4})[-/](\d\d)[-/](\d\d)(?!\d).*", r"\1-\2-\3", one_line(text))


def clip(text: str, most: int) -> str:
    """Cut a text to a size. Half a number would pass for a whole one, so it goes too."""
    if len(text) <= most:
        return text
    return text[: most - 1].rstrip("0123456789").rstrip() + "…" if most > 0 else ""


def first_that_fit(items: Iterable[T], budget: int, size: Callable[[T], int]) -> list[T]:
    """The first items whose sizes fit in the budget."""
    kept = []
    for item in items:
        budget -= size(item)
        if budget < 0:
            break
        kept.append(item)
    return kept


def spaced_size(text: str) -> int:
    return len(text) + 2


def share_fairly(shows: Sequence[Callable[[int], str]], budget: int) -> list[str]:
    """Give each an equal part of the budget, and what the short ones leave to the long ones."""
    texts = [show(budget) for show in shows]
    shortest_first = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    for done, index in enumerate(shortest_first):
        share = budget // (len(texts) - done)
        if len(texts[index]) > share:
            texts[index] = shows[index](share)
        budget -= len(texts[index])
    return texts


def flat_text(value: Json) -> str:
    """One line of text for a field that may hold anything."""
    if isinstance(value, (str, int, float)):
        return one_line(str(value))
    if isinstance(value, dict):
        value = list(value.values())
    return join_filled(", ", *map(flat_text, as_list(value)))


def short_text(value: Json) -> str:
    return clip(flat_text(value), 80)


def pairs_text(pairs: Iterable[Json]) -> str:
    return "; ".join(f"{flat_text(name)}: {flat_text(value)}" for name, value in pairs if value)


def parse_json(text: str) -> Json:
    """The value of a JSON text, or None if it is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


Progress = Callable[[str], Awaitable[None]]


async def no_progress(_message: str) -> None:
    pass


# ---------------------------------------------------------------------------------------------------------------------
# Settings
#
# What the environment sets, and the parsers that settings share with the arguments of the tools.
# ---------------------------------------------------------------------------------------------------------------------

MAX_QUERY_CHARS = 2_000
MAX_URL_CHARS = 8_192
MAX_CALL_SECONDS = 50  # most clients give up after 60 seconds
READER_NAMES = ("markdown.new", "jina", "local")
TOOL_NAMES = ("search", "read_url", "read_urls", "web_search", "search_news", "search_and_read", "get_content", "fetch")
EMBEDDED = URL("embedded")  # this stands in the list of instances for the one that we start ourselves
ENCODED_PASSWORD = "with any comma, slash, ? or # in its password percent-encoded"

Network = IPv4Network | IPv6Network
Settings = TypeVar("Settings", "Config", "HttpConfig")
# A parser takes a value as a person or a model gave it. Its ValueError completes the sentence "NAME takes ...".
Parser = Callable[[Json], Any]


def parse_text(value: Json, most: int = MAX_QUERY_CHARS) -> str:
    is_scalar = isinstance(value, str | int | float) and not isinstance(value, bool)
    if not is_scalar or len(str(value)) > most:
        raise ValueError(f"text of at most {most:,} characters")
    return replace_surrogates(str(value)).strip()


def pattern_parser(pattern: str, description: str) -> Parser:
    def parse(value: Json) -> str:
        text = str(value).strip()
        if not re.fullmatch(pattern, text):
            raise ValueError(description)
        return text

    return parse


def integer_parser(least: int, most: int) -> Parser:
    def parse(value: Json) -> int:
        digits = re.sub(r"[,_](?=\d{3}\b)|\.00?$", "", str(value).strip())  # people write 20,000 and models write 2.0
        if not re.fullmatch(r"\+?\d{1,12}", digits) or not least <= int(digits) <= most:
            raise ValueError(f"a whole number from {least:,} to {most:,}")
        return int(digits)

    return parse


def parse_seconds(value: str) -> float:
    if not re.fullmatch(r"\d{0,9}\.?\d{1,9}", value):
        raise ValueError("a number")
    return float(value)


def parse_timeout(value: str) -> float:
    if not parse_seconds(value):
        raise ValueError("a number above 0")
    return parse_seconds(value)


def parse_timeout_ms(value: str) -> float:
    return parse_timeout(value) / 1000


def choice_parser(*names: str, **spellings: str) -> Parser:
    """A parser for one of the names. `spellings` gives a name a pattern for the other ways to write it."""

    def parse(value: Json) -> str:
        text = str(value).strip().lower()
        for name in names:
            if text == name or re.fullmatch(spellings.get(name, "(?!)"), text):
                return name
        raise ValueError(f"one of {', '.join(names)}")

    return parse


def parse_boolean(value: Json) -> bool:
    return bool(choice_parser("true", "false", true="1|yes|on", false="0|no|off")(value) == "true")


def list_parser(parse_item: Parser, separator: str = ",", most: int = 1000) -> Parser:
    """A parser that takes a list, a JSON array as text, or items between separators."""

    def parse(value: Json) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            value = split_list(parse_text(value, 100_000), separator)
        given = (item for item in value if item is not None and str(item).strip())
        items = dict.fromkeys(map(parse_item, given))
        if len(items) > most:
            raise ValueError(f"a list of at most {most:,}")
        return tuple(items)

    return parse


def split_list(text: str, separator: str) -> Json:
    if not re.match(r"""\[\s*["'\]]""", text):
        return re.split(separator, text)
    if '"' not in text:
        text = text.replace("'", '"')  # Python prints a list with single quotes
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("a list, and this is not a valid JSON array") from None


def http_url(text: str, schemes: Sequence[str] = ("http", "https")) -> URL:
    if "://" not in text:
        text = f"http://{text}"
    with suppress(httpx.InvalidURL, ValueError):
        url = URL(text)
        has_host = url.host and "%" not in url.host
        has_port = 0 < (url.port or 1) < 65536
        if url.scheme in schemes and has_host and has_port:
            return url
    raise ValueError(f"a URL that starts with {':// or '.join(schemes)}:// and names a host, {ENCODED_PASSWORD}")


def base_url(value: Json) -> URL:
    """A service's address, ending in a slash, and without the /search that people copy along with it."""
    url = http_url(parse_text(value))
    if "@" in f"{url.raw_path!r}{url.fragment}":
        raise ValueError(f"a URL {ENCODED_PASSWORD}")
    path = url.raw_path.partition(b"?")[0].rstrip(b"/").removesuffix(b"/search")
    return url.copy_with(raw_path=path + b"/", fragment=None)


def instance_url(value: Json) -> URL:
    return EMBEDDED if parse_text(value).lower() == EMBEDDED else base_url(value)


def proxy_url(value: str) -> URL:
    url = http_url(value.replace("socks://", "socks5://"), ("http", "https", "socks5", "socks5h"))
    if url.scheme.startswith("socks") and not importlib.util.find_spec("socksio"):
        raise ValueError("a SOCKS proxy only if socksio is installed: run uvx with `--with socksio`, or unset it")
    return url


def header_object(value: str) -> tuple[tuple[str, str], ...]:
    with suppress(ValueError, AttributeError):
        pairs = json.loads(value).items()
        return tuple((header_name(name), header_value(text)) for name, text in pairs)
    raise ValueError('a JSON object of HTTP headers, like {"X-Api-Key": "..."}')


def parse_cidr(value: Json) -> Network:
    with suppress(ValueError):
        return ip_network(parse_text(value), strict=False)
    raise ValueError("networks in CIDR form, like 10.0.0.0/8")


def parse_origin(value: Json) -> str:
    """An origin as browsers send it: in lower case, with no slash at its end and no default port."""
    text = pattern_parser(r"[\w+.-]+://[^/\s*]+/?", "origins, like https://chat.example.org")(value)
    return re.sub(r"^(https:.*):443$|^(http:.*):80$", r"\1\2", text.lower().rstrip("/"))


def existing_path(value: str) -> str:
    path = Path(value).expanduser()
    if not path.exists():
        raise ValueError("a path that exists")
    return str(path.absolute())


header_name = pattern_parser(r"(?a)[\w!#$%&'*+.^`|~-]+", "a header's name")
header_value = pattern_parser(r"[ -~]*", "one line of ASCII text")
host_names = list_parser(pattern_parser(r"[^*]*(?::\*)?", "whole host names, with no wildcard"))
instance_urls = list_parser(instance_url)
port_number = integer_parser(0, 65535)
reply_size = integer_parser(500, 1_000_000)
transport_name = choice_parser("stdio", "http")


async def resolve_name(host: str) -> list[str]:
    found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [address for *_, (address, _) in found]


def setting(default: T, about: str, *, secret: bool = False, **names: Parser) -> T:
    """A field that the environment sets. The first name is ours and wins; a secret also reads from NAME_FILE."""
    return field(default=default, repr=not secret, metadata={"about": about, "names": names})


@dataclass(frozen=True)
class Config:
    instances: tuple[URL, ...] = setting(
        (URL("http://127.0.0.1:8888/"),),
        "SearXNG instances, tried in order; `embedded` starts one",
        secret=True,
        SEARXNG_URL=instance_urls,
        SEARXNG_BASE_URL=instance_urls,
    )
    search_headers: tuple[tuple[str, str], ...] = setting(
        (),
        "JSON headers for the first instance",
        secret=True,
        SEARXNG_HEADERS=header_object,
        SEARXNG_HEADERS_JSON=header_object,
    )
    search_timeout_seconds: float = setting(
        25,
        "time for one instance to answer",
        SEARXNG_TIMEOUT_SECONDS=parse_timeout,
        SEARXNG_TIMEOUT_MS=parse_timeout_ms,
    )
    source: str = setting(
        "https://github.com/searxng/searxng/archive/HEAD.tar.gz",
        "URL or path of the embedded SearXNG's source",
        SEARXNG_MCP_SOURCE=str,
    )
    settings_path: str = setting("", "settings.yml of the embedded SearXNG", SEARXNG_SETTINGS_PATH=str)
    cache_home: str = setting("~/.cache", "where its source is kept", XDG_CACHE_HOME=str)
    user_agent: str = setting(f"searxng-mcp/{__version__}", "sent with every request", SEARXNG_USER_AGENT=header_value)
    max_bytes: int = setting(
        25_000_000, "largest download, in bytes", SEARXNG_MAX_CONTENT_BYTES=integer_parser(1, 10**10)
    )
    readers: tuple[str, ...] = setting(
        READER_NAMES, "reader tiers, in order", SEARXNG_MCP_READERS=list_parser(choice_parser(*READER_NAMES))
    )
    read_timeout_seconds: float = setting(
        25, "time for one URL", SEARXNG_MCP_READ_TIMEOUT_SECONDS=parse_timeout, FETCH_TIMEOUT_MS=parse_timeout_ms
    )
    max_parallel: int = setting(64, "downloads in flight", SEARXNG_MCP_MAX_PARALLEL=integer_parser(1, 10_000))
    max_chars: int = setting(
        15_000, "default of max_chars", SEARXNG_MCP_MAX_CHARS=reply_size, FETCH_MAX_BYTES=reply_size
    )
    cache_seconds: float = setting(
        300, "life of cached results; 0 turns the cache off", SEARXNG_MCP_CACHE_SECONDS=parse_seconds
    )
    allowed_networks: tuple[Network, ...] = setting(
        (), "private CIDRs that may be read", SEARXNG_MCP_ALLOW_NETWORKS=list_parser(parse_cidr)
    )
    tools: tuple[str, ...] = setting(
        TOOL_NAMES[:3], "tools to list", SEARXNG_MCP_TOOLS=list_parser(choice_parser(*TOOL_NAMES))
    )
    jina_key: str = setting("", "key for Jina Reader", secret=True, JINA_API_KEY=header_value)
    jina_url: URL = setting(URL("https://r.jina.ai/"), "address of Jina Reader", SEARXNG_MCP_JINA_URL=base_url)
    github_token: str = setting("", "token for GitHub's API", secret=True, SEARXNG_MCP_GITHUB_TOKEN=header_value)
    transport: str = setting(
        "stdio", "stdio or http", SEARXNG_MCP_TRANSPORT=transport_name, SEARXNG_TRANSPORT=transport_name
    )
    http_proxy: URL | None = setting(
        None, "proxy for http", HTTP_PROXY=proxy_url, http_proxy=proxy_url, ALL_PROXY=proxy_url, all_proxy=proxy_url
    )
    https_proxy: URL | None = setting(
        None, "proxy for https", HTTPS_PROXY=proxy_url, https_proxy=proxy_url, ALL_PROXY=proxy_url, all_proxy=proxy_url
    )
    no_proxy: str = setting("", "hosts and CIDRs to reach directly", NO_PROXY=str.lower, no_proxy=str.lower)
    ca_file: str = setting("", "certificates to trust", SSL_CERT_FILE=existing_path, REQUESTS_CA_BUNDLE=existing_path)

    # Only code sets these, which is how tests and benchmarks keep everything on loopback.
    markdown_new_url: str = "https://markdown.new/"
    github_api_url: str = "https://api.github.com"
    github_raw_url: str = "https://raw.githubusercontent.com"
    github_media_url: str = "https://media.githubusercontent.com/media"
    stack_exchange_url: str = "https://api.stackexchange.com/2.3"
    wikipedia_url: str = "https://{language}.wikipedia.org"
    arxiv_url: str = "https://arxiv.org"
    head_start_seconds: float = 3  # the time that a reader has before the next one starts beside it
    resolve: Callable[[str], Awaitable[list[str]]] = resolve_name
    backend: httpcore.AsyncNetworkBackend = field(default_factory=httpcore.AnyIOBackend, compare=False)
    clock: Callable[[], float] = time.monotonic


@dataclass(frozen=True)
class HttpConfig:
    host: str = setting("127.0.0.1", "address to listen on", SEARXNG_MCP_HOST=str, SEARXNG_HOST=str, HTTP_BIND=str)
    port: int = setting(
        3009,
        "port to listen on; 0 picks a free one",
        SEARXNG_MCP_PORT=port_number,
        SEARXNG_PORT=port_number,
        HTTP_PORT=port_number,
    )
    token: str = setting(
        "", "bearer token that clients send", secret=True, SEARXNG_MCP_TOKEN=header_value, HTTP_AUTH_TOKEN=header_value
    )
    allowed_hosts: tuple[str, ...] = setting(
        (), "Host names behind a proxy", SEARXNG_MCP_ALLOWED_HOSTS=host_names, HTTP_ALLOWED_HOSTS=host_names
    )
    allowed_origins: tuple[str, ...] = setting(
        (),
        "origins of browser clients",
        SEARXNG_MCP_ALLOWED_ORIGINS=list_parser(parse_origin),
        HTTP_ALLOWED_ORIGINS=list_parser(parse_origin),
    )
    sessions: bool = setting(False, "stateful HTTP with streamed progress", SEARXNG_MCP_SESSIONS=parse_boolean)


def parse_value(name: str, parse: Parser, value: Json) -> Any:
    """Run a parser. A failure names the setting or argument, and never its value, which may be a secret."""
    try:
        return parse(value)
    except ValueError as error:
        raise BadArgument(f"{name} takes {error}.") from None


def file_text(path: str | Path) -> str:
    with suppress(OSError, ValueError):
        if text := Path(path).read_text(encoding="utf-8-sig").strip():
            return text
    raise ValueError("the path of a readable UTF-8 file that is not empty")


def read_variable(environ: Mapping[str, str], name: str, *, secret: bool) -> str:
    value = environ.get(name, "").strip()
    path = environ.get(f"{name}_FILE", "").strip()
    if secret and path and not value:
        value = parse_value(f"{name}_FILE", file_text, path)
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", value)  # `docker --env-file` and cmd.exe leave the quotes on


def read_settings(kind: type[Settings], environ: Mapping[str, str]) -> Settings:
    values = {}
    for row in fields(kind):
        for name, parse in row.metadata.get("names", {}).items():
            if text := read_variable(environ, name, secret=not row.repr):
                values[row.name] = parse_value(name, parse, text)
                if row.default and values[row.name] == ():
                    raise BadArgument(f"{name} takes at least one item.")
                break
    return kind(**values)


# ---------------------------------------------------------------------------------------------------------------------
# Requests
#
# Each tool's parameters. Its schema, its checks, its flags and its Python function are all made from these.
# ---------------------------------------------------------------------------------------------------------------------

MAX_URLS = 10
MAX_READ_TOP = 5
LOCALE = re.compile(
    r"(?P<language>[a-z]{2,3}|auto) (?:[-_](?P<script>[a-z]{4}))?"
    r"(?:[-_](?:(?P<country>[a-z]{2})|\d{3}))? (?:\.utf-?8)?",
    re.X,
)
SCRIPT_COUNTRIES = {"hans": "cn", "hant": "tw"}
PARAGRAPH_RANGE = re.compile(r"(?P<first>\d{1,9})(?:\s*(?P<dash>[-–—:]|\.\.|to)\s*(?P<last>\d{0,9}))?")
PAST_PREFIX = r"(?:(?:past|last|this)[ _-]?)?"
TIME_SPELLINGS = {
    "day": PAST_PREFIX + "(?:1? ?d(?:ay)?|24[ _]?h(?:ours)?|today|daily)",
    "week": PAST_PREFIX + "(?:1? ?w(?:eek)?|7[ _]?d(?:ays)?|weekly)",
    "month": PAST_PREFIX + "(?:1? ?m(?:onth)?|30[ _]?d(?:ays)?|monthly)",
    "year": PAST_PREFIX + "(?:1? ?y(?:ear)?|365[ _]?d(?:ays)?|12[ _]?months|yearly)",
}
# A query that is in quotes, all symbols, or one word like -X or C++. A search by words would lose its symbols.
EXACT_QUERY = re.compile(
    r"""["“`](?P<quoted>[^"“”`]+)["”`] | (?:[^\w\s]|_)[\W_]* | (?:--?|[$@])[\w-]+ | \w+[+\#]+""", re.X
)
SAFESEARCH_LEVELS = ("off", "moderate", "strict")  # SearXNG takes a level's index


def language_code(value: Json) -> str:
    """A locale as SearXNG takes it: a language and a country, with no script or numbered region."""
    match = LOCALE.fullmatch(parse_text(value).lower())
    if not match:
        raise ValueError("a language code, like en or pt-BR")
    country = match["country"] or SCRIPT_COUNTRIES.get(match["script"], "")
    return f"{match['language']}-{country.upper()}".rstrip("-")


def paragraph_numbers(text: str) -> tuple[int, int | None]:
    """The first paragraph and the last, which is None in an open range."""
    if match := PARAGRAPH_RANGE.fullmatch(text):
        first = int(match["first"])
        last = int(match["last"] or first)
        if first and match["dash"] and not match["last"]:
            return first, None
        if 1 <= first <= last:
            return first, last
    raise ValueError("paragraph numbers from 1, like 3, 2-5 or 10-")


def paragraph_text(value: Json) -> str:
    paragraph_numbers(parse_text(value))
    return parse_text(value)


def name_list(value: Json) -> str:
    return ",".join(list_parser(parse_text)(value))


def url_text(value: Json, most: int = MAX_URL_CHARS) -> str:
    """A URL as text. Models also give it as a Markdown link."""
    return re.sub(r"^\[[^\]]*+\]\((\S+)(?: .*)?\)$", r"\1", parse_text(value, most))


query_list = list_parser(parse_text, "\n", 4)
url_list = list_parser(partial(url_text, most=100_000), r"\n|(?<![\s,]),?\s++(?=https?://|\[)", MAX_URLS)


@dataclass(frozen=True)
class Parameter:
    about: str
    parse: Parser = parse_text
    choices: tuple[str, ...] = ()

    @property
    def help(self) -> str:
        return self.about or ", ".join(self.choices)


def choice_parameter(*names: str, **spellings: str) -> Parameter:
    return Parameter("", choice_parser(*names, **spellings), names)


# 0 stands for the setting's value.
MaxChars = Annotated[int, Parameter("Size limit of the reply, 500 or more", reply_size)]


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """Search the web. Returns ranked titles, URLs and snippets. To answer a question in one call, set read_top: the
    passages of the top pages that match the query come too."""

    query: Annotated[str, Parameter("The words that the page would use; site:example.org and -site: work")] = field(
        kw_only=False
    )
    more_queries: Annotated[
        Sequence[str],
        Parameter("Up to 3 further queries, merged in; for comparisons", list_parser(parse_text, "\n", 3)),
    ] = ()
    max_results: Annotated[int, Parameter("Default 8, at most 50", integer_parser(1, 50))] = 8
    page: Annotated[int, Parameter("Result page, from 1", integer_parser(1, 1000))] = 1
    categories: Annotated[str, Parameter("Comma-separated: general, news, images, videos, science, it", name_list)] = ""
    engines: Annotated[str, Parameter("Comma-separated engine names", name_list)] = ""
    language: Annotated[str, Parameter("Like en or pt-BR", language_code)] = ""
    time_range: Annotated[str, choice_parameter(*TIME_SPELLINGS, **TIME_SPELLINGS)] = ""
    safesearch: Annotated[str, choice_parameter(*SAFESEARCH_LEVELS, off="0|false", moderate="1", strict="2")] = ""
    read_top: Annotated[
        int, Parameter("Also read this many top hits (0-5); 3 answers most questions", integer_parser(0, MAX_READ_TOP))
    ] = 0
    format: Annotated[str, choice_parameter("markdown", "json", markdown="md|text")] = "markdown"
    max_chars: MaxChars = 0

    @property
    def queries(self) -> list[str]:
        return list(dict.fromkeys([self.query, *self.more_queries]))


@dataclass(frozen=True, kw_only=True)
class View:
    """What to show of a page."""

    query: Annotated[
        str, Parameter("Return only the passages that answer this. Use the page's likely words, and synonyms")
    ] = ""
    find: Annotated[str, Parameter("Return every place with this exact text")] = ""
    section: Annotated[str, Parameter("Return only this heading's section, or this function, class or option")] = ""
    paragraph_range: Annotated[str, Parameter("Like 3, 2-5 or 10-", paragraph_text)] = ""
    read_headings: Annotated[bool, Parameter("Return only the outline", parse_boolean)] = False
    max_chars: MaxChars = 0
    links: Annotated[bool, Parameter("false drops link targets, which saves tokens", parse_boolean)] = True

    @property
    def needle(self) -> str:
        """The exact text to look for, if any."""
        exact = EXACT_QUERY.fullmatch(self.query)
        if self.find or not exact:
            return self.find
        return (exact["quoted"] or "").strip() or exact[0]


@dataclass(frozen=True, kw_only=True)
class ReadRequest(View):
    """Read a web page, PDF, document, GitHub issue or text file as Markdown, main content only. When you seek
    something specific, pass query, find or section: far shorter than paging. A cut reply gives the offset to continue
    from; repeat the call with it."""

    url: Annotated[str, Parameter("May end in #anchor, #L10-L20 or #page=3", url_text)] = field(kw_only=False)
    offset: Annotated[int, Parameter("Read on from an offset that a reply gave", integer_parser(0, 10**10))] = 0
    full_page: Annotated[bool, Parameter("Keep navigation, sidebars and comments", parse_boolean)] = False

    @property
    def fragment(self) -> str:
        """The place that the URL points to. A section or a question overrides it."""
        if self.section or self.query or self.find:
            return ""
        fragment = self.url.partition("#")[2].partition(":~:")[0]  # what follows :~: is for browsers to highlight
        return fragment.strip(">\"'`")


@dataclass(frozen=True, kw_only=True)
class BatchRequest(View):
    """Read several URLs at once, sharing max_chars; best with query or find. Use read_url to continue one from an
    offset."""

    urls: Annotated[Sequence[str], Parameter(f"At most {MAX_URLS}", url_list)] = field(kw_only=False)

    def each(self) -> list[ReadRequest]:
        view = {row.name: getattr(self, row.name) for row in fields(View)}
        return [ReadRequest(url, **view) for url in self.urls]


# ---------------------------------------------------------------------------------------------------------------------
# Tools
#
# What each tool does, and the registry of their names. Every interface calls them through App.call.
# ---------------------------------------------------------------------------------------------------------------------

READ_TOP_SECONDS = 9
GIVEN_OFFSET = re.compile(r"offset=(\d{1,10})")
# The names that other servers give to these parameters, once camelCase is made snake_case.
ALIASES = {
    "limit": "max_results",
    "max_length": "max_chars",
    "num_results": "max_results",
    "pageno": "page",
    "prompt": "query",
    "q": "query",
    "queries": "query",
    "start_char": "offset",
    "start_index": "offset",
    "url": "urls",
}
Arguments = dict[str, Json]  # a tool's arguments as the caller gave them
JSON_TYPES = {str: "string", int: "integer", bool: "boolean", Sequence[str]: "array"}


class App:
    """The tools, and the state that they share.

    A tool takes its request, notes for its reply, and a progress report.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.web = Web(config)
        self.workers = Workers(config)
        shared = Cache(config)
        self.searxng = Searxng(config, self.web, shared)
        self.reader = Reader(config, self.web, shared, self.workers)

    async def aclose(self) -> None:
        self.workers.retire()
        await self.searxng.embedded.aclose()
        await self.web.aclose()

    async def call(self, tool: Tool, given: Arguments, progress: Progress = no_progress) -> Reply:
        """Run a tool on raw arguments. Every interface comes through here."""
        request, notes = tool.parse(given, self.config.max_chars)
        try:
            with deadline(MAX_CALL_SECONDS):
                reply = await tool.run(self, request, notes, progress)
        except Exception as error:
            failure = as_failure(error)
            raise type(failure)(replace_surrogates(clip(str(failure), request.max_chars))) from None
        for page in reply.pages:
            page.given_offsets.update(map(int, GIVEN_OFFSET.findall(reply.text)))
        return replace(reply, text=replace_surrogates(reply.text))

    async def search(self, request: SearchRequest, notes: list[str], progress: Progress) -> Reply:
        results = await self.searxng.search(request)
        self.reader.note_found(results.hits)
        is_json = request.format == "json"
        listing = Listing(request, results, {}, JsonFormat() if is_json else MarkdownFormat())
        if not request.read_top:
            return Reply(listing.text(notes), is_json=is_json)
        outcomes = await self.read_top(results.hits, min(request.read_top, request.max_results), progress)
        text = await self.workers.in_thread(replace(listing, outcomes=outcomes).text, notes)
        return Reply(text, successes(outcomes).values(), is_json)

    async def read_top(self, hits: list[Hit], wanted: int, progress: Progress) -> dict[int, Page | Failure]:
        """Read the top hits side by side. The next hit takes the place of one that fails or is slow."""
        head_start = self.config.head_start_seconds
        return await first_to_succeed(
            [at for at, hit in enumerate(hits) if hit.url][: wanted + MAX_READ_TOP],
            lambda at: self.reader.read(ReadRequest(hits[at].url.partition("#")[0])),
            wanted=wanted,
            patience=lambda _: head_start * 4 / 3,  # this is long enough for the second tier to have a try
            end=anyio.current_time() + min(READ_TOP_SECONDS, head_start * 3),
            progress=progress,
        )

    async def read_url(self, request: ReadRequest, notes: list[str], _progress: Progress) -> Reply:
        page = await outcome_of(self.reader.read(request))
        if isinstance(page, Failure):
            raise Failure(could_not_read(request.url, page, request.max_chars))
        budget = request.max_chars - len(with_notes(" ", notes)) + 1
        text = await self.workers.view(page, partial(show_page, page, request, budget))
        return Reply(with_notes(text, notes), [page])

    async def read_urls(self, request: BatchRequest, notes: list[str], progress: Progress) -> Reply:
        outcomes = await all_outcomes(request.each(), self.reader.read, progress)
        text = await self.workers.in_thread(show_batch, outcomes, request.max_chars, notes)
        if not successes(outcomes):
            raise Failure(text)
        return Reply(text, successes(outcomes).values())


def is_unset(name: str, value: Json) -> bool:
    """Whether a value is a model's way to say "not given". The word "None" can still be a thing to look for."""
    if not isinstance(value, str):
        return value in (None, [])
    if name in ("query", "find", "section"):
        return not value.strip()
    return value.strip().lower() in ("", "null", "none")


@dataclass(frozen=True)
class Tool:
    """A class of request, with the method of App that runs it. The request's first parameter is the required one."""

    title: str
    kind: Any
    run: Callable[[App, Any, list[str], Progress], Awaitable[Reply]]
    summary: str = ""  # a description to use in place of the request's docstring
    defaults: Arguments = field(default_factory=dict)

    @property
    def about(self) -> str:
        return self.summary or one_line(self.kind.__doc__)

    @computed_once
    def signature(self) -> inspect.Signature:
        hints = get_type_hints(self.kind)
        parameters = inspect.signature(self.kind).parameters.values()
        return inspect.Signature(
            [each.replace(annotation=hints[each.name]) for each in parameters], return_annotation=str
        )

    @computed_once
    def parameters(self) -> dict[str, Parameter]:
        hints = get_type_hints(self.kind, include_extras=True)
        return {name: get_args(hints[name])[1] for name in self.signature.parameters}

    def parameter_schema(self, name: str) -> Json:
        parameter = self.parameters[name]
        annotation = self.signature.parameters[name].annotation
        schema: Json = {"type": JSON_TYPES[annotation]}
        if name in self.defaults:
            schema["description"] = f"Default {self.defaults[name]}"
        elif parameter.about:
            schema["description"] = parameter.about
        if parameter.choices:
            schema["enum"] = list(parameter.choices)
        if schema["type"] == "array":
            schema["items"] = {"type": "string"}
        return schema

    def schema(self, max_chars: int) -> Json:
        properties = {name: self.parameter_schema(name) for name in self.parameters}
        properties["max_chars"]["description"] += f"; default {max_chars}"
        return {"type": "object", "properties": properties, "required": list(properties)[:1]}

    def own_name(self, key: str) -> str:
        name = CAMEL_HUMP.sub("_", key).replace("-", "_").lower()
        return name if name in self.parameters else ALIASES.get(name, name)

    def parse(self, given: Arguments, max_chars: int) -> tuple[Any, list[str]]:
        """Make a request of raw arguments, with a note on any that are unknown."""
        values = {"max_chars": max_chars, **self.defaults}
        unknown = []
        further_queries: list[str] = []
        for key in sorted(given, key=self.parameters.__contains__):  # our own names come last, so they win over aliases
            name = self.own_name(key)
            value = given[key]
            if is_unset(name, value):
                continue
            if name == "query" and (key == "queries" or isinstance(value, list)):
                further_queries += parse_value(key, query_list, value)
                value = next(iter(further_queries), "")
            if name in self.parameters:
                values[name] = parse_value(short_text(key), self.parameters[name].parse, value)
            elif name == "include_content" and "read_top" in self.parameters:
                values["read_top"] = MAX_READ_TOP if parse_value(key, parse_boolean, value) else 0
            else:
                unknown.append(flat_text(key))
        if "more_queries" in self.parameters:
            values["more_queries"] = (*further_queries, *values.get("more_queries", ()))
        elif further_queries:
            values["query"] = " ".join(further_queries)
        notes = [f"Ignored unknown arguments: {clip(', '.join(unknown), 60)}."] if unknown else []
        required = next(iter(self.parameters))
        if not values.get(required):
            raise BadArgument(" ".join([f"{required} is required.", *notes]))
        return self.kind(**values), notes


SEARCH = Tool("Search the web", SearchRequest, App.search)
READ = Tool("Read a URL", ReadRequest, App.read_url)
TOOLS = {
    "search": SEARCH,
    "read_url": READ,
    "read_urls": Tool("Read several URLs", BatchRequest, App.read_urls),
    "web_search": SEARCH,
    "search_news": replace(
        SEARCH,
        summary="Search the news of the last week. Returns ranked titles, URLs, dates and snippets.",
        defaults={"categories": "news", "time_range": "week", "max_results": 10},
    ),
    "search_and_read": replace(
        SEARCH,
        summary="Search the web and read the top hits. Returns ranked results with the passages that match the query.",
        defaults={"read_top": 3},
    ),
    "get_content": READ,
    "fetch": READ,
}


# ---------------------------------------------------------------------------------------------------------------------
# Python functions
#
# The tools as async methods and as plain functions, for a program that imports this file.
# ---------------------------------------------------------------------------------------------------------------------

Method = Callable[Concatenate["Tools", P], Coroutine[Any, Any, str]]


def describe_as_tool(function: Any, name: str, *first: inspect.Parameter) -> None:
    """Give a function the name, signature and docstring of a tool, which is where agent frameworks look."""
    tool = TOOLS[name]
    parameters = tool.signature.parameters.values()
    lines = [f"    {key}: {each.help}" for key, each in tool.parameters.items()]
    function.__name__ = function.__qualname__ = name
    function.__doc__ = "\n".join([tool.about, "", "Args:", *lines])
    function.__signature__ = tool.signature.replace(parameters=[*first, *parameters])
    function.__annotations__ = {each.name: each.annotation for each in parameters} | {"return": str}


def as_method(name: str, _request: Callable[P, object]) -> Method[P]:
    """Make a method of Tools for a tool. The request's class is passed so that type checkers see its parameters."""
    signature = TOOLS[name].signature
    defaults = {key: each.default for key, each in signature.parameters.items()}

    async def method(self: Tools, /, *args: P.args, **kwargs: P.kwargs) -> str:
        arguments = signature.bind(*args, **kwargs).arguments
        given = {key: value for key, value in arguments.items() if value != defaults[key]}
        return (await self._app.call(TOOLS[name], given)).text

    describe_as_tool(method, name, inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY))
    return method


class Tools:
    """The three tools as async methods, with the settings of the environment: `async with Tools() as tools`."""

    def __init__(self, config: Config | None = None) -> None:
        self._app = App(config or read_settings(Config, os.environ))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._app.aclose()

    search = as_method("search", SearchRequest)
    read_url = as_method("read_url", ReadRequest)
    read_urls = as_method("read_urls", BatchRequest)


class LastingExecutor(ThreadPoolExecutor):
    """Runs the event loop's name lookups. The standard executor refuses work once the main thread has ended."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **_: Any) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(anyio.to_thread.run_sync(work, *arguments), asyncio.get_running_loop())


class Background:
    """The thread in which the functions run, and the tools for the latest settings."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(LastingExecutor())
        self.tools: dict[Config, Tools] = {}
        self.calls: Counter[Config] = Counter()
        threading.Thread(target=self.loop.run_forever, name="searxng-mcp", daemon=True).start()

    async def call(self, config: Config, work: Callable[[Tools], Awaitable[str]]) -> str:
        self.calls[config] += 1
        try:
            while outdated := next((each for each in self.tools if not self.calls[each]), None):
                await self.tools.pop(outdated).__aexit__()
            if config not in self.tools:
                self.tools[config] = Tools(config)
            return await work(self.tools[config])
        finally:
            self.calls[config] -= 1


# Each process has its own lock, since a fork may inherit one that is held.
BACKGROUND_LOCKS: dict[int, threading.Lock] = {}


@cache
def background_thread(_process_id: int) -> Background:
    return Background()


def as_function(method: Method[P]) -> Callable[P, str]:
    def function(*args: P.args, **kwargs: P.kwargs) -> str:
        with BACKGROUND_LOCKS.setdefault(os.getpid(), threading.Lock()):
            thread = background_thread(os.getpid())
        call = thread.call(read_settings(Config, os.environ), lambda tools: method(tools, *args, **kwargs))
        future = asyncio.run_coroutine_threadsafe(call, thread.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # this stops the call if Ctrl-C ended the wait

    describe_as_tool(function, method.__name__)
    return function


search = as_function(Tools.search)
read_url = as_function(Tools.read_url)
read_urls = as_function(Tools.read_urls)


# ---------------------------------------------------------------------------------------------------------------------
# SearXNG
#
# The client: it writes a query, judges the results, fails over between instances, and can run one of its own.
# ---------------------------------------------------------------------------------------------------------------------

NO_INSTANCE_ADVICE = (
    "Run with --embedded (or SEARXNG_URL=embedded) for a private SearXNG, set SEARXNG_URL to a running one, "
    "or start one: docker run -d -p 127.0.0.1:8888:8080 searxng/searxng"
)
CREDENTIALS_ADVICE = "check SEARXNG_URL, and put any credentials in it or in SEARXNG_HEADERS"
LIMITER_ADVICE = (
    "its limiter refused the search; turn the limiter off, or add this machine's address to pass_ip in limiter.toml"
)
SEARCH_COMMAND = r"(?:!!|[!:]\w|<\d+(?!\S))"  # a word that SearXNG takes for a bang, a language or a timeout
COMMAND_WORD = re.compile(rf"(?<!\S){SEARCH_COMMAND}\S*")
BEFORE_COMMAND = re.compile(rf"(?<!\s)\s++(?={SEARCH_COMMAND})")
# SearXNG answers a query that starts with one of these in lower case by itself, and asks no engine.
ANSWERER_KEYWORD = re.compile(r"(?:random|min|max|avg|sum|range|prod) ")
QUOTED_PHRASE = re.compile(r'(?<!\S)(-?"[^"]*")')
SITE_OPERATOR = re.compile(r"""(?<![^\s(])(-?)site:["']?(?:https?://)?[*.]*+([^\s"'()]+)["']?""", re.I)
SEARCH_OPERATOR = re.compile(r"(?<![^\s(])(?:-[^\s-]\S*|(?:site|after|before|filetype|ext):\S+|OR\b|in(?:title|url):)")
DATE_OPERATOR = re.compile(r"(?<![^\s(])(after|before):(\d{4})(?:[-/](\d\d?))?(?:[-/](\d\d?))?\b", re.I)
RANGE_DAYS = {"day": 1, "week": 7, "month": 31, "year": 366}
MAX_GET_BYTES = 3_500  # a longer query is sent by POST, as it would not fit the buffers of uWSGI and nginx

# --- Enforcing site: and dates ---


def is_on_site(url: str, site: str) -> bool:
    host, path, _ = split_url(url)
    site_host, site_path, _ = split_url(site.rstrip(",."))
    if ":" not in site_host:
        host = host.partition(":")[0]
    if not f".{host}".endswith(f".{site_host}"):
        return False
    prefix = site_path.partition("*")[0].lower()
    return path.lower().startswith(prefix)


def passes_site_filters(hit: Hit, sites: list[tuple[str, str]]) -> bool:
    """Enforce site: and -site:, which some engines ignore. Each site comes with its minus, if it has one."""
    if any(is_on_site(hit.url, site) for minus, site in sites if minus):
        return False
    matches = [is_on_site(hit.url, site) for minus, site in sites if not minus]
    return any(matches) or not matches


def date_limits(request: SearchRequest) -> tuple[str, str]:
    """The first day that a hit may be dated, and the first that is too late, in a form that compares as text."""
    limits = {"after": "", "before": "9"}
    for operator, *parts in DATE_OPERATOR.findall(QUOTED_PHRASE.sub("", request.query)):
        limits[operator.lower()] = "-".join(part.zfill(2) for part in parts if part)
    if request.time_range:
        # The extra day allows for time zones.
        earliest = datetime.now(UTC) - timedelta(RANGE_DAYS[request.time_range] + 1)
        limits["after"] = max(limits["after"], earliest.date().isoformat())
    return limits["after"], limits["before"]


def is_timely(hit: Hit, after: str, before: str) -> bool:
    """Whether a hit lies within the dates, which some engines ignore. A hit that states no date passes."""
    date = hit.details.get("published", "")
    return not re.fullmatch(r"\d{4}-\d\d-\d\d", date) or after <= date < before


# --- What an instance offers ---

PROVEN_SPARES = ("bing", "yahoo", "mwmbl")  # these have answered addresses that all the default engines had blocked


@dataclass(frozen=True)
class Engine:
    name: str
    shortcut: str
    categories: list[str]
    is_enabled: bool
    has_pages: bool
    has_time_range: bool


@dataclass(frozen=True)
class Catalog:
    """The engines and categories in an instance's /config. It is empty if that page can't be had."""

    engines: Sequence[Engine] = ()
    categories: Sequence[str] = ()

    def memory(self) -> int:
        return 1000 + 500 * len(self.engines)

    def checked(self, request: SearchRequest) -> SearchRequest:
        if not self.engines:
            return request
        engines = sorted(self.engines, key=attrgetter("is_enabled"), reverse=True)
        spellings = {each.shortcut.lower(): each.name for each in engines}
        spellings |= {each.name.lower(): each.name for each in engines}
        return replace(
            request,
            engines=known_names("engines", request.engines, spellings),
            categories=known_names("categories", request.categories, {name.lower(): name for name in self.categories}),
        )

    def chosen(self, request: SearchRequest) -> list[Engine]:
        names = request.engines.split(",")
        categories = set(request.categories.split(",")) if request.categories or request.engines else {"general"}
        return [
            engine
            for engine in self.engines
            if engine.name in names or (engine.is_enabled and not categories.isdisjoint(engine.categories))
        ]

    def spare_engines(self, request: SearchRequest, results: Results) -> str:
        """A few web engines that are off by default, where a search has no hits and one of its web engines failed."""
        general = [engine for engine in self.engines if "general" in engine.categories]
        if results.hits or not any(engine.has_pages and engine.name in results.failed for engine in general):
            return ""
        spares = [engine for engine in general if engine.name in PROVEN_SPARES] or general
        usable = (engine for engine in spares if not engine.is_enabled and not lacking_feature(engine, request))
        return ",".join([engine.name for engine in usable if engine.name not in results.failed][:3])


def parse_catalog(about: Json) -> Catalog:
    engines = [
        Engine(
            name=str(each["name"]),
            shortcut=str(each.get("shortcut")),
            categories=list(map(str, each["categories"])),
            is_enabled=bool(each.get("enabled")),
            has_pages=bool(each.get("paging")),
            has_time_range=bool(each.get("time_range_support")),
        )
        for each in about["engines"]
    ]
    return Catalog(engines, list(map(str, about["categories"])))


def known_names(kind: str, given: str, spellings: dict[str, str]) -> str:
    """Check names against the instance's. SearXNG would drop an unknown one, and silently run a general search."""
    names = list(filter(None, given.lower().split(",")))
    for name in names:
        if name not in spellings:
            valid = list(spellings.values())
            listed = ", ".join(dict.fromkeys(difflib.get_close_matches(name, valid) + valid))
            raise BadArgument(f'{kind} has the unknown name "{clip(name, 40)}". Valid: {clip(listed, 1500)}')
    return ",".join(spellings[name] for name in names)


def lacking_feature(engine: Engine, request: SearchRequest) -> str:
    """The parameter, if any, that an engine can't honour. SearXNG silently skips such an engine."""
    if request.time_range and not engine.has_time_range:
        return "time_range"
    return "page" if request.page > 1 and not engine.has_pages else ""


def skipping_notes(chosen: list[Engine], request: SearchRequest) -> Iterator[str]:
    for name in ("time_range", "page"):
        if skipped := [engine.name for engine in chosen if lacking_feature(engine, request) == name]:
            which = "None of the engines supports" if len(skipped) == len(chosen) else "Some engines don't support"
            listed = clip(", ".join(skipped), 150)
            yield f"{which} {name}, so SearXNG skipped {listed}."


def is_outage(results: Results, asked: list[Engine]) -> bool:
    """Whether there is no result because every web engine failed. That a few engines fail is normal."""
    is_answered = any(extra.kind in ("answers", "infoboxes") for extra in results.extras)
    if results.hits or is_answered or not results.failed:
        return False
    web_engines = [engine for engine in asked if engine.has_pages] or asked
    return all(engine.name in results.failed for engine in web_engines)


def judge_results(results: Results, request: SearchRequest, catalog: Catalog) -> Results:
    """Apply the query's site: and dates, and add notes on what the engines could not do. An outage is a failure."""
    chosen = catalog.chosen(request)
    asked = [engine for engine in chosen if not lacking_feature(engine, request)]
    notes = [*results.notes, *skipping_notes(chosen, request)]
    # Results that come with a note are from the embedded instance's second try, which has asked the spares already.
    if spares := not results.notes and catalog.spare_engines(request, results):
        notes.append(f"Other engines may work: engines={spares}.")
    if is_outage(results, asked):
        advice = " ".join([*notes, "Try again later"])
        raise Failure(f"no results, and these engines failed: {results.failures()}. {advice}")
    sites = SITE_OPERATOR.findall(QUOTED_PHRASE.sub("", request.query))
    on_site = [hit for hit in results.hits if passes_site_filters(hit, sites)]
    if results.hits and not on_site:
        notes.append("The site: filter removed every result.")
    limits = date_limits(request)
    hits = [hit for hit in on_site if is_timely(hit, *limits)]
    if untimely := len(on_site) - len(hits):
        notes.append(f"Left out, as dated outside the time asked for: {untimely} of the results.")
    if not results.hits and not chosen and (request.time_range or request.page > 1):
        notes.append("The engines may lack time_range or page; try without.")
    has_pages = not chosen or any(engine.has_pages for engine in asked)
    return replace(results, hits=hits, notes=tuple(notes), has_pages=has_pages)


# --- Asking ---


def disarm_commands(query: str) -> str:
    """Quote the words that SearXNG would take for commands. Inside a phrase, the phrase is ended before such a word."""
    parts = QUOTED_PHRASE.split(query[0].upper() + query[1:] if ANSWERER_KEYWORD.match(query) else query)
    parts[::2] = (COMMAND_WORD.sub(r'"\g<0>"', part) for part in parts[::2])
    parts[1::2] = (BEFORE_COMMAND.sub('" "', part) for part in parts[1::2])
    return "".join(parts)


def search_form(request: SearchRequest) -> dict[str, str]:
    values = {
        "q": disarm_commands(request.query),
        "pageno": str(request.page) if request.page > 1 else "",
        "categories": request.categories,
        "engines": request.engines,
        "language": request.language,
        "time_range": request.time_range,
        "safesearch": request.safesearch and str(SAFESEARCH_LEVELS.index(request.safesearch)),
        "locale": "en",  # this is the language of SearXNG's own messages, not of the results
    }
    return {name: value for name, value in values.items() if value}


class Instance:
    """One SearXNG."""

    def __init__(self, url: URL, headers: Headers, web: Web, cache: Cache) -> None:
        self.url = url
        self.name = without_login(url)
        self.headers = {"Accept": "application/json, text/html", **headers}  # the limiter insists on text/html
        self.web = web
        self.cache = cache
        self.json_off_until = -math.inf

    async def search(self, request: SearchRequest, limit_seconds: float) -> Results:
        with deadline(limit_seconds):
            if request.engines or request.categories:
                request = (await self.catalog()).checked(request)
            results = await self.ask(request)
        return judge_results(results, request, await self.catalog())

    async def catalog(self) -> Catalog:
        async def fetch() -> Catalog:
            with anyio.move_on_after(3):
                response = await self.web.send(self.url.join("config"), self.headers)
                if response.status >= 500:
                    raise Failure(response.status_line)  # a failure is not cached, but an empty catalog is
                return next(parse_each(parse_catalog, [response.json()]), Catalog())
            return Catalog()

        with suppress(Failure):
            return await self.cache.get(self.name, fetch, Catalog.memory)
        return Catalog()

    async def ask(self, request: SearchRequest) -> Results:
        """Run one search, and read its JSON, or its HTML page if the instance has JSON turned off."""
        form = search_form(request)
        now = self.web.config.clock()
        response = None if now < self.json_off_until else await self.send(form | {"format": "json"})
        if response and response.status != 403:
            reply = self.accepted(response).json()
        else:
            page = self.accepted(await self.send(form))
            reply = await anyio.to_thread.run_sync(scrape_results, page.body)
            if reply and response:
                self.json_off_until = now + 3600
        if not isinstance(reply, dict) or "results" not in reply:
            raise Failure(f"its answer is not search results, perhaps a login page; {CREDENTIALS_ADVICE}")
        return parse_results(reply)

    async def send(self, form: dict[str, str]) -> Response:
        encoded = urlencode(form)
        if len(encoded) < MAX_GET_BYTES:
            url = URL(f"{self.url}search?{encoded}")
            return await self.web.send(url, self.headers)
        headers = self.headers | {"Content-Type": "application/x-www-form-urlencoded"}
        return await self.web.send(self.url.join("search"), headers, encoded.encode())

    def accepted(self, response: Response) -> Response:
        """The response if it is a success.

        No redirect is followed, since the query and the credentials would go along.
        """
        if response.status == 200:
            return response
        if response.status == 429:
            raise Failure(LIMITER_ADVICE)
        if 300 <= response.status < 400:
            location = response.headers.get("location", "").partition("?")[0]
            target = without_login(absolute_url(self.name, location))
            if target in (self.name, absolute_url(self.name, "/")):
                raise Failure(LIMITER_ADVICE)
            raise Failure(f"it redirects to {clip(target, 200)}; set SEARXNG_URL to the instance's final address")
        if response.status == 400 and isinstance(response.json(), dict):  # every other instance would refuse it too
            raise BadArgument(f"SearXNG refused the search: {clip(flat_text(response.json()), 200)}")
        if response.status == 503:
            raise Failure("it is busy or down (HTTP 503); search less often, or later")
        if response.status in (401, 403):
            raise Failure(f"{response.status_line}; {CREDENTIALS_ADVICE}")
        raise Failure(f"{response.status_line}; check SEARXNG_URL, with its path, and the instance's log")


# --- The embedded instance ---

SOURCE_SECONDS = 7 * 86_400  # engines change, and a copy that is weeks old gets blocked
RENEWAL_PAUSE_SECONDS = 6 * 3_600  # the pause between two attempts to renew a stale copy
OLD_COPY_SECONDS = 30 * 86_400  # an older copy is deleted, as no process still runs from it
START_SECONDS = 35  # a search waits this long for a start, which then goes on without it
PIP_INSTALL = "pip install --quiet --compile-bytecode --python env --requirement requirements.txt"
# This commit runs if the head of SearXNG's repository doesn't.
TESTED_COMMIT = "9fea41204fdfa7a5cfa15b0ebd12904c520478ce"
# What uv and SearXNG need of our environment. None of our own settings is among it.
INHERITED_VARIABLE = re.compile(
    r"PATH|HOME|LANG|TE?MP(?:DIR)?|SYSTEMROOT|USERPROFILE|(?:LOCAL)?APPDATA|(?:LC|XDG|UV|SSL_CERT)_\w+|\w+_PROXY", re.I
)
ROUTING_VARIABLE = re.compile(r"\w+_PROXY|SSL_CERT_\w+", re.I)  # processes share an instance only if these are equal
# This runs in SearXNG's folder, with its dependencies. It says its port and then nothing, as SearXNG's log has queries.
SEARXNG_PROGRAM = """
import atexit, contextlib, hmac, os, select, shutil, signal, socket, sys, tempfile, threading, time, types

KEY, IDLE_SECONDS = os.environ.pop("SHARING_KEY"), float(sys.argv[1])
BURST, LONGEST_WAIT = 4, 15  # so many searches go out at once, and then one a second
last_use = next_turn = -1e9
turns = threading.Lock()

def leave(*_):
    shutil.rmtree(tempfile.tempdir, ignore_errors=True)
    os._exit(0)

def leave_when_unused(pipe):
    os.read(pipe, 1)  # it returns when the process that started us has let go
    while (seconds := last_use + IDLE_SECONDS - time.monotonic()) > 0:
        time.sleep(seconds)
    leave()

def take_turn(client):
    global next_turn
    with turns:
        turn = max(next_turn, time.monotonic() - BURST + 1)
        wait = turn - time.monotonic()
        if wait > LONGEST_WAIT:
            return False
        next_turn = turn + 1
    time.sleep(max(wait, 0))
    has_hung_up = select.select([client], [], [], 0)[0] and not client.recv(1, socket.MSG_PEEK)
    return not has_hung_up

def gate(environ, respond):
    global last_use
    last_use = time.monotonic()
    request = Request(environ)
    if request.path == "/proof":
        return Response(hmac.digest(KEY.encode(), request.query_string, "sha256"))(environ, respond)
    if not hmac.compare_digest(request.headers.get("Sharing-Key", "").encode(), KEY.encode()):
        return Response(status=401)(environ, respond)
    if request.path == "/search" and not take_turn(environ["werkzeug.socket"]):
        return Response(status=503)(environ, respond)
    reply = app(environ, respond)
    last_use = time.monotonic()
    return reply

tempfile.tempdir = tempfile.mkdtemp(prefix="searxng-mcp-")  # its databases have fixed names
atexit.register(leave)
signal.signal(signal.SIGTERM, leave)
threading.Thread(target=leave_when_unused, args=[os.dup(0)], daemon=True).start()
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a read that waits on stdin can hang the loading of a DLL
version = sys.modules["searx.version_frozen"] = types.ModuleType("version")  # or it would run git
version.VERSION_STRING = version.VERSION_TAG = version.DOCKER_TAG = version.GIT_BRANCH = "embedded"
version.GIT_URL = "https://github.com/searxng/searxng"
if os.name == "nt":
    sys.modules["pwd"] = types.ModuleType("pwd")
import searx
with contextlib.suppress(Exception):  # if its settings have changed their shape, we read its HTML page
    searx.settings["search"]["formats"] = ["html", "json"]
with contextlib.suppress(Exception):  # this plugin downloads its rules at the start, and dies if that fails
    del searx.settings["plugins"]["searx.plugins.tracker_url_remover.SXNGPlugin"]
from searx.webapp import app
from werkzeug import Request, Response, serving
if app.test_client().get("/search?q=avg+1+2").status_code != 200:  # it answers this without an engine
    sys.exit("its searches fail")
server = serving.make_server("127.0.0.1", 0, gate, threaded=True)
last_use = time.monotonic()
os.write(1, b"\\nport %d\\n" % server.port)
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
server.serve_forever()
"""


def digest_of(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def unpack_source(archive: bytes, folder: Path) -> None:
    """Unpack only the files that SearXNG runs from, without the archive's top folder."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for member in tar:
                if member.name.startswith("/") or ".." in re.split(r"[/\\]", member.name):
                    raise Failure("its archive has a member that would unpack outside its folder")
                name = member.name.removeprefix("./").partition("/")[2]
                if member.isfile() and re.fullmatch(r"requirements\.txt|searx/[^:]+", name):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(cast(IO[bytes], tar.extractfile(member)).read())
    except (tarfile.TarError, EOFError, zlib.error):
        raise Failure("its archive is damaged, or is no tar file") from None
    if not (folder / "searx/webapp.py").exists():
        raise Failure("its archive does not hold SearXNG")


def announced_port(child: ChildProcess) -> int:
    """The port of a SearXNG that has started. If it ends instead, the end of its output is the cause."""
    said = []
    with suppress(ValueError):  # reading raises this once we have closed the pipe
        for line in child.stdout:
            if port := re.fullmatch(rb"port (\d+)\s*", line):
                return int(port[1])
            said.append(line.decode(errors="replace"))
    cause = one_line(re.sub(r"(?m)^(?:Traceback|  File |    (?!cause)).*", "", "".join(said)))
    raise Failure(f"it did not start ({cause[-300:]}); check SEARXNG_SETTINGS_PATH, or delete its cache")


def age_seconds(path: Path) -> float:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime
    return math.inf


def set_lock(file: IO[str], *, is_held: bool) -> None:
    """Take or release a lock without waiting. The system releases it when its process ends."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if is_held else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_held else fcntl.LOCK_UN)


@asynccontextmanager
async def file_lock(path: Path) -> AsyncIterator[None]:
    with path.open("a") as file:
        while True:
            with suppress(BlockingIOError, PermissionError):
                set_lock(file, is_held=True)
                break
            await anyio.sleep(0.05)
        try:
            yield
        finally:
            set_lock(file, is_held=False)  # closing is not enough if a fork has the file open too


def python_of(copy: Path) -> str:
    """The interpreter with a copy's dependencies, or nothing if the Python that it was made from is gone."""
    return shutil.which("python", path=f"{copy}/env/bin{os.pathsep}{copy}/env/Scripts") or ""


class Embedded(Instance):
    """A private SearXNG, run from a copy of its source in the user's cache, and shared among that user's processes."""

    def __init__(self, web: Web, cache: Cache) -> None:
        super().__init__(EMBEDDED, {}, web, cache)
        self.config = config = web.config
        # SearXNG's pinned wheels lag behind new Pythons.
        self.python = sys.executable if sys.version_info < (3, 15) else "3.14"
        self.home = Path(config.cache_home, "searxng-mcp", digest_of(config.source)).expanduser().absolute()
        self.environ = {name: value for name, value in os.environ.items() if INHERITED_VARIABLE.fullmatch(name)}
        self.child: ChildProcess | None = None
        self.job: Job[None] | None = None
        self.failed_at = -math.inf

    async def search(self, request: SearchRequest, limit_seconds: float) -> Results:
        with deadline(START_SECONDS, "from its install, which goes on, "):
            await self.start().result()
        return await super().search(request, limit_seconds)

    async def ask(self, request: SearchRequest) -> Results:
        """Search, and where the default engines give nothing, try a few that are off. No admin chose those defaults."""
        results = await super().ask(request)
        spares = (await self.catalog()).spare_engines(request, results)
        if not spares or request.engines:
            return results
        second = await super().ask(replace(request, engines=spares, categories=""))
        note = f"The default engines gave nothing, so these were asked: {spares}."
        return Results(second.hits, results.extras + second.extras, {**results.failed, **second.failed}, (note,))

    def start(self) -> Job[None]:
        """Searches that come together wait for one start, and those just after a failed one get its error."""
        if not self.job or (self.job.task.done() and self.config.clock() > self.failed_at + 5):
            self.job = Job(self.attach_or_launch)
        return self.job

    async def aclose(self) -> None:
        if self.job:
            self.job.scope.cancel()
            await self.job.task
        self.let_go()

    def let_go(self) -> None:
        """Stop keeping our child alive. It leaves once no process has used it for the cache's lifetime."""
        if self.child:
            self.child.release()
        self.child = None

    def newest_copy(self) -> Path | None:
        marks = sorted(self.home.glob("*/works"), key=age_seconds)
        return marks[0].parent if marks and python_of(marks[0].parent) else None

    async def attach_or_launch(self) -> None:
        """Find a running instance, or start one. A stale copy runs at once, while another process renews it."""
        try:
            self.settings_file()  # a wrong path fails here, before anything is downloaded
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            async with file_lock(self.home / "start.lock"):
                copy = self.newest_copy()
                if not copy:
                    copy = await self.install_head_or_tested()
                elif not await self.attach(copy):
                    await self.launch(copy)
            renewal = self.home / "renewal"
            if age_seconds(copy / "works") > SOURCE_SECONDS and age_seconds(renewal) > RENEWAL_PAUSE_SECONDS:
                renewal.touch()
                settings = {
                    "SEARXNG_MCP_SOURCE": self.config.source,
                    "SEARXNG_SETTINGS_PATH": self.config.settings_path,
                    "SEARXNG_MCP_CACHE_SECONDS": "0",
                    "XDG_CACHE_HOME": self.config.cache_home,
                }
                own_process("renew_embedded", env=os.environ | settings, stderr=subprocess.DEVNULL).release()
        except OSError as error:
            raise Failure(f"its cache can't be written ({error}); set XDG_CACHE_HOME to a folder that can") from None
        except Failure:
            self.failed_at = self.config.clock()
            raise

    def settings_file(self) -> tuple[str, str]:
        """The absolute path of the user's settings, and their text."""
        if not self.config.settings_path:
            return "", ""
        path = Path(self.config.settings_path).expanduser().absolute()
        return str(path), parse_value(
            "SEARXNG_SETTINGS_PATH", file_text, path / "settings.yml" if path.is_dir() else path
        )

    def address_file(self, copy: Path) -> Path:
        """The file with the address and the key of an instance that has our source, settings and proxies."""
        lifetime = self.config.cache_seconds or os.getpid()  # an instance that ends with its process is not shared
        routing = sorted(item for item in self.environ.items() if ROUTING_VARIABLE.fullmatch(item[0]))
        return copy / digest_of(SEARXNG_PROGRAM, lifetime, self.settings_file(), routing)

    async def attach(self, copy: Path) -> bool:
        """Use the instance that is running, if it proves that it has the key. Its port may be a stranger's by now."""
        file = self.address_file(copy)
        with suppress(Failure, OSError, ValueError), anyio.move_on_after(3):
            url, key = file.read_text().split()
            challenge = secrets.token_hex()
            proof = await self.web.send(URL(f"{url}proof?{challenge}"), {})
            if proof.body == hmac.digest(key.encode(), challenge.encode(), "sha256"):
                if url != self.url:
                    self.let_go()
                self.url = URL(url)
                self.headers["Sharing-Key"] = key
                return True
        return False

    async def launch(self, copy: Path) -> None:
        key = secrets.token_hex()
        environ = self.environ | {
            "SHARING_KEY": key,
            "SEARXNG_SECRET": secrets.token_hex(),
            "SEARXNG_LIMITER": "false",
            "SEARXNG_PUBLIC_INSTANCE": "false",
            "SEARXNG_DISABLE_ETC_SETTINGS": "true",
            "SEARXNG_SETTINGS_PATH": self.settings_file()[0],
        }
        self.let_go()
        command = [python_of(copy), "-c", SEARXNG_PROGRAM, str(self.config.cache_seconds)]
        self.child = ChildProcess(*command, cwd=copy, env=environ, stderr=subprocess.STDOUT)
        port = await anyio.to_thread.run_sync(announced_port, self.child, abandon_on_cancel=True)
        self.url = URL(f"http://127.0.0.1:{port}/")
        self.headers["Sharing-Key"] = key
        self.address_file(copy).write_text(f"{self.url} {key}")

    async def install_head_or_tested(self) -> Path:
        source = self.config.source
        if source.endswith("/HEAD.tar.gz"):
            try:
                return await self.install(source)
            except Failure as failure:
                log.warning("The newest SearXNG can't be used, so the one that we test with runs: %s", failure)
        return await self.install(source.replace("/HEAD.tar.gz", f"/{TESTED_COMMIT}.tar.gz"))

    async def install(self, source: str) -> Path:
        """Download a copy and start it. It is marked as working only once it has answered a search."""
        uv = shutil.which("uv") or shutil.which(os.environ.get("UV", "uv"))  # uvx tells where uv is in the variable UV
        if not uv:
            raise Failure("it is installed with uv, which is not on the PATH; install uv, or set SEARXNG_URL")
        async with file_lock(self.home.parent / "install.lock"):
            copy = Path(tempfile.mkdtemp(dir=self.home))
            try:
                log.warning("Installing SearXNG from %s", without_login(source).partition("?")[0])
                await anyio.to_thread.run_sync(unpack_source, await self.archive(source), copy)
                for step in (["venv", "--no-project", "-p", self.python, "env"], PIP_INSTALL.split()):
                    done = await anyio.run_process(
                        [uv, *step], cwd=copy, env=self.environ, check=False, stdin=subprocess.DEVNULL
                    )
                    if done.returncode:
                        cause = one_line(done.stderr.decode(errors="replace"))[-300:]
                        raise Failure(f"uv could not install its dependencies ({cause})")
                await self.launch(copy)
            except BaseException:
                shutil.rmtree(copy, ignore_errors=True)
                raise
            (copy / "works").touch()
            for old in self.home.parent.glob("*/*/"):
                if age_seconds(old / "works") > OLD_COPY_SECONDS:  # a killed install has no mark, so it goes too
                    shutil.rmtree(old, ignore_errors=True)
        return copy

    async def archive(self, source: str) -> bytes:
        try:
            if not source.startswith(("http://", "https://")):
                return Path(source.removeprefix("file://")).expanduser().read_bytes()
            async with aclosing(Web(replace(self.config, max_bytes=100_000_000))) as web:
                with deadline(120):
                    return require_ok(await RedirectChain(web, page_url(source), {}, trusted=True).fetch()).body
        except (Failure, OSError) as error:
            raise Failure(f"its source can't be had ({error}); check the network and SEARXNG_MCP_SOURCE") from None


def renew_embedded() -> None:
    """Install a new copy. This runs in a process of its own, which outlasts a short command."""
    config = read_settings(Config, os.environ)
    asyncio.run(Embedded(Web(config), Cache(config)).install(config.source))


class Searxng:
    """The instances, in the order in which they are tried."""

    def __init__(self, config: Config, web: Web, cache: Cache) -> None:
        self.cache = cache
        headers = chain([dict(config.search_headers)], repeat({}))
        self.embedded = Embedded(web, cache)
        self.instances = [
            self.embedded if url == EMBEDDED else Instance(url, sent, web, cache)
            for url, sent in zip(config.instances, headers, strict=False)
        ]
        # Every instance gets its turn within a call, with time left to read the top hits.
        self.limit_seconds = min(config.search_timeout_seconds, (MAX_CALL_SECONDS - 11) / len(self.instances))
        self.head_start = min(3 * config.head_start_seconds, self.limit_seconds / 2)
        self.silences = web.silences

    def prepare(self) -> Job[None] | None:
        """Start the embedded instance ahead of the first search, unless it is only a fallback."""
        return self.embedded.start() if self.instances[0] is self.embedded else None

    async def search(self, request: SearchRequest) -> Results:
        """Search for all the request's queries side by side, and merge the results."""
        outcomes = await all_outcomes(request.queries, lambda query: self.search_one(replace(request, query=query)))
        found = list(successes(outcomes).values())
        if not found:
            raise cast(Failure, outcomes[request.query])
        notes = [note for results in found for note in results.notes]
        for query, outcome in outcomes.items():
            if isinstance(outcome, Failure):
                notes.append(f'The query "{short_text(query)}" failed: {outcome}')
            elif len(outcomes) > 1 and not outcome.hits:
                notes.append(f'The query "{short_text(query)}" found nothing.')
        return Results(
            hits=merge_rankings(results.hits for results in found),
            extras=list(dict.fromkeys(extra for results in found for extra in results.extras)),
            failed={name: reason for results in found for name, reason in results.failed.items()},
            notes=tuple(dict.fromkeys(notes)),
            has_pages=found[0].has_pages,
        )

    async def search_one(self, request: SearchRequest) -> Results:
        key = tuple(search_form(request).items())
        return await self.cache.get(key, partial(self.fail_over, request, self.instances), Results.memory)

    async def fail_over(self, request: SearchRequest, instances: list[Instance]) -> Results:
        """The first instance to answer wins. A failure starts the next at once, and silence starts it alongside."""

        async def attempt(instance: Instance) -> Results:
            search = partial(instance.search, request, self.limit_seconds)
            return await self.silences.watch(instance.name, self.head_start, search)

        outcomes = await first_to_succeed(
            list(instances),
            attempt,
            wanted=1,
            patience=lambda each: self.silences.head_start(each.name, self.head_start),
        )
        for outcome in outcomes.values():
            if isinstance(outcome, Conclusive):
                raise outcome
            if isinstance(outcome, Results):
                return outcome
        reasons = [f"SearXNG at {instance.name}: {failure}." for instance, failure in outcomes.items()]
        if any(isinstance(failure, Unreachable) for failure in outcomes.values()):
            reasons.append(NO_INSTANCE_ADVICE)
        raise Failure(" ".join(reasons))


# ---------------------------------------------------------------------------------------------------------------------
# Sources
#
# What every way of reading a URL shares, and the three tiers: markdown.new, Jina and the local reader.
# ---------------------------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Source:
    """A way to read URLs. `read` takes a task, and the named groups of the pattern."""

    name: str
    read: Callable[..., Awaitable[Page]]
    pattern: str = ".*"  # the URLs that it takes, without their scheme
    head_starts: float = 3  # it has this many head starts before the next source starts beside it
    is_outside: bool = False  # whether it is a third party, which learns the URL

    def match(self, url: URL) -> Match | None:
        return re.fullmatch(self.pattern, without_login(url).partition("://")[2])


@dataclass(frozen=True)
class ReadTask:
    """A URL to read, and what a source needs for that."""

    url: URL
    config: Config
    web: Web
    workers: Workers
    full_page: bool = False
    wants: Literal["", "ids", "pages"] = ""  # what the view needs: a page's own HTML, or a PDF's pages
    converting: set[str] = field(default_factory=set)  # the readers whose download has come and is being converted

    async def convert(self, download: Download, converter: Converter | None = None) -> Page:
        """Make a page of a download. Every source does so through this method."""
        converter = converter or converter_for(download)
        self.converting.add(download.reader)
        page = await self.workers.run(partial(converter, download), conversion_effort(download, converter))
        self.converting.discard(download.reader)
        return page

    async def get(self, url: str, headers: Headers, forbidden: type[Failure] = Unavailable) -> Response:
        """Fetch from a site's API, and rest it if it is in trouble. `forbidden` is the failure that its 403 means."""
        response = await RedirectChain(self.web, url, headers, trusted=True).fetch()
        status = response.status
        reset = response.headers.get("x-ratelimit-reset", "")
        is_spent = response.headers.get("x-ratelimit-remaining") == "0"
        if status in (403, 429) and is_spent and reset.isdecimal():
            raise Unavailable(f"out of quota ({response.status_line})", float(reset) - time.time())
        is_throttled = status == 403 and "retry-after" in response.headers
        if is_throttled or status in (401, 429) or status >= 500:
            raise Unavailable(response.status_line, response.wait_seconds(60))
        if status == 403:
            raise forbidden(response.status_line)
        return response


# --- The tiers ---

# The statuses that concern the whole reader, each with its cause and the seconds of rest if no Retry-After comes.
READER_OUTAGES = {
    401: ("it wants a valid API key", 600),
    402: ("out of credit", 600),
    429: ("out of quota", 600),
    503: ("it is down", 60),
}
# Jina reports a failing site with such a warning, under a status of 200.
TARGET_TROUBLE = re.compile(r"^(?:Target URL returned error|.*CAPTCHA).*", re.M)


def can_convert(path: str) -> bool:
    """Whether a path names a file that is not a web page, and that we have the converter for."""
    if path.lower().endswith(".pdf"):
        return bool(importlib.util.find_spec("pypdfium2"))
    if DOCUMENT_PATH.search(path):
        return bool(importlib.util.find_spec("anydoc"))
    return bool(re.search(r"[./](?:rss|atom|feed)/?$", path))


def outside_page(download: Download) -> Page:
    """Make a page of an outside reader's JSON. Both give a title, a URL and the content; Jina wraps them in `data`."""
    with documented_format(download.reader):
        reply = parse_json(download.text())
        data = reply.get("data") or reply
        if trouble := TARGET_TROUBLE.search(data.get("warning") or ""):
            raise Failure(clip(flat_text(trouble[0]), 120))
        if reply.get("success") is False:
            raise Failure(clip(flat_text(reply.get("error")), 120))
        content = data.get("content") or ""
    title = unescape(flat_text(data.get("title"))[:500]).removeprefix("Converted Content")
    date = flat_text(data.get("publishedTime"))
    if date.endswith(" GMT"):  # a date in HTTP's format is only the Last-Modified header
        date = ""
    url = result_url(data.get("url"))
    if url.startswith("http"):
        download = replace(download, url=without_login(url))
    facts = Facts(title, published=short_date(date))
    return tidied_page(download, str(content), facts, has_json_ld=download.reader != "jina")


def reader_failure(response: Response) -> Failure:
    if response.status in READER_OUTAGES:
        cause, rest_seconds = READER_OUTAGES[response.status]
        return Unavailable(f"{cause} ({response.status_line})", response.wait_seconds(rest_seconds))
    reply = response.json()
    cause = ""
    if isinstance(reply, dict):
        cause = flat_text(reply.get("error") or reply.get("message"))
    return Failure(join_filled(", ", response.status_line, clip(cause, 120)))


async def ask_reader(task: ReadTask, name: str, service: URL, headers: Headers, **options: Json) -> Page:
    """Ask an outside reader for a page. The URL goes in the body, as both readers mangle one in the path."""
    headers = {"Accept": "application/json", "Content-Type": "application/json", **headers}
    body = json.dumps({"url": without_tracking(task.url), **options}).encode()
    async with task.web.turn(name, task.url):
        response = await task.web.send(service, headers, body)
    if response.status != 200:
        raise reader_failure(response)
    download = response.download(str(task.url), name)
    return await task.convert(download, outside_page)


async def read_by_markdown_new(task: ReadTask) -> Page:
    return await ask_reader(task, "markdown.new", URL(task.config.markdown_new_url), {}, retain_images=False)


async def read_by_jina(task: ReadTask) -> Page:
    headers = {"X-Retain-Images": "none", "X-Base": "final", "DNT": "1"}
    if task.config.jina_key:
        headers["Authorization"] = f"Bearer {task.config.jina_key}"
    return await ask_reader(task, "jina", task.config.jina_url, headers)


def site_failure(response: Response, rests: Rests) -> Failure:
    answer = f"the site answered {response.status_line}"
    if words := one_line(response.body.decode(errors="replace")):
        answer += f" and said “{clip(words, 300)}”"
    if response.status in (404, 410):
        return Conclusive(f"{answer}; check the URL")
    if response.status < 500 and response.status not in (408, 429):
        return Failure(f"{answer}; check the URL, or try another source")
    wait = response.wait_seconds(0)
    if response.status not in (429, 503) or wait <= 0:
        return Failure(f"{answer}; try later, or another source")
    answer += f", and asks for a wait of {math.ceil(wait):,} s"
    rests.begin(response.url.netloc.decode(), Unavailable(answer, wait))
    return Failure(answer)


async def read_locally(task: ReadTask) -> Page:
    """Download and convert a page here. Markdown that the site offers is taken, unless it looks incomplete."""
    html = {"Accept": "text/html;q=0.9, */*;q=0.8"}
    markdown = {"Accept": f"text/markdown, {html['Accept']}"}
    requests = RedirectChain(task.web, task.url, html if task.full_page or task.wants else markdown, trusted=False)
    page = await follow_to_page(requests, task)
    if not (page.doubt and page.is_second_hand):
        return page
    requests.headers = html
    with suppress(Failure):
        from_html = await follow_to_page(requests, task)
        page = page if from_html.doubt else from_html
    return replace(page, doubt="")


async def follow_to_page(requests: RedirectChain, task: ReadTask) -> Page:
    while True:
        response = await requests.fetch()
        if not 200 <= response.status < 300:
            raise site_failure(response, task.web.rests)
        download = response.download(without_login(response.url), "local", full_page=task.full_page)
        page = await task.convert(download)
        if not page.refresh:
            return page
        requests.redirect(response, page.refresh)


LOCAL = Source("local", read_locally, head_starts=1)
TIERS = {
    "markdown.new": Source("markdown.new", read_by_markdown_new, head_starts=1, is_outside=True),
    "jina": Source("jina", read_by_jina, head_starts=2 / 3, is_outside=True),
    "local": LOCAL,
}


# ---------------------------------------------------------------------------------------------------------------------
# Reader
#
# Decides which sources may see a URL, races them, and caches the page that wins.
# ---------------------------------------------------------------------------------------------------------------------

# --- Which URLs may leave ---

HARMLESS_KEYS = word_set("hl lang language locale p page sort tab v version view")
# Words in the names of hosts that are under construction, tunnels, or tenants of work tools.
PRIVATE_HOST_WORDS = word_set("""
    admin airtable amplifyapp app asana atlassian auth azurewebsites backoffice beta box clickup confluence corp
    dashboard demo dev devtunnels drive dropbox figma force freshdesk grafana herokuapp internal intranet jenkins jira
    lhr loca login mail meet miro monday my myworkday netlify ngrok notion okta onrender overleaf portal pr preprod
    preview private qa salesforce sandbox serveo sharepoint slack sso stage staging stg teams test trello
    trycloudflare ts tunnel uat vercel vpn webex zendesk zoom""")
PRIVATE_HOSTS = re.compile(
    r"staging|intranet|(?:^|\.)(?:docs\.google\.com|service-now\.com|(?:pages|workers|fly)\.dev|(?:run|linear|web|railway)\.app"
    r"|github\.com|githubusercontent\.com)$"  # GitHub tells nobody whether a repository is private
)
PRIVATE_PATH_WORDS = word_set("""
    account activate activation admin administrator auth callback checkout confirm confirmation dashboard draft
    internal invitation invite invoice join login logout magic oauth password preview private receipt reset secret
    session share shared signin sso staging token unsubscribe verification verify webhook""")
PLACE_WORDS = 3  # a segment with more words is a title, in which a word like "login" is only the topic
DATE_IN_URL = re.compile(r"(?<!\d)(?:19|20)\d\d(?:[-/_]?(?:0\d|1[0-2])(?:[-/_]?[0-3]\d)?)?(?!\d)")
SECRET_SHAPE = re.compile(
    r"""\d(?:\D?\d){5}                                         # six digits, even in groups
      | [a-z][A-Z](?![A-Za-z]{2}) | [A-Z]{2}[a-z](?![a-z/]|$)  # capitals where no word has them
      | -\w{0,6}_                                              # both of base64's signs
      | [;=] | \w@ | /s/.                                      # a path parameter, a mail address, a shared link""",
    re.X,
)
PAGE_SUFFIX = re.compile(r"\.(?:aspx?|html?|jsp|pdf|php)$")
TOKEN_CHARS = 6  # a run of this many letters could be a secret
SHORTEST_PART = 4  # segments of this many letters could be the parts of one secret
# The pairs of letters that English and German words are mostly made of, and those that they sometimes hold.
COMMON_PAIRS = word_set("""
    ab ac ad ag ai al am an ap ar as at au ba be bl ca ce ch ci ck co ct da de di ea ec ed ee ei el em en ep er es et
    ev ex fe fi fo ge gi ha he hi ho ia ic id ie ig il im in io ir is it iv ke la le li ll lo ly ma me mi mo mp na nc
    nd ne ng ni no ns nt oc od ol om on op or os ot ou ow pa pe pl po pr ra re ri rm ro rr rs rt ru ry sa sc se sh si
    so sp ss st su ta te th ti to tr ts tt tu ty ul um un ur us ut ve vi wa we wi""")
OCCASIONAL_PAIRS = word_set("""
    af ah ak av aw ay az bi bj bo br bs bu by cc cl cr cs cu cy dd dg dl do dr ds du dy eb ef eg eh ek eo eq eu ew ey
    fa ff fl fr ft fu ga gg gh gl gn go gr gs gt gu hl hm hn hr ht hu hy ib if ik ip ix iz ja je jo ju ka ki kl kn ko
    kr ks kt ku ld lf lp ls lt lu lv mb mm ms mu nf nh nk nl nn nu nv ny nz oa ob oe of og oh oi ok oo ov ox ph pi pp
    ps pt pu py qu rb rc rd rf rg rh rk rl rn rp rv rw sk sl sm sn sw sy tc tl tm tp tw tz ua ub uc ud ue uf ug ui uk
    up va vo wh wn wo wr ws xa xc xe xi xp xt ya ye yi yl ym yn yo yp ys yt za ze zi zu""")
LIKENESS_NEEDED = 3  # about one random word in forty reaches this score


def word_likeness(word: str) -> int:
    """Score a word by its pairs of letters: one point for a common pair, and two points off for a rare one."""
    pairs = [first + second for first, second in pairwise(word.rstrip("0123456789"))]
    common = sum(pair in COMMON_PAIRS for pair in pairs)
    occasional = sum(pair in OCCASIONAL_PAIRS for pair in pairs)
    return common - 2 * (len(pairs) - common - occasional)


def is_ordinary_words(segment: str) -> bool:
    """Whether each long word in a segment looks like a real word, and all its words together do."""
    words = [word for word in folded(segment).split() if not word.isdigit()]
    if len(segment) >= TOKEN_CHARS and words and sum(map(word_likeness, words)) < LIKENESS_NEEDED:
        return False
    return all(word_likeness(word) >= LIKENESS_NEEDED for word in words if len(word) >= TOKEN_CHARS)


def is_private_host(host: str) -> bool:
    words = re.findall("[a-z]+", host.rpartition(".")[0])
    return bool(PRIVATE_HOSTS.search(host) or PRIVATE_HOST_WORDS.intersection(words))


def is_private_place(segment: str) -> bool:
    words = folded(CAMEL_HUMP.sub(" ", segment)).split()
    forms = {word.removesuffix("s") for word in [*words, "".join(words)]}
    return len(words) <= PLACE_WORDS and not PRIVATE_PATH_WORDS.isdisjoint(forms)


def reads_as_public(url: URL) -> bool:
    """Whether a URL holds only ordinary words, short numbers and dates. In doubt the answer is no."""
    url = URL(without_tracking(url))
    host = url.host.rstrip(".")
    if url.port or is_private_host(host) or not HARMLESS_KEYS.issuperset(url.params):
        return False
    segments = PAGE_SUFFIX.sub("", url.path).split("/")
    segments += [value for _, value in url.params.multi_items()]
    if any(map(is_private_place, segments)):
        return False
    short = "-".join(each for each in segments if SHORTEST_PART <= len(each) < TOKEN_CHARS)
    segments += host.split(".")[:-2]
    undated = DATE_IN_URL.sub("date", "/".join(segments))
    return not SECRET_SHAPE.search(undated) and all(map(is_ordinary_words, [*segments, short]))


# --- The race ---

PAGING_SECONDS = 3_600  # how long after it has expired a page is still there for the offsets that it gave out
GATE_ADDRESS = re.compile(
    r"//(?:accounts?|auth)\.|/(?:(?:wp-)?log[-_]?[io]n|sign[-_]?in|sso|authwall|authorize|\w*consent)(?:[./]|$)", re.I
)
GATE_CHARS = 5_000  # the longest sign-in or consent page
FOUND_SECONDS = 86_400  # a URL that a search returned counts as public for this long


class Reader:
    """Reads a URL through its site's handler or the tiers."""

    def __init__(self, config: Config, web: Web, cache: Cache, workers: Workers) -> None:
        self.config = config
        self.web = web
        self.cache = cache
        self.workers = workers
        self.found = ExpiringStore(config.clock, 2_000_000)  # the capacity counts characters

    def note_found(self, hits: list[Hit]) -> None:
        for hit in hits:
            self.found.put(address_of(hit.url), True, FOUND_SECONDS, len(hit.url) + 100)

    def task(self, url: str) -> ReadTask:
        return ReadTask(page_url(url), self.config, self.web, self.workers)

    async def read(self, request: ReadRequest) -> Page:
        """The page for a request, or the full page if only that has the fragment or the exact text."""
        page = await self.reading(request)
        in_full = partial(self.reading, replace(request, full_page=True, offset=0))
        if unquote(request.fragment) in page.omitted and not request.full_page:
            page = await in_full()
        elif page.has_more and await self.workers.view(page, partial(lacks_what_is_sought, page, request)):
            with suppress(Failure), deadline(self.config.head_start_seconds):
                page = await self.with_full_page(page, await in_full(), request)
        if request.offset and request.offset not in page.given_offsets:
            return with_warning(page, "This offset is not from this reading of the page, so text may be skipped.")
        return page

    async def with_full_page(self, page: Page, full_page: Page, request: ReadRequest) -> Page:
        # A doubted or much shorter full page is a stand-in, and proves nothing about what is absent.
        if full_page.doubt or len(full_page.document.text) < len(page.document.text) / 2:
            return page
        if not request.needle or await self.workers.view(full_page, partial(lacks_what_is_sought, full_page, request)):
            return replace(page, in_full=full_page, warning=page.warning or full_page.warning)
        return with_warning(full_page, FROM_FULL_PAGE)

    async def reading(self, request: ReadRequest) -> Page:
        task = replace(self.task(request.url), full_page=request.full_page)
        if request.fragment.startswith("page="):
            task = replace(task, wants="pages")
        elif (request.section or request.fragment) and not request.full_page:
            task = replace(task, wants="ids")
        page = await self.cached(task, request)
        return page or await self.cache.get(
            (task.url, task.full_page, task.wants), partial(self.race, task, request), Page.memory
        )

    async def cached(self, task: ReadTask, request: ReadRequest) -> Page | None:
        """The cached page that gave out the offset, even if it has expired, or else any that will do for the view."""
        keys = [(task.url, task.full_page, wants) for wants in (task.wants, "", "ids")]
        for key in [*keys, (task.url, True, "")]:  # a find may have been answered from the full page
            page: Page | None = self.cache.store.get(key, grace_seconds=PAGING_SECONDS)
            if page and request.offset and request.offset in page.given_offsets:
                return page
        fresh: Iterable[Page] = filter(None, map(self.cache.store.get, keys))
        for page in fresh:
            if not task.wants or (task.wants == "ids" and not page.is_second_hand):
                return page
            if await self.workers.in_thread(has_place, page.document, request):
                return page
        return None

    async def why_withheld(self, url: URL) -> str:
        """Why a URL may not go to a third party, or nothing if it may."""
        is_known = self.found.get(address_of(str(url))) or reads_as_public(url)
        if url.userinfo or PRIVATE_NAME.search(url.host) or not is_known:
            return "it is not known to be public"
        addresses = await self.web.guard.resolve(url.raw_host.decode())
        is_ours = any(in_networks(each, self.config.allowed_networks) for each in addresses)
        return "" if addresses and all(map(is_public, addresses)) and not is_ours else "its host has no public address"

    async def tiers_for(self, task: ReadTask) -> tuple[list[Source], str]:
        """The tiers to try, and a note if the URL is withheld from some."""
        tiers = [TIERS[name] for name in self.config.readers]
        is_unconverted = task.full_page or TEXT_PATH.search(task.url.path)
        if tiers == [LOCAL] or (LOCAL in tiers and is_unconverted):
            return [LOCAL], ""
        reason = "full_page is read locally" if task.full_page else await self.why_withheld(task.url)
        note = f"the URL was withheld from the outside readers, as {reason}"
        if reason and LOCAL in tiers:
            return [LOCAL], note
        if reason:
            return [], f"{note}, and SEARXNG_MCP_READERS leaves out the local one"
        if LOCAL in tiers and (task.wants or can_convert(task.url.path)):
            return [replace(LOCAL, head_starts=3), *(tier for tier in tiers if tier.is_outside)], ""
        return tiers, ""

    async def ask(self, source: Source, task: ReadTask) -> Page:
        """Ask one source, unless it is resting. A source that is unavailable begins a rest."""
        rests = self.web.rests
        rests.require_none(source.name)
        match = source.match(task.url)
        try:
            return require_arrival(task.url, await source.read(task, **match.groupdict() if match else {}))
        except Unavailable as failure:
            rests.begin(source.name, failure)
            if isinstance(failure, Banned):
                rests.begin(task.url.netloc.decode(), failure)
            raise

    async def race(self, task: ReadTask, request: ReadRequest) -> Page:
        """Try the sources until one gives a good page.

        A doubted page is a last resort, and the local reader goes next.
        """
        main: Page | None = self.cache.store.get((task.url, False, ""))
        if task.full_page and main and main.html:  # the HTML is at hand, so no source is asked
            return await task.convert(replace(main.html, full_page=True))
        limit = min(self.config.read_timeout_seconds, MAX_CALL_SECONDS - 3)
        head_start = min(self.config.head_start_seconds, limit / 6)
        end = anyio.current_time() + limit
        with deadline(limit, "to the lookup of its host's name "):
            tiers, withheld = await self.tiers_for(task)
        sites = [site for site in SITES if site.match(task.url)]
        waiting = [site for site in sites if not task.full_page or site.name == GITHUB_FILES.name] + tiers
        doubted: list[Page] = []

        async def attempt(source: Source) -> Page:
            ask = partial(self.ask, source, task)
            if source.read is read_locally:  # the local reader's silence is one site's fault
                page = await ask()
            else:
                page = await self.web.silences.watch(source.name, source.head_starts * head_start, ask)
            if page.doubt:
                doubted.append(page)
                waiting.sort(key=attrgetter("is_outside"))
                raise Failure(page.doubt)
            if source.read is read_locally and (doubted or waiting) and may_be_shell(page, request, doubted):
                doubted.append(page)
                raise Failure("the site's own page has next to no text")
            return page

        def patience(source: Source) -> float:
            return self.web.silences.head_start(source.name, source.head_starts * head_start)

        outcomes = await first_to_succeed(waiting, attempt, wanted=1, patience=patience, end=end)
        return race_result(task, outcomes, doubted, withheld, limit)


def address_of(url: str) -> str:
    """A form of a URL that is the same as a search gave it and as a model asks for it."""
    return unquote(url.partition("#")[0]).rstrip("/")


def require_arrival(asked: URL, page: Page) -> Page:
    """Refuse a short page after a redirect, if its address is a sign-in page's or holds the way back to our URL."""
    address, _, query = without_tracking(page.url).partition("?")
    is_gate = GATE_ADDRESS.search(address) and not GATE_ADDRESS.search(str(asked))
    leads_back = asked.path in unquote(query) and asked.path not in unquote(address)
    if not (is_gate or leads_back) or len(page.document.text) > GATE_CHARS:
        return page
    if len(page.document.text) < SHORT_PAGE_CHARS:
        raise Failure(f"it redirects to a sign-in or consent page ({clip(address, 100)})")
    return replace(page, doubt="it redirects to what may be a sign-in or consent page")


def may_be_shell(page: Page, request: ReadRequest, doubted: list[Page]) -> bool:
    """Whether a page may need scripts: it is tiny where a reader saw more, or is short and lacks the section."""
    size = len(page.document.text)
    if doubted:
        return size < SHELL_CHARS
    is_elsewhere = unquote(request.fragment) in page.omitted
    return size < SHORT_PAGE_CHARS and not is_elsewhere and not has_place(page.document, request)


def race_result(
    task: ReadTask, outcomes: dict[Source, Page | Failure], doubted: list[Page], withheld: str, limit: float
) -> Page:
    """The winner, or else the best doubted page, or else an error with each source's reason."""
    for page in successes(outcomes).values():
        return page
    is_settled = any(isinstance(outcome, Conclusive) for outcome in outcomes.values())
    reasons = {}
    for source, outcome in outcomes.items():
        if not isinstance(outcome, Unfinished):
            reasons[source.name] = str(outcome)
        elif not is_settled:  # otherwise it was stopped because another had settled the matter
            lateness = "it answered, but our conversion was not done" if source.name in task.converting else "no answer"
            reasons[source.name] = f"{lateness} within {limit:g} s (SEARXNG_MCP_READ_TIMEOUT_SECONDS)"
    readable = [page for page in doubted if not RAW_BYTES.match(page.document.text)]
    if is_settled or not readable:
        raise Failure(join_filled("; ", pairs_text(reasons.items()), withheld))
    page = max(readable, key=lambda each: len(each.document.text))
    if not page.doubt:  # it is the site's own page, and only short
        return page
    warning = f"This may not be the real page, as {page.doubt}."
    if "local" in reasons and page.reader != "local":
        warning += f" When we asked, {reasons['local']}."
    return with_warning(page, warning)


# ---------------------------------------------------------------------------------------------------------------------
# Replies
#
# Fits a search's results, or a batch of pages, into max_chars.
# ---------------------------------------------------------------------------------------------------------------------

HIT_CHARS = 400  # a result's snippet is cut so that the whole result has about this size
LISTING_SHARE = 0.4  # the list of hits gets this share of a reply with passages, which say more than snippets
NO_PASSAGE = "; no passage to show"
OPENING_CHARS = 600
CHARS_PER_URL = 400  # the least room that shows a header and some text
EXTRA_LABELS = {"answers": "Answer", "infoboxes": "Infobox", "corrections": "Did you mean", "suggestions": "Related"}


@dataclass(frozen=True)
class Reply:
    text: str
    pages: Collection[Page] = ()  # the pages that the reply shows
    is_json: bool = False


def page_frame() -> str:
    """Where a reply has several sources, each page's text stands between tags that no page can know beforehand."""
    tag = f"page-{secrets.token_hex(3)}"
    return f"<{tag}>\n{{}}\n</{tag}>"


class MarkdownFormat:
    """Writes a search's reply. A reply is as long as its parts together, with at most two characters between each."""

    def __init__(self) -> None:
        self.frame = page_frame()

    def size(self, text: str) -> int:
        """What a text adds to the reply."""
        return len(text)

    def hit(self, position: int, hit: Hit) -> str:
        details = dict(hit.details)
        content = details.pop("content", "")
        error = details.pop("error", "")
        code = details.pop("code", "")
        date = details.pop("published", "")
        engines = clip(", ".join(hit.engines), 40)
        score = "" if hit.score is None else f"score {hit.score:g}"
        facts = join_filled("; ", date, engines, score)
        title = f"{position}. {escape_line(hit.title) or '(no title)'}"
        room = max(80, HIT_CHARS - len(title + hit.url + facts))
        snippet = escape_line(clip(hit.snippet, room))
        lines = [
            title,
            hit.url,
            re.sub(r"^\[", r"\\[", snippet),  # an unescaped bracket could pass for one of our notes
            code and fenced(code),
            facts and f"({escape_inline(facts)})",
            "; ".join(starmap(detail_text, details.items())),
            error and f"[Not read: {error}]",
        ]
        return join_filled("\n\n", join_filled("\n", *lines), content)

    def reply(self, extras: Mapping[str, list[str]], hits: list[str], notes: list[str]) -> str:
        lines = []
        for kind, texts in extras.items():
            lines.append(f"{EXTRA_LABELS[kind]}: {' | '.join(texts)}")
        top = escape_inline("\n".join(lines))
        return with_notes(join_filled("\n\n", top, *hits), notes)


class JsonFormat(MarkdownFormat):
    def __init__(self) -> None:
        self.frame = "{}"  # a JSON string needs no frame

    def size(self, text: str) -> int:
        return len(to_json(text)) - 2

    def hit(self, position: int, hit: Hit) -> str:
        record = {
            "title": hit.title,
            "url": hit.url,
            "snippet": hit.snippet,
            "engines": hit.engines,
            "score": hit.score,
        }
        return to_json(record | dict(hit.details))

    def reply(self, extras: Mapping[str, list[str]], hits: list[str], notes: list[str]) -> str:
        rest = to_json({**extras, "notes": notes}).removeprefix("{")
        return f'{{"results":[{",".join(hits)}],{rest}'


def detail_text(name: str, text: str) -> str:
    is_url = re.fullmatch(r"http\S+", text)
    return f"{name}: {text if is_url else escape_inline(text)}"


def to_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def paging_note(shown: int, wanted: int, results: Results, page: int) -> str:
    total = len(results.hits)
    if not total:
        return "No results on this page." if page > 1 else "No results. Try other words."
    if shown < wanted:
        return f"Cut to {shown} of {total} results; raise max_chars for more."
    steps = []
    if shown < total:
        steps.append(f"max_results={min(total, 50)}" if shown < 50 else "a narrower query")
    if results.has_pages:
        steps.append(f"page={page + 1}")
    more = f" More: {', then '.join(steps)}." if steps else ""
    return f"{shown} of {total} results.{more}"


@dataclass(frozen=True)
class Listing:
    """A search's reply: the notes and extras, then as many hits as fit, then passages in what is left."""

    request: SearchRequest
    results: Results
    outcomes: Mapping[int, Page | Failure]  # the reads, by the index of their hit
    form: MarkdownFormat

    @computed_once
    def scopes(self) -> list[Part]:
        return [page.document.unlinked.whole() for page in successes(self.outcomes).values()]

    @computed_once
    def queries(self) -> list[str]:
        return [SEARCH_OPERATOR.sub("", query) for query in self.request.queries]

    def notes(self, remarks: list[str]) -> list[str]:
        notes = [*remarks, *self.results.notes]
        question = " ".join(self.queries)
        words = list(query_words(question))
        summaries = (folded(f"{hit.title} {hit.snippet} {hit.url}") for hit in self.results.hits)
        if words and self.results.hits and not shares_a_word(words, summaries):
            notes.append("No result's title, snippet or URL shares a word with the query, so they may be unrelated.")
        if self.scopes:
            notes += absence_notes("the main content of the pages read", absent_words(question, self.scopes))
        if self.results.failed:
            notes.append(f"Engines that failed: {self.results.failures()}.")
        share = self.request.max_chars // 4
        clipped = [clip(note, share * 4 // 5) for note in notes]
        return first_that_fit(clipped, share, self.form.size)

    def extras(self) -> dict[str, list[str]]:
        def size(extra: Extra) -> int:
            return self.form.size(f"{extra.kind}: {extra.text}")

        share = self.request.max_chars // 4
        clipped = [replace(extra, text=clip(extra.text, share // 2)) for extra in self.results.extras]
        extras = defaultdict(list)
        for extra in first_that_fit(clipped, share, size):
            extras[extra.kind].append(extra.text)
        return extras

    def hit(self, at: int, snippet_chars: int, passages: str = NO_PASSAGE) -> str:
        """Write one hit.

        By default a placeholder stands for its passages, so that the room for their frame is measured.
        """
        hit = self.results.hits[at]
        details = dict(hit.details)
        outcome = self.outcomes.get(at)
        if isinstance(outcome, Page):
            about = f"Read by {outcome.reader}, {len(outcome.document.text):,} characters"
            label = join_filled("; ", about, outcome.warning)
            if passages:
                details["content"] = f"[{label}]\n{self.form.frame.format(passages)}"
            else:
                details["content"] = f"[{label}{NO_PASSAGE}]"
        elif outcome:
            details["error"] = clip(one_line(str(outcome)), 150)
        hit = replace(hit, snippet=clip(hit.snippet, snippet_chars), details=details)
        return self.form.hit(at + 1, hit)

    def passages(self, budget: int) -> dict[Document, str]:
        """The text for each page.

        All passages compete, and the queries take turns. If none matches, each page shows its start.
        """
        passages = passages_in(self.scopes)
        turns = zip_longest(*(rank_passages(query, passages) for query in self.queries))
        ranked = list(filter(None, chain(*turns))) or [scope.cut(OPENING_CHARS) for scope in self.scopes]
        top_hit = self.scopes[0]
        if len(top_hit.shown()) <= min(SHORT_HIT_CHARS, budget // 2):
            ranked.insert(1, top_hit)
        chosen = choose_passages(ranked, " ".join(self.queries), budget, self.form.size)
        texts = {}
        for document, group in groupby(chosen, attrgetter("document")):
            parts = list(group)
            texts[document] = show_passages(parts)
            if document is ranked[0].document:
                room = budget - self.form.size(show_passages(chosen))
                # Escapes in JSON may double the list's size.
                texts[document] += other_sections(document.whole(), parts, room // 2)
        return texts

    def hits(self, wanted: int, needed: int, budget: int) -> list[str]:
        """Write the hits that fit. Beside passages the list takes only its share, but it reaches the last page read."""
        pages = successes(self.outcomes)
        share = int(budget * LISTING_SHARE) if pages else budget
        snippet_chars = share // needed // 4
        hits = [self.hit(at, snippet_chars) for at in range(wanted)]
        share = max(share, sum(map(spaced_size, hits[:needed])))
        hits = first_that_fit(hits, min(share, budget), spaced_size)
        budget -= sum(map(spaced_size, hits))
        passages = self.passages(budget) if pages else {}
        for at, page in pages.items():
            if at < len(hits):
                hits[at] = self.hit(at, snippet_chars, passages.pop(page.document.unlinked, ""))
        return hits

    def text(self, remarks: list[str]) -> str:
        request = self.request
        needed = max(successes(self.outcomes), default=0) + 1  # the list must reach the last hit that was read
        wanted = max(request.max_results, needed)
        wanted = min(wanted, len(self.results.hits))
        paging = partial(paging_note, wanted=wanted, results=self.results, page=request.page)
        extras = self.extras()
        notes = self.notes(remarks)
        longest_paging = max(paging(wanted - 1), paging(wanted), key=len)
        fixed = self.form.reply(extras, [], [longest_paging, *notes])
        hits = self.hits(wanted, needed, request.max_chars - len(fixed))
        return self.form.reply(extras, hits, [paging(len(hits)), *notes])


def could_not_read(url: str, failure: Failure, budget: int) -> str:
    address = clip(one_line(without_login(url)), budget // 2)
    reason = one_line(str(failure)).rstrip(".")
    return clip(f"Could not read {address}: {reason}.", budget)


def show_outcome(request: ReadRequest, outcome: Page | Failure, frame: str, budget: int) -> str:
    if isinstance(outcome, Failure):
        return could_not_read(request.url, outcome, budget)
    try:
        return show_page(outcome, request, budget, frame)
    except Failure as failure:
        return could_not_read(request.url, failure, budget)


def show_batch(outcomes: Mapping[ReadRequest, Page | Failure], budget: int, notes: list[str]) -> str:
    separator = "\n\n---\n\n"
    frame = page_frame()
    shows = [partial(show_outcome, request, outcome, frame) for request, outcome in outcomes.items()]
    shows = shows[: budget // CHARS_PER_URL]
    if len(shows) < len(outcomes):
        notes = [*notes, f"Cut to {len(shows)} of {len(outcomes)} URLs; raise max_chars for the rest."]
    budget -= len(with_notes(separator * len(shows), notes))
    return with_notes(separator.join(share_fairly(shows, budget)), notes)


# ---------------------------------------------------------------------------------------------------------------------
# Transports
#
# The MCP server, over stdio or Streamable HTTP.
# ---------------------------------------------------------------------------------------------------------------------

HEARTBEAT_SECONDS = 2
INSTRUCTIONS = (  # some clients show the model only these and the tools' names at first
    "Searches the web and reads any URL, PDF or document as Markdown. "
    "To answer a question in one call, search with read_top=3, or read a URL with query."
)


async def answer_call(app: App, name: str, given: Arguments, context: Any) -> Reply | Failure:
    """Run a call for an MCP client: report progress, stop if the client hangs up, and log one line."""
    steps = count(1)

    async def progress(message: str) -> None:
        await context.session.report_progress(next(steps), None, message)

    async def heartbeat() -> None:
        while True:
            await anyio.sleep(HEARTBEAT_SECONDS)
            await progress("Still working")

    async def stop_on_hang_up() -> None:  # without a session, a client cancels by hanging up
        while (await context.request.receive())["type"] != "http.disconnect":
            pass
        group.cancel_scope.cancel()

    began = time.monotonic()
    outcome = None
    try:
        async with anyio.create_task_group() as group:
            is_stateless = context.request and context.request.scope["stateless"]
            group.start_soon(stop_on_hang_up if is_stateless else heartbeat)
            outcome = await outcome_of(app.call(TOOLS[name], given, progress))
            group.cancel_scope.cancel()
    finally:
        log_call(name, outcome, time.monotonic() - began)
    return outcome or Failure("cancelled")


def log_call(name: str, outcome: Reply | Failure | None, elapsed_seconds: float) -> None:
    readers = ""
    result = "error" if outcome else "cancelled"
    if isinstance(outcome, Reply):
        readers = ",".join(sorted({page.reader for page in outcome.pages}))
        result = "ok"
    log.info("tool=%s reader=%s ms=%.0f outcome=%s", name, readers or "-", 1000 * elapsed_seconds, result)


def create_server(config: Config) -> Server[App]:
    import mcp
    from mcp import types

    hints = types.ToolAnnotations(read_only_hint=True, open_world_hint=True)
    listed = [
        types.Tool(
            name=name,
            title=TOOLS[name].title,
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
        outcome = await answer_call(context.lifespan_context, params.name, params.arguments or {}, context)
        if isinstance(outcome, Failure):
            return types.CallToolResult(content=[types.TextContent(text=str(outcome))], is_error=True)
        data = json.loads(outcome.text) if outcome.is_json else None
        return types.CallToolResult(content=[types.TextContent(text=outcome.text)], structured_content=data)

    def lifespan(_server: Any) -> aclosing[App]:
        app = App(config)
        app.searxng.prepare()
        return aclosing(app)

    return mcp.server.Server(
        "searxng-mcp",
        version=__version__,
        instructions=INSTRUCTIONS,
        lifespan=lifespan,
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


def access_refusal(http: HttpConfig, headers: Headers) -> tuple[int, str] | None:
    """Why a request may not reach /mcp. The Host and Origin checks keep web pages from using a local server."""
    is_local = is_loopback(http.host)
    host = host_name(headers.get("host", ""))
    is_known_host = is_loopback(host) or host in map(host_name, http.allowed_hosts)
    if (is_local or http.allowed_hosts) and not is_known_host:
        return 421, "Add this Host to SEARXNG_MCP_ALLOWED_HOSTS."
    page = headers.get("origin", "").lower()
    is_local_page = is_local and is_loopback(host_name(page))
    if page and page not in http.allowed_origins and not is_local_page:
        return 403, "Add this Origin to SEARXNG_MCP_ALLOWED_ORIGINS."
    scheme, _, token = headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(token.strip().encode(), http.token.encode())
    if http.token and not (is_right and scheme.lower() == "bearer"):
        return 401, "Send the header Authorization: Bearer TOKEN."
    return None


def create_http_app(server: Server[App], http: HttpConfig) -> ASGIApp:
    from mcp.server.transport_security import TransportSecuritySettings
    from starlette import datastructures
    from starlette.middleware.cors import CORSMiddleware
    from starlette.responses import JSONResponse

    inner = server.streamable_http_app(
        stateless_http=not http.sessions,
        json_response=not http.sessions,
        # Host and Origin are checked by access_refusal().
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )

    def handler(scope: Scope) -> ASGIApp:
        if scope["type"] != "http":
            return inner
        if scope["path"] == "/health":
            return JSONResponse({"status": "ok"})
        if refused := access_refusal(http, datastructures.Headers(scope=scope)):
            status, advice = refused
            return JSONResponse({"error": advice}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
        if scope["path"] == "/mcp" and not http.sessions and scope["method"] != "POST":
            return JSONResponse({"error": "Without sessions, /mcp takes POST."}, 405, {"Allow": "POST"})
        return inner

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        await handler(scope)({**scope, "stateless": not http.sessions}, receive, send)

    return CORSMiddleware(
        gate,
        allow_origins=http.allowed_origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["Mcp-Session-Id", "WWW-Authenticate"],
    )


def serve_http(server: Server[App], http: HttpConfig) -> None:
    import uvicorn

    class DrainingServer(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """Stop listening a moment early. uvicorn would go on serving a connection that is accepted as it stops."""
            for each in self.servers:
                each.close()
            await asyncio.sleep(0.1)
            await super().shutdown(sockets)

    if not http.token and not is_loopback(http.host):
        raise BadArgument("Listening beyond loopback needs a token: set SEARXNG_MCP_TOKEN.")
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        listener = socket.create_server((http.host, http.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise Failure(f"Cannot listen at SEARXNG_MCP_HOST and SEARXNG_MCP_PORT: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for its own sockets
    log.info("Serving %s", URL(scheme="http", host=http.host, port=listener.getsockname()[1], path="/mcp"))
    settings = uvicorn.Config(
        create_http_app(server, http),
        log_level="warning",
        ws="none",
        server_header=False,
        timeout_keep_alive=75,  # longer than a proxy's, so that we never close a connection that it is about to use
        timeout_graceful_shutdown=5 if http.sessions else MAX_CALL_SECONDS + 5,
    )
    DrainingServer(settings).run([listener])


# ---------------------------------------------------------------------------------------------------------------------
# Command line
#
# The commands search, read and check, and main().
# ---------------------------------------------------------------------------------------------------------------------

CHECK_URL = "https://example.com/"
TURN_JSON_ON = """JSON is off, so the HTML page is read. To turn it on, save this as settings.yml:
use_default_settings: true
search: {{formats: [html, json]}}
server: {{secret_key: "{}"}}
and run: docker run -d -p 127.0.0.1:8888:8080 -v "$PWD/settings.yml:/etc/searxng/settings.yml:ro" searxng/searxng"""


async def check_instance(app: App, instance: Instance) -> str:
    results = await app.searxng.fail_over(SearchRequest("wikipedia"), [instance])
    lines = [f"SearXNG at {instance.name}: {len(results.hits)} results"]
    if instance.json_off_until > app.config.clock():
        lines.append(TURN_JSON_ON.format(secrets.token_hex(16)))
    if results.failed:
        lines.append(f"Engines that failed: {results.failures()}")
    catalog = await instance.catalog()
    if catalog.engines:
        lines.append(f"Categories: {', '.join(catalog.categories)}")
        enabled = (engine.name for engine in catalog.engines if engine.is_enabled)
        lines.append(f"Engines: {', '.join(enabled)}")
    return "\n".join(lines)


async def check_reader(app: App, source: Source, url: str | None) -> str:
    """Try one reader. With only the local reader and no URL nothing is fetched, as that setting asks for privacy."""
    extras = ""
    if source is LOCAL:
        extras += "; PDF is on" if can_convert(".pdf") else "; for PDF, add `--with pypdfium2`"
        extras += "; documents are on" if can_convert(".docx") else "; for documents, add `--with firecrawl-anydoc`"
    if not url and app.config.readers == ("local",):
        return f"Reader local: ready, and `check URL` tries a page{extras}"
    task = app.reader.task(url or CHECK_URL)
    tiers, _ = await app.reader.tiers_for(task)
    if url and source.name not in [tier.name for tier in tiers]:
        return f"Reader {source.name}: not asked, as this URL is only read locally"
    try:
        with deadline(app.config.read_timeout_seconds):
            page = await app.reader.ask(source, task)
    except Failure as failure:
        raise Failure(f"Reader {source.name}: {failure}. Mend that, or take it out of SEARXNG_MCP_READERS.") from None
    return f"Reader {source.name}: {len(page.document.text):,} characters from {page.url}{extras}"


async def run_check(app: App, url: str | None) -> int:
    checks = [partial(check_instance, app, instance) for instance in app.searxng.instances]
    checks += [partial(check_reader, app, TIERS[name], url) for name in app.config.readers]
    outcomes = await all_outcomes(checks, lambda check: check())
    for outcome in outcomes.values():
        print("FAIL " if isinstance(outcome, Failure) else "ok   ", outcome)
    return 0 if successes(outcomes) == outcomes else 1


async def run_command(config: Config, command: str, given: Arguments) -> int:
    async with aclosing(App(config)) as app:
        if command != "read" and (start := app.searxng.prepare()):
            await start.task  # a command waits for as long as the start takes
        if command == "check":
            return await run_check(app, given["url"])
        if command == "search":
            reply = await app.call(SEARCH, given | {"query": " ".join(given["query"])})
        elif len(given["url"]) == 1:
            reply = await app.call(READ, given | {"url": given["url"][0]})
        else:
            reply = await app.call(TOOLS["read_urls"], given)
        print(reply.text, flush=True)
    return 0


def settings_help() -> Iterator[str]:
    yield "settings (environment variables):"
    for row in (*fields(Config), *fields(HttpConfig)):
        if row.metadata:
            name, *_ = row.metadata["names"]
            yield f"  {name:<34}{row.metadata['about']}"


def add_command(commands: Any, name: str, tool: Tool, about: str) -> None:
    command = commands.add_parser(
        name,
        help=about,
        argument_default=argparse.SUPPRESS,
        epilog="Join a value that starts with a dash to its flag, as in --query=-X, or put such words after --.",
    )
    required, *optional = tool.parameters
    command.add_argument(required, nargs="+")
    actions: dict[object, Any] = {bool: argparse.BooleanOptionalAction, Sequence[str]: "append"}
    for key in optional:
        command.add_argument(
            *dict.fromkeys([f"--{key.replace('_', '-')}", f"--{key}"]),
            action=actions.get(tool.signature.parameters[key].annotation, "store"),
            help=tool.parameters[key].help,
        )


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="searxng-mcp",
        description="Search through SearXNG and read URLs as Markdown. With no command, serves MCP over stdio.",
        epilog="\n".join(settings_help()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"searxng-mcp {__version__}")
    parser.add_argument("--http", action="store_const", const="http", help="serve Streamable HTTP at /mcp")
    parser.add_argument("--host", help="address to listen on; implies --http")
    parser.add_argument("--port", help="port to listen on; implies --http")
    commands = parser.add_subparsers(dest="command")
    add_command(commands, "search", SEARCH, "search the web")
    add_command(commands, "read", READ, "read URLs as Markdown")
    check = commands.add_parser("check", help="try each instance and reader")
    check.add_argument("url", nargs="?", help=f"the page that readers try ({CHECK_URL})")
    for each in (parser, *commands.choices.values()):
        each.add_argument("--embedded", action="store_true", default=argparse.SUPPRESS, help="run a private SearXNG")
    return parser


# The flags that stand for a setting.
FLAG_SETTINGS = {
    "http": "SEARXNG_MCP_TRANSPORT",
    "host": "SEARXNG_MCP_HOST",
    "port": "SEARXNG_MCP_PORT",
}


def run_program(given: Arguments, environ: dict[str, str]) -> int:
    if given["host"] or given["port"]:
        given["http"] = "http"
    for flag, name in FLAG_SETTINGS.items():
        if value := given.pop(flag):
            environ[name] = value
    config = read_settings(Config, environ)
    if given.pop("embedded", False):
        own = () if config.instances is Config.instances else config.instances  # the default address was not asked for
        config = replace(config, instances=tuple(dict.fromkeys([*own, EMBEDDED])))
    if command := given.pop("command"):
        return asyncio.run(run_command(config, command, given))
    if config.transport == "http":
        serve_http(create_server(config), read_settings(HttpConfig, environ))
    else:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # otherwise the SDK would wait for stdin to close
        asyncio.run(serve_stdio(create_server(config)))
    return 0


def main() -> None:
    """The command `searxng-mcp`."""
    gc.set_threshold(50_000)  # a conversion makes many objects, and frees them without the collector's help
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n", line_buffering=True)
    try:
        sys.exit(run_program(vars(argument_parser().parse_args()), dict(os.environ)))
    except Failure as failure:
        print(failure, file=sys.stderr)
        sys.exit(2 if isinstance(failure, BadArgument) else 1)
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(1)  # a normal exit would flush the closed pipe again
    except OSError as error:
        print(error.strerror, file=sys.stderr, flush=True)
        os._exit(1)


# =====================================================================================================================
# Part two: what the program carries along
#
# All that it does is above. Read on only for how one of its steps works.
# =====================================================================================================================


# ---------------------------------------------------------------------------------------------------------------------
# Sites
#
# GitHub, Stack Exchange, Wikipedia and arXiv, each read through its own API.
# ---------------------------------------------------------------------------------------------------------------------

MAX_API_PAGES = 5  # a page holds 100 comments or answers


@dataclass(frozen=True)
class Post:
    anchors: str  # the fragments that point to it, with spaces between them
    head: str  # our own Markdown
    body: str = ""  # the author's text


@dataclass(frozen=True)
class Thread:
    url: str
    reader: str
    facts: Facts
    posts: list[Post]
    is_html: bool = False

    def page(self) -> Page:
        markdown = io.StringIO()
        anchors: dict[str, int] = {}
        for post in self.posts:
            anchors |= dict.fromkeys(post.anchors.split(), markdown.tell())
            body = convert_html(post.body, self.url, full_page=True).document.text if self.is_html else post.body
            markdown.write(join_filled("\n\n", post.head, as_nested_post(body)) + "\n\n")
        return Page(self.url, self.reader, Document(markdown.getvalue(), anchors=anchors), self.facts)

    async def convert(self, workers: Workers) -> Page:
        return await workers.run(self.page, MARKUP_EFFORT * sum(len(post.body) for post in self.posts))


# --- GitHub ---

LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def github_author(item: Json) -> tuple[str, str]:
    user = item.get("user") or {"login": "a deleted user"}
    date = item.get("created_at") or item.get("submitted_at")
    return flat_text(user["login"]), flat_text(date)


def reviewed_lines(comment: Json) -> str:
    """Where a comment on a diff stands. The first of a thread shows the lines that it is about."""
    if not comment.get("path"):
        return ""
    line = flat_text(comment.get("line"))
    place = join_filled(" line ", escape_line(comment["path"]), line)
    hunk = comment.get("diff_hunk")
    if not hunk or comment.get("in_reply_to_id"):
        return f", on {place}"
    last_lines = "\n".join(hunk.splitlines()[-4:])
    return f", on {place}\n\n{fenced(last_lines, 'diff')}"


def github_comment(comment: Json) -> Post:
    name, date = github_author(comment)
    about = f"by {escape_line(name)}, {short_date(date)}"
    head = f"## Comment {about}"
    if state := flat_text(comment.get("state")):
        head = f"## Review {about} ({state.lower().replace('_', ' ')})"
    _, _, anchor = flat_text(comment.get("html_url")).partition("#")
    return Post(anchor, head + reviewed_lines(comment), comment.get("body") or "")


def says_something(comment: Json) -> bool:
    """Whether a comment has text or a verdict. A review with neither is only the wrapper of its line comments."""
    return bool(comment.get("body")) or comment.get("state") in ("APPROVED", "CHANGES_REQUESTED", "DISMISSED")


def github_status(issue: Json) -> str:
    state = flat_text([issue["state"], issue.get("state_reason")])
    if "pull_request" not in issue:
        return f"Issue, {state}"
    return "Pull request, merged" if issue["pull_request"].get("merged_at") else f"Pull request, {state}"


def github_thread(issue: Json, comments: list[Json], *, is_cut: bool) -> Thread:
    name, date = github_author(issue)
    facts = Facts(flat_text(issue["title"]), name, short_date(date))
    about = f"{github_status(issue)}; by {name}"
    if labels := issue.get("labels"):
        names = [each["name"] if isinstance(each, dict) else each for each in labels]
        about += f"; labels: {flat_text(names)}"
    head = f"# {escape_line(facts.title)}\n\n{escape_line(about)}"
    if is_cut:
        head += f"\n\n[This thread is cut: only the first {MAX_API_PAGES * 100} comments of each kind are here.]"
    comments.sort(key=lambda comment: github_author(comment)[1])
    anchor = f"issue-{issue.get('id')}"
    opening = Post(anchor, head, issue.get("body") or "")
    replies = map(github_comment, filter(says_something, comments))
    return Thread(issue["html_url"], "github", facts, [opening, *replies])


async def ask_github(task: ReadTask, path: str, media_type: str = "github+json") -> Response:
    headers = {"Accept": f"application/vnd.{media_type}", "X-GitHub-Api-Version": "2022-11-28"}
    if task.config.github_token:
        headers["Authorization"] = f"Bearer {task.config.github_token}"
    url = f"{task.config.github_api_url}/repos/{path}"
    return await task.get(url, headers, forbidden=Failure)  # GitHub's 403 is about one repository


async def read_github_issue(task: ReadTask, repository: str, issue_id: str) -> Page:
    issue = require_ok(await ask_github(task, f"{repository}/issues/{issue_id}")).json()
    comments = []
    is_cut = False
    with documented_format("GitHub"):
        lists = [f"issues/{issue_id}/comments"] if issue["comments"] else []
        if "pull_request" in issue:
            lists += [f"pulls/{issue_id}/reviews", f"pulls/{issue_id}/comments"]
        for path in lists:
            for page in range(1, MAX_API_PAGES + 1):
                response = require_ok(await ask_github(task, f"{repository}/{path}?per_page=100&page={page}"))
                comments += response.json()
                if 'rel="next"' not in response.headers.get("link", ""):
                    break
            else:
                is_cut = True
        thread = github_thread(issue, comments, is_cut=is_cut)
    return await thread.convert(task.workers)


def readme_page(download: Download) -> Page:
    def locate(target: str) -> str:
        from_root = re.sub(r"^/(?!/)", "", target)  # a leading slash means the repository's root, not the site's
        return absolute_url(f"{download.url}/blob/HEAD/", from_root)

    markdown = with_absolute_links(without_unseen_characters(download.text()), locate)
    repository = download.url.removeprefix("https://github.com/")
    return require_content(download.page(document_with_anchors(markdown), Facts(repository)))


async def read_github_readme(task: ReadTask, repository: str) -> Page:
    response = require_ok(await ask_github(task, f"{repository}/readme", "github.raw+json"))
    return await task.convert(response.download(f"https://github.com/{repository}", "github"), readme_page)


async def private_github_file(task: ReadTask, repository: str, path: str) -> Response | None:
    """Get a file through the API. The path begins with a branch that may hold slashes, so each split is tried."""
    for slash in islice(re.finditer("/", path), 3):
        branch = quote(unquote(path[: slash.start()]))
        contents = f"{repository}/contents/{path[slash.end() :]}?ref={branch}"
        with suppress(Unavailable):  # trouble with the API must not stop reads of public files
            response = await ask_github(task, contents, "github.raw+json")
            if response.status != 404:
                return response
    return None


async def read_github_file(task: ReadTask, repository: str, path: str) -> Page:
    config = task.config
    file = f"{repository}/{path}"
    response = await task.get(f"{config.github_raw_url}/{file}", {}, forbidden=Failure)
    if response.status == 404 and config.github_token:
        response = await private_github_file(task, repository, path) or response
    if response.body.startswith(LFS_POINTER):
        response = await task.get(f"{config.github_media_url}/{file}", {}, forbidden=Failure)
        if response.status != 200:
            raise Conclusive(f"the file is in Git LFS, which answered {response.status_line}; clone the repository")
    url = f"https://github.com/{repository}/blob/{path}"
    body = require_ok(response).body
    download = Download(url, "github", "text/plain", body, task.full_page)
    return await task.convert(download)


# --- Stack Exchange ---


def post_author(post: Json) -> tuple[str, str]:
    owner = post.get("owner") or {}
    name = unescape(owner.get("display_name") or "a deleted user")
    created = datetime.fromtimestamp(post.get("creation_date", 0), UTC)
    return name, created.date().isoformat()


def answer_post(answer: Json, site: str, linked: str | None) -> Post:
    name, date = post_author(answer)
    answer_id = flat_text(answer["answer_id"])
    kind = "Accepted answer" if answer.get("is_accepted") else "Answer"
    marks = join_filled(", ", f"score {answer['score']}", "the linked answer" if answer_id == linked else "")
    head = f"## {kind} by {escape_line(name)} ({marks})\n\n"
    head += f"{date}, https://{site}/a/{answer_id}"
    return Post(f"{answer_id} answer-{answer_id}", head, answer["body"])


def question_thread(question: Json, answers: list[Post], *, is_cut: bool) -> Thread:
    facts = Facts(unescape(question["title"]), *post_author(question))
    tags = f"tags: {flat_text(question.get('tags'))}"
    licence = flat_text(question.get("content_license"))
    about = join_filled("; ", f"Score {question['score']}", tags, licence)
    head = f"# {escape_line(facts.title)}\n\n{escape_line(about)}"
    posts = [Post("question", head, question["body"]), *answers]
    if is_cut:
        posts.append(Post("", f"[Cut: only the {len(answers)} answers with the most votes are here.]"))
    elif not answers:
        posts.append(Post("", "No answers yet."))
    return Thread(question["link"], "stackexchange", facts, posts, is_html=True)


async def ask_stack_exchange(task: ReadTask, path: str, site: str, options: str = "") -> Json:
    query = f"site={site}&filter=withbody{options}"
    url = f"{task.config.stack_exchange_url}/{path}?{query}"
    response = await task.get(url, {})
    if response.status != 400:  # the API's own errors all have the status 400
        require_ok(response)
    reply = response.json()
    if reply.get("error_id", 400) != 400:  # 400 is a bad id or site; throttling is 502
        wait = re.search(r"available in (\d+) seconds", reply.get("error_message", ""))
        raise Unavailable(flat_text(reply.get("error_name")), int(wait[1]) if wait else 60)
    pause = 3600 if reply.get("quota_remaining") == 0 else reply.get("backoff")
    if pause:
        task.web.rests.begin("stackexchange", Unavailable("it asked for a pause", pause))
    if not reply.get("items") and not options:
        raise Failure("no such post; it may have been deleted")
    return reply


async def answers_to(task: ReadTask, site: str, question_id: str) -> tuple[list[Json], bool]:
    """A question's answers, the accepted one first and then by votes, and whether there are more."""
    answers = []
    for page in range(1, MAX_API_PAGES + 1):
        options = f"&sort=votes&order=desc&pagesize=100&page={page}"
        reply = await ask_stack_exchange(task, f"questions/{question_id}/answers", site, options)
        answers += reply["items"]
        if not reply.get("has_more") or reply.get("backoff"):
            break
    answers.sort(key=lambda answer: (not answer.get("is_accepted"), -answer["score"]))
    return answers, bool(reply.get("has_more"))


async def read_question(task: ReadTask, site: str, answer_id: str | None, question_id: str = "") -> Page:
    async def item_at(path: str) -> Json:
        reply = await ask_stack_exchange(task, path, site)
        return reply["items"][0]

    answers: list[Json] = []
    is_cut = False
    with documented_format("Stack Exchange"):
        if not question_id:
            answer = await item_at(f"answers/{answer_id}")
            question_id = answer["question_id"]
        question = await item_at(f"questions/{question_id}")
        if question.get("answer_count", 1):
            answers, is_cut = await answers_to(task, site, question_id)
        posts = [answer_post(answer, site, answer_id) for answer in answers]
        thread = question_thread(question, posts, is_cut=is_cut)
    return await thread.convert(task.workers)


# --- Wikipedia and arXiv ---

WIKIPEDIA_CLUTTER = word_set("""
    ambox catlinks hatnote metadata mw-editsection mw-ref mw-references-wrap navbox navbox-styles noprint reference
    references reflist side-box sidebar sistersitebox vertical-navbox""")


def article_page(download: Download) -> Page:
    article = convert_html(download.text(), download.url, full_page=True, without=WIKIPEDIA_CLUTTER)
    page = require_content(download.page(article.document, Facts(article.facts.title), html=download))
    if not article.facts.title:
        return page
    title = quote(article.facts.title.replace(" ", "_"), safe="/:(),")  # the title names the article after any redirect
    return replace(page, url=absolute_url(download.url, f"/wiki/{title}"))


async def read_wikipedia(task: ReadTask, language: str, variant: str | None, title: str) -> Page:
    base = task.config.wikipedia_url.format(language=language)
    address = f"{base}/w/rest.php/v1/page/{quote(unquote(title), safe='')}/html"
    response = await task.get(address, {"Accept-Language": variant or "*"})
    if response.status == 404:
        raise Conclusive("there is no article with this title (HTTP 404); search for it")
    download = require_ok(response).download(f"https://{language}.wikipedia.org/wiki/{title}", "wikipedia")
    return await task.convert(download, article_page)


def abstract_page(download: Download) -> Page:
    root = lxml_tree(download.body)

    def cited(name: str) -> str:
        return "; ".join(map(one_line, root.xpath(f"//meta[@name='citation_{name}']/@content")))

    if not cited("abstract"):
        raise Failure("the page has no abstract")
    facts = Facts(cited("title"), cited("author"), short_date(cited("date")))
    links = f"- Full text: {download.url.replace('/abs/', '/pdf/')}"
    if cited("doi"):
        links += f"\n- DOI: {escape_line(cited('doi'))}"
    if root.xpath("//a[@id='latexml-download-link']"):
        links += f"\n- HTML: {download.url.replace('/abs/', '/html/')}"
    head = f"# {escape_line(facts.title)}\n\nAuthors: {escape_line(facts.author)}"
    blocks = [head, "## Abstract", escape_block(cited("abstract")), links]
    return download.page(Document("\n\n".join(blocks)), facts)


def paper_page(download: Download) -> Page:
    start = max(download.body.find(b"<article"), 0)
    article = download.body[start:].rsplit(b"</article>", 1)[0]
    return html_page(replace(download, body=article, full_page=True))


async def read_arxiv(task: ReadTask, kind: str | None, paper: str | None) -> Page:
    """Read a paper. Every URL of the site comes here, so that none is read while arXiv has banned us."""

    async def read(form: str, converter: Converter | None) -> Page:
        path = re.sub(r"\.[A-Za-z-]+/", "/", f"{form}/{paper}")  # an old id's subject class is no part of it
        response = await task.get(f"{task.config.arxiv_url}/{path}", {}, forbidden=Banned)
        download = require_ok(response).download(f"https://arxiv.org/{path}", "arxiv")
        return await task.convert(download, converter)

    if not paper:
        raise Failure("this is not a paper")
    if kind == "abs":
        return await read("abs", abstract_page)
    if task.wants == "pages":
        return await read("pdf", None)
    try:
        return await read("html", paper_page)
    except Unavailable:
        raise
    except Failure:  # not every paper has an HTML version
        return await read("pdf", None)


GITHUB_PATTERN = (
    r"(?:www\.)?github\.com/(?!(?:advisories|apps|collections|features|marketplace|orgs|settings|sponsors|topics"
    r"|trending|users)/)(?P<repository>[\w-]+/[\w.-]+?)"
)
STACK_EXCHANGE_PATTERN = (
    r"(?:www\.)?(?P<site>(?:[\w-]+\.)*(?:(?:askubuntu|serverfault|stackapps|stackexchange|stackoverflow|superuser)\.com"
    r"|mathoverflow\.net))"
)
QUESTION_PATTERN = r"(?:questions|q)/(?P<question_id>\d+)(?:/[^/?]*(?:/(?P<answer_id>\d+))?)?"
WIKIPEDIA_PATTERN = (
    r"(?!www\.)(?P<language>[a-z-]{2,})(?:\.m)?\.wikipedia\.org/(?:wiki|(?P<variant>(?P=language)-[a-z]{2,4}))"
)
# A colon with no space after it ends a namespace, like Special: or File:, whose pages the API lacks.
WIKI_TITLE_PATTERN = r"(?![^/?]*(?::|%3A)(?!_|%20))(?P<title>[^?]+)(?:\?(?!.*\b(?:oldid|diff|action)=).*)?"
PAPER_PATTERN = (
    r"(?P<kind>abs|pdf|html)/(?P<paper>(?:\d{4}\.\d{4,5}|[a-z-]+(?:\.[A-Za-z-]+)?/\d{7})(?:v\d+)?)(?:\.pdf)?"
)
ANY_QUERY = r"/?(?:\?.*)?"
GITHUB_FILES = Source("github files", read_github_file, rf"{GITHUB_PATTERN}/(?:blob|raw)/(?P<path>[^?]+){ANY_QUERY}")
SITES = (
    Source("github", read_github_issue, rf"{GITHUB_PATTERN}/(?:issues|pull)/(?P<issue_id>\d+){ANY_QUERY}"),
    Source("github", read_github_readme, rf"{GITHUB_PATTERN}(?:\.git)?/?(?:\?tab=readme.*)?"),
    GITHUB_FILES,
    replace(GITHUB_FILES, pattern=r"raw\.githubusercontent\.com/(?P<repository>[\w-]+/[\w.-]+)/(?P<path>[^?]+)"),
    Source("stackexchange", read_question, rf"{STACK_EXCHANGE_PATTERN}/{QUESTION_PATTERN}{ANY_QUERY}"),
    Source("stackexchange", read_question, rf"{STACK_EXCHANGE_PATTERN}/a/(?P<answer_id>\d+)(?:/\d+)?{ANY_QUERY}"),
    Source("wikipedia", read_wikipedia, rf"{WIKIPEDIA_PATTERN}/{WIKI_TITLE_PATTERN}"),
    Source("arxiv", read_arxiv, rf"(?:www\.|export\.)?arxiv\.org/(?:{PAPER_PATTERN}{ANY_QUERY}|.*)"),
)


# ---------------------------------------------------------------------------------------------------------------------
# Search results
#
# Turns SearXNG's reply, in JSON or as its HTML page, into hits, and merges the hits of several queries.
# ---------------------------------------------------------------------------------------------------------------------

URL_PARTS = re.compile(r"(?:\w+://)?(?:[^/?#]*@)?([^/?#]*)([^?#]*)\??([^#]*)(#[/!].*|).*", re.S)
RANK_DAMPING = 60  # reciprocal rank fusion's usual constant


CODE_LINES = 6


@dataclass(frozen=True)
class Hit:
    """One result of a search. Its fields and its details become the keys of our JSON reply."""

    title: str
    url: str
    snippet: str
    engines: tuple[str, ...]
    score: float | None
    details: Mapping[str, str]

    @computed_once
    def identity(self) -> Hashable:
        """A key that is the same for copies of one result."""
        if not self.url:
            return self.title, self.snippet
        return split_url(self.url.replace("//www.", "//", 1)), self.details.get("image")


@dataclass(frozen=True)
class Extra:
    """An answer, an infobox, a correction or a suggestion. Its kind is a key of our JSON reply."""

    kind: str
    text: str


@dataclass(frozen=True)
class Results:
    hits: list[Hit]
    extras: list[Extra]
    failed: Mapping[str, str]  # the engines that failed, each with its reason
    notes: tuple[str, ...] = ()
    has_pages: bool = True

    def failures(self) -> str:
        failures = starmap("{} ({})".format, self.failed.items())
        return clip(", ".join(failures), 400)

    def memory(self) -> int:
        """The bytes to count in the cache. It is 0, which means not to cache, if engines failed and left no hit."""
        if self.failed and not self.hits:
            return 0
        return 5000 + sum(2000 + 4 * len(hit.url) for hit in self.hits)


def result_url(value: Json) -> str:
    url = flat_text(value).replace(" ", "%20")
    return f"https:{url}" if url.startswith("//") else url


def text_detail(value: Json) -> str:
    text = flat_text(value)
    return clip(text, 1000 if "://" in text else 120)


def date_detail(value: Json) -> str:
    return short_date(text_detail(value))


def length_detail(value: Json) -> str:
    if isinstance(value, int | float) and 0 < value < 1e7:
        return str(timedelta(seconds=int(value))).removeprefix("0:")
    return text_detail(value)


def image_detail(value: Json) -> str:
    url = text_detail(result_url(value))
    return url if url.startswith("http") else ""


def code_detail(pieces: Json) -> str:
    """The first lines of a code result. JSON gives numbered lines, and the HTML page gives pieces of text."""
    code = ""
    for piece in pieces:
        code += piece if isinstance(piece, str) else f"{piece[1]}\n"
    lines = code.splitlines()[:CODE_LINES]
    return "\n".join(clip(line.rstrip(), 120) for line in lines)


# What makes a news item, an image, a video, a paper, a place or a package useful: SearXNG's name, ours, and its text.
DETAILS = (
    ("publishedDate", "published", date_detail),
    ("pubdate", "published", date_detail),
    ("metadata", "source", text_detail),
    ("journal", "source", text_detail),
    ("author", "author", text_detail),
    ("authors", "author", text_detail),
    ("length", "length", length_detail),
    ("img_src", "image", image_detail),
    ("resolution", "size", text_detail),
    ("doi", "doi", text_detail),
    ("pdf_url", "pdf", text_detail),
    ("address", "address", text_detail),
    ("version", "version", text_detail),
    ("filename", "file", text_detail),
    ("codelines", "code", code_detail),
)


def hit_details(result: Json) -> dict[str, str]:
    details = {}
    for key, name, write in DETAILS:
        if result.get(key) and (text := write(result[key])):
            details[name] = text
    if "images" not in f"{result.get('template')} {result.get('category')}":
        details.pop("image", None)  # other kinds of result only have a thumbnail
    return details


def parse_hit(result: Json) -> Hit:
    score = result.get("score")
    has_score = isinstance(score, int | float) and abs(score) < 1e9
    engines = as_list(result.get("engines") or result.get("engine"))
    pairs = dict(result.get("kvmap") or ())
    snippet = flat_text(result.get("content")) or pairs_text(pairs.items())
    return Hit(
        title=clip(flat_text(result.get("title")), 150),
        url=without_tracking(result_url(result.get("url"))),
        snippet=clip(snippet, 500),
        engines=tuple(clip(flat_text(name), 40) for name in engines),
        score=round(score, 2) if has_score else None,
        details=hit_details(result),
    )


def answer_text(answer: Json) -> str:
    if not isinstance(answer, dict):
        return clip(flat_text(answer), 500)
    parts = [flat_text(answer.get("answer"))]
    parts += (flat_text(each["text"]) for each in as_list(answer.get("translations")))
    parts += (flat_text(weather["summary"]) for weather in as_list(answer.get("current")))
    text = clip(join_filled("; ", *parts), 600)
    return join_filled(" ", text, result_url(answer.get("url")))


def infobox_text(box: Json) -> str:
    attributes = as_list(box.get("attributes"))
    facts = pairs_text((each.get("label"), each.get("value")) for each in attributes)
    links = (each.get("url") for each in as_list(box.get("urls")))
    url = result_url(box.get("id") or next(links, ""))
    title = flat_text(box.get("infobox"))
    summary = clip(flat_text(box.get("content")), 350)
    return join_filled(" ", f"{title}:", summary, clip(facts, 200), url)


# Each kind of extra: its text, and how many are kept.
EXTRAS = {
    "answers": (answer_text, 3),
    "infoboxes": (infobox_text, 1),
    "corrections": (short_text, 2),
    "suggestions": (short_text, 4),
}


def parse_each(parse: Callable[[Json], T], items: Json) -> Iterator[T]:
    """Parse the items, and skip the malformed ones, so that one odd engine doesn't fail the search."""
    for item in as_list(items):
        with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
            yield parse(item)


def parse_results(reply: Json) -> Results:
    with documented_format("SearXNG"):
        hits = list(parse_each(parse_hit, list(reply["results"])))
        unresponsive = as_list(reply.get("unresponsive_engines"))
        failed = {flat_text(name): flat_text(reason) for name, *reason in unresponsive}
    extras = []
    for kind, (text_for, most) in EXTRAS.items():
        texts = filter(None, parse_each(text_for, reply.get(kind)))
        extras += [Extra(kind, text) for text in islice(texts, most)]
    hits.sort(key=lambda hit: hit.score or 0, reverse=True)
    return Results([hit for hit in hits if len(hit.url) <= MAX_URL_CHARS], extras, failed)


@lru_cache(maxsize=256)  # a site: term is compared with every hit
def split_url(url: str) -> tuple[str, str, str]:
    """The host, the path and the query, without what differs between copies of one address."""
    host, path, query, route = URL_PARTS.findall(without_tracking(url))[0]
    pairs = sorted(filter(None, query.split("&")))
    if not host.isascii():
        with suppress(UnicodeError):
            host = host[:255].encode("idna").decode()
    return host.lower(), unquote(path).rstrip("/"), "&".join(pairs) + route


def merge_rankings(rankings: Iterable[list[Hit]]) -> list[Hit]:
    """Merge lists of hits by reciprocal rank, with each address once."""
    hits: dict[Hashable, Hit] = {}
    votes: dict[Hashable, float] = defaultdict(float)
    for ranking in rankings:
        places: dict[Hashable, int] = {}
        for hit in ranking:
            places.setdefault(hit.identity, len(places))
            first = hits.setdefault(hit.identity, hit)
            if first is not hit:
                engines = dict.fromkeys(first.engines + hit.engines)
                hits[hit.identity] = replace(first, engines=tuple(engines))
        for identity, place in places.items():
            votes[identity] += 1 / (RANK_DAMPING + place)
    return [hits[identity] for identity in sorted(hits, key=votes.__getitem__, reverse=True)]


# --- The HTML page, in the shape of the JSON reply ---

# A string is the XPath of a text. A pair is a list: the XPath of its items, and their shape.
HTML_RESULT = {
    "url": ".//h3/a/@href | .//p[@class='result-url']/a/@href",
    "title": ".//h3 | .//span[@class='title']",
    "content": ".//p[@class='content' or @class='result-content'][not(contains(., 'Filename: '))]",
    "engines": (".//div[@class='engines']/span | .//p[@class='result-engines']/text()", "."),
    "template": "@class",
    "pubdate": ".//time/@datetime",
    "publishedDate": ".//time | .//div[span='Published date:']/span[2]",
    "metadata": "div[@class='highlight'] | .//div[span='Journal:']/span[2]",
    "author": ".//div[@class='result_author'] | .//div[span='Author:']/span[2]",
    "length": ".//*[@class='thumbnail_length' or @class='result_length']",
    "img_src": ".//a[@class='result-images-source']/@href",
    "resolution": ".//span[@class='image_resolution']",
    "doi": ".//div[span='DOI:']/span[2]",
    "pdf_url": ".//p[@class='altlink']/a[.='PDF']/@href",
    "address": (".//td[@itemscope]/*[@itemprop]", "."),
    "version": ".//div[@class='result_version']/span[2]",
    "filename": ".//p[starts-with(normalize-space(), 'Filename:')]",
    "kvmap": (".//tr[th[@class='col-key'] and td]", ("*", ".")),
    "codelines": (".//div[@class='codelines']//pre//text()[not(parent::*[@class='linenos'])]", "."),
}
HTML_ANSWER = {
    "answer": "span[not(@class)]",
    "url": "a/@href",
    "translations": (".//dt", {"text": "."}),
    "current": {"summary": ".//summary/div[@class='summary']"},
}
HTML_INFOBOX = {
    "infobox": "h2",
    "content": "p",
    "id": ".//li/bdi/a/@href[contains(., '.wikipedia.org/')]",  # JSON gives the Wikipedia link as the id
    "urls": (".//li/bdi/a", {"url": "@href"}),
    "attributes": (".//dl", {"label": "substring-before(dt, ' :')", "value": "dd"}),
}
HTML_REPLY = {
    "results": ("//*[@id='urls']//article[contains(@class, 'result')]", HTML_RESULT),
    "answers": ("//*[@id='answers']//*[@class='answer']", HTML_ANSWER),
    "infoboxes": ("//aside[@class='infobox']", HTML_INFOBOX),
    "corrections": ("//*[@id='corrections']//input[@name='q']", "@value"),
    "suggestions": ("//*[@id='suggestions']//input[@name='q']", "@value"),
    "unresponsive_engines": ("//tr[td[@class='response-error']]", ("td", ".")),
}


def lxml_tree(html: bytes) -> Any:
    """Parse HTML into lxml's own tree, for XPath on pages whose layout we know."""
    return etree.fromstring(html + b"<p>", etree.HTMLParser(encoding="utf-8"))


def scrape(node: Any, shape: Json) -> Json:
    if isinstance(shape, dict):
        return {name: scrape(node, inner) for name, inner in shape.items()}
    if isinstance(shape, tuple):
        return [scrape(item, shape[1]) for item in node.xpath(shape[0])]
    text = node if isinstance(node, str) else node.xpath(f"string({shape})")
    return re.sub(r"^\s*(?:Author|Filename|Length): ", "", text)


def scrape_results(html: bytes) -> Json:
    """A result page as the JSON that the instance would have given, or None if it is no result page."""
    root = lxml_tree(html)
    return scrape(root, HTML_REPLY) if root.xpath("//*[@id='urls']") else None


# ---------------------------------------------------------------------------------------------------------------------
# Guarded HTTP
#
# Makes every request, with the guard on addresses, proxies, redirects and the limit on size.
# ---------------------------------------------------------------------------------------------------------------------

REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
MAX_ERROR_BYTES = 2_000  # the longest explanation of an HTTP error that is read
GZIP_START = b"\x1f\x8b"
READS_PER_HOST = 6  # browsers also keep to six at a time
# Ranges that some Python versions call global. IPv6 outside 2000::/3 is refused as well.
SPECIAL_NETWORKS = ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")
PRIVATE_NAME = re.compile(r"^[^.]*\.?$|\.(?:localhost|local|internal|lan|home|corp|intranet|arpa|onion|\d+|0x\w*)\.?$")
BINARY_TYPE = re.compile(r"(?:image|audio|video|font|model)/|application/[\w.-]*(?:zip|tar|rar|7z|xz|zstd|wasm)\b")
TRACKING = re.compile(r"(?<=[?&])(?:utm_\w+|fbclid|gclid|msclkid|mc_[ce]id|srsltid|igshid|yclid|ref_src)=[^&#]*+&?")
UNKNOWN_ISSUER = (2, 18, 19, 20, 21)  # OpenSSL's codes for a chain that leads to no root that we have
NO_CONNECTION = (httpcore.ConnectError, httpcore.ConnectTimeout, httpcore.ProxyError)
CONNECTION_CLOSED = (httpcore.RemoteProtocolError, httpcore.ReadError, httpcore.WriteError)
TRANSPORT_ERRORS = (*NO_CONNECTION, httpcore.NetworkError, httpcore.ProtocolError, OSError, EOFError, zlib.error)

Headers = Mapping[str, str]
parse_network = lru_cache(partial(ip_network, strict=False))


def in_networks(host: str, networks: Iterable[Network | str]) -> bool:
    """Whether a host is an address in one of the networks. What is neither address nor network matches nothing."""
    for each in networks:
        with suppress(ValueError):
            ip = ip_address(host)
            if (getattr(ip, "ipv4_mapped", None) or ip) in parse_network(each):
                return True
    return False


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if ip.version == 6:
        if ip.ipv4_mapped or ip in parse_network("64:ff9b::/96"):  # these forms wrap an IPv4 address
            ip = ip_address(int(ip) & 0xFFFFFFFF)
        elif ip not in parse_network("2000::/3"):
            return False
    return ip.is_global and not ip.is_multicast and not in_networks(str(ip), SPECIAL_NETWORKS)


def is_loopback(host: str) -> bool:
    return host == "localhost" or in_networks(host, ("127.0.0.0/8", "::1"))


def bypasses_proxy(url: URL, no_proxy: str) -> bool:
    entries = re.findall(r"[^\s,]+", re.sub(r"[\[\]]", "", no_proxy))
    endings = tuple(f".{entry.lstrip('*.')}" for entry in entries)
    port = url.port or (443 if url.scheme == "https" else 80)
    name = f".{url.host}"
    is_listed = name.endswith(endings) or f"{name}:{port}".endswith(endings)
    return is_listed or "*" in entries or in_networks(url.host, entries)


def without_login(url: URL | str) -> str:
    """A URL without its user name and password, even one that holds a bare slash."""
    return re.sub(r"^((?:[^/]*//)?+)(?:[^/?#]*@|[^/?#:\[]*:(?!\d+[/?#]).*@)", r"\1", str(url))


def without_tracking(url: URL | str) -> str:
    return TRACKING.sub("", str(url)).rstrip("?&")


def page_url(text: str) -> URL:
    """A URL as a model or a redirect gave it, without its fragment."""
    text = re.sub(r"[\t\r\n\ud800-\udfff]", "", text).strip(" <\"'`").removesuffix(">")
    if len(text) > MAX_URL_CHARS:
        raise Failure(f"the URL is longer than the limit of {MAX_URL_CHARS:,} characters")
    if not re.match(r"[a-z][a-z0-9+.-]*:(?!\d+(?:[/?#]|$))", text, re.I):
        # A port other than 443 suggests plain HTTP.
        scheme = "http" if re.match(r"[^/?#]*:(?!443\b)\d+(?:[/?#]|$)", text) else "https"
        text = f"{scheme}://{text.removeprefix('//')}"
    if "://" in text:
        with suppress(ValueError):
            return http_url(text.partition("#")[0])
    raise Failure("only http and https URLs with a valid host and port can be read")


@dataclass(frozen=True)
class Response:
    url: URL
    status: int
    headers: httpx.Headers
    body: bytes = b""

    @property
    def content_type(self) -> str:
        return str(self.headers.get("content-type", "")).lower()

    @property
    def status_line(self) -> str:
        return f"HTTP {self.status} {responses.get(self.status, '')}".strip()

    def download(self, url: str, reader: str, *, full_page: bool = False) -> Download:
        return Download(url, reader, self.content_type, self.body, full_page)

    def json(self) -> Json:
        return parse_json(self.body.decode("utf-8-sig", "replace"))

    def wait_seconds(self, default: float) -> float:
        """How long the server asks to be left alone."""
        wait = self.headers.get("retry-after", "")
        with suppress(OverflowError, ValueError):
            if date := parsedate_tz(wait):
                return mktime_tz(date) - time.time()
        return leading_integer(wait, int(default))


def require_ok(response: Response) -> Response:
    if response.status != 200:
        raise Failure(response.status_line)
    return response


@contextmanager
def documented_format(service: str) -> Iterator[None]:
    """Lets the block read a service's JSON as its docs describe it, without a check on every field."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        log.warning("The reply of %s is not in its format (%s)", service, type(error).__name__)
        raise Failure(f"the reply is not in the format of {service}") from None


class AddressGuard(httpcore.AsyncNetworkBackend):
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
        found = await self.resolve(host)
        # A network with a proxy may have no DNS for outside names, so there a public-looking name is enough.
        if not found and (not proxied or PRIVATE_NAME.search(host)):
            raise Failure(f"the host {host} was not found; check its spelling")
        if not all(is_public(each) or in_networks(each, self.config.allowed_networks) for each in found):
            raise Failure(f"{host} is not a public address; to read it, add its network to SEARXNG_MCP_ALLOW_NETWORKS")
        return found

    async def connect_tcp(self, host: str, port: int, *_: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        found = await self.addresses(host)
        ends = [found[0], found[-1]]  # the first and the last are of different IP versions, if there are two
        *first, last = dict.fromkeys(ends + found)
        for address in first:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await self.config.backend.connect_tcp(address, port, timeout=3)
        return await self.config.backend.connect_tcp(last, port, **options)


def require_within(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise Failure(f"the download is over the limit of {max_bytes:,} bytes (SEARXNG_MAX_CONTENT_BYTES)")


async def read_body(response: httpcore.Response, headers: httpx.Headers, max_bytes: int) -> bytes:
    """Read a body up to the limit. We inflate it ourselves, as httpx would unpack a whole bomb before counting it."""
    coding = headers.get("content-encoding", "").strip().lower()
    if re.search(r"br|zstd|compress|,", coding):
        raise Failure("the server used a compression that was not asked for")
    require_within(leading_integer(headers.get("content-length"), 0), max_bytes)
    inflater = None
    if coding in ("gzip", "x-gzip", "deflate"):
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    body = io.BytesIO()
    received = 0
    async for chunk in response.aiter_stream():
        received += len(chunk)
        room = max_bytes + 1 - body.tell()
        body.write(inflater.decompress(chunk, room) if inflater else chunk)
        require_within(max(received, body.tell()), max_bytes)
    if inflater and received and (not inflater.eof or inflater.unused_data.startswith(GZIP_START)):
        raise zlib.error  # the stream is cut off, or has several parts
    return body.getvalue()


def connection_trouble(error: Exception, place: str) -> str:
    cause = error.args[0] if error.args else None
    if not isinstance(cause, ssl.SSLError):
        return f"could not connect to {place}"
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return f"TLS with {place} failed; it may speak only http://"
    if cause.verify_code in UNKNOWN_ISSUER:
        return f"the certificate of {place} is not trusted; for a private CA, set SSL_CERT_FILE"
    return f"the certificate of {place} is not valid ({cause.verify_message.rstrip('.')}), which only the site can mend"


@dataclass(frozen=True)
class Route:
    """How requests travel. Each route has its pool of connections."""

    scheme: str
    proxy: URL | None
    is_trusted: bool
    keeps_alive: bool = True


class Web:
    """Makes every request. It uses httpx's connection pool directly, which keeps no cookies and logs no URLs."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.guard = AddressGuard(config)
        self.rests = Rests(config.clock)
        self.silences = Silences()
        self.turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self.pools: dict[Route, httpcore.AsyncConnectionPool] = {}
        # Pages share one limit and each service has its own, so that one that hangs cannot starve the rest.
        self.slots: dict[bytes, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, config.max_parallel))

    @computed_once
    def tls(self) -> ssl.SSLContext:
        try:
            if self.config.ca_file:
                return ssl.create_default_context(cafile=self.config.ca_file)
            return httpx.create_ssl_context(trust_env=False)
        except OSError:
            raise Failure("SSL_CERT_FILE or REQUESTS_CA_BUNDLE must name a file of PEM certificates") from None

    def turn(self, reader: str, url: URL) -> asyncio.Semaphore:
        """Limits one reader's work on one host, so that a host that hangs holds up no other."""
        return self.turns.setdefault((reader, url.netloc), asyncio.Semaphore(READS_PER_HOST))

    def route(self, url: URL, *, trusted: bool) -> Route:
        proxy = self.config.https_proxy if url.scheme == "https" else self.config.http_proxy
        if proxy and ((trusted and is_loopback(url.host)) or bypasses_proxy(url, self.config.no_proxy)):
            proxy = None
        return Route(url.scheme, proxy, trusted)

    def proxy(self, url: URL) -> httpcore.Proxy:
        login = (url.username.encode(), url.password.encode()) if url.userinfo else None
        return httpcore.Proxy(without_login(url), login, ssl_context=self.tls if url.scheme == "https" else None)

    def pool(self, route: Route) -> httpcore.AsyncConnectionPool:
        if route not in self.pools:
            self.pools[route] = httpcore.AsyncConnectionPool(
                ssl_context=self.tls if route.scheme == "https" else None,
                proxy=self.proxy(route.proxy) if route.proxy else None,
                network_backend=self.config.backend if route.is_trusted or route.proxy else self.guard,
                max_connections=None,  # the pool loses a slot for each request that is cancelled in its queue
                max_keepalive_connections=20 if route.keeps_alive else 0,
                keepalive_expiry=4,
            )
        return self.pools[route]

    def request(self, url: URL, extra: Headers, body: bytes | None) -> httpcore.Request:
        headers = {
            "host": url.netloc.decode(),
            "accept": "*/*",
            "accept-encoding": "gzip",
            "accept-language": "*",
            "user-agent": self.config.user_agent,
        }
        if url.userinfo:
            login = f"{url.username}:{url.password}".encode()
            headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        if body:
            headers["content-length"] = str(len(body))
        headers |= {name.lower(): value for name, value in extra.items()}
        return httpcore.Request(
            "POST" if body else "GET",
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=[(name.title(), value.encode()) for name, value in headers.items()],
            content=body,
            extensions={"timeout": {"connect": 10}},
        )

    async def open(self, request: httpcore.Request, route: Route) -> httpcore.Response:
        try:
            return await self.pool(route).handle_async_request(request)
        except CONNECTION_CLOSED:  # a server may close a kept connection just as it is used again
            return await self.pool(replace(route, keeps_alive=False)).handle_async_request(request)

    async def receive(self, url: URL, reply: httpcore.Response, *, is_page: bool) -> Response:
        response = Response(url, reply.status, httpx.Headers(reply.headers))
        if 300 <= reply.status < 400:
            return response
        if is_page and reply.status >= 400:
            with suppress(Failure, *TRANSPORT_ERRORS):
                if re.search("json|text/plain", response.content_type):
                    return replace(response, body=await read_body(reply, response.headers, MAX_ERROR_BYTES))
            return response
        may_be_mislabelled = TEXT_PATH.search(url.path) or DOCUMENT_PATH.search(url.path)
        if is_page and BINARY_TYPE.match(response.content_type) and not may_be_mislabelled:
            raise binary_failure(response.content_type)
        body = await read_body(reply, response.headers, self.config.max_bytes)
        if may_be_mislabelled and body.startswith(GZIP_START):  # the file itself is packed, like sitemap.xml.gz
            body = await anyio.to_thread.run_sync(
                gzip.GzipFile(fileobj=io.BytesIO(body)).read, self.config.max_bytes + 1
            )
            require_within(len(body), self.config.max_bytes)
        return replace(response, body=body)

    async def send(self, url: URL, headers: Headers, body: bytes | None = None, *, trusted: bool = True) -> Response:
        """One request. Only a service that the settings name is trusted to be at any address."""
        route = self.route(url, trusted=trusted)
        place = url.netloc.decode()
        if route.proxy:
            place += f" through the proxy {route.proxy.netloc.decode()}"
            if not trusted:
                await self.guard.addresses(url.raw_host.decode(), proxied=True)
        try:
            async with self.slots[url.netloc if trusted else b""]:
                reply = await self.open(self.request(url, headers, body), route)
                async with aclosing(reply):
                    return await self.receive(url, reply, is_page=not trusted and "Accept" in headers)
        except NO_CONNECTION as error:
            kind = Unreachable if trusted else Failure
            raise kind(connection_trouble(error, place)) from None
        except TRANSPORT_ERRORS:
            raise Failure(f"the reply from {place} broke off or was malformed; try again") from None

    async def aclose(self) -> None:
        for pool in list(self.pools.values()):
            await pool.aclose()


class RedirectChain:
    """The requests that lead to one page. They share their cookies, and one count of redirects of any kind."""

    def __init__(self, web: Web, url: URL | str, headers: Headers, *, trusted: bool) -> None:
        self.web = web
        self.first = self.url = URL(url)
        self.headers = headers
        self.is_trusted = trusted
        self.cookies: httpx.Cookies | None = None
        self.redirects = 0

    @property
    def is_home(self) -> bool:
        """Whether the chain is at its first origin, which alone gets trust and credentials."""
        return self.url.scheme == self.first.scheme and self.url.netloc == self.first.netloc

    def next_headers(self) -> dict[str, str]:
        headers = dict(self.headers)
        if not self.is_home:
            headers.pop("Authorization", None)
        if self.cookies:
            request = httpx.Request("GET", self.url, cookies=self.cookies)
            if cookie := request.headers.get("cookie"):
                headers["Cookie"] = cookie
        return headers

    async def fetch(self) -> Response:
        """Follows HTTP's redirects."""
        while True:
            async with self.web.turn("chain", self.url):
                self.web.rests.require_none(self.url.netloc.decode())
                trusted = self.is_trusted and self.is_home
                response = await self.web.send(self.url, self.next_headers(), trusted=trusted)
            if response.status not in REDIRECTS or "location" not in response.headers:
                return response
            self.redirect(response, response.headers["location"])

    def redirect(self, response: Response, location: str) -> None:
        self.redirects += 1
        if self.redirects > MAX_REDIRECTS:
            raise Failure(f"more than {MAX_REDIRECTS} redirects, probably a loop")
        self.cookies = self.cookies or httpx.Cookies()
        values = filter(str.isascii, response.headers.get_list("set-cookie"))
        headers = [("set-cookie", value) for value in values]
        request = httpx.Request("GET", self.url)
        self.cookies.extract_cookies(httpx.Response(200, headers=headers, request=request))
        try:
            self.url = page_url(absolute_url(str(self.url), location))
        except Failure:
            raise Failure("it redirects to something that is not a valid http or https URL") from None


# ---------------------------------------------------------------------------------------------------------------------
# Scheduling
#
# Races, rests, the cache, and the threads and processes that convert pages.
# ---------------------------------------------------------------------------------------------------------------------

MAX_CACHE_BYTES = 64_000_000
MAX_REST_SECONDS = 86_400
SILENCES_ALLOWED = 3
SMALL_EFFORT = 500_000  # a smaller conversion is over before the calls that wait behind it would notice
MAX_THREAD_EFFORT = 2_000_000  # a larger conversion goes to a process, which can be stopped
QUICK_VIEW_CHARS = 30_000  # any view of a shorter page takes too little time to be worth a thread
WORKER_IDLE_SECONDS = 20
WORKER_BYTES = 1_000_000_000  # the memory that a worker may take, or 40 times the largest download if that is more

Work = Callable[[], Awaitable[T]]


@contextmanager
def deadline(limit_seconds: float, party: str = "") -> Iterator[None]:
    with anyio.move_on_after(limit_seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise Failure(f"no answer {party}within {limit_seconds:g} s")


async def outcome_of(work: Awaitable[T]) -> T | Failure:
    try:
        return await work
    except Exception as error:
        return as_failure(error)


def successes(outcomes: Mapping[K, T | Failure]) -> dict[K, T]:
    return {key: outcome for key, outcome in outcomes.items() if not isinstance(outcome, Failure)}


async def first_to_succeed(
    waiting: list[K],
    attempt: Callable[[K], Awaitable[T]],
    *,
    wanted: int,
    patience: Callable[[K], float] = lambda _: MAX_CALL_SECONDS,
    end: float = math.inf,  # the deadline, by anyio's clock
    progress: Progress = no_progress,
) -> dict[K, T | Failure]:
    """Try the items in order, `wanted` at a time, until that many have succeeded or failed conclusively.

    A failure starts the next at once, and silence for longer than the patience starts it alongside. An attempt may
    reorder those that wait. Gives the outcome of each that was started, in that order.
    """
    outcomes: dict[K, T | Failure] = {}
    turns = asyncio.Semaphore(wanted)
    tried = count(1)
    settled = count(1)

    async def run(item: K) -> None:
        start_next = cache(turns.release)  # an item that is late and then fails starts only one other
        overdue = asyncio.get_running_loop().call_later(patience(item), start_next)
        try:
            outcome = outcomes[item] = await outcome_of(attempt(item))
        finally:
            overdue.cancel()
        await progress(f"Tried {next(tried)}")
        if isinstance(outcome, Failure) and not isinstance(outcome, Conclusive):
            start_next()
        elif next(settled) == wanted:
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.cancel_scope.deadline = end
        while waiting:
            await turns.acquire()
            if group.cancel_scope.cancel_called:
                break
            outcomes[waiting[0]] = Unfinished("reading it was not finished in time")
            group.start_soon(run, waiting.pop(0))
    return outcomes


async def all_outcomes(
    items: list[K], attempt: Callable[[K], Awaitable[T]], progress: Progress = no_progress
) -> dict[K, T | Failure]:
    return await first_to_succeed(items, attempt, wanted=len(items), progress=progress)


class Job(Generic[T]):
    """Work in a task of its own, which several may wait for.

    It is stopped through an anyio scope, because httpcore strands connections when asyncio cancels it.
    """

    def __init__(self, work: Work[T]) -> None:
        self.scope = anyio.CancelScope()
        self.task = asyncio.create_task(self.run(work))
        self.waiters = 0

    async def run(self, work: Work[T]) -> T | Failure:
        with self.scope:
            return await outcome_of(work())
        return Failure("cancelled")

    async def result(self) -> T:
        outcome = await asyncio.shield(self.task)
        if isinstance(outcome, Failure):
            raise copy.copy(outcome)
        return outcome


@dataclass(frozen=True, slots=True)
class StoreEntry:
    value: Any
    expiry: float
    size: int


class ExpiringStore:
    """Values that expire. When it is full, those that were used longest ago go."""

    def __init__(self, clock: Callable[[], float], capacity: int) -> None:
        self.clock = clock
        self.room = capacity
        self.entries: OrderedDict[Hashable, StoreEntry] = OrderedDict()

    def get(self, key: Hashable, grace_seconds: float = 0) -> Any:
        if key not in self.entries or self.seconds_left(key) <= -grace_seconds:
            return None
        self.entries.move_to_end(key)
        return self.entries[key].value

    def seconds_left(self, key: Hashable) -> float:
        return self.entries[key].expiry - self.clock()

    def put(self, key: Hashable, value: object, lifetime: float, size: int = 1) -> None:
        if key in self.entries:
            self.room += self.entries.pop(key).size
        self.entries[key] = StoreEntry(value, self.clock() + lifetime, size)
        self.room -= size
        while self.room < 0 and len(self.entries) > 1:  # the newest stays, so that it can be paged
            _, oldest = self.entries.popitem(last=False)
            self.room += oldest.size


class Rests:
    """The services and sites that are being left alone, and why."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.causes = ExpiringStore(clock, 10_000)

    def begin(self, name: str, cause: Unavailable) -> None:
        self.causes.put(name, copy.copy(cause), min(cause.rest_seconds, MAX_REST_SECONDS))

    def require_none(self, name: str) -> None:
        if cause := self.causes.get(name):
            left = math.ceil(self.causes.seconds_left(name))
            kind = Conclusive if isinstance(cause, Conclusive) else Failure
            raise kind(f"not asked for another {left:,} s after this: {cause}")


class Silences:
    """The one rule for readers and instances: what has stayed silent a few times in a row loses its head start."""

    def __init__(self) -> None:
        self.in_a_row: Counter[str] = Counter()

    def head_start(self, name: str, seconds: float) -> float:
        return seconds if self.in_a_row[name] < SILENCES_ALLOWED else 0

    async def watch(self, name: str, seconds: float, work: Work[T]) -> T:
        """Ask a service. One with no head start runs on when it is overtaken, so that it can win it back."""

        async def watched() -> T:
            silence = asyncio.get_running_loop().call_later(seconds, self.in_a_row.update, [name])
            try:
                answer = await work()
            finally:
                silence.cancel()
            del self.in_a_row[name]
            return answer

        if self.head_start(name, seconds):
            return await watched()
        job = Job(watched)
        try:
            return await job.result()
        finally:
            job.scope.deadline = anyio.current_time() + seconds


class Cache:
    """Keeps results, but not failures or what is given no size, and lets identical calls in flight share one job."""

    def __init__(self, config: Config) -> None:
        self.lifetime = config.cache_seconds
        self.store = ExpiringStore(config.clock, MAX_CACHE_BYTES)
        self.jobs: dict[Hashable, Job[Any]] = {}

    async def get(self, key: Hashable, work: Work[T], size: Callable[[T], int]) -> T:
        async def work_and_keep() -> T:
            value = await work()
            if self.lifetime and (taken := size(value)):
                self.store.put(key, value, self.lifetime, taken)
            return value

        if kept := self.store.get(key):
            return cast(T, kept)
        if key not in self.jobs:
            self.jobs[key] = Job(work_and_keep)
        job: Job[T] = self.jobs[key]
        job.waiters += 1
        try:
            return await job.result()
        finally:
            job.waiters -= 1
            if not job.waiters:  # the last caller to leave stops the work
                self.jobs.pop(key).scope.cancel()


# This loads this very file and calls one of its functions. multiprocessing would run the importer's main script again.
OWN_PROGRAM = """
import importlib.machinery, importlib.util, json, sys
file, sys.path[:], function, arguments = json.loads(sys.argv[1])
loader = importlib.machinery.SourceFileLoader("searxng_mcp", file)
spec = importlib.util.spec_from_loader(loader.name, loader)
module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
loader.exec_module(module)
getattr(module, function)(*arguments)
"""
TOO_COSTLY = "converting it took too much memory, or crashed; look for another copy"


class Unpickler(pickle.Unpickler):
    """Finds our classes by name alone, since this module has another name when it is a script or in a package."""

    def find_class(self, module: str, name: str) -> Any:
        return globals().get(name) or super().find_class(module, name)


def send_value(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def serve_conversions(most_bytes: int) -> None:
    """A worker's main loop. It converts in a thread, so that it sees at once when its parent closes the pipe."""

    def convert(work: Callable[[], Page]) -> None:
        try:
            send_value(work(), sys.stdout.buffer)
        except MemoryError:
            os._exit(1)
        except Exception as error:
            send_value(as_failure(error), sys.stdout.buffer)

    with suppress(ImportError, ValueError):  # not every system offers a cap
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    requests = os.fdopen(os.dup(0), "rb")  # on Windows, a read that waits on stdin can hang the loading of a DLL
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        while True:
            threading.Thread(target=convert, args=[Unpickler(requests).load()]).start()
    finally:
        os._exit(0)


class ChildProcess(subprocess.Popen[bytes]):
    """A process that we talk to through pipes. It is in a session of its own, so Ctrl-C reaches only us."""

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, *command: str, **options: Any) -> None:
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, **options)

    def ask(self, work: Callable[[], Page]) -> Page | Failure:
        try:
            send_value(work, self.stdin)
            return cast(Page | Failure, Unpickler(self.stdout).load())
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.wait()
            return Failure(TOO_COSTLY)

    def stop(self) -> None:
        self.terminate()
        self.release()

    def release(self) -> None:
        """Close its stdin, and leave it to end in its own time."""
        with suppress(OSError):
            self.stdin.close()
        threading.Thread(target=self.reap, daemon=True).start()

    def reap(self) -> None:
        with suppress(OSError), self:  # leaving the block closes the pipes, and waits for the process
            pass


def own_process(function: str, *arguments: Json, **options: Any) -> ChildProcess:
    call = json.dumps([__file__, sys.path, function, arguments], default=str)
    return ChildProcess(sys.executable, "-P", "-c", OWN_PROGRAM, call, **options)


class Workers:
    """Runs the work that would stall the event loop: in a thread, or, if it may have to be stopped, in a process."""

    def __init__(self, config: Config) -> None:
        self.memory = max(WORKER_BYTES, 40 * config.max_bytes)
        self.threads = anyio.CapacityLimiter(32)
        # lxml gives up the GIL at every tag, so two pages side by side take twice as long as one after the other.
        self.small_pages = anyio.CapacityLimiter(1)
        self.middling_pages = anyio.CapacityLimiter(1)
        cores = min(os.cpu_count() or 1, 8)
        self.large_pages = asyncio.Semaphore(cores)  # with more at once, each would only finish later
        self.unbounded = asyncio.Semaphore(cores + 2)  # so that a slow file or two don't block the rest
        self.idle: list[ChildProcess] = []
        self.retirement: asyncio.TimerHandle | None = None

    async def run(self, work: Callable[[], Page], size: float) -> Page:
        if size <= MAX_THREAD_EFFORT:
            queue = self.small_pages if size < SMALL_EFFORT else self.middling_pages
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=queue)
        async with self.unbounded if math.isinf(size) else self.large_pages:
            outcome = await self.in_process(work)
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    async def view(self, page: Page, work: Callable[[], T]) -> T:
        return work() if len(page.document.text) < QUICK_VIEW_CHARS else await self.in_thread(work)

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(work, *arguments, abandon_on_cancel=True, limiter=self.threads)

    async def in_process(self, work: Callable[[], Page]) -> Page | Failure:
        worker = self.take_worker()
        try:
            outcome = await anyio.to_thread.run_sync(worker.ask, work, abandon_on_cancel=True)
        except BaseException:
            worker.stop()
            raise
        self.idle.append(worker)
        if self.retirement:
            self.retirement.cancel()
        self.retirement = asyncio.get_running_loop().call_later(WORKER_IDLE_SECONDS, self.retire)
        return outcome

    def take_worker(self) -> ChildProcess:
        while self.idle:
            worker = self.idle.pop()
            if worker.poll() is None:
                return worker
            worker.stop()
        return own_process("serve_conversions", self.memory)

    def retire(self) -> None:
        while self.idle:
            self.idle.pop().stop()


# ---------------------------------------------------------------------------------------------------------------------
# Page views
#
# Shows what a request asks for of a page: a section, an outline, passages, exact matches or the next part.
# ---------------------------------------------------------------------------------------------------------------------

MORE_MATCHES = "\n\n[More matches: raise max_chars.]"
FROM_FULL_PAGE = "From outside the main content (full_page=true)."
BESIDE_CHARS = 2_000  # the most that is shown from outside the main content, for a query
NO_MATCH_CHARS = 3_000  # the longest outline that is shown when no passage matches
SECTION_LIST_CHARS = 800  # the longest list of sections under a cut page or under passages
LINE_RANGE = re.compile(r"L(?P<first>\d{1,9})(?:C\d+)?(?:-L?(?P<last>\d{1,9})(?:C\d+)?)?")
# The ways in which a title can hold a name, the strictest first.
EXACT_TITLES = (
    r"(?:[\d.]+ )?{name}$",  # 2.1 Install
    r"(?:[^(]*, )?{name}(?![\w.+#-]| \w)",  # -S<string>, or split_part (text)
)
LOOSE_TITLES = (
    r"(?i:(?:[\d.]+ )?{name})$",
    r"[^(]*[.:]{name}(?: ?\(|$)|[^(]* {name}\(",  # itertools.groupby(...), or class Path(...)
    r"(?i:(?:[^(]*[ .:])?{name}) ?\(",
)
SYMBOLIC_NAME = re.compile(r"-|\W*$|\w+[+#]")  # -S is not -s, and C++ is not C


# --- Choosing the part ---


def title_tests(name: str) -> Iterator[Callable[[str], object]]:
    is_symbolic = SYMBOLIC_NAME.match(name)
    escaped = re.escape(name)
    for pattern in EXACT_TITLES if is_symbolic else EXACT_TITLES + LOOSE_TITLES:
        yield re.compile(pattern.format(name=escaped)).match
    if is_symbolic:
        yield lambda title: name in re.split(r"[ (),]", title)
    else:
        # Scripts without spaces match anywhere in a title.
        words = folded(name) if name.isascii() else folded(name).strip()
        joined = slug(name)
        yield lambda title: slug(title) == joined
        yield lambda title: words in folded(title)


def matching_sections(document: Document, sections: list[Section], name: str) -> list[Section]:
    """The section that has the name as its id, and those that pass the strictest test that any passes."""
    name = without_links(name).lstrip("# ").strip("`*…").removesuffix("()")
    found = [each for each in sections if each.start == document.anchors.get(name)]
    for test in title_tests(name):
        if titled := [each for each in sections if test(each.title)]:
            if not titled[0].level:  # an index has groupby(), and the definition is itertools.groupby(...)
                found += [each for each in sections if f".{name}(" in each.title]
            found += titled
            break
    return list({each.start: each for each in found}.values())


def find_sections(document: Document, name: str) -> list[Section]:
    """The sections with a name, the likeliest first. The name may be a path, like Install > Linux."""
    terms = [term for term in document.bare_terms if not document.entries_at(term.start)]
    # Rows come last, as a row that names a term is often only an index to it.
    sections = [*document.headings, *terms, *document.entries]
    *parents, last = name.split(" > ")
    if any(each.title == name for each in sections):
        parents = []
        last = name
    for title in parents[-3:]:
        for parent in matching_sections(document, sections, title)[:1]:
            sections = [each for each in sections if parent.start < each.start < parent.end]
    if found := matching_sections(document, sections, last):
        return found
    titles = {each.title for each in sections[:2000]}
    nearest = "; ".join(difflib.get_close_matches(last[:40], titles, n=8, cutoff=0))
    advice = f"The nearest are: {nearest}. Or" if nearest else "The page has no headings:"
    raise Failure(f'No section matches "{clip(one_line(name), 80)}". {advice} use find or query.')


def section_part(document: Document, section: Section, start: int) -> Part:
    """The part that a section covers. A title with no text of its own takes the section that follows it."""
    following = last_begun(document.headings, section.end)
    if following and following.start >= section.start and document.is_bare(section.start, section.end):
        return Part(document, start, following.end)
    return Part(document, start, section.end)


def select_section(document: Document, request: ReadRequest) -> tuple[Part, str]:
    """The section that is asked for, and a line that names it. Of several with the name, the offset picks one."""
    found = find_sections(document, request.section)
    around = (each for each in found if is_shown(request.offset, [section_part(document, each, each.start)]))
    section = next(around, found[0])
    note = f"Section: {clip(section.title, 50)}"
    others = [each.start for each in found if not section.holds(each.start)]
    if others:
        offsets = " or ".join(f"offset={start}" for start in others[:4])
        note += f" (one of {len(others) + 1}; for others add {offsets})"
    return section_part(document, section, section.start), note


def select_lines(document: Document, numbers: Match) -> tuple[Part, str]:
    first, last = sorted(map(int, numbers.groups(default=numbers["first"])))
    starts = document.line_starts
    total = len(starts) - 1
    if not 1 <= first <= total:
        raise Failure(f"The URL asks for line {first}, but the file has {total:,} lines.")
    last = min(last, total)
    lines = Part(document, starts[first - 1], starts[last])
    return lines, f"Lines {first}-{last} of {total:,}"


def anchor_offset(document: Document, fragment: str) -> int | None:
    """Where a fragment points: to an id, or else to the heading from which a site would make that fragment."""
    for name in (fragment, unquote(fragment), fragment.partition("&")[0]):
        if name in document.anchors:
            return document.anchors[name]
    wanted = slug(unquote(fragment))
    seen: Counter[str] = Counter()
    for heading in document.headings:
        name = slug(heading.title)
        if wanted == f"{name}{seen[name] or ''}":  # a repeated title gets a number
            return heading.start
        seen[name] += 1
    return None


def select_fragment(document: Document, fragment: str) -> tuple[Part, str]:
    if document.is_file and (numbers := LINE_RANGE.fullmatch(fragment)):
        return select_lines(document, numbers)
    page = document.whole()
    start = anchor_offset(document, fragment)
    if start is None or start >= page.end:
        name = clip(escape_line(fragment), 40)
        return page, f"#{name} names nothing here, so this is the whole page; try find or section."
    first_text = page.end - len(document.text[start:].lstrip())
    start = document.line_at(first_text).start
    around = filter(None, (*document.entries_at(start), last_begun(document.headings, start)))
    section = max(around, key=start_of, default=Section("the top", start, page.end))
    note = f"Section: {clip(section.title, 50)} (from the URL's #fragment; drop it for the whole page)"
    return section_part(document, section, start), note


def has_place(document: Document, request: ReadRequest) -> bool:
    """Whether the section or the fragment that is asked for, if any, is there."""
    if request.fragment:
        return document.is_file or anchor_offset(document, request.fragment) is not None
    with suppress(Failure):
        return not request.section or bool(find_sections(document, request.section))
    return False


def select_paragraphs(part: Part, paragraph_range: str) -> Part:
    first, last = paragraph_numbers(paragraph_range)
    paragraphs = list(islice(part.paragraphs(), last or first))
    if first > len(paragraphs):
        raise Failure(f"paragraph_range starts at {first}, but there are only {len(paragraphs)} paragraphs.")
    end = paragraphs[-1].end if last else part.end
    return part.between(paragraphs[first - 1].start, end)


def select_part(document: Document, request: ReadRequest) -> tuple[Part, str]:
    """The part of the page that the request is about, and a line that says which it is."""
    part = document.whole()
    note = ""
    if request.section:
        part, note = select_section(document, request)
    elif request.fragment:
        part, note = select_fragment(document, request.fragment)
    if request.paragraph_range:
        part = select_paragraphs(part, request.paragraph_range)
    # We never give out an offset that lies before the part, so such an offset counts from the part's start.
    start = request.offset if request.offset >= part.start else part.start + request.offset
    if request.offset and start >= part.end:
        raise Failure(f"offset={request.offset} is past the end, which is at {part.end}.")
    return part.between(start, part.end), note


# --- Showing it: the fixed text is written and measured first, and the page's text gets the rest ---


def outline_line(heading: Section) -> str:
    size = heading.end - heading.start
    hashes = "#" * heading.level
    return f"\n{hashes} {heading.title} ({size:,})"


def outline_view(part: Part, budget: int) -> str:
    headings = part.headings()
    if not headings:
        return f"[No headings, in {part.end - part.start:,} characters.]"
    opening = "Sections, with sizes in characters:"
    hint = "\n[Cut: {} of {} headings. Continue with read_headings, offset={}.]"
    budget -= len(opening + hint.format(len(headings), len(headings), part.end))
    shown = first_that_fit(headings, budget, lambda heading: len(outline_line(heading)))
    text = opening + "".join(map(outline_line, shown))
    if len(shown) < len(headings):
        text += hint.format(len(shown), len(headings), headings[len(shown)].start)
    return text


def section_list(label: str, headings: list[Section], budget: int) -> str:
    """A line with as many headings as fit, the highest first."""
    frame = f"\n[{label}, for section=: {{}}]"
    by_level = sorted(headings, key=attrgetter("level"))
    shown = first_that_fit(
        by_level, min(budget, SECTION_LIST_CHARS) - len(frame), lambda heading: spaced_size(heading.title)
    )
    titles = [heading.title for heading in sorted(shown, key=start_of)]
    if len(shown) < len(headings):
        titles.append("…")
    return frame.format("; ".join(titles)) if shown else ""


def text_view(part: Part, budget: int, *, is_first: bool) -> str:
    if part.cut(budget) is part:
        return part.text()
    hint = "\n\n[Cut at character {0:,} of {1:,}. Continue with offset={0}, or ask with query.]"
    budget -= len(hint.format(part.end, part.end))
    ahead = ""
    if is_first:
        share = min(SECTION_LIST_CHARS, budget // 4)
        rest = part.between(part.cut(budget - share).end, part.end)
        ahead = section_list("Sections ahead", rest.headings(), share)
    shown = part.cut(budget - len(ahead))
    return shown.text() + hint.format(shown.end, part.end) + ahead


def show_passages(parts: Iterable[Part]) -> str:
    return "\n\n".join(part.labelled() for part in parts)


def is_shown(offset: int, parts: list[Part]) -> bool:
    return any(part.start <= offset < part.end for part in parts)


def other_sections(scope: Part, shown: list[Part], budget: int) -> str:
    """The headings that the passages leave out. They lead to the next call, and are the answer to some questions."""
    headings = [heading for heading in scope.headings() if not is_shown(heading.start, shown)]
    return section_list("Other sections", headings, budget)


def passages_view(part: Part, query: str, budget: int) -> str:
    """The passages that best answer the query, in page order. A short text comes whole."""
    if part.cut(min(budget - MAX_LINE_CHARS, WHOLE_CHARS)) is part:
        return part.labelled()
    ranked = rank_passages(query, passages_in([part]))
    if not ranked:
        advice = "No passage matches the query; try other words, or a section. "
        return advice + outline_view(part, min(budget - len(advice), NO_MATCH_CHARS))
    chosen = choose_passages(ranked, query, budget - len(MORE_MATCHES))
    text = show_passages(part.between(each.start, each.end) for each in chosen)
    if not all(is_shown(each.start, chosen) for each in ranked):
        text += MORE_MATCHES
    return text + other_sections(part, chosen, budget - len(text))


# --- Exact matches ---

CONTEXT_CHARS = 400  # the most text that is shown on each side of a match
AFTER_CHARS = 50  # the least text that is shown after a match, outside tables


def mask_markup(match: Match) -> str:
    """Overwrite a piece of markup with filler, and leave only what a person would see of it."""
    if match["ticks"]:
        seen = match["code"].replace("\\|", f"{FILLER}|")  # a table's cell escapes the pipes in code
    elif match["opening"]:
        seen = UNSEEN_MARKUP.sub(mask_markup, match["label"])
    else:
        seen = match["escaped"] or ""
    before = len(match["ticks"] or match["opening"] or "\\")
    return (FILLER * before + seen).ljust(len(match[0]), FILLER)


def places_of(needle: str, text: str) -> list[int]:
    """Where a text holds another, across filler and line ends. Case counts only if the needle has a capital."""
    if needle == needle.lower():
        # İ is the one letter whose small form is longer, which would shift the offsets.
        text = text.replace("İ", "i").lower()
    # The even pieces are kept, and the odd ones are passed over.
    pieces = re.split(r"(\0+|(?<=\s)\s+)", text.replace("’", "'"))
    starts = list(accumulate(map(len, pieces), initial=0))[::2]
    kept_starts = list(accumulate(map(len, pieces[::2]), initial=0))
    kept = re.sub(r"[^\S ]", " ", "".join(pieces[::2]))
    needle = " ".join(needle.replace("’", "'").split())
    places = []
    at = kept.find(needle)
    while at >= 0:
        index = bisect_right(kept_starts, at) - 1
        places.append(starts[index] + at - kept_starts[index])
        at = kept.find(needle, at + len(needle))
    return places


def context_of(match: Part) -> Part:
    """The match's paragraph. A row stands alone, and a term comes with its definition."""
    document = match.document
    start = document.line_at(match.start).start
    entry = last_begun(document.entries, match.start)
    if document.columns or document.text.startswith("|", start):
        end = document.line_at(match.end - 1).end
    elif entry and entry.start == start:
        end = entry.end
    elif document.is_preformatted(match.end + AFTER_CHARS):  # there a sentence runs over several lines
        gap = BLANK_LINES.search(document.text, match.end + AFTER_CHARS, match.end + CONTEXT_CHARS)
        end = gap.end() if gap else min(match.end + CONTEXT_CHARS, len(document.text))
    else:
        end = document.line_at(match.end + AFTER_CHARS).end
    if match.start - start > CONTEXT_CHARS:
        start = match.start - CONTEXT_CHARS // 4
    end = Part(document, match.end, max(end, match.end)).cut(CONTEXT_CHARS).end
    heading = last_begun(document.headings, end - 1)
    if heading and heading.start >= match.end:  # the next section is about something else
        end = heading.start
    return Part(document, start, end)


def with_line_numbers(part: Part) -> str:
    if not part.document.is_file:
        return part.labelled()
    starts = part.document.line_starts
    first = bisect_right(starts, part.start)
    last = bisect_right(starts, part.end - 1)
    if first == last:
        return part.labelled(f"line {first}")
    return part.labelled(f"lines {first}-{last}")


def matches_in(part: Part, original: Document, needle: str) -> list[int]:
    """The offsets of a text as people see it. In a file, or if there are none, also as it is written in the source."""
    if original.is_markdown:
        seen = original.rewritten(UNSEEN_MARKUP, mask_markup)
    else:
        seen = JSON_ESCAPE.sub(mask_escape, original.text)
    places = set(places_of(needle, seen[part.start : part.end]))
    if seen != original.text and (original.is_file or not places):
        places.update(places_of(needle, original.text[part.start : part.end]))
    return sorted(part.start + place for place in places)


def match_excerpts(part: Part, places: list[int], length: int) -> Iterator[tuple[int, Part]]:
    """The matches in their contexts, none shown twice. Each comes with the index of the first match in it."""
    index = 0
    start = part.start
    while index < len(places):
        place = places[index]
        wide = context_of(part.between(place, place + length))
        start = max(min(start, place), wide.start)
        context = part.between(start, wide.end)
        yield index, context
        index = max(index + 1, bisect_right(places, context.end - length))
        start = context.end


def matches_view(part: Part, original: Document, needle: str, place: str, budget: int) -> str:
    places = matches_in(part, original, needle)
    total = len(places)
    if not total:
        name = clip(escape_line(needle), 40)
        return f'[0 matches for "{name}" in {place}. A capital makes case count; query matches by words.]'
    hint = "[{} of {} matches. Continue with offset={}.]"
    budget -= len(hint.format(total, total, part.end))
    text = ""
    for index, context in match_excerpts(part, places, len(needle)):
        excerpt = with_line_numbers(context) + "\n\n"
        if len(text) + len(excerpt) <= budget:
            text += excerpt
        elif index:
            return text + hint.format(index, total, places[index])
        else:  # the first match is shown, however small the room
            narrow = part.between(places[0], places[0] + len(needle) + AFTER_CHARS)
            text = clip(with_line_numbers(narrow), budget - 2) + "\n\n"
            if total > 1:
                return text + hint.format(1, total, places[1])
    return f"{text}[{total} of {total} matches.]"


# --- The reply ---


def fact_line(label: str, text: str, most: int = 100) -> str:
    if not text:
        return ""
    shown = clip(escape_line(text[: most + 1]), most)
    return f"{label}: {shown}"


def with_notes(text: str, notes: Iterable[str]) -> str:
    return join_filled("\n\n", text, "\n".join(f"[{note}]" for note in notes))


def page_header(page: Page, note: str, budget: int) -> str:
    facts = page.facts
    next_page = link_target(facts.next_page)
    if len(next_page) > budget // 4:  # half an address is of no use
        next_page = "raise max_chars"
    author = fact_line("Author", facts.author)
    published = fact_line("Published", facts.published)
    lines = [
        fact_line("Title", facts.title or "(none)", 200),
        f"URL: {page.url}",
        join_filled(" | ", f"Reader: {page.reader}", author, published),
        fact_line("Price", facts.price),
        next_page and f"Next page: {next_page}",
        fact_line("Warning", page.warning, 300),
        note,
    ]
    shows = [partial(clip, line) for line in lines if line]
    return "\n".join(share_fairly(shows, budget - len(shows)))


def page_body(part: Part, request: ReadRequest, place: str, budget: int) -> str:
    original = part.document
    if not request.links:
        part = replace(part, document=original.unlinked)
    if request.read_headings:
        return outline_view(part, budget)
    if request.needle:
        return matches_view(part, original, request.needle, place, budget)
    if request.query:
        return passages_view(part, request.query, budget)
    return text_view(part, budget, is_first=not request.offset)


def lacks_what_is_sought(page: Page, request: ReadRequest) -> bool:
    """Whether a request for the whole page looks for text, or for a word, that is not in it."""
    whole = page.document.whole()
    if request.section or request.paragraph_range or request.read_headings:
        return False
    if request.needle:
        return not matches_in(whole, page.document, request.needle)
    return bool(request.query and absent_words(request.query, [whole]))


def beside_main_content(full_page: Page, words: list[str], budget: int) -> str:
    """The best passage of the full page for each of the words that its main content lacks."""
    passages = passages_in([full_page.document.whole()])
    bests = {best: word for word in words[:4] for best in rank_passages(word, passages)[:1]}
    share = budget // (len(bests) + 1)
    texts = [best_piece(best, word, len(best.text()) - share).text() for best, word in bests.items()]
    return "\n\n".join(["", f"[{FROM_FULL_PAGE}]", *texts]) if texts else ""


def show_page(page: Page, request: ReadRequest, budget: int, frame: str = "{}") -> str:
    """A reply that fits the budget: the header, then the view within the frame, then what was not found."""
    part, note = select_part(page.document, request)
    if request.find and request.query:
        note = join_filled("\n", note, "query is ignored, as find is given.")
    place = "the page's text"
    if part != page.document.whole():
        place = "this part of the page"
    elif page.has_more and not page.in_full:
        place = "the main content"
    absent = []
    beside = ""
    if request.query and not request.needle:
        absent = absent_words(request.query, [part])
    if page.in_full and absent:
        nowhere = absent_words(request.query, [part, page.in_full.document.whole()])
        elsewhere = [word for word in absent if word not in nowhere]
        beside = beside_main_content(page.in_full, elsewhere, min(BESIDE_CHARS, budget // 4))
        absent = nowhere
    notes = absence_notes(place, absent)
    header = page_header(page, note, budget // 2) + "\n\n"
    budget -= len(header + with_notes(frame.format(beside + " "), notes)) - 1
    body = clip(page_body(part, request, place, budget), budget)
    return header + with_notes(frame.format(body + beside), notes)


# ---------------------------------------------------------------------------------------------------------------------
# Documents
#
# A page's text with its headings, code and tables, its passages, and their ranking for a query.
# ---------------------------------------------------------------------------------------------------------------------

FENCE_LINE = re.compile(
    r"""^ (?P<margin>[ \t>]{0,40}+) (?P<bullets>(?:(?:[-*+]|\d{1,9}[.)])[ ]){0,6})
        (?P<mark>`{3,100}+(?=[^`\n]*+$)|~{3,100}+) (?P<label>.*)""",
    re.M | re.X,
)
HEADING_LINE = re.compile(
    r"""^(?: [ ]{0,3} (?:\d{1,9}\.[ ])? (?P<hashes>\#{1,6}) [ \t]++ (?P<title>\S.*)
           | (?<![^\n]\n) (?P<underlined>[^\s|>`~].{0,300}+) \n (?P<rule>={3,}+|-{3,}+) [ \r]*+$ )""",
    re.M | re.X,
)
NUMBERED_HEADING = re.compile(
    r"""\n\r?\n (?P<title> (?:\d\d?|Appendix[ ][A-Z]|[A-Z](?=\.\d)) (?P<subsection>(?:\.\d\d?){0,5}) \.?
        [ ]{1,9} [^\W\da-z].{0,80} ) (?<![.,:;\r]) (?=\r?\n)""",
    re.X,
)
# A paragraph that is one name, or that begins with one in bold, with the further forms of that term below it.
TERM_LINE = re.compile(
    r"(?<=\n\n)(?P<bold>\*\*)?(?P<name>(?(bold)[^*\n]++|\S++))(?(bold).*+)\n\n(?:\*\*(?P=name).*+\n\n)*+"
)
TITLE_MARKUP = re.compile(r"\\(\W|_)|\*\*|[`¶]| #++\s*+$")
UNDERLINE_LEVELS = {"=": 1, "-": 2}
BLANK_LINES = re.compile(r"\n(?:[ \t\r]*+\n)++")
PIPE_TABLE = re.compile(r"^(?P<head>\|.{0,2000}+\n\|[-:| ]{1,2000}+\n)(?:\|.*+\n?)*+", re.M)
CUT_MARKS = ("\n\n", "\n\r\n", "\n", ". ", "。", " ")  # where text may be cut, the best first
# An escape, a code span, or a link. No part of it runs past the start of the next, which keeps the search linear.
INLINE_MARKUP = re.compile(
    r"""(?=[\\`!\[])  # a quick test of the first character, which halves the time
      (?: \\(?P<escaped>[!-/:-@\[-`{-~])
        | (?<!`)(?P<ticks>`{1,9})(?!`) (?P<code>[^\n]{1,999}?) (?<!`)(?P=ticks)(?!`)
        | (?P<opening>!?\[) (?P<label>(?:[^\[\]\\\n]++ | \\. | \[(?:[^\[\]\\\n]++ | \\.)*+\])*+)
          \]\( (?P<target>(?:[^()\n]++ | \([^()\n]*+\))*+) \) )""",
    re.X,
)
UNSEEN_MARKUP = re.compile(rf"{INLINE_MARKUP.pattern} | (?P<emphasis>(?<!\s)\*++ | \*++(?!\s) | ~~)", re.X)
JSON_ESCAPE = re.compile(r"""\\["\\/]|(?:\\u[dD][89abAB][0-9a-fA-F]{2})?\\u[0-9a-fA-F]{4}""")
# Markup that is not to be shown is overwritten with this and not cut out, so that offsets hold with links and without.
FILLER = "\0"
PASSAGE_CHARS = 700
SHORTEST_PASSAGE_CHARS = 150
LEAD_IN_CHARS = 80  # a shorter paragraph, like a term or "For example:", goes with the one after it
# A list, a table, code, a term or indented text belongs to the paragraph that introduces it.
INTRODUCED_BLOCK = re.compile(r"[ \t]*+(?:[-*+•o] |\d{1,3}[.)] |\||```|~~~|\*\*.*\*\*\n)|  (?! )")
LEADS_ON = re.compile(r"(?::|\n\n|--- \|\n)\Z")  # a passage that ends so may introduce the next one

start_of = attrgetter("start")


Span = tuple[int, int]


@dataclass(frozen=True)
class Facts:
    """What a page states about itself, as plain text."""

    title: str = ""
    author: str = ""
    published: str = ""
    price: str = ""
    next_page: str = ""
    is_paid: bool = False


@dataclass(slots=True)
class Section:
    """A heading with all that is under it, or, at level 0, a term with its definition."""

    title: str
    start: int
    end: int
    level: int = 0
    parent: Section | None = None

    def holds(self, offset: int) -> bool:
        return self.start <= offset < self.end


def mask_link(match: Match) -> str:
    """Overwrite a link's markup and target, or a whole image, with filler. A formula like E[X](t) is no link."""
    if not re.search(r"[/:#.]", match["target"] or ""):
        return match[0]
    label = INLINE_MARKUP.sub(mask_link, match["label"]) if match["opening"] == "[" else ""
    return (FILLER + label).ljust(len(match[0]), FILLER)


def mask_escape(match: Match) -> str:
    character: str = json.loads(f'"{match[0]}"')
    return character.ljust(len(match[0]), FILLER)


def without_links(markdown: str) -> str:
    return INLINE_MARKUP.sub(mask_link, markdown).replace(FILLER, "")


def heading_level(match: Match) -> int:
    if hashes := match["hashes"]:
        return len(hashes)
    return UNDERLINE_LEVELS[match["rule"][0]]


def heading_title(match: Match) -> str:
    markdown = match["title"] or match["underlined"]
    text = TITLE_MARKUP.sub(r"\1", without_links(markdown[:1000]))
    return clip(one_line(text), 120)


def closes_fence(line: Match, opening: Match) -> bool:
    """Whether a line that looks like a fence ends the block that another began."""
    if line["bullets"] or line["label"].strip():
        return False
    indent = opening["margin"] + opening["bullets"]
    margin = line["margin"]
    if margin.count(">") != indent.count(">") or len(margin) > len(indent) + 3:
        return False
    return line["mark"].startswith(opening["mark"])


@dataclass(frozen=True, slots=True)
class Fence:
    """A block of code, with the lines that reopen and close it around a cut. An unclosed one ends past the text."""

    start: int
    end: int
    opening: str
    closing: str


def fence_from(line: Match, end: int) -> Fence:
    margin, bullets, mark, label = line.groups()
    bare = margin + " " * len(bullets) + mark
    return Fence(line.start(), end, opening=bare + label[:20].rstrip(), closing=bare)


def last_break(text: str, start: int, stop: int) -> int:
    """The best place for a cut in the last two thirds of a stretch."""
    earliest = start + (stop - start) // 3
    for mark in CUT_MARKS:
        at = text.rfind(mark, earliest, stop)
        if at >= 0:
            return at + len(mark)
    return stop


def last_begun(items: Sequence[T], offset: int) -> T | None:
    index = bisect_right(items, offset, key=start_of)
    return items[index - 1] if index else None


@dataclass(frozen=True, eq=False)
class Document:
    """A page's text, with the landmarks that views need. Offsets count characters from its start."""

    text: str
    is_markdown: bool = True
    is_file: bool = False  # the text is unaltered, so its line numbers hold
    columns: str = ""  # the header row of a CSV file
    anchors: Mapping[str, int] = field(default_factory=dict)
    entries: Sequence[Section] = ()

    @computed_once
    def fences(self) -> list[Fence]:
        fences = []
        opening = None
        has_marks = "```" in self.text or "~~~" in self.text  # a long search in vain would hold up every thread
        for line in FENCE_LINE.finditer(self.text) if self.is_markdown and has_marks else ():
            if not opening:
                opening = line
            elif closes_fence(line, opening):
                fences.append(fence_from(opening, line.end()))
                opening = None
        if opening:
            fences.append(fence_from(opening, len(self.text) + 1))
        return fences

    @computed_once
    def headings(self) -> list[Section]:
        headings: list[Section] = []
        parent = None
        marked = self.marked_headings()
        numbered = self.numbered_headings()
        if len(numbered) <= max(len(marked), 2):  # then they are more likely figures in a program's output
            numbered = []
        for start, level, title in sorted(marked + numbered):
            while parent and parent.level >= level:
                parent.end = start
                parent = parent.parent
            parent = Section(title, start, len(self.text), level, parent)
            headings.append(parent)
        return headings

    def marked_headings(self) -> list[tuple[int, int, str]]:
        """The offset, level and title of each of Markdown's headings."""
        lines = HEADING_LINE.finditer(self.text) if self.is_markdown else ()
        marked = (line for line in lines if not self.is_preformatted(line.start()))
        return [(line.start(), heading_level(line), heading_title(line)) for line in marked]

    def numbered_headings(self) -> list[tuple[int, int, str]]:
        """The offset, level and title of preformatted lines like "5.2 Ping". With no subsection, they are a list."""
        lines = [line for line in NUMBERED_HEADING.finditer(self.text) if self.is_preformatted(line.start("title"))]
        if not any(line["subsection"] for line in lines):
            return []
        return [(line.start("title"), 2 + line["subsection"].count("."), one_line(line["title"])) for line in lines]

    def is_preformatted(self, offset: int) -> bool:
        return not self.is_markdown or bool(self.fence_at(offset))

    @computed_once
    def bare_terms(self) -> list[Section]:
        """Definitions under a plain or bold line. Such a line is a term if an anchor or a table's row has its name."""
        names = {*self.anchors, *(entry.title for entry in self.entries)}
        lines = [line for line in TERM_LINE.finditer(self.text) if line["name"] in names]
        ends = sorted([*map(re.Match.start, lines), *map(start_of, self.headings), len(self.text)])
        return [Section(line["name"], line.start(), ends[bisect_right(ends, line.start())]) for line in lines]

    @computed_once
    def line_starts(self) -> list[int]:
        """The offset of each line, and at the end the length of the text."""
        lines = io.StringIO(self.text, newline="")
        return list(accumulate(map(len, lines), initial=0))

    @computed_once
    def tables(self) -> list[Match]:
        return list(PIPE_TABLE.finditer(self.text))

    @computed_once
    def unlinked(self) -> Document:
        return replace(self, text=self.rewritten(INLINE_MARKUP, mask_link))

    def whole(self) -> Part:
        return Part(self, 0, len(self.text))

    def rewritten(self, pattern: re.Pattern[str], rewrite: Callable[[Match], str]) -> str:
        """The text with a substitution made wherever it is Markdown and not a block of code."""

        def outside_code(match: Match) -> str:
            return match[0] if self.fence_at(match.start()) else rewrite(match)

        return pattern.sub(outside_code, self.text) if self.is_markdown else self.text

    def line_at(self, offset: int) -> Part:
        index = bisect_right(self.line_starts, min(offset, len(self.text) - 1))
        return Part(self, self.line_starts[index - 1], self.line_starts[index])

    def fence_at(self, offset: int) -> Fence | None:
        """The fence that a cut at this offset would split."""
        fence = last_begun(self.fences, offset - 1)
        return fence if fence and offset < fence.end else None

    def entries_at(self, offset: int) -> list[Section]:
        """The definitions that hold an offset, the outermost first."""
        entries: list[Section] = []
        entry = last_begun(self.entries, offset)
        while entry:
            if offset < entry.end:
                entries.insert(0, entry)
            entry = entry.parent
        return entries

    def table_head(self, offset: int) -> str:
        """The header of the table in whose midst a row starts."""
        if not self.text.startswith("|", offset):
            return self.columns if offset > self.text.find(self.columns.strip()) else ""
        index = bisect_right(self.tables, offset, key=re.Match.end)
        is_inside = index < len(self.tables) and self.tables[index].end("head") <= offset
        return self.shown(self.tables[index]["head"]) if is_inside else ""

    def shown(self, text: str) -> str:
        return text.replace(FILLER, "") if self.is_markdown else text

    def reach(self, start: int, size: int) -> int:
        """The offset at which `size` characters have been shown, not counting filler. It advances by at least one."""
        size = max(size, 1)
        if not self.is_markdown or FILLER not in self.text[start : start + size]:
            return start + size
        shown = re.compile(rf"(?:\0*+[^\0]){{0,{size}}}+\0*+").match(self.text, start)
        return shown.end() if shown else start

    def is_bare(self, start: int, end: int) -> bool:
        """Whether there is only one line, like a heading with no text."""
        return "\n" not in self.text[start:end].strip()

    @computed_once
    def passages(self) -> dict[Span, str]:
        """The searchable text of each passage, by its span. No passage runs across a heading or a term."""
        starts = {section.start for section in chain(self.headings, self.entries)}
        passages = {}
        for start, end in pairwise(sorted({0, *starts, len(self.text)})):
            for part in Part(self, start, end).split():
                passages[part.start, part.end] = part.searchable()
        return passages

    @computed_once
    def unit_starts(self) -> list[int]:
        """The offsets of the paragraphs that begin a new thought, and the length of the text."""
        starts = [0]
        for before, paragraph in pairwise(self.whole().paragraphs()):
            is_announced = before.shown().rstrip().endswith((":", "**"))
            if not is_announced and not INTRODUCED_BLOCK.match(self.text, paragraph.start):
                starts.append(paragraph.start)
        return [*starts, len(self.text)]


@dataclass(frozen=True, slots=True)
class Part:
    """A stretch of a document."""

    document: Document
    start: int
    end: int

    def between(self, start: int, end: int) -> Part:
        """The overlap of this part with another stretch."""
        return Part(self.document, max(start, self.start), min(end, self.end))

    def headings(self) -> list[Section]:
        return [each for each in self.document.headings if self.start <= each.start < self.end]

    def paragraphs(self) -> Iterator[Part]:
        start = self.start
        for gap in BLANK_LINES.finditer(self.document.text, self.start, self.end):
            if not self.document.fence_at(gap.start()):
                if gap.start() > start:
                    yield self.between(start, gap.end())
                start = gap.end()
        if self.document.text[start : self.end].strip():
            yield self.between(start, self.end)

    def shown(self) -> str:
        return self.document.shown(self.document.text[self.start : self.end])

    def text(self) -> str:
        """The part as Markdown. A block of code that one of its ends cuts through is opened or closed again."""
        document = self.document
        text = self.shown()
        if fence := document.fence_at(self.start):
            text = f"{fence.opening}\n{text}"
        if fence := document.fence_at(self.end):
            text = text.removesuffix("\n") + f"\n{fence.closing}"
        return text.rstrip() if document.is_markdown else text

    def cut(self, budget: int) -> Part:
        """As much of its beginning as fits, ending between blocks, or else lines, sentences or words."""
        document = self.document
        start = self.start
        if document.reach(start, budget) >= self.end and len(self.text()) <= budget:
            return self
        if fence := document.fence_at(start):
            budget -= len(fence.opening) + 1
        stop = min(self.end, document.reach(start, budget))
        if fence := document.fence_at(stop):
            fits_next_time = fence.end - fence.start <= budget
            if fence.start > start and (fits_next_time or stop - fence.start < SHORTEST_PASSAGE_CHARS):
                return self.between(start, fence.start)
            stop = max(start + 1, stop - len(fence.closing) - 1)
        stop = last_break(document.text, start, stop)
        heading = last_begun(document.headings, stop - 1)
        if heading and heading.start > start and document.is_bare(heading.start, stop):
            stop = heading.start  # a heading goes with its text
        return self.between(start, stop)

    def pieces(self, size: int) -> Iterator[Part]:
        rest = self
        while rest.start < rest.end:
            piece = rest.cut(size)
            yield piece
            rest = rest.between(piece.end, rest.end)

    def split(self) -> Iterator[Part]:
        """Divide the part into passages: short paragraphs are joined, and long ones are cut into even pieces."""
        start = size = 0
        for paragraph in self.paragraphs():
            if not size:
                start = paragraph.start
            added = len(paragraph.shown())
            size += added
            if size <= PASSAGE_CHARS and paragraph.end == self.end:
                yield self.between(start, paragraph.end)
            elif paragraph.end == self.end or (size > SHORTEST_PASSAGE_CHARS and added > LEAD_IN_CHARS):
                even_size = size / math.ceil(size / PASSAGE_CHARS)
                # The slack lets a piece end at a sentence.
                yield from self.between(start, paragraph.end).pieces(int(even_size * 1.2))
                size = 0

    def completed(self, most: float) -> Part:
        """The passage with the rest of its section, definition, list, table or code, if that fits in `most`."""
        document, start, end = self.document, self.start, self.end
        starts = document.unit_starts
        unit = Part(document, starts[bisect_right(starts, start) - 1], starts[bisect_left(starts, end)])
        heading = last_begun(document.headings, start)
        for around in (heading, *document.entries_at(start), unit, document.fence_at(start)):
            if around and around.end - around.start <= most:
                return document.whole().between(around.start, max(around.end, end))
        if LEADS_ON.search(self.shown()):
            end = unit.between(end, unit.end).cut(PASSAGE_CHARS).end
        return Part(document, start, end)

    def searchable(self) -> str:
        """Its words, with those of the heading, the terms and the table header that it stands under."""
        heading = last_begun(self.document.headings, self.start)
        titles = [section.title for section in (heading, *self.terms_above()) if section]
        text = JSON_ESCAPE.sub(mask_escape, self.shown()).replace(FILLER, "")
        return folded(" ".join([*titles, self.document.table_head(self.start), text]))

    def terms_above(self) -> list[Section]:
        return [entry for entry in self.document.entries_at(self.start) if entry.start < self.start]

    def path(self) -> str:
        """The headings that it stands under, and the term or the page of a PDF that it is in."""
        titles: list[str] = []
        heading = last_begun(self.document.headings, self.start)
        while heading and len(titles) < 3:
            titles.insert(0, clip(heading.title, 35 if titles else 70))
            heading = heading.parent
        path = " > ".join(titles)
        terms = [clip(term.title, 35) for term in self.terms_above()[:2] if term.title[:30] not in path]
        return join_filled(" > ", path, *terms)

    def labelled(self, lines: str = "") -> str:
        """The text under a label that marks the gap before it, and says where in the page it is."""
        label = join_filled(" | ", self.path(), lines, f"offset={self.start}")
        table_head = self.document.table_head(self.start)
        return f"[… {label}]\n{table_head}{self.text()}".rstrip()


# --- Ranking ---

# Punctuation, rather than \W, which would split Hindi and Thai words at their vowel signs.
PUNCTUATION = re.compile(r"[\s!-/:-@\[-`{-~\xa1-\xbf\u060c\u061b\u061f\u0964\u2000-\u206f\u3000-\u3004\u3008-\u301f]+")
ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f]")
QUERY_WORD = re.compile(
    r"""(?P<ideographs>[\u3040-\u9fff]+) | (?P<unspaced>[\u0e00-\u109f\u1780-\u17ff]+) | (?P<abjad>[\u0590-\u08ff]+)
      | [^ \u3040-\u9fff\u0e00-\u109f\u1780-\u17ff]+""",
    re.X,
)
MAX_QUERY_GRAMS = 400  # each n-gram costs a pass over the page
MAX_CANDIDATES = 60
SATURATION = 0.9  # this is BM25's k1, and LENGTH_PENALTY is its b
LENGTH_PENALTY = 0.75
FEWEST_TEXTS = 20  # with fewer passages than this, no word is known to be common
WORD_SHARE = 0.6  # any text shares a few n-grams with any query, so a word counts only if this much of it is there

# An answer often stands next to the words asked for, so a passage gets these shares of its neighbours' scores.
SHARE_OF_PREVIOUS = 0.3
SHARE_OF_NEXT = 0.2
LEAD_BONUS = 0.3  # a share of the best score, for a match at the very start, where a page gives its main facts
LEAD_BONUS_CHARS = 4_000  # the offset at which half of that bonus is left
LATER_HIT_FACTOR = 0.94  # each hit of a search counts this much less than the one above it
WEAKEST_SHARE = 0.4  # the share of the best score that a passage needs
WEAKEST_SHARE_STEP = 0.005  # what is added to that share for each place down the ranking
WHOLE_CHARS = 5_000  # the longest page, section, list or code that comes whole with the best passage
WHOLE_SHARE = 0.7  # the largest share of a small reply that the best passage may take
SHORT_HIT_CHARS = 3_000  # the longest top hit that is given whole

# The words that only frame a question, in English and German. In other languages, BM25 discounts them as common.
QUESTION_WORDS = word_set("""
    a about all an and any are as at be been by can could did do does don for from get has have how i if in into is it
    its list many me much my not of on or s should t tell than that the their there these they this to us use used using
    was we were what when where which who whom whose why will with would you your
    auf bei das dem den der des die ein eine einem einen einer es fur gibt hat ich im ist kann man mit nach oder sich
    sind und von wann war warum welche welchem welchen welcher welches wer werden wie wird wo wurde wurden zu""")
SPACED_WORD = re.compile(r"[^\s,;/'’\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef]+")
WORD_ENDING = re.compile(r"(?<=\w{4})\w{1,3}$|(?<=\w{3})(?:s|\w?ings?)$")

Word = list[str]  # a word's character n-grams, which match its inflections and compounds with no dictionary


def folded(text: str) -> str:
    """Text as it is compared: without case, accents or punctuation, and with a space around every word."""
    chunks = re.findall(r"(?s).{1,500}", text)  # normalizing a long run of accents at once takes quadratic time
    decomposed = "".join(unicodedata.normalize("NFKD", chunk) for chunk in chunks)
    letters = ACCENTS.sub("", decomposed).casefold()
    return f" {PUNCTUATION.sub(' ', letters).strip()} "


def slug(text: str) -> str:
    """What is left of a title in the fragments that sites make of it."""
    return folded(text).replace(" ", "")


def character_ngrams(text: str, size: int) -> list[str]:
    starts = range(len(text) - size + 1)
    return [text[at : at + size] for at in starts] or [text]


def query_words(query: str) -> Iterator[Word]:
    words = folded(query).split()
    telling = [word for word in words if word not in QUESTION_WORDS]
    for match in QUERY_WORD.finditer(" ".join(telling or words)):
        if match["ideographs"]:  # where words have no spaces between them, any run of characters may be one
            yield from ([pair, pair, *pair] for pair in character_ngrams(match[0], 2))
        elif match["unspaced"]:
            yield from (character_ngrams(run, 3) for run in character_ngrams(match[0], 4))
        else:
            size = 3 if match["abjad"] else 4  # Arabic and Hebrew write no vowels, so their words are shorter
            yield character_ngrams(f" {match[0]} ", size)[:30]


def bm25(words: list[Word], texts: list[str]) -> list[float]:
    """The score of each text by Okapi BM25, with the words' n-grams as its terms."""
    lengths = list(map(len, texts))
    mean = sum(lengths) / max(len(texts), 1)
    norms = [SATURATION * (1 - LENGTH_PENALTY + LENGTH_PENALTY * length / mean) for length in lengths]
    population = max(len(texts), FEWEST_TEXTS)
    word_sizes = {gram: len(word) for word in words for gram in word}
    scores = [0.0] * len(texts)
    for gram, word_size in word_sizes.items():
        counts = list(map(str.count, texts, repeat(gram)))
        holders = len(texts) - counts.count(0)
        rarity = math.log((population + 1) / (holders + 0.5))
        weight = rarity / math.sqrt(word_size)  # otherwise a long word would outweigh a rare one
        for index, times in enumerate(counts):
            if times:
                scores[index] += weight * times / (times + norms[index])
    return scores


def has_word(text: str, word: Word) -> bool:
    """A short word has few n-grams, so its start is enough: "logs" is in "log"."""
    return word[0] in text if len(word) <= 3 else sum(gram in text for gram in word) > len(word) * WORD_SHARE


def shares_a_word(words: list[Word], texts: Iterable[str]) -> bool:
    return any(has_word(text, word) for text in texts for word in words)


def scores_in_context(scores: list[float], parts: Iterable[Part]) -> Iterator[float]:
    """Each passage's score, raised by its neighbours', by a place near the page's start, and by the search's order."""
    bonus = max(scores) * LEAD_BONUS
    pages = groupby(zip(parts, scores, strict=True), key=lambda pair: pair[0].document)
    for order, (_, pairs) in enumerate(pages):
        passages, own = zip(*pairs, strict=True)
        for passage, previous, score, following in zip(passages, [0, *own], own, [*own[1:], 0], strict=False):
            if score:
                score += bonus / (1 + passage.start / LEAD_BONUS_CHARS)
            yield (score + previous * SHARE_OF_PREVIOUS + following * SHARE_OF_NEXT) * LATER_HIT_FACTOR**order


def rank_passages(query: str, passages: Mapping[str, Part]) -> list[Part]:
    """The passages that match a query, the best first."""
    words = first_that_fit(query_words(query), MAX_QUERY_GRAMS, len)
    texts = list(passages)
    if not shares_a_word(words, texts):
        return []
    scores = scores_in_context(bm25(words, texts), passages.values())
    best = nlargest(MAX_CANDIDATES, zip(scores, texts, strict=True))
    top_score, _ = best[0]
    return [
        passages[text]
        for place, (score, text) in enumerate(best)
        if score > top_score * (WEAKEST_SHARE + place * WEAKEST_SHARE_STEP)
    ]


def passages_in(scopes: Iterable[Part]) -> dict[str, Part]:
    """Each passage under its searchable text, so that one that is repeated, even on another page, counts once."""
    passages: dict[str, Part] = {}
    for scope in scopes:
        texts = scope.document.unlinked.passages
        for start, end in texts:
            if start < scope.end and end > scope.start:
                part = scope.between(start, end)
                passages.setdefault(texts.get((part.start, part.end)) or part.searchable(), part)
    return passages


def absent_words(query: str, scopes: list[Part]) -> list[str]:
    """The telling words of a query that no scope has, with any ending or as part of another word."""
    texts = passages_in(scopes)
    absent = []
    for word in dict.fromkeys(SPACED_WORD.findall(query)):
        letters = folded(word).strip()
        stem = WORD_ENDING.sub("", letters)
        if letters not in QUESTION_WORDS and not any(stem in text for text in texts):
            absent.append(word.strip('.?!:()"“”'))
    return absent


def absence_notes(place: str, words: list[str]) -> list[str]:
    return [f"Not in {place}: {clip(escape_line(', '.join(words)), 80)}."] if words else []


def best_piece(passage: Part, query: str, excess: int) -> Part:
    """The passage, or its best piece if it is too long by `excess` characters."""
    if excess <= 0:
        return passage
    room = len(passage.text()) - excess
    pieces = list(passage.pieces(max(20, room * 2 // 3)))
    best = rank_passages(query, {piece.searchable(): piece for piece in pieces}) or pieces
    return best[0]


def choose_passages(ranked: list[Part], query: str, budget: int, measure: Callable[[str], int] = len) -> list[Part]:
    """The passages that fit. The better one is, the more of what belongs with it comes along."""

    @cache
    def cost(part: Part) -> int:
        return measure(f"\n\n{part.labelled()}")

    chosen: list[Part] = []
    most = min(WHOLE_CHARS, budget * WHOLE_SHARE)
    best = best_piece(ranked[0], query, cost(ranked[0]) - budget)
    for place, part in enumerate([best, *ranked[1:]]):
        for form in (part.completed(most / (1 + place / 2)), part):
            wider = merge_touching([*chosen, form])
            if sum(map(cost, wider)) <= budget:
                chosen = wider
                break
    return chosen


def merge_touching(parts: Iterable[Part]) -> list[Part]:
    """Each document's parts in their order, with those that touch made one."""
    result: list[Part] = []
    for part in sorted(parts, key=lambda part: (id(part.document), part.start)):
        if result and part.document is result[-1].document and part.start <= result[-1].end:
            before = result.pop()
            part = Part(part.document, before.start, max(before.end, part.end))
        result.append(part)
    return result


# ---------------------------------------------------------------------------------------------------------------------
# Converters
#
# Turns a download into a page, or refuses what only looks like one.
# ---------------------------------------------------------------------------------------------------------------------

BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# Browsers read these labels as larger character sets, or know them by names that Python doesn't.
CHARSET_ALIASES = {
    "ascii": "cp1252",
    "big5": "big5hkscs",
    "euc_kr": "cp949",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "iso-8859-8-i": "iso8859-8",
    "iso8859-1": "cp1252",
    "iso8859-11": "cp874",
    "iso8859-9": "cp1254",
    "shift_jis": "cp932",
    "tis-620": "cp874",
    "utf-16": "utf-16-le",
    "windows-31j": "cp932",
    "windows-874": "cp874",
    "windows-949": "cp949",
    "x-gbk": "gb18030",
    "x-mac-cyrillic": "mac-cyrillic",
    "x-sjis": "cp932",
}
WEB_CHARSET = re.compile(
    r"utf-8|utf-16-..|cp(?:125\d|866|874|932|949)|iso8859-\d+|koi8-.|gb18030|big5hkscs|euc_jp|iso2022_jp|mac-\w+"
)
HEADER_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w:.-]+)""")
MARKUP_CHARSET = re.compile(
    r"""<!--.*?(?:-->|\Z) | <(?: meta\s(?![^>]{0,500}\bname\s*=)[^>]{0,500}?charset | \?xml\s[^>]{0,99}?encoding )
        \s*+=\s*+["']?\s*+([\w:.-]+)""",
    re.I | re.S | re.X,
)
FEW_LOST_CHARACTERS = 3  # a page in the wrong charset is still read if it loses this many, or one in 500
HTML_START = re.compile(r"\s*+(?:<(?:\?xml|!--)[^>]*+>\s*+)*+<(?:!doctype html|html|head|body)", re.I)
MARKDOWN_PATH = re.compile(r"\.(?:md|markdown|mdx)$|\bllms[\w-]*\.txt$", re.I)
TEXT_PATH = re.compile(
    r"\.(?:c|cc|cfg|cjs|conf|cpp|cs|css|csv|diff|go|h|hpp|ini|ipynb|java|js|json|jsonl|jsx|kt|lock|log|lua|markdown|md"
    r"|mdx|mjs|nix|patch|py|pyi|rb|rs|rst|sh|sql|swift|tex|toml|ts|tsv|tsx|txt|xml|yaml|yml|zig)(?:\.gz)?$",
    re.I,
)
MAX_PAYWALL_TEASER_CHARS = 4_000  # a longer page that is marked as paid is nearly always given whole
CSV_CELL = re.compile(r"\w[^,;\t]*")
DOCUMENT_PATH = re.compile(r"\.(?:docx?|xlsx?|pptx?|od[tsp]|rtf|epub)$", re.I)
# NULs and tag characters, which models read and people don't see.
UNSEEN_CHARACTERS = re.compile("[\0\U000e0000-\U000e007f]+")


def web_charset(label: str) -> str:
    with suppress(LookupError, ValueError):
        name = codecs.lookup(CHARSET_ALIASES.get(label.lower(), label)).name
        name = CHARSET_ALIASES.get(name, name)
        if WEB_CHARSET.fullmatch(name):
            return name
    return ""


@dataclass(frozen=True)
class Page:
    url: str
    reader: str
    document: Document
    facts: Facts = field(default_factory=Facts)
    omitted: frozenset[str] = frozenset()  # the ids of text outside the main content
    warning: str = ""  # it is shown in the header of every reply
    doubt: str = ""  # why this may not be the page that was asked for
    refresh: str = ""  # the URL that it sends the reader on to
    is_second_hand: bool = False  # others made the Markdown, so the page's ids and terms are lost
    html: Download | None = None  # the download from which its main content was selected
    in_full: Page | None = None  # the full page, where this lacks something that a request seeks
    # The offsets that replies have given out for this reading of the page.
    given_offsets: set[int] = field(default_factory=set)

    @property
    def has_more(self) -> bool:
        """Whether the full page may have text that this lacks."""
        return self.is_second_hand or self.html is not None

    def memory(self) -> int:
        """The bytes that it takes, once views have added their landmarks and their copies of the text."""
        document = self.document
        names = [self.url, *vars(self.facts).values(), *self.omitted, *document.anchors]
        names += [entry.title for entry in document.entries]
        copies = [document.text] * 3
        landmarks = document.text.count("\n") + len(names)
        source_bytes = len(self.html.body) if self.html else 0
        return sum(map(sys.getsizeof, names + copies)) + 200 * landmarks + source_bytes


def with_warning(page: Page, warning: str) -> Page:
    return replace(page, warning=join_filled(" ", page.warning, warning))


@dataclass(frozen=True)
class Download:
    """A downloaded file, as a converter takes it."""

    url: str
    reader: str
    content_type: str
    body: bytes
    full_page: bool = False

    @property
    def file_name(self) -> str:
        path = self.url.partition("?")[0].rstrip("/")
        return unquote(path.rpartition("/")[2])

    def charsets(self) -> Iterator[str]:
        """The charsets that its BOM, its header and its markup declare, in the order in which browsers trust them."""
        yield from (name for bom, name in BOMS.items() if self.body.startswith(bom))
        yield from map(web_charset, HEADER_CHARSET.findall(self.content_type))
        if re.search("html|xml|^$", self.content_type):
            start = self.body[:65536].decode("latin-1")
            labels = (match[1] for match in MARKUP_CHARSET.finditer(start))
            names = map(web_charset, islice(filter(None, labels), 5))
            # Markup that could be read as ASCII is not UTF-16.
            yield from (name for name in names if "utf-16" not in name)

    @computed_once
    def charset(self) -> str:
        return next(filter(None, self.charsets()), "")

    def text(self, most: int | None = None) -> str:
        return self.body[:most].decode(self.charset or "utf-8", "replace")

    def page(self, document: Document, facts: Facts, **more: Any) -> Page:
        """Make the page. If it states no title, it gets its first heading, or else its file's name."""
        if not facts.title:
            titles = (heading.title for heading in document.headings if document.is_markdown)
            facts = replace(facts, title=next(titles, self.file_name))
        page = Page(self.url, self.reader, document, facts, **more)
        if facts.is_paid and len(document.text) < MAX_PAYWALL_TEASER_CHARS:
            return with_warning(page, "The page says that it is not free to read, so this may be only its start.")
        return page


# --- What only looks like a page ---


@dataclass(frozen=True)
class StandIn:
    """What sites show in place of a page. It is known by a whole title, or by a phrase in its few words."""

    name: str
    title: str
    phrase: str
    most_chars: int = 500  # a longer page with such a title is an article on the subject

    def is_title(self, title: str) -> bool:
        return bool(re.fullmatch(rf"\W*+(?:{self.title})\W*", title, re.I))


SHELL_CHARS = 40
SHORT_PAGE_CHARS = 1_500  # the longest browser check or sign-in form
NEXT_TO_NO_TEXT_BYTES = 220  # counted in UTF-8, as a Chinese character says about as much as three letters
FEWEST_SITE_LINKS = 8  # a page with fewer has none of its site's navigation
WALL_SIGNS = {
    "a sign-in form": r"<input[^<>]*\btype=\W?password",
    "a browser check": r"(?i)<script[^<>]*(?:challenge(?!-platform/scripts)|captcha)",
}
STAND_INS = (
    StandIn(
        "a browser check",
        r"just a moment|attention required|(?:robot|security|bot) check|are you (?:a robot|human)"
        r"|making sure you.re not a bot|checking your browser",
        r"checking (?:if the site|your browser)|verif\w+ (?:that )?you are (?:a )?human|unusual traffic from"
        r"|(?:complete|solve) the (?:captcha|security check)|enable javascript and cookies",
        most_chars=SHORT_PAGE_CHARS,
    ),
    StandIn(
        "an error page",
        r"(?:error\W*)?(?:(?:40[0-5]|410|429|50[0-4])\W*)?(?:(?:page |file )?not found|forbidden|access denied"
        r"|bad gateway|service (?:temporarily )?unavailable|internal server error|too many requests|(?<=40[34]))",
        r"\bpage (?:you.{3,30})?(?:could not|cannot|can't|was not) (?:be )?found",
    ),
    StandIn(
        "an empty shell that needs JavaScript",
        r"loading(?:\W+please wait)?|please wait|redirecting|wird geladen|chargement|cargando|загрузка|加载中",
        r"(?:please|need to|must) (?:enable|turn on) javascript|without javascript enabled"
        r"|javascript (?:is (?:required|disabled|not available)|must be enabled)",
        most_chars=SHELL_CHARS,  # guides to loading have this title too
    ),
)
MENTION_CHARS = 400  # a longer page with such a phrase only mentions it
SUSPECT_CHARS = 20_000  # no stand-in is longer, even with its links


def stand_in_for(page: Page, text: str, leniency: int) -> StandIn | None:
    """The stand-in that a page seems to be. `leniency` multiplies the length up to which a title decides that."""
    titles = re.split(r" [|·–-] ", page.facts.title[:200])
    titles.append(text[:200].partition("\n")[0])
    for stand_in in STAND_INS:
        if len(text) < stand_in.most_chars * leniency and any(map(stand_in.is_title, titles)):
            return stand_in
        if len(text) < MENTION_CHARS and re.search(stand_in.phrase, text, re.I):
            return stand_in
    return None


def require_content(page: Page, leniency: int = 1) -> Page:
    if len(page.document.text) > SUSPECT_CHARS:
        return page
    text = without_links(page.document.text).strip()
    if not re.search(r"\w", text):
        raise Failure("the page is blank, or a script may fill it in; full_page=true shows any navigation")
    if stand_in := stand_in_for(page, text, leniency):
        raise Failure(f"the site gave {stand_in.name} instead of the content")
    return page


def require_no_wall(html: str, text: str, hidden_chars: int) -> str:
    """Refuse a sign-in form or a browser check, by signs that hold in any language. Gives any doubt that remains."""
    if len(text) > SHORT_PAGE_CHARS:
        return ""
    is_tiny = len(text.encode()) < NEXT_TO_NO_TEXT_BYTES
    walls = [name for name, sign in WALL_SIGNS.items() if re.search(sign, html)]
    if walls and len(re.findall(r"<a\s", html)) < FEWEST_SITE_LINKS:
        if is_tiny or "noindex" in html:
            raise Failure(f"the site gave {walls[0]} instead of the content")
        return f"it looks like {walls[0]}"
    if "<script" in html and (is_tiny or hidden_chars > max(3 * len(text), SHORT_PAGE_CHARS)):
        return "it shows little text until its scripts have run"
    return ""


def require_legible(download: Download, document: Document) -> str:
    """Refuse text that was decoded wrongly. If only a few characters were lost, give a warning."""
    lost = document.text.count("\ufffd")
    if not lost or "\ufffd".encode() in download.body:
        return ""
    cause = "declares no charset and is not UTF-8"
    if download.charset:
        cause = f"is not in the charset that it declares ({download.charset})"
    if lost > max(FEW_LOST_CHARACTERS, len(document.text) // 500):
        raise Failure(f"the page {cause}, so its text can't be read; try another source")
    return f"The page {cause}; \ufffd stands for what was lost."


# --- HTML and text ---


def html_page(download: Download) -> Page:
    html = download.text()
    if re.match(r"\s*[\[{]", html) and parse_json(html) is not None:
        return text_page(download)  # it is JSON that the server labelled as HTML
    conversion = convert_html(html, download.url, full_page=download.full_page)
    document = conversion.document
    if conversion.refresh:
        return download.page(document, conversion.facts, refresh=conversion.refresh)
    page = require_content(download.page(document, conversion.facts, warning=require_legible(download, document)))
    doubt = require_no_wall(html, without_links(document.text[:SUSPECT_CHARS]), conversion.hidden_chars)
    return replace(page, omitted=conversion.omitted, doubt=doubt, html=None if download.full_page else download)


def header_row(table: str) -> str:
    """The first line that has most of the columns. A title may stand above it."""
    lines = table[:9000].splitlines()[:9]
    widths = [len(CSV_CELL.findall(line)) for line in lines]
    for line, width in zip(lines, widths, strict=True):
        if width * 2 > max(widths):
            return clip(line, 1000) + "\n"
    return ""


def text_page(download: Download) -> Page:
    """Make a page of a text file, unaltered."""
    text = download.text()
    if not text.strip():
        raise Failure("the page is blank")
    if "markdown" in download.content_type or MARKDOWN_PATH.search(download.file_name):
        document = Document(re.sub(r"\r(?!\n)", "\n", text), is_file=True)
    else:
        is_table = re.search(
            r"^text/(?:csv|tab-sep)|\.[ct]sv(?:\.gz)?$", f"{download.content_type} {download.file_name}", re.I
        )
        columns = header_row(text) if is_table else ""
        document = Document(text, is_markdown=False, is_file=True, columns=columns)
    return download.page(document, Facts(), warning=require_legible(download, document))


def is_binary(start: str) -> bool:
    """Whether the start of a file has too many control characters to be text."""
    controls = len(re.findall("[\0-\x06]", start))
    return controls > max(1, len(start) // 100)


def binary_failure(content_type: str) -> Failure:
    return Failure(f"this is a binary file ({clip(content_type, 60) or 'of no stated type'}), not text")


# --- Markdown that others made of a page ---

FRONT_MATTER = re.compile(r"--- *+\n(?=[\w-]++:)(?:(?!---)[\w \t-].*+\n)++---[ \t]*+(?:\n|\Z)")
FRONT_MATTER_FIELD = re.compile(r"^(\w++): *+(.*)", re.M)
LINK_DEFINITION = re.compile(r"^(?P<name> {0,3}\[(?!\^)[^\]\n]{1,200}\]: *+)(?P<target>\S++)$", re.M)
SKIP_LINK = re.compile(r"^(?: *+\[[^\[\]\n]*+\]\(#[^()\n]*+\))++ *+\n", re.M)
PAGE_NUMBER = re.compile(r"(?:[?&](?:page|paged|pg)=|/page[/-]?)(?P<number>\d{1,5})(?!\w)")
DOUBTED_LINK_SHARE = 0.13  # an outside reader's page with more in bare links is usually mostly navigation
# An outside reader hides the site's status, and a false alarm only starts the next tier, so we suspect longer pages.
OUTSIDE_LENIENCY = 6
RAW_BYTES = re.compile(r"%PDF-|.{0,99}(?:[\x01-\x06]|\ufffd.{0,9}\ufffd)")
UNCONVERTED = re.compile(r"""<\?xml|<rss|<feed|[\[{]\s*+["{]|# .*+\s++## Metadata\n""")


def without_unseen_characters(markdown: str) -> str:
    return UNSEEN_CHARACTERS.sub("", re.sub(r"\r\n?", "\n", markdown)).strip("\n")


def take_front_matter(markdown: str) -> tuple[str, Facts]:
    front = FRONT_MATTER.match(markdown)
    if not front:
        return markdown, Facts()
    stated: dict[str, str] = defaultdict(str)
    for name, value in FRONT_MATTER_FIELD.findall(front[0]):
        stated[name.lower()] = value.strip("\"' ")
    date = short_date(stated["date"] or stated["published"])
    facts = Facts(stated["title"], stated["author"], date, stated["price"])
    return markdown[front.end() :], facts


def take_json_ld(markdown: str) -> tuple[str, Facts]:
    """Split off the last fence, if it holds the page's JSON-LD. Cloudflare's converter puts one script on each line."""
    before, opening, rest = markdown.rpartition("```json\n")
    code, _, after = rest.partition("\n```")
    is_example = after.strip() or before.rstrip().endswith(":")
    if not opening or is_example or not re.search(r'schema\.org|"@type": ?"[A-Z]\w+"', code):
        return markdown, Facts()
    scripts = [code] if parse_json(code) else code.splitlines()
    return before, json_ld_facts(scripts)


def with_absolute_target(match: Match, locate: Callable[[str], str]) -> str:
    """Make a link's target absolute. A link that leads to no other page becomes its label."""
    if not match["target"]:
        return match[0]
    before = match.string[match.start() - 1 : match.start()]
    if before.isalnum() and mask_link(match) == match[0]:  # this is code, like handlers[name](event)
        return match[0]
    opening = match["opening"]
    label = INLINE_MARKUP.sub(partial(with_absolute_target, locate=locate), match["label"])
    target = re.split(" [\"']", match["target"])[0].strip(" <>")
    if re.match("#|javascript:|data:", target, re.I):
        return label if opening == "[" else ""
    url = link_target(locate(target) or target)
    return f"{opening}{label}]({url})"


def with_absolute_links(markdown: str, locate: Callable[[str], str]) -> str:
    """Make all the links absolute. `locate` gives the URL for a link's target."""

    def definition(match: Match) -> str:
        name, target = match.groups()
        return name + (locate(target) or target)

    markdown = Document(markdown).rewritten(INLINE_MARKUP, partial(with_absolute_target, locate=locate))
    return Document(markdown).rewritten(LINK_DEFINITION, definition)


def page_number(url: str) -> tuple[str, int]:
    """The address that the pages of a series share, and this page's number."""
    series = PAGE_NUMBER.sub("", url.partition("#")[0]).rstrip("/")
    match = PAGE_NUMBER.search(url)
    return series, int(match["number"]) if match else 1


def linked_next_page(markdown: str, url: str) -> str:
    """A link to this address with the next page number. It stands in for rel=next, which Markdown loses."""
    series, current = page_number(url)
    targets = re.findall(r"\]\((http[^()\s]++)\)", markdown)
    for target in filter(PAGE_NUMBER.search, targets):
        if page_number(target) == (series, current + 1):
            return str(target)
    return ""


def is_bare_link(line: str) -> bool:
    """Whether a line has links, and no words beside them. A table's row is data."""
    if "](" not in line or line.startswith("|"):
        return False
    return not re.search(r"[^\W\d_]", INLINE_MARKUP.sub(lambda markup: "" if markup["opening"] else markup[0], line))


def is_no_text(line: str) -> bool:
    """Whether a line is blank or only links. A heading counts as text even if it is a link."""
    if line.startswith("#"):
        return False
    return not line.strip() or is_bare_link(line)


def without_link_runs(markdown: str) -> str:
    """Drop the menus before and after the text. Links that a last heading or a colon introduces stay."""
    lines = list(dropwhile(is_no_text, markdown.split("\n")))
    if not lines:
        return markdown.strip()
    end = len(lines)
    while is_no_text(lines[end - 1]):
        end -= 1
    last = lines[end - 1].rstrip()
    if not last.startswith("#") and not last.endswith(":"):
        lines = lines[:end]
    return "\n".join(lines).rstrip()


def doubt_about(markdown: str) -> str:
    if RAW_BYTES.match(markdown) or UNCONVERTED.match(markdown):
        return "it gave a file that is better converted here"
    bare_links = filter(is_bare_link, markdown.splitlines())
    if sum(map(len, bare_links)) > len(markdown) * DOUBTED_LINK_SHARE:
        return "its page is largely links"
    prose = without_links(markdown[:SUSPECT_CHARS])
    return "its page is very short" if len(prose) < SHORT_PAGE_CHARS else ""


def tidied_page(download: Download, markdown: str, stated: Facts, *, has_json_ld: bool = True) -> Page:
    """Make a page of Markdown that others wrote, without its front matter, skip links and menus."""
    markdown, front = take_front_matter(without_unseen_characters(markdown))
    markdown, described = take_json_ld(markdown) if has_json_ld else (markdown, Facts())
    markdown = Document(markdown).rewritten(SKIP_LINK, lambda _: "")
    links = markdown.count("](") + markdown.count("]:")
    if links * len(download.url) > expansion_limit(download.body):
        raise Failure("its links expand to many times its size; try another source")
    markdown = with_absolute_links(markdown, partial(absolute_url, download.url))
    next_page = linked_next_page(markdown, download.url)
    weakest_first = (Facts(next_page=next_page), described, front, stated)
    facts = Facts(**{name: value for each in weakest_first for name, value in vars(each).items() if value})
    markdown = without_link_runs(markdown)
    page = download.page(Document(markdown), facts, doubt=doubt_about(markdown), is_second_hand=True)
    leniency = 1 if download.reader == "local" else OUTSIDE_LENIENCY
    return require_content(page, leniency)


def offered_page(download: Download) -> Page:
    """The Markdown that a site sends in place of its HTML."""
    page = tidied_page(download, download.text(), Facts())
    return with_warning(page, require_legible(download, page.document))


# --- Documents, notebooks and feeds ---

SECTION_NUMBER = re.compile(r"^(?:Appendix |Chapter )?(?:(?:[A-Z]|\d+)(?:\.\d+)*+\.? ){1,2}")
EMPTY_ANCHOR = re.compile(r'<a (?:id|name)="(?P<name>[^"<>]++)"></a>')
FEED_ENTRIES = "(* | channel/*)[local-name()='item' or local-name()='entry']"
ENTRY_LINKS = (
    "*[local-name()='link'][not(@rel) or @rel='alternate']/@href",
    "*[local-name()='link'][text()]",
    "guid[not(@isPermaLink='false')][starts-with(normalize-space(), 'http')]",
)
ENCLOSURE = "enclosure/@url | *[@rel='enclosure']/@href"
# Feeds write an emoji as two halves of a UTF-16 pair, which XML forbids and libxml2 turns into broken text.
SURROGATE_REFERENCE = re.compile(r"&#(?:5529[6-9]|55[3-9]\d\d|5[67]\d{3}|x[dD][89a-fA-F][0-9a-fA-F]{2});")
MAX_FEED_ENTRIES = 5_000  # each entry costs a conversion of its own


def optional_module(name: str, kind: str, extra: str, package: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        advice = f"run uvx or uv run with `--with {package}`"
        raise Failure(f"this is {kind}, which needs the {extra} extra: {advice}") from None


def title_key(line: str) -> tuple[str, bool, bool]:
    """A key that matches a bookmark to its line. It ignores the section number, but not the marks of a sentence."""
    title = SECTION_NUMBER.sub("", line.strip())
    return slug(title), title[:1].islower(), title.endswith(".")


def with_bookmarks(text: str, bookmarks: list[tuple[int, str]]) -> str:
    """A page's text, with each bookmark as a heading in place of the line that it names, or else at the top."""
    lines = text.replace("\ufffe", "").splitlines()  # PDFium puts U+FFFE where it joined a word across two lines
    waiting = {title_key(title): (level, title) for level, title in bookmarks}
    written = []
    for line in lines:
        if waiting and title_key(line) in waiting:
            level, _ = waiting.pop(title_key(line))
            written.append(heading_line(level, line))
        elif line.strip():
            written.append(escape_line(line))
    unplaced = [heading_line(*bookmark) for bookmark in waiting.values()]
    return "\n".join(unplaced + written).replace("\n\n\n", "\n\n").strip()


def heading_line(level: int, title: str) -> str:
    hashes = "#" * min(level + 1, 6)
    return f"\n{hashes} {escape_line(title)}\n"


def pdf_document(texts: list[str], bookmarks: Mapping[int, list[tuple[int, str]]]) -> Document:
    """Join a PDF's pages. Its bookmarks become the headings, or if it has none, its page numbers do."""
    markdown = io.StringIO()
    anchors = {}
    entries = []
    for index, text in enumerate(texts):
        name = f"Page {index + 1}"
        mark = f"[{name}]" if bookmarks else f"## {name}"
        body = with_bookmarks(text, bookmarks.get(index, [])) or "(no text)"
        start = markdown.tell()
        markdown.write(f"{mark}\n\n{body}\n\n")
        anchors[f"page={index + 1}"] = start
        entries.append(Section(name, start, markdown.tell()))
    return Document(markdown.getvalue(), anchors=anchors, entries=entries)


def pdf_page(download: Download) -> Page:
    pdfium = optional_module("pypdfium2", "a PDF", "pdf", "pypdfium2")
    texts = []
    bookmarks = defaultdict(list)
    try:
        with closing(pdfium.PdfDocument(download.body)) as pdf:
            about = pdf.get_metadata_dict()
            for page in pdf:
                with closing(page):
                    texts.append(page.get_textpage().get_text_range())
            for bookmark in pdf.get_toc():
                if destination := bookmark.get_dest():
                    bookmarks[destination.get_index()].append((bookmark.level, bookmark.get_title()))
    except pdfium.PdfiumError as error:
        is_locked = error.err_code == pdfium.raw.FPDF_ERR_PASSWORD
        cause = "locked with a password" if is_locked else "damaged or cut off"
        raise Failure(f"the PDF is {cause}; look for another copy") from None
    facts = Facts(about["Title"] or download.file_name, about["Author"])
    return download.page(pdf_document(texts, bookmarks), facts, warning=require_pdf_text(texts))


def require_pdf_text(texts: list[str]) -> str:
    """Refuse a scan, and warn of pages with no text. A short line that pages share, but for its numbers, is a stamp."""
    pages_by_letters = Counter(re.sub(r"[\W\d]+", "", text) if len(text) < MAX_LABEL_CHARS else None for text in texts)
    stamped = sum(pages for letters, pages in pages_by_letters.items() if letters and pages > 1)
    empty = pages_by_letters[""] + stamped
    if empty == len(texts):
        raise Failure("the PDF has no text, as it is scanned images; it needs OCR, or look for another copy")
    return f"{empty} of {len(texts)} pages have no text. If they are scans, what they say is not here." if empty else ""


def document_with_anchors(markdown: str) -> Document:
    """Make a document whose anchors are the empty <a name> elements in its Markdown, which are removed."""
    marked = Document(markdown).rewritten(EMPTY_ANCHOR, lambda match: f"{FILLER}{match['name']}{FILLER}")
    pieces = marked.split(FILLER)
    texts = pieces[::2]
    names = pieces[1::2]
    anchors = dict(zip(names, accumulate(map(len, texts)), strict=False))
    return Document("".join(texts), anchors=anchors)


def office_page(download: Download) -> Page:
    anydoc = optional_module("anydoc", "a binary file, perhaps an office document", "documents", "firecrawl-anydoc")
    try:
        markdown = anydoc.to_markdown_bytes(download.body)
    except anydoc.ConvertError as error:
        cause = clip(one_line(str(error)), 100)
        raise Failure(f"this is a binary file, and no document that can be read ({cause})") from None
    if not markdown.strip():
        raise Failure("the document has no text")
    return download.page(document_with_anchors(without_unseen_characters(markdown)), Facts())


def cell_text(value: Json) -> str:
    """A notebook's text, which it keeps whole or as a list of lines, without terminal colours."""
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(value)).strip("\n")


def cell_blocks(cell: Json, language: str) -> Iterator[str]:
    source = cell_text(cell["source"])
    if cell["cell_type"] != "code":
        source = re.sub(r"data:[\w/+]++;base64,[\w+/=]++", "data:", source)
        yield Document(source).whole().text()  # this closes any fence that the cell left open
    elif source:
        yield fenced(source, language)
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        error = f"{output['ename']}: {output['evalue']}" if "ename" in output else ""
        text = cell_text(output.get("text") or data.get("text/plain") or error)
        rendered = cell_text(data.get("text/markdown", ""))
        if "text/html" in data and text[:1] in "<":  # the plain text is missing, or only names an object
            rendered = rendered or convert_html(cell_text(data["text/html"]), "", full_page=True).document.text
        if rendered:
            yield f"Output:\n\n{as_nested_post(rendered)}"
        elif text:
            yield f"Output:\n\n{fenced(text)}"
        else:
            yield f"[Output: {escape_line(', '.join(data))}]"


def notebook_page(download: Download) -> Page:
    notebook = parse_json(download.text())
    try:
        cells = notebook["nbformat"] and notebook["cells"]
        about = notebook["metadata"].get("language_info", {})
        language = re.sub(r"[^\w+#]", "", about.get("name", ""))
        blocks = [block for cell in cells for block in cell_blocks(cell, language)]
    except (AttributeError, LookupError, TypeError):  # it is JSON of some other kind
        return text_page(download)
    return download.page(Document(join_filled("\n\n", *blocks) or "The notebook is empty."), Facts())


def feed_field(element: Any, *names: str) -> Any:
    """The first of these children that has any text, whatever their namespace, or else an empty element."""
    for name in names:
        for child in element.iterfind("{*}" + name):
            if feed_text(child):
                return child
    return etree.Element("none")


def field_text(element: Any, *names: str) -> str:
    return feed_text(feed_field(element, *names))


def feed_text(element: Any) -> str:
    return "".join(element.itertext()).strip()


def feed_html(element: Any) -> str:
    """The content of a feed's element as HTML. RSS always holds HTML, and Atom holds text unless it says otherwise."""
    kind = element.get("type", "text" if "Atom" in element.tag else "html")
    if kind == "xhtml":
        return etree.tostring(element, encoding="unicode", with_tail=False)
    return escape_html(feed_text(element)) if kind == "text" else feed_text(element)


def feed_link(entry: Any, url: str, *paths: str) -> str:
    """The address at the first of these XPaths that has one."""
    references = filter(None, (entry.xpath(f"normalize-space({path})") for path in paths))
    return next((link_target(absolute_url(url, reference)) for reference in references), "")


def feed_entry(entry: Any, url: str) -> str:
    link = feed_link(entry, url, *ENTRY_LINKS)
    date = short_date(field_text(entry, "pubDate", "published", "updated", "date"))
    about = join_filled(", ", escape_line(date), link, feed_link(entry, url, ENCLOSURE))
    content = feed_field(entry, "encoded", "content", "description", "summary", "*/{*}description")
    body = convert_html(feed_html(content), link or url, full_page=True).document.text
    title = unescape(field_text(entry, "title")[:500])
    heading = f"## {escape_line(title) or '(no title)'}"
    return join_filled("\n\n", heading, about, as_nested_post(body))


def feed_page(download: Download) -> Page:
    parser = etree.XMLParser(encoding="utf-8", recover=True, resolve_entities=False, huge_tree=True)
    xml = SURROGATE_REFERENCE.sub("", download.text().lstrip())
    root = etree.fromstring(xml.encode(), parser)
    entries: Any = [] if root is None else root.xpath(FEED_ENTRIES)
    if not entries:
        return text_page(download)
    written = (feed_entry(entry, download.url) for entry in entries[:MAX_FEED_ENTRIES])
    texts = first_that_fit(written, expansion_limit(download.body), len)
    if len(texts) < len(entries):
        texts.append(f"[Cut: only the first {len(texts):,} of {len(entries):,} entries are here.]")
    document = Document("\n\n".join(texts))
    facts = Facts(field_text(root, "title", "channel/{*}title"))
    return download.page(document, facts, warning=require_legible(download, document))


def as_nested_post(markdown: str) -> str:
    """Lower a post's headings and close its fences, so that it can't pose as another post or swallow the next."""

    def lowered(match: Match) -> str:
        hashes = "#" * min(heading_level(match) + 2, 6)
        return f"{hashes} {match['title'] or match['underlined']}"

    markdown = Document(without_unseen_characters(markdown)).rewritten(HEADING_LINE, lowered)
    return Document(markdown).whole().text()


# --- Choosing one ---

Converter = Callable[[Download], Page]
MARKUP_EFFORT = 8  # a byte of a feed, a notebook or Markdown may cost as much as this many of plain text
DOCUMENT_START = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")
# The formats that are rendered as Markdown, by how they begin. With full_page they are shown unaltered.
RENDERED_FORMATS: dict[str, Converter] = {
    r"""\s*+\{\s*+"(?:cells|nbformat|metadata)"\s*+:""": notebook_page,
    r"\s*+(?:<[?!][^>]*+>[\s\]>]*+)*+<(?:rss|feed|rdf:RDF)\b": feed_page,
}


def converter_for(download: Download) -> Converter:
    """Choose a converter by how the download begins, and only then by its content type, which is often wrong."""
    label = download.content_type
    start = download.text(2000)
    if start.lstrip().startswith("%PDF-") or ("pdf" in label and "%PDF-" in start):
        return pdf_page
    if download.body.startswith(DOCUMENT_START):
        return office_page
    if not start.lstrip().startswith("<") and is_binary(start):
        raise binary_failure(label)
    for pattern, converter in RENDERED_FORMATS.items():
        if re.match(pattern, start):
            return text_page if download.full_page else converter
    if "html" in label or (HTML_START.match(start) and not re.search("text/|xml$", label)):
        return html_page
    is_file = download.full_page or TEXT_PATH.search(download.file_name)
    return offered_page if "markdown" in label and not is_file else text_page


def conversion_effort(download: Download, converter: Converter) -> float:
    """What a conversion may cost, in bytes of plain text that would take as long."""
    if converter in (pdf_page, office_page):
        return math.inf  # their libraries have no bound on time or memory
    if converter is text_page:
        return len(download.body)
    if converter is html_page:  # most bytes of a large page are scripts, which cost little
        return len(download.body) / 2 + 50 * download.body.count(b"<")
    return MARKUP_EFFORT * len(download.body)


# ---------------------------------------------------------------------------------------------------------------------
# Markdown
#
# Writes text, links and code as CommonMark, so that a stranger's text stays text.
# ---------------------------------------------------------------------------------------------------------------------

URL_ORIGIN = re.compile(r"https?://[^/?#]+")
PLAIN_PATH = re.compile(r"(?:/[\w%-][\w%.-]*+)++/?")
USABLE_ADDRESS = re.compile(r"(?i:https?|ftp|mailto):|[^:/]*+(?:/|$)")
LOOKS_INLINE = re.compile(
    r"""[\\`*_<&\]~](?:
        (?<=\\)(?![^\W_]|\s) | (?<=`) | (?<=\*)(?:(?<!\s\*)|(?!\s)) | (?<=_)(?<![^\W_]_)(?<!__)_*(?=\S) | (?<=~)(?=~)
        | (?<=<)(?=[A-Za-z/!?]) | (?<=&)(?=\#?\w{1,32};) | (?<=\])(?=\())""",
    re.X,
)
LOOKS_LIKE_BLOCK = re.compile(
    r"(?:\d{1,9}(?=[.)](?: |$))|(?=#{1,6}(?: |$)|>|[-+*](?: |$)|[-=_*|: ]+$(?<![|:])|[-|: ]{3,}$|\[[^\]]{1,999}\]:))"
)
UNSAFE_IN_URL = re.compile(r"[\s<>\\|`\x00-\x1f()]")
BALANCED_PARENTHESES = re.compile(r"[^()]*+(?:\([^()]*+\)[^()]*+)*+")


def absolute_url(base: str, reference: str) -> str:
    """The URL that a reference names, or nothing if it is malformed or is no address, like data: or javascript:."""
    url = reference.strip()
    if PLAIN_PATH.fullmatch(url) and (site := URL_ORIGIN.match(base)):
        url = site[0] + url  # this is the commonest kind of link, and urljoin costs ten times as much
    elif not url.startswith(("https://", "http://")):
        try:
            url = urljoin(base, re.sub(r"[\x00-\x1f]", "", url))
        except ValueError:
            return ""
    return url if len(url) <= MAX_URL_CHARS and USABLE_ADDRESS.match(url) else ""


def escape_inline(text: str) -> str:
    return LOOKS_INLINE.sub(lambda match: "\\" + "\\".join(match[0]), text)


def escape_block(line: str) -> str:
    match = LOOKS_LIKE_BLOCK.match(line)
    return f"{match[0]}\\{line[match.end() :]}" if match else line


def escape_line(text: str) -> str:
    """Any text as one line of Markdown that reads as that text."""
    return escape_block(escape_inline(one_line(text)))


def link_target(url: str) -> str:
    """A URL that can neither end a Markdown link nor break out of it."""
    if not UNSAFE_IN_URL.search(url):
        return url
    safe = "()" if BALANCED_PARENTHESES.fullmatch(url) else ""
    return UNSAFE_IN_URL.sub(lambda match: quote(match[0], safe=safe), url)


def backticks(code: str, least: int) -> str:
    """A run of backticks that the code does not hold."""
    longest = max(map(len, re.findall("`+", code)), default=0)
    return "`" * max(least, longest + 1)


def fenced(code: str, language: str = "") -> str:
    fence = backticks(code, 3)
    return f"{fence}{language}\n{code}\n{fence}"


# ---------------------------------------------------------------------------------------------------------------------
# HTML to Markdown
#
# A page is parsed into marked nodes, mended where its look depends on styles or scripts, pruned to its main content,
# and written out. Sizes count characters of text.
# ---------------------------------------------------------------------------------------------------------------------

SHORT_TEXT_CHARS = 300  # about a paragraph or two
MAX_WORD_CHARS = 8  # the longest element that is only a mark, a number or one word
MAX_LABEL_CHARS = 100  # the longest label or button
MAX_LINE_CHARS = 200  # the longest title, question or signature
MAX_BOX_CHARS = 1500  # the longest sidebar or note


# --- Marks: what an element's tag and attributes say that it is ---

BLOCK = 1 << 0
HEADING = 1 << 1
TITLE = 1 << 2
PRE = 1 << 3
TABLE = 1 << 4
CONTROL = 1 << 5
GRAPHIC = 1 << 6  # it shows something, though it has no text
MAIN = 1 << 7  # with MAIN, ARTICLE and STORY a page points out its own content
ARTICLE = 1 << 8
STORY = 1 << 9
CHROME = 1 << 10  # the site around the page
CONSENT = 1 << 11
CLUTTER = 1 << 12
LINKED_CLUTTER = 1 << 13  # clutter if it has links
SMALL_CLUTTER = 1 << 14  # clutter if it has little text
COMMENTS = 1 << 15
PROFILE = 1 << 16
HIDDEN = 1 << 17
REVEALED = 1 << 18  # if it is hidden, a click shows it
WIDGET = 1 << 19  # its text is for screen readers, or names a control
GUTTER = 1 << 20
FOOTNOTE = 1 << 21
CALLOUT = 1 << 22
CONTENTS = 1 << 23
TABS = 1 << 24
FORMULA = 1 << 25
CODE = 1 << 26
ADDED = 1 << 27  # ADDED and REMOVED mark the lines of a diff
REMOVED = 1 << 28
SIZELESS = 1 << 29  # its own text has a font size of 0, which does not hide the blocks within it
MAYBE_CLUTTER = 1 << 30  # what it holds decides whether it is clutter
REMARK = 1 << 31  # a parameter's type, which only a style sheet sets apart from its name
OWN_CONTENT = ARTICLE | STORY
SITE_WIDE = CHROME | CONSENT

# A sign is a <tag>, an [attribute], an [attribute=value], a whole .class, or one or two words of a class or an id.
SIGNS = {
    BLOCK: """
        <address> <article> <aside> <blockquote> <body> <caption> <center> <dd> <details> <dialog> <dir> <div> <dl>
        <dt> <fieldset> <figcaption> <figure> <footer> <form> <h1> <h2> <h3> <h4> <h5> <h6> <head> <header> <hgroup>
        <hr> <html> <legend> <li> <main> <menu> <nav> <noscript> <ol> <p> <pre> <section> <summary> <table> <tbody>
        <td> <textarea> <tfoot> <th> <thead> <tr> <ul> <xmp> [role=cell] [role=columnheader] [role=rowheader]""",
    HEADING: "<h1> <h2> <h3> <h4> <h5> <h6>",
    TITLE: "<h1>",
    PRE: "<pre> <textarea> <xmp>",
    TABLE: "<table>",
    GRAPHIC: "<audio> <br> <embed> <frame> <iframe> <img> <input> <math> <object> <svg> <video>",
    MAIN: "<main>",
    ARTICLE: "<article>",
    STORY: """
        [itemprop=articlebody] article-body article-content article-text articlebody blog-content entry-body
        entry-content entry-text post-body post-content post-text story-body story-content story-text""",
    CHROME: """
        <dialog> <footer> <nav> [role=alertdialog] [role=banner] [role=complementary] [role=contentinfo]
        [role=dialog] [role=listbox] [role=menu] [role=menubar] [role=navigation] [role=radiogroup] [role=search]
        [role=toolbar] [role=tooltip] footer modal""",
    CONSENT: "consent cookie cookies gdpr onetrust",
    CLUTTER: """
        advert advertisement bio breadcrumb breadcrumbs colophon copyright crumbs dialog facets flyout legal lightbox
        login masthead megamenu minicart newsletter offcanvas optin popover popup reactions respond sharing sidebar
        signup skip sponsored subscribe topbar""",
    LINKED_CLUTTER: """
        cross-sell more-stories most-read most-viewed mostread mostviewed nav next-post no-print noprint pager
        pagination popular prev-post read-next recently-viewed recirculation recommendations recommended related
        sidenav similar submenu subnav tagcloud teasers trending upsell upsells""",
    SMALL_CLUTTER: """
        actions ad ads announcement avatar bar btn button buttons chat controls credit credits cta drawer dropdown
        feedback filter filters likes menu navbar navigation print promo reading-time share social tags toc toolbar
        tools tooltip""",
    COMMENTS: "comentarios comment commentaires commentlist comments disqus kommentar kommentare reviews",
    PROFILE: "author poster postprofile profile user userinfo",
    HIDDEN: "[hidden] .d-none .hidden",
    REVEALED: """
        <body> <html> [hidden=until-found] [role=tabpanel] accordion answer collapse collapsible expandable faq
        mathml spoiler tab tabpanel tabs toggle""",
    WIDGET: """
        .copiable-anchor .copiable-link .headerlink .ltx_note_mark .ltx_tag_note .mw-editsection .screen-reader-only
        .screen-reader-text .shcb-language .sr-only .ttdeci .ttdef .ttdoc .ttname .visually-hidden .visuallyhidden
        copy-btn copy-button copy-code copybtn copybutton twoslash-popup""",
    GUTTER: """
        .ln .lnt blob-num crayon-nums gutter line-no line-num line-number line-numbers lineno linenodiv linenos
        linenum linenumber""",
    FOOTNOTE: """
        <d-footnote> [role=doc-endnote] [role=doc-endnotes] [role=doc-footnote] endnote endnotes footnote footnotes
        margin-note marginnote side-note sidenote sidenotes""",
    CALLOUT: """
        [role=doc-notice] [role=doc-tip] [role=note] admonition callout caution danger disclaimer infobox ingredients
        note recipe summary tip warning""",
    CONTENTS: "[role=doc-toc] of-contents toc toctree",
    TABS: "[role=tablist] .tab group-nav tab-buttons tab-labels tab-list tabbed-labels tablist tabs",
    FORMULA: """
        <math> <mjx-container> [type=math/tex] arithmatex katex latex math mathjax tex""",
    CODE: """
        <code> .code .fragment .mermaid .programlisting .whitespace-pre code-block codeblock crayon-pre source-code""",
    CONTROL: "<button> <noscript> [role=button]",
    MAYBE_CLUTTER: "<aside> <form> <header> [aria-hidden=true] author signature",
    REMARK: ".classifier",
    ADDED: "[data-diff=add] add added addition ins inserted",
    REMOVED: "[data-diff=remove] del deleted deletion remove removed",
}
STYLE_SIGNS = {
    HIDDEN: re.compile(r"(?:^|;)(?:display:none|visibility:hidden|left:-\d{4})"),
    SIZELESS: re.compile(r"font-size:0(?![.\d])"),
    CODE: re.compile(r"white-space:pre(?!-)|^(?=.*monospace).*white-space:pre"),
}
SIGN_ATTRIBUTES = word_set("aria-hidden class data-diff hidden itemprop role style type")
MAX_SIGN_CHARS = 300  # the rest of a longer attribute is not read
ONLY_LETTERS = re.sub(rb"[^a-z]", b" ", bytes(range(256)))
# Classes that tell a state, a style or a topic, not what the element is: has-sidebar, md:top-nav, tag-cookies.
DESCRIBING_CLASS = re.compile(
    r"[\[:/]|^(?:has|with|no|is|not|tag|category|format|tone|type)[-_]|-(?:with|has|no)-"
    r"|-(?:true|false|enabled|disabled)$"
)
SHOWN_ON_SOME_SCREEN = re.compile(r":(?:block|flex|grid|inline|table)|d-\w\w-")


def marks_by_sign() -> dict[str, int]:
    marks: Counter[str] = Counter()
    for mark, signs in SIGNS.items():
        marks.update(dict.fromkeys(signs.split(), mark))
    return marks


MARKS_BY_SIGN = marks_by_sign()
TAG_MARKS = {sign.strip("<>"): marks for sign, marks in MARKS_BY_SIGN.items() if sign.startswith("<")}
# The first word of each sign. Most classes have none of them, and checking that is far quicker than reading a class.
FIRST_WORDS = frozenset(re.findall(r"(?<!\S)\.?([a-z]+)", " ".join(MARKS_BY_SIGN)))


def sign_marks(signs: Iterable[str]) -> int:
    return reduce(or_, filter(None, map(MARKS_BY_SIGN.get, signs)), 0)


def name_words(name: str) -> list[str]:
    if not name.islower():
        name = CAMEL_HUMP.sub(" ", name).lower()
    return name.encode(errors="replace").translate(ONLY_LETTERS).decode().split()


@lru_cache(maxsize=4096)
def name_marks(name: str) -> int:
    """The marks of one class or id."""
    words = name_words(name)
    if FIRST_WORDS.isdisjoint(words) or DESCRIBING_CLASS.search(name):
        return 0
    return sign_marks([f".{name}", *words, *map("-".join, pairwise(words))])


@lru_cache(maxsize=4096)
def attribute_marks(attribute: str, value: str) -> int:
    if attribute == "style":
        style = "".join(value.lower().split())
        return sum(mark for mark, sign in STYLE_SIGNS.items() if sign.search(style))
    if attribute != "class":
        value = value.lower().partition(";")[0]  # a type may have parameters
        return sign_marks([f"[{attribute}]", f"[{attribute}={value}]"])
    if FIRST_WORDS.isdisjoint(name_words(value)):
        return 0
    marks = reduce(or_, map(name_marks, value.split()))
    if marks & HIDDEN and SHOWN_ON_SOME_SCREEN.search(value):
        marks &= ~HIDDEN
    return marks


# --- Parsing ---

# The tags whose text is never shown. <embed>, <source> and <wbr> are absent, as libxml2 nests what follows in them.
UNSEEN_TAGS = word_set(
    "audio canvas datalist desc iframe metadata noembed noframes rp script style template title video"
)
# The text of these is shown, but is never main content.
FIELDS_AND_DRAWINGS = word_set("foreignobject select text textarea")
MAX_DEPTH = 120  # deeper elements become siblings, so that a walk of the tree may recurse
UNWOUND_DEPTH = 90  # the depth at which those siblings are placed
MAX_PARSER_STEPS = 300_000_000  # libxml2 searches all open elements at each tag that it cannot match
GLANCE_NODES = 40  # no rule looks at more elements, since each of many nested ones could set it off
Attributes = Mapping[str, str]
NO_ATTRS: Attributes = {}  # faster than the mapping that lxml gives for none
UNLINKED = cast("Node", None)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """An element, with totals of what lies within it."""

    tag: str
    children: Children
    attrs: Attributes = field(default_factory=dict)
    parent: Node = UNLINKED
    index: int = 0  # its place among its parent's children
    marks: int = 0
    holds: int = 0  # its own marks, and those of all within it
    size: int = 0
    prose: int = 0  # the part of its size that is not in links
    anchors: Sequence[str] = ()  # the fragments that lead to it
    label: str = ""  # a panel's tab, or the text of an element that is not shown
    known_text: str | None = None

    @property
    def linked(self) -> int:
        return self.size - self.prose

    def get(self, name: str) -> str:
        return self.attrs.get(name, "")

    def first(self, *names: str) -> str:
        """The first of these attributes that has a value."""
        for name in names:
            if value := self.attrs.get(name):
                return value
        return ""

    def text(self) -> str:
        if self.known_text is None:
            self.known_text = "".join([each if isinstance(each, str) else each.text() for each in self.children])
        return self.known_text

    def texts(self) -> list[str]:
        return [child.strip() for child in self.children if isinstance(child, str)]

    def parts(self) -> list[Node]:
        """The children that are elements with text."""
        return [child for child in self.children if isinstance(child, Node) and child.size]

    def blocks(self) -> list[Node]:
        return [part for part in self.parts() if part.holds & BLOCK]

    def walk(self) -> Iterator[Node]:
        """This element and all within it, in the page's order."""
        stack: Children = [self]
        while stack:
            node = stack.pop()
            if isinstance(node, Node):
                yield node
                stack += node.children[::-1]

    def glance(self) -> list[Node]:
        return list(islice(self.walk(), GLANCE_NODES))

    def anchors_within(self) -> list[str]:
        return [name for each in self.walk() for name in each.anchors]

    def lineage(self) -> Iterator[Node]:
        """This element and those around it, outwards."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def find(self, *tags: str) -> Node | None:
        """The first element with one of these tags, among the first few within this one."""
        return next((each for each in self.glance() if each.tag in tags), None)

    def is_within(self, *tags: str) -> bool:
        return any(each.tag in tags for each in self.lineage())

    def preceding(self) -> Node:
        """The nearest earlier siblings, as a group."""
        start = max(0, self.index - GLANCE_NODES)
        return loose_group(self.parent.children[start : self.index])

    def previous(self) -> Node:
        """The nearest earlier sibling with text, or an empty node."""
        earlier = self.preceding().parts()
        return earlier[-1] if earlier else loose_group([])

    def following(self) -> list[Node]:
        later = self.parent.children[self.index + 1 : self.index + GLANCE_NODES]
        return [each for each in later if isinstance(each, Node)]

    def follows_text(self) -> bool:
        return any(self.preceding().texts())

    def mark(self, marks: int) -> None:
        self.marks |= marks
        for each in self.lineage():
            each.holds |= marks

    def refill(self, children: Sequence[Node | str], size: int, prose: int) -> None:
        """Replace the children, and correct the totals of this element and those around it."""
        self.children = list(children)
        lost_size = self.size - size
        lost_prose = self.prose - prose
        for each in self.lineage() if lost_size or lost_prose else ():
            lost_prose = min(lost_prose, each.prose)  # a link does not count its text as prose
            each.size -= lost_size
            each.prose -= lost_prose
            each.known_text = None


Children = list[Node | str]
NodesById = dict[str, Node]


def loose_group(children: Sequence[Node | str]) -> Node:
    """A node that groups these for a walk, without becoming their parent."""
    return Node("", list(children))


def link_prose(link: Node) -> int:
    """How much of a link's text counts as prose: all of a URL or a name in code, and part of a card or a sentence."""
    first = link.children[0]
    is_content = first.startswith("http") if isinstance(first, str) else first.tag == "code"
    if is_content or link.parent.tag == "code":
        return link.size
    if link.holds & BLOCK:
        return link.size // 2
    return max(0, link.size - MAX_LABEL_CHARS)


class TreeBuilder:
    """Builds our nodes as lxml parses. lxml's own tree is slower to read, and loses the rest of a deep page."""

    def __init__(self, nodes: list[Node], unseen: frozenset[str], source: bytes) -> None:
        self.nodes = nodes
        self.unseen = unseen
        self.node = nodes[0]
        self.depth = 0
        self.ended_early = 0  # elements whose end tags are still to come
        self.max_ended_early = MAX_PARSER_STEPS // (source.count(b"<") + 1)

    def start(self, tag: str, attrs: Attributes) -> None:
        if self.depth > MAX_DEPTH:
            self.unwind()
        self.depth += 1
        parent = self.node
        marks = TAG_MARKS.get(tag, 0)
        node = Node(tag, [], attrs or NO_ATTRS, parent, len(parent.children), marks)
        parent.children.append(node)
        self.node = node
        self.nodes.append(node)

    def unwind(self) -> None:
        while self.depth > UNWOUND_DEPTH:
            self.end("")
            self.ended_early += 1
        if self.ended_early > self.max_ended_early:
            raise Failure("its HTML is nested too deeply to read; try another source")

    def data(self, text: str) -> None:
        node = self.node
        if size := len(text.strip()):
            node.size += size
            node.prose += size
        elif node.holds & BLOCK:
            last = node.children[-1]
            if isinstance(last, Node) and last.holds & BLOCK:
                return  # this is indentation between blocks, which would only slow every later walk
        node.children.append(text)

    def end(self, _tag: str) -> None:
        node = self.node
        if self.ended_early and self.depth == UNWOUND_DEPTH:
            self.ended_early -= 1
            node.children.append(" ")
            return
        self.depth -= 1
        self.node = parent = node.parent
        tag = node.tag
        if tag in self.unseen and "shadowrootmode" not in node.attrs:
            label = node.text()
            node.children = []
            node.label = label
            node.known_text = ""
            node.size = node.prose = node.holds = 0
            node.marks &= GRAPHIC
        elif node.size:
            if tag == "a" and "href" in node.attrs:
                node.prose = link_prose(node)
            elif tag == "p" and node.holds & BLOCK:  # libxml2 leaves it open at <section>, <nav> and their like
                node.tag = "div"
            parent.size += node.size
            parent.prose += node.prose
        node.holds |= node.marks
        parent.holds |= node.holds

    def close(self) -> None:
        self.ended_early = 0
        while self.depth:
            self.end("")
        del self.nodes, self.node  # the parser keeps this object in a cycle, which would keep the whole page alive


# A closed <footer>, <header> or <nav> with no sign of content. Each search ends at the next tag of the same kind.
MENU = re.compile(r"<(footer|header|nav)[ >](?:[^<]++|<(?!/?\1|/?script|article|h1|main|pre))*+</\1>")
MENU_LINKS = 6


def is_menu(source: str) -> bool:
    """Whether markup has many links and few paragraphs, and nothing that we need: a note, contents or a next page."""
    links = source.count("<a ")
    if links < MENU_LINKS + 4 * source.count("</p>"):
        return False
    if source.startswith("<header") and re.search("<h[23]|<time", source):  # it may hold an article's title and date
        return False
    if "note" in source or "toc" in source[:MAX_LABEL_CHARS] or re.search(r"rel=\W?[\w ]{0,30}next", source):
        return False
    return source.count("<!--") == source.count("-->")


def cut_menus(html: str) -> tuple[str, list[str]]:
    """The page without its plainest menus, and the ids in those. Parsing them would take a fifth of all the time."""
    ids: list[str] = []

    def cut(match: Match) -> str:
        if not is_menu(match[0]):
            return match[0]
        ids.extend(re.findall(r' id="([^"]+)', match[0]))
        return "<hr>"

    return MENU.sub(cut, html), ids


@contextmanager
def parsed_nodes(html: str, unseen: frozenset[str] = UNSEEN_TAGS) -> Iterator[list[Node]]:
    """A page's elements in order, the root first. They are unlinked afterwards, so that they are freed at once."""
    # libxml2 closes every open element at </body>, which browsers ignore.
    source = re.sub(rb"</(?:body|html)>", b"", html.encode("utf-8", "replace")) or b" "
    nodes = [Node("", [], parent=loose_group([]))]
    builder: Any = TreeBuilder(nodes, unseen, source)
    try:
        etree.fromstring(source, etree.HTMLParser(encoding="utf-8", huge_tree=True, target=builder))
        yield nodes
    finally:
        for node in nodes:
            node.parent = UNLINKED


def id_marks(node: Node) -> int:
    """The marks of an element's id.

    One that is made from its title has none: <section id="cookies"> is about cookies.
    """
    name = node.attrs["id"][:MAX_LABEL_CHARS]
    marks = name_marks(name) & ~(HIDDEN | FORMULA | CODE)
    if not marks or node.marks & HEADING or node.tag == "dt":
        return 0
    words = set(name_words(name))
    for part in node.parts()[:4]:
        if part.marks & HEADING:
            title = name_words(part.text()[:MAX_SIGN_CHARS])
            if len(words.difference(title)) < 2:
                return 0
    return marks


def stated_marks(node: Node) -> int:
    """What an element's attributes say that it is."""
    marks = 0
    attrs = node.attrs
    for name in attrs:
        if name in SIGN_ATTRIBUTES:
            marks |= attribute_marks(name, attrs[name][:MAX_SIGN_CHARS])
    if "id" in attrs:
        marks |= id_marks(node)
    return marks


def mark_and_drop_chrome(node: Node, is_chrome: Callable[[Node], bool]) -> None:
    """Mark the elements within by their attributes.

    That is slow, so the site's chrome is dropped as soon as it is met.
    """
    for child in node.children:
        if isinstance(child, str) or not (child.size or child.holds or child.label):
            continue
        child.marks |= stated_marks(child)
        if child.marks & OWN_CONTENT and child.size < SHORT_TEXT_CHARS:
            child.marks &= ~OWN_CONTENT
            child.holds &= ~OWN_CONTENT
        if child.marks & SITE_WIDE and is_chrome(child):
            if child.tag == "footer" and child.prose > child.linked:  # it may hold footnotes
                mark_and_drop_chrome(child, is_chrome)
            drop_content([child])
        else:
            mark_and_drop_chrome(child, is_chrome)
        child.holds |= child.marks
        node.holds |= child.holds


def outermost_marked(
    node: Node, marks: int, rule: Callable[[Node], object], *, inline: bool = False, least: int = 0
) -> list[Node]:
    """The outermost elements within that have one of the marks and meet the rule.

    Only `inline` looks into lines. What has less text than `least` is passed over, which saves much of the walk.
    """
    picked = []
    for child in node.children:
        if isinstance(child, str) or not child.holds & marks or child.size < least:
            continue
        if child.marks & marks and rule(child):
            picked.append(child)
        elif inline or (child.holds & BLOCK and child.tag not in ("p", "pre")):
            picked += outermost_marked(child, marks, rule, inline=inline, least=least)
    return picked


def outward_links(node: Node) -> list[Node]:
    links = [each for each in node.glance() if each.tag == "a"]
    return [link for link in links if not link.attrs.get("href", "#").startswith("#")]


def is_footnote(node: Node) -> bool:
    """Whether this is a footnote itself, and not its number or its link back."""
    return bool(node.marks & FOOTNOTE) and node.size > MAX_WORD_CHARS


def drop_content(nodes: Iterable[Node]) -> None:
    """Empty these elements of all but their footnotes. The anchors of an inline or empty element are kept."""
    for node in nodes:
        if is_footnote(node):
            continue
        block = node.holds & BLOCK
        node.anchors = () if block and node.size else node.anchors_within()
        node.label = node.text() if node.marks & WIDGET and not block else ""
        notes = outermost_marked(node, FOOTNOTE, is_footnote, inline=True)
        size = sum(note.size for note in notes)
        prose = sum(note.prose for note in notes)
        node.refill(notes, size, prose)
        node.tag = ""
        node.attrs = NO_ATTRS
        node.marks = block
        node.holds &= BLOCK | FOOTNOTE


# --- What a page states about itself ---

STATING_TAGS = word_set("base script time title")
PUBLISHED_NAMES = "article:published_time @datePublished datepublished citation_date dc.date date <time>"
OFFER_NAMES = {
    "price": "product:price:amount og:price:amount price",
    "priceCurrency": "product:price:currency og:price:currency pricecurrency",
    "availability": "product:availability og:availability availability",
}
MAX_JSON_LD_CHARS = 300_000  # more than a page needs to describe itself, and slow to search
AMOUNT = re.compile(r"\d{1,12}(?:\.\d+)?")
NOT_FREE = re.compile(r"isAccessibleForFree\W+false", re.I)
NOT_NEW = re.compile("Used|Refurbished|Damaged")
THOUSANDS_MARK = re.compile(r"[.,](?=\d{3}[.,])|,(?=\d{3}$)")
NUMBERED_PAGE = re.compile(r"(?:page|paged|pg|seite|start|offset)[=/_-]?\d|[/,_-]\d\d?(?:\.\w+|/)?$", re.I)
REFRESH = re.compile(r"""([0-5]?)(?:\.\d*)? ?[;,] ?(?:url ?= ?)?["']?(.+?)["']?""", re.I)


def records_in(value: Json) -> list[Json]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def records_under(records: list[Json], name: str) -> list[Json]:
    return [item for record in records for item in records_in(record.get(name))]


def records_of_type(records: list[Json], pattern: str) -> list[Json]:
    return [record for record in records if re.search(pattern, str(record.get("@type")))]


def json_ld_text(value: Json) -> str:
    """The text of a JSON-LD value, which may be a name, a thing with a name, or a list of either."""
    names = []
    for item in as_list(value):
        name = item.get("name") if isinstance(item, dict) else item
        if isinstance(name, str | int | float):
            names.append(one_line(unescape(str(name))))
    return ", ".join(names)


def amount_of(value: Json) -> float:
    """A price as a number, or 0. Schema.org asks for 1299.50, but shops also write $1,299.50 and 1.299,50."""
    digits = re.sub(r"^\D+|[^\d.,-]", "", json_ld_text(value))
    digits = THOUSANDS_MARK.sub("", digits).replace(",", ".")
    return float(digits) if AMOUNT.fullmatch(digits) else 0


def amounts_by_currency(offers: list[Json]) -> dict[str, list[float]]:
    specified = records_under(offers, "priceSpecification")
    # A priceType marks a list price, which is not the one asked.
    asked = [each for each in specified if "priceType" not in each]
    amounts = defaultdict(list)
    for offer in offers + asked:
        currency = json_ld_text(offer.get("priceCurrency"))
        for name in ("price", "lowPrice", "highPrice"):
            if amount := amount_of(offer.get(name)):
                amounts[currency].append(amount)
    return amounts


def availability_of(offer: Json) -> str:
    name = json_ld_text(offer.get("availability")).rpartition("/")[2]
    return " ".join(name_words(name)).replace("instock", "in stock")


def price_of(offers: list[Json]) -> str:
    """The range of prices for the thing when new, in the first currency named."""
    new = [each for each in offers if not NOT_NEW.search(str(each.get("itemCondition")))]
    offers = new or offers
    amounts = amounts_by_currency(offers)
    if not amounts:
        return ""
    currency = next(iter(amounts))
    ends = sorted({min(amounts[currency]), max(amounts[currency])})
    price = " to ".join(f"{amount:.2f}" for amount in ends)
    states = list(map(availability_of, offers))
    state = "in stock" if "in stock" in states else states[0]
    return join_filled(", ", f"{price} {currency}".rstrip(), state)


def is_statement(node: Node) -> bool:
    if node.tag == "time":
        return "ublished" in str(node.attrs) or node.is_within("article")
    if node.tag == "script":
        return "ld+json" in node.get("type")
    return node.parent.tag != "svg"


class PageStatements:
    """A page's JSON-LD, and the values in its tags: by a <meta>'s name, an itemprop, a link's "rel=", or a "<tag>"."""

    def __init__(self, nodes: Sequence[Node], scripts: Iterable[str] = ()) -> None:
        self.values: dict[str, list[str]] = defaultdict(list)
        for node in nodes:
            self.note(node)
        self.records: list[Json] = []
        for script in first_that_fit(chain(scripts, self.values["<script>"]), MAX_JSON_LD_CHARS, len):
            with suppress(ValueError, RecursionError):
                items = records_in(json.loads(script, strict=False))
                self.records += items + records_under(items, "@graph")
        self.is_article = (
            bool(records_of_type(self.records, "Article|BlogPosting")) or self.first("og:type") == "article"
        )
        self.is_news = bool(records_of_type(self.records, "NewsArticle"))

    def note(self, node: Node) -> None:
        if node.tag == "meta" or "itemprop" in node.attrs:
            self.note_property(node)
        for relation in node.get("rel").lower().split():
            self.values[f"rel={relation}"].append(node.get("href"))
        if node.tag in STATING_TAGS and is_statement(node):
            value = node.label or node.first("href", "datetime")
            self.values[f"<{node.tag}>"].append(value)

    def note_property(self, node: Node) -> None:
        name = node.first("property", "name", "itemprop", "http-equiv").lower()
        if name == "refresh" and node.parent.tag == "noscript":
            return
        if "itemscope" in node.attrs:  # it is a thing with many properties, like a person
            node = next((each for each in node.glance() if each.get("itemprop") == "name"), loose_group([]))
        value = node.first("content", "href", "datetime")
        self.values[name].append(value or node.text()[:MAX_SIGN_CHARS])

    def all(self, names: str) -> list[str]:
        """The values of these tags or, for a name after @, of that field in the records that describe the page."""
        found = []
        for name in names.split():
            if name.startswith("@"):
                records = records_of_type(self.records, "^(?!.*(?:Review|Comment))")
                found += [json_ld_text(each.get(name[1:])) for each in records]
            else:
                found += map(one_line, self.values[name])
        return list(filter(None, found))

    def first(self, names: str) -> str:
        return next(iter(self.all(names)), "")

    def facts(self) -> Facts:
        authors = (
            name
            for name in self.all("author @author article:author dc.creator")
            if "://" not in name and name[0] != "/"
        )
        published = short_date(self.first(PUBLISHED_NAMES))
        updated = short_date(self.first("article:modified_time @dateModified"))
        if published and updated[:7] > published[:7]:  # an update within the same month is not worth showing
            published += f" (updated {updated})"
        texts = records_of_type(self.records, "Article|Posting|WebPage")
        is_paid = bool(NOT_FREE.search(f"{texts} isAccessibleForFree {self.values['isaccessibleforfree']}"))
        return Facts(self.first("<title> og:title"), next(authors, ""), published, self.price(), is_paid=is_paid)

    def price(self) -> str:
        """The price, if the page describes one product. A page that lists several has no price of its own."""
        records = self.records + records_under(self.records, "mainEntity")
        products = records_of_type(records, "ProductGroup") or records_of_type(records, "Product")
        if len({json_ld_text(product.get("name")) for product in products} - {""}) > 1:
            return ""
        if price := price_of(records_under(products + records_under(products, "hasVariant"), "offers")):
            return price
        if len(set(self.values["price"])) > 1:
            return ""
        return price_of([{key: self.first(names) for key, names in OFFER_NAMES.items()}])

    def next_page(self, base: str, root: Node) -> str:
        """The URL of the next page.

        On a post rel=next often means the next post, so there it must name a page number.
        """
        is_post = self.is_article or root.holds & STORY
        for reference in self.all("rel=next")[:GLANCE_NODES]:
            url = absolute_url(base, reference)
            leads_away = url.startswith("http") and not reference.startswith("#")
            if leads_away and (NUMBERED_PAGE.search(url) or not is_post):
                return link_target(url)
        return ""

    def refresh(self, base: str, root: Node) -> str:
        """Where a <meta refresh> sends the reader at once. A later one is a reload or a time-out."""
        match = REFRESH.fullmatch(self.first("refresh")[:MAX_URL_CHARS])
        if not match:
            return ""
        if leading_integer(match[1], 0) > 1 and root.prose > SHORT_TEXT_CHARS * 3:
            return ""
        target = absolute_url(base, match[2]).partition("#")[0]
        return target if target.startswith("http") else ""


def json_ld_facts(scripts: Iterable[str]) -> Facts:
    """What these JSON-LD texts state about their page."""
    return PageStatements([], scripts).facts()


# --- Mending: what a style sheet or a script would have made of the markup ---

TEX_ATTRIBUTES = ("alttext", "data-equation", "data-expr", "data-formula", "data-latex", "data-math", "data-tex")
TEX_WRAPPER = re.compile(r"\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]|\$\$?([^$]+)\$\$?|\{\\(?:display|text)style (.*)\}")
TEX_COMMAND = re.compile(r"\\[a-z]{2,20}\{|[\^_]\{")
# The text of these elements is glyphs, in the order of drawing.
TYPESET_CLASS = re.compile(r"\bkatex(?!-(?:error|eq))|\bMathJax")
MAX_FORMULA_CHARS = 5000


def tex_line(tex: str) -> str:
    """TeX on one line, without its comments, which would swallow the lines after them."""
    if "\n" in tex.strip():
        tex = re.sub(r"(?<!\\)%.*", "", tex)
    return one_line(tex)


def typed_tex(node: Node) -> str:
    """The TeX in an element that waits for a script to typeset it."""
    if node.tag == "script":
        return node.label
    if node.tag == "img":
        return node.get("alt")
    if tex := node.first(*TEX_ATTRIBUTES):
        return tex
    if len(node.text()) > MAX_FORMULA_CHARS or node.is_within("code", "pre"):
        return ""
    text = tex_line(node.text())
    is_bare = not node.parts() and not node.marks & BLOCK and TEX_COMMAND.search(text)
    return text if is_bare or TEX_WRAPPER.fullmatch(text) else ""


def is_formula(node: Node) -> bool:
    if node.tag == "img":  # a hidden image is a picture of the MathML beside it
        return node.get("aria-hidden") != "true"
    is_typeset = (
        node.tag in ("math", "mjx-container") or "data-attrs" in node.attrs or TYPESET_CLASS.search(node.get("class"))
    )
    return bool(is_typeset or typed_tex(node)) and not node.holds & (HEADING | PRE)


def formula_text(node: Node) -> str:
    """A formula's own TeX, wherever the page keeps it, or else "[formula]"."""
    inner = list(node.walk())
    annotations = (each.text() for each in inner if "tex" in each.get("encoding").lower())
    attributes = filter(None, (each.first(*TEX_ATTRIBUTES) for each in inner))
    return dollar_tex(typed_tex(node) or next(annotations, "") or next(attributes, ""))


def dollar_tex(tex: str) -> str:
    tex = tex_line(tex)
    if match := TEX_WRAPPER.fullmatch(tex):
        tex = "".join(match.groups("")).strip()
    return f"${tex}$" if tex else "[formula]"


def mend_formula(node: Node) -> None:
    has_script = any(each.tag == "script" for each in node.following()[:2])
    if has_script and "MathJax" in node.get("class"):
        drop_content([node])  # MathJax 2 keeps the source in that script
        return
    text = formula_text(node)
    node.anchors = node.anchors_within()
    node.refill([Node("math", [text])], len(text), len(text))
    node.tag = node.tag if node.marks & BLOCK else ""
    node.label = ""
    node.holds = node.marks = node.marks & (BLOCK | HIDDEN | REVEALED)


LINE_CLASS = re.compile(r"(?:^|\s)(?:crayon-)?line(?!\S)")


def is_line(node: Node) -> bool:
    # Highlighters give each line an id, so that it can be linked.
    if "id" in node.attrs and node.parent.tag == "pre" and not node.follows_text():
        return True
    return "data-line" in node.attrs or bool(LINE_CLASS.search(node.get("class")))


def is_styled_as_code(node: Node) -> bool:
    """Whether an element other than <pre> shows several lines of code."""
    if node.holds & (PRE | HEADING | TABLE) or node.tag not in ("code", "div", "p", "span"):
        return False
    is_styled = "pre" in node.get("style") + node.get("class")
    if blocks := node.blocks():
        return node.tag == "code" or is_styled or all(is_line(block) for block in blocks if not block.holds & WIDGET)
    if node.tag == "code" and node.holds & GRAPHIC and node.find("br"):
        return not in_sentence(node)
    return (is_styled or node.tag != "code") and not node.linked and "\n" in node.text().strip()


CODE_LANGUAGE = re.compile(
    r"""(?: \b(?:language|lang|highlight(?:-lang|-source|-text)?)- | brush:[ ]? | sourceCode[ ]
          | (?<!\S)(?=(?:bash|cpp|css|html|java|javascript|json|php|python|ruby|rust|sql|xml|yaml)(?!\S))
        ) ([\w+\#]+)""",
    re.X,
)
LANGUAGE_ATTRIBUTES = ("data-language", "data-lang", "data-code-language", "data-enlighter-language", "language")
LANGUAGE_NAME = re.compile(r"[\w+#-]{1,30}")
NO_LANGUAGES = word_set("auto default en id none plaintext sourceCode")
CODE_WRAPPERS = 6  # Sphinx wraps code with line numbers in five elements


def languages_of(node: Node) -> Iterator[str]:
    """The programming languages that an element's attributes name."""
    names = CODE_LANGUAGE.findall(node.get("class")[:MAX_SIGN_CHARS])
    stated = node.first(*LANGUAGE_ATTRIBUTES)
    if node.tag in ("code", "pre"):  # on other tags, `lang` is the human language of the text
        stated = stated or node.get("lang")
    for name in (stated, *names):
        if LANGUAGE_NAME.fullmatch(name) and name not in NO_LANGUAGES:
            yield name


def language_of(code: Node) -> str:
    """The language that is named on the code or on a wrapper of it."""
    most = code.size * 2 + MAX_LABEL_CHARS  # a wrapper may add line numbers and a title
    around = islice(code.lineage(), CODE_WRAPPERS)
    wrappers = [each for each in around if each.size < most]
    holders = [code.find("code") or code, *code.parts()[:1], *wrappers]
    return next(chain(*map(languages_of, holders)), "")


TAB_TAGS = word_set("a button label li")


def tabs_of(strip: Node) -> list[Node]:
    """The labels in a strip of tabs. There are none if it holds much else."""
    if strip.size > SHORT_TEXT_CHARS or strip.holds & PRE:
        return []
    inner = islice(strip.walk(), GLANCE_NODES * 10)  # each tab may have a drawing
    tabs = [each for each in inner if each.get("role") == "tab" and each.size]
    parts = strip.parts()
    while len(parts) == 1:
        parts = parts[0].parts()
    tabs = tabs or [part for part in parts if part.tag in TAB_TAGS]
    size = sum(tab.size for tab in tabs)
    is_strip = len(tabs) > 1 and size > strip.size / 2
    return tabs if is_strip else []


def tab_target(tab: Node) -> str:
    for each in tab.glance():
        if target := each.first("aria-controls", "href"):
            return target.removeprefix("#")
    return ""


def blocks_after(strip: Node) -> Iterator[list[Node]]:
    """The sets of blocks that could be a strip's panels, the likeliest first."""
    for holder in islice(strip.lineage(), 3):
        after = [each for each in holder.following() if each.holds & BLOCK]
        if not after:
            continue
        panels = [each for each in after if each.get("role") == "tabpanel"]
        yield panels or [each for each in after if each.tag == after[0].tag]
        yield loose_group(after[0].children[:GLANCE_NODES]).blocks()


def tab_panels(strip: Node, tabs: list[Node], ids: NodesById) -> list[Node]:
    """The panels that the tabs name, or else as many blocks as there are tabs, right after them."""
    targets = list(map(tab_target, tabs))
    if "/" in "".join(targets):
        return []  # this is a menu that is only styled as tabs
    named = [ids[name] for name in targets if name in ids]
    for panels in chain([named], blocks_after(strip)):
        if len(set(panels)) == len(panels) == len(tabs):
            return panels
    return []


def mend_tabs(strip: Node, ids: NodesById) -> None:
    """Move each tab's label to its panel."""
    tabs = tabs_of(strip)
    for tab, panel in zip_longest(tabs, tab_panels(strip, tabs, ids)):
        if not panel:
            tab.marks &= ~CONTROL
            tab.children.append(" (shown) " if tab.get("aria-selected") == "true" else " ")
            continue
        if panel.size:
            panel.label = tab.text()
            panel.mark(REVEALED | BLOCK)
        drop_content([tab])


def find_anchors(nodes: list[Node]) -> NodesById:
    """The element that each fragment names. As in a browser, an id comes before a name, and the first one counts."""
    ids: NodesById = {}
    links = [node for node in nodes if node.tag == "a"]
    for attribute, holders in (("id", nodes), ("name", links)):
        for node in holders:
            if attribute in node.attrs:
                name = node.attrs[attribute]
                node.anchors = (*node.anchors, name)
                ids.setdefault(name, node)
    return ids


def is_streamed(node: Node) -> bool:
    """Whether this is a part that React sends last and hidden, with an id like S:1, for a script to show."""
    return node.get("id").startswith("S:")


def mark_by_attributes(node: Node, ids: NodesById) -> None:
    """Mark an element, and the elements that it controls or belongs to, by its role and similar attributes."""
    for name in node.get("aria-controls").split():
        if name in ids:
            ids[name].marks |= REVEALED
    if not node.attrs.keys().isdisjoint(TEX_ATTRIBUTES):
        node.mark(FORMULA)
    elif "accesskey" in node.attrs and node.get("rel") == "up" and node.parent.tag == "p":
        node.parent.mark(CLUTTER)  # this is the "Next, Previous, Up" line above a manual's section
    elif node.get("role") == "main" and node.size > SHORT_TEXT_CHARS:
        node.mark(MAIN)
    elif node.get("role") == "tab" and not outward_links(node):
        larger = (each for each in node.lineage() if each.size > node.size)
        next(larger, node).mark(TABS)


ICON_NAMES = {
    "✓": re.compile(r"(?<![a-z])(?:check|checkmark|tick|yes)\b|^CheckIcon"),
    "✗": re.compile(r"(?<![a-z])(?:close|cross|times|xmark)\b|(?<=-)x(?:-circle|(?![\w-]))|^CloseIcon"),
}
# What may stand before a name in ICON_NAMES: only the name of an icon set, so calendar-check is no tick.
ICON_SET = re.compile(r"(?:^|[\s#/])(?:(?:bi|fa|feather|glyphicon|icon|lucide|mdi|octicon|tabler-icon)-)?$")
UNLIT_ICON = re.compile(r"(?<![\w:-])(?:hidden|invisible|opacity-0|d-none|display: ?none)\b")


@lru_cache(maxsize=4096)
def named_sign(name: str) -> str:
    for sign, pattern in ICON_NAMES.items():
        match = pattern.search(name)
        if match and ICON_SET.search(name[: match.start()]):
            return sign
    return ""


def icon_sign(icon: Node) -> str:
    """A tick or a cross, by the name of an icon or of what is within it."""
    for each in icon.glance():
        names = each.get("class")[:MAX_SIGN_CHARS]
        source = each.first("data-icon", "data-testid", "href", "xlink:href", "src")[-MAX_SIGN_CHARS:]
        sign = named_sign(names) or named_sign(source)
        if sign and not UNLIT_ICON.search(f"{names} {each.get('style')}"):
            return sign
    return ""


def mend_markup(root: Node, ids: NodesById) -> None:
    for formula in outermost_marked(root, FORMULA, is_formula, inline=True):
        mend_formula(formula)
    for node in outermost_marked(
        root, PRE | CODE, lambda each: each.marks & PRE or is_styled_as_code(each), inline=True
    ):
        node.tag = "pre"
        node.mark(BLOCK | PRE)
    for strip in outermost_marked(root, TABS, tabs_of):
        mend_tabs(strip, ids)


# --- Leaving out what is not seen ---

LINE_NUMBERS = re.compile(r"[0-9 \t\r\n\xa0]++")
UNVEILED_SHARE = 0.7  # a hidden element with this share of the page's prose is the page, which a script shows


def in_sentence(node: Node) -> bool:
    start = max(0, node.index - 2)
    beside = loose_group(node.parent.children[start : node.index + 3])
    return node.parent.size - node.size > MAX_WORD_CHARS and any(beside.texts())


def is_question(node: Node) -> bool:
    return node.size < MAX_LINE_CHARS and node.text().rstrip().endswith("?")


def is_control(button: Node) -> bool:
    """Whether a button is only a control, and not the title of a tab or an accordion, or a word in a sentence."""
    if "aria-controls" in button.attrs or button.holds & HEADING:
        return False
    if button.parent.marks & HEADING:
        return "aria-expanded" not in button.attrs and button.parent.size - button.size > 2
    is_title = button.parent.marks & CALLOUT
    return 0 < button.size < MAX_LINE_CHARS and not (is_title or is_question(button) or in_sentence(button))


def is_revealed(node: Node, root: Node) -> bool:
    """Whether people get to see a hidden element: a tab, an accordion's panel, or a page that a script unveils."""
    if node.marks & REVEALED or node.holds & MAIN or is_streamed(node):
        return True
    parent = node.parent
    if node.holds & BLOCK and parent.marks & (REVEALED | CALLOUT) and parent.tag != "body":
        return True
    title = node.previous()
    is_pair = parent.size == title.size + node.size
    if is_pair and title.tag != "p" and (title.tag == "button" or is_question(title)):
        return True
    keeps_its_room = "visibility" in node.get("style")  # a page keeps room only for what it is about to show
    is_titled_elsewhere = root.holds & ~node.holds & TITLE
    return node.prose > max(SHORT_TEXT_CHARS, root.prose * UNVEILED_SHARE) and (
        keeps_its_room or not is_titled_elsewhere
    )


def is_unseen(node: Node, root: Node) -> bool:
    if node.marks & SIZELESS and not node.holds & BLOCK:
        return node.size > 0
    if node.marks & WIDGET:
        return not node.holds & PRE
    # Real code may have a gutter's class too.
    if node.marks & GUTTER and node.size and LINE_NUMBERS.fullmatch(node.text()):
        return True
    if node.marks & HIDDEN:
        return not is_revealed(node, root)
    if node.tag == "noscript":  # we drop a plea to turn scripts on, and markup that was escaped
        return 0 < node.size < SHORT_TEXT_CHARS or node.text().lstrip().startswith("<")
    return bool(node.marks & CONTROL) and is_control(node)


def drop_unseen(root: Node) -> None:
    marks = HIDDEN | SIZELESS | WIDGET | GUTTER | CONTROL
    drop_content(outermost_marked(root, marks, partial(is_unseen, root=root), inline=True))


# --- Selecting the main content ---

TEXT_BLOCKS = word_set("blockquote dd dl dt h1 h2 h3 h4 h5 h6 li ol p pre table tbody td th tr ul")
LIST_TAGS = word_set("dl ol ul")
NEVER_TWINS = TEXT_BLOCKS - {"ul"}
THREAD_URL = re.compile(
    r"forum|[/.](?:communit|discuss)\w*[/.]|(?:thread|topic)s?\.php|/(?:t|topic|threads?|questions|comments)/|/item\?"
)
AUTHOR_MARK = re.compile(r"user|author|member|profil|poster|byline|/u/|/[@~]|/people/", re.I)
NEARBY_FILE = re.compile(r"[\w.-]+\.html?(?:#|$)")
NOTE_NUMBER = re.compile(r"\W*+\d{1,3}(?!\d)")
PRICE = re.compile(r"[$€£¥]\s?\d|\d\s?[€円]")
# What sites write on their own boxes and buttons, in the commonest languages, and a picture's credit.
BOX_LABEL = re.compile(
    r"""\W*(?: advertisement | anzeige | werbung | publicidad | publicité | share\ this(?:\ \w+)? | back\ to\ top
        | (?:related|similar|recommended|popular|trending|recent|more)\ (?:articles?|posts?|stories)
        | most\ (?:popular|read) | recently\ viewed | you\ (?:may|might)\ (?:also\ )?(?:like|be\ interested\ in)
        | read\ (?:also|more|next) | also\ read | leave\ a\ (?:comment|reply) | about\ the\ author | über\ den\ autor
        | (?:ähnliche|neueste|verwandte|weitere)\ (?:artikel|beiträge).* | mehr\ (?:themen|zum\ thema)
        | lesen\ sie\ (?:auch|mehr).* | (?:das\ könnte.*)?auch\ interess\w+ | (?:zum\ )?weiterlesen
        | schon\ gelesen | lesetipp
        | (?:à\ )?lire\ aussi | (?:leia|veja|lee)\ tamb\w+ | add\ to\ (?:bag|cart|wishlist) | quick\ (?:shop|view)
        | \d+\ min(?:ute)?s?\ read | (?:(?:image\ |photo\ )?cr[eé]dito?|fotos?):.* | ©.* )\W*""",
    re.I | re.X,
)
MIN_HEADLINE_CHARS = 15  # a shorter link or heading names a category, not a page
MAX_PHRASE_CHARS = 80  # the longest caption or heading of a box
SENTENCE_CHARS = 150  # the longest paragraph above the title that is dropped
MAX_TEASER_CHARS = 1000  # the longest preview of another page
MIN_STORY_CHARS = 400  # the shortest run of paragraphs that makes a story
LONG_STORY_CHARS = 1000  # a longer text is more than the introduction to a list of teasers
MAX_TWIN_CHARS = 50_000  # longer blocks are not compared, as that would be slow
MIN_LEAD_CHARS = 40  # a shorter text under the title is a label, not a lead
INITIALS_CHARS = 2  # an avatar with no picture shows this many letters
ANY_CLUTTER_MARK = CLUTTER | LINKED_CLUTTER | SMALL_CLUTTER | MAYBE_CLUTTER
# Shares of a text. They were fitted to the tuning pages of bench/extraction.py.
TENTH = 0.1
FIFTH = 0.2
QUARTER = 0.25
THIRD = 0.35
HALF = 0.5
STORY_SHARE = 0.6
CLEAR_MAJORITY_SHARE = 0.7
DOMINANT_SHARE = 0.8
DOMINANT_AMONG_ALIKE_SHARE = 0.9


def stands_alone(node: Node) -> bool:
    """Whether an element can be dropped without leaving a hole in a table, a heading or a sentence."""
    if node.tag in ("td", "th", "tr"):
        return False
    if node.parent.tag == "dt" or node.parent.marks & HEADING:
        return False
    return bool(node.holds & BLOCK) or not in_sentence(node)


def is_side_note(node: Node) -> bool:
    """Whether this is an <aside> in the text that has no links, or is a numbered note."""
    if node.tag != "aside":
        return False
    is_numbered = node.prose > node.linked and not node.holds & HEADING and NOTE_NUMBER.match(node.text())
    return bool(is_numbered) or (not node.linked and node.parent.tag in ("article", "section"))


def is_beside_text(node: Node) -> bool:
    """Whether this is a form with no price, an aside with links that is no note, or a box about the author."""
    if node.tag == "form":
        return not (node.size < MAX_BOX_CHARS and PRICE.search(node.text()))
    if node.tag == "aside":
        return node.linked > 0 and not node.marks & CALLOUT
    return MAX_LABEL_CHARS < node.size < MAX_BOX_CHARS and bool(node.marks & PROFILE)


def is_contents(node: Node) -> bool:
    """Whether this is a table of contents that leads to other pages: it is named so, or lists a manual's files."""
    is_named = bool(node.marks & CONTENTS)
    if not (is_named or node.tag in LIST_TAGS) or node.linked <= node.prose:
        return False
    files = [NEARBY_FILE.match(link.get("href")) for link in outward_links(node)]
    return bool(files) and (is_named or all(files))


def count_contents_as_prose(root: Node) -> None:
    """Count a table of contents as text, though it is links. An unnamed one counts only on a page with little else."""
    marks = BLOCK if root.prose < MAX_BOX_CHARS else CONTENTS
    for contents in outermost_marked(root, marks, is_contents):
        contents.refill(contents.children, contents.size, contents.size)
        for each in contents.walk():
            each.prose = each.size


def is_box_label(node: Node) -> bool:
    return node.size < MAX_PHRASE_CHARS and bool(BOX_LABEL.fullmatch(one_line(node.text())))


def is_led_up_to(listing: Node) -> bool:
    lead = listing.previous()
    if lead.marks & HEADING or lead.text().rstrip().endswith(":"):
        return not is_box_label(lead)
    # A lead and its list are either both wrapped or both bare.
    is_alike = (lead.tag == "p") == (listing.tag in LIST_TAGS)
    return is_alike and lead.prose > lead.linked


def is_titled_main(node: Node) -> bool:
    """Whether this is a <main> with the page's title and a long text. It wins even over a longer sibling."""
    return node.holds & (MAIN | TITLE) == MAIN | TITLE and node.prose > LONG_STORY_CHARS


def is_lead(node: Node) -> bool:
    if node.holds & TITLE or (node.tag in TEXT_BLOCKS and not node.linked):
        return True
    return node.prose > max(MIN_LEAD_CHARS, node.linked)


def kind_of(node: Node) -> tuple[str, str]:
    """An element's tag and first class, which says what it is. Later classes say how it looks."""
    return node.tag, node.get("class").strip().partition(" ")[0]


def is_sequel(node: Node, bulk: Node) -> bool:
    """Whether what follows the bulk of the text is a note, code, a table or more text."""
    if node.marks & CALLOUT or node.holds & (PRE | TABLE):
        return True
    if node.linked >= node.size * TENTH:
        return False
    if node.tag in TEXT_BLOCKS or (node.get("class") and kind_of(node) == kind_of(bulk)):
        return True
    return node.prose > max(bulk.prose * TENTH, MAX_LINE_CHARS)


def may_be_title(heading: Node) -> bool:
    return bool(heading.marks & TITLE) or heading.size > MIN_HEADLINE_CHARS


def nodes_before(node: Node) -> Iterator[Node]:
    """All the elements with text that end before this one begins, without those within them."""
    for each in node.lineage():
        yield from loose_group(each.parent.children[: each.index]).parts()


def is_teaser(node: Node) -> bool:
    """Whether this is a short block with a link that stands by itself, as a headline does."""
    if node.size > MAX_TEASER_CHARS or not node.linked:
        return False
    for link in outward_links(node):
        is_headline = link.size > MIN_HEADLINE_CHARS or link.parent.marks & HEADING
        if is_headline and not in_sentence(link):
            return True
    return False


def is_teasers(node: Node) -> bool:
    if not node.linked or node.holds & (TITLE | PRE | TABLE) or node.tag == "tbody":
        return False
    sizes = [block.size for block in node.blocks() if is_teaser(block)]
    return len(sizes) > 1 and sum(sizes) > node.size * CLEAR_MAJORITY_SHARE


def teasers_around(core: Node) -> list[Node]:
    """The groups of teasers beside a story. Those within its <article> are what it recommends, and stay."""
    beside: Children = []
    for node in core.lineage():
        if node.parent.tag != "article":
            beside += [each for each in node.parent.blocks() if each is not node]
    return outermost_marked(loose_group(beside), BLOCK, is_teasers)


def is_masthead(node: Node) -> bool:
    """Whether what stands above the title is too short to be text."""
    most = SENTENCE_CHARS if node.tag == "p" else SHORT_TEXT_CHARS
    return node.prose < most and not node.holds & TITLE


def paragraph_runs(node: Node, runs: Counter[Node]) -> Counter[Node]:
    """Add up how much text each element has in paragraphs of its own."""
    own = node.prose
    for block in node.blocks():
        own -= block.prose
        if block.prose > MAX_PHRASE_CHARS:
            paragraph_runs(block, runs)
    if own > MAX_PHRASE_CHARS:
        runs[node.parent if node.tag == "p" else node] += own
    return runs


def repeated_blocks(root: Node) -> list[Node]:
    """The blocks that repeat an earlier one, for another screen or a carousel. A signature or a section may repeat."""
    firsts: dict[tuple[str, int], Node] = {}

    def is_twin(node: Node) -> bool:
        if node.size == node.parent.size or node.tag in NEVER_TWINS:
            return False
        first = firsts.setdefault((node.tag, node.size), node)
        if first is node or node.holds & PROFILE:
            return False
        if node.previous().marks & (HEADING | TITLE) == HEADING:
            return False
        return node.size < MAX_TWIN_CHARS and first.text().split() == node.text().split()

    return outermost_marked(root, BLOCK, is_twin, least=MAX_LABEL_CHARS)


def only_letters(text: str) -> str:
    return re.sub(r"\W+", "", text[:MAX_BOX_CHARS]).lower()


class ContentSelector:
    """Finds a page's content by dropping what is not content, the surest rules first."""

    def __init__(self, root: Node, statements: PageStatements, url: str) -> None:
        self.root = root
        self.statements = statements
        addresses = " ".join([url, *statements.all("rel=canonical og:url")])
        posts = records_of_type(statements.records, "DiscussionForumPosting|QAPage")
        self.is_thread = bool(posts or THREAD_URL.search(addresses))
        topics = sign_marks(name_words(statements.first("<title>")))
        self.chrome = CHROME | (CONSENT & ~topics)  # on a page about cookies, that word marks no consent banner
        self.story: list[Node] = []  # the element that holds the story, and those around it

    def select(self) -> None:
        root = self.root
        self.prune(outermost_marked(root, ANY_CLUTTER_MARK, self.is_clutter))
        count_contents_as_prose(root)
        if not self.is_thread:
            self.drop_comments()
        if title := self.find_title():
            title.mark(TITLE)
            self.prune(list(filter(is_masthead, nodes_before(title))), CLEAR_MAJORITY_SHARE)
        if not self.is_thread:
            self.find_story(is_titled=bool(title))
        self.narrow()
        if not root.holds & PRE:  # reference pages repeat themselves on purpose
            self.prune(repeated_blocks(root), QUARTER)
        if root.linked < root.size * QUARTER:  # on a page that is a list of links, the links are the content
            self.prune(outermost_marked(root, BLOCK, self.is_signpost, least=1))

    def prune(self, nodes: list[Node], share: float = 0) -> bool:
        """Drop these, unless less than `share` of the prose would be left, or next to none.

        Returns whether they went.
        """
        total = self.root.prose
        next_to_none = min(SHORT_TEXT_CHARS, total * (1 - CLEAR_MAJORITY_SHARE))
        least = total * share if share else next_to_none
        lost = sum(node.prose for node in nodes)
        if total - lost < least:
            return False
        drop_content(nodes)
        return True

    def is_wrapper(self, node: Node, share: float) -> bool:
        """Whether an element holds too much of the page to be dropped only because of its class or id."""
        if node.holds & MAIN or node.tag in ("html", "body"):
            return True
        if node.holds & TITLE:
            share = TENTH
        return node.prose > self.root.prose * share

    def is_chrome(self, node: Node) -> bool:
        if not node.marks & self.chrome or node.holds & (BLOCK | PRE) != BLOCK:
            return False
        if node.parent.tag in ("blockquote", "figure"):  # there a footer names the source
            return False
        # Contents stay on a page with little else.
        if node.marks & CONTENTS and self.root.prose < MAX_BOX_CHARS and is_contents(node):
            return False
        if node.holds & TABS and node.size < SHORT_TEXT_CHARS:
            return False
        if node.tag == "footer" and node.parent.tag == "article":  # an article's footer names its author
            return False
        is_plainly_so = node.tag == "footer" or node.marks & CONSENT or node.prose <= SHORT_TEXT_CHARS
        share = 1 if is_plainly_so or self.root.holds & MAIN else CLEAR_MAJORITY_SHARE
        return not self.is_wrapper(node, share)

    def looks_like_clutter(self, node: Node) -> bool:
        marks = node.marks
        if is_side_note(node) or is_side_note(node.parent) or (not node.size and icon_sign(node)):
            return False
        if marks & CLUTTER or (marks & LINKED_CLUTTER and node.linked):
            return True
        if node.holds & TITLE or marks & HEADING:
            return False
        if marks & SMALL_CLUTTER and node.prose < MAX_LABEL_CHARS:
            is_note = marks & BLOCK and not node.linked and (marks & CALLOUT or node.tag == "details")
            return not (is_note or node.holds & TABLE or is_contents(node))
        if node.get("aria-hidden") == "true" and node.size < MAX_LABEL_CHARS:
            # In a note, such an element is the title.
            return node.parent.tag != "aside" and not node.parent.marks & CALLOUT
        if node.tag == "header":
            heads_the_story = node.parent.tag == "article" and node.parent.prose > self.root.prose * THIRD
            return node.linked > max(MAX_LABEL_CHARS, node.prose) and not heads_the_story
        if self.is_thread:  # forms and asides hold posts and their authors
            return "signature" in node.get("class")
        return is_beside_text(node)

    def is_clutter(self, node: Node) -> bool:
        if not self.looks_like_clutter(node) or not stands_alone(node):
            return False
        return not (node.holds & PRE or self.is_wrapper(node, HALF) or self.signs_a_post(node))

    def is_comments(self, node: Node) -> bool:
        """Whether this holds comments.

        One run of paragraphs straight after the title is the post, whatever its class.
        """
        if not node.holds & BLOCK or self.is_wrapper(node, 1):
            return False
        before = node.previous()
        if before.holds & TITLE and before.prose < MAX_LINE_CHARS:
            return len(paragraph_runs(node, Counter())) != 1
        return True

    def drop_comments(self) -> None:
        """Drop the comments. If they dwarf the rest they stay, and the page is a thread, unless it marks a story."""
        comments = outermost_marked(self.root, COMMENTS, self.is_comments)
        self.is_thread = not self.prune(comments, 0 if self.root.holds & STORY else FIFTH)

    def signs_a_post(self, node: Node) -> bool:
        if not self.is_thread or not INITIALS_CHARS < node.size < MAX_LINE_CHARS:
            return False
        for link in outward_links(node):
            names = f"{node.get('class')} {link.get('class')} {link.get('href')}"
            if AUTHOR_MARK.search(names[:MAX_SIGN_CHARS]):
                return True
        return False

    def is_signpost(self, node: Node) -> bool:
        """Whether this is a box's label, or a block of links that no list, note, post or introduction claims."""
        if node.size == node.parent.size or node.holds & (TITLE | PRE | TABLE | FOOTNOTE):
            return False
        if node.linked <= node.size * CLEAR_MAJORITY_SHARE:
            return is_box_label(node) and stands_alone(node)
        is_note = (node.marks | node.parent.marks) & (CALLOUT | FOOTNOTE)
        if is_note or node.parent.tag in ("li", "dd") or self.signs_a_post(node):
            return False
        if node.tag == "p":  # in a news story, a paragraph that is a link advertises other news
            return self.statements.is_news and node.linked > MIN_HEADLINE_CHARS
        if node.find(*LIST_TAGS) in (node, *node.parts()[:1]):  # a list may have a wrapper
            return not is_led_up_to(node)
        return node.tag not in TEXT_BLOCKS and node.tag != "header"

    def find_title(self) -> Node | None:
        """The longest heading that the page's title holds."""
        named = only_letters(" ".join(self.statements.all("<title> og:title @headline")))
        headings = outermost_marked(self.root, HEADING, may_be_title, least=1)
        titles = (heading for heading in headings if only_letters(heading.text()) in named)
        return max(titles, key=lambda heading: heading.size, default=None)

    def find_story(self, *, is_titled: bool) -> None:
        """If a run of paragraphs makes a story, drop the teasers around it."""
        root = self.root
        runs = paragraph_runs(root, Counter({root: 0}))
        core, size = runs.most_common(1)[0]
        if size < MIN_STORY_CHARS or is_teasers(core):
            return
        says_so = self.statements.is_article
        if not says_so and size <= root.size * THIRD:
            return
        is_sure = says_so and size > LONG_STORY_CHARS
        self.prune(teasers_around(core), 0 if is_sure else HALF)
        if says_so or is_titled:
            self.story = [each for each in core.lineage() if each.prose > root.prose * STORY_SHARE]

    def narrow(self) -> None:
        """Descend while one block holds most of the text, and drop what stands beside it."""
        node = self.root
        is_framed = False  # whether we have passed through an <article> or a <main>
        while blocks := node.blocks():
            best = max(blocks, key=lambda block: (is_titled_main(block), block.prose))
            if best.tag in TEXT_BLOCKS or best.prose <= node.prose * self.share_needed(best, blocks):
                return
            is_framed |= node.tag in ("article", "main")
            for index, child in enumerate(node.children):
                if isinstance(child, str):
                    node.children[index] = ""
                elif child is not best and not self.comes_along(child, best, is_framed):
                    drop_content([child])
            node = best

    def comes_along(self, node: Node, best: Node, is_framed: bool) -> bool:
        """Whether a sibling of the main block stays: the title, the lead, a first post, or more of the article."""
        if node.label and best.label:  # they are panels of the same tabs
            return True
        if node.index > best.index:
            return is_framed and is_sequel(node, best)
        if best.holds & TITLE and not (is_framed or self.is_thread):
            return False
        return is_lead(node)

    def share_needed(self, best: Node, siblings: list[Node]) -> float:
        """The share of its parent's text that a block needs to count as the content.

        It is less if the page marks it so.
        """
        if best.holds & MAIN:
            return 0 if is_titled_main(best) else FIFTH
        parent = best.parent
        if parent.prose < SHORT_TEXT_CHARS:
            return 1
        kind = best.get("class")
        has_kin = sum(each.get("class") == kind for each in siblings) > 1
        if self.is_thread and has_kin:
            return 1
        marked = [each for each in siblings if each.holds & OWN_CONTENT]
        if marked == [best] and not self.is_thread:
            return HALF
        if any(each.tag in TEXT_BLOCKS and each.prose and not each.marks & TITLE for each in siblings) or any(
            parent.texts()
        ):
            return 1
        is_one_of_several = has_kin and (kind or best.tag != "div")
        if best in self.story and not is_one_of_several:
            return 0
        return DOMINANT_AMONG_ALIKE_SHARE if has_kin else DOMINANT_SHARE


# --- Text as CommonMark ---

# Until a line is finished, our own markup stands between NULs, which libxml2 never yields, so that only the page's
# text is escaped.
LINE_BREAK = "\0<br>\0"
RAISED_BEFORE_DIGIT = re.compile(r"\0([\^_])([^\0(]+)\0(?=\d)")  # 2^(3)4 is not 2^34
FRACTION = re.compile(r"\0\^(\d+)\0[/⁄]\0\\_(\d+)\0")  # a superscript, a slash and a subscript
# TeX that a page leaves in its text for a script to typeset. Each form ends at the next delimiter of its kind.
TEX_IN_TEXT = re.compile(
    r"""(?<!\\)( \\\( (?:[^\\\0]|\\[^()\0])++ \\\) | \\\[ (?:[^\\\0]|\\[^\[\]\0])++ \\\] | \$\$ [^$\0]++ \$\$
        | \$ (?=[^$\0]*[\\^{]) [^\s$\0] [^$\0]*+ (?<!\s) \$ (?!\d)
        | \\begin\{ (?:[^\\\0]|\\(?!begin|end)[^\0])++ \\end\{[\w*]+\} )""",
    re.X,
)


def tex_markup(tex: str) -> str:
    """Mark TeX as our own markup.

    It is not escaped, so spaces, which TeX ignores, keep it from forming a tag or link.
    """
    return "\0" + re.sub(r"(?<=<)(?=[A-Za-z/!?])|(?<=\])(?=\()", " ", tex).replace("`", "‘") + "\0"


def escape_text(text: str) -> str:
    if "\\" not in text and "$" not in text:
        return escape_inline(text)
    pieces = TEX_IN_TEXT.split(text)
    pieces[::2] = map(escape_inline, pieces[::2])
    pieces[1::2] = (tex_markup(tex).strip("\0") for tex in pieces[1::2])
    return "".join(pieces)


def finish_line(marked: str) -> str:
    if "\0" not in marked:
        return escape_text(marked).strip()
    marked = marked.replace("\0**\0\0**\0", "").replace("\0*\0\0*\0", "").replace("\0~~\0\0~~\0", "")
    if "\0^" in marked or "\0_" in marked:
        marked = RAISED_BEFORE_DIGIT.sub("\0\\1(\\2)\0", FRACTION.sub(r" \1/\2", marked))
    pieces = marked.replace("!\0[", "\0\\![").split("\0")
    pieces[::2] = map(escape_text, pieces[::2])
    return "".join(pieces).strip()


def finish_lines(marked: str) -> list[str]:
    """Inline content as lines of Markdown, one for each <br>."""
    return list(map(finish_line, one_line(marked).split(LINE_BREAK)))


def enclose_in_markup(opening: str, text: str, closing: str) -> str:
    """Put markup around the text, inside the spaces and breaks at its ends."""
    core = text.strip().removeprefix(LINE_BREAK).removesuffix(LINE_BREAK).strip()
    if not INVISIBLE.sub("", core).strip():
        return text
    before, _, after = text.partition(core)
    core = core.replace(LINE_BREAK, " ")
    return f"{before}\0{opening}\0{core}\0{closing}\0{after}"


def inline_link(label: str, url: str) -> str:
    if not url:
        return label
    if label.strip() == url:
        return label.replace(url, f"\0<{url}>\0")
    if "[" in label or "]" in label:
        pieces = label.split("\0")
        pieces[::2] = (re.sub(r"[\[\]]", "\0\\\\\\g<0>\0", piece) for piece in pieces[::2])
        label = "\0".join(pieces)
    return enclose_in_markup("[", label, f"]({url})")


def needs_space(left: str, right: str) -> bool:
    """Whether two elements that touch in the source are separate words, which style sheets would set apart."""
    if left[-2:] + right[:2] in (")\0\0[", "`\0\0`"):  # these are two links, or two pieces of code
        return True
    if len(left) <= 2:  # a drop cap or a currency sign joins what follows
        return False
    last = left[-1]
    first = right[0]
    if first.isdigit():
        return last.islower()
    ends_word = last.islower() or last.isdigit() or last in ".:)?!"
    return ends_word and (first.isupper() or first in "$€£")


# --- Code, lists, tables and pictures ---

LINE_TAGS = word_set("div li p tr")
DIFF_SIGNS = {ADDED: "+", REMOVED: "-"}


def diff_sign(line: Node) -> str:
    """The sign that a style sheet puts before a changed line, unless its text begins with it."""
    sign = DIFF_SIGNS.get(line.marks & (ADDED | REMOVED), "")
    return "" if line.text().lstrip().startswith(sign) else sign


class CodeText:
    """Code as the page shows it. Highlighters end lines with newlines, <br>, blocks, or only in their style sheet."""

    def __init__(self, node: Node) -> None:
        self.pieces: list[str] = []
        self.row = 0
        self.sign = ""  # the + or - that the next text of a changed line gets
        self.anchors: list[tuple[str, int]] = []  # each anchor, with its row
        self.read(node)
        self.text = "".join(self.pieces)

    def add(self, text: str) -> None:
        self.pieces.append(self.sign + text)
        self.sign = ""
        self.row += text.count("\n")

    def end_line(self) -> None:
        if self.pieces and not self.pieces[-1].endswith("\n"):
            self.pieces.append("\n")
            self.row += 1

    def read(self, node: Node) -> None:
        after_line = False
        for child in node.children:
            if isinstance(child, str):
                self.add(child)
                after_line = False
            elif child.tag == "br":
                self.add("\n")
            else:
                begins_line = is_line(child) or (child.tag in LINE_TAGS and node.tag != "span")
                if begins_line and (after_line or child.marks & BLOCK):
                    self.end_line()
                self.element(child, begins_line)
                after_line = begins_line

    def element(self, node: Node, begins_line: bool) -> None:
        self.anchors += zip(node.anchors, repeat(self.row))
        if begins_line:
            self.sign = self.sign or diff_sign(node)
        count = len(self.pieces)
        self.read(node)
        if begins_line and len(self.pieces) == count:
            self.add("")  # an empty line is a line too
        if begins_line and node.holds & BLOCK:
            self.end_line()


JOINING_TAGS = word_set("br ol p pre ul")


def list_items(listing: Node) -> list[list[Node]]:
    """A list's items. What stands between them, like a misplaced sublist, joins the item before it."""
    items: list[list[Node]] = []
    for child in listing.children:
        item = Node("span", [child], size=len(child.strip())) if isinstance(child, str) else child
        joins = items and item.tag in JOINING_TAGS
        if item.tag == "li" or ((item.size or item.holds & GRAPHIC) and not joins):
            items.append([item])
        elif items:
            items[-1].append(item)
    return items


MAX_SPANNED_COLUMNS = 64
CELL_CHARS = 500  # a cell with more text than this, and a heading, is a column of the page


def table_rows(node: Node, rows: list[list[Node]], strays: Children) -> None:
    """Sort a table into rows of cells, and the rest (captions, misplaced text), which browsers show above it."""
    for child in sorted(node.children, key=lambda child: getattr(child, "tag", "") == "tfoot"):
        if isinstance(child, str) or child.tag == "caption" or not child.holds & BLOCK:
            strays.append(child)
        elif child.tag in ("td", "th"):
            rows[-1].append(child)
        else:
            if child.tag == "tr":
                rows.append([])
            table_rows(child, rows, strays)


def overflows_cell(cell: Node) -> bool:
    """Whether a cell holds a table or lines of code, which a Markdown cell cannot."""
    if cell.holds & TABLE:
        return True
    return bool(cell.holds & PRE) and "\n" in cell.text().strip()


def is_layout(table: Node, rows: list[list[Node]]) -> bool:
    cells = list(chain(*rows))
    if len(rows) < 2 or len(cells) == len(rows):
        return True
    if table.get("role") in ("presentation", "none"):
        return True
    if any(map(overflows_cell, cells)):
        return True
    is_headed = any(cell.tag == "th" for cell in cells)
    return not is_headed and any(cell.size > CELL_CHARS * (1 if cell.holds & HEADING else 2) for cell in cells)


def placed_cells(rows: list[list[tuple[Node, str]]]) -> list[dict[int, str]]:
    """Each row's texts by their columns. A short one is repeated down its rowspan, so that every row stands alone."""
    grid = []
    spans: dict[int, tuple[int, str]] = {}  # by column: the row that the span ends before, and its text
    for index, row in enumerate(rows):
        line = {column: text for column, (end, text) in spans.items() if end > index}
        column = 0
        for cell, text in row:
            while column in line:
                column += 1
            line[column] = text
            width = leading_integer(cell.get("colspan"), 1) or 1
            spanned = range(column, min(column + width, MAX_SPANNED_COLUMNS))
            if "rowspan" in cell.attrs and spanned:
                # A rowspan of 0 means all the remaining rows.
                height = leading_integer(cell.get("rowspan"), 1) or len(rows)
                end = index + height
                spans |= dict.fromkeys(spanned, (end, ""))
                if len(text) <= MAX_LABEL_CHARS:
                    spans[column] = (end, text)
            column += len(spanned) or 1
        grid.append({column: text for column, text in line.items() if text})
    return grid


def table_markdown(grid: list[dict[int, str]]) -> str:
    """Write a table, without the columns that are empty throughout or the empty cells that end a row."""
    columns = sorted(set().union(*grid))
    if not columns:
        return ""
    head, *body = grid
    rows = [[head.get(column, "") for column in columns], ["---"] * len(columns)]
    for line in body:
        width = bisect_right(columns, max(line, default=-1))
        rows.append([line.get(column, "") for column in columns[:width]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def is_headed_down_the_side(rows: list[list[Node]]) -> bool:
    first, second = rows[:2]
    return first[0].tag == second[0].tag == "th" and first[-1].tag == "td"


def icon_label(cell: Node) -> str:
    """What a screen reader says for what shows only an icon."""
    for each in cell.glance():
        label = each.first("alt", "aria-label", "title")
        if each.tag in ("", "title"):  # a dropped element and a drawing's <title> keep their text as a label
            label = each.label
        if label:
            return label[:MAX_LABEL_CHARS]
    return ""


def drawn_text(cell: Node) -> str:
    """What a cell shows that has no text. Even a nameless drawing tells it from an empty cell."""
    name = escape_line(icon_label(cell)) or icon_sign(loose_group(cell.children))
    return name or ("(icon)" if cell.find("svg") else "")


def term_of(node: Node) -> str:
    """The first line of a term or a row."""
    parts = node.parts()
    if parts and parts[0].holds & BLOCK and not any(node.texts()):
        return term_of(parts[0])
    return one_line(node.text()[:MAX_BOX_CHARS])[:MAX_LINE_CHARS]


TYPESETTER_URL = re.compile(r"/(?:\w+\.)?latex(?:\.php)?\?|/quicklatex")
SOURCE_ATTRIBUTES = ("data-src", "data-lazy-src", "data-original", "data", "src")  # a lazy `src` is a placeholder
MAX_ALT_CHARS = 500
SAYS_NOTHING = re.compile(r"\S*$|.*\.(?:png|jpe?g|gif|webp|svg)$|.*\b(?:logo|icon|avatar|thumbnail)\b", re.I | re.A)
EMBED_PIXELS = 60  # a lower frame is a button or a tracker


def is_described(image: Node, alt: str) -> bool:
    if not alt.isascii() and len(alt) > 3:  # other scripts may have no spaces
        return True
    if alt.isalpha() and image.follows_text():  # a sentence may name an icon
        return True
    return not SAYS_NOTHING.match(alt)


# --- Writing ---


@dataclass
class Definition:
    """The rows that these terms and their definition take."""

    terms: list[str]
    start: int
    end: int = 0


HARD_BREAK = "  \n"
BLANK_ROWS = re.compile(r"(?:[ >]*\n)*")
MAX_MARGIN = 36  # lists and quotes are indented by no more characters than this


class MarkdownSheet:
    """Markdown as it is written, row by row, and the rows on which the page's anchors and definitions fall."""

    def __init__(self) -> None:
        self.rows: list[str] = []  # each with the gap before it, or empty if nothing came of it
        self.gap = ""  # what comes between the last row and the next
        self.margin = ""  # the indent of the lists and quotes that we are in
        self.opening = ""  # the margin of the next row, with the markers of the items that begin there
        self.ahead = 0  # how many rows were begun but are not yet written
        self.waiting: list[str] = []  # the anchors that no text has followed yet
        self.anchors: dict[str, int] = {}
        self.definitions: list[Definition] = []

    @property
    def row(self) -> int:
        return len(self.rows) + self.ahead

    def settle(self) -> None:
        """Place the anchors that were waiting for text on the current row."""
        for name in self.waiting:
            self.anchors.setdefault(name, self.row)
        self.waiting.clear()

    def define(self) -> Definition:
        definition = Definition([], self.row)
        self.definitions.append(definition)
        return definition

    def add(self, line: str, gap: str) -> None:
        """Add a row, and set the gap that follows it."""
        text = self.opening + line if line else self.margin.rstrip()
        self.rows.append(self.gap + text)
        self.opening = self.margin
        self.gap = gap

    @property
    def blank_line(self) -> str:
        return f"\n{self.margin.rstrip()}\n"

    def end_block(self) -> None:
        if self.gap:
            self.gap = self.blank_line

    def write(self, text: str) -> None:
        for line in text.split("\n"):
            self.add(line, "\n")
        self.end_block()
        self.ahead = 0

    def write_paragraph(self, lines: list[str]) -> None:
        for line in (*lines, ""):
            if line:
                self.add(escape_block(line), HARD_BREAK)
                continue
            self.rows.append("")
            if self.gap == HARD_BREAK:
                self.end_block()
        self.ahead = 0

    def indent(self, marker: str, indent: str) -> int:
        """Enter a list's item or a quote. The result is for `outdent`."""
        width = len(self.margin)
        if width < MAX_MARGIN:
            self.margin += indent
            self.opening += marker
        return width

    def outdent(self, width: int) -> None:
        self.margin = self.margin[:width]
        self.opening = self.opening[:width]

    def finish(self) -> tuple[str, dict[str, int], list[Section]]:
        """The Markdown, with its anchors and entries."""
        markdown = "".join(self.rows)
        ends = [0, *accumulate(map(len, self.rows))]

        def start(row: int) -> int:
            return cast(Match, BLANK_ROWS.match(markdown, ends[row])).end()

        filled = bisect_left(ends, len(markdown))  # the rows after these are empty
        anchors = {name: start(row) for name, row in self.anchors.items() if row < filled}
        entries = [
            Section(term, start(each.start), ends[each.end])
            for each in self.definitions
            for term in each.terms
            if term and each.start < each.end < len(ends)
        ]
        for earlier, entry in pairwise(entries):
            entry.parent = earlier
            while entry.parent and not entry.parent.start < entry.start < entry.parent.end:
                entry.parent = entry.parent.parent
        return markdown, anchors, entries


# Flags for what inline text lies within, since Markdown can't nest markup of one kind.
IN_EMPHASIS = "*"
IN_LINK = "["
IN_ONE_ROW = "|"
EMPHASIS = {"b": "**", "del": "~~", "em": "*", "i": "*", "s": "~~", "strike": "~~", "strong": "**"}
ENCLOSED = {"option": " {} ", "q": "“{}”", "rt": "({})"}
PERMALINK_MARKS = word_set("¶ # § 🔗 ↩ ↩︎ ↑ ^")
READS_UNRAISED = re.compile(r"\W*|st|nd|rd|th|TM|\[.*\]")  # signs, ordinals and footnote marks need no ^


class MarkdownWriter:
    """Writes elements on a sheet. The methods for blocks write, and those for inline elements return marked text."""

    def __init__(self, base_url: str, allowance: int) -> None:
        self.sheet = MarkdownSheet()
        self.base_url = base_url
        self.allowance = allowance
        self.level = 1  # the level of the last heading
        self.term_level = 2  # the heading level for the terms of the current definition list
        self.definition = Definition([], 0)
        self.headed_rows: set[Node] = set()

    def spend(self, characters: int) -> None:
        self.allowance -= characters
        if self.allowance < 0:
            raise Failure("its links or tables expand to many times its size; try another source")

    def address(self, reference: str) -> str:
        url = absolute_url(self.base_url, reference)
        self.spend(len(url) or len(self.base_url))
        return link_target(url)

    def source(self, node: Node) -> str:
        reference = node.first(*SOURCE_ATTRIBUTES)
        return reference and self.address(reference)

    def blocks(self, children: Iterable[Node | str]) -> None:
        run: Children = []
        for child in children:
            if isinstance(child, str) or not child.holds & BLOCK:
                run.append(child)
                continue
            if run:
                self.paragraph(run)
                run = []
            self.sheet.waiting += child.anchors
            if child.label and child.size:
                self.paragraph([Node("b", [child.label])])
            if writer := BLOCK_WRITERS.get(child.tag):
                writer(self, child)
            else:
                self.blocks(child.children)
        if run:
            self.paragraph(run)

    def paragraph(self, run: Children) -> None:
        if marked := self.inline(run, "").strip():
            self.sheet.write_paragraph(finish_lines(marked))

    def line(self, children: Children, separator: str = " ", within: str = "") -> str:
        text = separator.join(filter(None, finish_lines(self.inline(children, within + IN_ONE_ROW))))
        if text:
            self.sheet.settle()
        return text

    def heading(self, node: Node) -> None:
        """Write a heading. If its tag was left open it holds the blocks after it, which are written as blocks."""
        end = len(node.children)
        if node.size > SHORT_TEXT_CHARS:
            end = next((block.index for block in node.blocks()), end)
        text = self.line(node.children[:end], within=IN_EMPHASIS)
        self.title(text, int(node.tag[1]))
        self.blocks(node.children[end:])

    def title(self, text: str, level: int) -> None:
        if text:
            self.level = level
            self.sheet.write("#" * level + " " + re.sub(r"(?<= )(?=#+$)", r"\\", text))

    def summary(self, node: Node) -> None:
        if node.holds & (HEADING | PRE):
            self.blocks(node.children)
        else:
            self.paragraph([Node("b", node.children)])

    def definitions(self, node: Node) -> None:
        level = self.level
        term_level = self.term_level
        self.term_level = min(level + 1, 6)
        self.blocks(node.children)
        self.level = level
        self.term_level = term_level

    def term(self, node: Node) -> None:
        """Write a term. One that links can point to, like a function's signature, becomes a heading."""
        if "dt" not in (node.previous().tag, node.parent.tag):
            self.definition = self.sheet.define()
        # libxml2 nests later terms inside an unclosed one.
        later = [part for part in node.parts() if part.tag in ("dt", "dd")]
        if later:
            node.children = node.children[: later[0].index]
            node.known_text = None
        self.definition.terms.append(term_of(node))
        if "id" in node.attrs:
            self.sheet.waiting += node.anchors_within()
            self.title(self.line([node.text()]), self.term_level)
        else:
            self.summary(node)
        self.blocks(later)

    def description(self, node: Node) -> None:
        definition = self.definition
        self.blocks(node.children)
        self.definition = definition
        definition.end = self.sheet.row

    def card(self, node: Node) -> None:
        """Write a link that holds blocks.

        Markdown cannot link those, so the link moves to the first heading or line.
        """
        inner = [each for each in node.glance() if each.size and each.marks & BLOCK]
        titles = [each for each in inner if each.marks & HEADING]
        titles += [each for each in inner if not each.blocks()]
        if titles and not node.holds & PRE:
            titles[0].children = [Node("a", titles[0].children, node.attrs, size=node.size)]
        self.blocks(node.children)

    def code(self, node: Node) -> None:
        listing = CodeText(node)
        text = INVISIBLE.sub("", listing.text).replace("\xa0", " ").rstrip()
        code = text.lstrip("\n")
        if not code:
            return
        self.sheet.settle()
        blank_rows = len(text) - len(code)
        for name, row in listing.anchors:
            below_fence = max(0, 1 + row - blank_rows)
            self.sheet.anchors.setdefault(name, self.sheet.row + below_fence)
        self.sheet.write(fenced(code, language_of(node)))

    def quotation(self, node: Node) -> None:
        width = self.sheet.indent("> ", "> ")
        self.blocks(node.children)
        self.sheet.outdent(width)
        self.sheet.end_block()

    def listing(self, node: Node) -> None:
        if node.tag != "ol" and node.holds & HEADING:
            self.blocks(node.children)  # items with headings are sections, and belong in the outline
            return
        sheet = self.sheet
        items = list_items(node)
        step = -1 if "reversed" in node.attrs else 1
        count = leading_integer(node.get("start"), 1 if step > 0 else len(items))
        if items:
            self.blocks(node.children[: items[0][0].index])  # these hold no text, but may have anchors
        is_sublist = node.parent.tag in ("li", "ul", "ol")
        # CommonMark lets only a list that starts at 1 interrupt a paragraph.
        if is_sublist and count == 1 and sheet.gap == sheet.blank_line:
            sheet.gap = "\n"
        for item in items:
            count = leading_integer(item[0].attrs.get("value"), count)
            marker = f"{max(count, 0)}. " if node.tag == "ol" else "- "
            width = sheet.indent(marker, " " * len(marker))
            self.blocks(item)
            if sheet.gap and sheet.opening == sheet.margin:  # the item was not empty
                sheet.gap = "\n"
            sheet.outdent(width)
            count += step
        sheet.end_block()

    def table(self, node: Node) -> None:
        rows: list[list[Node]] = [[]]
        strays: Children = []
        table_rows(node, rows, strays)
        rows = list(filter(None, rows))
        if is_layout(node, rows):
            if rows and rows[0][0].tag == "th":
                self.headed_rows.update(row[0].parent for row in rows[1:])
            self.blocks(node.children)
            return
        spans = sum("rowspan" in cell.attrs for cell in chain(*rows))
        self.spend(len(rows) * min(MAX_SPANNED_COLUMNS, spans))
        self.blocks(strays)
        if is_headed_down_the_side(rows):
            rows.insert(0, [])
        grid = placed_cells(self.cells(rows))
        if markdown := table_markdown(grid):
            self.sheet.write(markdown)

    def cells(self, rows: list[list[Node]]) -> list[list[tuple[Node, str]]]:
        """Each cell with its text, in the rows that have any."""
        kept: list[list[tuple[Node, str]]] = []
        for row in rows:
            self.sheet.ahead = len(kept) + bool(kept)  # the rule under the header is a row too
            texts = list(map(self.cell, row))
            if any(texts) or not row:
                kept.append(list(zip(row, texts, strict=True)))
            if any(texts) and row[-1].tag == "td":
                definition = self.sheet.define()
                definition.terms.append(term_of(row[0]))
                definition.end = definition.start + 1
        self.sheet.ahead = 0
        return kept

    def cell(self, node: Node) -> str:
        for each in islice(node.lineage(), 3):  # the anchors of its row and of its group of rows lead here too
            self.sheet.waiting += each.anchors
        text = self.line(node.children, "<br>")
        return (text or drawn_text(node)).replace("|", "\\|")

    def row(self, node: Node) -> None:
        """Write a row's cells as blocks. In a table with a header, the row is the definition of its first line."""
        definition = self.sheet.define()
        if node in self.headed_rows and not node.holds & HEADING:
            definition.terms.append(term_of(node))
        self.blocks(node.children)
        definition.end = self.sheet.row

    def inline(self, children: Children, within: str) -> str:
        pieces = [""]
        after_element = False
        for child in children:
            if isinstance(child, str):
                if self.sheet.waiting and child.strip():
                    self.sheet.settle()
                pieces.append(child)
                after_element = False
            elif text := self.element(child, within):
                before = pieces[-1]
                if after_element and needs_space(before, text):
                    pieces.append(" ")
                elif text.startswith("\0_") and not before[-1:].isalnum():
                    text = f"\0\\{text[1:]}"  # this subscript's mark could open emphasis
                pieces.append(text)
                after_element = True
        return "".join(pieces)

    def element(self, node: Node, within: str) -> str:
        if node.anchors:
            self.sheet.waiting += node.anchors
        if not node.size and node.tag in ("i", "svg"):
            return self.inline(node.children, within) + self.icon(node, within)
        if writer := INLINE_WRITERS.get(node.tag):
            return writer(self, node, within)
        if node.marks & BLOCK:
            text = self.line_break(node, within) + self.inline(node.children, within)
            return text + self.line_break(node, within)
        text = self.inline(node.children, within)
        if node.marks & REMARK or (is_footnote(node) and not any(map(is_footnote, node.parts()))):
            return f" ({text.strip()})"  # a style sheet sets it apart, or puts it in the margin
        return text

    def line_break(self, _node: Node, within: str) -> str:
        if IN_ONE_ROW not in within:
            self.sheet.ahead += 1
        return LINE_BREAK

    def link(self, node: Node, within: str) -> str:
        href = node.attrs.get("href", "#").strip()
        if href.startswith("#") or IN_LINK in within:  # a link within the page would lead nowhere new
            label = self.inline(node.children, within)
            if node.marks & FOOTNOTE and label.isdigit() and node.follows_text():
                return f"\0^{label}\0"
            is_permalink = node.size < MAX_WORD_CHARS and one_line(label) in PERMALINK_MARKS
            return "" if is_permalink and "href" in node.attrs else label
        label = self.inline(node.children, within + IN_LINK + IN_ONE_ROW)
        if not label:
            return ""
        text = inline_link(label, self.address(href))
        if IN_ONE_ROW not in within:
            self.sheet.ahead += text.count(LINE_BREAK)
        return text

    def image(self, node: Node, _within: str) -> str:
        if node.get("aria-hidden") == "true":
            return ""
        alt = one_line(node.get("alt"))[:MAX_ALT_CHARS]
        if TEX_COMMAND.search(alt) or TYPESETTER_URL.search(node.get("src")):
            return tex_markup(dollar_tex(alt))
        if "emoji" in node.get("class"):
            return alt
        if not is_described(node, alt):
            return ""
        url = self.source(node)
        if not url or node.parent.tag == "noscript":  # an image in <noscript> repeats a lazy one beside it
            return ""
        self.sheet.settle()
        label = escape_inline(alt.replace("[", "(").replace("]", ")"))
        return f"\0![{label}]({url})\0"

    def embed(self, node: Node, within: str) -> str:
        rest = self.inline(node.children, within)
        url = self.source(node)
        height = node.get("height")
        is_tiny = "%" not in height and leading_integer(height, EMBED_PIXELS) < EMBED_PIXELS
        if not url or is_tiny or IN_LINK in within:
            return rest
        self.sheet.settle()
        label = node.first("title", "aria-label", "name") or node.tag
        return f" {inline_link(label, url)} {rest}"

    def icon(self, node: Node, within: str) -> str:
        """A tick or a cross says whether the item beside it holds."""
        is_button = IN_LINK in within or node.parent.marks & CONTROL
        sign = "" if is_button else icon_sign(node)
        return f" {sign} " if sign and (node.parent.size or node.is_within("li")) else ""

    def checkbox(self, node: Node, _within: str) -> str:
        # A checkbox before a side note only opens that note.
        if node.get("type") != "checkbox" or any(map(is_footnote, node.following()[:1])):
            return ""
        parent = node.parent
        in_task = parent.tag in ("li", "p", "td") or "task" in parent.get("class")
        if not in_task and "disabled" not in node.attrs:  # such a box belongs to a form, or opens a menu
            return ""
        return "[x] " if "checked" in node.attrs else "[ ] "

    def emphasis(self, node: Node, within: str) -> str:
        mark = EMPHASIS[node.tag]
        text = self.inline(node.children, within + mark[0])
        if mark[0] in within:
            return text
        return LINE_BREAK.join([enclose_in_markup(mark, part, mark) for part in text.split(LINE_BREAK)])

    def enclosed(self, node: Node, within: str) -> str:
        return ENCLOSED[node.tag].format(self.inline(node.children, within))

    def code_span(self, node: Node, within: str) -> str:
        match node.children:
            case [Node(tag="a") as link]:  # code cannot hold a link, but a link can hold code
                link.children = [Node("code", link.children)]
                return self.element(link, within)
        listing = CodeText(node)
        self.sheet.waiting += dict(listing.anchors)
        code = one_line(listing.text)
        if not code:
            return listing.text
        self.sheet.settle()
        fence = backticks(code, 1)
        if code[0] == "`" or code[-1] == "`":
            code = f" {code} "
        before = " " if listing.text[0].isspace() else ""
        after = " " if listing.text[-1].isspace() else ""
        return f"{before}\0{fence}{code}{fence}\0{after}"

    def formula(self, node: Node, _within: str) -> str:
        self.sheet.settle()
        return tex_markup(node.text())

    def raised(self, node: Node, within: str) -> str:
        marked = self.inline(node.children, within)
        text = one_line(node.text()[:MAX_LINE_CHARS])
        if node.size > MAX_LINE_CHARS or LINE_BREAK in marked or READS_UNRAISED.fullmatch(text):
            return marked
        mark = "^" if node.tag == "sup" else "_"
        if "\0" not in marked and re.fullmatch(r"[-−+]?\w+", text):
            return f"\0{mark}{text}\0"
        return enclose_in_markup(f"{mark}(", marked, ")")


BLOCK_WRITERS: dict[str, Callable[[MarkdownWriter, Node], None]] = {
    **dict.fromkeys(("h1", "h2", "h3", "h4", "h5", "h6"), MarkdownWriter.heading),
    **dict.fromkeys(("ul", "ol", "menu"), MarkdownWriter.listing),
    **dict.fromkeys(("pre", "textarea", "xmp"), MarkdownWriter.code),
    "a": MarkdownWriter.card,
    "blockquote": MarkdownWriter.quotation,
    "dd": MarkdownWriter.description,
    "dl": MarkdownWriter.definitions,
    "dt": MarkdownWriter.term,
    "summary": MarkdownWriter.summary,
    "table": MarkdownWriter.table,
    "tr": MarkdownWriter.row,
}
INLINE_WRITERS: dict[str, Callable[[MarkdownWriter, Node, str], str]] = {
    **dict.fromkeys(EMPHASIS, MarkdownWriter.emphasis),
    **dict.fromkeys(ENCLOSED, MarkdownWriter.enclosed),
    **dict.fromkeys(("code", "kbd", "pre", "samp", "tt"), MarkdownWriter.code_span),
    **dict.fromkeys(("audio", "embed", "frame", "iframe", "object", "video"), MarkdownWriter.embed),
    **dict.fromkeys(("sup", "sub"), MarkdownWriter.raised),
    "a": MarkdownWriter.link,
    "br": MarkdownWriter.line_break,
    "img": MarkdownWriter.image,
    "input": MarkdownWriter.checkbox,
    "math": MarkdownWriter.formula,
}


# --- Pages ---


@dataclass(frozen=True)
class Conversion:
    """A page as Markdown, with what else its HTML tells."""

    document: Document
    facts: Facts
    hidden_chars: int  # the size of the text that the page hides
    refresh: str  # the URL to which a <meta refresh> sends the reader at once
    omitted: frozenset[str]  # the ids of text that was left out


# The elements that may say something about the page, or about other elements.
TELLING_TAGS = STATING_TAGS | {"meta"}
TELLING_ATTRIBUTES = word_set("aria-controls itemprop rel role").union(TEX_ATTRIBUTES)


def expansion_limit(source: str | bytes) -> int:
    """The most characters that a source may become. Absolute links and spanned cells could make gigabytes of it."""
    return 2_000_000 + 4 * len(source)


def mark_related_nodes(telling: list[Node], ids: NodesById) -> None:
    """Mark the elements that attributes point out, and label an accepted answer."""
    for node in telling:
        mark_by_attributes(node, ids)
    accepted = [node for node in telling if "acceptedAnswer" in node.get("itemprop")]
    if len(accepted) == 1:  # a list of frequent questions marks all its answers so
        accepted[0].label = "Accepted answer"


def drop_classes(root: Node, names: frozenset[str]) -> None:
    for node in root.walk():
        if names.intersection(node.get("class").split()):
            drop_content([node])


def convert_html(html: str, url: str, *, full_page: bool = False, without: frozenset[str] = frozenset()) -> Conversion:
    """Convert a page. `without` names classes whose elements are left out."""
    source, menu_ids = (html, []) if full_page else cut_menus(html)
    unseen = UNSEEN_TAGS if full_page else UNSEEN_TAGS | FIELDS_AND_DRAWINGS
    with parsed_nodes(source, unseen) as nodes:
        root = nodes[0]
        telling = [node for node in nodes if node.tag in TELLING_TAGS or not TELLING_ATTRIBUTES.isdisjoint(node.attrs)]
        statements = PageStatements(telling)
        base = absolute_url(url, statements.first("<base>")) or url
        refresh = statements.refresh(base, root)
        ids = find_anchors(nodes)
        if without:
            drop_classes(root, without)
        mark_related_nodes(telling, ids)
        selector = ContentSelector(root, statements, url)
        mark_and_drop_chrome(root, lambda node: not full_page and selector.is_chrome(node))
        mend_markup(root, ids)
        prose = root.prose
        drop_unseen(root)
        hidden_chars = prose - root.prose
        if not full_page:
            selector.select()
        writer = MarkdownWriter(base, allowance=expansion_limit(html))
        writer.blocks(root.children)
    markdown, anchors, entries = writer.sheet.finish()
    return Conversion(
        document=Document(markdown, anchors=anchors, entries=entries),
        facts=replace(statements.facts(), next_page=statements.next_page(base, root)),
        hidden_chars=hidden_chars,
        refresh="" if refresh == url else refresh,
        omitted=frozenset(ids).union(menu_ids).difference(anchors, [""]),  # an empty id is no place
    )


def html_to_markdown(html: str, url: str = "") -> str:
    """The main content of a page as CommonMark, with its links made absolute against `url`."""
    return convert_html(html, url).document.text


if __name__ == "__main__":
    main()
