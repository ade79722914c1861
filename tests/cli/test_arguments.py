"""The options that the docs list exist, and the Python API validates the types of its numeric arguments."""

import re

import numpy as np
import pytest
from support import ROOT, make_table
from typer.main import get_command

import stackrun
from stackrun.cli import app
from stackrun.deployment.shipping import shipper

OPTIONS = {
    name: {"--help", *(option for parameter in command.params for option in parameter.opts)}
    for name, command in get_command(app).commands.items()
}
OPTION_PATTERN = r"(?<![\w-])--[a-z][a-z-]*"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_option_exists(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    command_lines = re.findall(rf"(?:stackrun |`)({'|'.join(OPTIONS)}) ([^`|&;#\n]*)", text)
    for command, arguments in command_lines:
        assert set(re.findall(OPTION_PATTERN, arguments)) <= OPTIONS[command], f"{command} {arguments}"
    if page.name != "benchmarks.md":  # It also names the options of the benchmark scripts.
        assert set(re.findall(f"`({OPTION_PATTERN})", text)) <= set().union(*OPTIONS.values())


def test_the_table_of_shared_options_names_exactly_their_commands():
    rows = re.findall(r"^\| `(--[a-z-]+)[^|]*\|([^|]*)\|", (ROOT / "docs/commands.md").read_text("utf-8"), re.MULTILINE)
    assert "--jobs" in dict(rows)
    for option, commands in rows:
        assert set(re.findall(r"`(\w+)", commands)) == {name for name in OPTIONS if option in OPTIONS[name]}, option


def test_ship_uses_the_cores_of_jobs(project, monkeypatch):
    project.fit()
    shippers, shipper_class = [], shipper.Shipper
    monkeypatch.setattr(
        shipper, "Shipper", lambda *arguments: shippers.append(shipper_class(*arguments)) or shippers[0]
    )
    assert project.run_cli("ship", "latest", "--out", "model", "--jobs", 1).status == 0
    assert shippers[0].cores == 1
    assert project.run_cli("ship", "latest", "--out", "model", "--jobs", 0).assert_failed("--jobs")


def test_a_numeric_argument_of_another_type_is_an_input_error(project):
    run, data = project.fit(), make_table()
    calls = [
        (run.predict_interval, data, "level", "0.9"),
        (run.predict_interval, data, "level", None),
        (run.predict_interval, data, "threshold", "0.5"),
        (run.predict_frame, data, "interval", [0.9]),
        (run.predict_frame, data, "interval", True),
        (run.predict, data, "threshold", "0.5"),
        (run.explain, data, "top", 2.5),
        (run.explain, data, "effort", "2"),
        (run.ship, "model", "max_mb", "1"),
        (run.serve, "127.0.0.1", "port", "8000"),
        (stackrun.fit, "config.yaml", "jobs", "2"),
    ]
    for function, first_argument, name, value in calls:
        with pytest.raises(stackrun.InputError, match=f"{name} must be an? .*, not {re.escape(repr(value))}"):
            function(first_argument, **{name: value})
    assert run.predict_interval(data, np.float32(0.75)).equals(run.predict_interval(data, 0.75))
