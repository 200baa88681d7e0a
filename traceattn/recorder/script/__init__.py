"""Follows an unedited training script, and finds its steps.

in traceattn's process      `runner` starts the command with a `plan` in its environment, and `supervising` watches it
in each of the script's     `startup` runs `entering`; once torch is imported, `following` drives a recorder from
                            the steps that `detection` finds, and reports back through a `status` file
"""
