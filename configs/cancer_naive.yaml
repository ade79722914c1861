# Stacking with no folds behind the meta model: the honest way, and the textbook's leaky shortcut.
dataset: {builtin: breast_cancer, test_size: 0.2, stratify: false}
seed: 0
preprocess: none
refit: true
base_models:
  - {model: knn, params: {n_neighbors: 4}}
  - {model: random_forest, name: rf, params: {n_estimators: 100}}
  - {model: decision_tree, name: dt}
  - {model: adaboost, name: ada, params: {n_estimators: 100}}
meta_model: logistic_regression
strategies:
  - {strategy: naive_stacking, stack_on: labels}
  # Fitted and scored on the same test rows, so its score proves nothing.
  - {strategy: naive_stacking, name: textbook_leak, stack_on: labels, meta_rows: test}
