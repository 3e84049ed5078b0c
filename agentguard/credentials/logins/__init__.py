"""The agents' subscription logins."""
