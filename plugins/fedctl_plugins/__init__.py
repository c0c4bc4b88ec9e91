"""The built-in parts of fedctl other than workflows. They use only its public names."""
