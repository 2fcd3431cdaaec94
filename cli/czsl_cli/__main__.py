from czsl_cli.main import main

main()
