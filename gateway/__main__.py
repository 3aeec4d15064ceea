"""`python -m gateway` is the `tallygate` command."""

from gateway.cli.app import main

main()
