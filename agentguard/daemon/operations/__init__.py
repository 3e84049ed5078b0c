"""What can be done with a task or asked about one, and what follows tasks unasked. `Parts` holds one of each."""
