"""Score extraction on pages that come with snippets of their content and of their clutter.

uv run --python 3.12 --with trafilatura --with rs-trafilatura bench/snippets.py DATA_SET

DATA_SET is the folder tests of a clone of trafilatura. A selection of its pages may also be given as html/NAME.html.gz,
with an index.json that gives each NAME's "url", the snippets that a reply should be "with", and those "without".
"""

import asyncio
import gzip
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from common import NOT_WORDS, Sample, data_folder, page_reader, print_table
from extraction import EXTRACTORS, extracted

from searxng_mcp import Download


def squeezed(markdown: str) -> str:
    """Extractors differ in their spaces and their markup, which is no fault."""
    return re.sub(r"[\W_]+", "", NOT_WORDS.sub("", markdown))


def outcomes(markdown: str, record: dict[str, list[str]]) -> Counter[str]:
    text = squeezed(markdown)
    content = ["kept" if squeezed(snippet) in text else "lost" for snippet in record["with"]]
    clutter = ["leaked" for snippet in record["without"] if squeezed(snippet) in text]
    return Counter(content + clutter)


def load(folder: Path) -> Iterator[tuple[Sample, dict[str, list[str]]]]:
    if (folder / "index.json").exists():
        for name, record in json.loads((folder / "index.json").read_bytes()).items():
            html = gzip.decompress((folder / "html" / f"{name}.html.gz").read_bytes()).decode(errors="replace")
            yield Sample(name, record["url"], "", html, ""), record
        return
    for url, record in json.loads((folder / "evaldata.json").read_bytes()).items():
        file = next(filter(Path.exists, (folder / place / record["file"] for place in ("cache", "eval"))))
        html = Download(url, "", "text/html", file.read_bytes()).text()  # in the charset that it declares
        yield Sample(file.name, url, "", html, ""), record


async def main(folder: Path) -> None:
    totals: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    async with page_reader() as read:
        for sample, record in load(folder):
            for extractor in EXTRACTORS:
                counts = outcomes(await extracted(extractor, sample, read), record)
                for group in ("all pages", "held-out pages" if sample.held_out else "tuning pages"):
                    totals[group][extractor] += counts
    table = {}
    for group, by_extractor in sorted(totals.items()):
        scores = by_extractor.values()
        table[f"F1, {group}"] = [f"{2 * each['kept'] / (each['kept'] + each.total()):.3f}" for each in scores]
        table[f"Recall, {group}"] = [f"{each['kept'] / (each['kept'] + each['lost']):.3f}" for each in scores]
    print_table(EXTRACTORS, table)


if __name__ == "__main__":
    asyncio.run(main(data_folder("evaldata.json", "index.json")))
