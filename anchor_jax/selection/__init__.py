"""Which keys become stripes: the config, the rules, their estimates, and `select`."""
