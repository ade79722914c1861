"""Reduce a CatBoost model to its own model format."""

from pathlib import Path
from tempfile import TemporaryDirectory

from catboost import CatBoost

from stackrun.learners.catboost.form import CatBoostModel
from stackrun.model.fit import Model

_INVERSE_LINKS = {"Poisson": "exp", "Tweedie": "exp", "MultiClassOneVsAll": "one_vs_rest"}  # by loss function


def reduce_estimator(model: Model) -> CatBoostModel:
    booster, round_count = model.estimator, model.predict_options.get("ntree_end")
    inverse_link = _INVERSE_LINKS.get(booster.get_all_params()["loss_function"].partition(":")[0], "identity")
    if model.class_count and inverse_link == "identity":
        inverse_link = "softmax" if isinstance(booster.get_scale_and_bias()[1], list) else "binary_sigmoid"
    booster = CatBoost().load_model(blob=_serialize(booster))
    if round_count:
        booster.shrink(round_count)
    metadata = booster.get_metadata()
    for key in {"training", "model_guid", "train_finish_time"} & set(metadata):  # the metric history, and what varies
        del metadata[key]
    return CatBoostModel(_serialize(booster), inverse_link)


def _serialize(booster: CatBoost) -> bytes:
    with TemporaryDirectory() as directory:
        path = Path(directory, "model.cbm")
        booster.save_model(str(path))
        return path.read_bytes()
