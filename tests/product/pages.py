"""The commands and files that the documentation shows."""

import re
import shlex
from typing import NamedTuple

from harness import ROOT
from markdown_it import MarkdownIt

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    section: str
    language: str
    text: str


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    section, found = "", tokens(page)
    for token, after in zip(found, [*found[1:], None], strict=True):
        if token.type == "heading_open":
            section = after.content
        elif token.type == "fence":
            yield Block(section, token.info, token.content)


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def lines(text):
    return [line for line in text.replace("\\\n", " ").splitlines() if shlex.split(line, comments=True)]


def commands(line):
    """The words of each command in a line, without variables that it sets, or redirections."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words, redirected = [], False
    for word in (*lexer, ";"):
        if word in (";", "&&", "||", "|", "&"):
            if words:
                yield words
            words, redirected = [], False
        elif word in (">", ">>", "<"):
            redirected = True
        elif not redirected and (words or not re.match(r"[A-Z_]+=", word)):
            words.append(word)
