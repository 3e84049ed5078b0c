"""The package indexes that the user's own tools are set to use."""
