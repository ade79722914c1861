"""A refused budget names the smallest file that the run can ship."""

import re

import pandas as pd
import pytest
from support import make_table

from stackrun.deployment.shipping.onnx_file import OnnxFile
from stackrun.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODELS = [
    {"model": "extra_trees", "name": "large_forest", "params": {"n_estimators": 30}},
    {"model": "extra_trees", "name": "small_forest", "params": {"n_estimators": 10}},
]


@pytest.mark.parametrize(("option", "unit"), [("max_mb", "MB"), ("max_ms", "ms")])
@pytest.mark.slow
def test_the_nearest_size_or_time_is_the_smallest_budget_that_ships(project, monkeypatch, option, unit):
    monkeypatch.setattr(OnnxFile, "measure_latency_ms", lambda file, inputs: file.megabytes * 100)  # deterministic
    run = project.fit(make_table(), base_models=MODELS, folds=5)
    with pytest.raises(InputError, match="Nothing fits") as error_info:
        run.ship("out", **{option: 1e-4})
    minimum = float(re.search(rf"([\d.]+) {unit}", str(error_info.value))[1])
    assert run.ship("out", **{option: minimum})["refitted"] == ["small_forest"]
    with pytest.raises(InputError, match="Nothing fits"):
        run.ship("out", **{option: 0.9 * minimum})


@pytest.mark.slow
def test_a_refit_uses_the_stored_schema_and_split(project):
    """A new level in an unlabeled row would shift the category codes, and grouping copies would change the split."""
    frame = pd.concat([make_table("regression", 150, mixed=True)] * 2)
    run = project.fit(frame, base_models=MODELS[1:], folds={"count": 4, "group_duplicates": False})
    max_mb = 0.6 * run.ship("unlimited")["bytes"] / 1e6
    expected = run.ship("before", max_mb=max_mb)
    project.write("train.csv", pd.concat([frame, frame[:2].assign(colour="amber", y=None)]))
    config_path = run.folder / "config.yaml"
    config_path.write_text(re.sub(r",?\s+group_duplicates: false", "", config_path.read_text()))  # as in 0.2.0
    actual = run.ship("after", max_mb=max_mb)
    assert actual["refitted"] == ["small_forest"]
    assert actual["test"] == pytest.approx(expected["test"])


def test_the_card_names_the_members_of_a_naive_stack(project):
    models = ["ridge", {"model": "extra_trees", "params": {"n_estimators": 3}, "seeds": 2}]
    run = project.fit(make_table("regression"), base_models=models, strategies=["naive_stacking"], meta_model="ridge")
    assert run.ship("out", use="naive_stacking")["members"] == ["ridge", "extra_trees"]
