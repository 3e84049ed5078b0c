"""Turns a `StartRequest` into a `LaunchPlan`, creating nothing. `recovery` rebuilds lost task records."""
