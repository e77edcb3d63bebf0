"""The native provider: real servers as local processes, from hash-pinned downloads or from PATH.

Read `server.py` first. It takes programs from `toolchains.py`, and ports and network limits from
`confinement.py`. `download.py` and `maven.py` run only when a toolchain is not in the cache yet.
"""
