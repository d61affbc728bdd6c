"""From a chat to a request, and from an answer's tokens to its reasoning, text and calls."""
