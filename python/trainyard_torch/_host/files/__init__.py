"""What ranks do with files: races between them, private files, and the states that a crash leaves.

`supervisor` takes a rank's system calls, `paths` finds the files that they mean, and `operations`
serves them on an `overlay`. It tells `races` of each, and a search's `history` or `looks`.
"""
