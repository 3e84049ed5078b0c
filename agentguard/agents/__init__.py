"""Fitting a coding agent into a sandbox by its profile: its arguments, its HOME and its login."""
