"""Secrets: where they come from, and how they are put into requests and taken out of replies."""
