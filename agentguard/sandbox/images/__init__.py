"""Images: root file systems that a task can have in place of the host's system.

A *reference* names an image in a registry. A *layer* is one of its tar archives. The *store* keeps each unpacked root
under the image's *digest*, and the *names* that lead to digests.
"""
