"""What the tests share: a sealed place to run in, a user, servers and terminals."""
