"""The code that runs in the launcher and in its forks while they become jails. It never sees a secret."""
