from fsdpconv.cli.main import main

main()
