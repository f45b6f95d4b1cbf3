import numpy as np
from scipy.optimize import curve_fit

DOSE = 300.0
n_fits = 0


def oral(t, ka, ke, volume):
    return DOSE * ka / (volume * (ka - ke)) * (np.exp(-ke * t) - np.exp(-ka * t))


def fit(t, conc, guess=(1.2, 0.08, 30.0)):
    global n_fits
    n_fits += 1
    log_theta, _ = curve_fit(lambda t, *p: np.log(oral(t, *np.exp(p))), t, np.log(conc), np.log(guess))
    theta = np.exp(log_theta)
    return theta, np.log(conc / oral(t, *theta))
