"""Watches a real training to its end.

in traceattn's process      `launching` becomes the user's command; `asking` is `traceattn snap`
in each rank's main thread  `entering` starts the `watcher`, which hears of each step: `clock` times it, `activity` says
                            what else it held, `batching` makes lines of the log, and `snapping` takes a trace
in a thread of each rank    `files` writes the log and looks for requests, so that no disk can hold up a step
"""
