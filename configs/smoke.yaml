# The four main strategies and both boosters, in a few seconds.
dataset: {builtin: wine}
folds: 3
base_models:
  - {model: xgboost, params: {n_estimators: 20}}
  - {model: lightgbm, params: {n_estimators: 20}}
  - logistic_regression
strategies: [cv_stacking, naive_stacking, hard_voting, soft_voting]
