"""What a made-up Claude Code login returns."""

TOKENS = {"accessToken": "a" * 9, "refreshToken": "r" * 9, "expiresAt": 2**52, "scopes": ["user:inference"]}
