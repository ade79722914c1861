"""CatBoost, from the extra `catboost`."""
