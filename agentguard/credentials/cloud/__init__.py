"""Credentials from the default chains of AWS and Google Cloud.

The clouds' libraries take their settings from the process's variables, so each chain runs in a process of its own, with
the caller's. Only what expires leaves that process.
"""
