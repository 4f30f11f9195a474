from gradhooks.cli import main

main()
