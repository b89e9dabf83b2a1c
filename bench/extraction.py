"""Score main-content extraction beside the dedicated extractors.

uv run --python 3.12 --with trafilatura --with rs-trafilatura bench/extraction.py DATA_SET

DATA_SET is the folder dev of a clone of WCXB, or a clone of article-extraction-benchmark.
"""

import asyncio
import re
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from statistics import mean

import lxml.html
import rs_trafilatura
import trafilatura
from common import Sample, load_samples, page_reader, print_table, recall_and_f1, words

from test_searxng_mcp import body_of

PEERS = {
    "rs-trafilatura": lambda html, url: rs_trafilatura.extract(html, url=url).main_content,
    "trafilatura": lambda html, url: trafilatura.extract(html, url=url, output_format="markdown"),
}
EXTRACTORS = ["searxng-mcp", *PEERS]


async def extracted(name: str, sample: Sample, read: Callable[[Sample], Awaitable[str]]) -> str:
    """Ours is what read_url returns below its header, which is nothing if it fails."""
    if name in PEERS:
        return PEERS[name](sample.html, sample.url) or ""
    return body_of(await read(sample))


def code_lines(text: str) -> str:
    """Lines without the margin of a list or a quote, which keeps their indentation comparable."""
    return "\n".join(
        filter(None, (line.lstrip(" >\t\xa0").rstrip() for line in text.replace("\xa0", " ").splitlines()))
    )


def structures(sample: Sample) -> tuple[list[str], list[list[str]]]:
    """The blocks of code and the last rows of data tables that belong to the content."""
    root = lxml.html.document_fromstring(sample.html.encode() or b"<p>", lxml.html.HTMLParser(encoding="utf-8"))
    truth = " ".join(words(sample.truth))
    code = [code_lines(pre.text_content()) for pre in root.iter("pre")]
    last_rows = root.xpath("//table[.//th and not(.//table) and count(.//tr) > 2]/descendant::tr[last()][*[2]]")
    rows = [words(" ".join(cell.text_content() for cell in row.xpath("*"))) for row in last_rows]
    return (
        [block for block in code if "\n" in block and len(words(block)) > 5 and " ".join(words(block)) in truth],
        [row for row in rows if len(row) > 2 and " ".join(row) in truth],
    )


def precision(markdown: str, truth: str) -> float:
    got = Counter(words(markdown))
    if not got:
        return 0 if truth else 1
    return (got & Counter(re.findall(r"\w+", truth.lower()))).total() / got.total()


async def main(samples: list[Sample]) -> None:
    async with page_reader() as read:
        await score(samples, read)


async def score(samples: list[Sample], read: Callable[[Sample], Awaitable[str]]) -> None:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        code, rows = structures(sample)
        for name in EXTRACTORS:
            began = time.process_time()
            markdown = await extracted(name, sample, read)
            scores["CPU per page, ms"][name].append(1000 * (time.process_time() - began))
            recall, f1 = recall_and_f1(markdown, sample.truth)
            scores[f"F1, {sample.kind}"][name].append(f1)
            for group in ("all pages", "held-out pages" if sample.held_out else "tuning pages"):
                scores[f"F1, {group}"][name].append(f1)
                scores[f"Half the content lost, {group}"][name].append(recall < 0.5)
                scores[f"Over half clutter, {group}"][name].append(precision(markdown, sample.truth) < 0.5)
            scores["Characters per page"][name].append(len(markdown))
            lines, table_lines = code_lines(markdown), [words(line) for line in markdown.splitlines() if "|" in line]
            scores["Whole code blocks"][name] += [block in lines for block in code]
            scores["Whole table rows"][name] += [row in table_lines for row in rows]
    forms = {"F1": ".3f", "CP": ".1f", "Ch": ",.0f"}
    table = {
        row: [format(mean(values), forms.get(row[:2], ".1%")) for values in by_name.values()]
        for row, by_name in sorted(scores.items())
        if all(by_name.values())  # news has no code
    }
    print_table(EXTRACTORS, table)


if __name__ == "__main__":
    asyncio.run(main(load_samples()))
