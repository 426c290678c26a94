"""The manual's examples run and print what it shows, and what it names exists.

A page's blocks run in order, in one namespace and one temporary folder.

- A `python` block is executed. One whose first line is `# NAME.py` is only saved, under that name.
- Of an `sh` block, the `oarlock` commands are run.
- A `text` block is what the block before it prints. `...` stands for anything.
- A block whose first line starts with `# Not run by the tests:` is passed over.
"""

import ast
import copy
import doctest
import functools
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

import oarlock
from oarlock.capture.breaks import REMEDIES
from oarlock.cli.main import main
from oarlock.ops.registry import OP_DEFS

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "oarlock"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *MANUAL]
ERRORS = ROOT / "docs" / "reference" / "errors.md"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXEMPT = "# Not run by the tests:"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class Block(NamedTuple):
    language: str
    text: str
    fence_line: int


def blocks_of(page):
    text = page.read_text()
    return [Block(*x.groups(), text.count("\n", 0, x.start()) + 1) for x in FENCED.finditer(text)]


def prose_of(page):
    return FENCED.sub("", page.read_text())


def run_python(block, page, namespace):
    if named := re.match(r"# (\w+\.py)\n", block.text):
        Path(named[1]).write_text(block.text)
    else:  # Tracebacks and reports show the page's own lines.
        exec(compile("\n" * block.fence_line + block.text, str(page), "exec"), namespace)


def run_commands(block):
    for line in block.text.splitlines():
        match shlex.split(line, comments=True) if line.startswith("oarlock ") else []:
            # One replaces its process. The other's oneDNN can fail after other tests' models.
            case ["oarlock", "run" | "bench" as verb, *arguments]:
                subprocess.run([sys.executable, "-m", "oarlock", verb, *arguments], check=True)
            case ["oarlock", *arguments]:
                assert main(arguments) == 0, line


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Also puts back what an example may set for the whole process."""
    monkeypatch.chdir(tmp_path)
    threads = oarlock.get_num_threads()
    with mock.patch.dict(OP_DEFS, {name: copy.copy(x) for name, x in OP_DEFS.items()}):
        yield
    oarlock.set_num_threads(threads)
    oarlock.uninstall()


@each_page
def test_the_examples_run_and_print_what_is_shown(page, empty_folder, capfd):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.language == "text":
            printed, flags = capfd.readouterr().out, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            is_shown = doctest.OutputChecker().check_output(block.text, printed, flags)
            assert is_shown, f"{page}:{block.fence_line} differs from:\n{printed}"
            continue
        capfd.readouterr()
        if block.language == "python" and not block.text.startswith(EXEMPT):
            run_python(block, page, namespace)
        elif block.language == "sh" and not block.text.startswith(EXEMPT):
            run_commands(block)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@functools.cache
def project_paths():
    folders = ("src", "tests", "benchmarks", "examples", "tools")
    paths = [path for folder in folders for path in [ROOT / folder, *(ROOT / folder).rglob("*")]]
    return [path.as_posix() + "/" * path.is_dir() for path in paths if path.suffix != ".pyc"]


@each_page
def test_the_paths_exist(page):
    """A page may leave off the start of a path."""
    modules_and_folders = re.findall(r"`([\w/]+(?:\.py|\.sh|/))`", prose_of(page))
    in_commands = re.findall(r"\b(?:tests|benchmarks|examples)/[\w/.]*\w", page.read_text())
    for name in [*modules_and_folders, *in_commands]:
        assert any(path.endswith((f"/{name}", f"/{name}/")) for path in project_paths()), name


def test_the_pages_that_the_code_names_exist():
    for path in filter(lambda path: path.endswith(".py"), project_paths()):
        for name in re.findall(r"\bdocs/[\w/]+\.md", Path(path).read_text()):
            assert (ROOT / name).exists(), f"{path}: {name}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\((.*?)\)", prose_of(ROOT / "README.md"), re.MULTILINE)
    assert {ROOT / path for path in listed} == set(MANUAL)


def test_every_break_has_its_remedy():
    rows = re.findall(r"^\| `([a-z-]+)` \| .+ \| .+ \|$", prose_of(ERRORS), re.M)
    assert sorted(rows) == sorted(REMEDIES)


def test_the_messages_that_are_quoted_are_in_the_source():
    nodes = [
        node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r'^\| (".*?) \|', prose_of(ERRORS), re.MULTILINE)
    quoted = [message for cell in cells for message in re.findall(r'"(.*?)"', cell)]
    assert quoted
    assert [message for message in quoted if message not in strings] == []
