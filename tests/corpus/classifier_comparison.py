import numpy as np
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SEED = 0
X, y = make_classification(300, 12, n_informative=5, weights=[0.7], flip_y=0.03, random_state=SEED)

models = [
    ("logistic", make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))),
    ("bayes", GaussianNB()),
    ("forest", RandomForestClassifier(12, max_depth=5, random_state=SEED)),
]
cv = StratifiedKFold(5, shuffle=True, random_state=SEED)
oof = np.zeros((len(models), len(y)))

for fold, (fit_idx, val_idx) in enumerate(cv.split(X, y)):
    print(f"fold {fold}:", end="")
    for m, (name, model) in enumerate(models):
        clf = clone(model).fit(X[fit_idx], y[fit_idx])
        oof[m, val_idx] = clf.predict_proba(X[val_idx])[:, 1]
        print(f"  {name} {roc_auc_score(y[val_idx], oof[m, val_idx]):.4f}", end="")
    print()

print("ensemble AUC", round(roc_auc_score(y, oof.mean(0)), 5))
print(confusion_matrix(y, oof.mean(0) > 0.5))
