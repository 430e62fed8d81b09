from map_cli.main import main

main()
