"""Background work that follows the events and files of tasks."""
