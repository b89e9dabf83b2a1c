"""Grow repeated fragments tenfold through all that reads a stranger's text. Exits 1 if a time grows faster than that.

It also exits 1 if an input that is converted in a thread, where it can't be stopped, could take too long there.
Fragments that are picked by hand miss rules, so each piece of HTML in the tests is grown in several ways too.

uv run bench/growth.py [WORD]        (Unix; with a word, only the cases whose names hold it)
"""

import json
import math
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from heapq import nlargest

from common import print_table

import searxng_mcp as product
from searxng_mcp import Document, Download, Failure, Page, ReadRequest, SearchRequest
from test_searxng_mcp import MARKUP, SELECTION, hit, jina_reply, results

URL = "http://site.example/a/b"
PAGE_CHARS = 200_000
WORST_RATIO = 30  # linear work gives 10, and quadratic work 100
NOISE_SECONDS = 0.03  # a shorter time says nothing about growth
LIMIT_SECONDS = 3  # which is also the longest that a conversion may hold a thread
ROWS = 10

# Fixed and repeated parts in turn, a fixed one first. In a repeated part, {n} counts up.
Shape = tuple[str, ...]

HTML: list[Shape] = [
    ("<p><b>©</b>", " ", "\na"),
    ("<p>a<script type=application/ld+json>[", "{},", "{}]</script>"),
    ("<s>" * 100, "a<br>"),
    ("", "<s>", "", "a<br>"),
    ("<p>", "[a]("),
    ("<pre>", '<div class="gutter">' * 150 + "1\n" * 500 + "</div>" * 150),
    ('<div class="gutter">' * 150, "<pre>1\n2</pre>"),
    ("", "<div>", "a"),
    ("", "<ul><li>a"),
    ("", "<blockquote>a"),
    ("", "<table><tr><td>a"),
    ("<table><tr>", "<th>a", "", "<tr><td>b"),
    ("<table>", "<tr><td rowspan=999 colspan=999>a"),
    ("<p", " a{n}=b", ">a"),
    ("<p>", "<a id=a{n}></a>", "a"),
    ("", "<dl><dt id=a{n}>a<dd>b"),
    ("", "<h2>a</h2>"),
    ("<p>", "<b>a</b><i>b</i>"),
    ("<p>a", " ", "b"),
    ("<p>", "*_`\\<&"),
    ("<pre>", "`", "", "\na"),
    ("<math>", "<mfrac><mi>a</mi>"),
    ("<title>", "a ", "</title><p>a"),
    ("", '<a href="/' + "()" * 2000 + '">a</a>'),
    ("", '<meta charset="a{n}">', "<p>a"),
    ("", '<template id="B:{n}"></template>', "", '<div hidden id="S:{n}"><p>a</div>'),
    ('<script type="math/tex">', "%", "</script>"),
    ('<div class="latex" data-attrs=\'', 'Expression":"a', "'></div>"),
    ('<div role="table">' * 50, '<div role="row"><div role="cell">a</div></div>'),
    ("<ul>", '<li><i class="fa-check"></i>a'),
    ("<div>", '<svg class="icon-x"></svg>'),
    ("<h2>a", '<span class="badge">b</span>'),
    ("<div class=tab>", '<div class="tab"><a href="#a">a</a><a href="#b">b</a></div>'),
    ('<link rel="canonical" href="/forum/">', '<p><a href="/{n}">Reply</a>'),
]
MARKDOWN: list[Shape] = [
    ("---\na: b\n", "-a: b\n", "\nbody"),
    ("", "[a]("),
    ("", "["),
    ("", "[\\]"),
    ("[", "[a]"),
    ("", "[a](/b) "),
    ("[a](/", "()", ")"),
    ("", "[a](#b)"),
    ("", "[a]: b\n"),
    ("", "`a``b```"),
    ("", "*a "),
    ("# a", " ", "b"),
    ("a", "\n", "b"),
    ("a", "\n ", "b"),
    ("", "\n", "a"),
    ("", "a"),
    ("", "a\n\n"),
    ("", "# a{n}\n"),
    ("", "a\n---\n\n"),
    ("", "```\na\n"),
    ("```\n", "a b\n\n"),
    ("", "`", "\n", "a b\n"),
    ("", "~", "\n", "~~~\n"),
    ("|a|\n|-|\n", "|a|\n"),
    ("|a|\n|", "-", "|\n", "|a|\n"),
    ("a", "\u0315\u0300"),
    ('a\n```json\n{"@type": "Product", "offers": [', '{"price": {n}},', "0]}\n```"),
]
TEXT: list[Shape] = [("", "a"), ("", "a,b\n"), ("", "a" + "b" * 300 + "\n"), ("a", "\r"), ("a", " ", "b")]
FEEDS: list[Shape] = [
    ("<rss>", "<item><title>Tides</title><link>/a</link><description>High water at noon.</description></item>"),
    ("<rss>", "<item><description>" + "a " * 100),
    ("<rss><item>", "<link/>"),
    ("<rss>", "<item/>"),
    ("<rss><item><description><![CDATA[", "<div class=tabs><a>a</a><a>b</a></div>", "]]></description>"),
    ("<rss><item><title>", "&amp;a"),
    ("<rss><item><description>", "&lt;h1>a&lt;/h1>"),
]
CELL = '{"metadata": {}, "cells": [{"cell_type": '
NOTEBOOKS: list[Shape] = [
    (CELL, '"markdown", "source": "```"}, {"cell_type": ', '"code", "source": "a"}]}'),
    (CELL + '"markdown", "source": "', "data:a", '"}]}'),
    (CELL + '"code", "source": "', "\\u001b[1;", '"}]}'),
    (CELL + '"code", "source": "', "`", '", "outputs": [', '{"text": "a"},', "{}]}]}"),
]
# A page's lines, and after the form feed its bookmarks.
PDF_TEXTS: list[Shape] = [
    ("", "Line {n} of the page\n", "\f", "Line {n} of the page\n"),
    ("", "Line {n} of the page\n", "\f", "A title that no line has\n"),
    ("1", ".1", "\fa"),
    ("a", "\u0315\u0300", "\fa"),
]
SEARCH_JSON: list[Shape] = [
    ('{"results": [', '{"url": "http://a.example/{n}", "title": "a"},', "{}]}"),
    ('{"results": [', '{"url": "http://a.example/", "engine": "a"},', "{}]}"),
    ('{"results": [{"content": "', "[a](* ", '"}]}'),
    ('{"results": [], "unresponsive_engines": [', '["a{n}", "b"],', '["a", "b"]]}'),
]
SEARCH_HTML: list[Shape] = [
    ('<div id="urls">', '<article class="result"><h3><a href="/{n}">Tides</a></h3><p class="content">Up</p></article>'),
    ('<div id="urls"><article class="result"><h3>', " ", "a"),
]
ARGUMENTS: list[Shape] = [
    ("a", " ", "b"),
    ("a", ", ", "b"),
    ("", "a"),
    ("", "1", "a"),
    ("", "["),
    ("", "[\\]"),
    ("", '" '),
    ("", "!a "),
    ("", "-site:a{n} "),
    ("", "a > "),
]
URLS: list[Shape] = [
    ("http://", "a.", "example/"),
    ("http://", "a:", "/"),
    ("http://a.example/", "a/"),
    ("http://a.example/", "1-"),
    ("http://a.example/?", "utm_a&"),
    ("https://github.com/a/", "a.", "/"),
    ("https://en.wikipedia.org/wiki/", ":_", "?", "a="),
]
VIEWS: dict[str, dict[str, object]] = {
    "plain": {},
    "links=false": {"links": False},
    "outline": {"read_headings": True},
    "section": {"section": "a > b"},
    "fragment": {"url": f"{URL}#b"},
    "lines": {"url": f"{URL}#L2-L999999"},
    "query": {"query": "a b"},
    "find": {"find": "a"},
    "paragraph_range": {"paragraph_range": "999999-"},
    "offset": {"offset": 10_000, "links": False},
}


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[str], object]
    shape: Shape
    chars: int = PAGE_CHARS
    content_type: str = ""  # where the case is a conversion of a download

    def __str__(self) -> str:
        parts = (f"{part[:30]!a}{' * n' * (at % 2)}" for at, part in enumerate(self.shape) if part)
        return f"{self.name}: {' + '.join(parts)}".replace("|", "\\|")


def grown(shape: Shape, chars: int) -> str:
    parts = list(shape)
    share = chars // (len(shape) // 2)
    for at in range(1, len(shape), 2):
        times = max(1, share // len(shape[at]))
        parts[at] = "".join(shape[at].replace("{n}", str(n)) for n in range(times))
    return "".join(parts)


def convert(content_type: str, text: str) -> Page:
    download = Download(URL, "local", content_type, text.encode())
    return product.converter_for(download)(download)


def html_without_links(text: str) -> str:
    return product.show_page(convert("text/html", text), ReadRequest(URL, links=False), 15_000)


def outside_reply(text: str) -> Page:
    return product.outside_page(Download(URL, "jina", "application/json", json.dumps(jina_reply(text)).encode()))


def pdf_text(text: str) -> Document:
    lines, _, titles = text.partition("\f")
    return product.pdf_document([lines], {0: [(0, title) for title in titles.splitlines()]})


def view(options: dict[str, object], text: str, *, is_markdown: bool = True) -> str:
    """The reply may grow with the page, so that work for each of its parts shows too."""
    page = Page(URL, "local", Document(text, is_markdown=is_markdown, is_file=True))
    return product.show_page(page, ReadRequest(**{"url": URL} | options), len(text) // 2)


def search_reply(reply: object, query: str = "tides") -> str:
    request = SearchRequest(query, max_results=50, max_chars=15_000)
    found = product.judge_results(product.parse_results(reply), request, product.Catalog())
    merged = product.Results(product.merge_rankings([found.hits]), [], found.failed)
    return product.Listing(request, merged, {}, product.MarkdownFormat()).text([])


def every_argument(text: str) -> None:
    for tool in (product.TOOLS[name] for name in ("search", "read_url", "read_urls")):
        for name in [*tool.parameters, text]:
            with suppress(Failure):
                tool.parse({name: text}, 15_000)


def search_for(query: str) -> None:
    product.search_form(SearchRequest(query))
    search_reply(results(*map(hit, range(30))), query)


def view_by(name: str, text: str) -> str:
    return view({name: text}, "# Tides\n\nHigh water is at noon.\n\n" * 100)


def route(text: str) -> None:
    url = product.page_url(text)
    product.reads_as_public(url)
    product.split_url(text)
    for site in product.SITES:
        site.match(url)


def shapes_from_tests() -> Iterator[Shape]:
    """Each piece repeated, then also before one long block, and with white space in each of its first texts."""
    for html in [*(html for html, _ in MARKUP.values()), *SELECTION.values()]:
        html = html.encode(errors="replace").decode()
        yield "", html
        yield "<div>", html, "</div><div>", "<p>a"
        for end in [match.end() for match in re.finditer(r">[^<\s]+", html)][:4]:
            yield html[:end] + "<i></i>", " ", "\n<i></i>a" + html[end:]


def cases() -> Iterator[Case]:
    groups: list[tuple[str, Callable[[str], object], list[Shape]]] = [
        ("outside reader", outside_reply, MARKDOWN),
        ("nested post", product.as_nested_post, MARKDOWN),
        ("PDF text", pdf_text, PDF_TEXTS),
        ("search JSON", lambda text: search_reply(json.loads(text)), SEARCH_JSON),
        ("search HTML", lambda text: search_reply(product.scrape_results(text.encode())), SEARCH_HTML),
    ]
    downloads = {
        "text/html": [*HTML, *shapes_from_tests()],
        "text/markdown": MARKDOWN,
        "text/csv": TEXT,
        "application/xml": FEEDS,
        "application/json": NOTEBOOKS,
    }
    for kind, shapes in downloads.items():
        yield from (Case(kind, partial(convert, kind), shape, content_type=kind) for shape in shapes)
    groups.append(("HTML without links", html_without_links, HTML))
    for name, options in VIEWS.items():
        groups.append((f"Markdown view, {name}", partial(view, options), MARKDOWN))
        groups.append((f"text view, {name}", partial(view, options, is_markdown=False), TEXT))
    for name, run, shapes in groups:
        yield from (Case(name, run, shape) for shape in shapes)
    for shape in ARGUMENTS:
        yield Case("arguments", every_argument, shape, 90_000)  # a list as text may have 100,000 characters
        yield Case("search query", search_for, shape, product.MAX_QUERY_CHARS)
        for name in ("section", "query", "find"):
            yield Case(f"argument {name}", partial(view_by, name), shape, product.MAX_QUERY_CHARS)
    yield from (Case("URL", route, shape, product.MAX_URL_CHARS - 100) for shape in URLS)


def interrupt(*_: object) -> None:
    raise TimeoutError


def cpu_seconds(case: Case, chars: int) -> float:
    """Infinite if it had to be stopped."""
    text = grown(case.shape, chars)
    began = time.thread_time()  # the process's clock moves only in whole ticks while the timer runs
    signal.setitimer(signal.ITIMER_PROF, LIMIT_SECONDS)
    try:
        with suppress(Failure):
            case.run(text)
    except TimeoutError:
        return math.inf
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return time.thread_time() - began


@dataclass(frozen=True)
class Growth:
    case: Case
    small: float
    large: float

    @property
    def ratio(self) -> float:
        if self.large == math.inf:
            return math.inf
        return self.large / max(self.small, NOISE_SECONDS / WORST_RATIO)

    @cached_property
    def thread_chars(self) -> int:
        """The size of the largest such input that is still converted in a thread."""
        download = Download(URL, "local", self.case.content_type, grown(self.case.shape, self.case.chars).encode())
        return int(
            self.case.chars
            * product.MAX_THREAD_EFFORT
            / product.conversion_effort(download, product.converter_for(download))
        )


def measure(case: Case) -> Growth:
    """A bad result is measured again, in case it was the machine's doing."""
    small = large = math.inf
    for _ in range(3):
        small = min(small, cpu_seconds(case, case.chars // 10))
        large = min(large, cpu_seconds(case, case.chars))
        growth = Growth(case, small, large)
        if growth.ratio <= WORST_RATIO or large > 1:
            break
    return growth


def print_growths(growths: list[Growth]) -> None:
    rows = {
        str(each.case): [f"{1000 * each.small:,.1f}", f"{1000 * each.large:,.0f}", f"{each.ratio:.0f}"]
        for each in growths
    }
    print_table(["A tenth, ms", "Whole, ms", "Ratio"], rows)


def main(word: str = "") -> int:
    signal.signal(signal.SIGPROF, interrupt)
    growths = [measure(case) for case in cases() if word in case.name]
    if not growths:
        sys.exit(f"No case has {word} in its name.\n\n{__doc__}")
    failed = sum(each.ratio > WORST_RATIO for each in growths)
    growths.sort(key=lambda each: each.ratio, reverse=True)
    print("The steepest:\n")
    print_growths(growths[: max(ROWS, failed)])
    print("The slowest of those that are linear:\n")
    print_growths(sorted(growths[failed:], key=lambda each: each.large, reverse=True)[:ROWS])
    print(f"{failed} of {len(growths)} cases grow faster than linearly.")
    conversions = [each for each in growths if each.case.content_type]
    suspects = nlargest(ROWS, conversions, key=lambda each: each.large * each.thread_chars)
    stalls = {str(each.case): cpu_seconds(each.case, each.thread_chars) for each in suspects}
    print("\nThe longest that a thread could be held:\n")
    print_table(["Seconds"], {name: [f"{seconds:.1f}"] for name, seconds in stalls.items()})
    return 1 if failed or math.inf in stalls.values() else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
