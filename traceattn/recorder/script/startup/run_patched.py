"""Stands in for a main script that is patched: `python run_patched.py train.py ARGS`."""

from traceattn.recorder.script.patched import run_main

run_main()
