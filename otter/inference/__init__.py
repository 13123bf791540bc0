"""Forecast with a trained model, from the user's files or ECMWF's open data, and import models."""
