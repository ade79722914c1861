"""The docs' commands, configs and code are run, in order, a page at a time."""

import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest
from pydantic import BaseModel
from servers import run_server
from support import ROOT, make_table

from stackrun.cli import app
from stackrun.config import specs
from stackrun.config.registry import METRICS, MODELS, STRATEGIES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text("utf-8") for page in PAGES)


def find_code_blocks(page):
    return re.findall(r"```(sh|yaml|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


class Shell:
    """`stackrun serve` gets a free port, to which `curl` lines for the page's own port are sent."""

    def __init__(self, project, servers):
        self.project, self.servers, self.ports = project, servers, {}

    def run(self, line):
        command, _, output_name = line.removesuffix(" &").partition(" > ")
        if line.startswith("stackrun serve "):
            words = shlex.split(command, comments=True)[2:]
            documented_port = words[words.index("--port") + 1] if "--port" in words else "8000"
            self.ports[documented_port] = self.servers.enter_context(
                run_server(self.project.directory, *words, "--port", 0)
            ).port
        elif line.startswith("curl "):
            self.project.write(output_name or "printed.txt", self.run_curl(command))
        elif line.startswith("stackrun "):  # the two set-up lines are .ci/run's to run
            output = self.project.run_cli(*shlex.split(command, comments=True)[1:])
            assert output.status == 0, f"{line}\n{output.err}"
            self.project.write(output_name or "printed.txt", output.out)

    def run_curl(self, command):
        address = r"(?:127\.0\.0\.1|localhost):(\d+)"
        local, count = re.subn(address, lambda match: f"127.0.0.1:{self.ports[match[1]]}", command)
        assert count == 1, f"{command} must ask a server that the page has started"
        words = [*shlex.split(local, comments=True), "--silent", "--fail-with-body", "--noproxy", "*"]
        process = subprocess.run(words, capture_output=True, encoding="utf-8", timeout=60)
        assert process.returncode == 0, f"{command}\n{process.stdout}"
        return process.stdout


@pytest.fixture
def shell(project):
    with ExitStack() as servers:
        yield Shell(project, servers)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_the_examples_of_a_page_run(project, shell, page):
    data = make_table(rows=260, mixed=True).assign(PassengerId=range(1, 261))
    data["Survived"] = (data.pop("y") == "b").astype(int)
    project.write("train.csv", data[:200])
    project.write("test.csv", data[200:].drop(columns="Survived"))
    for language, code in find_code_blocks(page):
        if file_comment := re.match(r"# (\w+\.(?:yaml|py))", code):
            project.write(file_comment[1], code)
        elif language == "python":
            exec(code, {})
        elif language == "yaml" and "dataset:" in code:
            assert project.run_cli("fit", project.write("shown.yaml", code)).status == 0, code
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            shell.run(line)


def test_every_command_key_and_name_is_documented():
    commands = [f"stackrun {command.callback.__name__}" for command in app.registered_commands]
    models = [value for value in vars(specs).values() if isinstance(value, type) and issubclass(value, BaseModel)]
    keys = [key for model in models for key in model.model_fields]
    presets = [name for name, entry in MODELS.items() if entry.about]
    assert [name for name in (*commands, *keys, *presets, *STRATEGIES, *METRICS) if f"`{name}" not in MANUAL] == []
    assert all("Example" in command.callback.__doc__ for command in app.registered_commands)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_every_file_and_key_of_a_run_is_documented(project, task):
    run, page = project.fit(make_table(task)), (ROOT / "docs/runs.md").read_text("utf-8")
    files = [path.name + "/" * path.is_dir() for path in run.folder.iterdir() if path.suffix != ".whl"]
    keys = {*run.report, *(key for row in run.report["results"] for key in row)}
    assert [name for name in (*files, *(f"{key}`" for key in keys)) if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
