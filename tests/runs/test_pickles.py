"""Every class that a release could pickle still loads."""

import io
import pickle

import pytest

from stackrun.model.fit import Encoder
from stackrun.runs import pickles

RELEASED_CLASSES = [
    "stackrun.stored.Encoder",
    "stackrun.stored.Pairs",
    "stackrun.stored.Model",
    "stackrun.stored.Pool",
    "stackrun.stored.Stack",
    "stackrun.stored.Ensemble",
    "stackrun.net._Net",
    "stackrun.net.NetClassifier",
    "stackrun.net.NetRegressor",
    "stackrun.features.fitted.calendar.Calendar",
    "stackrun.features.fitted.frame.FrameColumn",
    "stackrun.features.fitted.frame.Frame",
    "stackrun.features.fitted.frame.FrameEncoder",
    "stackrun.features.fitted.lookups.Lookup",
    "stackrun.features.fitted.lookups.Term",
    "stackrun.features.fitted.lookups.KeyTable",
    "stackrun.features.fitted.ngrams.Ngrams",
    "stackrun.features.fitted.ngrams.TextShape",
    "stackrun.features.fitted.scaled.Filled",
    "stackrun.features.fitted.scaled.Rounded",
    "stackrun.features.fitted.sparse.Levels",
    "stackrun.features.fitted.sparse.LinearScore",
    "stackrun.learners.carried.Source",
    "stackrun.learners.carried.LateModules",
    "stackrun.learners.carried.ModelWithModules",
    "stackrun.learners.carried.CarriedFunction",
]


@pytest.mark.parametrize("path", RELEASED_CLASSES)
def test_a_released_class_is_found(path):
    assert isinstance(pickles.MigratingUnpickler(io.BytesIO()).find_class(*path.rsplit(".", 1)), type)


def test_a_renamed_field_is_migrated(tmp_path, monkeypatch):
    stored = object.__new__(Encoder)
    stored.old_field = 7
    (tmp_path / "stored.pkl").write_bytes(pickle.dumps(stored))
    monkeypatch.setitem(pickles.MIGRATIONS, "model.fit.Encoder", ("model.fit.Encoder", {"old_field": "new_field"}))
    pickles._make_field_migrator.cache_clear()
    loaded = pickles.load_pickle(tmp_path / "stored.pkl")
    pickles._make_field_migrator.cache_clear()
    assert (type(loaded), vars(loaded)) == (Encoder, {"new_field": 7})
