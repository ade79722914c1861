# Hard and soft votes of twelve models, each with its library's defaults.
dataset: {builtin: breast_cancer}
base_models:
  - adaboost
  - bagging
  - extra_trees
  - gradient_boosting
  - random_forest
  - knn
  - svm
  - xgboost
  - lightgbm
  - decision_tree
  - {model: logistic_regression_cv, params: {max_iter: 1000}}   # its weakest penalty needs the iterations
  - ridge
strategies: [hard_voting, soft_voting]
