"""The docs agree with the code: their links, flags and settings, and the generated reference."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from dien_batch._config import Config
from dien_batch.cli import main

from helpers import ROOT

REFERENCE = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
GUIDES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "export" / "README.md", *GUIDES]
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def resolves(link: str, base: Path) -> bool:
    """Whether the file exists and has the anchor, which GitHub derives from a heading."""
    path, _, anchor = link.partition("#")
    target = base.parent / path if path else base
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@each_page
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_every_page_that_the_source_names_exists():
    folders = "dien_batch", "beam_jobs", "export", "examples", "scripts", "benchmarks"
    files = [
        file
        for folder in folders
        for pattern in ("*.py", "*Dockerfile", "*.json", "*.html")
        for file in (ROOT / folder).rglob(pattern)
    ]
    named = {
        link
        for file in files
        for link in re.findall(r"(?:docs|export)/\w+\.md(?:#[\w-]+)?", file.read_text("utf-8"))
    }
    assert "docs/dataflow.md" in named
    assert {link for link in named if not resolves(link, ROOT / "README.md")} == set()


def test_the_readme_links_to_every_guide():
    readme = prose(ROOT / "README.md")
    assert [guide.name for guide in GUIDES if f"(docs/{guide.name}" not in readme] == []


def test_the_reference_is_current():
    written = REFERENCE["PAGE"].read_text(encoding="utf-8")
    assert written == REFERENCE["reference"](), "Run `python scripts/write_reference.py`."


@each_page
def test_examples_use_only_commands_and_flags_that_exist(page):
    commands = dict(REFERENCE["commands"](main))
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    script = "".join(code for language, code in blocks if language == "sh").replace("\\\n", " ")
    for line in re.findall(r"^dien-batch (.*)", script, re.MULTILINE):
        [command] = [commands[name] for name in commands if f"{line} ".startswith(f"{name} ")]
        known = {spelling for option in command.params for spelling in option.opts}
        # Beam's own options are written as --name=value.
        flags = {word for word in shlex.split(line, comments=True) if re.match(r"-[\w-]+$", word)}
        assert flags <= known, line


def test_every_key_of_the_config_file_is_documented():
    text = "".join(guide.read_text(encoding="utf-8") for guide in GUIDES)
    keys = [key for section in Config().model_dump().values() for key in section]
    assert [key for key in keys if not re.search(rf"`{key}[` =]|\n{key} = ", text)] == []
