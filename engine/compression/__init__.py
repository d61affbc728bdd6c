"""Prompt compression: a small drafter reads a long prompt against its question, and only what it attends to is kept."""
