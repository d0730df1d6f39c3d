"""The examples in the docs run, and their links, presets, commands and flags exist."""

import re

import pytest
import typer.main
import yaml

from tests.builders import REPOSITORY_ROOT
from tradeground.cli.main import app
from tradeground.studies.config import StudyConfig

LAUNCH_PATTERN = r"accelerate launch (?:-m )?(sft|rl)\w*[./]train(?:\.py)?"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def read_page(page):
    return page.read_text(encoding="utf-8")


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def list_commands(page):
    """Return the arguments of each `tradeground` command in the page's code blocks and inline code."""
    text = re.sub(LAUNCH_PATTERN, r"tradeground train \1", read_page(page).replace("\\\n", ""))
    shell_code = "".join(re.findall(r"```(?:bash|sh)\n(.*?)```", text, re.DOTALL))
    lines = re.findall(r"^tradeground (.*)", shell_code, re.MULTILINE) + re.findall(r"`tradeground ([^`]*)`", text)
    return [line.split(" #")[0].split() for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_exist(page):
    links = re.findall(r"\]\(([^):#]*)#([^)]*)\)", read_page(page))
    assert [link for link in links if link[1] not in list_anchors(page.parent / (link[0] or page.name))] == []


def test_named_presets_and_examples_exist():
    names = {name for page in PAGES for name in re.findall(r"(?:configs|examples)/[a-z/-]+\.\w+", read_page(page))}
    assert len(names) > 10
    assert [name for name in names if not (REPOSITORY_ROOT / name).exists()] == []


def test_documented_flags_exist(cli):
    root = typer.main.get_command(app)
    flags_by_command = {}
    for arguments in (arguments for page in PAGES for arguments in list_commands(page)):
        command = root
        path = []
        while hasattr(command, "commands") and arguments and arguments[0].islower() and arguments[0][0] != "-":
            path.append(arguments.pop(0))
            command = command.commands[path[-1]]
        flags_by_command.setdefault(" ".join(path), set()).update(re.findall(r"(?<!\S)--[a-z-]+", " ".join(arguments)))
    assert "--base-url" in flags_by_command["run"]
    for path, flags in flags_by_command.items():
        help_text = cli(f"{path} --help").out
        assert flags <= set(re.findall(r"--[a-z-]+", help_text)), path


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in extract_code_blocks("docs/python.md", "python"):
        exec(code, namespace)
    assert namespace["run"].result["trades"] > 0
    assert len(namespace["rewards"]) == 8


def test_example_study_is_valid():
    (text,) = extract_code_blocks("docs/studies.md", "yaml")
    assert len(StudyConfig.parse_values(yaml.safe_load(text)).agents) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
