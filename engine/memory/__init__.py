"""The memory pool: a ledger that owns every byte, and the things that hold its leases."""
