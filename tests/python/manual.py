"""The manual's pages and their code blocks. A block's fence gives its language and its class: see docs/testing.md."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
FENCE = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
CLASSES = {
    "sh run",
    "sh run gpu",
    "c file",
    "python file",
    "python run",
    "text output",
    "sh check",
    "c fragment",
    "cuda fragment",
    "ini config",
    "text figure",
}


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    kind: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@functools.cache
def text_of(page):
    return (ROOT / page).read_text()


def prose_of(page):
    return FENCE.sub("", text_of(page))


def blocks_of(page):
    text = text_of(page)
    return [Block(page, text.count("\n", 0, each.start()) + 1, each[1], each[2]) for each in FENCE.finditer(text)]


def blocks(*kinds):
    return [block for page in PAGES for block in blocks_of(page) if block.kind in kinds]


def output_after(block):
    """What the page says that the block prints, or None."""
    rest = [other for other in blocks_of(block.page) if other.line > block.line]
    return rest[0].text if rest and rest[0].kind == "text output" else None


def shows(printed, promised):
    """The promised lines come in that order, among others. In them, '...' stands for any text."""
    lines = iter(printed.splitlines())
    patterns = [".*".join(map(re.escape, line.split("..."))) for line in promised.splitlines()]
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_alive(page, link):
    path, _, anchor = link.partition("#")
    target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def links_of(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]
