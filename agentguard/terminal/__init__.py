"""Parsing and filtering of terminal escape sequences."""
