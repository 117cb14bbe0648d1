"""Runs the manual's commands and snippets, page by page, at a tiny budget."""

import functools
import io
import re
from pathlib import Path

import pytest
from run_helpers import TINY_RUN_OPTIONS, run_command, run_tiny_fit

import lzapp

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.stem
)
def test_examples_run(page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(lzapp, "fit", functools.partial(run_tiny_fit, lzapp.fit))
    run_directory, example_count = "RUN", 0
    for name, table in re.findall(r"(?ms)^```csv (\S+)\n(.*?)^```", page.read_text()):
        Path(name).write_text(table)
    for language, text in BLOCK.findall(page.read_text()):
        if file_header := re.match(r"# file: (\S+)", text):
            Path(file_header[1]).write_text(text.replace("RUN", run_directory))
        elif language == "python":
            exec(text.replace("RUN", run_directory), {})
            example_count += 1
        for line in re.findall(r"^lzapp (.*?)(?: +#.*)?$", text, re.MULTILINE):
            monkeypatch.setattr("sys.stdin", io.StringIO("hint\nquit\n"))
            command, _, options = line.replace("RUN", run_directory).partition(" ")
            is_new_run = command == "fit" and "--ckpt_path" not in options
            if is_new_run:
                run_directory = str(run_command(f"fit {TINY_RUN_OPTIONS} {options}"))
            else:
                run_command(f"{command} {options}")
            example_count += 1
    assert example_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [heading.replace(" ", "-") for heading in words]
