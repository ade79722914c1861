"""Read and write a run's requirements.txt, with the stackrun wheel that it installs."""

import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from stackrun import __version__
from stackrun.runs.reading import wrap_load_errors
from stackrun.runs.wheel import WHEEL, build_wheel, read_dependencies
from stackrun.runs.writing import write_text

REQUIREMENTS = "requirements.txt"


def list_installed_pins(names: Iterable[str]) -> list[str]:
    """Return `name==version` for each of the distributions `names` that is installed."""
    pins = []
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            pins.append(f"{name}=={metadata.version(name)}")
    return pins


def read_pins(directory: Path) -> list[str]:
    with wrap_load_errors(directory, REQUIREMENTS) as path:
        return re.findall(r"^[\w.-]+==\S+$", path.read_text("utf-8"), re.MULTILINE)


def deduplicate_pins(pins: Iterable[str]) -> list[str]:
    """Keep the first pin of each distribution."""
    pins_by_name: dict[str, str] = {}
    for pin in pins:
        pins_by_name.setdefault(re.sub(r"[-_.]+", "-", pin.partition("==")[0]).lower(), pin)
    return list(pins_by_name.values())


def write_requirements(directory: Path, pins: list[str]) -> None:
    """Write requirements.txt and the wheel. It names the wheel by path, as an index may hold another stackrun."""
    stackrun_pins = list_installed_pins(re.split(r"[^\w.-]", requirement)[0] for requirement in read_dependencies()[""])
    header = [
        f"# Made with stackrun {__version__} on Python {platform.python_version()}",
        f"# In a new environment, go to this directory and run: pip install -r {REQUIREMENTS}",
    ]
    write_text(
        directory / REQUIREMENTS, "\n".join([*header, f"./{WHEEL}", *deduplicate_pins([*pins, *stackrun_pins]), ""])
    )
    (directory / WHEEL).write_bytes(build_wheel())
