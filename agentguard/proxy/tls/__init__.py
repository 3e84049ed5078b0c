"""The task's certificate authority, the trusted roots, and the ClientHello parser."""
