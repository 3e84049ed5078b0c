"""`doctor --self-test`: real tasks try to reach *canaries*, which are files, sockets and servers made for it.

The same *probe* runs outside first. Where it fails there too, a refusal inside proves nothing, and is not counted.
"""
