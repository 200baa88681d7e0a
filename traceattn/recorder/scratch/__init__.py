"""The scratch layer: a script sees its own writes, and the user's files stay as they were.

Three layers do that, each for what the one before cannot cover.

1. `mounts` puts kernel overlays over the user's folders, where a mount namespace is allowed.
2. `view` keeps the same kind of overlay in Python for every other path. `file_calls` sends Python's own calls
   through it, and `libraries` those of the native writers that we know.
3. `guards` refuse whatever write is left.

In traceattn's process, `holding` prepares a start with a `store` and the `places` that matter. `launch` sets up the
kernel's layers and becomes the command, and `entering` sets up the rest in each of its Python processes. `remotes`
switches off what writes over the network.

All but `holding`, `store` and `places` run as each Python starts, so they import little, and only the standard library.
"""
