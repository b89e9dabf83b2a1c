"""How long a search with read_top=3 is, and whether it holds the answer. The questions are model-written.

uv run bench/answers.py /usr/share/doc        (with Debian's python3.11-doc, postgresql-doc-15, sqlite3-doc, git-doc)
"""

import asyncio
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean

from common import words

from searxng_mcp import Tools
from test_searxng_mcp import World, hit, results

PYTHON, POSTGRES = "python3.11/html/library/{}.html", "postgresql-doc-15/html/{}.html"
SQLITE, GIT = "sqlite3/{}.html", "git-doc/git-{}.html"
# A manual, the three pages that a search might give, and questions with words of their answers.
TASKS = {
    (PYTHON, "functools itertools collections"): {
        "default maxsize of lru_cache": "maxsize=128",
        "does groupby need sorted input": "needs to already be sorted",
        "what happens when a bounded deque is full": "discarded from the opposite end",
    },
    (PYTHON, "concurrent.futures threading multiprocessing"): {
        "default number of workers in ThreadPoolExecutor": "os.cpu_count() + 4",
        "minimum thread stack size": "32,768",
        "which start method is the default on macOS": "the spawn start method is now the default",
    },
    (PYTHON, "json pickle sqlite3"): {
        "which pickle protocol is the default": "default protocol is 4",
        "how long does sqlite3 connect wait for a lock": "five seconds",
        "most compact JSON separators": "to eliminate whitespace",
    },
    (POSTGRES, "runtime-config-connection runtime-config-resource runtime-config-wal"): {
        "default max_connections": "typically 100 connections",
        "how much RAM should shared_buffers get on a dedicated server": "25% of the memory",
        "default checkpoint timeout": "five minutes",
        "default work_mem": "four megabytes",
    },
    (POSTGRES, "datatype-numeric datatype-character limits"): {
        "largest value of bigint": "9223372036854775807",
        "maximum columns per table": "1,600",
        "is varchar faster than text": "no performance difference",
    },
    (SQLITE, "limits wal pragma"): {
        "maximum number of attached databases": "limited to SQLITE_MAX_ATTACHED which is set to 10",
        "how many pages trigger an automatic WAL checkpoint": "1000 pages",
        "does WAL work over a network filesystem": "does not work over a network filesystem",
        "default page size": "4096",
    },
    (GIT, "gc reflog config"): {
        "when do reflog entries expire": "90 days",
        "how many loose objects trigger gc auto": "6700",
        "default rename limit for diff": "1000",
        "how to make pull rebase by default": "pull.rebase",
    },
}


async def main(folder: Path) -> None:
    sizes, missed = [], []
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        tools = await stack.enter_async_context(Tools(world.config()))
        for (manual, names), questions in TASKS.items():
            paths = [manual.format(name) for name in names.split()]
            for path in paths:
                world.site.serve(f"/{path}", (folder / path).read_bytes())
            world.searxng.serve("/search", results(*map(hit, paths)))
            for question, answer in questions.items():
                text = await tools.search(question, read_top=3)
                sizes.append(len(text))
                if " ".join(words(answer)) not in " ".join(words(text)):
                    missed.append(question)
    print(f"{len(sizes) - len(missed)} of {len(sizes)} answered, in {mean(sizes):,.0f} characters. Missed: {missed}")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
