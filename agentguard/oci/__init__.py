"""Fetches images from registries, as the OCI distribution specification says. It runs in a process of its own.

A *manifest* lists an image's config and layers, which are *blobs*. An *index* lists a manifest for each platform. A
*descriptor* names one of these by its digest and size.
"""
