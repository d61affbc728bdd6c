"""One typed configuration, from flags, variables and a TOML file."""
