"""Parkade's outside: the command line, the HTTP server with its wire dialects, and a client."""

from api.cli import main

__all__ = ["main"]
