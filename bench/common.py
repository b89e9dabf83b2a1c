"""What the benchmarks share: the data set, the word score, processes and tables."""

import gzip
import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parent.parent))  # for the module, and for the stubs of its tests

from searxng_mcp import Failure, Tools
from test_searxng_mcp import World

PROGRAM = str(Path(sys.executable).with_name("searxng-mcp"))
LINK_TARGET = r"\((?:[^()\n]|\([^()\n]*\))*\)"
NOT_WORDS = re.compile(rf"!\[[^\]\n]*\]{LINK_TARGET}|(?<=\]){LINK_TARGET}|^\s*```+\S*|\\(?=[_*])|<br>", re.M)


@dataclass(frozen=True)
class Sample:
    name: str
    url: str
    kind: str
    html: str
    truth: str

    @property
    def held_out(self) -> bool:
        """A fifth of the domains, whose pages nobody studies."""
        return zlib.crc32((urlsplit(self.url).hostname or "").removeprefix("www.").encode()) % 5 == 0


def data_folder(*patterns: str, given: str = "") -> Path:
    """The folder that the command names, if it holds one of these. Otherwise the script ends with its usage."""
    name = given or "".join(sys.argv[1:2])
    if name and any(any(Path(name).glob(pattern)) for pattern in patterns):
        return Path(name)
    problem = f"{name} holds no {' or '.join(patterns)}." if name else "Name the folder with the data."
    sys.exit(f"{problem}\n\n{sys.modules['__main__'].__doc__}")


def load_samples(given: str = "") -> list[Sample]:
    """A split of WCXB, or a clone of article-extraction-benchmark, each as it is published."""
    folder = data_folder("ground-truth/*.json", "ground-truth.json", given=given)

    def html(name: str) -> str:
        return gzip.decompress((folder / "html" / f"{name}.html.gz").read_bytes()).decode(errors="replace")

    if (folder / "ground-truth.json").exists():
        records = json.loads((folder / "ground-truth.json").read_bytes())
        return [
            Sample(name, each.get("url", ""), "article", html(name), each["articleBody"])
            for name, each in records.items()
        ]
    samples = []
    for file in sorted(folder.glob("ground-truth/*.json")):
        record = json.loads(file.read_bytes())
        kind = record["_internal"]["page_type"]["primary"].replace("category", "collection")
        truth = record["ground_truth"]["main_content"] or ""
        samples.append(Sample(file.stem, record["url"] or "", kind, html(file.stem), truth))
    return samples


@asynccontextmanager
async def page_reader() -> AsyncIterator[Callable[[Sample], Awaitable[str]]]:
    """A function that gives the reply of read_url for a sample, from the local reader. A failure gives its message."""
    async with AsyncExitStack() as stack:
        world = await World(stack).start()
        world.api.serve("*", "", 503)  # so that no site handler takes a page
        tools = await stack.enter_async_context(Tools(world.config(SEARXNG_MCP_CACHE_SECONDS="0")))

        async def read(sample: Sample) -> str:
            world.site.serve("*", sample.html, kind="text/html; charset=utf-8")
            url = sample.url.replace("https://", "http://").partition("#")[0]
            if not url.startswith("http://"):
                url = "http://site.example/"
            try:
                return await tools.read_url(url, max_chars=1_000_000)
            except Failure as failure:
                return str(failure)

        yield read


def words(markdown: str) -> list[str]:
    return re.findall(r"\w+", NOT_WORDS.sub("", markdown).lower())


def recall_and_f1(markdown: str, truth: str) -> tuple[float, float]:
    got, wanted = Counter(words(markdown)), Counter(re.findall(r"\w+", truth.lower()))
    if not wanted:
        return (0, 0) if got else (1, 1)
    common = (got & wanted).total()
    return common / wanted.total(), 2 * common / (got.total() + wanted.total())


def loopback_only(stub_url: str) -> dict[str, str]:
    settings = {"SEARXNG_MCP_READERS": "local", "SEARXNG_MCP_ALLOW_NETWORKS": "127.0.0.1", "SEARXNG_URL": stub_url}
    return {"PATH": os.environ["PATH"], **settings}


def megabytes(pid: int, field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1000


def large_page(size: int) -> str:
    """A page that is dense in elements, which is the converter's worst case."""
    part = (
        '<h2>Part {0}</h2><p>The tide at port {0} rises by <b>two metres</b>, as <a href="/t/{0}">the table</a> shows '
        "for every day of the coming month.</p><ul><li>High water at noon<li>Low water at dusk</ul>"
    )
    return "<title>Ports</title><h1>Ports</h1>" + "".join(
        map(part.format, range(size // len(part.format(size // 999))))
    )


def print_table(columns: list[str], rows: dict[str, list[str]]) -> None:
    lines = [["", *columns], ["---"] * (len(columns) + 1), *([name, *cells] for name, cells in rows.items())]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
