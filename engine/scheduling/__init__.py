"""Who runs next, and what gives way when memory is short. Plain integers: no device, no event loop, any clock."""
