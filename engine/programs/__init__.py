"""A step as data: a flat list of operations that can be priced without a device, and run on any."""
