from tollhouse.cli import run

run()
