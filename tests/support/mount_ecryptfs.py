"""As root in the emulated machine: `mount_ecryptfs.py LOWER TARGET` mounts eCryptfs with a new key."""

import ctypes
import os
import struct
import sys

_SYS_ADD_KEY, _KEY_SPEC_PROCESS_KEYRING = 248, -2
_SIGNATURE = b"0123456789abcdef"

if __name__ == "__main__":
    libc = ctypes.CDLL(None, use_errno=True)
    # struct ecryptfs_auth_tok of linux/ecryptfs.h: version 4, a password, whose key of 64 bytes is set.
    token = struct.pack("<HH624x12xII64s28s", 4, 0, 64, 2, os.urandom(64), _SIGNATURE)
    libc.syscall(_SYS_ADD_KEY, b"user", _SIGNATURE, token, len(token), _KEY_SPEC_PROCESS_KEYRING)
    options = b"ecryptfs_sig=%s,ecryptfs_cipher=aes,ecryptfs_key_bytes=16" % _SIGNATURE
    if libc.mount(*map(os.fsencode, sys.argv[1:]), b"ecryptfs", 0, options):
        sys.exit(f"mount: {os.strerror(ctypes.get_errno())}")
