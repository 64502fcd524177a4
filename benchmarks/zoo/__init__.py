"""Measures `diagnose` and `repair` on the zoo of the tests, and on pretrained models."""
