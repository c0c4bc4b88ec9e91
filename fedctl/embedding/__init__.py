"""Running many jobs inside a host program."""
