"""The protocol between the client, the daemon and a sandbox.

A frame is a typed, length-prefixed payload. A message is a frame that holds a JSON object. A channel is a byte stream
of frames. The mux carries many streams over one transport, for a sandbox that has its own kernel.
"""
