"""The daemon's side of runners: forking one, telling it its task, answering its calls, and finding it again."""
