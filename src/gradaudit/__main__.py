from gradaudit.cli.app import main

main()
