"""The data types that every stage shares, such as Task, Folds and Predictions, and the process's resources."""
