"""The prefix cache: state that requests have left behind, in memory that no running request needs."""
