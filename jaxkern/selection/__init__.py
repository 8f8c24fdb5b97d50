"""Choosing hyperparameters: folds, objectives and the search."""
