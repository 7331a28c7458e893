"""`python -m maxagent`, which is the same as the `maxagent` command."""

from maxagent.cli import main

main()
