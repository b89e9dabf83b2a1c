"""How often `query` returns the answer, with all of a language's XQuAD articles as one page.

uv run bench/questions.py XQUAD

XQUAD is a clone of XQuAD, or any folder with some of its xquad.LANGUAGE.json files.
"""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean

from common import data_folder, print_table

from searxng_mcp import Tools
from test_searxng_mcp import World


async def score(file: Path, world: World, tools: Tools) -> list[str]:
    articles = json.loads(file.read_bytes())["data"]
    blocks = [
        text for each in articles for text in (f"## {each['title']}", *(p["context"] for p in each["paragraphs"]))
    ]
    questions = [question for each in articles for paragraph in each["paragraphs"] for question in paragraph["qas"]]
    found, sizes, times = [], [], []
    began = time.perf_counter()
    page = "\n\n".join(blocks)
    world.site.serve("*", page, kind="text/markdown")
    for question in questions:
        text = await tools.read_url(f"http://site.example/{file.stem}.md", query=question["question"], max_chars=4000)
        times.append(1000 * (time.perf_counter() - began))
        found.append(question["answers"][0]["text"] in text)
        sizes.append(len(text))
        began = time.perf_counter()
    size = len(page)
    return [f"{size:,}", f"{mean(found):.1%}", f"{mean(sizes):,.0f}", f"{times[0]:.0f} ms", f"{mean(times[1:]):.0f} ms"]


async def main(folder: Path) -> None:
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        tools = await stack.enter_async_context(Tools(world.config()))
        rows = {file.suffixes[0][1:]: await score(file, world, tools) for file in sorted(folder.glob("xquad.*.json"))}
    print_table(
        ["Page, characters", "Answer in the reply", "Reply, characters", "First question", "Further ones"], rows
    )


if __name__ == "__main__":
    asyncio.run(main(data_folder("xquad.*.json")))
