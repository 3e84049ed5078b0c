"""What a task gets of its project's set-up besides the commits: git's hooks, filters and preferences, and `.env` files.

All of it is read on the host and run only inside. `discovery.discover` gathers it into a `ProjectSetup`.
"""
