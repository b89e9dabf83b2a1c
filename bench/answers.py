"""How often one call ends with the answer, beside what a page's start and plain BM25 would give.

uv run --with markdownify bench/answers.py QUESTIONS [--max-chars 4000] [--misses]

QUESTIONS holds pages/NAME.gz, and a questions.json with a record for each question: its "page", its "set", its "kind",
the "question", and what a reply "must" hold, as a list of items that are each a list of wordings. A question of the
kind "absent" gives the "missing" term instead, which one of the reply's notes must name.
"""

import argparse
import asyncio
import gzip
import json
import math
import random
import re
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path
from statistics import mean

from common import data_folder, print_table
from readers import simulated_markdown_new

from searxng_mcp import Tools
from test_searxng_mcp import Request, World, body_of, hit, reply, results

CHUNK_CHARS = 1000
UNSEARCHABLE_SETS = ("qasper",)  # their questions don't say which paper they are about
ROWS = ("All", "Asked by people", "Model-written", "Whole lists", "Absence is stated")
SETS_BY_PEOPLE = ("nq", "qasper", "covid")


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def is_answered(text: str, item: dict) -> bool:
    """The labels of passages don't count, as they repeat headings."""
    if item["kind"] == "absent":
        return letters(item["missing"]) in letters(" ".join(re.findall(r"^\[Not in .*", text, re.M)))
    shown = letters(re.sub(r"^\[… .*|<br>|\]\(http[^ )]*\)", "", text, flags=re.M))
    return all(any(letters(wording) in shown for wording in wordings) for wordings in item["must"])


def plain_bm25(markdown: str, question: str, max_chars: int) -> str:
    """The best chunks that fit, by Okapi BM25 over whole words with its usual constants."""
    chunks = [markdown[at : at + CHUNK_CHARS] for at in range(0, len(markdown), CHUNK_CHARS)]
    counts = [Counter(re.findall(r"\w+", chunk.lower())) for chunk in chunks]
    usual_length = mean(each.total() for each in counts)
    scores = [0.0] * len(chunks)
    for word in set(re.findall(r"\w+", question.lower())):
        holders = sum(word in each for each in counts)
        rarity = math.log(1 + (len(chunks) - holders + 0.5) / (holders + 0.5))
        for at, each in enumerate(counts):
            scores[at] += rarity * each[word] / (each[word] + 1.2 * (0.25 + 0.75 * each.total() / usual_length))
    best = sorted(range(len(chunks)), key=scores.__getitem__, reverse=True)[: max_chars // CHUNK_CHARS]
    return "".join(chunks[at] for at in sorted(best))


def serve_pages(world: World, folder: Path) -> None:
    @cache
    def source(path: str) -> str:
        return gzip.decompress((folder / "pages" / f"{path.rpartition('/')[2]}.gz").read_bytes()).decode()

    @cache
    def converted(name: str) -> bytes:
        return reply(simulated_markdown_new(source(name)))

    def page(request: Request) -> bytes:
        kind = "html" if request.path.endswith(".html") else "plain"
        return reply(source(request.path), kind=f"text/{kind}; charset=utf-8")

    world.site.serve("*", page)
    world.markdown_new.serve("/", lambda request: converted(json.loads(request.body)["url"].rpartition("/")[2]))
    world.jina.serve("/", {}, 422)


def pages_for(item: dict, items: list[dict]) -> list[str]:
    """The question's page, at a random place among two others of its set."""
    rng = random.Random(item["page"])
    others = sorted({each["page"] for each in items if each["set"] == item["set"]} - {item["page"]})
    return rng.sample([item["page"], *rng.sample(others, 2)], 3)


async def replies_to(item: dict, readers: dict[str, Tools], max_chars: int) -> dict[str, tuple[str, float]]:
    """Each way's reply, and the seconds that it took. The search comes first, which lets the URL go to a reader."""
    url, question = hit(item["page"])["url"], item["question"]
    replies = {}
    for name, tools in readers.items():
        began = time.perf_counter()
        found = await tools.search(question, read_top=3, max_chars=max_chars)
        searched = time.perf_counter()
        read = await tools.read_url(url, query=question, max_chars=max_chars)
        replies[f"`read_url`, {name}"] = read, time.perf_counter() - searched
        if item["kind"] != "absent" and item["set"] not in UNSEARCHABLE_SETS:
            replies[f"`search`, {name}"] = found, searched - began
    whole = body_of(await readers["local"].read_url(url, max_chars=1_000_000, links=False))
    replies["The page's start"] = whole[:max_chars], 0
    replies["Plain BM25"] = plain_bm25(whole, question, max_chars), 0
    return replies


def rows_of(item: dict) -> list[str]:
    if item["kind"] == "absent":
        return ["Absence is stated"]
    rows = ["All", "Asked by people" if item["set"] in SETS_BY_PEOPLE else "Model-written"]
    return [*rows, "Whole lists"] if item["kind"] == "list" else rows


async def main(folder: Path, max_chars: int, *, misses: bool) -> None:
    items = json.loads((folder / "questions.json").read_bytes())
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        serve_pages(world, folder)
        readers = {
            name: await stack.enter_async_context(Tools(world.config(SEARXNG_MCP_READERS=setting)))
            for name, setting in {"local": "local", "default readers": ""}.items()
        }
        for item in items:
            world.searxng.serve("/search", results(*map(hit, pages_for(item, items))))
            for way, (text, seconds) in (await replies_to(item, readers, max_chars)).items():
                for row in rows_of(item):
                    scores[way][row].append(is_answered(text, item))
                scores[way]["characters"].append(len(text))
                scores[way]["seconds"].append(seconds)
                if misses and "local" in way and not is_answered(text, item):
                    print(f"{way} misses: {item['page']}: {item['question']}")
    table = {
        way: [
            *(f"{mean(by_row[row]):.1%}" if by_row[row] else "" for row in ROWS),
            f"{mean(by_row['characters']):,.0f}",
            f"{1000 * mean(by_row['seconds']):.0f}" if "local" in way else "",
        ]
        for way, by_row in scores.items()
    }
    print_table([*ROWS, "Characters", "ms"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=lambda name: data_folder("questions.json", given=name))
    parser.add_argument("--max-chars", type=int, default=15_000)
    parser.add_argument("--misses", action="store_true", help="list the questions that the local reader misses")
    given = parser.parse_args()
    asyncio.run(main(given.questions, given.max_chars, misses=given.misses))
