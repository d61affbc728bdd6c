"""A benchmark of prompt compression: facts planted in long texts, and whether they survive."""
