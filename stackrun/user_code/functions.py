"""The functions that a config lists in `features`."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stackrun.config.objects import PREFIX
from stackrun.config.specs import Config
from stackrun.user_code.importing import import_object


@dataclass(frozen=True)
class FeatureFunction:
    path: str
    call: Callable[[Any], Any]

    @property
    def name(self) -> str:
        return self.path.removeprefix(PREFIX)


def format_error_location(error: Exception) -> str:
    """Return " at line N of FILE" for the innermost traceback frame in the user's file, or "" if there is none."""
    package_directory = Path(__file__).parents[1]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if package_directory not in Path(frame.filename).parents
    ]
    user_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" at line {user_frames[-1].lineno} of {Path(user_frames[-1].filename).name}" if user_frames else ""


def import_feature_functions(config: Config) -> list[FeatureFunction]:
    functions = []
    for index, path in enumerate(config.features):
        make_error = partial(lambda index, message: config.make_error(message, "features", index), index)
        if "." not in path:
            raise make_error(f"write {path!r} with its module, such as my.{path} for a function in my.py.")
        function = import_object(path, make_error)
        if hasattr(function, "fit"):
            raise make_error(f"{path} learns from rows, so it belongs in a pipeline with `preprocess: frame`.")
        if not callable(function):
            raise make_error(f"{path} is not a function.")
        functions.append(FeatureFunction(path, function))
    return functions
