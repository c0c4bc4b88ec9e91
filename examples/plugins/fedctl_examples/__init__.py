"""Three workflows written outside fedctl, with only its public names."""
