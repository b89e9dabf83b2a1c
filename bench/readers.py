"""Score both orders of the readers on real pages, with markdown.new simulated, and count the URLs that may leave.

uv run --with markdownify bench/readers.py WCXB_SPLIT [--tuning]
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from statistics import mean

import lxml.html
from common import Sample, load_samples, print_table, recall_and_f1
from markdownify import markdownify

from searxng_mcp import SITES, Failure, Tools, page_url, reads_as_public
from test_searxng_mcp import World, body_of, hit, results

DEFAULT, LOCAL_FIRST = "markdown.new,jina,local", "local,markdown.new,jina"
# Each column's readers, and whether a search has returned the URL.
RUNS = {
    "Default, after a search": (DEFAULT, True),
    "Default, URL given": (DEFAULT, False),
    "Local first": (LOCAL_FIRST, False),
}


def simulated_markdown_new(html: str) -> dict:
    """By the documented rule of Cloudflare's converter: no selection of content, front matter, and JSON-LD last."""
    root = lxml.html.document_fromstring(html.encode() or b"<p>", lxml.html.HTMLParser(encoding="utf-8"))
    title = " ".join((root.findtext(".//title") or "").split())
    scripts = [" ".join(text.split()) for text in root.xpath("//script[@type='application/ld+json']/text()")]
    lxml.etree.strip_elements(root, "head", "header", "footer", "nav", "script", "style", with_tail=False)
    body = markdownify(lxml.html.tostring(root, encoding="unicode"), heading_style="ATX", strip=["img"])
    fence = "\n\n```json\n{}\n```".format("\n".join(scripts)) if scripts else ""
    return {"success": True, "title": title, "content": f"---\ntitle: {title}\n---\n\n{body}{fence}"}


async def read(tools: Tools, world: World, url: str, *, searched: bool) -> str:
    if searched:
        world.searxng.serve("/search", results(hit(1, url=url)))
        await tools.search("page")
    try:
        return await tools.read_url(url, max_chars=1_000_000)
    except Failure:
        return ""


async def main(samples: list[Sample]) -> None:
    replies: dict[str, list[str]] = {name: [] for name in RUNS}
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        world.jina.serve("/", {}, 422)
        for sample in samples:
            world.site.serve("*", sample.html, kind="text/html; charset=utf-8")
            world.markdown_new.serve("/", json.dumps(simulated_markdown_new(sample.html)))
            url = sample.url.replace("https://", "http://").partition("#")[0]
            for name, (readers, searched) in RUNS.items():
                async with Tools(world.config(SEARXNG_MCP_READERS=readers)) as tools:
                    replies[name].append(await read(tools, world, url, searched=searched))
    rows: dict[str, list[str]] = {"F1": [], "Half the content lost": [], "Characters": [], "Served by markdown.new": []}
    for texts in replies.values():
        scores = [recall_and_f1(body_of(text), sample.truth) for text, sample in zip(texts, samples, strict=True)]
        rows["F1"].append(f"{mean(f1 for _, f1 in scores):.3f}")
        rows["Half the content lost"].append(f"{mean(recall < 0.5 for recall, _ in scores):.1%}")
        rows["Characters"].append(f"{mean(map(len, texts)):,.0f}")
        rows["Served by markdown.new"].append(f"{mean('Reader: markdown.new' in text for text in texts):.0%}")
    print(f"{len(samples)} pages")
    print_table(list(RUNS), rows)


if __name__ == "__main__":
    everything = [sample for sample in load_samples() if sample.url]
    print(f"{mean(reads_as_public(page_url(each.url)) for each in everything):.1%} of all URLs read as public")
    ordinary = [each for each in everything if not any(site.match(page_url(each.url)) for site in SITES)]
    asyncio.run(main([each for each in ordinary if each.held_out != ("--tuning" in sys.argv)]))
