"""A grid search in the pool. `python grid_search.py loky` runs the same one on this machine."""

import sys

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import harvester.joblib  # noqa: F401  (It registers the back end.)

search = GridSearchCV(SVC(), {"C": [0.1, 1, 10], "gamma": [0.0001, 0.001, 0.01]}, n_jobs=-1)
with joblib.parallel_config(backend=sys.argv[1] if sys.argv[1:] else "harvester"):
    search.fit(*load_digits(return_X_y=True))
print(search.best_params_, round(search.best_score_, 4))
