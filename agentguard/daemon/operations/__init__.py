"""The operations that clients request on tasks and policies, whichever API they use. `App` holds one of each."""
