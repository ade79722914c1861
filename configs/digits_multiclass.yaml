# Ten classes, ranked by the quality of their probabilities.
dataset: {builtin: digits}
metric: log_loss
base_models: [logistic_regression, svm, knn, extra_trees]
