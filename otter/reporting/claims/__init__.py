"""The paper's claims, each with the value measured here and the bounds within which it holds."""
