# Regression, combined in every way that needs no extra fit.
dataset: {builtin: diabetes}
base_models: [ridge, svm, knn, random_forest, lightgbm_shallow]
