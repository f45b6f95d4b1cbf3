"""Variational autoencoder for single-line emission spectra."""
