from rolemesh.cli.app import main

main()
