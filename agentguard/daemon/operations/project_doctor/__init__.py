"""`doctor --project`: compares what a task gets with what the user has, for one checkout.

`probe` looks at both sides, `comparisons` compares what it saw, and `examine` runs the two.
"""
