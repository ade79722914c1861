# The textbook experiment: four classifiers on unscaled breast cancer data, stacked over 7 folds.
dataset: {builtin: breast_cancer, test_size: 0.2, stratify: false}
seed: 0
folds: {count: 7, shuffle: false, stratify: false}
preprocess: none
base_models:
  - {model: knn, params: {n_neighbors: 4}}
  - {model: random_forest, name: rf, params: {n_estimators: 100}}
  - {model: decision_tree, name: dt}
  - {model: adaboost, name: ada, params: {n_estimators: 100}}
meta_model: logistic_regression
strategies:
  - {strategy: cv_stacking, stack_on: labels}
  - {strategy: naive_stacking, stack_on: labels}
  - hard_voting
  - soft_voting
