"""Runs the command in processes forked from one that has done its imports, which is quick."""

import multiprocessing

from tollhouse.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tollhouse.commands.ledger.settle", "psycopg", "pytest"])


def _run(arguments):
    main(arguments)


def start(arguments):
    process = _CONTEXT.Process(target=_run, args=(arguments,), daemon=True)
    process.start()
    return process
