from qplan.cli import main

main(prog_name="qplan")
