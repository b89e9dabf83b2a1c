"""How often `query` returns the answer, with all of a language's XQuAD articles as one page.

uv run bench/questions.py XQUAD_FOLDER
"""

import json
import sys
import time
from pathlib import Path
from statistics import mean

from common import print_table

from searxng_mcp import Document, Page, ReadRequest, show_page


def score(file: Path) -> list[str]:
    articles = json.loads(file.read_bytes())["data"]
    blocks = [
        text for each in articles for text in (f"## {each['title']}", *(p["context"] for p in each["paragraphs"]))
    ]
    questions = [question for each in articles for paragraph in each["paragraphs"] for question in paragraph["qas"]]
    found, sizes, times = [], [], []
    began = time.perf_counter()
    page = Page("http://example.org/", "local", Document("\n\n".join(blocks)))
    for question in questions:
        text = show_page(page, ReadRequest(page.url, query=question["question"]), 4000)
        times.append(1000 * (time.perf_counter() - began))
        found.append(question["answers"][0]["text"] in text)
        sizes.append(len(text))
        began = time.perf_counter()
    size = len(page.document.text)
    return [f"{size:,}", f"{mean(found):.1%}", f"{mean(sizes):,.0f}", f"{times[0]:.0f} ms", f"{mean(times[1:]):.0f} ms"]


if __name__ == "__main__":
    print_table(
        ["Page, characters", "Answer in the reply", "Reply, characters", "First question", "Further ones"],
        {file.suffixes[0][1:]: score(file) for file in sorted(Path(sys.argv[1]).glob("xquad.*.json"))},
    )
