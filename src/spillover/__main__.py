from spillover.cli.main import main

main()
