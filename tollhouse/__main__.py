from tollhouse.cli import main

main(prog_name="tollhouse")
