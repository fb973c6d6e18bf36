"""Every page against the real command lines. test_manual.py and test_tutorial.py run the commands."""

import argparse
import ast
import contextlib
import re

import click
import pytest
from harness import ROOT

import qplan
from qplan.cli import main
from qplan.runtime.calibration import cli as kit
from qplan.runtime.cli import _parser

from . import pages

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


def runner_commands():
    (action,) = _parser()._subparsers._group_actions
    return action.choices


def flags(command):
    if isinstance(command, click.Command):
        inner = getattr(command, "commands", {}).values()
        own = {
            flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"
        }
        return own.union(*map(flags, inner))
    shown = {flag for flag, each in command._option_string_actions.items() if each.help != argparse.SUPPRESS}
    return shown - {"-h", "--help"}


def parse(words):
    """Raises if it is qplan's or a runner's, and wrong. Returns whether it is either."""
    words = [word.strip("[]") for word in words]  # [--optional X]
    if words[0] == "qplan":
        command, rest = main, words[1:]
        while rest and rest[0] in getattr(command, "commands", ()):
            command, rest = command.commands[rest[0]], rest[1:]
        assert command is not main or rest[0].startswith("-"), f"there is no command {rest}"
        with contextlib.suppress(click.exceptions.Exit):  # after --help
            command.make_context("qplan", rest)
    elif (
        words[0].startswith("python")
        and re.fullmatch(r"(?!benchmarks/)(.*/)?run\.py", words[1])
        and words[2:]
    ):
        (kit._parser() if words[1].startswith("kit/") else _parser()).parse_args(words[2:])
    else:
        return False
    return True


def test_a_wrong_command_would_be_found():
    for line in (
        "qplan compile m.pt --wieghts int8",
        "qplan dif a b",
        "A=1 python b/run.py infer --input a > b",
    ):
        with pytest.raises((click.UsageError, SystemExit, AssertionError)):
            all(map(parse, pages.commands(line)))


@each_page
def test_its_commands_parse(page):
    for block in pages.blocks(page):
        if block.language == "python":
            ast.parse(block.text)
        for line in pages.lines(block.text) if block.language == "sh" else ():
            for words in pages.commands(line):
                if not parse(words) and words[0] == "python" and words[1] == "-m":
                    assert list(ROOT.glob(f"{words[2].replace('.', '/')}*")), line
                for word in words:
                    if re.fullmatch(r"(examples|scripts|\$EXAMPLES)/[\w./-]+|benchmarks/\w+\.py", word):
                        assert (ROOT / word.replace("$EXAMPLES", "examples")).exists(), line


@each_page
def test_the_flags_that_it_names_with_a_command_exist(page):
    for span in pages.inline(page, "code_inline"):
        if named := re.match(r"(qplan|(?:python (?!benchmarks)\S*)?run\.py) ([a-z]+)\b(.*)", span.content):
            command = (main.commands if named[1] == "qplan" else runner_commands())[named[2]]
            assert set(re.findall(r"--[a-z-]+", named[3])) <= {"--help", *flags(command)}, span.content


@each_page
def test_its_links_lead_somewhere(page):
    images = [each.attrs["src"] for each in pages.inline(page, "image")]
    for link in (*images, *(each.attrs["href"] for each in pages.inline(page, "link_open"))):
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            path = page.parent / name if name else page
            assert path.exists() and (not anchor or anchor in pages.anchors(path)), link


@pytest.mark.parametrize(
    ("page", "wanted"),
    [
        ("commands", {*main.commands, *runner_commands()}),
        ("compiling", flags(main.commands["compile"])),
        ("python", set(qplan.__all__)),
    ],
)
def test_a_reference_page_is_complete(page, wanted):
    spans = " ".join(span.content for span in pages.inline(ROOT / f"docs/{page}.md", "code_inline"))
    assert wanted - set(re.findall(r"[\w-]+", spans)) == set()


@each_page
def test_the_files_that_it_names_exist(page):
    tops = "src|passes|planner|backends|runtime|templates|tests|benchmarks|scripts|examples|docs|[.]ci"
    for span in pages.inline(page, "code_inline"):
        if re.fullmatch(rf"({tops})/[\w./-]*", span.content):
            assert any(ROOT.glob(span.content.rstrip("/").replace("NAME", "*"))), span.content


def test_the_architecture_has_every_package():
    named = {span.content for span in pages.inline(ROOT / "docs/architecture.md", "code_inline")}
    for parent in ("src/qplan", "runtime"):
        for name in (file.parent.name for file in ROOT.glob(f"{parent}/*/__init__.py")):
            assert {f"{name}/", f"{parent}/{name}/"} & named, name


def test_the_readme_leads_to_every_page():
    links = {each.attrs["href"] for each in pages.inline(ROOT / "README.md", "link_open")}
    assert {f"docs/{page.name}" for page in pages.PAGES[1:]} <= links


def test_every_flag_is_on_some_page():
    named = set(
        re.findall(r"--?[a-z][a-z-]*", "".join(page.read_text(encoding="utf-8") for page in pages.PAGES))
    )
    every = flags(main).union(*map(flags, runner_commands().values()))
    assert every <= named


def test_the_source_names_only_pages_that_exist():
    folders = (
        "src",
        "passes",
        "planner",
        "backends",
        "runtime",
        "templates",
        "benchmarks",
        "examples",
        "tests",
    )
    files = [
        file for each in folders for kind in ("py", "yaml", "j2") for file in ROOT.glob(f"{each}/**/*.{kind}")
    ]
    named = {
        (file, name)
        for file in files
        if "formats" not in file.parts  # frozen by earlier releases
        for name in re.findall(r"(?<!/)docs/[\w-]+\.md", file.read_text(encoding="utf-8"))
    }
    assert named and [each for each in named if not (ROOT / each[1]).exists()] == []
