from otter.cli import main

main()
