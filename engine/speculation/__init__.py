"""Guessing tokens ahead. A guess is kept only if the target picks it, so nothing here can change an answer."""
