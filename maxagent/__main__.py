from maxagent.cli import main

main()
