"""Wire formats: each reads a body into the engine's request, and writes its events back."""
