"""A run's requirements.txt. `.ci/release` also installs it whole, in a fresh environment."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
from support import ROOT

from stackrun.runs.wheel import WHEEL


@pytest.mark.slow
def test_a_moved_run_installs_the_stackrun_that_made_it(project):
    pytest.importorskip("pip")
    moved = project.directory / shutil.move(project.fit().folder, "moved run")
    lines = [line for line in (moved / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert lines[0] == f"./{WHEEL}"
    assert all(metadata.version(name) == version for name, version in (line.split("==") for line in lines[1:]))
    assert {"polars", "scikit-learn"} <= {line.partition("==")[0] for line in lines}
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", project.directory / "site", lines[0]], cwd=moved, check=True)
    for path in (ROOT / "stackrun").rglob("*.py"):
        assert (project.directory / "site" / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    assert (project.directory / "site/stackrun/report/page/page.html").exists()
    assert (project.directory / "site/stackrun/configs/smoke.yaml").exists()
    installed = next(metadata.distributions(path=[str(project.directory / "site")]))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert [line for line in installed.requires if ";" not in line] == declared["dependencies"]
    assert installed.metadata.get_all("Provides-Extra") == list(declared["optional-dependencies"])
    assert {entry_point.name: entry_point.value for entry_point in installed.entry_points} == declared["scripts"]


def test_the_wheel_and_requirements_omit_the_installation_source(project):
    """An installer records the source's address, which may hold a token."""
    run_directory = project.fit().folder
    with zipfile.ZipFile(run_directory / WHEEL) as wheel:
        texts = [wheel.read(name).decode() for name in wheel.namelist() if ".dist-info/" in name]
    assert not re.search(
        f"://|direct_url|{re.escape(str(ROOT))}", "".join(texts) + (run_directory / "requirements.txt").read_text()
    )


def test_a_run_needs_the_libraries_of_the_runs_that_it_stacks(project):
    inner = project.fit()
    with (inner.folder / "requirements.txt").open("a") as file:
        file.write("catboost==1.2.3\nnumpy==1.0\n")
    outer = project.fit(base_models=["ridge", {"run": str(inner.folder), "name": "inner"}])
    pins = (outer.folder / "requirements.txt").read_text().splitlines()
    assert "catboost==1.2.3" in pins and "numpy==1.0" not in pins
